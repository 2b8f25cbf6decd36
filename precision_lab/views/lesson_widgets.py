"""`training`, `number_line` and `interact`, the widgets that lessons are built from."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from precision_lab.core.common.errors import require_choice
from precision_lab.core.ops.default_device import require_device
from precision_lab.core.recipes import RecipeLike
from precision_lab.tools.train.train import DEFAULT_RECIPES, STEPS
from precision_lab.tools.train.updates import LEARNING_RATE
from .function import FunctionView
from .number_line.widget import PRESETS, NumberLine
from .training.widget import TrainingView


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
    view = TrainingView(recipes, steps, str(require_device(device)), weights, learning_rate)
    view.stand_alone()
    view.train()
    return view


def number_line(value: float = 257, format: str = "bf16") -> NumberLine:
    """Returns a widget that stores one number in a format, with bits to flip and a format to build."""
    require_choice("format", format, PRESETS)
    view = NumberLine(float(value), format)
    view.stand_alone()
    return view.add_class("plab-large")


def interact(show: Callable[..., tuple[Any, str]], /, **options: Sequence[Any]) -> FunctionView:
    """Returns a widget with a control for each of the given arguments of `show`.

    `show` returns a figure, or anything that shows as HTML, and a sentence.

    Each keyword lists the choices for an argument, and an argument with a bool default gets a checkbox.
    """
    view = FunctionView(show, options)
    view.stand_alone()
    return view.add_class("plab-large")
