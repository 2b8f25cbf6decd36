"""Finds the sites whose loss alone makes a result wrong, from replays in which only some of them round."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from ..replaying.replay import Loss
from ..replaying.sites import Site
from ..thresholds import DOMINATES, GROSS, SHARE
from .experiments import Errors, Experiments
from .outcomes import Outcome

MOST_CULPRITS, MOST_CULPRITS_IF_SLOW = 12, 2


class Culprit(NamedTuple):
    """A site whose loss makes a result wrong when no other site loses anything that matters."""

    site: Site
    errors: Errors  # when it alone rounds
    harmed: list[Outcome]  # worst first
    helpers: list[Site]  # earlier sites, harmless by themselves, that were rounding too


def _bars(errors: Errors, roundoff: float) -> Errors:
    """Returns for each wrong outcome the error that a site must cause to be a culprit."""
    wrong = {outcome: error for outcome, error in errors.items() if error >= outcome.limit(roundoff)}
    return {outcome: max(outcome.limit(roundoff), SHARE * min(error, 1)) for outcome, error in wrong.items()}


def _search(
    experiments: Experiments, groups: list[list[Site]], bars: Errors, loss: Loss, together: bool
) -> Iterator[Culprit]:
    """Yields the culprits in these groups, each group's earliest first, by halving groups that do harm.

    With `together`, the sites found harmless so far go on rounding. Harm may take two sites, as when both
    terms of a sum underflow.
    """
    cleared: list[Site] = []
    waiting = [group for group in reversed(groups) if group]
    while bars and waiting and experiments.can_afford_more:
        group = waiting.pop()
        if loss == Loss.ALL and len(group) == 1 and not experiments.is_cheap:
            experiments.traced(group)  # the same replay then serves the diagnosis
        errors = experiments.only(cleared + group, loss)
        harmed = [outcome for outcome, bar in bars.items() if errors[outcome] >= bar]
        if not harmed:
            if together:
                cleared += group
        elif len(group) == 1:
            roundoff = group[0].precision.roundoff
            harmed.sort(key=lambda outcome: -outcome.times_the_limit(errors[outcome], roundoff))
            yield Culprit(group[0], errors, harmed, list(cleared))
        else:
            middle = len(group) // 2
            waiting += group[middle:], group[:middle]


def _likeliest(experiments: Experiments, sites: list[Site], bars: Errors) -> list[Site]:
    """Returns the few sites worth trying where replays are slow.

    They are the sites that update a wrong value, and those of the lines that dominate a wrong outcome's
    trace.
    """
    updating = {op for outcome in bars for part in outcome.parts for op in part.chain[-1:]}
    likely = [site for site in sites if not updating.isdisjoint(site.ops)]
    worst_first = sorted(
        bars, key=lambda outcome: -outcome.times_the_limit(experiments.actual_errors[outcome])
    )
    for outcome in worst_first[:3]:
        shares = experiments.shares(outcome)
        share_of = {site: sum(shares.get(op, 0.0) for op in site.ops) for site in sites}
        lines: dict[object, float] = defaultdict(float)
        for site, share in share_of.items():
            lines[site.first.location.file_and_line] += share
        if sum(sorted(lines.values())[-MOST_CULPRITS_IF_SLOW:]) >= DOMINATES:
            ranked = sorted(sites, key=lambda site: -share_of[site])
            likely += [site for site in ranked[:MOST_CULPRITS_IF_SLOW] if share_of[site] >= SHARE**2]
    return list(dict.fromkeys(likely))[:MOST_CULPRITS_IF_SLOW]


def _is_gross(errors: Errors) -> bool:
    return any(
        error >= GROSS and outcome.role not in ("update", "table") for outcome, error in errors.items()
    )


def _limited(experiments: Experiments, culprits: Iterator[Culprit], if_slow: int = 1) -> list[Culprit]:
    return list(islice(culprits, MOST_CULPRITS if experiments.is_cheap else if_slow))


def leaving_the_range(experiments: Experiments, sites: list[Site], errors: Errors) -> list[Culprit]:
    """Returns the sites that do harm by overflowing, clipping or flushing, even with all their digits."""
    groups = [sites]
    if not experiments.is_cheap:
        overflowing = [site for site in sites if not experiments.too_large.isdisjoint(site.ops)]
        others = [site for site in sites if site.precision.has_short_range or _is_gross(errors)]
        groups = [overflowing[:1], [site for site in others if site not in overflowing[:1]]]
    return _limited(experiments, _search(experiments, groups, _bars(errors, 0.0), Loss.RANGE, together=True))


def short_of_digits(experiments: Experiments, sites: list[Site], errors: Errors) -> list[Culprit]:
    """Returns the sites whose rounding does harm, each measured against its own unit roundoff."""
    by_roundoff: dict[float, list[Site]] = {}
    for site in sites:
        if not site.only_has_a_range:
            by_roundoff.setdefault(site.precision.roundoff, []).append(site)
    culprits: list[Culprit] = []
    for roundoff, alike in sorted(by_roundoff.items(), reverse=True):
        if not (bars := _bars(errors, roundoff)):
            continue
        groups, likely = [alike], []
        if not experiments.is_cheap:
            likely = _likeliest(experiments, alike, bars)
            groups = [[site] for site in likely]
            if _is_gross(errors) and not culprits:
                groups.append([site for site in alike if site not in likely])
        search = _search(experiments, groups, bars, Loss.ALL, together=False)
        new_culprits = _limited(experiments, search, if_slow=len(likely) or 1)
        if not new_culprits and experiments.is_cheap and _is_gross(errors):
            new_culprits = list(islice(_search(experiments, groups, bars, Loss.ALL, together=True), 1))
        culprits += new_culprits
    return sorted(culprits, key=lambda culprit: culprit.site.first.index)
