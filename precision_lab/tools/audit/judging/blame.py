"""Decides which culprits are faults, confirms each by keeping it wide, and gives the verdict."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from ..recording import aten
from ..recording.tape import Op, coarsest_roundoff, downstream, is_product, reach, upstream
from ..replaying.sites import Site, feeds_only_products
from ..thresholds import (
    CLIPPING_FOR_BITS,
    COARSE,
    FAULTY_ROUNDOFFS,
    FEW_ENTRIES,
    GROSS,
    LARGEST_CLEAN,
    MAGNIFIES,
    MOST,
    NEARBY,
    NEARLY_ALL,
    STANDS_OUT,
    WASTES,
)
from .culprits import Culprit, leaving_the_range, short_of_digits
from .diagnosis import Diagnosis, TooFewDigits, is_widened, out_of_range
from .experiments import Errors, Experiments
from .outcomes import Outcome

_WASTEFUL = (aten.SUBTRACTIONS - aten.PRODUCTS) | aten.PERIODIC | aten.NEAR_A_POLE
DRAWS = 4  # of ordinary rounding, which a culprit must stand out from
ROUNDS = 3  # one fault can hide another


@dataclass
class Blame:
    """What the search for faults has concluded."""

    # Each fault, with the error of its outcome in the round that found it.
    faults: dict[Diagnosis, float] = field(default_factory=dict)
    wide: set[Site] = field(default_factory=set)  # the faults, and the sites that only repeat them
    excused: list[Culprit] = field(default_factory=list)  # they do harm, but no more than rounding must


def removed_fraction(before: float, after: float) -> float:
    """Returns the share of an error that a change has removed, from 0 to 1."""
    return 0.0 if math.isinf(after) or not before else max(1 - after / before, 0.0)


def _noticed(culprit: Culprit) -> list[Outcome]:
    """Returns the outcomes that the culprit harms by many of its own roundoffs, or beyond the tolerance."""
    bar = min(FAULTY_ROUNDOFFS * culprit.site.precision.roundoff, COARSE)

    def counts(outcome: Outcome) -> bool:
        error = culprit.errors[outcome]
        if outcome.tolerance is not None or math.isinf(error):
            return True
        # Adam turns a gradient near zero into a full step of either sign, so only a weight's change counts.
        is_weight = outcome.role == "state" and outcome.parts[0].ref.storage.role == "parameter"
        return error >= bar and not is_weight

    return list(filter(counts, culprit.harmed))


def _standing_out(experiments: Experiments, culprit: Culprit, wide: set[Site]) -> Outcome | None:
    """Returns an outcome that the culprit harms far more than ordinary rounding does, if there is one."""
    errors = culprit.errors
    for outcome in _noticed(culprit):
        if outcome.tolerance is not None or math.isinf(errors[outcome]):
            return outcome
        draws = range(DRAWS if experiments.is_cheap else 1)  # a single draw may tip no near tie
        ordinary = (experiments.ordinary(culprit.site.precision.roundoff, wide, draw) for draw in draws)
        if all(errors[outcome] >= STANDS_OUT * baseline[outcome] for baseline in ordinary):
            return outcome
    return None


def _range_fault(experiments: Experiments, culprit: Culprit, wide: set[Site]) -> Diagnosis | None:
    """Returns the diagnosis of a culprit that leaves its range, or None if its harm is acceptable."""
    site, errors, worst = culprit.site, culprit.errors, culprit.harmed[0]
    outcome: Outcome | None = worst
    if site.precision.quantises and worst.tolerance is None:
        allowed = next(error for bits, error in CLIPPING_FOR_BITS.items() if site.precision.bits >= bits)
        outcome = next((harmed for harmed in culprit.harmed if errors[harmed] >= allowed), None)
    elif errors[worst] < COARSE and not site.precision.wraps:
        outcome = _standing_out(experiments, culprit, wide)
    return out_of_range(experiments, site, errors, outcome) if outcome else None


def _has_a_way_out(case: TooFewDigits, diagnosis: Diagnosis, loses_outright: bool) -> bool:
    """Returns whether a site is at fault although rounding the inputs would do as much harm.

    Its format is then too coarse for the problem. That is a fault only if the code had more digits there or
    wanted them, if another formula would save them, or if the result is useless.
    """
    op, harm = case.op, case.harm
    if "error_with_wide_accumulator" in diagnosis.evidence:
        return harm >= COARSE
    if op.is_cast and feeds_only_products(op):  # that is what mixed precision is
        return harm >= GROSS and len(case.outcome.exact) >= FEW_ENTRIES
    narrows_data = case.is_input and op.is_cast and op.name != "lift_fresh"
    if narrows_data and case.magnified_by not in aten.PERIODIC:
        return True
    gain = case.magnifier.gain if case.magnifier else 0.0
    if gain >= WASTES and (harm >= GROSS or case.magnified_by in _WASTEFUL):
        return harm >= COARSE
    return harm >= COARSE and (
        case.is_input or loses_outright or (gain >= MAGNIFIES and _is_only_used_wide(op))
    )


def _is_only_used_wide(op: Op) -> bool:
    """Returns whether the op's result is widened, and does not also go on in its narrow dtype.

    A residual stream does not count: it is widened for each norm, but goes on narrow.
    """
    users = [user for user in op.users if user.location.backward == op.location.backward]
    narrow = op.targets[0].dtype.itemsize
    is_wider = [any(ref.dtype.itemsize > narrow for ref in user.targets) for user in users]
    return is_widened(op) and (all(is_wider) or len(users) == 1)


def _is_unbiased(experiments: Experiments, culprit: Culprit) -> bool:
    """Returns whether the culprit is part of a stochastic rounding whose real errors do not lean one way.

    A replay of one part alone would round to nearest, so the call's own errors are what counts.
    """
    last = culprit.site.ops[-1:]
    near = upstream(last, 2) | downstream(last, NEARBY // 2)
    as_called = culprit._replace(errors=experiments.actual_errors)
    return any(op.stochastic for op in near) and not _standing_out(experiments, as_called, set())


def _digits_fault(
    experiments: Experiments, culprit: Culprit, wide: set[Site], before: Errors
) -> Diagnosis | None:
    """Returns the diagnosis of a culprit that has too few digits, or None if it is no fault.

    Where keeping the culprits wide is not enough, this adds the rest of their expression to `wide`.
    """
    if not (noticed := _noticed(culprit)) or _is_unbiased(experiments, culprit):
        return None
    case = TooFewDigits(experiments, culprit, noticed[0])
    expression = upstream([case.magnifier.op], NEARBY // 2) if case.magnifier else {}
    around = wide | {experiments.site_of[op] for op in expression if op in experiments.site_of}
    outstanding = _standing_out(experiments, culprit, around)
    if outstanding and outstanding is not noticed[0]:
        case = TooFewDigits(experiments, culprit, outstanding)
    diagnosis, outcome = case.diagnosis(), case.outcome
    loses_outright = diagnosis.kind == "index_collision" or diagnosis.evidence.get("lost_fraction", 0) >= MOST
    # Near ties tip in any model, and a quantiser's rounding is the price agreed on.
    is_expected = case.tips_near_ties or culprit.site.precision.quantises
    if is_expected and not loses_outright and outcome.tolerance is None:
        return None
    if not outstanding and not _has_a_way_out(case, diagnosis, loses_outright):
        return None

    def removed_by(sites: set[Site]) -> float:
        return removed_fraction(before[outcome], experiments.without(sites)[outcome])

    needed = MOST if outstanding else NEARLY_ALL
    if removed_by(wide) < needed:
        if not outstanding and not (experiments.is_cheap and removed_by(around) >= needed):
            return None
        wide |= around
    return diagnosis


def _follows(site: Site, leader: Site) -> bool:
    """Returns whether the site comes within a few ops after `leader`, and so may only repeat its harm."""
    return not downstream(leader.ops[:4], NEARBY).keys().isdisjoint(site.ops)


def _outranks(site: Site, leader: Diagnosis) -> bool:
    """Returns whether to name this site in place of the one before it.

    In `average.mul_(0.999).add_(x)` both steps are lost, and the addition is the one to name.
    """
    scales = leader.kind == "absorbed_update" and leader.site.first.base in aten.SCALINGS
    return scales and site.first.base in aten.ADDITIONS


def _right_after(site: Site, sites: list[Site]) -> list[Site]:
    """Returns those of `sites` that come within a few ops after this site, short of a matrix product."""
    near = reach(site.some(4), lambda op: [user for user in op.users if not is_product(user)], NEARBY).keys()
    return [other for other in sites if not near.isdisjoint(other.ops)]


def _one_round(experiments: Experiments, blame: Blame, errors: Errors) -> list[Diagnosis]:
    """Returns the faults among the sites that are not yet wide, and adds all culprits to `blame.wide`.

    Sites that leave their range come first. Rounding is looked at only if none of those is a fault.
    """
    sites = [site for site in experiments.sites if site not in blame.wide]
    for find in leaving_the_range, short_of_digits:
        culprits = find(experiments, sites, errors)
        wide = blame.wide | {culprit.site for culprit in culprits}
        # Values that were out of range here would be so at the next ops too, and a slow call cannot try each.
        if culprits and find is leaving_the_range and not experiments.is_cheap:
            wide |= set(_right_after(culprits[0].site, sites))
        faults: list[Diagnosis] = []
        for culprit in culprits:
            harm = min(culprit.errors[culprit.harmed[0]], 1)
            leader = next((fault for fault in faults if _follows(culprit.site, fault.site)), None)
            if leader and harm < STANDS_OUT * leader.harm and not _outranks(culprit.site, leader):
                continue
            if find is leaving_the_range:
                diagnosis = _range_fault(experiments, culprit, wide)
            else:
                diagnosis = _digits_fault(experiments, culprit, wide, errors)
            if diagnosis:
                faults = [fault for fault in faults if fault is not leader] + [diagnosis]
            elif harm >= culprit.harmed[0].limit(culprit.site.precision.roundoff):
                blame.excused.append(culprit)
        if faults:
            blame.wide = wide
            return faults
    return []


def find_faults(experiments: Experiments) -> Blame:
    """Returns the sites whose loss alone makes a result wrong, beyond what ordinary rounding explains."""
    blame, errors = Blame(), experiments.actual_errors
    for _ in range(ROUNDS):
        faults = _one_round(experiments, blame, errors)
        if not faults:
            break
        earlier = list(blame.faults)
        for fault in faults:
            if not any(fault.kind == other.kind and _follows(fault.site, other.site) for other in earlier):
                blame.faults[fault] = errors[fault.outcome]
        errors = experiments.without(blame.wide)
    return blame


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
