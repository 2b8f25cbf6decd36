"""`assert_accurate`, which tests a kernel and its gradients against float64."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from precision_lab.core.common.display import aligned
from precision_lab.core.common.trees import leaves, map_tensors
from precision_lab.core.formats import FP32, FormatLike, get_format
from .judging.error_measures import distance, error_text
from .recording import aten
from .recording.call import recording
from .recording.precision import of_format
from .recording.recorder import Recorder
from .recording.tape import Ref
from .recording.tensors import numbers
from .replaying.replay import Loss, Replay, perturbed, undisturbed
from .replaying.sites import prepare

ROUNDINGS = 3  # a careful kernel may lose as much as this many roundings to its format


class Accuracy(NamedTuple):
    """The relative error of one output or gradient, and the most that was allowed."""

    name: str
    error: float
    tolerance: float


def _incoming_gradient(output: torch.Tensor) -> torch.Tensor:
    """Returns random eighths. They are exact in every format, and unlike ones do not cancel in a softmax."""
    if output.numel() <= 1:
        return torch.as_tensor(np.full(output.shape, 0.75))
    return torch.as_tensor(np.random.default_rng(0).integers(-8, 9, output.shape) / 8)


def _outputs_and_gradients(
    fn: Callable[..., Any], inputs: Any, incoming: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Returns by name the outputs of `fn` on `inputs`, which are (args, kwargs), and then the gradients.

    `incoming` holds the gradient of each output. The first call fills it, and the second gets the same.
    """
    args, kwargs = inputs
    with torch.enable_grad():
        result = fn(*args, **kwargs)
        outputs = {f"output{path}": x for path, x in leaves(result) if isinstance(x, torch.Tensor)}
        if incoming and incoming.keys() != outputs.keys():
            raise AssertionError(f"The function returns {list(incoming)}, and the reference {list(outputs)}.")
        for name, x in outputs.items():
            if name not in incoming:
                incoming[name] = _incoming_gradient(x)
            if incoming[name].shape != x.shape:
                raise AssertionError(
                    f"{name} has shape {tuple(incoming[name].shape)}, and {tuple(x.shape)} in the reference."
                )
        named = [*leaves(list(args)), *leaves(kwargs)]
        wanted = {
            f"gradient of input{path}": x
            for path, x in named
            if isinstance(x, torch.Tensor) and x.requires_grad
        }
        if isinstance(fn, torch.nn.Module):
            wanted |= {f"gradient of {name}": x for name, x in fn.named_parameters() if x.requires_grad}
        roots = {name: x for name, x in outputs.items() if x.requires_grad}
        gradients: Iterable[torch.Tensor] = map(torch.zeros_like, wanted.values())
        if roots and wanted:
            root_gradients = [incoming[name].to(x) for name, x in roots.items()]
            gradients = torch.autograd.grad(
                [*roots.values()], [*wanted.values()], root_gradients, materialize_grads=True
            )
    return outputs | dict(zip(wanted, gradients, strict=True))


def _copied(x: torch.Tensor, _: Any) -> torch.Tensor:
    """Returns a copy with the same strides, since either function may write to its arguments."""
    copy = x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
    return copy.requires_grad_(x.requires_grad)


def _error(got: np.ndarray, exact: np.ndarray) -> float:
    """Returns the relative error, which is infinite unless NaN and infinity are where they should be."""
    finite = np.isfinite(exact)
    if not np.isfinite(got[finite]).all() or not np.array_equal(got[~finite], exact[~finite], equal_nan=True):
        return math.inf
    count = int(finite.sum())
    return float(distance(got[finite], exact[finite], np.full(count, 1 / count), 0.0)) if count else 0.0


def _replay_three_ways(recorder: Recorder, results: Iterable[Ref]) -> list[Replay]:
    """Returns three finished replays from which `results` can be read.

    The first is the float64 shadow. The second moves each input by float32's epsilon, and the third rounds
    wherever the call rounded to float32.
    """
    ops, kept = recorder.ops, {ref.storage for ref in results}
    prepare(ops, recorder.unshadowed)
    float32 = {op: Loss.ALL for op in ops if op.precision == of_format(FP32)}
    for op in float32:
        op.rounds_inside = op.base in aten.ACCUMULATORS | {"sum", "mean"}
    floats = [storage for storage in recorder.storages if storage.dtype.is_floating_point]
    nudges = {storage: partial(perturbed, roundoff=FP32.eps, seed=i) for i, storage in enumerate(floats)}
    replays = [
        Replay(ops, kept=kept),
        Replay(ops, inputs=nudges, kept=kept),
        Replay(ops, float32, quick=True, kept=kept),
    ]
    for replay in replays:
        list(replay.run())
    unshadowed = [name for name, _ in recorder.unshadowed] + [op.name for op in replays[0].not_wide]
    if unshadowed:
        raise ValueError(
            f"{unshadowed[0]} cannot be run in float64. Pass reference=, written in plain torch ops."
        )
    return replays


