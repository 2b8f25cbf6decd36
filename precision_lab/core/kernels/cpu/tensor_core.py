"""The loops of a tensor-core product. Lanes run along N.

Each tile copies a panel of both operands into rows of SIDE, beside the powers that align them.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange

from ..layout import KeyTiles, Operand
from ..maths.accumulation import CoreStep
from ..maths.arithmetic import DIRECTED, Grid
from .bound import arithmetic
from .memory import read
from .simd import (
    LANES,
    absolute,
    bits,
    broadcast,
    lane_max,
    lanes,
    like,
    load,
    maximum,
    never_inline,
    pointer,
    store,
    trunc,
    where,
    whole,
    widen,
)
from .threads import ceil_div, inline, parallel, serial, share

SIDE, PANEL = 64, 64  # the side of a tile of the result, and about how much of K is copied at a time
SAFE = 50  # float32 holds the products of magnitudes within this many binades of 1 exactly
INT32_TERMS = 16  # an int32 can add this many cut products, as each is below 2^27 units


class OperandMemory(NamedTuple):
    """An operand as rows × K matrices in memory."""

    address: int
    itemsize: int
    rows: int
    row_stride: int
    k_stride: int
    scales: int
    lowest: float
    highest: float


@inline
def _farther_from_one(binades: Any, x: Any) -> Any:
    """Returns the larger of `binades` and how many whole binades lie between |x| and 1. Zero counts as 1."""
    distance = bits(where(x == 0, 1.0, absolute(x))) - bits(like(x, 1.0))
    return maximum(maximum(distance, 0 - distance) >> 23, binades)


@serial
def _pack(
    panel: Any, x: OperandMemory, matrix: int, first: int, count: int, start: int, depth: int, k: int
) -> bool:
    """Returns whether float32 can multiply a panel exactly, after filling its values and its powers."""
    values, powers, filled = panel[0], panel[1], min(depth, k - start)
    origin = matrix * x.rows * k + first * x.row_stride + start * x.k_stride
    width = ceil_div(count, LANES) * LANES
    if x.row_stride != 1:
        for i in range(count):
            for t in range(0, filled, LANES):
                store(
                    powers, t, LANES, read((x.address, x.itemsize), origin + i * x.row_stride + t, filled - t)
                )
            for t in range(filled):
                values[np.uint64(t * SIDE + i)] = powers[np.uint64(t)]
    binades = lanes(np.int32, 0)
    for t in range(depth):
        for i in range(0, width, LANES):
            if t >= filled:
                value = lanes(np.float32, 0.0)
            elif x.row_stride == 1:
                value = read((x.address, x.itemsize), origin + t * x.k_stride + i, count - i)
            else:
                value = load(values, t * SIDE + i, LANES)
            store(values, t * SIDE + i, LANES, value)
            store(powers, t * SIDE + i, LANES, arithmetic.operand_power(value, x.lowest, x.highest))
            binades = _farther_from_one(binades, value)
    return lane_max(binades) < SAFE


@inline
def _pack_scales(
    scales: Any, powers: Any, x: OperandMemory, first: int, count: int, start: int, k: int, step: CoreStep
) -> None:
    """Fills a row of scales, and one of the powers that align them, for each group of an instruction."""
    source, blocks = pointer(x.scales, np.float32), ceil_div(k, step.scale_length)
    for g in range(step.terms // step.group):
        block = min((start + g * step.group) // step.scale_length, blocks - 1)
        for i in range(count):
            scales[g * SIDE + i] = source[(first + i) * blocks + block]
        for i in range(g * SIDE, g * SIDE + count, LANES):
            store(powers, i, LANES, arithmetic.scale_power(load(scales, i, LANES), step))


@inline
def _product_at(zero: Any, a: Any, b: Any, i: int, j: int, t: int) -> Any:
    """Returns term t of row i of a, times the vector of b's rows from j, in the type of `zero`."""
    return like(zero, broadcast(a, t * SIDE + i)) * like(zero, load(b, t * SIDE + j, LANES))


