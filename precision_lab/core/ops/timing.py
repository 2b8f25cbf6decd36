"""How long a kernel takes."""

import statistics
import time
from collections.abc import Callable
from itertools import pairwise

import torch


def milliseconds(call: Callable[[], object], device: torch.device, repeats: int = 5) -> float:
    """Returns the median wall time of a call that has run before, with the GPU's queue drained around it."""
    times = []
    for _ in range(repeats + 1):
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        elif device.type == "mps":
            torch.mps.synchronize()
        times.append(time.perf_counter())
        if len(times) <= repeats:
            call()
    return 1e3 * statistics.median(end - start for start, end in pairwise(times))
