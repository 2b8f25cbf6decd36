"""Whether a call is faulty, clean, or neither as far as an audit can tell."""

from collections.abc import Collection, Iterator

import numpy as np

from ..recording.tape import coarsest_roundoff, upstream
from ..thresholds import LARGEST_CLEAN, STANDS_OUT
from .blame import Blame
from .experiments import Experiments
from .outcomes import Outcome


def _unexplained(experiments: Experiments, blame: Blame) -> Outcome | None:
    """Returns the worst outcome whose error is more than ordinary rounding."""
    harmed = {outcome for culprit in blame.excused for outcome in culprit.harmed}
    wrong = {o: error for o, error in experiments.actual_errors.items() if error >= o.limit()}
    roundoff = coarsest_roundoff(upstream(max(wrong, key=wrong.__getitem__).writers)) if wrong else 0.0
    for outcome in sorted(wrong, key=lambda outcome: -wrong[outcome]):
        error = wrong[outcome]
        if error >= LARGEST_CLEAN or outcome in harmed:
            return outcome
        if error >= outcome.limit(roundoff) and error >= STANDS_OUT * experiments.ordinary(0.0)[outcome]:
            return outcome
    return None


def _doubts(experiments: Experiments, blame: Blame, unshadowed: Collection[tuple[str, str]]) -> Iterator[str]:
    """Yields the reasons why a call with no fault is still not clean, the weightiest first."""
    errors = experiments.actual_errors
    if wrong := _unexplained(experiments, blame):
        yield (
            f"The error of {wrong.name} is {wrong.error_text(errors[wrong])}. No one op does more harm than "
            "its format explains, so the format may be too coarse. Pass tolerance= to say what you accept."
        )
    for outcome, error in errors.items():
        if outcome.role == "decision" and error:
            yield f"In float64, {outcome.name} is different, so the code would take another path."
        if (np.isnan(outcome.exact) | np.isposinf(outcome.exact)).any():
            yield f"In float64, {outcome.name} holds NaN or infinity too. Check the inputs and the formula."
    if what := ", ".join(dict.fromkeys(name for name, _ in unshadowed)):
        yield f"The audit could not follow {what}, so the results may be wrong in ways it cannot see."
    if not experiments.actual_values:
        yield "No torch op computed a result or changed a tensor, so there was nothing to judge."


def judge(experiments: Experiments, blame: Blame, unshadowed: Collection[tuple[str, str]]) -> tuple[str, str]:
    """Returns the verdict on a call with no finding, and a sentence that gives its reason."""
    errors = experiments.actual_errors
    above = [outcome for outcome in errors if outcome.tolerance and errors[outcome] > outcome.limit()]
    if not above and (doubt := next(_doubts(experiments, blame, unshadowed), None)):
        return "inconclusive", doubt
    if not errors:
        return "clean", "The results are zero but for rounding."
    worst = max(above or errors, key=errors.__getitem__)
    size = worst.error_text(errors[worst])
    if above:
        return "faulty", f"The error of {worst.name} is {size}, above the tolerance."
    return "clean", f"The largest error against float64 is {size}, in {worst.name}."
