"""Transformer Engine's `_extra_state`, decoded without running its pickle."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..formats import E4M3, E5M2, Format
from ..loading.entries import Entry, reading
from ..loading.pickles import Inert, enum_value
from ..loading.span import Span
from ..loading.torch_file import read_pickled

ROLES = {"fwd": ("input", "weight", "output"), "bwd": ("grad_output", "grad_input")}
FORMATS = {format.max: format for format in (E4M3, E5M2)}
LARGEST = {"E4M3": (E4M3.max, E4M3.max), "HYBRID": (E4M3.max, E5M2.max)}
SETTINGS = ("margin", "amax_history_len", "amax_compute_algo")


@dataclass
class Slot:
    """The delayed scaling of one tensor of one GEMM."""

    gemm: int
    role: str
    format: Format
    margin: float
    by_max: bool  # the next scale comes from the largest amax in the history
    scale: float
    history: np.ndarray  # the step under way, and then the finished ones from oldest to newest

    @property
    def limit(self) -> float:
        """The largest magnitude that is not clipped."""
        return self.format.max / self.scale if self.scale else math.inf

    @property
    def last_amax(self) -> float:
        recorded = self.history[1:][self.history[1:] != 0]
        return float(recorded[-1]) if recorded.size else 0.0


@dataclass
class State:
    recipe: str  # empty if the layer saved nothing
    slots: list[Slot]


def _numbers(entry: Entry, most: int) -> np.ndarray:
    if math.prod(entry.shape) > most:
        raise ValueError("a tensor is larger than the state that holds it")
    return entry.read().double().numpy()


def _slots(saved: dict[str, Any], direction: str, roles: tuple[str, ...], most: int) -> list[Slot]:
    scales, history = (_numbers(saved[f"{key}_{direction}"], most) for key in ("scale", "amax_history"))
    if history.ndim != 2 or not history.size or history.shape[1:] != scales.shape or len(scales) % len(roles):
        raise ValueError(f"scales of shape {scales.shape} come with a history of shape {history.shape}")
    settings = saved["recipe"].state if "recipe" in saved else {}
    if "fp8_format" in settings:  # its value is the largest number of each direction
        value = enum_value(settings["fp8_format"])
        top = (LARGEST[value] if isinstance(value, str) else value.args)[direction == "bwd"]
    else:  # 1.x saved no recipe
        hybrid = LARGEST["HYBRID"][direction == "bwd"]
        top = saved.get("extra_fp8_variables", {}).get(f"fp8_max_{direction}", hybrid)
    by_max = settings.get("amax_compute_algo") == "max"
    if not abs(margin := float(settings.get("margin", 0))) < 128:
        raise ValueError(f"the margin is {margin}")
    return [
        Slot(
            i // len(roles), roles[i % len(roles)], FORMATS[top], margin, by_max, float(scale), history[:, i]
        )
        for i, scale in enumerate(scales)
    ]


def _describe(recipe: Inert) -> str:
    settings = {key: value for key, value in (recipe.state or {}).items() if key in SETTINGS}
    shown = (f"{key}={value}" for key, value in settings.items() if isinstance(value, int | str | Inert))
    return f"{recipe.name.rpartition('.')[2]}({', '.join(shown)})"


def decode(data: bytes) -> State:
    """Raises ValueError for bytes that are not such a state."""
    with reading("The state"):
        saved = read_pickled(Span(data)) if data else None
        if saved is None or saved == {}:
            return State("", [])
        if isinstance(saved, Inert):
            raise ValueError(f"loading it would call {saved.name}")
        state = State("", [])
        # Fusible ops keep each direction apart, and leave the last role to the neighbouring op.
        fusible = "forward" in saved or "backward" in saved
        for direction, mode in ("fwd", "forward"), ("bwd", "backward"):
            part = saved.get(mode, {}) if fusible else saved
            recipe = _describe(part["recipe"]) if "recipe" in part else ""
            if f"scale_{direction}" in part or recipe.startswith("DelayedScaling"):
                roles = ROLES[direction][: -1 if fusible else None]
                state.slots += _slots(part, direction, roles, len(data))
                recipe = recipe or "DelayedScaling"
            state.recipe = state.recipe or recipe
        if not state.recipe:
            raise ValueError("it holds neither a recipe nor scales")
        return state
