"""Ranks lines by their share of a result's error, whether or not any is a fault."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

from ..judging.blame import Blame, removed_fraction
from ..judging.experiments import Experiments
from ..judging.outcomes import Outcome
from ..recording.source_locations import layer_pattern, statement_at
from ..recording.tape import Op
from ..thresholds import MOST
from .findings import modules_of

MEASURED_LINES = 8  # the others keep the trace's estimate

Line = list[Op]  # the ops that round on one line of code, in modules of one kind


@dataclass
class Suspect:
    """A line of code that rounds, with its share of the worst result's error."""

    source: str  # "file:line"
    module: str
    op: str  # the one with the largest share on that line
    code: str
    share: float  # of the squared error
    needed: bool  # whether it is among the fewest lines that remove most of the error when kept wide


def _ranked(experiments: Experiments, outcome: Outcome, faulty: set[Op]) -> list[tuple[float, Line]]:
    """Returns each line after its share of the error, largest first.

    The shares are the trace's estimates. Where replays are quick, the likeliest lines are each measured
    alone.
    """
    estimates = experiments.shares(outcome)
    ops_by_line: dict[object, Line] = {}
    for op in (op for site in experiments.sites for op in site.ops):
        key = op.location.file_and_line, layer_pattern(op.location.module)
        ops_by_line.setdefault(key, []).append(op)
    lines = [(sum(estimates.get(op, 0.0) for op in ops), ops) for ops in ops_by_line.values()]
    lines.sort(key=lambda line: (faulty.isdisjoint(line[1]), -line[0]))  # faults first
    error = min(experiments.actual_errors[outcome], 1)
    if experiments.is_cheap and error >= outcome.limit():
        for rank, (_, ops) in enumerate(lines[:MEASURED_LINES]):
            lines[rank] = (min(experiments.rounding_at(ops)[outcome], 1) / error) ** 2, ops
    total = sum(share for share, _ in lines) or 1
    shares = [(share / total, ops) for share, ops in lines if share or not faulty.isdisjoint(ops)]
    return sorted(shares, key=lambda line: -line[0])


def rank_suspects(experiments: Experiments, blame: Blame) -> tuple[list[Suspect], float | None, str]:
    """Returns the lines that round, the error left with the needed ones kept wide, and a sentence on it."""
    if not (errors := experiments.actual_errors):
        return [], None, ""
    outcome = max(errors, key=lambda outcome: outcome.times_the_limit(errors[outcome]))
    faulty, error = {op for site in blame.wide for op in site.ops}, errors[outcome]
    lines = _ranked(experiments, outcome, faulty)
    rounding = {op for site in experiments.sites for op in site.ops}

    def remaining(count: int) -> float:
        """Returns the error with the first `count` lines kept wide."""
        return experiments.rounding_at(rounding.difference(*(ops for _, ops in lines[:count])))[outcome]

    def is_enough(count: int) -> bool:
        return removed_fraction(error, remaining(count)) >= MOST

    def suspects(needed: Iterable[bool]) -> list[Suspect]:
        estimates, ranked = experiments.shares(outcome), []
        for (share, ops), is_needed in zip(lines, needed, strict=True):
            op = max(ops, key=lambda op: (op in faulty, estimates.get(op, 0.0)))
            code = statement_at(op.location)
            ranked.append(Suspect(op.location.source, modules_of(ops), op.full_name, code, share, is_needed))
        return ranked

    if lines and error and experiments.is_cheap:
        tried = 1 + bisect_left(range(1, len(lines)), True, key=is_enough)
    elif faulty:  # a replay has kept these wide already
        needed = [not faulty.isdisjoint(ops) for _, ops in lines]
        return suspects(needed), experiments.without(blame.wide)[outcome], ""
    elif lines and error >= outcome.limit():
        # Independent errors add in their squares.
        reached = list(accumulate(share for share, _ in lines))
        tried = min(1 + bisect_left(reached, 1 - (1 - MOST) ** 2), len(lines))
        while not is_enough(tried) and tried < len(lines):
            tried = min(2 * tried, len(lines))
    else:
        return suspects([False] * len(lines)), None, ""
    after = remaining(tried)
    change = f"from {outcome.error_text(error)} to {outcome.error_text(after)}"
    kept = "the first line" if tried == 1 else f"the first {tried} of {len(lines)} lines"
    sentence = f"Keeping {kept} wide takes the error of {outcome.name} {change}."
    needed_count = tried if is_enough(tried) else 0
    return suspects(rank < needed_count for rank in range(len(lines))), after, sentence