@inline
def _largest_product(zero: Any, a: Any, b: Any, i: int, j: int, start: int, count: int) -> Any:
    largest = zero
    for t in range(count):
        largest = maximum(_product_at(zero, a, b, i, j, start + t), largest)
    return widen(largest)


@inline
def _exact_sum(zero: Any, a: Any, b: Any, i: int, j: int, start: int, count: int) -> Any:
    total = zero
    for t in range(count):
        total = total + _product_at(zero, a, b, i, j, start + t)
    return widen(total)


@inline
def _add_cut_products(
    units: Any, zero: Any, a: Any, b: Any, i: int, j: int, start: int, count: int, factor: Any
) -> Any:
    """Returns `units` plus `count` products, each multiplied by the factor and cut to a whole number."""
    while count > 0:
        part = whole(zero)
        for t in range(min(count, INT32_TERMS)):
            part = part + whole(_product_at(zero, a, b, i, j, start + t) * factor)
        units, start, count = units + part, start + INT32_TERMS, count - INT32_TERMS
    return units


@inline
def _step(zero: Any, scratch: Any, height: int, width: int, start: int, step: CoreStep, grid: Grid) -> None:
    """Runs one instruction for every sum of a tile, with products in the type of `zero`.

    Each of its three parts is a loop of its own, because short chains of operations overlap better.
    """
    (a, a_powers), (b, b_powers), (a_scales, b_scales), (sums, _), scale_powers, (factors, counts) = scratch
    groups, group = step.terms // step.group, step.group
    for j in range(0, width, LANES):
        for i in range(height):
            largest = arithmetic.sum_power(load(sums, i * SIDE + j, LANES), step, grid)
            for g in range(groups):
                power = _largest_product(zero, a_powers, b_powers, i, j, start + g * group, group)
                if step.scales_inside:
                    power = power * broadcast(scale_powers[0], g * SIDE + i)
                    power = power * load(scale_powers[1], g * SIDE + j, LANES)
                largest = maximum(power, largest)
            store(factors, i * LANES, LANES, arithmetic.per_unit(largest, step))
        for i in range(height):
            per_unit = load(factors, i * LANES, LANES)
            units = trunc(widen(load(sums, i * SIDE + j, LANES)) * per_unit)
            for g in range(groups):
                factor = per_unit
                if step.scales_inside:
                    factor = factor * broadcast(a_scales, g * SIDE + i) * load(b_scales, g * SIDE + j, LANES)
                if step.exact_groups:
                    units = units + trunc(_exact_sum(zero, a, b, i, j, start + g * group, group) * factor)
                else:
                    narrow = like(zero, factor)
                    narrow = where(narrow < np.inf, narrow, 0.0)  # it overflows only if every product is zero
                    units = _add_cut_products(units, zero, a, b, i, j, start, group, narrow)
            store(counts, i * LANES, LANES, units)
        for i in range(height):
            units, per_unit = load(counts, i * LANES, LANES), load(factors, i * LANES, LANES)
            store(sums, i * SIDE + j, LANES, arithmetic.finish_step(units, per_unit, grid))


