"""Panels about a format: its values near one number, and its range beside the others'."""

import math

from ..formats import FORMATS, Format
from .style import CLIPPED, ROUNDED, SUBNORMAL, TEXT, Panel, Spec, axis_title, compose, log2_ticks, plain_text

NEIGHBOURS = 5


def _neighbourhood(format: Format, code: int, wanted: float) -> Panel:
    magnitude, sign = code % 2 ** (format.bits - 1), -1 if code >> (format.bits - 1) else 1
    stored, last = format.decode(code), format.encode(format.max)
    codes = range(max(min(magnitude, last) - NEIGHBOURS, 0), min(magnitude + NEIGHBOURS, last) + 1)
    values = [sign * format.decode(each) for each in codes]
    digits = next(n for n in range(3, 18) if len({f"{v:.{n}g}" for v in values}) == len(values))
    low, high = min(values), max(values)
    room = (high - low) / 12

    def marks(name: str, x: list[float], y: float, symbol: str, color: str) -> Spec:
        shown = [min(max(v, low - room / 2), high + room / 2) for v in x if not math.isnan(v)]
        marker = {"symbol": symbol, "size": 18, "color": color, "line": {"color": color, "width": 2}}
        hover = {"text": list(map(repr, x)), "hoverinfo": "text"}
        return {
            "type": "scatter",
            "mode": "markers",
            "name": name,
            "x": shown,
            "y": [y] * len(shown),
            "marker": marker,
            **hover,
        }

    traces = [
        marks(f"values of {plain_text(format.name)}", values, 0, "line-ns", TEXT),
        marks("stored", [stored], 0, "circle", ROUNDED),
        marks("wanted", [wanted], 0.6, "triangle-down", CLIPPED),
    ]
    x = {
        "range": [low - room, high + room],
        "tickvals": values,
        "ticktext": [f"{v:.{digits + 1}g}" for v in values],
    }
    return Panel("The values nearby", traces, x | {"showgrid": False}, {"range": [-0.5, 1], "visible": False})


def _ranges(format: Format, value: float) -> Panel:
    formats = list(
        dict.fromkeys([format, *(FORMATS[name] for name in ("bf16", "fp16", "e5m2", "e4m3", "e2m1"))])
    )

    def spans(name: str, color: str, ends: list[tuple[float, float]]) -> Spec:
        return {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "base": [math.log2(low) for low, _ in ends],
            "x": [math.log2(high / low) for low, high in ends],
            "y": list(range(len(ends))),
            "marker": {"color": color},
            "hovertext": [f"{name}: {low:.3g} to {high:.6g}" for low, high in ends],
            "hoverinfo": "text",
        }

    traces = [
        spans("subnormal", SUBNORMAL, [(f.min_subnormal, f.min_normal) for f in formats]),
        spans("normal", ROUNDED, [(f.min_normal, f.max) for f in formats]),
    ]
    at = math.log2(abs(value)) if math.isfinite(value) and value else None
    line = [
        {"type": "line", "x0": at, "x1": at, "layer": "above", "line": {"color": CLIPPED, "dash": "dash"}}
    ]
    reach = max(32, abs(at or 0) + 4)
    x = {
        "range": [-reach, reach],
        **log2_ticks(-reach, reach),
        **axis_title("magnitude (bf16 goes on to 2¹²⁸)"),
    }
    names = [plain_text(f.name.removeprefix("custom ")) for f in formats]
    y = {"tickvals": list(range(len(names))), "ticktext": names, "autorange": "reversed", "showgrid": False}
    return Panel("Range", traces, x, y, line * (at is not None))


def number_line(format: Format, code: int, wanted: float) -> Spec:
    panels = (
        (_neighbourhood(format, code, wanted), (0, 1), (0.76, 1)),
        (_ranges(format, wanted), (0, 1), (0, 0.5)),
    )
    spec = compose(panels, 380)
    spec["layout"]["barmode"] = "overlay"
    return spec
