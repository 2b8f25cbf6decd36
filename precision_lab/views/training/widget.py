"""`training`: live training of the built-in transformer under several recipes."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import ipywidgets as widgets
import pandas as pd
import torch

from precision_lab.core.common.errors import require_integer
from precision_lab.core.ops.default_device import require_device
from precision_lab.core.recipes import RECIPES, Recipe, RecipeLike, named_recipes, recipe_code
from precision_lab.tools.train.train import (
    DEFAULT_RECIPES,
    STEPS,
    WEIGHTS,
    LogRow,
    side_by_side,
    updates_to_compare,
)
from precision_lab.tools.train.updates import LEARNING_RATE
from ..shared.background import BackgroundView
from ..shared.controls import Dropdown, Message, button, checkbox, row
from ..shared.panels import compose
from ..shared.view import Drawing, badge, keywords
from .figure import training_curves
from .sentences import summary

NOISE_SEEDS = 2
LEARNING_RATES = 1e-2, 3e-3, 1e-3, 3e-4, 1e-4
WEIGHT_CHOICES = {
    "master": "fp32 master copy",
    "nearest": "16 bits, rounding to nearest",
    "stochastic": "16 bits, stochastic rounding",
}


class Experiment(NamedTuple):
    recipes: Sequence[str]
    weights: Sequence[str]
    learning_rate: float


EXPERIMENTS = {
    "Compare recipes": Experiment(DEFAULT_RECIPES, ["master"], LEARNING_RATE),
    # At the default learning rate the updates are large enough to survive rounding to bf16.
    "Drop the master weights": Experiment(["bf16"], list(WEIGHTS), 1e-3),
}


class TrainingView(BackgroundView):
    """The controls and curves of a training. `first` is the experiment that the controls start on."""

    def __init__(self, offered: dict[str, Recipe], first: Experiment, steps: int, device: str) -> None:
        super().__init__()
        self._offered, self._first, self._steps, self._device = offered, first, steps, device
        self._rows: list[LogRow] = []
        self._trained_call, self._state_format, self._was_stopped = "", "", False
        self.message = Message()

    def build(self) -> list[widgets.Widget]:
        first = self._first
        recipes = {f"use {name}": checkbox(name, name in first.recipes) for name in self._offered}
        weights = {name: checkbox(label, name in first.weights) for name, label in WEIGHT_CHOICES.items()}
        rates = sorted({*LEARNING_RATES, first.learning_rate}, reverse=True)
        self.controls = recipes | weights
        self._train_button = button("Train", self.train, primary=True)
        self._stop_button = button("Stop", self.stop)
        self._stop_button.disabled = True
        self._progress = widgets.IntProgress(max=self._steps, layout={"width": "120px"})
        running = self._train_button, self._stop_button, self._progress
        experiments = [button(name, partial(self.run_experiment, name)) for name in EXPERIMENTS]
        return [
            row(widgets.Label("Recipes"), *recipes.values()),
            row(widgets.Label("Weights"), *weights.values()),
            self.row_of(
                learning_rate=Dropdown("Learning rate", rates, first.learning_rate, "{:g}".format),
                state_format=Dropdown("Optimiser state", ["fp32", "bf16", "fp16", "e5m2"]),
                loss_scaling=checkbox("Loss scaling"),
            ),
            row(*running, widgets.Label("Or run an experiment:"), *experiments),
            self.message,
        ]

    def _ticked_recipes(self) -> list[str]:
        return [name for name in self._offered if self[f"use {name}"]]

    def _settings(self) -> dict[str, Any]:
        optimiser = {name: self[name] for name in ("learning_rate", "state_format", "loss_scaling")}
        return {"weights": [name for name in WEIGHTS if self[name]], **optimiser}

    def _call(self) -> str:
        """Returns the call of `lab.train` that the controls describe."""
        recipes = ", ".join(recipe_code(self._offered[name]) for name in self._ticked_recipes())
        settings = keywords({"steps": self._steps, "device": self._device, **self._settings()})
        return f"lab.train([{recipes}], {settings})"

    def control_changed(self, name: str) -> None:
        self._train_button.disabled = not (self._ticked_recipes() and self._settings()["weights"])
        if not self._ticked_recipes():
            self.message.warn("Tick at least one recipe to train.")
        elif not self._settings()["weights"]:
            self.message.warn("Tick at least one way to keep the weights.")
        elif self._call() != self._trained_call:
            self.message.warn("The curves are from the earlier settings. Press Train to apply these.")
        else:
            self.message.clear()

    @property
    def log(self) -> pd.DataFrame:
        return pd.DataFrame(self._rows[:])

    def run_experiment(self, name: str) -> None:
        """Sets every control for one of `EXPERIMENTS`, and trains."""
        self.stop()
        experiment = EXPERIMENTS[name]
        self.set(
            **{f"use {recipe}": recipe in experiment.recipes for recipe in self._offered},
            **{weights: weights in experiment.weights for weights in WEIGHTS},
            learning_rate=experiment.learning_rate,
            state_format="fp32",
            loss_scaling=False,
        )
        self.train()

    def train(self) -> None:
        """Starts again with the current settings, and returns at once."""
        if self._train_button.disabled:
            return
        self.stop()
        if earlier := self.take_over_cell():
            earlier.message.warn("A newer training stopped this one. Press Train to start it again.")
        with self.showing_errors():
            recipes = [self._offered[name] for name in self._ticked_recipes()]
            updates = updates_to_compare(**self._settings())
            history = side_by_side(recipes, self._steps, 0, updates, NOISE_SEEDS, self._device)
            self._rows, self._trained_call, self._was_stopped = [], self._call(), False
            self._state_format = self["state_format"]
            self.message.clear()
            self.refresh()
            self.run(partial(self._follow, history))

    def _follow(self, history: Iterator[list[LogRow]]) -> None:
        self.step_through(map(self._rows.extend, history))
        self._was_stopped = self._stop.is_set()
        self.refresh()

    def show_running(self, is_running: bool) -> None:
        self._stop_button.disabled = not is_running

    def stop(self) -> None:
        """Ends the training, and waits for the step that is under way."""
        super().stop()
        self.wait()

    def draw(self) -> Drawing:
        label, log = badge("emulated", torch.device(self._device)), self.log
        self._progress.value = done = 0 if log.empty else int(log.step.max()) + 1
        if log.empty:
            height = self.spec["layout"]["height"] if self.spec else 10  # so that the page does not jump
            starting = "Starting. The first run on a machine compiles the kernels."
            return Drawing(compose(height=height), starting, label)
        finished = done == self._steps
        so_far = "" if finished else f".query('step < {done}')"
        code = [f"log = {self._trained_call}{so_far}", "lab.figures.training(log).show()"]
        sentence = summary(log, finished, self._state_format)
        if self._was_stopped and not finished:
            sentence = f"Stopped. {sentence}"
        return Drawing(training_curves(log, self._steps), sentence, label, code)


def training(
    recipes: Sequence[RecipeLike] = DEFAULT_RECIPES,
    steps: int = STEPS,
    device: torch.device | str = "cpu",
    weights: Sequence[str] = ("master",),
    learning_rate: float = LEARNING_RATE,
) -> TrainingView:
    """Returns a widget that trains the built-in transformer as `train` does, with live curves.

    Running its cell again stops the training that the cell started before.
    """
    given, steps = named_recipes(recipes), require_integer("steps", steps, 1)
    updates_to_compare(weights, learning_rate=learning_rate)  # a mistake raises in the cell
    others = {name: each for name, each in RECIPES.items() if name not in given and not each.is_for_inference}
    first = Experiment(list(given), [weights] if isinstance(weights, str) else weights, learning_rate)
    view = TrainingView(given | others, first, steps, str(require_device(device))).stand_alone()
    view.train()
    return view
