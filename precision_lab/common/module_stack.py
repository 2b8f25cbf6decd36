"""Which modules are running on each thread, for `emulate` and the auditor."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

Leave = Callable[[], object]
Enter = Callable[[nn.Module, tuple[Any, ...]], tuple[str | None, Leave | None]]


class Running(NamedTuple):
    module: nn.Module
    name: str | None
    leave: Leave | None
    frame: FrameType  # of torch's call of the module


class ModuleStack:
    """`enter(module, args)` gives each module's name as it starts, and what to call when it has ended."""

    def __init__(self, enter: Enter) -> None:
        self._enter = enter
        self._stacks: WeakKeyDictionary[threading.Thread, list[Running]] = WeakKeyDictionary()

    def install(self, undo: ExitStack) -> None:
        # Hooks on all modules leave nothing on the model, so it can be copied or saved meanwhile.
        undo.callback(register_module_forward_pre_hook(self._entering).remove)
        undo.callback(register_module_forward_hook(self._leaving, always_call=True).remove)
        undo.callback(self.running)

    def running(self) -> list[Running]:
        """This thread's modules, outermost first. An interrupt skips the hooks, so its modules end here."""
        stack = self._stacks.setdefault(threading.current_thread(), [])
        while stack and not _is_within(sys._getframe(1), stack[-1].frame):
            _leave(stack)
        return stack

    def running_on_other_threads(self) -> list[Running]:
        others = [
            (thread.ident, each)
            for reference in self._stacks.keyrefs()
            if (thread := reference()) and thread is not threading.current_thread()
            for each in list(self._stacks[thread])
        ]
        frames: dict[Any, FrameType] = sys._current_frames() if others else {}
        return [each for ident, each in others if _is_within(frames.get(ident), each.frame)]

    def _entering(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self.running().append(Running(module, *self._enter(module, args), sys._getframe(1)))

    def _leaving(self, module: nn.Module, *_: Any) -> None:
        stack = self._stacks.get(threading.current_thread(), [])
        for depth in reversed(range(len(stack))):
            if stack[depth].module is module:
                while len(stack) > depth:
                    _leave(stack)
                return


def _leave(stack: list[Running]) -> None:
    if leave := stack.pop().leave:
        leave()


def _is_within(frame: FrameType | None, wanted: FrameType) -> bool:
    while frame is not None and frame is not wanted:
        frame = frame.f_back
    return frame is not None
