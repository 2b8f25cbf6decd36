"""Finds the op in someone's code that loses precision which matters."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ..common.display import dtype_name
from .blame import blame
from .experiments import Experiments
from .findings import KINDS, Finding, op_name
from .mismatch import dtype_mismatch
from .outcomes import find_outcomes
from .recorder import Originals, Recorder
from .report import Report, Step
from .sites import find_sites
from .taps import results_of, undisturbed
from .unseen import rounded_before_the_call, zero_scales

__all__ = ["KINDS", "Finding", "Report", "audit"]


def audit(
    fn: Callable[..., Any], /, *args: Any, high_precision: nn.Module | Originals | None = None, **kwargs: Any
) -> Report:
    """The ops in `fn(*args, **kwargs)` that lose information which matters, worst first.

    `fn` is called once, as it is. Its aten ops are then replayed in float64 without their narrowing casts,
    and again with only some of them rounding. What is judged is what it returns, the gradients that it
    computes and the tensors that it changes. A dtype mismatch is a finding; other exceptions pass through.

    `high_precision` holds tensors as they were before being narrowed: a copy of the module, its state dict,
    or {narrow tensor: original}.

    >>> import torch
    >>> x = torch.tensor([300.0, 1.0], dtype=torch.float16)
    >>> [(f.kind, f.op) for f in audit(lambda: x * x.pow(2).mean().rsqrt()).findings]
    [('overflow', 'aten.pow')]
    """
    if not callable(fn):
        raise TypeError(f"audit needs a function or a module to call, not {type(fn).__name__}.")
    if isinstance(high_precision, nn.Module):
        high_precision = dict([*high_precision.named_parameters(), *high_precision.named_buffers()])
    if not isinstance(high_precision, Mapping | None):
        raise TypeError("high_precision must be a module, a state dict or {narrow tensor: original}.")
    recorder, result, findings = Recorder(high_precision or {}), None, []
    if isinstance(owner := getattr(fn, "__self__", fn), nn.Module):
        recorder.places.learn(owner)
    try:
        with recorder.recording():
            result = fn(*args, **kwargs)
    except Exception as error:
        if not (mismatch := dtype_mismatch(error, recorder)):
            raise
        findings.append(mismatch)
    if high_precision and not recorder.originals_used and not findings:
        raise ValueError("high_precision names no tensor that the call used.")

    with undisturbed():
        ops = recorder.ops
        taps = results_of(recorder, result) if not findings else []
        experiments = Experiments(ops, find_sites(ops), find_outcomes(taps, ops))
        findings += [*zero_scales(experiments), *blame(experiments)]
        if experiments.outcomes:
            findings += rounded_before_the_call(experiments)
    experiments.progress.clear()
    findings.sort(key=lambda finding: -min(finding.evidence.get("error_alone", 1), 1))
    recorder.unshadowed.update((op_name(op), op.place.source) for op in experiments.shadow.not_wide)
    steps = [
        Step(
            op_name(op),
            op.place.module,
            op.place.source,
            op.place.backward,
            dtype_name(op.targets[0].dtype),
            error,
        )
        for op, error in experiments.trace.after.items()
    ]
    errors = {outcome.name: error for outcome, error in experiments.real.items()}
    return Report(findings, errors, dict(recorder.unshadowed), result, steps)
