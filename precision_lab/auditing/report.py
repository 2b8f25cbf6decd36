"""An audit as text and as HTML. Neither holds a tensor's values."""

import math
import textwrap
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..common.files import save_text
from .findings import Finding, amount
from .outcomes import LIMIT

if TYPE_CHECKING:
    import pandas

CULPRIT, ERROR, GREY = "#D55E00", "#2A85C2", "#7F7F7F"
WIDTH, HEIGHT, LEFT, COLUMNS = 860, 210, 70, 260
DECADES = {-6: "≤ 10⁻⁶", -4: "0.01%", -2: "1%", 0: "100%", 2: "NaN, ∞"}


class Step(NamedTuple):
    op: str
    module: str
    source: str
    backward: bool
    dtype: str
    rel_error: float


@dataclass(repr=False, eq=False)
class Report:
    findings: list[Finding]  # worst first
    errors: dict[str, float]  # of each result, against the shadow
    unshadowed: dict[tuple[str, str], int]  # how often each (op, source) could not be followed in float64
    result: Any  # what the call returned
    _steps: list[Step]

    def table(self) -> "pandas.DataFrame":
        """Each op in order, with the relative error of its result, from a sample of 2,048 values."""
        import pandas

        return pandas.DataFrame(self._steps, columns=Step._fields)

    def _headline(self) -> str:
        count = len(self.findings)
        return f"{count or 'No'} finding{'s' * (count != 1)} in {len(self._steps):,} ops"

    def _notes(self) -> list[str]:
        worst = max(self.errors, key=self.errors.__getitem__, default=None)
        notes = []
        if worst and not self.findings:
            spread = " No single op accounts for it." if self.errors[worst] >= LIMIT else ""
            notes.append(
                f"The largest error against float64 is {amount(self.errors[worst])}, in {worst}.{spread}"
            )
        elif not self.findings:
            notes.append(
                "The call returned no computed value and changed no tensor, so there was nothing to judge."
            )
        return notes + [
            f"Not shadowed: {op} at {source} (×{n})" for (op, source), n in self.unshadowed.items()
        ]

    def __repr__(self) -> str:
        lines = [self._headline()]
        for rank, finding in enumerate(self.findings, 1):
            lines += [
                "",
                f"{rank}. {finding.kind}: {_where(finding)}",
                f"   {finding.source}",
                f"     {finding.code}",
            ]
            for text in finding.explanation, f"Fix: {finding.fix}":
                lines += textwrap.wrap(
                    text,
                    110,
                    initial_indent="   ",
                    subsequent_indent="   ",
                    break_long_words=False,
                    break_on_hyphens=False,
                )
        return "\n".join(lines + self._notes())

    def _repr_html_(self) -> str:
        cards = "".join(
            f'<div style="border-left:4px solid {CULPRIT};padding:2px 12px;margin:10px 0">'
            f"<b>{rank}. {escape(f.kind)}</b> · {escape(_where(f))}"
            f'<div style="color:{GREY};overflow-wrap:anywhere">{escape(f.source)}</div>'
            f'<pre style="margin:4px 0;padding:4px 8px;background:#7f7f7f20;white-space:pre-wrap">'
            f"{escape(f.code)}</pre>{escape(f.explanation)}<br><b>Fix:</b> {escape(f.fix)}</div>"
            for rank, f in enumerate(self.findings, 1)
        )
        notes = "".join(f"<div>{escape(note)}</div>" for note in self._notes())
        return (
            f'<div class="tex2jax_ignore mathjax_ignore" style="max-width:{WIDTH}px;line-height:1.45">'
            f"<b>{self._headline()}</b>{cards}{notes}{_plot(self._steps, self.findings)}</div>"
        )

    def save(self, path: str | Path) -> Path:
        """Writes a standalone HTML page."""
        head = '<!doctype html><meta charset="utf-8"><title>Precision audit</title>'
        return save_text(
            path, f'{head}<body style="font:15px system-ui;margin:2em">{self._repr_html_()}</body>'
        )


def _where(finding: Finding) -> str:
    module = f" in {finding.module}" * bool(finding.module)
    return (
        finding.op
        + module
        + ", backward pass" * finding.backward
        + f", ×{finding.count}" * (finding.count > 1)
    )


def _plot(steps: list[Step], findings: list[Finding]) -> str:
    """Plain SVG, so that it needs no script. Where ops share a column, it shows their worst."""
    if not steps:
        return ""

    def x(index: float) -> float:
        return LEFT + 35 + (WIDTH - LEFT - 70) * min(index, len(steps) - 1) / max(len(steps) - 1, 1)

    def y(error: float) -> float:
        decade = min(math.log10(max(error, 1e-6)), 1) if math.isfinite(error) else 2
        return 28 + (HEIGHT - 72) * (2 - decade) / 8

    def text(x: float, y: float, words: str, anchor: str, colour: str = GREY) -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'

    width = -(-len(steps) // COLUMNS)
    shown = [
        max(range(start, min(start + width, len(steps))), key=lambda i: steps[i].rel_error)
        for start in range(0, len(steps), width)
    ]
    parts = []
    for decade, label in DECADES.items():
        level = y(10.0**decade if decade < 2 else math.inf)
        parts += [
            f'<path d="M{LEFT} {level:.0f}H{WIDTH}" stroke="{GREY}" opacity=".25"/>',
            text(LEFT - 6, level + 4, label, "end"),
        ]
    for rank, finding in enumerate(findings, 1):
        at = x(finding.steps[0])
        parts.append(f'<path d="M{at:.0f} 18V{HEIGHT - 30}" stroke="{CULPRIT}" stroke-width="2"/>')
        label = f"{rank}. {finding.op}" if rank == 1 else str(rank)
        anchor = "start" if at < LEFT + 80 else "end" if at > WIDTH - 80 else "middle"
        parts.append(
            text(at, 13, label, anchor, CULPRIT)
            if rank == 1
            else text(at + 4, HEIGHT - 40, label, "start", CULPRIT)
        )
    for i in shown:
        step = steps[i]
        hover = escape(f"{step.op} {step.module} ({step.dtype}): {amount(step.rel_error)}\n{step.source}")
        if len(steps) <= 18:
            name = (
                step.op.partition(".")[2]
                .strip("_")
                .replace("_backward_data", "′")
                .replace("_backward", "′")[:14]
            )
            parts.append(
                text(x(i), y(step.rel_error) + (-9 if i % 2 and step.rel_error < 10 else 18), name, "middle")
            )
        radius = 4 if len(shown) < 80 else 2.5
        parts.append(
            f'<circle cx="{x(i):.0f}" cy="{y(step.rel_error):.0f}" r="{radius}" fill="{ERROR}">'
            f"<title>{hover}</title></circle>"
        )
    parts.append(
        text(
            (WIDTH + LEFT) / 2,
            HEIGHT - 8,
            "Error against float64 after each op, in the order they ran. Hover for the op.",
            "middle",
        )
    )
    style = "font:13px system-ui;width:100%;margin-top:8px"
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" style="{style}">{"".join(parts)}</svg>'
