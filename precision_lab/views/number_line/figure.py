"""Panels about a format: its values near one number, and its range beside the others'."""

import math

from precision_lab.core.common.display import number
from precision_lab.core.formats import FORMATS, Format
from ..shared.marks import Spec, label, points, row_bars, vertical_line
from ..shared.panels import Panel, axis, compose, log2_ticks, row_axis
from ..shared.style import CLIPPED, ROUNDED, SUBNORMAL, TEXT, plain_text

NEIGHBOURS = 5
PRESETS = "bf16", "fp16", "e5m2", "e4m3", "e2m1"


def _marks(name: str, values: dict[float, float], height: float, symbol: str, color: str) -> Spec:
    """Returns a row of markers. `values` gives the value that each position on the axis stands for."""
    hovers, edge = [number(value, 12) for value in values.values()], {"color": color, "width": 2}
    return points(values, [height] * len(values), color, name, hovers, symbol=symbol, size=16, line=edge)


def _digits_to_tell_apart(values: list[float]) -> int:
    return next(n for n in range(3, 18) if len({f"{value:.{n}g}" for value in values}) == len(values))


def _neighbourhood(format: Format, code: int, wanted: float) -> Panel:
    """Returns the stored value among the format's nearest values.

    Whatever is past the format's last value is drawn apart, so that it never seems to be that value.
    """
    sign_bit, magnitude = divmod(code, 2 ** (format.bits - 1))
    sign = -1 if sign_bit else 1
    stored, last = format.decode(code), format.encode(format.max)
    if math.isnan(stored) and not math.isnan(wanted):
        sign = -1 if wanted < 0 else 1
    codes = range(max(min(magnitude, last) - NEIGHBOURS, 0), min(magnitude + NEIGHBOURS, last) + 1)
    values = [sign * format.decode(neighbour) + 0.0 for neighbour in codes]  # adding 0 turns −0 into 0
    digits = 1 + _digits_to_tell_apart(values)
    end, room = values[-1], abs(values[-1] - values[0]) / 8
    ticks = {value: number(value, digits) for value in values}
    if max(map(len, ticks.values())) > 8:  # they would touch
        nearest = codes.index(min(magnitude, last))
        ticks = {value: ticks[value] for value in values[nearest % 2 :: 2]}
    traces = [_marks(f"values of {plain_text(format.name)}", {v: v for v in values}, 0, "line-ns", TEXT)]
    labels, positions = [], list(values)
    if math.isnan(stored):
        labels.append(label("NaN has no place on this line", values[len(values) // 2]))
    else:
        position = stored if math.isfinite(stored) else end + 3 * sign * room
        traces.append(_marks("stored", {position: stored}, 0, "circle", ROUNDED))
        ticks.setdefault(position, number(stored))
        positions.append(position)
    if math.isfinite(wanted):
        is_off_the_scale = abs(wanted) > abs(end) + 1.5 * room
        position = end + 1.5 * sign * room if is_off_the_scale else wanted
        traces.append(_marks("wanted", {position: wanted}, 0.6, "triangle-down", CLIPPED))
        positions.append(position)
        labels.append(label("wanted", position, "left", xshift=12))
        if is_off_the_scale:
            ticks[position] = f"{number(wanted, 6)}<br>(not to scale)"
    x = axis("", (min(positions) - 0.8 * room, max(positions) + room), ticks, showgrid=False)
    return Panel("The values nearby", traces, x, {"range": [-0.5, 1], "visible": False}, labels=labels)


def _ranges(format: Format, value: float) -> Panel:
    """Returns the range of the format beside those of the presets, with a line at the value."""
    formats = list(dict.fromkeys([*(FORMATS[name] for name in PRESETS), format]))

    def spans(name: str, color: str, ends: list[tuple[float, float]]) -> Spec:
        hovers = [f"{name}: {number(low)} to {number(high, 6)}" for low, high in ends]
        bars = row_bars([math.log2(high / low) for low, high in ends], color, name, hovers)
        return bars | {"base": [math.log2(low) for low, _ in ends]}

    traces = [
        spans("subnormal", SUBNORMAL, [(f.min_subnormal, f.min_normal) for f in formats]),
        spans("normal", ROUNDED, [(f.min_normal, f.max) for f in formats]),
    ]
    log2_value = math.log2(abs(value)) if math.isfinite(value) and value else None
    lines = [] if log2_value is None else [vertical_line(log2_value, CLIPPED, "above", dash="dash")]
    reach = max(32, abs(log2_value or 0) + 4)
    x = axis("magnitude (bf16 runs from 2⁻¹³³ to 2¹²⁸)", (-reach, reach), log2_ticks(-reach, reach))
    y = row_axis([f.name.removeprefix("custom ") for f in formats], formats.index(format))
    return Panel("Range", traces, x, y, lines)


def value_figure(format: Format, code: int, wanted: float) -> Spec:
    """Returns the value of the bit pattern `code` among its neighbours, above the ranges of the formats.

    `wanted` is NaN where no number was asked for.
    """
    nearby, ranges = _neighbourhood(format, code, wanted), _ranges(format, wanted)
    spec = compose(nearby.at(up=(0.77, 1)), ranges.at(up=(0, 0.47)), height=340, l=80)
    spec["layout"]["barmode"] = "overlay"
    return spec
