"""Panels about a format: its values near one number, and its range beside the others'."""

import math

from precision_lab.core.common.display import number
from precision_lab.core.formats import FORMATS, Format
from ..shared.style import (
    CLIPPED,
    ROUNDED,
    SUBNORMAL,
    TEXT,
    Panel,
    Spec,
    axis_title,
    compose,
    log2_ticks,
    plain_text,
    vertical_line,
)

NEIGHBOURS = 5
PRESETS = "bf16", "fp16", "e5m2", "e4m3", "e2m1"


def _marks(name: str, values: dict[float, float], height: float, symbol: str, color: str) -> Spec:
    """Returns a row of markers. `values` gives the value that each position on the axis stands for."""
    return {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "x": list(values),
        "y": [height] * len(values),
        "marker": {"symbol": symbol, "size": 16, "color": color, "line": {"color": color, "width": 2}},
        "text": [number(value, 12) for value in values.values()],
        "hoverinfo": "text",
    }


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
        labels.append({"text": "NaN has no place on this line", "x": values[len(values) // 2]})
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
        labels.append({"text": "wanted", "x": position, "xanchor": "left", "xshift": 12})
        if is_off_the_scale:
            ticks[position] = f"{number(wanted, 6)}<br>(not to scale)"
    x = {
        "range": [min(positions) - 0.8 * room, max(positions) + room],
        "tickvals": list(ticks),
        "ticktext": list(ticks.values()),
        "showgrid": False,
    }
    return Panel("The values nearby", traces, x, {"range": [-0.5, 1], "visible": False}, labels=labels)


def _ranges(format: Format, value: float) -> Panel:
    """Returns the range of the format beside those of the presets, with a line at the value."""
    formats = list(dict.fromkeys([*(FORMATS[name] for name in PRESETS), format]))

    def spans(name: str, color: str, ends: list[tuple[float, float]]) -> Spec:
        return {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "base": [math.log2(low) for low, _ in ends],
            "x": [math.log2(high / low) for low, high in ends],
            "y": list(range(len(ends))),
            "marker": {"color": color},
            "hovertext": [f"{name}: {number(low)} to {number(high, 6)}" for low, high in ends],
            "hoverinfo": "text",
        }

    traces = [
        spans("subnormal", SUBNORMAL, [(f.min_subnormal, f.min_normal) for f in formats]),
        spans("normal", ROUNDED, [(f.min_normal, f.max) for f in formats]),
    ]
    log2_value = math.log2(abs(value)) if math.isfinite(value) and value else None
    lines = []
    if log2_value is not None:
        lines.append(vertical_line(log2_value, color=CLIPPED, dash="dash") | {"layer": "above"})
    reach = max(32, abs(log2_value or 0) + 4)
    x = {
        "range": [-reach, reach],
        **log2_ticks(-reach, reach),
        **axis_title("magnitude (bf16 runs from 2⁻¹³³ to 2¹²⁸)"),
    }
    names = [plain_text(f.name.removeprefix("custom ")) for f in formats]
    names = [f"<b>{name}</b> " if f == format else f"{name} " for f, name in zip(formats, names, strict=True)]
    y = {"tickvals": list(range(len(names))), "ticktext": names, "autorange": "reversed", "showgrid": False}
    return Panel("Range", traces, x, y, lines)


def number_line(format: Format, code: int, wanted: float) -> Spec:
    """Returns the value of the bit pattern `code` among its neighbours, above the ranges of the formats.

    `wanted` is NaN where no number was asked for.
    """
    panels = (
        (_neighbourhood(format, code, wanted), (0, 1), (0.77, 1)),
        (_ranges(format, wanted), (0, 1), (0, 0.47)),
    )
    spec = compose(panels, 340)
    spec["layout"]["barmode"] = "overlay"
    return spec
