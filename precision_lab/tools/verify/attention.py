"""torch's fused attention kernels against `attention`.

A kernel chooses its own tiles and may split the keys, so it rounds P at other places than the emulation does,
and equal bits cannot be promised. But two results that are each within e of float64 are within 2e of each
other. So a kernel passes if it is as accurate as the emulation, whose error is that e.
"""

from collections.abc import Iterator
from functools import cache, partial

import torch

from precision_lab.core import samples
from precision_lab.core.backends.device import attached_gpu
from precision_lab.core.backends.torch_cuda.attention import KERNELS, torch_attention
from precision_lab.core.formats import BF16, FP16, Format
from precision_lab.core.ops.attention.attention import AttentionResult, attention
from precision_lab.core.ops.timing import milliseconds
from .report import Difference, KernelCheck, PendingCheck, equal_share, relative_difference

UNKNOWN_CARD = "a100"  # no row that has both formats loses more in a long sum


def _inputs(size: int, causal: bool, format: Format) -> list[torch.Tensor]:
    """Returns q, k and v: a causal square that ends within a tile, or a few queries over a growing sum."""
    queries, keys = (size + 133, size + 133) if causal else (16, 32 * size)
    q, k, v = (
        samples.synthetic("normal", (1, 2, n, 64), seed) for seed, n in enumerate((queries, keys, keys))
    )
    return [x.to(format.dtype) for x in (q, k, v if causal else v + 0.5)]


def trials(device: torch.device, size: int) -> Iterator[PendingCheck]:
    """Yields a check of each kernel in each 16-bit format, on causal and on long inputs."""
    gpu = attached_gpu(device) or UNKNOWN_CARD

    @cache
    def emulated(causal: bool, format: Format) -> AttentionResult:
        """Returns the emulation's result, from the CPU so that the card is not its own judge."""
        q, k, v = _inputs(size, causal, format)
        return attention(q, k, v, format, causal, gpu, out=format)

    def measure(kernel: str, causal: bool, format: Format) -> Difference:
        q, k, v = (x.to(device) for x in _inputs(size, causal, format))
        run = partial(torch_attention, q, k, v, kernel, format, causal)
        got, model = run().cpu(), emulated(causal, format)
        return Difference(
            equal_share(got, model.values),
            relative_difference(got, model.values),
            2 * model.stats.rel_error,
            milliseconds(run, device, repeats=1),
        )

    for kernel in KERNELS:
        for format in BF16, FP16:
            for name, causal in ("causal attention", True), ("long attention", False):
                check = KernelCheck(f"{name}, {format.name}", f"torch {kernel}", f"emulated {gpu}")
                yield check, partial(measure, kernel, causal, format)
