"""The arithmetic of accumulators, under the same rules as `arithmetic` and bound with it.

A tensor core's step has three parts, and the drivers supply the loops over its products:

1. `largest` is the largest power of two among the running sum (`sum_power`) and the products, whose powers
   are the products of their operands' (`operand_power`).
2. Every term is cut to a whole number of units of `largest` × 2^−F (`per_unit`), and added.
3. `finish_step` rounds the total into the accumulator.
"""

from typing import NamedTuple

from .arithmetic import INF, NEAREST_EVEN, TOP_BINADE, Grid, Lanes, binade, round_nearest
from .primitives import bits, from_bits, like, maximum, minimum, trunc, where, widen


class CoreStep(NamedTuple):
    """A tensor core's instruction and how a product uses it, as run-time numbers."""

    terms: int
    group: int  # products that share their scales
    exact_groups: int  # whether a group is added exactly before it is cut
    units: float  # 2^F
    fits_float32: int  # whether a cut product fits an int32, or an exact group a float32
    lowest_power: float  # the floor under `largest`, times 2^100 so that it is a normal float32
    scale_length: int  # how many elements share a block scale
    scales_inside: int  # whether the instruction applies them; if not, promotion does
    scale_min_normal: float
    promote_every: int  # elements between moves of the running sum to a true float32; 0 for never


def add_product(total: Lanes, a: Lanes, b: Lanes, grid: Grid) -> Lanes:
    """Returns total + a·b, rounded once to a narrow accumulator. It works in float64, where a·b is exact."""
    return like(total, round_nearest(widen(total) + widen(a) * widen(b), grid))


def operand_power(x: Lanes, lowest: Lanes, highest: Lanes) -> Lanes:
    """Returns the power of two that aligns x. A subnormal counts as the smallest normal, and zero gives 0."""
    return where(x == 0, x * x, minimum(maximum(binade(x), lowest), highest))


def sum_power(total: Lanes, step: CoreStep, grid: Grid) -> Lanes:
    """Returns the power of two that aligns the running sum, in float64, and no lower than the core allows."""
    power = widen(operand_power(total, grid.min_normal, TOP_BINADE))
    return maximum(power, like(power, step.lowest_power) * 2.0**-100)


def scale_power(scale: Lanes, step: CoreStep) -> Lanes:
    """Returns the power of two that aligns a block scale, in float64."""
    return operand_power(widen(scale), step.scale_min_normal, INF)


def per_unit(largest: Lanes, step: CoreStep) -> Lanes:
    """Returns 2^F / largest. A term times this is a count of units."""
    return from_bits(bits(like(largest, INF)) - bits(largest)) * (step.units * 0.5)


def from_units(units: Lanes, per_unit: Lanes) -> Lanes:
    """Returns the number that a count of units stands for."""
    return units * from_bits(bits(like(units, INF)) - bits(per_unit)) * 0.5


def cut_mantissa(x: Lanes, grid: Grid) -> Lanes:
    """Returns x cut toward zero to the grid's precision, whatever its size."""
    return from_bits(bits(x) & (bits(like(x, 1.0)) - bits(like(x, 1.0) + grid.eps)))


def finish_step(units: Lanes, per_unit: Lanes, grid: Grid) -> Lanes:
    """Returns the new running sum, from a count of units, in float64. It is never −0."""
    total = from_units(units, per_unit)
    if grid.rounding == NEAREST_EVEN:
        total = round_nearest(total, grid)
    else:
        # Cut toward zero, first to whole subnormals. Unlike an IEEE cut, a sum of 2^128 or more overflows.
        spacing = like(total, grid.min_normal) * grid.eps
        per_spacing = from_bits(bits(like(total, INF)) - bits(spacing)) * 0.5
        total = cut_mantissa(trunc(total * per_spacing) * spacing, grid)
    return total + 0.0


def promote(total: Lanes, partial: Lanes, scale_a: Lanes, scale_b: Lanes) -> Lanes:
    """Returns total + partial × (scale_a × scale_b), as a float32 fused multiply-add gives it."""
    return like(total, widen(total) + widen(partial) * widen(scale_a * scale_b))
