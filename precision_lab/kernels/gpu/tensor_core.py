"""The kernel of an emulated tensor-core product. It works in float64, which holds every product."""

import torch
import triton
import triton.language as tl

from ..accumulation import Step
from ..arithmetic import Grid
from ..layout import Operand
from . import arithmetic, launch, raw, read
from .matmul import SIDE, output_tile, programs
from .primitives import Lanes, like, maximum, trunc, widen


@triton.jit
def _element(x: Lanes, t: Lanes, k: Lanes) -> Lanes:
    """x is what `_rows` gives: row pointers, their mask, K's stride, a power's two limits, and scales."""
    return read(x[0] + t * x[2], x[1] & (t < k))


@triton.jit
def _power(x: Lanes, t: Lanes, k: Lanes) -> Lanes:
    return widen(arithmetic.operand_power(_element(x, t, k), x[3], x[4]))


@triton.jit
def _scale(x: Lanes, t: Lanes, k: Lanes, step: Step) -> Lanes:
    return tl.load(x[5] + t // step.scale_length, x[1] & (t < k), 1.0)


@triton.jit
def _step(total: Lanes, a: Lanes, b: Lanes, start: Lanes, k: Lanes, step: Step, grid: Grid) -> Lanes:
    largest, t = arithmetic.sum_power(total, step, grid), start
    while t < start + step.terms:
        left, right = _power(a, t, k), _power(b, t, k)
        if step.scales_inside != 0:
            left *= arithmetic.scale_power(_scale(a, t, k, step), step)
            right *= arithmetic.scale_power(_scale(b, t, k, step), step)
        largest = maximum(left * right, largest)
        t += 1
    per_unit = arithmetic.per_unit(largest, step)
    units, pending, t = trunc(widen(total) * per_unit), like(largest, 0.0), start
    while t < start + step.terms:
        left, right = widen(_element(a, t, k)), widen(_element(b, t, k))
        if step.scales_inside != 0:
            left *= widen(_scale(a, t, k, step))
            right *= widen(_scale(b, t, k, step))
        pending += left * right
        t += 1
        if step.exact_groups == 0 or t % step.group == 0:
            units, pending = units + trunc(pending * per_unit), like(largest, 0.0)
    return like(total, arithmetic.finish_step(units, per_unit, grid))


@triton.jit
def _rows(x: Lanes, scales: Lanes, settings: Lanes, matrix: Lanes, row: Lanes, k: Lanes, step: Step) -> Lanes:
    elements = x + (matrix * settings[0] * k + row * settings[1])
    scales += (matrix * settings[0] + row) * tl.cdiv(k, step.scale_length)
    return elements, row < settings[0], settings[2], settings[3], settings[4], scales


@triton.jit
def _product(
    out: Lanes,
    pairs: Lanes,
    a: Lanes,
    a_scales: Lanes,
    a_settings: Lanes,
    b: Lanes,
    b_scales: Lanes,
    b_settings: Lanes,
    k: Lanes,
    step: Step,
    grid: Grid,
    scaled: tl.constexpr,
    side: tl.constexpr,
) -> None:
    batch, row, column, offset, inside = output_tile(a_settings[0], b_settings[0], side)
    left = _rows(a, a_scales, a_settings, tl.load(pairs + 2 * batch), row, k, step)
    right = _rows(b, b_scales, b_settings, tl.load(pairs + 2 * batch + 1), column, k, step)
    result = tl.load(out + offset, inside, 0.0)
    running = like(result, 0.0) if step.promote_every != 0 else result
    start = tl.zeros((), tl.int64)
    while start < k:
        running = _step(running, left, right, start, k, step, grid)
        done = start + step.terms
        if step.promote_every == 0:
            result = running
        elif done % step.promote_every == 0 or done >= k:
            scale_a, scale_b = tl.full(row.shape, 1.0, tl.float32), tl.full(column.shape, 1.0, tl.float32)
            if scaled and step.scales_inside == 0:
                scale_a, scale_b = _scale(left, start, k, step), _scale(right, start, k, step)
            result, running = arithmetic.promote(result, running, scale_a, scale_b), like(result, 0.0)
        start = done
    tl.store(out + offset, result, inside)


def product(a: Operand, b: Operand, out: torch.Tensor, pairs: torch.Tensor, step: Step, grid: Grid) -> None:
    left, right = (
        (raw(x.elements), out if x.scales is None else x.scales, (*x.geometry, x.lowest, x.highest))
        for x in (a, b)
    )
    k = a.elements.shape[-1]
    launch(_product, programs(out), out, pairs, *left, *right, k, step, grid, a.scales is not None, SIDE)
