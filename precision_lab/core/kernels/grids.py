"""A format and a rounding, as the numbers that a kernel takes."""

import math
from functools import lru_cache

from ..formats import BF16, E4M3, UE5M3, Format, IntegerFormat, ListedFormat
from .maths import arithmetic
from .maths.arithmetic import Grid, ScaleRule

BFLOAT16_EPS = 2.0**-7
GIVEN_RULE = ScaleRule(arithmetic.GIVEN, 1.0, 1.0)  # for scales that were chosen beforehand
ROUNDINGS = {
    "nearest_even": (arithmetic.NEAREST_EVEN, 0.0),
    "nearest_away": (arithmetic.NEAREST_AWAY, 0.0),
    "toward_zero": (arithmetic.DIRECTED, 0.0),
    "up": (arithmetic.DIRECTED, 1.0),
    "down": (arithmetic.DIRECTED, -1.0),
    "stochastic": (arithmetic.STOCHASTIC, 0.0),
}


@lru_cache(maxsize=1024)
def make_grid(format: Format, rounding: str, saturate: bool) -> Grid:
    code, direction = ROUNDINGS[rounding]
    if isinstance(format, ListedFormat):
        return _listed_grid(format, code, direction)
    if code == arithmetic.NEAREST_EVEN and format.mantissa_bits == 0:
        code = arithmetic.NEAREST_EVEN_EXPONENT
    # Splitting drops at least two of float32's bits, and multiplies by about 2 to the power of their number.
    splits = format.mantissa_bits <= 21 and max(format.max, format.min_normal) * format.eps < 2.0**104
    if code == arithmetic.NEAREST_EVEN and saturate and not splits:
        code = arithmetic.NEAREST_EVEN_WIDE
    return Grid(
        rounding=code,
        direction=direction,
        min_normal=format.min_normal,
        eps=format.eps,
        half_steps=0.5 / format.eps,
        largest=format.max,
        overflow=math.inf if format.specials == "ieee" else math.nan,
        clips_at=format.max if saturate else -1.0,
        unsigned=0.0 if format.specials == "fnuz" else -1.0,
        centre=0.0,
        kind=arithmetic.FLOAT,
        scaling=arithmetic.MULTIPLY,
    )


def _listed_grid(format: ListedFormat, rounding: int, direction: float) -> Grid:
    is_integer = isinstance(format, IntegerFormat)
    return Grid(
        rounding=rounding,
        direction=direction,
        min_normal=format.min_normal / 2,  # below every element, so that none counts as subnormal
        eps=BFLOAT16_EPS if is_integer else 2.0**-23,  # of the dtype that holds the elements
        half_steps=0.0,
        largest=format.max,
        overflow=math.nan,
        clips_at=(format.max - format.min) / 2,
        unsigned=0.0,
        centre=(format.max + format.min) / 2,
        kind=arithmetic.INTEGER if is_integer else arithmetic.NF4,
        scaling=arithmetic.DIVIDE,
    )


BF16_GRID = make_grid(BF16, "nearest_even", False)
E4M3_GRID, _UE5M3_GRID = (make_grid(format, "nearest_even", True) for format in (E4M3, UE5M3))


def scale_grid(rule: ScaleRule) -> Grid:
    """Returns the grid that a rule of two levels rounds its block scales to.

    The other rules do not read it.
    """
    return _UE5M3_GRID if rule.scale_format_max == _UE5M3_GRID.largest else E4M3_GRID
