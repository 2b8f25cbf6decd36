"""Finds a model's matrix products as they run, and the module that each belongs to."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.module_tracker import ModuleTracker

Linear = Callable[[str, torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor | None]

REMEMBERED_WEIGHTS = 1 << 14

_LINEAR = functional.linear
_BACKWARD = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_OTHER_PRODUCTS = {
    *(
        "matmul",
        "__matmul__",
        "__rmatmul__",
        "mm",
        "bmm",
        "mv",
        "addmm",
        "addbmm",
        "baddbmm",
        "addmv",
        "einsum",
    ),
    *(
        "tensordot",
        "bilinear",
        "multi_dot",
        "linalg_matmul",
        "linalg_multi_dot",
        "_scaled_mm",
        "_grouped_mm",
        "grouped_mm",
    ),
    *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)),
    *("scaled_dot_product_attention", "multi_head_attention_forward", "lstm", "gru", "rnn_tanh", "rnn_relu"),
}
_tracker = ModuleTracker()


def in_backward() -> bool:
    return bool(_tracker.is_bw)


class Interceptor(TorchFunctionMode):
    """Offers each linear product to `linear(layer, x, weight, bias)`, which returns None to decline it."""

    def __init__(
        self, model: nn.Module, linear: Linear, begin: Callable[[], None], end: Callable[[], None]
    ) -> None:
        super().__init__()
        self._model, self._linear, self._begin, self._end = model, linear, begin, end
        self._stack: list[tuple[str, nn.Module]] = []
        self._names: dict[int, str] = {}
        self._computed: dict[str, str] = {}  # the layers of recent computed weights, by fingerprint
        self.uncovered: dict[tuple[str, str], None] = {}  # (module, op), in order

    def install(self, undo: ExitStack) -> None:
        # Hooks on all modules leave nothing on the model, so it can be copied or saved meanwhile.
        self._names = {id(module): name for name, module in self._model.named_modules()}
        undo.callback(register_module_forward_pre_hook(self._entering).remove)
        undo.callback(register_module_forward_hook(self._leaving, always_call=True).remove)
        undo.callback(self._stack.clear)  # an interrupt skips the hooks
        undo.enter_context(self)

    def _entering(self, module: nn.Module, _: Any) -> None:
        if (name := self._names.get(id(module))) is None:
            return
        if not self._stack:
            # torch suspends a mode during a backward pass, which is when checkpointing runs modules again.
            self.__enter__() if in_backward() else self._begin()
        self._stack.append((name, module))

    def _leaving(self, module: nn.Module, *_: Any) -> None:
        if id(module) not in self._names:
            return
        self._stack.pop()
        if not self._stack:
            self.__exit__(None, None, None) if in_backward() else self._end()

    def _layer(self, weight: torch.Tensor) -> str | None:
        """The module that is running, or the parameter's own name. None for another model's weight."""
        name, module = self._stack[-1] if self._stack else ("", self._model)
        if self._stack and (isinstance(module, nn.Linear) or getattr(module, "weight", None) is weight):
            return name
        for path, parameter in module.named_parameters(name):
            if parameter is weight:
                return path.removesuffix(".weight")
        if weight.dim() != 2 or not (self._stack or in_backward()):
            return name if self._stack else None
        # A computed weight, such as W.T. Checkpointing computes it again with no module running.
        fingerprint = f"{weight.shape} {weight.detach()[:: max(len(weight) // 4, 1)].sum(1).tolist()}"
        if self._stack:
            self._computed.pop(fingerprint, None)
            self._computed[fingerprint] = f"{name}.{len(weight)}x{weight.shape[1]}".lstrip(".")
            if len(self._computed) > REMEMBERED_WEIGHTS:
                del self._computed[next(iter(self._computed))]
        return self._computed.get(fingerprint)

    def _run_linear(
        self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        with torch._C.DisableTorchFunction():
            layer = self._layer(weight)
            result = None if layer is None else self._linear(layer, input, weight, bias)
            if result is None and layer is not None:
                self.uncovered[layer, "linear"] = None
            return _LINEAR(input, weight, bias) if result is None else result

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is _LINEAR:
            return self._run_linear(*args, **kwargs)
        if func in _BACKWARD:  # a checkpointed function can call F.linear with no module around it
            with _watching_backward(self):
                return func(*args, **kwargs)
        if self._stack and (op := getattr(func, "__name__", "")) in _OTHER_PRODUCTS:
            name, module = self._stack[-1]
            # GPT-2's Conv1D is a linear layer that stores its weight transposed.
            if op == "addmm" and len(args) == 3 and not kwargs and args[2] is getattr(module, "weight", None):
                bias, x, weight = args
                result = self._linear(name, x, weight.T, bias) if bias.dim() == 1 else None
                if result is not None:
                    return result
            self.uncovered[name, op.strip("_")] = None
        return func(*args, **kwargs)


_in_backward_pass: list[Interceptor] = []
_patching = threading.Lock()


def _linear_during_backward(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Every thread sees this in place of `F.linear`, so it takes only recomputations outside modules."""
    for interceptor in _in_backward_pass[:] if in_backward() else ():
        if not interceptor._stack and interceptor._layer(weight) is not None:
            return interceptor._run_linear(input, weight, bias)
    return _LINEAR(input, weight, bias)


@contextmanager
def _watching_backward(interceptor: Interceptor) -> Iterator[None]:
    with _patching:
        _in_backward_pass.append(interceptor)
        functional.linear = _linear_during_backward
    try:
        yield
    finally:
        with _patching:
            _in_backward_pass.remove(interceptor)
            if not _in_backward_pass:
                functional.linear = _LINEAR
