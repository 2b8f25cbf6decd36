"""Results that are nearly zero on purpose, and so are not judged: pure noise, and a solver's residual."""

from collections.abc import Collection, Iterable

import numpy as np
import torch

from .. import thresholds
from ..recording.tape import Op, coarsest_roundoff, reach, upstream
from ..replaying.trace import Trace
from .error_measures import weighted_rms
from .outcomes import Outcome, OutcomeTensor, Values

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
    if not runs or behind[runs[-1]] > thresholds.NEARBY or _takes_new_data(runs, behind):
        return False
    largest = max(trace.size[op] for op in runs) or 1

    def moved(start: int, end: int) -> float:
        change = samples[runs[end]][0].double() - samples[runs[start]][0].double()
        return float(change.square().mean().sqrt()) / largest

    # A residual that the loop itself updates is measured against what it has shrunk from.
    terms = [*difference.parents(), *(runs if difference in runs else ())]
    left = trace.size[difference] / (max(trace.size[op] for op in terms) or 1)
    middle = (len(runs) - 1) // 2
    return (
        left * trace.after[difference] < outcome.limit(coarsest_roundoff(behind))
        and left < min(thresholds.GROSS * moved(0, -1), thresholds.STEPS_LEFT * moved(-2, -1))
        and thresholds.CONVERGES * moved(-2, -1) < moved(middle - 1, middle)
    )


def _is_residual(outcome: Outcome, trace: Trace, samples: Samples) -> bool:
    """Returns whether the outcome only measures how far a loop still is from its goal."""
    if outcome.role not in ("returned", "read", "gradient") or not outcome.parts[0].ref.is_real:
        return False
    last = [part.ref.writer for part in outcome.parts[-1:] if part.ref.writer]
    differences = [op for op in reach(last, _factors, thresholds.NEARBY) if op.base in _DIFFERENCES]
    return bool(differences) and all(_has_converged(op, outcome, trace, samples) for op in differences)


def noise_gradients(actual: Values, exact: Values) -> list[OutcomeTensor]:
    """Returns the gradients that are zero but for rounding, as that of a bias before a norm is."""
    sizes = {part: abs(values).max() for part, values in actual.items() if part.owner}
    largest = max((abs(exact[part]).max() for part in sizes), default=0)
    return [
        part
        for part, size in sizes.items()
        if abs(exact[part]).max() < thresholds.RESIDUE_OF_STATE * size and size < largest
    ]


def meaningful(actual: dict[Outcome, np.ndarray], trace: Trace, samples: Samples) -> list[Outcome]:
    """Returns the outcomes, without residuals and those that are zero in exact arithmetic.

    It also sets the floor that gradients are measured against.
    """
    sizes = {outcome: outcome.rms(outcome.exact) for outcome in actual}
    gradients = [outcome for outcome in actual if outcome.role == "gradient"]
    if gradients:
        counts = np.array([outcome.weights.sum() for outcome in gradients])
        overall = weighted_rms(np.array([sizes[outcome] for outcome in gradients]), counts / counts.sum())
        for outcome in gradients:
            outcome.floor = thresholds.SMALL_GRADIENT * overall
    weight_updates = [o for o in actual if o.role == "update" and o.parts[0].ref.storage.role == "parameter"]
    largest_step = max((sizes[outcome] for outcome in weight_updates), default=0)

    def is_noise(outcome: Outcome) -> bool:
        if not outcome.parts[0].ref.is_real or outcome.in_nats or not np.isfinite(actual[outcome]).all():
            return False
        if outcome.role == "update":
            negligible = thresholds.SMALL_CHANGE * largest_step if outcome in weight_updates else 0
            return sizes[outcome] < max(1e-12, negligible)
        if outcome.role in ("gradient", "state"):
            return sizes[outcome] < thresholds.RESIDUE_OF_STATE * outcome.rms(actual[outcome])
        # What lies behind the terms of the last subtraction says nothing about their size.
        near = reach(
            outcome.writers, lambda op: () if op.base == "sub" else op.parents(), thresholds.NEARBY - 1
        )
        operand_size = max(trace.size[op] for op in upstream(near, 1))
        residue = outcome.rms(actual[outcome])
        return (
            sizes[outcome] < thresholds.RESIDUE * residue
            and residue < thresholds.LARGEST_CLEAN * operand_size
        )

    return [outcome for outcome in actual if not (is_noise(outcome) or _is_residual(outcome, trace, samples))]
