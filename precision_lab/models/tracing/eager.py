"""Compiled models run eagerly under a tracer, which cannot see into their graphs."""

from contextlib import ExitStack

import torch

from precision_lab.core.common import torch_private
from precision_lab.core.common.errors import Unsupported
from .shared_change import SharedChange


def _force_eager(undo: ExitStack) -> None:
    if torch_private.in_compiled_function():
        raise Unsupported(
            "A run cannot start inside a compiled function. Put the `with` block around the call."
        )
    undo.enter_context(torch.compiler.set_stance("force_eager"))


_EAGER = SharedChange(_force_eager)
running_eagerly = _EAGER.held


def is_running_eagerly() -> bool:
    return _EAGER.is_held
