"""The kernel of a matrix product with a narrow accumulator."""

import torch
import triton
import triton.language as tl

from ..maths.arithmetic import Grid
from .bound import arithmetic
from .launching import hidden, launch, revealed
from .primitives import Lanes

SIDE = 32  # of a tile of the result


def programs(out: torch.Tensor, side: int = SIDE) -> int:
    """Returns how many programs a product needs: one for each tile of its result."""
    return out.shape[:-2].numel() * triton.cdiv(out.shape[-2], side) * triton.cdiv(out.shape[-1], side)


@triton.jit
def output_tile(m: Lanes, n: Lanes, side: tl.constexpr) -> Lanes:
    """Returns this program's matrix, rows and columns, their offsets in the result, and their mask."""
    tile, down, across = tl.program_id(0).to(tl.int64), tl.cdiv(m, side), tl.cdiv(n, side)
    batch = tile // across // down
    row = (tile // across % down * side + tl.arange(0, side))[:, None]
    column = (tile % across * side + tl.arange(0, side))[None, :]
    return batch, row, column, (batch * m + row) * n + column, (row < m) & (column < n)


@triton.jit
def _narrow(
    a: Lanes, b: Lanes, out: Lanes, pairs: Lanes, sizes: Lanes, grid: Grid, side: tl.constexpr
) -> None:
    m, n, k = revealed(sizes)
    batch, row, column, offset, inside = output_tile(m, n, side)
    a += (tl.load(pairs + 2 * batch) * m + row) * k
    b += tl.load(pairs + 2 * batch + 1) * k * n + column
    total = tl.load(out + offset, inside, 0.0)
    step = tl.zeros((), tl.int64)
    while step < k:  # the interpreter cannot run `range` to a run-time end
        left, right = tl.load(a + step, row < m, 0.0), tl.load(b + step * n, column < n, 0.0)
        total = arithmetic.add_product(total, left, right, grid)
        step += 1
    tl.store(out + offset, total, inside)


def narrow(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, pairs: torch.Tensor, grid: Grid) -> None:
    launch(_narrow, programs(out), a, b, out, pairs, hidden((*out.shape[-2:], a.shape[-1])), grid, SIDE)
