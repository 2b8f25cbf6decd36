"""`watch` for the Hugging Face Trainer."""

import inspect
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist
from transformers import TrainerCallback

from precision_lab.core.recipes import RecipeLike, named_recipes
from .start import DEFAULT_RECIPES, watch
from .watch import Watch


class WatchCallback(TrainerCallback):
    """A Trainer callback that watches the training.

    It takes the settings of `lab.watch`, but no model or optimiser. Its `watch` is set once training starts.
    """

    def __init__(self, recipes: Iterable[RecipeLike] = DEFAULT_RECIPES, **settings: Any) -> None:
        inspect.signature(watch).bind(None, recipes, None, **settings)  # refuses a misspelt setting now
        self._recipes, self._settings = list(named_recipes(recipes).values()), settings
        self._undo, self._steps_before = ExitStack(), 0
        self.watch: Watch | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._undo.close()  # a training that raised has had no end
        defaults = {
            "first_step": state.global_step,
            "group": dist.group.WORLD if args.world_size > 1 else None,
        }
        watching = watch(objects["model"], self._recipes, objects["optimizer"], **defaults | self._settings)
        self.watch = self._undo.enter_context(watching)

    def on_step_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._steps_before = self.watch.steps_ended if self.watch else 0

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        """Ends a step that the loss scaler has skipped, since the Trainer counts that step too."""
        if self.watch and self.watch.steps_ended == self._steps_before:
            self.watch.end_step()

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._undo.close()
