"""Records a call, and runs the experiments on it."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any

from torch import nn

from precision_lab.core.common.display import dtype_name
from .judging.blame import find_faults, judge
from .judging.experiments import Experiments
from .judging.outcomes import find_outcomes
from .recording.call import recording, results_of
from .recording.recorder import Originals, Recorder
from .recording.source_locations import SourceLocation
from .recording.tape import Op
from .replaying.format_steps import mark_stochastic_rounding
from .replaying.replay import undisturbed
from .replaying.sites import prepare
from .reporting.dtype_mismatch import dtype_mismatch
from .reporting.findings import findings_of
from .reporting.input_faults import rounded_before_the_call, zero_scales
from .reporting.report import AuditReport, Flips, OpRow
from .reporting.suspects import rank_suspects


def _name_of(fn: Any) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    name = getattr(fn, "__qualname__", type(fn).__name__).rpartition("<locals>.")[2]
    if name != "<lambda>":
        return name
    return f"the lambda at {SourceLocation(fn.__code__.co_filename, fn.__code__.co_firstlineno, '')}"


def _op_row(op: Op, error: float) -> OpRow:
    location, dtype = op.location, dtype_name(op.targets[0].dtype)
    return OpRow(op.full_name, location.module, location.source, location.backward, dtype, error)


def _flips(experiments: Experiments) -> list[Flips]:
    """Returns how many choices differ from float64's, for each line's top-k or argmax where any does."""
    changed, total = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for op, count in experiments.flipped.items():
        assert op.chosen is not None
        key = op.full_name, op.location.source
        changed[key] += count
        total[key] += len(op.chosen)
    return [Flips(*key, changed[key], total[key]) for key in total if changed[key]]


def audit(
    fn: Callable[..., Any],
    /,
    *args: Any,
    high_precision: nn.Module | Originals | None = None,
    tolerance: float | None = None,
    **kwargs: Any,
) -> AuditReport:
    """Returns a verdict on `fn(*args, **kwargs)`, with the ops that lose information which matters.

    `fn` is called once, as it is. Its aten ops are then replayed in float64 without their narrowing casts,
    and again with only some of them rounding. What is judged is what it returns, the gradients that it
    computes and the tensors that it changes. A dtype mismatch is a finding; other exceptions pass through.

    `high_precision` holds tensors as they were before being narrowed: a copy of the module, its state dict,
    or {narrow tensor: original}. `tolerance` is the relative error that the results may have. Without it,
    they may be as wrong as ordinary rounding makes them.

    Compiled code runs eagerly, and `nn.Transformer` skips its fused inference path. On a GPU, an op of a
    second derivative may be reported at the wrong line.

    >>> import torch
    >>> x = torch.tensor([300.0, 1.0], dtype=torch.float16)
    >>> [(f.kind, f.op) for f in audit(lambda: x * x.pow(2).mean().rsqrt()).findings]
    [('overflow', 'aten.pow')]
    """
    if not callable(fn):
        raise TypeError(f"audit needs a function or a module to call, not {type(fn).__name__}.")
    if tolerance is not None and not (isinstance(tolerance, Real) and tolerance > 0):
        raise ValueError(f"tolerance must be a relative error above 0, such as 0.01, not {tolerance!r}.")
    if isinstance(high_precision, nn.Module):
        high_precision = dict([*high_precision.named_parameters(), *high_precision.named_buffers()])
    if not isinstance(high_precision, Mapping | None):
        raise TypeError("high_precision must be a module, a state dict or {narrow tensor: original}.")
    recorder, result, findings = Recorder(high_precision or {}), None, []
    owner = getattr(fn, "__self__", fn)
    if isinstance(owner, nn.Module):
        recorder.locator.learn(owner)
    try:
        with recording(recorder):
            result = fn(*args, **kwargs)
    except Exception as error:
        mismatch = dtype_mismatch(error, recorder)
        if mismatch is None:
            raise
        findings.append(mismatch)
    if high_precision and not recorder.originals_used and not findings:
        raise ValueError("high_precision names no tensor that the call used.")

    with undisturbed():
        ops, unshadowed = recorder.ops, recorder.unshadowed
        results = [] if findings else results_of(recorder, result)
        prepare(ops, unshadowed)
        mark_stochastic_rounding(ops)
        experiments = Experiments(ops, find_outcomes(results, ops, tolerance))
        unshadowed.update((op.full_name, op.location.source) for op in experiments.not_wide)
        blame = find_faults(experiments)
        findings += [*zero_scales(experiments), *findings_of(experiments, blame)]
        if experiments.outcomes:
            findings += rounded_before_the_call(experiments)
        findings.sort(key=lambda finding: -min(finding.evidence.get("error_alone", 1), 1))
        verdict, reason = ("faulty", "") if findings else judge(experiments, blame, unshadowed)
        suspects, error_when_wide, remedy = rank_suspects(experiments, blame)
    experiments.progress.clear()
    return AuditReport(
        name=_name_of(fn),
        verdict=verdict,
        reason=reason,
        findings=findings,
        suspects=suspects,
        remedy=remedy,
        error_when_wide=error_when_wide,
        flips=_flips(experiments),
        errors={outcome.name: error for outcome, error in experiments.actual_errors.items()},
        unshadowed=dict(unshadowed),
        result=result,
        _op_rows=[_op_row(op, error) for op, error in experiments.trace.after.items()],
    )
