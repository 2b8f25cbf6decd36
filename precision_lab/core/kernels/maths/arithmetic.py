"""The arithmetic, written once.

As it stands this is NumPy code. `bind` rebuilds it over Numba's SIMD vectors for the CPU and over Triton's
blocks for the GPU, by swapping the primitives. So it uses only those primitives and operators, and it
branches only on settings, never on data. Each operation is one IEEE operation in the type of its lanes.
"""

from typing import Any, NamedTuple

from .primitives import (
    absolute,
    bits,
    divide,
    floor,
    from_bits,
    like,
    maximum,
    minimum,
    no_index,
    rint,
    where,
)

Lanes = Any  # a NumPy array, a SIMD vector or a Triton block, or a tuple of them

INF = float("inf")
FLOAT32_MAX = 3.4028234663852886e38
FLOAT32_MIN_NORMAL = 2.0**-126
TOP_BINADE = 2.0**127
CLIP_MARGIN = 1 + 2.0**-20  # an amax can come back this much smaller from its scales' own rounding

# Codes start at 2 because Triton compiles a separate kernel for an argument that is 0 or 1.
# `Grid.rounding`. NEAREST_EVEN_EXPONENT is for formats with no mantissa, and NEAREST_EVEN_WIDE for those that
# saturate but are too wide for `saturate_to_even`.
NEAREST_EVEN, NEAREST_EVEN_EXPONENT, NEAREST_EVEN_WIDE, NEAREST_AWAY, DIRECTED, STOCHASTIC = range(2, 8)
# `Grid.kind`. SHORT_NF4 has NF4's levels rounded to four decimals.
FLOAT, INTEGER, NF4, SHORT_NF4 = range(2, 6)
# `Grid.scaling`: times the encode scale, or over the decode scale. DIVIDE_AND_SHIFT adds the zero point
# before it rounds, and the others add it after.
MULTIPLY, DIVIDE, DIVIDE_AND_SHIFT = range(2, 5)
# `ScaleRule.kind`, for the rules that `quantize` applies itself. All but FIXED and GIVEN use a block's amax.
FIXED, GIVEN, QUOTIENT, POWER_OF_TWO, E8M0_UP, E8M0_FLOOR, STEP, TWO_LEVEL = range(2, 10)
# `ScaleRule.kind`, for the rules of `candidates`: a zero point, and four-over-six by each of its two errors.
AFFINE, LEAST_ABSOLUTE, LEAST_SQUARES = range(10, 13)
# `ScaleRule.kind`: the encode scale that a history gives or, where that is 0, one from the tensor's own amax.
DELAYED = 13


class Grid(NamedTuple):
    """A format and a way of rounding to it, as run-time numbers."""

    rounding: int
    direction: float  # for DIRECTED: 1 up, −1 down, 0 toward zero
    min_normal: float
    eps: float
    half_steps: float  # half the number of values in a binade
    largest: float
    overflow: float  # infinity or NaN: what a magnitude above `largest` becomes, unless it is clipped
    clips_at: float  # how far both ends are from `centre` if the grid saturates, otherwise −1
    unsigned: float  # the magnitude that carries no sign: 0 if the format lacks −0, otherwise −1
    centre: float  # −½ where two's complement is used in full, otherwise 0
    kind: int
    scaling: int


class ScaleRule(NamedTuple):
    """How a block gets its scales, as run-time numbers.

    An encode scale takes a value to the format's units, and a decode scale takes it back.
    """

    kind: int
    factor: float  # a constant of the rule; for FIXED, the decode scale
    encode_limit: float  # the largest encode scale; for FIXED, the encode scale
    least_amax: float = 0.0
    least_step: float = 0.0  # this and the next are for STEP and AFFINE
    empty_step: float = 1.0  # the scale of a block of zeros
    scale_max: float = 0.0  # under two levels, the block scale that the tensor's amax gets; otherwise 0
    scale_format_max: float = 0.0
    fixed_amax: float = 0.0  # under two levels, what stands in for the tensor's amax, if it is not 0


