"""Live training of the built-in transformer under several recipes."""

import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import ipywidgets as widgets
import pandas as pd
import torch

from precision_lab.core.common.errors import require_integer
from precision_lab.core.recipes import RECIPES, RecipeLike, named_recipes, recipe_code
from precision_lab.tools.train.train import DEFAULT_RECIPES, WEIGHTS, LogRow, side_by_side, updates_to_compare
from precision_lab.tools.train.updates import LEARNING_RATE
from ..shared.controls import button, checkbox, dropdown, row
from ..shared.style import blank
from ..shared.view import Drawing, Message, View, badge, keywords, running_cell
from .figure import training_curves
from .sentences import summary

NOISE_SEEDS, SECONDS_PER_REDRAW = 2, 0.5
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

_last_started: "WeakValueDictionary[str | None, TrainingView]" = WeakValueDictionary()  # by cell


class TrainingView(View):
    """The controls and curves of a training. The training has its own thread, so that Stop is heard."""

    def __init__(
        self,
        recipes: Sequence[RecipeLike],
        steps: int,
        device: str,
        weights: Sequence[str],
        learning_rate: float,
    ) -> None:
        super().__init__()
        given = named_recipes(recipes)
        updates_to_compare(weights, learning_rate=learning_rate)  # a mistake raises in the cell
        for_training = {name: recipe for name, recipe in RECIPES.items() if not recipe.is_for_inference}
        self._offered = given | {name: recipe for name, recipe in for_training.items() if name not in given}
        self._first = Experiment(
            list(given), [weights] if isinstance(weights, str) else weights, learning_rate
        )
        self._steps, self._device, self._cell = require_integer("steps", steps, 1), device, running_cell()
        self._rows: list[LogRow] = []
        self._stop, self._thread = threading.Event(), threading.Thread()
        self._trained_call, self._state_format, self._stopped_early = "", "", False
        self.message = Message()

    def build(self) -> list[widgets.Widget]:
        first = self._first
        recipes = {f"use {name}": checkbox(name, name in first.recipes) for name in self._offered}
        weights = {name: checkbox(label, name in first.weights) for name, label in WEIGHT_CHOICES.items()}
        rates = sorted({*LEARNING_RATES, first.learning_rate}, reverse=True)
        optimiser = {
            "learning_rate": dropdown("Learning rate", [(f"{r:g}", r) for r in rates], first.learning_rate),
            "state_format": dropdown("Optimiser state", ["fp32", "bf16", "fp16", "e5m2"]),
            "loss_scaling": checkbox("Loss scaling"),
        }
        self.controls = recipes | weights | optimiser
        self._train_button = button("Train", self.train, primary=True)
        self._stop_button = button("Stop", self.stop)
        self._stop_button.disabled = True
        self._progress = widgets.IntProgress(max=self._steps, layout={"width": "120px"})
        experiments = [button(name, partial(self.run_experiment, name)) for name in EXPERIMENTS]
        return [
            row(widgets.Label("Recipes"), *recipes.values()),
            row(widgets.Label("Weights"), *weights.values()),
            row(*optimiser.values()),
            row(
                self._train_button,
                self._stop_button,
                self._progress,
                widgets.Label("Or run an experiment:"),
                *experiments,
            ),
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
        self._take_over_cell()
        with self.showing_errors():
            recipes = [self._offered[name] for name in self._ticked_recipes()]
            updates = updates_to_compare(**self._settings())
            history = side_by_side(recipes, self._steps, 0, updates, NOISE_SEEDS, self._device)
            self._rows, self._trained_call, self._stopped_early = [], self._call(), False
            self._state_format = self["state_format"]
            self._stop.clear()
            self.message.clear()
            self.refresh()
            self._thread = threading.Thread(target=self._follow, args=(history,), daemon=True)
            self._stop_button.disabled = False
            self._thread.start()

    def _take_over_cell(self) -> None:
        """Stops the training that this cell started earlier, whose Stop button has left the page."""
        earlier = _last_started.get(self._cell)
        _last_started[self._cell] = self
        if earlier is not None and earlier.is_training:
            earlier.stop()
            earlier.message.warn("A newer training stopped this one. Press Train to start it again.")

    def _follow(self, history: Iterator[list[LogRow]]) -> None:
        drawn = time.monotonic()
        with self.showing_errors():
            for rows in history:
                self._rows += rows
                if self._stop.is_set():
                    self._stopped_early = rows[0]["step"] + 1 < self._steps
                    break
                if time.monotonic() - drawn > SECONDS_PER_REDRAW:
                    self.refresh()
                    drawn = time.monotonic()
            self.refresh()
        self._stop_button.disabled = True

    @property
    def is_training(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        self._stop.set()
        self.wait()

    def wait(self) -> None:
        if self.is_training:
            self._thread.join()

    def close(self) -> None:
        if hasattr(self, "_stop"):  # a view whose arguments were refused is closed too
            self._stop.set()
        super().close()

    def draw(self) -> Drawing:
        label, log = badge("emulated", torch.device(self._device)), self.log
        self._progress.value = done = 0 if log.empty else int(log.step.max()) + 1
        if log.empty:
            height = self.spec["layout"]["height"] if self.spec else 10  # so that the page does not jump
            starting = "Starting. The first run on a machine compiles the kernels."
            return Drawing(blank(height), starting, label, "")
        finished = done == self._steps
        so_far = "" if finished else f".query('step < {done}')"
        code = f"log = {self._trained_call}{so_far}\nlab.figures.training(log).show()"
        sentence = summary(log, finished, self._state_format)
        if self._stopped_early:
            sentence = f"Stopped. {sentence}"
        return Drawing(training_curves(log, self._steps), sentence, label, code)
