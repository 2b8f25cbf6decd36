"""How a repair is judged: the table of exercises, and what their judges share."""

from collections.abc import Callable
from typing import Any

import torch

from precision_lab.core.common.display import shape_text
from precision_lab.core.common.errors import require_choice
from .cards import Check, explained, learners_line

Judge = Callable[[Any], str]  # it returns what it measured, or raises NotYet
EXERCISES: dict[str, Judge] = {}


class NotYet(Exception):
    """What is wrong with a repair, with hints about that very mistake."""

    def __init__(self, measured: str, *hints: str) -> None:
        super().__init__(measured)
        self.hints = hints


def exercise(judge: Judge) -> Judge:
    """Returns the judge, after listing it in `EXERCISES` under its own name. Use it as a decorator."""
    EXERCISES[judge.__name__] = judge
    return judge


def failed(error: Exception) -> Check:
    """Returns the failed check for an exception that a judge or the learner's code raised."""
    if isinstance(error, NotYet):
        return Check(False, str(error), error.hints)
    return Check(False, f"It raises {explained(error)}", line=learners_line(error))


def check(exercise: str, answer: Any) -> Check:
    """Returns the verdict on a learner's answer. An exception in it is a failed check, not a traceback."""
    require_choice("exercise", exercise, EXERCISES)
    try:
        return Check(True, EXERCISES[exercise](answer))
    except Exception as error:
        return failed(error)


def wrong_type(got: object, wanted: str) -> NotYet:
    """Returns the `NotYet` to raise when the learner's function gave `got` in place of `wanted`."""
    if got is None:
        return NotYet(f"It returns nothing, and must return {wanted}. Is a return missing?")
    inside = next((name for name in ("values", "tree") if hasattr(got, name)), None)
    way_out = f" Return its .{inside}." if inside and not isinstance(got, dict | torch.Tensor) else ""
    return NotYet(f"It must return {wanted}, and its result is of type {type(got).__name__}.{way_out}")


def require_tensor(got: object, shape: torch.Size) -> torch.Tensor:
    if not isinstance(got, torch.Tensor):
        raise wrong_type(got, "a tensor")
    if got.shape != shape:
        raise NotYet(f"Its result has the shape {shape_text(got.shape)}, and must have {shape_text(shape)}.")
    return got
