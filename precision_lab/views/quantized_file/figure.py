"""The figure that holds a quantised file against the schemes."""

import math
from itertools import cycle, groupby

import pandas as pd

from precision_lab.core.common.display import counted, number, percent
from ..shared.marks import Spec, line, points, row_bars, row_notes, vertical_line
from ..shared.panels import Panel, axis, compose, percent_ticks, row_axis
from ..shared.style import SERIES, SMALL, TEXT, plain_text, shortened
from .numbers import FileComparison, layer_kind

FILE = "#9A6FE0"
MOST_LABELS, LONGEST_LABEL, LONGEST_TITLE = 12, 14, 26
WIDEST_LINEAR = 6  # the ratio of the largest error to the least
Lines = dict[str, tuple[str, str]]  # each scheme's colour and dash


def _kind_label(kind: str) -> str:
    words = [word for word in kind.removesuffix("[*]").split(".") if word not in ("*", "weight")]
    return plain_text(shortened(words[-1] if words else "", LONGEST_LABEL))


def _positions(names: pd.Index) -> tuple[pd.Series, dict[str, float]]:
    """Returns each layer's position on the x axis, and the middle of each kind of layer.

    All kinds are equally wide, so that their labels fit.
    """
    positions: dict[str, float] = {}
    middles: dict[str, float] = {}
    for start, (kind, group) in enumerate(groupby(names, layer_kind)):
        members = list(group)
        for at, name in enumerate(members):
            positions[name] = start + 0.08 + 0.84 * (at + 0.5) / len(members)
        middles[kind] = start + 0.5
    return pd.Series(positions), middles


def _error_axis(errors: list[float]) -> tuple[Spec, float, float]:
    """Returns the axis, with its bottom and top. It is logarithmic if large errors would flatten the rest."""
    positive = [error for error in errors if 0 < error < math.inf] or [1.0]
    least, top = min(positive), 1.1 * max(positive)
    if top < WIDEST_LINEAR * least:
        bottom = 0 if 0 in errors else 0.8 * least
        return axis("", (bottom, top), type="linear", tickformat=".4~%"), bottom, top
    bottom = max(least, top / 1e4) / 1.5
    low, high = math.log10(bottom), math.log10(top)
    steps = (1, 2, 5) if high - low < 3 else (1,)
    ticks = [step * 10.0**decade for decade in range(math.floor(low), math.ceil(high)) for step in steps]
    return axis("", (low, high), percent_ticks(ticks), type="log"), bottom, top


def _broken_between_kinds(errors: pd.Series, positions: pd.Series) -> pd.Series:
    """Returns the errors by position, with a NaN after each kind of layer."""
    x: list[float] = []
    y: list[float] = []
    for _, group in errors.groupby(positions.astype(int)):
        across, up = positions[group.index].tolist(), group.tolist()
        if len(group) == 1:  # one point would draw no line
            across, up = [across[0] - 0.4, across[0] + 0.4], up * 2
        x += [*across, math.nan]
        y += [*up, math.nan]
    return pd.Series(y, x)


def _hover(name: str, layer: pd.Series, scheme_errors: pd.Series) -> str:
    lines = [f"<b>{plain_text(name)}</b>", f"the file ({layer.format}): {percent(layer.error)}"]
    lines += [f"{plain_text(scheme)}: {percent(error)}" for scheme, error in scheme_errors.items()]
    return "<br>".join(lines)


def _layers_panel(layers: pd.DataFrame, errors: pd.DataFrame, lines: Lines, of: str) -> Panel:
    positions, middles = _positions(layers.index)
    y, bottom, top = _error_axis([*layers.error, *errors.to_numpy().flat])
    traces = []
    for is_far_off, group in layers.assign(number=range(len(layers))).groupby("is_far_off"):
        name, symbol = ("the file, far off", "x") if is_far_off else ("the file", "circle")
        hovers = [_hover(layer, row, errors.loc[layer]) for layer, row in group.iterrows()]
        heights, size = group.error.fillna(top).clip(bottom, top), 9 if is_far_off or len(layers) < 60 else 6
        dots = points(positions[group.index], heights, FILE, name, hovers, size=size, symbol=symbol)
        traces.append(dots | {"customdata": group.number.tolist(), "cliponaxis": False})
    # The lines lie over the points, which would hide the scheme that the file agrees with.
    for name, (color, dash) in lines.items():
        values = _broken_between_kinds(errors[name].clip(bottom, top), positions)
        traces.append(line(values, color, plain_text(name), dash=dash, width=1.5))
    labelled = list(middles)[:: math.ceil(len(middles) / MOST_LABELS)]
    ticks, angle = {middles[kind]: _kind_label(kind) for kind in labelled}, 0 if len(labelled) < 9 else 25
    x = axis("", (0, len(middles)), ticks, tickangle=angle, tickfont=SMALL, showgrid=False)
    shapes = [vertical_line(positions[of], TEXT, width=1)] if of in positions else []
    return Panel("Balanced error of each layer, by kind and then by depth", traces, x, y, shapes)


def _ranking_panel(summary: pd.DataFrame, lines: Lines, title: str) -> Panel:
    colours = [FILE, *(lines.get(name, (TEXT,))[0] for name in summary.index[1:])]
    table = summary.assign(colour=colours).sort_values("error", kind="stable")
    right = 1.04 * max(filter(math.isfinite, table.error), default=0) or 1.0
    notes = [
        percent(error) + ("" if math.isnan(bits) else f" · {number(bits)} bits")
        for error, bits in zip(table.error, table.bits_per_value, strict=True)
    ]
    traces = [row_bars(table.error.clip(upper=right), table.colour.tolist()), row_notes(notes, right)]
    y = row_axis([shortened(name, LONGEST_LABEL) for name in table.index], table.colour.tolist().index(FILE))
    return Panel(title, traces, axis("", (0, 2.2 * right), visible=False), y)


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


def file_against_schemes(result: FileComparison, of: str | None = None, bits: int | None = None) -> Spec:
    """Returns the figure of `studies.compare_quantized`: each layer's error, beside `result.summary(of)`.

    The schemes whose elements have `bits` bits are drawn as lines.
    """
    summary, layers = result.summary(of), result.layers
    of = layers.format.value_counts().index[0] if of is None else of
    widths = result.scheme_bits.element_bits
    bits = nearest_width(result, of) if bits is None else bits
    if bits not in set(widths.fillna(bits)):
        raise ValueError(f"No scheme in this comparison has elements of {bits} bits.")
    # A function that does not tell its width is drawn at every width.
    lines = dict(zip(widths.index[widths.fillna(bits) == bits], cycle(SERIES)))
    errors = result.scheme_errors.loc[layers.index, list(lines)]
    if of in layers.index:
        title = plain_text(shortened(of.removesuffix(".weight"), LONGEST_TITLE))
    else:
        title = f"Median of {counted((layers.format == of).sum(), 'layer')}"
    by_layer, ranking = _layers_panel(layers, errors, lines, of), _ranking_panel(summary, lines, title)
    height = max(350, 110 + 20 * len(summary))
    return compose(by_layer.at((0, 0.59)), ranking.at((0.73, 0.985)), height=height)
