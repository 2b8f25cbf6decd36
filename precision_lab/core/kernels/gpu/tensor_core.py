"""The kernel of an emulated tensor-core product. It works in float64, which holds every product."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..layout import KeyTiles, Operand
from ..maths.accumulation import CoreStep
from ..maths.arithmetic import Grid
from .bound import arithmetic
from .launching import hidden, launch, memory, read, revealed
from .matmul import SIDE, output_tile, programs
from .primitives import Lanes, like, maximum, trunc, widen

# Attention can have few sums and a long chain of steps for each. A warp then takes only a small tile of them,
# and each of its threads one term of a step. A card runs about a thousand such warps at a time, and a step
# of a full tile takes about ten times as long.
SMALL_SIDE, WARP, MOST_WARPS = 2, 32, 8192


class Rows(NamedTuple):
    """The rows of one operand that a program multiplies."""

    elements: Lanes  # as `memory` gives them
    starts: Lanes
    lengths: Lanes  # K, or 0 for a row beyond the matrix
    stride: Lanes  # along K
    lowest: Lanes  # limits on an element's power of two
    highest: Lanes
    scales: Lanes


@triton.jit
def _element(x: Rows, t: Lanes) -> Lanes:
    return read(x.elements, x.starts + t * x.stride, t < x.lengths)


@triton.jit
def _power(x: Rows, t: Lanes) -> Lanes:
    return widen(arithmetic.operand_power(_element(x, t), x.lowest, x.highest))


@triton.jit
def _scale(x: Rows, t: Lanes, step: CoreStep) -> Lanes:
    return tl.load(x.scales + t // step.scale_length, t < x.lengths, 1.0)


@triton.jit
def _terms(first: Lanes, width: tl.constexpr) -> Lanes:
    """Returns `width` places along K, on a leading axis if there are several."""
    return first if width == 1 else first + tl.arange(0, width)[:, None, None]


@triton.jit
def _added(terms: Lanes, width: tl.constexpr) -> Lanes:
    """Returns the sum of what `_terms` spread out. It is exact, so the order does not matter."""
    return terms if width == 1 else tl.sum(terms, 0)


@triton.jit
def _step(
    total: Lanes, a: Rows, b: Rows, start: Lanes, step: CoreStep, grid: Grid, width: tl.constexpr
) -> Lanes:
    """Returns the running sums after the instruction that begins at `start` along K."""
    largest, done = arithmetic.sum_power(total, step, grid), start
    while done < start + step.terms:
        t = _terms(done, width)
        left, right = _power(a, t), _power(b, t)
        if step.scales_inside != 0:
            left *= arithmetic.scale_power(_scale(a, t, step), step)
            right *= arithmetic.scale_power(_scale(b, t, step), step)
        largest = maximum(left * right if width == 1 else tl.max(left * right, 0), largest)
        done += width
    per_unit = arithmetic.per_unit(largest, step)
    units, pending, done = trunc(widen(total) * per_unit), like(largest, 0.0), start
    while done < start + step.terms:
        t = _terms(done, width)
        left, right = widen(_element(a, t)), widen(_element(b, t))
        if step.scales_inside != 0:
            left *= widen(_scale(a, t, step))
            right *= widen(_scale(b, t, step))
        done += width
        if step.exact_groups == 0:
            units += _added(trunc(left * right * per_unit), width)
        else:
            pending += _added(left * right, width)
            if done % step.group == 0:
                units, pending = units + trunc(pending * per_unit), like(largest, 0.0)
    return like(total, arithmetic.finish_step(units, per_unit, grid))


@triton.jit
def _steps(result: Lanes, start: Lanes, stop: Lanes, work: Lanes, width: tl.constexpr) -> Lanes:
    """Returns the result plus the products from `start` to `stop` along K."""
    left, right, scaled, step, grid = work
    running = like(result, 0.0) if step.promote_every != 0 else result
    while start < stop:
        running = _step(running, left, right, start, step, grid, width)
        done = start + step.terms
        if step.promote_every == 0:
            result = running
        elif done % step.promote_every == 0 or done >= stop:
            scale_a = tl.full(left.starts.shape, 1.0, tl.float32)
            scale_b = tl.full(right.starts.shape, 1.0, tl.float32)
            if scaled != 0 and step.scales_inside == 0:
                scale_a, scale_b = _scale(left, start, step), _scale(right, start, step)
            result, running = arithmetic.promote(result, running, scale_a, scale_b), like(result, 0.0)
        start = done
    return result


@triton.jit
def _in_tiles(running: Lanes, k: Lanes, row: Lanes, tiles: Lanes, work: Lanes, width: tl.constexpr) -> Lanes:
    """Returns the sum over all of K, as `KeyTiles` describes it. `row` counts the rows of the whole batch."""
    length, first, promote_every, forwards, is_rescaled = revealed(tiles[1])
    last = (k - 1) // length
    promoted, turn = like(running, 0.0), last * 0
    while turn <= last:
        start = tl.where(forwards != 0, turn, last - turn) * length
        running = _steps(running, start, tl.minimum(start + length, k), work, width)
        if promote_every > length and (first + start + forwards * length) % tl.maximum(promote_every, 1) == 0:
            promoted, running = promoted + running, like(running, 0.0)
        if is_rescaled != 0 and turn < last:
            rescale = tl.load(tiles[0] + row * last + turn, work[0].lengths > 0, 1.0)
            promoted, running = promoted * rescale, running * rescale
        turn += 1
    return running + promoted


@triton.jit
def _rows(
    x: Lanes, scales: Lanes, settings: Lanes, matrix: Lanes, row: Lanes, k: Lanes, step: CoreStep
) -> Lanes:
    rows, row_stride, stride, lowest, highest = settings
    scales += (matrix * rows + row) * tl.cdiv(k, step.scale_length)
    starts, lengths = matrix * rows * k + row * row_stride, tl.where(row < rows, k, 0)
    return Rows(x, starts, lengths, stride, lowest, highest, scales)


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
    settings: Lanes,
    step: Lanes,
    grid: Grid,
    tiles: Lanes,
    side: tl.constexpr,
    width: tl.constexpr,
) -> None:
    k, scaled = revealed(settings)
    a_settings, b_settings, step = revealed(a_settings), revealed(b_settings), CoreStep(*revealed(step))
    batch, row, column, offset, inside = output_tile(a_settings[0], b_settings[0], side)
    left = _rows(a, a_scales, a_settings, tl.load(pairs + 2 * batch), row, k, step)
    right = _rows(b, b_scales, b_settings, tl.load(pairs + 2 * batch + 1), column, k, step)
    result, work = tl.load(out + offset, inside, 0.0), (left, right, scaled, step, grid)
    if tiles is None:
        result = _steps(result, tl.zeros((), tl.int64), k, work, width)
    else:
        result = _in_tiles(result, k, batch * a_settings[0] + row, tiles, work, width)
    tl.store(out + offset, result, inside)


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
    def arguments_of(x: Operand) -> tuple[object, ...]:
        scales = out if x.scales is None else x.scales  # unread, where None would compile another kernel
        return memory(x.elements), scales, hidden((*x.geometry, x.lowest, x.highest))

    settings = hidden((a.elements.shape[-1], a.scales is not None))
    arguments = out, pairs, *arguments_of(a), *arguments_of(b), settings, hidden(step), grid
    tiling = tiles and (out if rescales is None else rescales, hidden((*tiles, rescales is not None)))
    if tiles and programs(out, SMALL_SIDE) <= MOST_WARPS:
        width = math.gcd(step.group if step.exact_groups else step.terms, WARP)
        launch(_product, programs(out, SMALL_SIDE), *arguments, tiling, SMALL_SIDE, width, num_warps=1)
    else:
        launch(_product, programs(out), *arguments, tiling, SIDE, 1)