@serial
def _plain_step(
    terms: int, scratch: Any, height: int, width: int, start: int, step: CoreStep, grid: Grid
) -> None:
    """Does what `_step` does, aligning in float32, for a core that applies no scales and cuts its sums.

    Operands must be within SAFE binades of 1, and sums within twice that. Then no sum overflows or is
    subnormal, and none has a bit that aligning to `lowest` would lose.
    """
    never_inline()
    (a, a_powers), (b, b_powers), _, (sums, factors), _, _ = scratch
    zero, lowest = lanes(np.float32, 0.0), max(step.lowest_power * 2.0**-100, 2.0 ** (-2 * SAFE))
    for j in range(0, width, LANES):
        for i in range(0, height, 2):  # two rows share each load of b
            upper = maximum(arithmetic.binade(load(sums, i * SIDE + j, LANES)), lowest)
            lower = maximum(arithmetic.binade(load(sums, (i + 1) * SIDE + j, LANES)), lowest)
            for t in range(start, start + terms):
                upper = maximum(_product_at(zero, a_powers, b_powers, i, j, t), upper)
                lower = maximum(_product_at(zero, a_powers, b_powers, i + 1, j, t), lower)
            store(factors, i * LANES, LANES, arithmetic.per_unit(upper, step))
            store(factors, (i + 1) * LANES, LANES, arithmetic.per_unit(lower, step))
        for i in range(height):
            per_unit = load(factors, i * LANES, LANES)
            units = widen(trunc(load(sums, i * SIDE + j, LANES) * per_unit))
            units = _add_cut_products(units, zero, a, b, i, j, start, terms, per_unit)
            total = arithmetic.from_units(like(zero, arithmetic.cut_mantissa(units, grid)), per_unit)
            store(sums, i * SIDE + j, LANES, total)


@inline
def _pair(x: Any) -> Any:
    """Returns pointers to the first two rows of a matrix."""
    return pointer(x[0].ctypes.data, x.dtype), pointer(x[1].ctypes.data, x.dtype)


