"""Which line of the user's code, and which module, an op belongs to."""

import re
import sys
import sysconfig
import threading
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from .tape import Place

_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parents[1]


class Named(NamedTuple):
    name: str
    role: str
    tensor: torch.Tensor


@cache
def is_users(file: str) -> bool:
    """Other installed packages count, since a line of a model's source is what one wants to see."""
    path = Path(file)
    standard = path.is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in path.parts
    return not (standard or file.startswith("<frozen") or any(map(path.is_relative_to, _LIBRARIES)))


def pattern(name: str) -> str:
    """The name with its layer numbers left open."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def address(x: torch.Tensor) -> int:
    return int(x.untyped_storage()._cdata)


class Places:
    def __init__(self) -> None:
        self.tensors: dict[int, Named] = {}  # the modules' own, by the address of their storage
        self._modules: dict[nn.Module, str] = {}
        self._running: dict[int, list[str]] = {}  # by thread
        self._forward: dict[int, Place] = {}  # by autograd's sequence number

    def install(self, undo: ExitStack) -> None:
        undo.callback(register_module_forward_pre_hook(self._entering).remove)
        undo.callback(register_module_forward_hook(self._leaving, always_call=True).remove)

    def learn(self, root: nn.Module) -> None:
        for name, module in root.named_modules():
            self._modules.setdefault(module, name or type(module).__name__)
            own = {"parameter": module._parameters, "buffer": dict(module._buffers.items()) | vars(module)}
            for role, tensors in own.items():
                for key, x in tensors.items():
                    if isinstance(x, torch.Tensor) and is_dense(x):
                        self.tensors.setdefault(address(x), Named(f"{name}.{key}".lstrip("."), role, x))

    def _stack(self) -> list[str]:
        return self._running.setdefault(threading.get_ident(), [])

    def _entering(self, module: nn.Module, _: Any) -> None:
        if module not in self._modules:
            self.learn(module)
        self._stack().append(self._modules[module])

    def _leaving(self, *_: Any) -> None:
        del self._stack()[-1:]

    def here(self) -> Place:
        """An op that autograd runs is placed at the forward op whose gradient it computes."""
        frame: FrameType | None = sys._getframe(1)
        instruction, by_autograd = [], False
        while frame and not is_users(frame.f_code.co_filename):
            by_autograd |= frame.f_code.co_name == "_engine_run_backward"
            if "optim" in frame.f_code.co_filename:
                instruction.append(frame.f_lasti)
            frame = frame.f_back
        node, stack = torch._C._current_autograd_node(), self._stack()
        forward = node and self._forward.get(node._sequence_nr())
        if forward and (by_autograd or frame is None):
            return forward._replace(backward=True)
        module = stack[-1] if stack else forward.module if forward else ""
        if frame is None:
            return Place("", 0, module, True)
        instruction.append(frame.f_lasti)
        place = Place(frame.f_code.co_filename, frame.f_lineno, module, bool(node), tuple(instruction))
        self._forward.setdefault(torch.autograd._get_sequence_nr() - 1, place)
        return place


def is_dense(x: torch.Tensor) -> bool:
    """Whether it is a view of memory that holds its values."""
    ordinary = type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    special = x.is_nested or x.is_meta or x.is_quantized or nn.parameter.is_lazy(x)
    return ordinary and x.layout == torch.strided and not special and torch._C._has_storage(x)
