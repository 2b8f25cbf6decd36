"""Live training of the built-in transformer under several recipes."""

import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import ipywidgets as widgets
import pandas as pd
import torch

from ..common.display import percent
from ..figures.models import training_curves
from ..models.optimizer import Updates
from ..models.train import Row, side_by_side
from ..recipes import RECIPES, RecipeLike, recipe, recipe_code
from .view import Drawing, View, badge, checkbox, dropdown, keywords, row

NOISE_SEEDS, SECONDS_PER_REDRAW = 2, 0.5
TOGGLES = "master_weights", "state_format", "stochastic_rounding", "loss_scaling"


def describe(log: pd.DataFrame) -> str:
    recent = log[log.step >= log.step.max() * 0.9].groupby(["recipe", "seed"], sort=False).mean()
    first, seed = recent.index[0]
    chosen, seeds = recent.xs(seed, level="seed"), recent.loss[first]
    losses = ", ".join(f"{loss:.3g} for {name}" for name, loss in chosen.loss.items())
    text = (
        f"At step {log.step.max() + 1} the loss is {losses}; seeds alone span {seeds.max() - seeds.min():.2g}"
    )
    lost = chosen.updates_lost.max()
    return text + (f", and up to {percent(lost)} of the updates are lost." if lost > 0.01 else ".")


class TrainingView(View):
    """Training runs on a thread of its own, so that the stop button is heard."""

    def __init__(self, recipes: Sequence[RecipeLike], steps: int, device: str) -> None:
        super().__init__()
        chosen = {each.name: each for each in map(recipe, recipes)}
        self._offered, self._chosen = (
            chosen | {k: v for k, v in RECIPES.items() if k not in chosen},
            list(chosen),
        )
        self._steps, self._device = steps, device
        self._rows: list[Row] = []
        self._stop, self._thread, self._trained = threading.Event(), threading.Thread(), ""

    def build(self) -> list[widgets.Widget]:
        recipes = {f"use {name}": checkbox(name, name in self._chosen) for name in self._offered}
        c = self.controls = {
            **recipes,
            "master_weights": checkbox("fp32 master weights", True),
            "stochastic_rounding": checkbox("Stochastic rounding of updates"),
            "loss_scaling": checkbox("Loss scaling"),
            "state_format": dropdown("Optimiser state", ["fp32", "bf16", "fp16", "e5m2"]),
        }
        self._train_button = widgets.Button(description="Train", button_style="primary")
        self._stop_button = widgets.Button(description="Stop", disabled=True)
        self._progress = widgets.IntProgress(max=self._steps)
        self._train_button.on_click(lambda _: self.train())
        self._stop_button.on_click(lambda _: self.stop())
        self.control_changed("")
        toggles = (
            c[name] for name in ("master_weights", "stochastic_rounding", "loss_scaling", "state_format")
        )
        return [
            row(*recipes.values()),
            row(*toggles),
            row(self._train_button, self._stop_button, self._progress),
        ]

    def control_changed(self, name: str) -> None:
        self.controls["stochastic_rounding"].disabled = self["master_weights"]
        if self["master_weights"]:
            self.controls["stochastic_rounding"].value = False
        self.note("Press Train to apply these settings." if name else "")

    @property
    def log(self) -> pd.DataFrame:
        return pd.DataFrame(self._rows[:])

    def train(self) -> None:
        """Starts again with the current settings, and returns at once."""
        self.stop()
        with self.showing_errors():
            names, toggles = (
                [name for name in self._offered if self[f"use {name}"]],
                {k: self[k] for k in TOGGLES},
            )
            recipes = [self._offered[name] for name in names]
            history = side_by_side(recipes, self._steps, 0, Updates(**toggles), NOISE_SEEDS, self._device)
            given = map(recipe_code, recipes)
            settings = keywords({"steps": self._steps, "device": self._device, **toggles})
            self._rows, self._trained = [], f"log = lab.train([{', '.join(given)}], {settings})"
            self._stop.clear()
            self.note("")
            self._thread = threading.Thread(target=self._follow, args=(history,), daemon=True)
            self._stop_button.disabled = False
            self._thread.start()

    def _follow(self, history: Iterator[list[Row]]) -> None:
        drawn = time.monotonic()
        with self.showing_errors():
            for rows in history:
                self._rows += rows
                if self._stop.is_set():
                    break
                if time.monotonic() - drawn > SECONDS_PER_REDRAW:
                    self.refresh()
                    drawn = time.monotonic()
            self.refresh()
        self._stop_button.disabled = True

    def stop(self) -> None:
        self._stop.set()
        self.wait()

    def wait(self) -> None:
        if self._thread.is_alive():
            self._thread.join()

    def draw(self) -> Drawing:
        label, log = badge("emulated", torch.device(self._device)), self.log
        if log.empty:
            blank: dict[str, Any] = {"data": [], "layout": {"height": 10}}
            return Drawing(blank, "Starting. The first run on a machine compiles the kernels.", label, "")
        self._progress.value = int(log.step.max()) + 1
        code = f"{self._trained}\nlab.figures.training(log).show()"
        return Drawing(training_curves(log, self._steps), describe(log), label, code)
