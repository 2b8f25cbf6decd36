"""Finds the sites that are to blame, by replaying a tape with only some of them rounding."""

import math
from collections.abc import Iterator
from itertools import islice
from statistics import median

from . import aten
from .diagnose import GROSS, Diagnosis, imprecise, out_of_range
from .experiments import Errors, Experiments
from .findings import Finding, amount, beyond_tables, finding_at, fix_for
from .outcomes import LIMIT
from .probe import MAGNIFIES
from .sites import Site, is_product
from .tape import Op, downstream, reach

SHARE = 0.3  # of an outcome's error that a site must cause on its own
ROUNDS = 3  # one fault can hide another
CHAIN = 8  # ops within which a second guilty site only repeats the first
MOST_GUILTY, MOST_GUILTY_IF_SLOW = 12, 2


def _guilty(
    experiments: Experiments, sites: list[Site], bars: Errors, range_only: bool
) -> Iterator[tuple[Site, Errors]]:
    """Halves the sites for as long as a half does harm, and so yields the earliest first.

    Leaving the range may take two sites, as when both terms of a sum underflow. So there the sites found
    harmless so far go on rounding. Ordinary rounding would add up that way, and is tried alone.
    """
    cleared: list[Site] = []
    groups = [sites] if sites else []
    while groups:
        group = groups.pop()
        errors = experiments.run(experiments.only(cleared * range_only + group, range_only))
        if all(errors[outcome] < bar for outcome, bar in bars.items()):
            cleared += group
        elif len(group) == 1:
            yield group[0], errors
        else:
            groups += group[len(group) // 2 :], group[: len(group) // 2]


def _right_after(ops: list[Op]) -> dict[Op, int]:
    return reach(ops, lambda step: [user for user in step.users if not is_product(user)], CHAIN)


def _suspects(experiments: Experiments, failing: Errors) -> set[Site]:
    """Where replays are slow and the error is mild: the sites soon after which the real error jumps."""
    trace, updates = experiments.trace, {op for o in failing for part in o.parts for op in part.chain}

    def jump(op: Op, floor: float) -> float:
        near = _right_after([op])
        return max(trace.gain(step, floor) for step in near if trace.after[step] >= LIMIT / 2 or step is op)

    def is_suspect(site: Site) -> bool:
        floor = site.format.eps / 4
        return site.first in updates or median(jump(op, floor) for op in site.some(16)) >= 2 * MAGNIFIES

    return set(filter(is_suspect, experiments.sites))


def _diagnoses(
    experiments: Experiments, wide: set[Site], failing: Errors
) -> tuple[list[Diagnosis], list[Site]]:
    """The faults among the sites that are not yet wide, and the sites that only follow from them."""
    sites = [site for site in experiments.sites if site not in wide]
    ranged, precise = sites, [site for site in sites if not site.quantises]
    bars = {outcome: max(outcome.limit, SHARE * min(error, 1)) for outcome, error in failing.items()}
    if not experiments.is_cheap and all(
        e < GROSS or o.role in ("update", "table") for o, e in failing.items()
    ):
        suspects = _suspects(experiments, failing)
        worst = max((error for outcome, error in failing.items() if outcome.limit == LIMIT), default=0.0)
        bars = {outcome: max(bar, worst / 2) for outcome, bar in bars.items()}
        ranged = [site for site in sites if site.format.exponent_bits < 8]
        precise = [site for site in precise if site in suspects]
    for candidates, diagnose in (ranged, out_of_range), (precise, imprecise):
        found: list[Diagnosis] = []
        followers = []
        search = _guilty(experiments, candidates, bars, diagnose is out_of_range)
        for site, errors in islice(search, MOST_GUILTY if experiments.is_cheap else MOST_GUILTY_IF_SLOW):
            harm = max(errors[outcome] for outcome in failing)
            leader = next((each for each in found if _follows(site, each.site)), None)
            if leader and min(harm, 1) < 4 * leader.harm and not _outranks(site, leader):
                followers.append(site)
            elif diagnosis := diagnose(experiments, site, errors, failing):
                if leader:
                    found.remove(leader)
                    followers.append(leader.site)
                found.append(diagnosis)
                if not experiments.is_cheap:  # the next round finds any other fault
                    near = _right_after(site.some(4)).keys()
                    return found, [other for other in candidates if other is not site and near & other.ops]
        if found:
            return found, followers
    return [], []


def _follows(site: Site, leader: Site) -> bool:
    return not downstream(leader.ops[:4], CHAIN).keys().isdisjoint(site.ops)


def _outranks(site: Site, leader: Diagnosis) -> bool:
    """In `average.mul_(0.999).add_(x)` both steps are lost, and the addition is the one to name."""
    return (
        leader.kind == "absorbed_update"
        and leader.site.first.base in aten.SCALINGS
        and site.first.base in aten.ADDITIONS
    )


def _removed(before: float, after: float) -> float:
    return 0.0 if math.isinf(after) else max(1 - after / before, 0.0)


def _merged(diagnoses: list[Diagnosis]) -> list[list[Diagnosis]]:
    groups: dict[tuple[object, ...], list[Diagnosis]] = {}
    for each in diagnoses:
        groups.setdefault((each.kind, each.blamed[0].name, each.blamed[0].place[:2]), []).append(each)
    return list(groups.values())


def blame(experiments: Experiments) -> list[Finding]:
    """Each does harm alone. A mild one must also take its error away when it is kept wide."""
    errors, wide, findings = experiments.real, set[Site](), dict[tuple[str, ...], Finding]()
    for _ in range(ROUNDS):
        failing = {outcome: error for outcome, error in errors.items() if error >= outcome.limit}
        diagnoses, followers = _diagnoses(experiments, wide, failing) if failing else ([], [])
        if not diagnoses:
            break
        wide |= {each.site for each in diagnoses} | set(followers)
        errors, groups = experiments.without(wide), _merged(diagnoses)
        for group in sorted(groups, key=lambda group: -max(each.harm for each in group)):
            worst = max(group, key=lambda each: each.harm)
            before, after = failing[worst.outcome], errors[worst.outcome]
            if worst.harm < GROSS and before < GROSS and _removed(before, after) < SHARE:
                continue
            kept = (
                "this op"
                + " and those right after it" * bool(followers)
                + " and the other findings" * (len(groups) > 1)
            )
            explanation = (
                f"{worst.explanation} The error of {worst.outcome.name} is {amount(before)}; "
                f"with {kept} kept wide, {amount(after)}.{beyond_tables(worst.outcome, worst.errors)}"
            )
            evidence = {
                "error": before,
                "error_alone": worst.harm,
                "error_when_wide": after,
                "removed_fraction": _removed(before, after),
                **worst.evidence,
            }
            ops = list(dict.fromkeys(op for each in (worst, *group) for op in each.blamed))
            finding = finding_at(
                ops, worst.kind, explanation, fix_for(worst.kind, worst.site.first), evidence
            )
            findings.setdefault((finding.kind, finding.op, finding.source), finding)
    return list(findings.values())
