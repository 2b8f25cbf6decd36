"""Runs a call under the recorder, and decides which of its values are results."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from precision_lab.core.common import torch_private
from precision_lab.core.common.trees import leaves, tensors_in
from .recorder import Failure, Recorder
from .tape import Ref, Result, downstream, is_product, upstream
from .tensors import numbers

_BACKWARD = torch.Tensor.backward, torch.autograd.backward
_LITERALS = torch.tensor, torch.as_tensor, torch.Tensor.new_tensor
_EXPORTS = torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    """Records the ops that run inside the block, with compiled code run eagerly."""
    with ExitStack() as undo:
        recorder.locator.stack.install(undo)
        with torch.compiler.set_stance("force_eager"), _AboveDispatch(recorder), recorder:
            yield


class _AboveDispatch(TorchFunctionMode):
    """Sees literals, exports to Python, and errors that are raised before the dispatcher."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder, self._differentiated = recorder, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        is_assignment = func is torch.Tensor.__setitem__ and isinstance(args[2], int | float)
        recorder.assigned_number = args[2] if is_assignment else None
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            if recorder.failure is None or recorder.failure.error is not error:
                operands = tensors_in([args, *kwargs.values()])
                name = getattr(func, "__name__", "").strip("_")
                recorder.failure = Failure(error, f"aten.{name}", operands, recorder.locator.here())
            raise
        finally:
            recorder.assigned_number = None
        if func in _EXPORTS:
            with torch_private.without_dispatch_modes():
                recorder.export(args[0], shared=func is not torch.Tensor.tolist)
        elif func in _BACKWARD and not self._differentiated:  # an optimiser step may clear them
            self._differentiated = True
            with torch_private.without_dispatch_modes():
                recorder.keep_gradients()
        elif func in _LITERALS:
            data = args[1:2] if func is torch.Tensor.new_tensor else args[:1]
            if data and not tensors_in(data):
                recorder.record_literal(data[0], result)
        return result


def _note_arithmetic_outside(recorder: Recorder, returned: list[Any], read: list[Result]) -> None:
    """Lists NumPy or Python as unshadowed if the call returns numbers that no tensor held."""
    arrays = [x for x in returned if isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fc"]
    floats = [x for x in returned if type(x) is float and x % 1] if read else []
    held: Any = np.concatenate([[], *(numbers(result.actual) for result in read)]) if arrays or floats else []
    if not all(np.isin(x, held).all() for x in arrays):
        recorder.unshadowed["NumPy", "the result"] += 1
    if not np.isin(floats, held).all():
        recorder.unshadowed["Python numbers", "the result"] += 1


def results_of(recorder: Recorder, returned: Any) -> list[Result]:
    """Returns the values to judge: what the call returned, its gradients, changed state, and values read."""
    during, recorder.results = recorder.results, []  # those kept while the call ran
    plain_values = []
    for path, leaf in leaves(returned):
        if isinstance(leaf, torch.Tensor):
            recorder.keep_result(f"the result{path}", "returned", leaf)
        elif isinstance(leaf, int | float | str | np.ndarray | np.generic):
            plain_values.append(leaf)
    recorder.keep_gradients()
    results = recorder.results + [result for result in during if result.role not in ("read", "table")]
    for storage in recorder.storages:
        if storage.writer and storage.live is not None and storage.writer.writes:
            ref = Ref(storage, storage.dtype, storage.live.shape, (1,), 0, storage.writer)
            name = storage.name or f"a tensor of {storage.numel:,} values, changed in place"
            results.append(Result(name, "state", ref, storage.live))
    results += recorder.reassigned_state()

    read = [result for result in during if result.role == "read"]
    _note_arithmetic_outside(recorder, plain_values, read)
    # A float may come back as a scalar. A bool or an integer mostly steers the code, as a check for NaN does.
    decisions = []
    if results and not plain_values:
        decisions = [result for result in read if not result.ref.is_real]
    results += [result for result in read if result not in decisions]
    if any(op.name == "_amp_foreach_non_finite_check_and_unscale_" for op in recorder.ops):
        # A loss scaler overflows on purpose now and then, and skips that step.
        results = [
            result
            for result in results
            if result.role == "returned" or (result.role != "read" and bool(result.actual.isfinite().all()))
        ]
    else:
        results += [dataclasses.replace(result, role="decision") for result in decisions]
    used = upstream(result.ref.writer for result in results if result.ref.writer)
    with_weights = [op for op in recorder.ops if any(ref.storage.role == "parameter" for ref in op.reads)]
    fixed = used.keys() - downstream([*with_weights, *filter(is_product, recorder.ops)]).keys()
    # A position code's error grows with the length, so a short call understates its effect on the result.
    return results + [result for result in during if result.role == "table" and result.ref.writer in fixed]