def uniform(index: Lanes, key_low: Lanes, key_high: Lanes) -> Lanes:
    """Returns a float32 in (0, 1) that depends only on the int32 index and the two halves of a key."""
    # Two rounds of xorshift and multiply. The masks make the signed shifts logical.
    mixed = index + key_low
    mixed = (mixed ^ ((mixed >> 16) & 0xFFFF)) * 0x21F0AAAD
    mixed = (mixed ^ ((mixed >> 15) & 0x1FFFF) ^ key_high) * 0x735A2D97
    return from_bits(((mixed >> 9) & 0x7FFFFF) | 0x3F800000) - (1.0 - 2.0**-24)


def binade(x: Lanes) -> Lanes:
    """Returns the largest power of two not above |x|: 0 for a subnormal, infinity for infinity and NaN."""
    return from_bits(bits(x) & bits(like(x, INF)))


def in_steps(x: Lanes, grid: Grid) -> Any:
    """Returns x in units of the grid's spacing around it, and the power of two that sets that spacing."""
    power = minimum(maximum(binade(x), grid.min_normal), TOP_BINADE)
    # Negating the exponent field gives 2 / power, which is a normal number for every power.
    return x * from_bits(bits(like(x, INF)) - bits(power)) * grid.half_steps, power


def with_sign_of(x: Lanes, magnitude: Lanes) -> Lanes:
    return from_bits(bits(magnitude) | (bits(x) ^ bits(absolute(x))))


def saturate_to_even(x: Lanes, grid: Grid) -> Lanes:
    """Returns x clipped and rounded to nearest even, by Veltkamp's splitting.

    `pivot` is so large that its last bit is worth one step of the grid, so the inner subtraction rounds.
    """
    one = like(x, 1.0)
    last_bit = from_bits(bits(one) + 1) - one
    splitter = from_bits(bits(like(x, grid.eps)) - bits(last_bit) + bits(one)) + 1  # eps / last_bit + 1
    magnitude = where(absolute(x) > grid.largest, grid.largest, absolute(x))
    pivot = maximum(magnitude, grid.min_normal) * splitter
    return with_sign_of(x, pivot - (pivot - magnitude))


def round_magnitude(x: Lanes, grid: Grid, index: Lanes, key_low: Lanes, key_high: Lanes) -> Lanes:
    """Returns |x| rounded to the grid's spacing, under the roundings that `rint` cannot do."""
    magnitude = absolute(x)
    steps, power = in_steps(magnitude, grid)
    whole = floor(steps)
    fraction = steps - whole
    if grid.rounding == STOCHASTIC:
        rounded = (
            where(like(x, uniform(index, key_low, key_high)) < fraction, whole + 1, whole) * grid.eps * power
        )
    elif grid.rounding == NEAREST_AWAY:
        rounded = where(fraction >= 0.5, whole + 1, whole) * grid.eps * power
    elif grid.rounding == NEAREST_EVEN_EXPONENT:
        # With no mantissa the exponent code decides a tie. `min_normal` has code 1.
        lowest_exponent_bit = bits(like(x, 1.0)) - bits(like(x, 0.5))
        odd = (bits(power) ^ bits(like(x, grid.min_normal))) & lowest_exponent_bit == 0
        away = (fraction > 0.5) | ((fraction == 0.5) & odd & (whole > 0))
        rounded = where(away, whole + 1, whole) * grid.eps * power
    else:
        outward, rounded = x * grid.direction > 0, whole * grid.eps * power
        away = outward & (rounded < magnitude)
        rounded = where(~outward & (magnitude < INF), minimum(rounded, grid.largest), rounded)
        rounded = where(away, rounded + grid.eps * power, rounded)
    return rounded


