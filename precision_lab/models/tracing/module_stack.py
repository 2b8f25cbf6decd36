"""Which modules are running on each thread, for the tracer and the auditor."""

import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from .shared_change import SharedChange

Leave = Callable[[], object]
Enter = Callable[[nn.Module, tuple[Any, ...]], tuple[str | None, Leave | None]]


@dataclass(slots=True)
class Running:
    """A module whose forward has started and has not yet ended."""

    module: nn.Module
    name: str | None
    leave: Leave | None
    frame: FrameType  # of torch's call of the module
    outer: "Running | None"
    outer_name: str | None


class _ThreadState(threading.local):
    innermost: Running | None = None
    name: str | None = None  # of the innermost module that has one


def _ignore_hook_warning(undo: ExitStack) -> None:
    # The warning is about hooks such as these, which expect the extra call that it describes.
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
    undo.callback(_remove_filter, warnings.filters[0])


def _remove_filter(added: object) -> None:
    warnings.filters[:] = [entry for entry in warnings.filters if entry is not added]  # type: ignore[index]


_NO_HOOK_WARNING = SharedChange(_ignore_hook_warning)


class ModuleStack:
    """The stack of running modules, kept for each thread.

    `enter(module, args)` is called as a module starts. It returns the module's name, and a function to call
    when the module has ended. Either may be None. `thread` is up to date then, and after `innermost_name`.
    Modules inside a compiled graph are not followed.
    """

    def __init__(self, enter: Enter) -> None:
        self._enter, self.thread = enter, _ThreadState()

    def install(self, undo: ExitStack) -> None:
        """Starts following all modules, until `undo` is closed."""
        # Hooks on all modules leave nothing on the model, so it can be copied or saved meanwhile.
        undo.callback(register_module_forward_pre_hook(self._entering).remove)
        undo.callback(register_module_forward_hook(self._leaving, always_call=True).remove)
        undo.enter_context(_NO_HOOK_WARNING.held())
        undo.callback(self._end_all)

    def _end_all(self) -> None:
        while call := self.thread.innermost:
            self._leaving(call.module)

    def innermost_name(self, caller: FrameType | None = None) -> str | None:
        """Returns the name of this thread's innermost running module that has one.

        An interrupt skips the hooks that end a module, so any module whose call is over is ended here.
        Other threads are not searched, since walking a running thread's frames can crash CPython.
        """
        while call := self.thread.innermost:
            frame: FrameType | None = caller or sys._getframe(1)
            while frame and frame is not call.frame:
                frame = frame.f_back
            if frame:
                break
            self._leaving(call.module)
        return self.thread.name

    def running(self) -> list[Running]:
        """Returns this thread's running modules, outermost first."""
        self.innermost_name()
        return self.last_known()

    def last_known(self) -> list[Running]:
        """Returns what `running` does, but with any modules that an interrupt has left behind."""
        running, call = [], self.thread.innermost
        while call:
            running.append(call)
            call = call.outer
        return running[::-1]

    def _entering(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if is_dynamo_compiling():
            return
        frame, thread = sys._getframe(1), self.thread
        outer_name = self.innermost_name(frame)
        name, leave = self._enter(module, args)
        thread.innermost = Running(module, name, leave, frame, thread.innermost, outer_name)
        thread.name = outer_name if name is None else name

    def _leaving(self, module: nn.Module, *_: Any) -> None:
        """Ends the module, if it was seen to start, and any inside it that an interrupt left behind."""
        if is_dynamo_compiling():
            return
        thread = self.thread
        own = thread.innermost
        while own and own.module is not module:
            own = own.outer
        while own and (ended := thread.innermost) and ended is not own.outer:
            thread.innermost, thread.name = ended.outer, ended.outer_name
            if ended.leave:
                ended.leave()
