"""Lesson 9: functions to diagnose, and the judge of their repairs."""

from collections.abc import Callable, Sequence
from functools import partial
from html import escape
from typing import Any, NamedTuple

import torch
from IPython.display import HTML

from precision_lab.core.common.display import dtype_name, number, percent, shape_text
from precision_lab.core.common.errors import require_choice
from precision_lab.tools.audit.audit import audit
from precision_lab.tools.audit.reporting.findings import KINDS
from precision_lab.views.interact.widget import interact
from precision_lab.views.shared.view import View
from . import session
from .cards import RIGHT, WRONG, Check, card, folded
from .checking import EXERCISES, NotYet, check, failed, require_tensor
from .specimens import error, seeded

TensorFunction = Callable[..., torch.Tensor]
InputsByKind = dict[str, list[torch.Tensor]]  # by what is special about them. The lesson shows the first.
DIAGNOSES = (*KINDS[:5], "no fault")


class Mystery(NamedTuple):
    """A function to diagnose: its test inputs, a right implementation (`meant`), and its job in words."""

    inputs: Callable[[], InputsByKind]
    meant: TensorFunction
    meaning: str


def _vectors() -> InputsByKind:
    a, noise = seeded(4, 64), seeded(4, 64, seed=1)
    lengths = torch.tensor([[300], [1], [1e-2], [1e-4]])
    pairs = {
        "long vectors": (40 * a, 40 * a + 20 * noise),
        "vectors that point apart": (a, 3 * (noise - a)),
        "long and short vectors together": (lengths * a, lengths * (a + noise)),
    }
    return {name: [x.half() for x in pair] for name, pair in pairs.items()}


def _samples() -> InputsByKind:
    return {
        "values near 3,000": [3000 + seeded(4, 256)],
        "rows with different means": [torch.tensor([[0], [-9000], [500], [20_000]]) + seeded(4, 256)],
        "skewed values": [3000 + seeded(4, 256).exp()],
        "rows of 6 values": [100 + 5 * seeded(4, 6)],
    }


def _rows() -> InputsByKind:
    rows = {
        "1,000 rows": 2 + seeded(4) / 2 + seeded(1000, 4, seed=1),
        "skewed values": (1.5 * seeded(777, 4)).exp(),
        "values that fall from row to row": torch.linspace(3e5, -6e5, 1501)[:, None] * seeded(4),
        "3 rows": 1 + seeded(3, 4),
    }
    return {name: [x.bfloat16()] for name, x in rows.items()}


def _scores() -> InputsByKind:
    pairs = {
        "scores far apart": (8 * seeded(16, 4), seeded(16, 4, seed=1)),
        "scores close together": (seeded(16, 4), seeded(16, 4, seed=1)),
        "columns of very different scores": (
            seeded(16, 4) + torch.tensor([200, 0, -40, -200]),
            seeded(16, 4),
        ),
        "one high score among 512": (14 * torch.eye(512, 4) + seeded(512, 4), seeded(512, 4, seed=1)),
    }
    return {name: [x.half() for x in pair] for name, pair in pairs.items()}


MYSTERIES = {
    "cosine": Mystery(_vectors, torch.cosine_similarity, "the cosine between each row of a and that of b"),
    "spread": Mystery(
        _samples, lambda x: x.std(1, correction=0), "each row's standard deviation, dividing by n, not n − 1"
    ),
    "attend": Mystery(
        _scores, lambda s, v: (s.softmax(0) * v).sum(0), "each column's values, weighted by its softmax"
    ),
    "average": Mystery(_rows, lambda rows: rows.mean(0), "the mean of the rows"),
}


def _listed(x: torch.Tensor) -> str:
    return f"[{', '.join(map(number, x.tolist()))}]"


def _result_and_exact(
    mystery: Mystery, function: TensorFunction, arguments: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    exact = mystery.meant(*(x.double() for x in arguments))
    return require_tensor(function(*(x.clone() for x in arguments)), exact.shape).detach(), exact


def _judge(mystery: Mystery, function: TensorFunction) -> str:
    worst, inputs = 0.0, mystery.inputs()
    for description, arguments in inputs.items():
        got, exact = _result_and_exact(mystery, function, arguments)
        rel_error = error(got.cpu(), exact)
        if not rel_error < 0.02:
            raise NotYet(
                f"Given {description}, it returns {_listed(got)}. The right answer is {_listed(exact)}.",
                f"For any input, it must give {mystery.meaning}.",
            )
        worst = max(worst, rel_error)
    return f"On {len(inputs)} kinds of input, it is within {percent(worst)} of the right answer."


EXERCISES.update({name: partial(_judge, mystery) for name, mystery in MYSTERIES.items()})


def mystery(function: TensorFunction, editable: bool = True) -> View | Check:
    """Returns a widget that shows the function's result beside the right one, and takes a diagnosis.

    A function that raises, or returns the wrong shape, gets a failed `Check` instead.
    On a page with no cells to edit, pass `editable=False`.
    """
    require_choice("mystery", function.__name__, MYSTERIES)
    definition = MYSTERIES[function.__name__]
    arguments = [x.to(session.DEVICE) for x in next(iter(definition.inputs().values()))]
    try:
        got, exact = _result_and_exact(definition, function, arguments)
        report = audit(function, *(x.clone() for x in arguments))
    except Exception as raised:
        return failed(raised)
    verdict = check(function.__name__, function)
    kind = "no fault" if verdict else next((finding.kind for finding in report.findings), None)
    article, noun = ("two", "tensors") if len(arguments) == 2 else ("a", "tensor")
    largest = max(float(x.abs().max()) for x in arguments)
    facts = (
        f"Given {article} {shape_text(arguments[0].shape)} {dtype_name(arguments[0].dtype)} {noun} "
        f"with values of up to {number(largest)}, it returns {_listed(got)}. "
        f"The right answer is {_listed(exact)}."
    )

    def reply(diagnosis: str) -> str:
        if kind not in DIAGNOSES:  # the fault is in its logic, or shows only on other inputs
            return verdict._repr_html_()
        if diagnosis == "?":
            return ""
        if diagnosis != kind:
            hint = "Follow the size of each intermediate value, and compare it with its format."
            if verdict:
                hint = "Compare what it returns with the right answer."
            return card(WRONG, "✗ No.", "", folded("Hint", escape(hint)))
        if verdict:
            return card(RIGHT, "✓ Yes.", verdict.measured)
        if editable:
            return card(
                RIGHT, "✓ Yes.", "Repair the function and run its cell again, until “no fault” is right."
            )
        return card(RIGHT, "✓ Yes.", "Now choose a repair below.")

    def diagnose(your_diagnosis: str = "?", ask_the_auditor: bool = False) -> tuple[Any, str]:
        return HTML(reply(your_diagnosis) + (report._repr_html_() if ask_the_auditor else "")), facts

    view = interact(diagnose, your_diagnosis=["?", *DIAGNOSES])
    view.controls["your_diagnosis"].description = "Diagnosis"  # so that the buttons fit on a laptop's line
    return view
