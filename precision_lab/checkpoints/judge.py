"""What the first step after a resume would do with each saved scale."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ..backends import quantize
from ..common.display import percent
from ..loading import Tensors
from ..ops.delayed import DelayedScaler
from ..ops.scheme import Scheme
from .layers import Layer, Weight
from .state import Slot

# The weights are one update newer than their amax, so a healthy checkpoint clips a little.
OVERSHOOT, CLIPPED_ERROR = 1.25, 0.02
WORSE = 1.5  # times the error of a fresh scale
OPTIONAL = ("output", "grad_input")  # cast to FP8 only on request
UNMEASURED = 0.05  # ranks a fault whose cost cannot be computed among those whose error can

WARM_UP = "To set the scales, run a few forward and backward passes in FP8 before the first optimiser step."
REBUILD = "load without this layer's _extra_state (strict=False). " + WARM_UP
FIXES = {
    "clips": "Restore the _extra_state that was saved with these weights, or " + REBUILD,
    "flushes": "A large amax can rule for the whole length of the history, so " + REBUILD,
    "default": WARM_UP,
    "not finite": "Resume from before the overflow, or " + REBUILD,
    "bad weights": "Resume from an earlier checkpoint: no scale can repair these weights.",
    "missing": "Unless the layer is meant to run outside FP8, keep its _extra_state when saving. " + WARM_UP,
    "unreadable": "Do not let Transformer Engine unpickle it: " + REBUILD,
}
KINDS = {"bad weights": "nonfinite_weights", "missing": "missing_state", "unreadable": "unreadable_state"}


@dataclass(frozen=True)
class Finding:
    kind: str
    checkpoint: str
    module: str
    tensor: str
    problem: str
    evidence: str
    fix: str
    severity: float  # the predicted relative error, where there is one


def _first_step(slot: Slot, weights: torch.Tensor) -> dict[str, float]:
    fresh = quantize(weights, Scheme(slot.format), backend="emulated").stats
    result = {"amax": fresh.amax, "nonfinite_count": fresh.nonfinite_count, "fresh_error": fresh.rel_error}
    if _usable(slot.scale):
        scaler = DelayedScaler(slot.format, history=1)
        scaler.encode_scale = slot.scale
        stats = scaler.quantize(weights).stats
        fields = "clipped_fraction", "flushed_fraction", "clipped_error", "rel_error"
        result |= {field: getattr(stats, field) for field in fields}
    return result


def _usable(scale: float) -> bool:
    return torch.finfo().tiny <= scale <= torch.finfo().max


def _verdict(slot: Slot, step: dict[str, float], trained: bool) -> tuple[str, str, float]:
    """The problem, if any, with its evidence and severity."""
    if count := step.get("nonfinite_count"):
        return "bad weights", f"{count:,} weights are NaN or infinite.", math.inf
    if not _usable(slot.scale):
        return "not finite", f"The scale is {slot.scale:g}.", math.inf
    if count := int(np.count_nonzero(~((slot.history >= 0) & (slot.history < math.inf)))):
        among = f"{count} of {len(slot.history)} recorded amaxes are NaN, infinite or negative"
        return "not finite", f"{among}, which can hold the scale at {slot.scale:.4g}.", 1.0
    amax, error = step.get("amax", slot.last_amax), step.get("rel_error", UNMEASURED)
    evidence = f"The scale {slot.scale:.4g} covers ±{slot.limit:.4g}, and "
    evidence += (
        f"the last recorded amax is {slot.last_amax:.4g}." if slot.last_amax else "no amax is recorded."
    )
    if step:
        evidence += (
            f" The weights reach {amax:.4g}: the first step clips {percent(step['clipped_fraction'])} and "
            f"flushes {percent(step['flushed_fraction'])} of them, for an error of {percent(error)} "
            f"({percent(step['fresh_error'])} with a fresh scale)."
        )
    target = slot.format.max * 2**-slot.margin
    # An amax near the target earns a scale of 1. Early releases rounded scales down to a power of two.
    if slot.scale == 1 and not ((slot.history[1:] > target / 2) & (slot.history[1:] <= target)).any():
        idle = slot.role in OPTIONAL or (slot.role == "grad_output" and not trained) or bool(step)
        return "" if idle and not amax else "default", evidence, error
    if amax > OVERSHOOT * slot.limit or step.get("clipped_error", 0) > CLIPPED_ERROR:
        return "clips", evidence, error if step else 1 - slot.limit / amax
    # Below this even the largest values are nearly subnormal. Weights are judged by their error as well.
    faint = 0 < amax * slot.scale < slot.format.min_normal * (64 if step else 4)
    if faint and error > WORSE * step.get("fresh_error", 0):
        return "flushes", evidence, error
    if slot.by_max and 0 < amax * target < 4 * slot.format.min_normal * (spike := float(slot.history.max())):
        return "flushes", f"{evidence} An amax of {spike:.4g} in the history sets the next scale.", UNMEASURED
    return "", evidence, error


def _joined(weights: list[Weight], read: Callable[[str], torch.Tensor]) -> torch.Tensor:
    # dequantize() gives plain values for Transformer Engine's tensors, and float32 for any other.
    parts = [read(name)[index].dequantize().cpu().flatten() for name, index in weights]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _family(layer: Layer, tensors: Tensors) -> tuple[Any, ...]:
    """Equal for the same layer of different blocks."""
    shapes = {tensors.shapes[name] for weights in layer.weights.values() for name, _ in weights}
    return re.sub(r"\d+", "#", layer.name), *sorted(shapes)


def judge(
    tensors: Tensors, layers: list[Layer], delayed: Collection[str]
) -> tuple[list[dict[str, Any]], list[Finding]]:
    """A row for each scale in use, and the faults. `delayed` names the layers known to have scales."""
    rows, findings, read = [], [], lru_cache(1)(tensors.__getitem__)
    slots = [slot for layer in layers if layer.state for slot in layer.state.slots]
    trained = any(slot.role == "grad_output" and slot.scale != 1 for slot in slots)
    families = {_family(layer, tensors) for layer in layers if layer.name in delayed}

    def lost_state(layer: Layer) -> bool:
        if layer.state:
            return not layer.state.recipe and (bool(slots) or layer.name in delayed)
        return _family(layer, tensors) in families  # an embedding has no key either, but nor do its peers

    def add(layer: Layer, tensor: str, numbers: dict[str, Any], verdict: tuple[str, str, float]) -> None:
        problem, evidence, severity = verdict
        where = {"checkpoint": tensors.source, "module": layer.name, "tensor": tensor}
        rows.append(
            where | numbers | {"problem": problem, "recipe": layer.state.recipe if layer.state else ""}
        )
        if problem:
            kind, fix = KINDS.get(problem, "bad_scale"), FIXES[problem]
            findings.append(
                Finding(kind, tensors.source, layer.name, tensor, problem, evidence, fix, severity)
            )

    for layer in layers:
        state = layer.state
        if layer.error:
            add(layer, "state", {}, ("unreadable", layer.error, 1.0))
        elif state and state.slots:
            for slot in state.slots:
                weights = layer.weights.get(slot.gemm) if slot.role == "weight" else None
                step = _first_step(slot, _joined(weights, read)) if weights else {}
                verdict = _verdict(slot, step, trained)
                if slot.role not in OPTIONAL or slot.scale != 1 or verdict[0]:
                    numbers = {"format": slot.format.name, "scale": slot.scale, "limit": slot.limit}
                    numbers |= {
                        "last_amax": slot.last_amax,
                        "history_amax": float(slot.history.max()),
                        **step,
                    }
                    add(
                        layer,
                        slot.role + (f"[{slot.gemm}]" if state.slots[-1].gemm else ""),
                        numbers,
                        verdict,
                    )
        elif layer.weights and lost_state(layer):
            evidence = (
                f"Its _extra_state is {'empty' if state else 'absent'}, so it would start at a scale of 1"
            )
            add(
                layer,
                "state",
                {},
                ("missing", f"{evidence}. Layers with scales: {len(delayed)}.", UNMEASURED),
            )
    return rows, findings
