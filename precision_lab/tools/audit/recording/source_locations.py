"""Which line of the user's code, and which module, an op belongs to."""

import ast
import linecache
import os
import re
import sys
import sysconfig
import textwrap
import threading
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

import precision_lab
from precision_lab.core.common import torch_private
from precision_lab.models.tracing.module_stack import ModuleStack
from .tensors import is_dense

_LIBRARIES = Path(torch.__file__).parent, Path(precision_lab.__file__).parent


class SourceLocation(NamedTuple):
    """The line and the module that ran an op."""

    file: str
    line: int
    module: str
    backward: bool = False
    instruction: tuple[Any, ...] = ()  # bytecode offsets, which tell apart the ops of one line

    @property
    def file_and_line(self) -> tuple[str, int]:
        return self.file, self.line

    @property
    def source(self) -> str:
        """The location as "file:line". A notebook's cell goes by its number, not by its temporary file."""
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        cell = shell.compile.format_code_name(self.file) if shell else None
        return f"{' '.join(cell) if cell else self.file}:{self.line}"

    def __str__(self) -> str:
        return os.path.basename(self.source)


@cache
def is_user_code(file: str) -> bool:
    """Returns whether the file is outside torch, this library and Python's standard library.

    Other installed packages count as user code, since a line of a model's source is what one wants to see.
    """
    path = Path(file)
    standard = path.is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in path.parts
    return not (standard or file.startswith("<frozen") or any(map(path.is_relative_to, _LIBRARIES)))


def layer_pattern(name: str) -> str:
    """Returns the name with "*" in place of each layer number, as in "layers.*.mlp"."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def statement_at(location: SourceLocation) -> str:
    """Returns the whole statement that this line is part of, or the head of a compound statement."""
    lines = linecache.getlines(location.file)
    spans = [span for span in _statement_spans("".join(lines)) if span[0] <= location.line <= span[1]]
    first, last = min(spans, key=lambda span: span[1] - span[0], default=(location.line, location.line))
    return textwrap.dedent("".join(lines[max(first - 1, 0) : last])).strip()


@lru_cache(maxsize=16)
def _statement_spans(source: str) -> list[tuple[int, int]]:
    """Returns the first and last line of each statement, without the body of a compound statement."""
    try:
        statements = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    except SyntaxError:  # a notebook's cell may hold magics
        return []
    spans = []
    for node in statements:
        if body := getattr(node, "body", None):
            spans.append((node.lineno, body[0].lineno - 1))
        else:
            spans.append((node.lineno, node.end_lineno or 0))
    return spans


class SourceLocator:
    """Follows a running call, so that it can tell at any moment which line and module are at work."""

    def __init__(self) -> None:
        # The modules' own tensors, each with its name and its role: "parameter" or "buffer".
        self.tensors: dict[torch.UntypedStorage, tuple[str, str, torch.Tensor]] = {}
        self._attributes: list[tuple[str, nn.Module, str]] = []
        self._modules: dict[nn.Module, str] = {}
        self.stack = ModuleStack(self._entering)
        # Where each autograd node was made, by its sequence number. Every thread counts for itself, so the
        # nodes that autograd's own threads make are kept apart, by the backward pass that they work for.
        self._thread = threading.get_ident()
        self._forward: dict[int, SourceLocation] = {}
        self._recomputed: dict[int, dict[int, SourceLocation]] = {}

    def learn(self, root: nn.Module) -> None:
        """Notes the names of the modules under `root`, and those of their tensors."""
        for name, module in root.named_modules():
            self._modules.setdefault(module, name or type(module).__name__)
            parameters = dict(module.named_parameters(recurse=False))
            for key, x in (parameters | dict(module.named_buffers(recurse=False)) | vars(module)).items():
                if isinstance(x, torch.Tensor) and is_dense(x):
                    full_name = f"{name}.{key}".lstrip(".")
                    role = "parameter" if key in parameters else "buffer"
                    self._attributes.append((full_name, module, key))
                    self.tensors.setdefault(x.untyped_storage(), (full_name, role, x))

    def current_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the name of each attribute that held a tensor at first, with the tensor it holds now."""
        for name, module, key in self._attributes:
            if isinstance(x := getattr(module, key, None), torch.Tensor) and is_dense(x):
                yield name, x

    def _entering(self, module: nn.Module, _: Any) -> tuple[str, None]:
        if module not in self._modules:
            self.learn(module)
        return self._modules[module], None

    def here(self) -> SourceLocation:
        """Returns the location of the op that is running.

        An op that autograd runs is placed at the forward op whose gradient it computes.
        """
        frame: FrameType | None = sys._getframe(1)
        instruction, by_autograd = [], False
        while frame and not is_user_code(frame.f_code.co_filename):
            by_autograd |= frame.f_code.co_name == "_engine_run_backward"
            if "optim" in frame.f_code.co_filename:
                instruction.append(frame.f_lasti)
            frame = frame.f_back
        node = torch_private.running_node_number()
        forward = None if node is None else self._running_graph().get(node)
        module = self.stack.innermost_name() or (forward.module if forward else "")
        if forward and (by_autograd or frame is None):
            location = forward._replace(backward=True)
        elif frame is None:
            location = SourceLocation("", 0, module, True)
        else:
            instruction.append(frame.f_lasti)
            file, line = frame.f_code.co_filename, frame.f_lineno
            location = SourceLocation(file, line, module, node is not None, tuple(instruction))
        self._growing_graph().setdefault(torch_private.last_node_number(), location)
        return location

    def _running_graph(self) -> dict[int, SourceLocation]:
        """Returns the locations of the autograd nodes that the current backward pass runs.

        A backward pass inside another, as under reentrant checkpointing, runs the outer pass's new nodes.
        """
        current = torch_private.backward_pass() or 0
        enclosing = [number for number in list(self._recomputed) if number < current]
        return self._recomputed.get(max(enclosing), {}) if enclosing else self._forward

    def _growing_graph(self) -> dict[int, SourceLocation]:
        """Returns the table that takes the locations of the autograd nodes that this thread makes."""
        if threading.get_ident() == self._thread:
            return self._forward
        number = torch_private.backward_pass()
        if number is None:
            return {}
        if number not in self._recomputed:
            torch_private.after_backward(partial(self._recomputed.__delitem__, number))
        return self._recomputed.setdefault(number, {})
