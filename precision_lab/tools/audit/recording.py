"""Starts a recorder, and tells it what never reaches the dispatcher."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from precision_lab.core.common import torch_private
from precision_lab.core.common.trees import tensors_in
from .recorder import Failure, Recorder

_BACKWARD = torch.Tensor.backward, torch.autograd.backward
_LITERALS = torch.tensor, torch.as_tensor, torch.Tensor.new_tensor
_EXPORTS = torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    """Records the ops that run inside the block, with compiled code run eagerly."""
    with ExitStack() as undo:
        recorder.locator.install(undo)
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
