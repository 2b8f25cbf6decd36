"""Finds the op at which a site's small rounding error becomes a large one."""

from typing import NamedTuple

from .experiments import Experiments
from .outcomes import Outcome
from .sites import Site
from .tape import Op, upstream
from .thresholds import GROSS, MAGNIFIES


class Magnifier(NamedTuple):
    """An op that multiplies the relative error of its operands by `gain`."""

    op: Op
    gain: float
    error: float  # of its result


def find_magnifier(
    experiments: Experiments, sites: list[Site], outcome: Outcome, harm: float
) -> Magnifier | None:
    """Returns the op that magnifies these sites' errors most, up to where they have become large."""
    trace, roundoff = experiments.traced(sites), sites[-1].precision.roundoff
    own = {op for site in sites for op in site.ops}
    leads_there, best = upstream(outcome.writers), None
    for op, error in trace.after.items():
        if op in leads_there and error > roundoff:
            gain = trace.gain(op, roundoff / 2 if op in own else roundoff / 500)
            if gain > (best.gain if best else MAGNIFIES):
                best = Magnifier(op, gain, error)
            if best and error >= min(harm, GROSS) / 2:
                break
    return best