def _coarsest_eps(arguments: list[torch.Tensor], results: Iterable[torch.Tensor]) -> float:
    """Returns the epsilon of the coarsest float dtype, leaving out arguments of one byte."""
    tensors = [*(x for x in arguments if x.itemsize > 1), *results]
    formats = [get_format(x.dtype) for x in tensors if x.is_floating_point() and x.itemsize < 8]
    return max((format.eps for format in formats), default=FP32.eps)


def _tolerance(
    dtype: torch.dtype,
    eps: float,
    longest_axis: int,
    exact: np.ndarray,
    nudged: np.ndarray,
    in_float32: np.ndarray,
) -> float:
    """Returns the error allowed for one result: a few times the largest error that no kernel can avoid."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    stored = numbers(torch.from_numpy(exact).to(dtype)) if dtype.is_floating_point else exact
    float32_sum = FP32.eps * math.sqrt(longest_axis) / 2
    unavoidable = [eps / 2, float32_sum, _error(nudged, exact), min(_error(stored, exact), 0.1)]
    if eps > FP32.eps:  # a narrow kernel may work in float32, within reason
        unavoidable.append(min(2 * _error(in_float32, exact), 0.04))
    return ROUNDINGS * max(filter(math.isfinite, unavoidable))


def _failure_message(results: list[Accuracy]) -> str:
    rows = [
        (name, error_text(error), f"allowed {error_text(tolerance)}", "FAILED" if error > tolerance else "")
        for name, error, tolerance in results
    ]
    return "\n".join(["Errors against float64:", *aligned(rows), "lab.audit can name the op."])


def assert_accurate(
    fn: Callable[..., Any],
    /,
    *args: Any,
    reference: Callable[..., Any] | None = None,
    format: FormatLike | None = None,
    **kwargs: Any,
) -> list[Accuracy]:
    """Returns the error of each output and gradient of `fn(*args, **kwargs)`, and fails if any is too large.

    It raises AssertionError unless all are about as accurate as their format allows.

    The truth is `reference`, or else `fn` itself, replayed in float64 with its narrowing casts left out. So a
    reference that shares a rounding fault cannot hide it. Gradients are those of the arguments, and of a
    module's parameters, that require one.
    `format` defaults to the narrowest dtype among the arguments and results.

    Errors are relative, in the worst of three norms. The tolerance is three roundings of the format, or, if
    more, a few times what float32 itself costs on this data. That allows for long sums, ill conditioning and,
    up to 12%, the rounding of the reference's own steps.

    >>> x = torch.linspace(-4, 4, 64).bfloat16().requires_grad_()
    >>> [result.name for result in assert_accurate(lambda x: x.float().softmax(0).bfloat16(), x)]
    ['output', 'gradient of input[0]']
    """
    incoming: dict[str, torch.Tensor] = {}
    recorder, inputs = Recorder({}), map_tensors((args, kwargs), _copied)
    if reference:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            got = _outputs_and_gradients(fn, map_tensors((args, kwargs), _copied), incoming)
    with recording(recorder):
        expected = _outputs_and_gradients(reference or fn, inputs, incoming)
    if not reference:
        got = expected
    if missing := got.keys() - expected.keys():
        raise ValueError(f"The reference has no {min(missing)}. Give a module with the same parameters.")
    if not incoming:
        raise ValueError("The function returns no tensor, so there is nothing to compare.")
    given = [x for _, x in leaves(inputs) if isinstance(x, torch.Tensor)]

    with undisturbed():
        refs = {name: recorder.ref(x) for name, x in expected.items()}
        replays = _replay_three_ways(recorder, refs.values())
        eps = get_format(format).eps if format else _coarsest_eps(given, got.values())
        longest_axis = max((max(x.shape, default=1) for x in given), default=1)
        results = []
        for name, x in got.items():
            exact, nudged, in_float32 = (numbers(replay.read(refs[name])) for replay in replays)
            tolerance = _tolerance(x.dtype, eps, longest_axis, exact, nudged, in_float32)
            # A function that is its own reference repeats its NaN in float64, which must not excuse it.
            makes_nan = not reference and np.isnan(exact).any() and not any(x.isnan().any() for x in given)
            results.append(Accuracy(name, math.inf if makes_nan else _error(numbers(x), exact), tolerance))
    if any(result.error > result.tolerance for result in results):
        raise AssertionError(_failure_message(results))
    return results
