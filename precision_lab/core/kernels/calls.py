"""Runs the arithmetic on tensors. Arguments are already checked."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import torch

from ..common.progress import Progress
from . import drivers
from .allocation import empty_like
from .grids import BFLOAT16_EPS, GIVEN_RULE, scale_grid
from .jobs import ELEMENTS, SCALE, TOTALS, CastInputs, Job, Stack, Target, fits_gpu_tiles, seed_key, seed_keys
from .layout import BlockScales, KeyTiles, Operand, as_matrix, as_stored
from .maths import arithmetic
from .maths.accumulation import CoreStep
from .maths.arithmetic import Grid, ScaleRule

LARGE = 1 << 24  # values that are worth compiling a GPU kernel for their scheme
PIECE = 1 << 32  # multiplications that take under a second. A compiled loop cannot be interrupted.


def cast(x: torch.Tensor, grid: Grid, seed: int | None = None) -> torch.Tensor:
    """Returns x rounded to the grid, in float32, or in float64 if x is."""
    x, layout, transposed = as_stored(x, (torch.float32, torch.bfloat16, torch.float64), 4)
    out = empty_like(x, torch.float64 if x.dtype == torch.float64 else torch.float32)
    if x.numel():
        # Rows and columns matter only to stochastic rounding of a transposed tensor.
        if not transposed or seed is None:
            layout = layout.flat
        drivers.driver_for(x, "cast").cast(x, out, layout, grid, seed_key(seed))
    return out


def _quantize_as_operand(
    job: Job,
    x: torch.Tensor,
    values: torch.Tensor,
    elements: torch.Tensor,
    decodes: torch.Tensor,
    seed: int | None,
) -> torch.Tensor:
    """Returns `Totals`, after filling the other tensors by the GPU's kernels for a product's operands."""
    x, values, elements = map(as_matrix, (x, values, elements))
    targets = Target(x.shape, x.stride(), values.dtype), Target(x.shape, x.stride(), elements.dtype, ELEMENTS)
    job = job._replace(targets=targets, scales=Target(decodes.shape, decodes.stride(), decodes.dtype))
    keys = None if seed is None else seed_keys([seed])
    inputs = CastInputs(x.new_zeros(1, TOTALS, dtype=torch.float64), keys=keys)
    drivers.load("gpu.operands").cast((job,), [(x, [values, elements], decodes, inputs)])
    return inputs.totals[0, :SCALE]


def quantize(
    x: torch.Tensor,
    block: tuple[int, int],
    rule: ScaleRule,
    grid: Grid,
    seed: int | None,
    given: BlockScales | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, Any]:
    """Returns values, elements (in bfloat16 where exact), scales, and `Totals` as an array on the device.

    -1 in `block` is a whole axis. Scales that are `given` take the place of the rule.
    """
    x, layout, transposed = as_stored(x, (torch.float32, torch.bfloat16), 6)
    height, width = stored_block = block[::-1] if transposed else block
    height = max(layout.rows, 1) if height == -1 else height
    width = max(layout.columns, 1) if width == -1 else width
    down, across = -(-layout.rows // height), -(-layout.columns // width)

    values = empty_like(x, torch.float32)
    elements = empty_like(x, torch.bfloat16 if grid.eps >= BFLOAT16_EPS else torch.float32)
    if given is None:
        scales = BlockScales(values.new_empty(down, across))
    else:
        scales, rule = given.as_stored(transposed), GIVEN_RULE
    decodes = scales.decodes.T if transposed else scales.decodes
    totals: Any
    if down * across == 0:
        totals = np.zeros(SCALE)
    elif x.is_cuda and x.numel() >= LARGE and given is None and fits_gpu_tiles(block, rule):
        stack = Stack(layout.rows, layout.columns, 1, False, transposed, *stored_block)
        job = Job(stack, x.itemsize, rule, grid, scale_grid(rule), None, False)
        totals = _quantize_as_operand(job, x, values, elements, decodes, seed)
    else:
        block = min(height, layout.rows), min(width, layout.columns)
        if down * across == 1 and not (transposed and seed is not None):
            layout = layout.flat
            block = layout[:2]
        totals = drivers.driver_for(x, "quantize").quantize(
            x, values, elements, scales, layout, block, rule, grid, scale_grid(rule), seed_key(seed)
        )
    return values, elements, decodes, totals


def _batch_pairs(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Returns the numbers of the two operands of each matrix of a @ b, so broadcasting copies neither."""
    if a.dim() == b.dim() == 2:
        return a.new_zeros(1, 2, dtype=torch.int64)
    numbers = (torch.arange(x.shape[:-2].numel(), device=x.device).view(x.shape[:-2]) for x in (a, b))
    return torch.stack(torch.broadcast_tensors(*numbers), dim=-1).view(-1, 2)


