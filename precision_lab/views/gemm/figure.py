"""Panels about a matrix product, and about one step of a tensor core."""

import math

import pandas as pd

from precision_lab.core.ops.products.explain_step import StepExplanation
from ..shared.error_lines import (
    cause_lines,
    error_axis,
    error_line,
    gpu_labels,
    gpu_lines,
    length_axis,
    real_line,
)
from ..shared.marks import NOT_IN_LEGEND, Spec, heatmap, trace
from ..shared.panels import Panel, axis, compose, legend_at, log2_ticks
from ..shared.style import ACCUMULATION, CLIPPED, INPUT, OUTPUT, ROUNDED, SUBNORMAL, TEXT

STAGES = {
    "input_error": ("inputs", INPUT, "circle", "solid"),
    "accumulation_error": ("accumulation", ACCUMULATION, "square", "solid"),
    "output_error": ("output", OUTPUT, "diamond", "solid"),
}
ERROR_AXIS, WHERE = error_axis(-8.5, 0.5), "K = %{x:,}"
BIT_COLORS = SUBNORMAL, ROUNDED, "#F5C9A6", CLIPPED  # a kept 0 and 1, a lost 0 and 1


def _k_axis(lengths: pd.Index, room: float = 0.0) -> Spec:
    ticks = [4**e for e in range(16) if lengths[0] <= 4**e <= lengths[-1]] or lengths
    return length_axis("K, the terms in each sum", lengths, {k: f"{k:,}" for k in ticks}, room)


def stages_panel(table: pd.DataFrame) -> Panel:
    """Returns the figure of `studies.error_against_k`: the error from each cause, as the sums grow longer."""
    traces = cause_lines(table, WHERE, STAGES, ERROR_AXIS)
    return Panel("Error against float64, by cause", traces, _k_axis(table.index), ERROR_AXIS)


def gpus_panel(table: pd.DataFrame, chosen: str | None = None) -> Panel:
    """Returns the figure of `studies.compare_gpus`: each GPU's accumulation error as the sums grow.

    GPUs that give the same errors share a line. Each line has a colour of its own, unless one is `chosen`.
    """
    by_errors: dict[bytes, list[str]] = {}
    for name in table:
        by_errors.setdefault(table[name].to_numpy().tobytes(), []).append(name)
    title = "Accumulation error of each GPU" if by_errors else "No GPU's tensor cores run this"
    traces = gpu_lines(table, WHERE, by_errors.values(), chosen)
    labels = gpu_labels(table, ERROR_AXIS, chosen)
    return Panel(title, traces, _k_axis(table.index, 0.4), ERROR_AXIS, labels=labels)


def _speed_panel(emulated: pd.Series, real: pd.Series) -> Panel:
    emulation = error_line(emulated, WHERE, "emulation", TEXT, "circle")
    lines = [emulation, real_line(real, WHERE, "real kernel") | NOT_IN_LEGEND]
    y = axis("ms", type="log", nticks=5, tickformat="~g")
    return Panel("Time of one product", lines, _k_axis(real.index), y)


def _digits(value: float) -> dict[int, int]:
    """Returns the binary digits of |value| by their exponents, from the leading 1 to the last."""
    if value == 0 or not math.isfinite(value):
        return {}
    numerator, denominator = abs(value).as_integer_ratio()
    first = numerator.bit_length() - denominator.bit_length()
    return {first - i: int(digit) for i, digit in enumerate(f"{numerator:b}".rstrip("0"))}


def step_panel(step: StepExplanation) -> Panel:
    """Returns the figure of `Gemm.explain`: each term as a column of bits, and the bits that fall off."""
    cut, digits = round(math.log2(step.unit)), [_digits(term) for term in step.terms]
    used = [cut - 3, cut + 3, *(exponent for bits in digits for exponent in bits)]
    low, high = max(min(used), cut - 24), max(used) + 2
    colors = [[bits.get(e, math.nan) + (2 if e < cut else 0) for bits in digits] for e in range(low, high)]
    scale = [[(i + end) / 4, color] for i, color in enumerate(BIT_COLORS) for end in (0, 1)]
    hovers = [f"{exact:.9g} is cut to {kept:.9g}" for exact, kept in zip(step.terms, step.kept, strict=True)]
    traces = [
        heatmap(colors, (-0.5, 3.5), scale, None, y0=low + 0.5, xgap=3, ygap=1),
        trace("bar", hover=hovers, base=low, y=[high - low] * len(digits), opacity=0),
    ]
    right, every = len(digits) - 0.5, max((len(digits) - 1) // 4, 1)
    line = {"type": "line", "x0": -0.5, "x1": right, "yref": "y", "y0": cut, "y1": cut, "layer": "above"}
    ticks = {term: str(term or "sum") for term in range(0, len(digits), every)}
    caption = "the running sum, then each product (dark bits are 1, light bits 0)"
    return Panel(
        f"One step, from K = {step.first:,}: the bits below the line fall off",
        traces,
        axis(caption, (-0.5, right), ticks, showgrid=False),
        axis("worth of a bit", (low, high), log2_ticks(low, high - 1, 6)),
        [line | {"line": {"color": CLIPPED, "width": 1.5}}],
    )


def overview(
    table: pd.DataFrame,
    gpus: pd.DataFrame,
    chosen: str | None,
    step: StepExplanation | None,
    real: pd.DataFrame | None,
) -> Spec:
    """Returns the figure of the explorer's GEMM tab."""
    by_gpu, lower = gpus_panel(gpus, chosen), []
    if step:
        lower.append(step_panel(step).at((0, 1 if real is None else 0.64), (0, 0.37)))
    if real is not None:
        by_gpu.traces.append(real_line(real.accumulation_error, WHERE, "real kernel"))
        speed = _speed_panel(table.milliseconds, real.milliseconds)
        lower.append(speed.at((0.74 if step else 0, 1), (0, 0.37)))
    stages, up = stages_panel(table), (0.6 if lower else 0, 1)
    upper = [stages.at((0, 0.44), up), by_gpu.at((0.52, 1), up)] if by_gpu.traces else [stages.at(up=up)]
    if not lower:
        return compose(*upper, height=300)
    return compose(*upper, *lower, height=520, legend=legend_at(1, 0.435), b=45)
