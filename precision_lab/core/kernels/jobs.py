"""A cast of a product's operand, as both drivers take it: what is decided once, and what each call brings."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import torch

from .maths.arithmetic import TWO_LEVEL, Grid, ScaleRule


class Totals(NamedTuple):
    """What one pass of `quantize` adds up: five counts, five sums and the amax."""

    clipped: float
    flushed: float
    subnormal: float
    nonfinite: float
    overflowed: float
    input_squares: float
    errors: float
    clipped_squares: float
    flushed_squares: float
    rounded_squares: float
    amax: float


# A kernel adds to a row of float64 zeros, which has the `Totals` and then the largest decode scale.
AMAX, SCALE, TOTALS = range(len(Totals._fields) - 1, len(Totals._fields) + 2)
NO_KEYS = np.zeros((1, 2), np.int32)
ROTATED = 16  # values that a job's Hadamard transform mixes
# `Target.content`. UNSCALED values lack the one scale that their whole matrix shares.
# ROW_SQUARES is only for a GPU, as the first target of an operand that is not transposed. It is float64
# zeros, rows × 2, to which the cast adds the squares of each row's inputs and of its errors.
VALUES, ELEMENTS, UNSCALED, ROW_SQUARES = range(4)


def seed_keys(seeds: Iterable[int]) -> np.ndarray:
    """Returns a row of two int32 for each seed, which give neighbouring seeds unrelated streams."""
    hashes = map(partial(blake2b, digest_size=8), map(str.encode, map(str, seeds)))
    return np.frombuffer(bytearray().join(map(blake2b.digest, hashes)), "<i4").reshape(-1, 2)


def seed_key(seed: int | None) -> tuple[int, int]:
    return (0, 0) if seed is None else tuple(seed_keys([seed])[0].tolist())


def fits_gpu_tiles(block: tuple[int, int], rule: ScaleRule) -> bool:
    """Returns whether a GPU can do a job with this block, which has -1 for a whole axis.

    Its first pass finds either the blocks' amaxes or the tensor's, so two levels need blocks within a tile.
    """
    if rule.kind == TWO_LEVEL:
        return all(side in (1, 2, 4, 8, 16, 32) for side in block)
    return all(side == -1 or (side.bit_count() == 1 and side < 1 << 24) for side in block)


class Stack(NamedTuple):
    """Row-major matrices that lie one after another in memory. No block reaches from one into the next."""

    rows: int  # of each, or of all together if they are ragged
    columns: int
    matrices: int
    is_ragged: bool  # whether each matrix has a row for each of its tokens
    is_transposed: bool  # whether the operand is their transpose, so that K runs down the columns
    block_rows: int  # -1 for a whole axis
    block_columns: int


class Target(NamedTuple):
    """A tensor that a cast fills, with the operand's own axes. What lies beyond the operand is zero."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    content: int = VALUES


class Job(NamedTuple):
    """All that a cast needs to know besides its tensors."""

    stack: Stack
    itemsize: int  # of the float32 or bfloat16 that is read
    rule: ScaleRule
    grid: Grid
    scale_grid: Grid
    rotation: torch.Tensor | None  # a Hadamard matrix to apply down the columns first, into bfloat16
    has_history: bool  # under DELAYED, whether every matrix is sure to have one
    targets: tuple[Target, ...] = ()
    scales: Target | None = None  # for each block beside ELEMENTS, and for each matrix beside UNSCALED


@dataclass(slots=True)
class CastInputs:
    """What changes from one cast to the next, besides the values.

    Everything but the keys is on the operand's device, so that no cast waits for it.
    """

    totals: torch.Tensor  # a row of zeros for each matrix, which receives its statistics
    ends: torch.Tensor | None = None  # int32: where each matrix's tokens end. One with no tokens is skipped.
    keys: np.ndarray | None = None  # from `seed_keys`, for stochastic rounding
    # Under DELAYED: encode scales in float32, and in int32 which of them each matrix has.
    history: tuple[torch.Tensor, torch.Tensor] | None = None
