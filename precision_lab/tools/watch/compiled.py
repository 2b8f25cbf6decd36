"""Watching a compiled model, by running a batch again eagerly.

A compiled model shows nothing of its inside, and a hook in its graph could change its bits. So on a measured
step its last batch runs again, in a pass that leaves no trace.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from precision_lab.core.common import torch_private
from precision_lab.core.common.trees import all_tensors, map_tensors
from precision_lab.models.scoring.isolated_pass import leaving_no_trace
from precision_lab.models.tracing.eager import is_running_eagerly
from precision_lab.models.tracing.layers import is_matrix, unwrapped
from .observer import Guard, Observer

ONLY_SAMPLES = (
    "The model is compiled, so only the last batch of each measured step is seen, and no amax between."
)
NO_DY = "No gradient could be followed through the compiled model. Give watch what torch.compile returned."
OWN_LOSS = "dy is that of the compiled model's own loss, before any loss scale or division among batches."
REENTRANT = "No gradient can be followed through a compiled model with reentrant checkpoints."
NO_CLOCK = "The steps of a compiled caller cannot be told apart. Give watch the optimiser."


def innermost(model: nn.Module) -> nn.Module:
    """Returns the model without the wrappers of DDP and `torch.compile`, in either order."""
    inner = torch_private.compiled_from(unwrapped(model))
    return model if inner is model else innermost(inner)


def _hides_products(module: nn.Module) -> bool:
    """Returns whether the module is compiled and has a weight matrix, which a norm or a loss has not."""
    return torch_private.is_compiled(module) and any(map(is_matrix, module.parameters()))


def _functions_that_run_modules(undo: ExitStack) -> list[Any]:
    """Returns a growing list of the autograd functions that call a module, as reentrant checkpoints do."""
    functions: list[Any] = []

    def note(*_: Any) -> None:
        functions.extend(torch_private.enclosing_functions())

    undo.enter_context(register_module_forward_pre_hook(note))
    return functions


class _Hook:
    """A hook that a copy of the model loses, since a copy is not watched."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> None:
        if self._function is not None:
            self._function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class CompiledCalls:
    """Keeps the model's latest training call, and the gradients that came back to its outputs."""

    def __init__(self, model: nn.Module, guard: Guard, before_pass: Callable[[], None]) -> None:
        self._outer, self._model = unwrapped(model), innermost(model)
        self._guard, self._before_pass = guard, before_pass
        self.is_compiled = any(map(_hides_products, self._outer.modules()))
        self.is_traced = False  # whether the caller is compiled too
        self.is_waiting = False  # whether this step is measured
        self._is_repeating = False
        self._device = next((p.device.type for p in self._model.parameters()), "cpu")
        self._call: tuple[Any, Any, Any] | None = None  # args, kwargs and autocast's dtype
        self._gradients: dict[int, torch.Tensor] = {}  # by the output's position

    def install(self, undo: ExitStack) -> None:
        """Follows each call of the model, from outside its compiled graph where that can be arranged."""
        model = self._outer
        if torch_private.is_compiled_in_place(model):  # which compiles its hooks too
            undo.enter_context(torch_private.surrounding_compiled_call(model, self._surround))
        elif not isinstance(model, torch.jit.ScriptModule):  # which takes no hooks
            before = _Hook(self._before)
            undo.enter_context(model.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
            undo.enter_context(model.register_forward_hook(_Hook(self._after)))

    def _surround(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._before(self._outer, args, kwargs)
        output = call(*args, **kwargs)
        self._after(self._outer, args, output)
        return output

    @property
    def hides_this_pass(self) -> bool:
        """Whether the model's next pass runs compiled.

        Under `emulate` it runs eagerly, and a repeated pass would be taken for a step of its own.
        """
        return self.is_compiled and not is_running_eagerly()

    def _before(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():  # Dynamo repeats these assignments after its graph has run
            self.is_compiled = self.is_traced = True
        elif self._is_repeating or torch_private.backward_pass() is not None:
            return
        else:
            self._before_pass()
            if not self.hides_this_pass:
                return
        if torch.is_grad_enabled():
            is_on = torch.is_autocast_enabled(self._device)
            self._call = args, kwargs, torch.get_autocast_dtype(self._device) if is_on else None

    def _after(self, _: nn.Module, __: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if self.is_waiting and self.hides_this_pass and torch.is_grad_enabled():
            with self._guard():
                self._gradients = {}
                for index, y in enumerate(all_tensors(output)):
                    if y.requires_grad:
                        y.register_hook(partial(self._keep, self._gradients, index))

    def _keep(self, gradients: dict[int, torch.Tensor], index: int, dy: torch.Tensor | None) -> None:
        if dy is not None:
            with self._guard():
                gradients[index] = dy.clone()

    @property
    def has_call(self) -> bool:
        return self._call is not None

    def forget(self) -> None:
        self._call, self._gradients = None, {}

    def repeat(self, observer: Observer) -> list[str]:
        """Returns notes on what could not be seen, after running the latest call again for the observer."""
        if self._call is None:
            return []
        (args, kwargs, autocast), gradients = self._call, self._gradients
        args, kwargs = map_tensors(
            (args, kwargs), lambda x, _: x.detach().clone().requires_grad_(x.requires_grad)
        )
        with ExitStack() as undo:
            undo.callback(self.forget)
            undo.callback(setattr, self, "_is_repeating", False)
            self._is_repeating = True
            gradient_edges = undo.enter_context(observer.repeating())
            self._hold_state(undo)
            undo.enter_context(torch.enable_grad())
            functions = _functions_that_run_modules(undo)
            with torch.autocast(self._device, autocast, enabled=autocast is not None, cache_enabled=False):
                outputs = all_tensors(self._model(*args, **kwargs))
            if functions:  # their backward passes would add to the parameters' gradients
                return [ONLY_SAMPLES, REENTRANT]
            notes = [ONLY_SAMPLES]
            if not gradients:  # the caller was compiled too, but a loss needs no gradient from it
                losses = [index for index, y in enumerate(outputs) if y.requires_grad and not y.dim()]
                gradients = {index: torch.ones_like(outputs[index]) for index in losses[:1]}
                notes.append(OWN_LOSS if gradients else NO_DY)
            roots = [outputs[index] for index in gradients]
            if roots and gradient_edges:
                torch.autograd.grad(roots, gradient_edges, list(gradients.values()), allow_unused=True)
            return notes

    def _hold_state(self, undo: ExitStack) -> None:
        undo.enter_context(leaving_no_trace(self._model))
        for module in self._model.modules():
            undo.callback(vars(module).update, dict(vars(module)))  # such as a count of its calls
            if isinstance(module, nn.parallel.DistributedDataParallel):
                undo.enter_context(module.no_sync())
