"""Small tensors of zeros for kernels to add to. Filling each one alone would take a launch."""

from collections.abc import Iterator

import torch

AT_ONCE = 256  # tensors, unless they would have more values than this:
MOST_VALUES = 1 << 18


class Zeros:
    """Hands out tensors of zeros that were made many at a time. Threads may share it."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._spare: dict[tuple[torch.device, int, int], Iterator[torch.Tensor]] = {}

    def take(self, device: torch.device, rows: int, columns: int) -> torch.Tensor:
        key = device, rows, columns
        if key in self._spare:
            for zeros in self._spare[key]:
                return zeros
        count = min(max(MOST_VALUES // (rows * columns), 1), AT_ONCE)
        with torch.inference_mode(False):  # they may outlast it
            first, *others = torch.zeros(count, rows, columns, dtype=self._dtype, device=device).unbind()
        self._spare[key] = iter(others)
        return first
