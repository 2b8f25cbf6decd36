"""Hooks that leave compiled graphs, and copies of the model, as they would be without them."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from precision_lab.core.common import torch_private


class Hook:
    """A hook that calls `function(*bound, ...)`.

    Unless it is `traced`, it does nothing while Dynamo traces.
    """

    def __init__(
        self, function: Callable[..., None] | None = None, *bound: Any, traced: bool = False
    ) -> None:
        self._function, self._bound, self._traced = function, bound, traced

    def __call__(self, *arguments: Any) -> None:
        if self._function is not None and (self._traced or not torch.compiler.is_compiling()):
            self._function(*self._bound, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()  # a copy of the model is not watched


class ModuleHooks:
    """Registers hooks so that a function's hook has the same number on every module.

    A compiled graph is reused only for hooks with the same numbers. Otherwise each block would be compiled
    again, until torch gives up and runs it eagerly, or raises.
    """

    def __init__(self, undo: ExitStack) -> None:
        self._undo, self._numbers = undo, dict[Any, int]()

    def add(self, register: Any, function: Callable[..., None], name: str, **options: Any) -> None:
        handle = self._undo.enter_context(register(Hook(function, name), **options))
        torch_private.renumber_hook(handle, self._numbers.setdefault(function, handle.id))


def surround_calls(model: nn.Module, before: Hook, after: Hook, undo: ExitStack) -> None:
    """Calls `before(model, args, kwargs)` and `after(model, args, output)` around each call of the model.

    They run outside its compiled graph where that can be arranged.
    """

    def surrounded(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before(model, args, kwargs)
        output = call(*args, **kwargs)
        after(model, args, output)
        return output

    if torch_private.is_compiled_in_place(model):  # which compiles its hooks too
        undo.enter_context(torch_private.surrounding_compiled_call(model, surrounded))
    elif not isinstance(model, torch.jit.ScriptModule):  # which takes no hooks
        undo.enter_context(model.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
        undo.enter_context(model.register_forward_hook(after))
