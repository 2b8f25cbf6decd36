"""Skips the measuring of a weight that has not changed.

Finding scales and statistics is most of the cost of quantising, so those are kept. The values are not: each
product rounds the weight as it is then, and compares its fingerprints on the way. So no write can go unseen,
whether it comes through `.data`, NumPy or another process.
"""

import threading
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ...kernels.jobs import TOTALS, Stack
from ...kernels.layout import BlockScales


@lru_cache(maxsize=64)
def _fingerprint_keys(words: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**64, size=words, dtype=np.uint64)


def _blocks(stack: Stack) -> int:
    down = -(-stack.rows // stack.block_rows) if stack.block_rows > 0 else 1
    across = -(-stack.columns // stack.block_columns) if stack.block_columns > 0 else 1
    return stack.matrices * down * across


class KnownScales:
    """The scales and statistics of each matrix of a weight, and a fingerprint of each of its rows.

    It keeps nothing of the weight's size. The CPU's loops fill it, and have only its addresses.
    """

    def __init__(self, stack: Stack, itemsize: int) -> None:
        self.lock = threading.Lock()  # held while the loops read or change it
        self._notes = np.full((stack.matrices, TOTALS + 1), np.nan)
        self._fingerprints = np.zeros(stack.matrices * stack.rows, np.uint64)
        self._keys = _fingerprint_keys(stack.columns * itemsize // 8)
        self.fingerprints = self._fingerprints.ctypes.data, self._keys.ctypes.data
        self.keep(BlockScales(*torch.empty(2, _blocks(stack), dtype=torch.float32, device="cpu")))

    def keep(self, scales: BlockScales) -> None:
        """Holds these scales, which are in the order of the weight's memory."""
        self._scales = scales
        addresses, self.outer = scales.in_memory()
        self.addresses = *addresses, self._notes.ctypes.data


class WeightCache(dict[Hashable, KnownScales]):
    """Weights' scales, by (name, (stack, itemsize, numbers for each block, *other settings)).

    Looking a weight up gives it an entry, or gives None if that would be over the budget.
    """

    def __init__(self, megabytes: float) -> None:
        self.megabytes, self._free_bytes = megabytes, megabytes * 1e6

    def __reduce__(self) -> tuple[Any, ...]:
        """Returns how to build a copy, which starts empty because the entries hold addresses."""
        return WeightCache, (self.megabytes,)

    def __missing__(self, key: tuple[Any, ...]) -> KnownScales | None:
        _, (stack, itemsize, numbers_per_block, *_) = key
        size = 4 * numbers_per_block * _blocks(stack) + 8 * stack.matrices * stack.rows
        if size > self._free_bytes:
            return None
        self._free_bytes -= size
        return self.setdefault(key, KnownScales(stack, itemsize))
