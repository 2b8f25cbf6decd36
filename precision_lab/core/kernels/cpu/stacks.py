"""A stack of matrices as the CPU loops see it: addresses, and how to step from one matrix to the next."""

from typing import Any, NamedTuple

import numpy as np

from ..jobs import TOTALS, Stack
from ..layout import Pair
from .simd import pointer
from .threads import ceil_div, inline

NO_INPUTS = 0, 0, 0  # no ends, history or slots
# A weight's note has its `Totals`, and then the history's scale, or NaN if it is out of date.
NOTE = TOTALS + 1


class Addresses(NamedTuple):
    """Where a cast reads and writes. What is at address 0 is absent.

    Python passes a plain tuple, which is cheaper to build and to hand to Numba.
    """

    x: int
    itemsize: int
    values: int
    elements: int
    element_size: int
    totals: int
    ends: int  # these three are from `CastInputs`
    history: int
    slots: int
    decodes: int  # these four are `BlockScales`, and are inputs under the rule GIVEN
    encodes: int
    zero_points: int
    outers: int
    notes: int  # of a weight whose scales are kept


@inline
def aligned(scratch: Any) -> int:
    """Returns the first address in an array that begins a cache line.

    Numba frees an array after its last use, so call this inside the loop that needs the address.
    """
    return ceil_div(np.int64(scratch.ctypes.data), 64) * 64


@inline
def token_range(ends: int, number: int, tokens: int) -> tuple[Any, Any]:
    """Returns where a matrix's tokens start and stop. With no `ends`, it has all of them."""
    if not ends:
        return 0, tokens
    table = pointer(ends, np.int32)
    return np.int64(table[number - 1]) if number else 0, np.int64(table[number])


@inline
def block_of(stack: Stack, rows: int) -> Pair:
    """Returns the block of a matrix with this many rows, cut down to fit it."""
    height = stack.block_rows if 0 < stack.block_rows < rows else rows
    return height, stack.block_columns if 0 < stack.block_columns < stack.columns else stack.columns


@inline
def _moved(address: int, offset: int) -> int:
    return address + offset if address else 0


@inline
def matrix_at(at: Addresses, stack: Stack, number: int) -> tuple[int, Addresses]:
    """Returns a matrix's rows, which are 0 if it has no tokens, and its own addresses.

    Ragged matrices keep no scales.
    """
    start, stop = token_range(at.ends, number, stack.rows)
    rows = stop - start
    if not stack.is_ragged:
        start, rows = number * stack.rows, stack.rows if rows else 0
    block, offset = block_of(stack, stack.rows), start * stack.columns
    scales = 4 * number * ceil_div(stack.rows, block[0]) * ceil_div(stack.columns, block[1])
    return rows, Addresses(
        at.x + offset * at.itemsize,
        at.itemsize,
        _moved(at.values, 4 * offset),
        _moved(at.elements, at.element_size * offset),
        at.element_size,
        at.totals + 8 * TOTALS * number,
        at.ends,
        at.history,
        at.slots,
        _moved(at.decodes, scales),
        _moved(at.encodes, scales),
        _moved(at.zero_points, scales),
        _moved(at.outers, scales),
        _moved(at.notes, 8 * NOTE * number),
    )


@inline
def history_scale(at: Addresses, number: int) -> float:
    """Returns the encode scale that a matrix's history gives it, or 0 if it has none."""
    if not at.history:
        return 0.0
    return np.float64(pointer(at.history, np.float32)[pointer(at.slots, np.int32)[number]])


@inline
def is_known(at: Addresses, history: float) -> bool:
    """Returns whether a matrix has a note that was made under this scale of its history."""
    return at.notes != 0 and pointer(at.notes, np.float64)[TOTALS] == history