@serial
def _product_share(
    task: int,
    tasks: int,
    a: OperandMemory,
    b: OperandMemory,
    out: Any,
    pairs: Any,
    k: int,
    step: CoreStep,
    grid: Grid,
) -> None:
    tile_height = (
        SIDE if len(out) * ceil_div(b.rows, SIDE) >= 2 * tasks else min(SIDE, ceil_div(a.rows, tasks))
    )
    down, across = ceil_div(a.rows, tile_height), ceil_div(b.rows, SIDE)
    depth = step.terms * ceil_div(PANEL, step.terms)
    is_plain = not (step.scales_inside or step.exact_groups) and grid.rounding == DIRECTED
    # Rows start on cache lines.
    memory = np.zeros(4 * depth * SIDE + LANES, np.float32)
    aligned = -memory.ctypes.data % 64 // 4
    panels = memory[aligned : aligned + 4 * depth * SIDE].reshape(4, -1)
    scales = np.ones((2, step.terms // step.group * SIDE), np.float32)
    sums = np.zeros((3, SIDE * SIDE), np.float32)  # running sums, `_plain_step`'s factors and promoted sums
    wide = np.ones((4, max(scales.shape[1], SIDE * LANES)))  # the scales' powers, then factors and counts
    # Arrays would have their references counted at each step. The loops below keep the memory alive.
    scratch = _pair(panels), _pair(panels[2:]), _pair(scales), _pair(sums), _pair(wide), _pair(wide[2:])
    running, result = sums[0], sums[2] if step.promote_every else sums[0]

    first_tile, last_tile = share(task, tasks, len(out) * down * across)
    for tile in range(first_tile, last_tile):
        batch, left, top = tile // (down * across), tile // down % across * SIDE, tile % down * tile_height
        height, width = min(tile_height, a.rows - top), min(SIDE, b.rows - left)
        for i in range(height):
            for j in range(width):
                result[i * SIDE + j] = out[batch, top + i, left + j]
        for panel in range(0, k, depth):
            is_float32_exact = _pack(panels[:2], a, pairs[batch, 0], top, height, panel, depth, k)
            is_float32_exact &= _pack(panels[2:], b, pairs[batch, 1], left, width, panel, depth, k)
            binades = lanes(np.int32, 0)
            for i in range(height if is_plain else 0):
                for j in range(0, width, LANES):
                    binades = _farther_from_one(binades, load(running, i * SIDE + j, width - j))
            is_tame = is_plain and lane_max(binades) < 2 * SAFE
            for start in range(panel, min(panel + depth, k), step.terms):
                done = start + step.terms
                promoting = step.promote_every and (done % step.promote_every == 0 or done >= k)
                if a.scales and (step.scales_inside or promoting):
                    first_a, first_b = pairs[batch, 0] * a.rows + top, pairs[batch, 1] * b.rows + left
                    _pack_scales(scales[0], wide[0], a, first_a, height, start, k, step)
                    _pack_scales(scales[1], wide[1], b, first_b, width, start, k, step)
                step_part = scratch, height, width, start - panel
                if not (is_float32_exact and step.fits_float32):
                    _step(lanes(np.float64, 0.0), *step_part, step, grid)
                elif not is_tame:
                    _step(lanes(np.float32, 0.0), *step_part, step, grid)
                elif step.terms == 4:  # a constant, so that loops this short are unrolled
                    _plain_step(4, *step_part, step, grid)
                else:
                    _plain_step(step.terms, *step_part, step, grid)
                if promoting:
                    _promote(result, running, scales, height, width, step)
        for i in range(height):
            for j in range(width):
                out[batch, top + i, left + j] = result[i * SIDE + j]


@inline
def _promote(result: Any, running: Any, scales: Any, height: int, width: int, step: CoreStep) -> None:
    """Moves a tile's running sums into its float32 result, with any block scales that are applied outside."""
    for i in range(height):
        for j in range(i * SIDE, i * SIDE + width, LANES):
            left = right = lanes(np.float32, 1.0)
            if not step.scales_inside:
                left, right = broadcast(scales, i), load(scales[1], j - i * SIDE, LANES)
            total = arithmetic.promote(load(result, j, LANES), load(running, j, LANES), left, right)
            store(result, j, LANES, total)
            store(running, j, LANES, lanes(np.float32, 0.0))


@parallel
def _product(
    tasks: int, a: OperandMemory, b: OperandMemory, out: Any, pairs: Any, k: int, step: CoreStep, grid: Grid
) -> None:
    if tasks == 1:
        _product_share(np.int64(0), tasks, a, b, out, pairs, k, step, grid)
    else:
        for task in prange(tasks):
            _product_share(np.int64(task), tasks, a, b, out, pairs, k, step, grid)


def _operand_memory(x: Operand) -> OperandMemory:
    scales = 0 if x.scales is None else x.scales.data_ptr()
    return OperandMemory(x.elements.data_ptr(), x.elements.itemsize, *x.geometry, scales, x.lowest, x.highest)


def _add_product(
    a: Operand, b: Operand, out: torch.Tensor, pairs: torch.Tensor, step: CoreStep, grid: Grid
) -> None:
    k, sums = a.elements.shape[-1], out.numpy().reshape(-1, *out.shape[-2:])
    _product(out.numel() * k // 4, _operand_memory(a), _operand_memory(b), sums, pairs.numpy(), k, step, grid)


def product(
    a: Operand,
    b: Operand,
    out: torch.Tensor,
    pairs: torch.Tensor,
    step: CoreStep,
    grid: Grid,
    tiles: KeyTiles | None = None,
    rescales: torch.Tensor | None = None,
) -> None:
    """Adds a @ bᵀ to `out`, as the tensor core would. `pairs` numbers the operands of each matrix."""
    if tiles is None:
        return _add_product(a, b, out, pairs, step, grid)
    length, is_promoted, promoted = tiles.length, tiles.promote_every > tiles.length, torch.zeros_like(out)
    starts = range(0, a.elements.shape[-1], length)
    for turn, start in enumerate(starts if tiles.forwards else reversed(starts)):
        left, right = (x.terms(start, start + length, step.scale_length).contiguous() for x in (a, b))
        _add_product(left, right, out, pairs, step, grid)
        if is_promoted and (tiles.first + start + tiles.forwards * length) % tiles.promote_every == 0:
            promoted.add_(out)
            out.zero_()
        if rescales is not None and turn < len(starts) - 1:
            out.mul_(rescales[..., turn, None])
            if is_promoted:
                promoted.mul_(rescales[..., turn, None])
    out.add_(promoted)
