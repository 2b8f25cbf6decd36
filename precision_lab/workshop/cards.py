"""The cards that answer a learner. They are plain HTML, so they also work in a static page."""

import linecache
import re
import textwrap
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from html import escape

from precision_lab.core.common.display import html_block

ASKED, RIGHT, WRONG = "#2A85C2", "#009E73", "#D55E00"
LONGEST_MESSAGE = 240
# What to do about the messages that learners meet most, which do not say so themselves.
_ADVICE = {
    r"^NameError": "Check the spelling, or import it in this cell.",
    r"Could not run 'aten::": "torch has no kernel for this call on this device. Try plain ops, such as @.",
    r"derivative for aten::": "torch has no backward for this call. Try plain ops, such as @.",
    r"same dtype|expected scalar type": "Both operands of a product need the same dtype.",
    r"'Gemm'": "The tensor of a lab.gemm is its .values.",
    r"'AttentionResult'": "The tensor of a lab.attention is its .values.",
    r"'Quantized'": "The tensor of a quantised result is its .values.",
}


def code_block(code: str) -> str:
    style = "margin:4px 0;padding:4px 8px;background:#7f7f7f20;white-space:pre-wrap;font:14px/1.4 monospace"
    return f'<pre style="{style};color:inherit">{escape(code)}</pre>'


def folded(summary: str, inside: str) -> str:
    """Returns HTML that shows `inside` once the summary is clicked."""
    return (
        '<details style="margin:4px 0"><summary style="cursor:pointer;display:list-item">'
        f'{escape(summary)}</summary><div style="margin:2px 0 6px 20px">{inside}</div></details>'
    )


def card(color: str, heading: str, text: str, below: str = "") -> str:
    """Returns a card with a coloured edge. `below` is HTML, and the heading and the text are plain text."""
    style = f"border-left:4px solid {color};padding:4px 12px;font-size:16px;line-height:1.45"
    return html_block(f"<b>{escape(heading)}</b> {escape(text)}{below}", style)


def question_card(heading: str, question: str, replies: Mapping[str, str]) -> str:
    answers = "".join(folded(answer, escape(reply)) for answer, reply in replies.items())
    return card(ASKED, heading, question, answers)


@dataclass(repr=False)
class Check:
    """The verdict on a repair. It is true if the repair passed."""

    passed: bool
    measured: str
    hints: tuple[str, ...] = ()
    line: str = ""  # of the learner's code, where it raised an exception

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"{'Repaired' if self.passed else 'Not yet'}. {self.measured}"

    def _repr_html_(self) -> str:
        if self.passed:
            return card(RIGHT, "✓ Repaired.", self.measured)
        line = code_block(self.line) if self.line else ""
        hints = "".join(
            folded(f"Hint {n}" if len(self.hints) > 1 else "Hint", escape(hint))
            for n, hint in enumerate(self.hints, 1)
        )
        return card(WRONG, "✗ Not yet.", self.measured, line + hints)


def gist(error: BaseException) -> str:
    """Returns the exception's name and the start of its message, which in torch can run to pages."""
    message = error.msg if isinstance(error, SyntaxError) else str(error)
    first_line = message.strip().partition("\n")[0]
    if len(first_line) > LONGEST_MESSAGE:
        first_line = textwrap.shorten(first_line.partition(". ")[0], LONGEST_MESSAGE, placeholder=" …")
    summary = f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
    return summary if summary.endswith((".", "?", "…")) else f"{summary}."


def explained(error: BaseException) -> str:
    """Returns the exception's gist, followed by any advice that fits it."""
    summary = gist(error)
    advice = [text for pattern, text in _ADVICE.items() if re.search(pattern, summary)]
    return " ".join([summary, *advice])


def learners_line(error: BaseException) -> str:
    """Returns the last line of the notebook's own code that the exception passed through, or ""."""
    if isinstance(error, SyntaxError):
        return (error.text or "").strip()
    lines = [
        linecache.getline(frame.f_code.co_filename, number).strip()
        for frame, number in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") == "__main__"
    ]
    return lines[-1] if lines else ""
