"""Runs the arithmetic on tensors. Arguments are already checked."""

from typing import Any

import numpy as np
import torch

from . import drivers
from .grids import BFLOAT16_EPS, scale_grid
from .jobs import ELEMENTS, SCALE, TOTALS, CastInputs, Job, Stack, Target, fits_gpu_tiles, seed_key, seed_keys
from .layout import BlockScales, Operand, as_matrix, as_stored, batch_pairs, empty_like
from .maths import arithmetic
from .maths.accumulation import CoreStep
from .maths.arithmetic import Grid, ScaleRule
from .pieces import in_pieces, is_long, matrix_of

LARGE = 1 << 24  # values that are worth compiling a GPU kernel for their scheme
_GIVEN = ScaleRule(arithmetic.GIVEN, 1.0, 1.0)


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
    inputs = CastInputs(
        x.new_zeros(1, TOTALS, dtype=torch.float64), keys=None if seed is None else seed_keys([seed])
    )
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
    height, width = block[::-1] if transposed else block
    height = max(layout.rows, 1) if height == -1 else height
    width = max(layout.columns, 1) if width == -1 else width
    down, across = -(-layout.rows // height), -(-layout.columns // width)

    values = empty_like(x, torch.float32)
    elements = empty_like(x, torch.bfloat16 if grid.eps >= BFLOAT16_EPS else torch.float32)
    if given is None:
        scales = BlockScales(values.new_empty(down, across))
    else:
        scales, rule = given.as_stored(transposed), _GIVEN
    totals: Any
    if down * across == 0:
        totals = np.zeros(SCALE)
    elif x.is_cuda and x.numel() >= LARGE and given is None and fits_gpu_tiles(block, rule):
        stack = Stack(
            layout.rows, layout.columns, 1, False, transposed, *(block[::-1] if transposed else block)
        )
        job = Job(stack, x.itemsize, rule, grid, scale_grid(rule), None, False)
        totals = _quantize_as_operand(
            job, x, values, elements, scales.decodes.T if transposed else scales.decodes, seed
        )
    else:
        block = min(height, layout.rows), min(width, layout.columns)
        if down * across == 1 and not (transposed and seed is not None):
            layout = layout.flat
            block = layout[:2]
        totals = drivers.driver_for(x, "quantize").quantize(
            x, values, elements, scales, layout, block, rule, grid, scale_grid(rule), seed_key(seed)
        )
    return values, elements, scales.decodes.T if transposed else scales.decodes, totals


def narrow_matmul(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, grid: Grid) -> None:
    """Adds a @ b to `out` one product at a time, rounding to the grid after each. All are float32."""
    if grid.kind != arithmetic.FLOAT:
        raise ValueError("accumulate must be a floating-point format, not an integer format or nf4.")
    if is_long(out, a.shape[-1]):
        b = b.contiguous()
        for i, j, rows, part in in_pieces(a, b, out):
            narrow_matmul(matrix_of(a, i)[rows], matrix_of(b, j), part, grid)
    elif out.numel() and a.shape[-1]:
        drivers.driver_for(out, "matmul").narrow(a.contiguous(), b.contiguous(), out, batch_pairs(a, b), grid)


def _rows_of(x: Operand, matrix: int, rows: slice) -> Operand:
    """Returns these rows of one matrix of the operand's batch, dense."""
    elements = matrix_of(x.elements, matrix)[rows]
    scales = None if x.scales is None else matrix_of(x.scales, matrix)[rows]
    return x._replace(
        elements=elements if elements.T.is_contiguous() else elements.contiguous(), scales=scales
    )


def tensor_core_product(
    a: Operand, b: Operand, start: torch.Tensor, step: CoreStep, grid: Grid
) -> torch.Tensor:
    """Returns start + a @ bᵀ, added a step at a time.

    It may overwrite `start`, which is contiguous float32.
    """
    m, n = start.shape[-2:]
    if n < 16 and n < m:  # lanes run along N, and the arithmetic is symmetric
        return tensor_core_product(b, a, start.mT.contiguous(), step, grid).mT.contiguous()
    if is_long(start, a.elements.shape[-1]):
        for i, j, rows, part in in_pieces(a.elements, b.elements, start):
            part.copy_(
                tensor_core_product(_rows_of(a, i, rows), _rows_of(b, j, slice(None)), part, step, grid)
            )
        return start
    drivers.driver_for(start, "tensor_core").product(
        a, b, start, batch_pairs(a.elements, b.elements), step, grid
    )
    return start


def measure(x: torch.Tensor, elements: torch.Tensor, values: torch.Tensor, grid: Grid) -> Any:
    """Returns `Totals`, as an array, for a quantisation that another library or a user's function did."""
    return drivers.driver_for(x, "tally").measure(
        *(y.float().contiguous() for y in (x, elements, values)), grid
    )
