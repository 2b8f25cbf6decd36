"""The report on the saved FP8 scales of one checkpoint or two."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from textwrap import fill
from typing import TYPE_CHECKING, Any

from precision_lab.core.common.display import Displayed, counted, number

if TYPE_CHECKING:
    import pandas

COLUMNS = ["checkpoint", "module", "tensor", "problem", "format", "scale", "limit", "last_amax"]
COLUMNS += ["history_amax", "amax", "clipped_fraction", "flushed_fraction", "rel_error", "fresh_error"]
COLUMNS += ["recipe", "not_judged"]
COMPARED = ("recipe", "format", "scale", "history_amax", "amax")
SHOWN = 12
ScaleRow = dict[str, Any]  # with some of COLUMNS


@dataclass(frozen=True)
class ScaleFinding:
    """One fault in a layer's saved scaling state, with its evidence and its fix."""

    kind: str
    checkpoint: str
    module: str
    tensor: str
    problem: str
    evidence: str
    fix: str
    severity: float  # the predicted relative error, where there is one


def _text(value: Any) -> str:
    if isinstance(value, float):
        return number(value, 4)
    return value or "none"


def _log_ratio(change: tuple[Any, ...]) -> float:
    """Returns how large a change is. Anything but a change between positive numbers ranks first."""
    *_, first, second = change
    if all(isinstance(value, float) and 0 < value < math.inf for value in (first, second)):
        return abs(math.log(second) - math.log(first))
    return math.inf


@dataclass(repr=False)
class CheckpointReport(Displayed):
    """What `check_checkpoint` returns: the findings, and a row for every scale behind them."""

    findings: list[ScaleFinding]  # worst first
    _checked: dict[str, list[ScaleRow]]  # the rows of each checkpoint

    @property
    def is_conclusive(self) -> bool:
        """Whether each checkpoint had anything that could be judged."""
        return all(any(not row["not_judged"] for row in rows) for rows in self._checked.values())

    def table(self) -> "pandas.DataFrame":
        """Returns a row for each scale in use. Weights also have their real amax and the first step's losses.

        `not_judged` gives the reason where a scale, or a layer's whole state, got no verdict.
        """
        import pandas

        return pandas.DataFrame([row for rows in self._checked.values() for row in rows], columns=COLUMNS)

    def changes(self) -> "pandas.DataFrame":
        """Returns what differs between the two checkpoints, with the largest ratio first."""
        import pandas

        if len(self._checked) < 2:
            raise ValueError("There is nothing to compare with. Use check_checkpoint(first, second).")
        return pandas.DataFrame(self._changes(), columns=["module", "tensor", "what", "first", "second"])

    def _changes(self) -> list[tuple[Any, ...]]:
        first_rows, second_rows = (
            {(row["module"], row["tensor"]): row for row in rows} for rows in self._checked.values()
        )
        changes: list[tuple[Any, ...]] = []
        for key in first_rows | second_rows:
            first, second = first_rows.get(key, {}), second_rows.get(key, {})
            columns = COMPARED if "scale" in first and "scale" in second else ("problem", "scale")
            for what in columns:
                if str(first.get(what, "")) != str(second.get(what, "")):  # as text, NaN equals itself
                    changes.append((*key, what, first.get(what), second.get(what)))
        return sorted(changes, key=_log_ratio, reverse=True)

    def _title(self) -> str:
        verdict = "no findings" if self.is_conclusive else "inconclusive, with nothing to judge"
        findings = counted(len(self.findings), "finding") if self.findings else verdict
        title = f"{' → '.join(self._checked)}: {findings}"
        left_out = sum(bool(row["not_judged"]) for rows in self._checked.values() for row in rows)
        return f"{title}, {left_out:,} not judged" if left_out else title

    def _rows(self) -> Iterator[tuple[str, str]]:
        for source, rows in self._checked.items():
            yield "checked", f"{source}: {_coverage(rows)}"
            yield from (("not judged", text) for text in _not_judged(rows))
        fixes = set()
        for finding in self.findings[:SHOWN]:
            where = f", in {finding.checkpoint}" if len(self._checked) > 1 else ""
            yield finding.problem, f"{finding.module} {finding.tensor}{where}. {finding.evidence}".lstrip()
            if finding.fix not in fixes:
                fixes.add(finding.fix)
                yield "  fix", finding.fix
        if len(self.findings) > SHOWN:
            yield "", f"and {len(self.findings) - SHOWN:,} more in .findings"
        if len(self._checked) > 1:
            yield from self._changed_rows()

    def _changed_rows(self) -> Iterator[tuple[str, str]]:
        changes: dict[str, list[str]] = defaultdict(list)
        for module, tensor, what, first, second in self._changes():
            changes[f"{module} {tensor}".lstrip()].append(f"{what} {_text(first)} → {_text(second)}")
        for name, parts in list(changes.items())[:SHOWN]:
            yield "changed", f"{name}: {', '.join(parts)}"
        if len(changes) > SHOWN:
            yield "", f"and {len(changes) - SHOWN:,} more in .changes()"
        if not changes:
            yield "changed", "nothing that was checked"

    def __repr__(self) -> str:
        rows = (
            fill(text, 110, initial_indent=f"  {label:<13}", subsequent_indent=" " * 15)
            for label, text in self._rows()
        )
        return "\n".join([self._title(), *rows])


def _not_judged(rows: list[ScaleRow]) -> Iterator[str]:
    """Yields a sentence for each reason that scales got no verdict."""
    names_by_reason: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        if row["not_judged"]:
            names_by_reason[row["not_judged"]].append(f"{row['module']} {row['tensor']}".lstrip())
    for reason, (first, *others) in names_by_reason.items():
        yield f"{first} and {len(others):,} more: {reason}." if others else f"{first}: {reason}."


def _coverage(rows: list[ScaleRow]) -> str:
    """Returns sentences on how much of one checkpoint was judged."""
    scales = [row for row in rows if "scale" in row and not row["not_judged"]]
    if not scales:
        if any(row["recipe"] or row["problem"] == "unreadable" for row in rows):
            return "no scale could be judged."
        return (
            "no delayed-scaling state. Other recipes save none, and a delayed run would start at scales of 1."
        )
    layers = {row["module"] for row in scales}
    text = f"{counted(len(scales), 'scale')} in {counted(len(layers), 'layer')}."
    if without_weights := sum(row["tensor"].startswith("weight") and "amax" not in row for row in scales):
        text += (
            f" Weight scales with no weights beside them, judged by their history alone: {without_weights:,}."
        )
    gradients = [row.get("scale") for row in rows if row["tensor"].startswith("grad_output")]
    if set(gradients) == {1}:
        text += " No gradient has a scale yet, which suits inference only."
    return text
