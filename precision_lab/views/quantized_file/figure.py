"""The figure that holds a quantised file against the schemes."""

import math
from itertools import cycle, groupby

import pandas as pd

from precision_lab.core.common.display import counted, number, percent
from ..shared.style import (
    SERIES,
    TEXT,
    Panel,
    Spec,
    compose,
    finite,
    last_letters,
    plain_text,
    row_axis,
    text_column,
    vertical_line,
)
from .numbers import FileComparison, layer_kind

FILE = "#9A6FE0"
MOST_LABELS, LONGEST_LABEL, LONGEST_TITLE = 12, 14, 26
WIDEST_LINEAR = 6  # the ratio of the largest error to the least
Lines = dict[str, tuple[str, str]]  # each scheme's colour and dash


def _shortened(text: str, longest: int) -> str:
    return plain_text(last_letters(text, longest))


def _kind_label(kind: str) -> str:
    words = [word for word in kind.removesuffix("[*]").split(".") if word not in ("*", "weight")]
    return _shortened(words[-1] if words else "", LONGEST_LABEL)


def _positions(names: pd.Index) -> tuple[pd.Series, dict[str, float]]:
    """Returns each layer's position on the x axis, and the middle of each kind of layer.

    All kinds are equally wide, so that their labels fit.
    """
    positions: dict[str, float] = {}
    middles: dict[str, float] = {}
    for start, (kind, group) in enumerate(groupby(names, layer_kind)):
        members = list(group)
        positions |= {
            name: start + 0.08 + 0.84 * (at + 0.5) / len(members) for at, name in enumerate(members)
        }
        middles[kind] = start + 0.5
    return pd.Series(positions), middles


def _error_axis(errors: list[float]) -> tuple[Spec, float, float]:
    """Returns the axis, with its bottom and top.

    It is logarithmic where large errors would flatten the others.
    """
    positive = [error for error in errors if 0 < error < math.inf] or [1.0]
    least, top = min(positive), 1.1 * max(positive)
    if top < WIDEST_LINEAR * least:
        bottom = 0 if 0 in errors else 0.8 * least
        return {"type": "linear", "range": [bottom, top], "tickformat": ".4~%"}, bottom, top
    bottom = max(least, top / 1e4) / 1.5
    ends = [math.log10(bottom), math.log10(top)]
    steps = (1, 2, 5) if ends[1] - ends[0] < 3 else (1,)
    ticks = [
        step * 10.0**decade for decade in range(math.floor(ends[0]), math.ceil(ends[1])) for step in steps
    ]
    return (
        {"type": "log", "range": ends, "tickvals": ticks, "ticktext": list(map(percent, ticks))},
        bottom,
        top,
    )


def _scheme_line(name: str, errors: pd.Series, positions: pd.Series, line: tuple[str, str]) -> Spec:
    x: list[float] = []
    y: list[float] = []
    for _, group in errors.groupby(positions.astype(int)):
        across, up = positions[group.index].tolist(), group.tolist()
        if len(group) == 1:  # one point would draw no line
            across, up = [across[0] - 0.4, across[0] + 0.4], up * 2
        x += [*across, math.nan]
        y += [*up, math.nan]
    return {
        "type": "scatter",
        "mode": "lines",
        "name": plain_text(name),
        "x": finite(x),
        "y": finite(y),
        "line": {"color": line[0], "dash": line[1], "width": 1.5},
        "hoverinfo": "skip",
    }


def _hover(name: str, layer: pd.Series, scheme_errors: pd.Series) -> str:
    lines = [f"<b>{plain_text(name)}</b>", f"the file ({layer.format}): {percent(layer.error)}"]
    lines += [f"{plain_text(scheme)}: {percent(error)}" for scheme, error in scheme_errors.items()]
    return "<br>".join(lines)


def _file_points(
    layers: pd.DataFrame, errors: pd.DataFrame, positions: pd.Series, heights: pd.Series
) -> list[Spec]:
    traces = []
    for is_far_off, group in layers.assign(position=range(len(layers))).groupby("is_far_off"):
        hovers = [_hover(name, row, errors.loc[name]) for name, row in group.iterrows()]
        size = 9 if is_far_off or len(layers) < 60 else 6
        traces.append(
            {
                "type": "scatter",
                "mode": "markers",
                "name": "the file, far off" if is_far_off else "the file",
                "x": finite(positions[group.index]),
                "y": finite(heights[group.index]),
                "customdata": group.position.tolist(),
                "marker": {"color": FILE, "size": size, "symbol": "x" if is_far_off else "circle"},
                "hovertext": hovers,
                "hoverinfo": "text",
                "cliponaxis": False,
            }
        )
    return traces


