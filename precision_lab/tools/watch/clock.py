"""When a step's gradients are complete, and when it ends. It runs on after a fault, as all ranks' must."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn


class UpdateClock:
    """Calls `before_update(optimizer)` once for each optimiser and step, and `end_step()` after the last."""

    def __init__(
        self, optimizers: list[Any], before_update: Callable[[Any], None], end_step: Callable[[], None]
    ) -> None:
        self._optimizers, self._before_update, self._end_step = optimizers, before_update, end_step
        self._updating: set[int] = set()
        self._is_due = False  # whether the last optimiser has begun its step
        self.has_gradients = False

    def install(self, model: nn.Module, undo: ExitStack) -> None:
        for optimizer in self._optimizers:
            undo.enter_context(optimizer.register_step_pre_hook(_eagerly(self._before_step)))
            undo.enter_context(optimizer.register_step_post_hook(_eagerly(self._after_step)))
        if self._optimizers:
            return
        for parameter in model.parameters():
            if parameter.requires_grad and parameter.is_leaf and not nn.parameter.is_lazy(parameter):
                undo.enter_context(parameter.register_post_accumulate_grad_hook(self._after_gradient))

    def _after_gradient(self, _: torch.Tensor) -> None:
        self.has_gradients = True

    def between_passes(self) -> None:
        """Ends the step if there is no optimiser to end it, and a backward pass has run."""
        if not self._optimizers and self.has_gradients:
            self.tick()

    def _before_step(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if optimizer is self._optimizers[-1]:
            self._is_due = True
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._announce(optimizer)
            return None

        def announcing(*closure_args: Any, **closure_kwargs: Any) -> Any:  # the gradients are yet to be made
            loss = closure(*closure_args, **closure_kwargs)
            _eagerly(self._announce)(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], announcing, *args[2:]), kwargs
        return args, kwargs | {"closure": announcing}

    def _announce(self, optimizer: Any) -> None:
        if id(optimizer) not in self._updating:
            self._updating.add(id(optimizer))
            self._before_update(optimizer)

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        # The hooks run twice for a subclass that calls its parent's step.
        if optimizer is self._optimizers[-1] and self._is_due:
            self.tick()

    def tick(self) -> None:
        self._updating.clear()
        self._end_step()
        self._is_due = self.has_gradients = False


def _eagerly(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the hook in a form that is not traced, since an optimiser's step may be compiled."""

    def eager_hook(*arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(hook)(*arguments)
        return hook(*arguments)

    return eager_hook


def steps_taken(optimizers: list[Any]) -> int:
    """Returns the optimisers' own count of steps, or 0 if they keep none."""
    states = (state for optimizer in optimizers for state in optimizer.state.values())
    return int(max((state["step"] for state in states if "step" in state), default=0))
