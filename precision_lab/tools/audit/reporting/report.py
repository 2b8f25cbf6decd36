"""An audit's result, as text, in a notebook and as a page. None of them holds a tensor's values."""

import os
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from precision_lab.core.common.display import aligned, counted, html_block, html_table, percent
from precision_lab.core.common.files import save_text
from .findings import Finding
from .suspects import Suspect

if TYPE_CHECKING:
    import pandas
    from plotly.graph_objects import Figure

SUSPECTS_SHOWN = 5


class OpRow(NamedTuple):
    """One row of `AuditReport.table()`."""

    op: str
    module: str
    source: str
    backward: bool
    dtype: str
    rel_error: float


class Flips(NamedTuple):
    """The choices of one top-k or argmax that differ from those in float64."""

    op: str
    source: str
    changed: int
    total: int


@dataclass(repr=False, eq=False)
class AuditReport:
    """What `audit` returns: the verdict, the findings, and the evidence behind them."""

    name: str  # of the function or module
    verdict: str  # "faulty", "clean" or "inconclusive"
    reason: str  # for the verdict, where no finding gives it
    findings: list[Finding]  # worst first
    suspects: list[Suspect]  # by their share of the worst result's error
    remedy: str  # what keeping the needed suspects wide did to that error, if it was tried
    error_when_wide: float | None  # that error
    flips: list[Flips]
    errors: dict[str, float]  # of each result, against the shadow
    unshadowed: dict[tuple[str, str], int]  # how often each (op, source) could not be followed in float64
    result: Any  # what the call returned
    _op_rows: list[OpRow]

    def table(self) -> "pandas.DataFrame":
        """Returns a row for each op in order, with its result's relative error on 2,048 sampled values."""
        import pandas

        return pandas.DataFrame(self._op_rows, columns=OpRow._fields)

    def figure(self) -> "Figure":
        """Returns the error after each op, with the findings marked."""
        from precision_lab.views.figures import error_after_each_op  # an audit itself needs no plotly

        return error_after_each_op(
            self.table(), [(finding.steps[0], finding.op) for finding in self.findings]
        )

    def save(self, path: str | Path) -> Path:
        """Returns the path, after writing the report there as a standalone HTML page."""
        head = f'<!doctype html><meta charset="utf-8"><title>Audit of {escape(self.name)}</title>'
        plot = (
            self.figure().to_html(full_html=False, config={"displayModeBar": False}) if self._op_rows else ""
        )
        body = (
            f'<body style="font:15px system-ui;margin:2em;max-width:60em">{self._repr_html_()}{plot}</body>'
        )
        return save_text(path, head + body)

    def _headline(self) -> str:
        findings = counted(len(self.findings), "finding") if self.findings else "no findings"
        return f"Audit of {self.name}: {self.verdict}, with {findings} in {counted(len(self._op_rows), 'op')}"

    def _suspect_rows(self) -> list[tuple[str, ...]]:
        """Returns the table of suspects, which is empty if a finding or a clean verdict says enough."""
        if self.findings or self.verdict == "clean" or not self.remedy:
            return []
        needed = sum(suspect.needed for suspect in self.suspects)
        count = max(SUSPECTS_SHOWN, min(needed, 2 * SUSPECTS_SHOWN))
        rows = [
            (
                percent(round(suspect.share, 2) or suspect.share),
                "yes" if suspect.needed else "",
                os.path.basename(suspect.source),
                suspect.module,
                textwrap.shorten(suspect.code, 60, placeholder=" …"),
            )
            for suspect in self.suspects[:count]
            if suspect.needed or suspect.share >= 0.005
        ]
        table: list[tuple[str, ...]] = [("share", "keep wide", "line", "module", "code"), *rows]
        if any(suspect.module for suspect in self.suspects):
            return table
        return [row[:3] + row[4:] for row in table]  # without the empty column of modules

    def _notes(self) -> Iterator[str]:
        if self._suspect_rows():
            yield self.remedy
        for op, source, changed, total in self.flips:
            rows = f"{changed:,} of {total:,} rows ({percent(changed / total)})"
            yield f"{op} at {os.path.basename(source)} chose differently in {rows}."
        for (op, source), count in self.unshadowed.items():
            yield f"Not shadowed: {op} at {source} (×{count})"

    def __repr__(self) -> str:
        lines = [self._headline(), *_wrapped(self.reason)]
        for rank, finding in enumerate(self.findings, 1):
            lines += ["", f"{rank}. {finding.kind}: {_where(finding)}", f"   {finding.source}"]
            lines += [textwrap.indent(finding.code, "     "), *_wrapped(finding.explanation, "   ")]
            lines += _wrapped(f"Fix: {finding.fix}", "   ")
        return "\n".join([*lines, *aligned(self._suspect_rows()), *self._notes()])

    def _repr_html_(self) -> str:
        cards = "".join(
            '<div style="border-left:4px solid;padding:2px 12px;margin:10px 0">'
            f"<b>{rank}. {escape(finding.kind)}</b> · {escape(_where(finding))}"
            f'<div style="opacity:.6;overflow-wrap:anywhere">{escape(finding.source)}</div>'
            '<pre style="margin:4px 0;padding:4px 8px;background:#7f7f7f20;white-space:pre-wrap">'
            f"{escape(finding.code)}</pre>{escape(finding.explanation)}"
            f"<br><b>Fix:</b> {escape(finding.fix)}</div>"
            for rank, finding in enumerate(self.findings, 1)
        )
        rows = self._suspect_rows()
        table = html_table(rows) if rows else ""
        notes = "".join(f"<div>{escape(note)}</div>" for note in self._notes())
        return html_block(
            f"<b>{escape(self._headline())}</b><div>{escape(self.reason)}</div>{cards}{table}{notes}",
            "max-width:60em;line-height:1.45",
        )

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display({"text/plain": repr(self), "text/html": self._repr_html_()}, raw=True)
        if self._op_rows and find_spec("plotly"):  # as plotly's own type, which a terminal leaves out
            spec = self.figure().to_plotly_json() | {"config": {"displayModeBar": False}}
            display({"text/plain": "", "application/vnd.plotly.v1+json": spec}, raw=True)


def _where(finding: Finding) -> str:
    parts = [f"{finding.op} in {finding.module}" if finding.module else finding.op]
    if finding.backward:
        parts.append("backward pass")
    if finding.count > 1:
        parts.append(f"run {finding.count:,} times")
    return ", ".join(parts)


def _wrapped(text: str, indent: str = "") -> list[str]:
    lines = textwrap.wrap(text, 110 - len(indent), break_long_words=False, break_on_hyphens=False)
    return [indent + line for line in lines]