def round_to_grid(x: Lanes, grid: Grid, index: Lanes, key_low: Lanes, key_high: Lanes) -> Lanes:
    """Returns x rounded once to the grid. Only stochastic rounding reads the index and the key."""
    if grid.rounding == NEAREST_EVEN and grid.clips_at > 0:
        rounded = saturate_to_even(x, grid)
    else:
        if grid.rounding == NEAREST_EVEN or grid.rounding == NEAREST_EVEN_WIDE:
            steps, power = in_steps(x, grid)
            rounded = rint(steps) * grid.eps * power
        else:
            rounded = with_sign_of(x, round_magnitude(x, grid, index, key_low, key_high))
        if grid.clips_at > 0:
            rounded = where(rounded > grid.largest, grid.largest, rounded)
            rounded = where(rounded < -grid.largest, -grid.largest, rounded)
        else:
            rounded = where(absolute(rounded) > grid.largest, rounded * grid.overflow, rounded)
    if grid.unsigned == 0:
        rounded = where(rounded == 0, 0.0, rounded)
    return rounded


def round_nearest(x: Lanes, grid: Grid) -> Lanes:
    """Returns x rounded once to a grid whose rounding is not stochastic."""
    return round_to_grid(x, grid, no_index(x), 0, 0)


def larger_magnitude(amax: Lanes, x: Lanes) -> Lanes:
    """Returns the larger of amax and |x|. It skips NaN and keeps infinity, as Transformer Engine does."""
    return maximum(absolute(x), amax)


def quotient_scale(target: Lanes, amax: Lanes, limit: Lanes) -> Lanes:
    """Returns the encode scale that takes amax to the target, or 1 if amax is 0 or infinite."""
    scale = divide(like(amax, target), amax)
    return where((amax == 0) | (amax == INF), 1.0, where(scale == INF, limit, scale))


def step_scales(span: Lanes, rule: ScaleRule) -> Any:
    """Returns the encode and decode scales that cut a span into `rule.factor` steps; 1 if it is infinite."""
    step = maximum(divide(span, like(span, rule.factor)), rule.least_step)
    decode = where(step == 0, rule.empty_step, where(step == INF, 1.0, step))
    return minimum(divide(like(span, 1.0), decode), FLOAT32_MAX), decode


def outer_amax(tensor_amax: Lanes, rule: ScaleRule) -> Lanes:
    """Returns the amax that the second level is made for."""
    fixed = like(tensor_amax, rule.fixed_amax)
    return where(fixed > 0, fixed, tensor_amax)


def outer_encode_scale(tensor_amax: Lanes, rule: ScaleRule, grid: Grid) -> Lanes:
    """Returns the encode scale of the second level, which all the blocks share."""
    largest = like(tensor_amax, grid.largest) * rule.scale_max
    return quotient_scale(largest, outer_amax(tensor_amax, rule), FLOAT32_MAX)


def two_level_encode(decode: Lanes, tensor_amax: Lanes, rule: ScaleRule, grid: Grid) -> Lanes:
    """Returns the encode scale that undoes both a block's decode scale and the second level."""
    one = like(decode, 1.0)
    return minimum(
        divide(one, decode * divide(one, outer_encode_scale(tensor_amax, rule, grid))), FLOAT32_MAX
    )


def two_level_scales(amax: Lanes, tensor_amax: Lanes, rule: ScaleRule, grid: Grid, scale_grid: Grid) -> Any:
    """Returns a block's encode scale, and its decode scale, which is rounded to `scale_grid`."""
    decode = round_nearest(amax * (outer_encode_scale(tensor_amax, rule, grid) * rule.factor), scale_grid)
    return two_level_encode(decode, tensor_amax, rule, grid), decode