def _layers_panel(layers: pd.DataFrame, errors: pd.DataFrame, lines: Lines, of: str) -> Panel:
    positions, middles = _positions(layers.index)
    y, bottom, top = _error_axis([*layers.error, *errors.to_numpy().flat])
    # The lines lie over the points, which would hide the scheme that the file agrees with.
    traces = _file_points(layers, errors, positions, layers.error.fillna(top).clip(bottom, top))
    traces += [
        _scheme_line(name, errors[name].clip(bottom, top), positions, line) for name, line in lines.items()
    ]
    labelled = list(middles)[:: math.ceil(len(middles) / MOST_LABELS)]
    x = {
        "range": [0, len(middles)],
        "tickvals": [middles[kind] for kind in labelled],
        "ticktext": list(map(_kind_label, labelled)),
        "tickangle": 0 if len(labelled) < 9 else 25,
        "tickfont": {"size": 12},
        "showgrid": False,
    }
    shapes = [vertical_line(positions[of], color=TEXT, width=1)] if of in positions else []
    return Panel("Balanced error of each layer, by kind and then by depth", traces, x, y, shapes)


def _ranking_panel(summary: pd.DataFrame, lines: Lines, title: str) -> Panel:
    colours = [FILE, *(lines.get(name, (TEXT,))[0] for name in summary.index[1:])]
    labels = ["<b>▸ the file</b> ", *(f"{_shortened(name, LONGEST_LABEL)} " for name in summary.index[1:])]
    table = summary.assign(colour=colours, label=labels).sort_values("error", kind="stable")
    right = 1.04 * max(filter(math.isfinite, table.error), default=0) or 1.0
    rows = list(range(len(table)))
    notes = [
        percent(error) + ("" if math.isnan(bits) else f" · {number(bits)} bits")
        for error, bits in zip(table.error, table.bits_per_value, strict=True)
    ]
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": rows,
        "x": finite(table.error.clip(upper=right)),
        "marker": {"color": table.colour.tolist()},
        "hoverinfo": "skip",
        "showlegend": False,
    }
    return Panel(
        title,
        [bars, text_column(notes, right)],
        {"range": [0, 2.2 * right], "visible": False},
        row_axis(table.label.tolist()),
    )


def nearest_width(comparison: FileComparison, of: str | None) -> int:
    """Returns the element width, among the schemes', that is nearest the file's.

    For a file of more than 8 bits, it is the width of the scheme whose error is nearest.
    """
    summary = comparison.summary(of)
    file, schemes = summary.iloc[0], summary.iloc[1:].dropna(subset="element_bits")
    if schemes.empty:
        return int(file.element_bits)
    column = "element_bits" if file.element_bits <= 8 else "error"
    distances = (schemes[column] - file[column]).abs().fillna(math.inf)
    return int(schemes.element_bits.iloc[distances.argmin()])


def file_against_schemes(comparison: FileComparison, of: str | None, bits: int | None) -> Spec:
    """Returns each layer beside the schemes of `bits` bits, and a ranking for the layer or format `of`."""
    summary, layers = comparison.summary(of), comparison.layers
    of = layers.format.value_counts().index[0] if of is None else of
    widths = comparison.scheme_bits.element_bits
    bits = nearest_width(comparison, of) if bits is None else bits
    if bits not in set(widths.fillna(bits)):
        raise ValueError(f"No scheme in this comparison has elements of {bits} bits.")
    # A function that does not tell its width is drawn at every width.
    lines = dict(zip(widths.index[widths.fillna(bits) == bits], cycle(SERIES)))
    errors = comparison.scheme_errors.loc[layers.index, list(lines)]
    if of in layers.index:
        title = _shortened(of.removesuffix(".weight"), LONGEST_TITLE)
    else:
        title = f"Median of {counted((layers.format == of).sum(), 'layer')}"
    panels = [
        (_layers_panel(layers, errors, lines, of), (0, 0.59), (0, 1)),
        (_ranking_panel(summary, lines, title), (0.73, 0.985), (0, 1)),
    ]
    return compose(panels, max(350, 110 + 20 * len(summary)))
