"""Compiled models run eagerly under a tracer, which cannot see into their graphs."""

from contextlib import ExitStack

import torch

from precision_lab.core.common.errors import Unsupported
from .shared_change import SharedChange

INSIDE_A_GRAPH = "A run cannot start inside a compiled function. Put the `with` block around the call."


def _force_eager(undo: ExitStack) -> None:
    if torch.compiler.is_compiling():
        raise Unsupported(INSIDE_A_GRAPH)
    try:
        undo.enter_context(torch.compiler.set_stance("force_eager"))
    except RuntimeError as error:  # in a part of such a function that was left to Python
        raise Unsupported(INSIDE_A_GRAPH) from error


_EAGER = SharedChange(_force_eager)
running_eagerly = _EAGER.held


def is_running_eagerly() -> bool:
    return _EAGER.is_held
