"""Keeping a watch's errors, and its work, out of the training's way."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from precision_lab.core.common import torch_private
from precision_lab.core.common.errors import error_text
from precision_lab.core.recipes import Notice


class Guard:
    """Turns an error of the watch into a warning. `reason` says why the watching has stopped, if it has."""

    def __init__(self, step: Callable[[], int]) -> None:
        self._step, self.reason = step, ""

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Catches any error inside it, which then ends the watching and nothing else."""
        try:
            yield
        except Exception as error:
            self.stop(error_text(error))

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """Catches errors as `catching` does, and hides the work from torch's modes, autocast and autograd."""
        with self.catching(), ExitStack() as hidden:
            hidden.enter_context(torch_private.without_function_modes())
            hidden.enter_context(torch_private.without_autocast())
            hidden.enter_context(torch.no_grad())
            if torch_private.dispatch_mode():  # selective checkpointing counts the ops that it sees
                hidden.enter_context(torch_private.without_dispatch_modes())
            yield

    def stop(self, reason: str) -> None:
        if self.reason:
            return
        self.reason = reason
        message = f"lab.watch has stopped at step {self._step()}, and the training goes on: {reason}"
        try:
            warnings.warn(message, Notice, stacklevel=2)
        except Notice:  # warnings have been made errors
            print(message, file=sys.stderr)