def _is_long(out: torch.Tensor, k: int) -> bool:
    """Returns whether the product with this result and this K should be computed in pieces."""
    return out.is_cpu and out.numel() * k > 2 * PIECE and (out.dim() > 2 or len(out) > 64)


def _in_pieces(
    a: torch.Tensor, b: torch.Tensor, out: torch.Tensor
) -> Iterator[tuple[int, int, slice, torch.Tensor]]:
    """Yields each piece: the numbers of its matrices of a and b, its rows, and those rows of the result."""
    m, n = out.shape[-2:]
    progress = Progress("gemm")
    height = max(PIECE // (n * a.shape[-1]) // 64, 1) * 64
    pairs, matrices = _batch_pairs(a, b).tolist(), out.view(-1, m, n)
    pieces = list(product(range(len(matrices)), range(0, m, height)))
    for done, (number, top) in enumerate(pieces, 1):
        i, j = pairs[number]
        rows = slice(top, top + height)
        yield i, j, rows, matrices[number, rows]
        progress(done, len(pieces))


def _matrix_of(x: torch.Tensor, number: int) -> torch.Tensor:
    """Returns the matrix with this number in x's flattened batch."""
    return x[torch.unravel_index(torch.tensor(number), x.shape[:-2])] if x.dim() > 2 else x


def narrow_matmul(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, grid: Grid) -> None:
    """Adds a @ b to `out` one product at a time, rounding to the grid after each. All are float32."""
    if grid.kind != arithmetic.FLOAT:
        raise ValueError("accumulate must be a floating-point format, not an integer format or nf4.")
    if _is_long(out, a.shape[-1]):
        b = b.contiguous()
        for i, j, rows, part in _in_pieces(a, b, out):
            narrow_matmul(_matrix_of(a, i)[rows], _matrix_of(b, j), part, grid)
    elif out.numel() and a.shape[-1]:
        drivers.driver_for(out, "matmul").narrow(
            a.contiguous(), b.contiguous(), out, _batch_pairs(a, b), grid
        )


def _rows_of(x: Operand, matrix: int, rows: slice) -> Operand:
    """Returns these rows of one matrix of the operand's batch, dense."""
    part = x.mapped(lambda batch: _matrix_of(batch, matrix)[rows])
    return part if part.elements.T.is_contiguous() else part.contiguous()


def tensor_core_product(
    a: Operand, b: Operand, start: torch.Tensor, step: CoreStep, grid: Grid
) -> torch.Tensor:
    """Returns start + a @ bᵀ, added a step at a time.

    It may overwrite `start`, which is contiguous float32.
    """
    m, n = start.shape[-2:]
    if n < 16 and n < m:  # lanes run along N, and the arithmetic is symmetric
        return tensor_core_product(b, a, start.mT.contiguous(), step, grid).mT.contiguous()
    if _is_long(start, a.elements.shape[-1]):
        for i, j, rows, part in _in_pieces(a.elements, b.elements, start):
            left, right = _rows_of(a, i, rows), _rows_of(b, j, slice(None))
            part.copy_(tensor_core_product(left, right, part, step, grid))
        return start
    pairs = _batch_pairs(a.elements, b.elements)
    drivers.driver_for(start, "tensor_core").product(a, b, start, pairs, step, grid)
    return start


def tiled_product(
    a: Operand, b: Operand, step: CoreStep, grid: Grid, tiles: KeyTiles, rescales: torch.Tensor | None
) -> torch.Tensor:
    """Returns attention's a @ bᵀ in float32. The operands are contiguous, and b's batch broadcasts to a's.

    `rescales` is contiguous, with a row for each of a's. Column i multiplies the sums after turn i.
    """
    out = a.elements.new_zeros(*a.elements.shape[:-1], b.elements.shape[-2], dtype=torch.float32)
    if out.numel():
        pairs = _batch_pairs(a.elements, b.elements)
        drivers.driver_for(out, "tensor_core").product(a, b, out, pairs, step, grid, tiles, rescales)
    return out


def measure(x: torch.Tensor, elements: torch.Tensor, values: torch.Tensor, grid: Grid) -> Any:
    """Returns `Totals`, as an array, for a quantisation that another library or a user's function did."""
    dense = [y.float().contiguous() for y in (x, elements, values)]
    return drivers.driver_for(x, "tally").measure(*dense, grid)
