"""Which modules are running on each thread, for `emulate` and the auditor.

While a stack is installed, `nn.Module.__call__` is wrapped, as `torch.fx` wraps it. That leaves nothing on
the model, so it can be copied or saved meanwhile. Unlike a hook, it also sees a module end in an interrupt.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import nn

from .shared_change import SharedChange

Leave = Callable[[], object]
Enter = Callable[[nn.Module, tuple[Any, ...]], tuple[str | None, Leave | None]]


class Running(NamedTuple):
    """A module whose call has started and has not yet ended."""

    module: nn.Module
    name: str | None


class _ThreadState(threading.local):
    calls: Any = None  # the innermost module, its name, and the same for the calls around it
    name: str | None = None  # of the innermost module that has one


class ModuleStack:
    """The stack of running modules, kept for each thread.

    `enter(module, args)` is called as a module starts. It returns the module's name, and a function to call
    when the module has ended. Either may be None.
    """

    def __init__(self, enter: Enter) -> None:
        self.enter, self.thread = enter, _ThreadState()

    def install(self, undo: ExitStack) -> None:
        """Starts following all modules, until `undo` is closed."""
        undo.enter_context(_wrapped.held())
        _installed.append(self)
        undo.callback(_installed.remove, self)

    def running(self) -> list[Running]:
        """Returns this thread's running modules, outermost first."""
        running, calls = [], self.thread.calls
        while calls:
            module, name, calls = calls
            running.append(Running(module, name))
        return running[::-1]


_installed: list[ModuleStack] = []


def _wrap_calls(undo: ExitStack) -> None:
    call = nn.Module.__call__

    def followed_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        entered: Any = None
        try:
            for stack in _installed[:]:
                thread, (name, leave) = stack.thread, stack.enter(module, args)
                entered = thread, thread.calls, thread.name, leave, entered
                thread.calls, thread.name = (
                    (module, name, thread.calls),
                    thread.name if name is None else name,
                )
            return call(module, *args, **kwargs)
        finally:
            while entered:
                thread, thread.calls, thread.name, leave, entered = entered
                if leave:
                    leave()

    undo.callback(setattr, nn.Module, "__call__", call)
    nn.Module.__call__ = followed_call  # type: ignore[method-assign]


_wrapped = SharedChange(_wrap_calls)
