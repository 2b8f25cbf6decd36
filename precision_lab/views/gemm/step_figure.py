"""The picture of one tensor-core step."""

import math

from precision_lab.core.ops.products.explain_step import StepExplanation
from ..shared.style import CLIPPED, ROUNDED, SUBNORMAL, Panel, axis_title, log2_ticks

COLORS = SUBNORMAL, ROUNDED, "#F5C9A6", CLIPPED  # a kept 0 and 1, a lost 0 and 1


def _digits(value: float) -> dict[int, int]:
    """Returns the binary digits of |value| by their exponents, from the leading 1 to the last."""
    if value == 0 or not math.isfinite(value):
        return {}
    numerator, denominator = abs(value).as_integer_ratio()
    first = numerator.bit_length() - denominator.bit_length()
    return {first - i: int(digit) for i, digit in enumerate(f"{numerator:b}".rstrip("0"))}


def step_panel(step: StepExplanation) -> Panel:
    """Returns each term of the step as a column of bits, with a line under the last bit that is kept."""
    cut, digits = round(math.log2(step.unit)), [_digits(term) for term in step.terms]
    used = [cut - 3, cut + 3, *(exponent for bits in digits for exponent in bits)]
    exponents = range(max(min(used), cut - 24), max(used) + 2)

    def color_index(bits: dict[int, int], exponent: int) -> int | None:
        if exponent not in bits:
            return None
        is_lost = exponent < cut
        return 2 + bits[exponent] if is_lost else bits[exponent]

    heatmap = {
        "type": "heatmap",
        "z": [[color_index(bits, exponent) for bits in digits] for exponent in exponents],
        "y0": exponents[0] + 0.5,
        "zmin": -0.5,
        "zmax": 3.5,
        "xgap": 3,
        "ygap": 1,
        "colorscale": [[(i + end) / 4, color] for i, color in enumerate(COLORS) for end in (0, 1)],
        "showscale": False,
        "hoverinfo": "skip",
    }
    hover = {
        "type": "bar",
        "base": exponents[0],
        "y": [len(exponents)] * len(digits),
        "opacity": 0,
        "hovertext": [
            f"{exact:.9g} is cut to {kept:.9g}" for exact, kept in zip(step.terms, step.kept, strict=True)
        ],
        "hoverinfo": "text",
        "showlegend": False,
    }
    right, height = len(digits) - 0.5, (cut - exponents[0]) / len(exponents)
    line = {"type": "line", "x0": -0.5, "x1": right, "y0": height, "y1": height, "layer": "above"}
    ticks = list(range(0, len(digits), max((len(digits) - 1) // 4, 1)))
    x = {
        "range": [-0.5, right],
        "tickvals": ticks,
        "ticktext": ["sum", *map(str, ticks[1:])],
        "showgrid": False,
    }
    y = {"range": [exponents[0], exponents[-1] + 1], **log2_ticks(exponents[0], exponents[-1], 6)}
    return Panel(
        f"One step, from K = {step.first:,}: the bits below the line fall off",
        [heatmap, hover],
        x | axis_title("the running sum, then each product (dark bits are 1, light bits 0)"),
        y | axis_title("worth of a bit"),
        [line | {"line": {"color": CLIPPED, "width": 1.5}}],
    )