def derive_scales(amax: Lanes, shared: Lanes, rule: ScaleRule, grid: Grid, scale_grid: Grid) -> Any:
    """Returns the encode and decode scales of blocks with these amaxes.

    `shared` is the whole tensor's amax under TWO_LEVEL, and the history's encode scale under DELAYED.
    """
    one = like(amax, 1.0)
    if rule.kind == FIXED:
        encode, decode = like(amax, rule.encode_limit), like(amax, rule.factor)
    elif rule.kind == TWO_LEVEL:
        encode, decode = two_level_scales(amax, like(amax, shared), rule, grid, scale_grid)
    elif rule.kind == DELAYED:
        own = maximum(quotient_scale(rule.factor, amax, FLOAT32_MAX), FLOAT32_MIN_NORMAL)
        encode = where(like(amax, shared) > 0, like(amax, shared), own)
        decode = divide(one, encode)
    elif rule.kind == STEP:
        encode, decode = step_scales(maximum(amax, rule.least_amax), rule)
    elif rule.kind == E8M0_UP or rule.kind == E8M0_FLOOR:
        if rule.kind == E8M0_UP:
            needed = amax * rule.factor
            decode = where(binade(needed) < needed, maximum(binade(needed) * 2, FLOAT32_MIN_NORMAL), needed)
            decode = where(needed <= like(amax, FLOAT32_MIN_NORMAL) * 0.5, 0.0, decode)
        else:
            decode = binade(amax) * rule.factor
        decode = minimum(maximum(decode, like(amax, FLOAT32_MIN_NORMAL) * 0.5), TOP_BINADE)
        encode = minimum(divide(one, decode), TOP_BINADE)  # 2^−127 is 0 to a CPU set to flush subnormals
    else:
        encode = quotient_scale(grid.largest, maximum(amax, rule.least_amax), rule.encode_limit)
        if rule.kind == POWER_OF_TWO:
            encode = binade(encode)
        encode = maximum(encode, FLOAT32_MIN_NORMAL)
        decode = divide(one, encode)
    return encode, decode


def outer_scale(tensor_amax: Lanes, rule: ScaleRule, grid: Grid) -> Lanes:
    """Returns the decode scale that all blocks share: NVFP4's second level, and otherwise 1."""
    scale = like(tensor_amax, 1.0)
    if rule.scale_max > 0:
        scale = divide(outer_amax(tensor_amax, rule), like(tensor_amax, grid.largest) * rule.scale_max)
    return scale


def tally(x: Lanes, element: Lanes, value: Lanes, grid: Grid, counts: Lanes, sums: Lanes) -> Any:
    """Returns the counts and the sums, with these finite inputs and what became of them added.

    `counts` are the first three fields of `kernels.Totals`, and `sums` are its five sums, which keep their
    type. Zeros add nothing, so drivers pad with them.
    """
    # Joining comparisons is slow without AVX-512, so each one picks an operand of the next.
    lost = value == 0
    size = where(lost, INF, absolute(element - grid.centre))
    flushed = where(lost, x, 0.0) != 0
    clipped = where(size == grid.clips_at, absolute(x), 0.0) > absolute(value) * CLIP_MARGIN
    error, signal = like(sums[0], value - x), like(sums[0], x)
    square = error * error
    counts = (
        where(clipped, counts[0] + 1, counts[0]),
        where(flushed, counts[1] + 1, counts[1]),
        where(size < grid.min_normal, counts[2] + 1, counts[2]),
    )
    sums = (
        sums[0] + signal * signal,
        sums[1] + error,
        sums[2] + where(clipped, square, 0.0),
        sums[3] + where(lost, square, 0.0),
        sums[4] + where(clipped, 0.0, where(lost, 0.0, square)),
    )
    return counts, sums


def tally_rounded(x: Lanes, value: Lanes, sums: Lanes) -> Any:
    """Returns the sums that `tally` would, at a third of the cost, if it would count nothing."""
    error = value - x
    return sums[0] + x * x, sums[1] + error, sums[2], sums[3], sums[4] + error * error


def float32_suffices(amax: Lanes, squares: Lanes) -> Lanes:
    """Returns whether a tile's float32 tally can be trusted, given its amax and all its squares added up.

    If not, something was not finite or the squares underflowed, and the driver tallies the tile again in
    float64, through `set_aside`.
    """
    return (squares < INF) & ((amax > 2.0**-30) | (amax == 0))


def set_aside(x: Lanes, value: Lanes, counts: Lanes) -> Any:
    """Returns x and the value with what is not finite hidden from `tally`, and the updated counts.

    The two counts are of the inputs that are not finite, and of the values that overflowed.
    """
    finite = absolute(x) < INF
    overflowed = finite & ~(absolute(value) < INF)
    counts = where(finite, counts[0], counts[0] + 1), where(overflowed, counts[1] + 1, counts[1])
    x = where(finite, x, 0.0)
    return x, where(finite & ~overflowed, value, x), counts
