"""Transformer Engine's `_extra_state`, decoded without running its pickle."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from precision_lab.core.formats import E4M3, E5M2, Format
from ..entries import LazyTensor, reading
from ..files.pickles import Inert, enum_value
from ..files.span import Span
from ..files.torch_file import read_pickled

FORMATS = {format.max: format for format in (E4M3, E5M2)}
LARGEST = {"E4M3": (E4M3.max, E4M3.max), "HYBRID": (E4M3.max, E5M2.max)}  # forward, and backward
SETTINGS = ("margin", "amax_history_len", "amax_compute_algo")


@dataclass
class ScalingSlot:
    """The delayed scaling of one tensor of one GEMM."""

    format: Format
    margin: float
    by_max: bool  # the next scale comes from the largest amax in the history
    scale: float
    history: np.ndarray  # the step under way, and then the finished ones from oldest to newest
    gemm: int = 0
    role: str = ""

    @property
    def used(self) -> bool:
        """False for a slot that is still as it was made."""
        return self.scale != 1 or bool(self.history.any())

    @property
    def limit(self) -> float:
        """The largest magnitude that is not clipped."""
        return self.format.max / self.scale if self.scale else math.inf

    @property
    def last_amax(self) -> float:
        recorded = self.history[1:][self.history[1:] != 0]
        return float(recorded[-1]) if recorded.size else 0.0


@dataclass
class ExtraState:
    """What a layer saved, with the slots in their stored order and no roles yet."""

    recipe: str = ""  # empty if the layer saved nothing
    forward: list[ScalingSlot] = field(default_factory=list)
    backward: list[ScalingSlot] = field(default_factory=list)
    fusible: bool = False  # from one of `te.ops`
    custom: bool = False  # it has scales under a CustomRecipe, which alone knows their tensors and formats
    marked_as_attention: bool = False
    fp8_attention: bool = False  # the recipe asks for it
    piece: int = 0  # Megatron saves an expert's scales as a view of this column of a larger state
    pieces: int = 1  # the number of columns in that state


def _numbers(entry: LazyTensor, max_numel: int) -> np.ndarray:
    if math.prod(entry.shape) > max_numel:
        raise ValueError("a tensor is larger than the state that holds it")
    return entry.read().double().numpy()


def _slots(
    saved: dict[str, Any], settings: dict[str, Any], direction: str, max_numel: int
) -> list[ScalingSlot]:
    """Returns the slots of one direction, "fwd" or "bwd". No tensor may have more than `max_numel` values."""
    scales, history = (_numbers(saved[f"{key}_{direction}"], max_numel) for key in ("scale", "amax_history"))
    if history.ndim != 2 or not history.size or history.shape[1:] != scales.shape:
        raise ValueError(f"scales of shape {scales.shape} come with a history of shape {history.shape}")
    side = 1 if direction == "bwd" else 0
    if "fp8_format" in settings:  # its value is the largest number of each direction
        value = enum_value(settings["fp8_format"])
        largest = (LARGEST[value] if isinstance(value, str) else value.args)[side]
    else:  # 1.x saved no recipe
        hybrid = LARGEST["HYBRID"][side]
        largest = saved.get("extra_fp8_variables", {}).get(f"fp8_max_{direction}", hybrid)
    by_max = settings.get("amax_compute_algo") == "max"
    margin = float(settings.get("margin", 0))
    if not abs(margin) < 128:  # NaN fails too
        raise ValueError(f"the margin is {margin}")
    return [
        ScalingSlot(FORMATS[largest], margin, by_max, float(scale), history[:, i])
        for i, scale in enumerate(scales)
    ]


def _describe(recipe: Inert) -> str:
    settings = {key: value for key, value in (recipe.state or {}).items() if key in SETTINGS}
    shown = (f"{key}={value}" for key, value in settings.items() if isinstance(value, int | str | Inert))
    return f"{recipe.name.rpartition('.')[2]}({', '.join(shown)})"


def _read_direction(
    state: ExtraState, saved: dict[str, Any], direction: str, max_numel: int
) -> list[ScalingSlot]:
    """Returns the slots of one direction, and notes in `state` what its recipe says."""
    recipe = _describe(saved["recipe"]) if "recipe" in saved else ""
    settings = (saved["recipe"].state or {}) if "recipe" in saved else {}
    scaled = f"scale_{direction}" in saved or recipe.startswith("DelayedScaling")
    state.recipe = state.recipe or recipe or ("DelayedScaling" if scaled else "")  # 1.x saved no recipe
    state.custom |= scaled and "qfactory" in settings
    state.fp8_attention = bool(settings.get("fp8_dpa") or settings.get("fp8_mha"))
    return _slots(saved, settings, direction, max_numel) if scaled and not state.custom else []


def decode(data: bytes) -> ExtraState:
    """Returns the state that these bytes hold. Raises ValueError if they are not such a state."""
    with reading("The state"):
        saved = read_pickled(Span(data)) if data else None
        if saved is None or saved == {}:
            return ExtraState()
        if isinstance(saved, Inert):
            raise ValueError(f"loading it would call {saved.name}")
        state = ExtraState(fusible="forward" in saved or "backward" in saved)
        forward, backward = (
            saved.get(mode, {}) if state.fusible else saved for mode in ("forward", "backward")
        )
        state.forward = _read_direction(state, forward, "fwd", len(data))
        state.backward = _read_direction(state, backward, "bwd", len(data))
        if not state.recipe:
            raise ValueError("it holds neither a recipe nor scales")
        counts = len(state.forward), len(state.backward)
        if state.fusible:
            is_possible = counts[0] <= 1 or counts[0] % 2 == 0
        else:
            is_possible = counts[0] % 3 == 0 and counts[1] % 2 == 0
        if not is_possible:
            raise ValueError(f"no layer has {counts[0]} forward and {counts[1]} backward scales")
        state.marked_as_attention = "local_recipes" in saved.get("extra_fp8_variables", {})
        if counts == (3, 2):
            state.piece = saved["scale_fwd"].offset
            (state.pieces,) = saved["scale_fwd"].strides
        return state
