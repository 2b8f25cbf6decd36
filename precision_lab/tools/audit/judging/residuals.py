"""Recognises the residual of a loop that converges, which is nearly zero on purpose."""

from collections.abc import Collection, Iterable

import torch

from ..recording.tape import Op, reach, upstream
from ..replaying.trace import Trace
from ..thresholds import CONVERGES, GROSS, NEARBY, STEPS_LEFT
from .outcomes import Outcome

Samples = dict[Op, list[torch.Tensor]]  # of each op's exact results

_DIFFERENCES = {"add", "sub", "rsub", "addcmul", "addmm", "addmv", "dist", "mse_loss", "mse_loss_backward"}


def _factors(op: Op) -> list[Op]:
    """Returns the parents whose smallness the op passes on, as a norm or a quotient's numerator does."""
    operands = op.operands[:1] if op.base == "div" else op.operands
    return [] if op.base in _DIFFERENCES else [ref.writer for ref in operands if ref.writer]


def _takes_new_data(runs: list[Op], behind: Collection[Op]) -> bool:
    """Returns whether the loop's last round reads something that no earlier round did, as a stream's does."""

    def given(ops: Iterable[Op]) -> set[object]:
        reads = (ref for op in ops for ref in op.reads)
        return {
            (ref.storage, ref.offset)
            for ref in reads
            if not ref.writer or ref.writer.opaque or ref.writer.index < runs[0].index
        }

    earlier = given(op for op in behind if op.index <= runs[-2].index)
    return not given(op for op in behind if runs[-2].index < op.index <= runs[-1].index) <= earlier


def _has_converged(difference: Op, outcome: Outcome, trace: Trace, samples: Samples) -> bool:
    """Returns whether the difference is what a loop has left to go, and is accurate for its terms' size."""
    behind = upstream([difference])
    loops: dict[object, list[Op]] = {}
    for op in behind:  # nearest first
        loops.setdefault((op.origin, op.targets[0].shape), []).append(op)
    runs = sorted(next((ops for ops in loops.values() if len(ops) > 2), []), key=lambda op: op.index)
    if not runs or behind[runs[-1]] > NEARBY or _takes_new_data(runs, behind):
        return False
    largest = max(trace.size[op] for op in runs) or 1

    def moved(start: int, end: int) -> float:
        change = samples[runs[end]][0].double() - samples[runs[start]][0].double()
        return float(change.square().mean().sqrt()) / largest

    # A residual that the loop itself updates is measured against what it has shrunk from.
    terms = [*difference.parents(), *(runs if difference in runs else ())]
    left = trace.size[difference] / (max(trace.size[op] for op in terms) or 1)
    roundoff = max((op.precision.roundoff for op in behind if op.precision), default=0.0)
    middle = (len(runs) - 1) // 2
    return (
        left * trace.after[difference] < outcome.limit(roundoff)
        and left < min(GROSS * moved(0, -1), STEPS_LEFT * moved(-2, -1))
        and CONVERGES * moved(-2, -1) < moved(middle - 1, middle)
    )


def is_residual(outcome: Outcome, trace: Trace, samples: Samples) -> bool:
    """Returns whether the outcome only measures how far a loop still is from its goal."""
    if outcome.role not in ("returned", "read", "gradient") or not outcome.parts[0].ref.is_real:
        return False
    last = [part.ref.writer for part in outcome.parts[-1:] if part.ref.writer]
    differences = [op for op in reach(last, _factors, NEARBY) if op.base in _DIFFERENCES]
    return bool(differences) and all(_has_converged(op, outcome, trace, samples) for op in differences)
