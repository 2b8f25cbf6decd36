"""Pieces of generated Python. A user's names enter it only through `repr`, so they never run as code."""

from collections.abc import Iterable
from typing import Any


class Code:
    """Source text that also has the attributes of the object it makes, so that `importing` can read it."""

    def __init__(self, text: str, /, **attributes: Any) -> None:
        vars(self).update(attributes, text=text)

    def __repr__(self) -> str:
        return str(vars(self)["text"])


def member(enum: str, name: str) -> Code:
    """Returns the code of an enum's member."""
    return Code(f"{enum}.{name}", name=name)


def _indented_lines(rows: Iterable[str]) -> str:
    return "".join(f"\n{row}," for row in rows).replace("\n", "\n    ") + "\n"


def call(function: str, /, **keywords: Any) -> Code:
    """Returns the code of a call. Each keyword is also an attribute of the result."""
    rows = [f"{key}={value!r}" for key, value in keywords.items()]
    arguments = _indented_lines(rows) if len(rows) > 1 else "".join(rows)
    return Code(f"{function}({arguments})", **keywords)


def table(name: str, rows: Iterable[str]) -> str:
    """Returns the source that assigns a dict to `name`. Each row is the source of one item."""
    lines = _indented_lines(rows)
    return f"{name} = {{{lines if lines.strip() else ''}}}"


def join(*parts: str) -> str:
    """Returns the parts that are not empty as one script, with two blank lines between them."""
    return "\n\n\n".join(filter(None, parts)) + "\n"


def select(template: str, **features: bool) -> str:
    """Returns the template without the lines between `#if feature` and `#end` where the feature is off."""
    lines, conditions = [], []
    for line in template.split("\n"):
        if line.startswith("#if "):
            conditions.append(features[line.removeprefix("#if ")])
        elif line == "#end":
            conditions.pop()
        elif all(conditions):
            lines.append(line)
    return "\n".join(lines).strip("\n")
