"""`check_checkpoint`: what the first step after a resume would do with each saved scale."""

import math
import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from precision_lab.core.backends.quantize import quantize
from precision_lab.core.common.display import counted, number, percent
from precision_lab.core.ops.casts.delayed import DelayedScaler
from precision_lab.core.ops.casts.scheme import Scheme
from .fp8_state.extra_state import ScalingSlot
from .fp8_state.layers import GRADIENTS, OPTIONAL, Layer, WeightSlice, find_layers
from .load import Checkpoint, Tensors, as_tensors
from .quantized.layouts import NARROW, NO_SCALE, is_fp8_weight
from .report import CheckpointReport, ScaleFinding, ScaleRow

# The weights are one update newer than their amax, so a healthy checkpoint clips a little.
OVERSHOOT = 1.25  # an amax may be this many times what its scale covers
CLIPPED_ERROR = 0.02  # and clipping may cost this relative error
WORSE = 1.5  # a scale that flushes is a fault from this many times the error of a fresh scale
UNMEASURED = 0.05  # the severity of a fault whose error cannot be computed

WARM_UP = "To set the scales, run a few forward and backward passes in FP8 before the first optimiser step."
REBUILD = "load without this layer's _extra_state (strict=False). " + WARM_UP
FIXES = {
    "clips": "Restore the _extra_state that was saved with these weights, or " + REBUILD,
    "flushes": "A large amax can rule for the whole length of the history, so " + REBUILD,
    "default": WARM_UP,
    "not finite": "Resume from before the overflow, or " + REBUILD,
    "bad weights": "Resume from an earlier checkpoint: no scale can repair these weights.",
    "missing": "Unless the layer is meant to run outside FP8, keep its _extra_state when saving. " + WARM_UP,
    "no scale": "Unless the weight was cast without a scale, restore the scale that was saved with it.",
    "unreadable": "Do not let Transformer Engine unpickle it: " + REBUILD,
}
KINDS = {
    "bad weights": "nonfinite_weights",
    "missing": "missing_state",
    "no scale": "missing_state",
    "unreadable": "unreadable_state",
}
QUANTISED = "tensors that are stored as narrow codes, whose scales only the original values could check"
UNREAD = "entries that could not be read, for the reasons in lab.load(path).skipped"
NEVER_CAST = "scales of tensors that were never cast, as in a frozen layer or an expert with no tokens"
NO_AMAX = "scales with no recorded amax to compare with, as under amax_history_len=1"
OUTSIDE_FP8 = "layers that saved no scales in any block, as when they run in bf16 or under another recipe"

Reader = Callable[[list[WeightSlice]], torch.Tensor]


class Judgement(NamedTuple):
    problem: str  # a key of FIXES, or "" if there is none
    evidence: str
    severity: float


FINE = Judgement("", "", 0.0)


def _first_step(slot: ScalingSlot, weights: torch.Tensor) -> dict[str, float]:
    """Returns what casting the weights with the saved scale loses, and what a fresh scale would lose."""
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


def _evidence(slot: ScalingSlot, step: dict[str, float]) -> str:
    """Returns sentences on what the scale covers, and on what it does to the weights if they are known."""
    evidence = f"The scale {number(slot.scale, 4)} covers ±{number(slot.limit, 4)}, and "
    if slot.last_amax:
        evidence += f"the last recorded amax is {number(slot.last_amax, 4)}."
    else:
        evidence += "no amax is recorded."
    if step:
        evidence += (
            f" The weights reach {number(step['amax'], 4)}: "
            f"the first step clips {percent(step['clipped_fraction'])} and "
            f"flushes {percent(step['flushed_fraction'])} of them, "
            f"for an error of {percent(step['rel_error'])} "
            f"({percent(step['fresh_error'])} with a fresh scale)."
        )
    return evidence


def _verdict(slot: ScalingSlot, step: dict[str, float]) -> Judgement:
    """Returns the judgement of one scale. `step` is from `_first_step`, or empty if there are no weights."""
    if count := step.get("nonfinite_count"):
        weights_are = counted(int(count), "weight is", "weights are")
        return Judgement("bad weights", f"{weights_are} NaN or infinite.", math.inf)
    if not _usable(slot.scale):
        return Judgement("not finite", f"The scale is {slot.scale:g}.", math.inf)
    is_valid = (slot.history >= 0) & (slot.history < math.inf)
    if count := int(np.count_nonzero(~is_valid)):
        among = f"{count} of {len(slot.history)} recorded amaxes are NaN, infinite or negative"
        return Judgement("not finite", f"{among}, which can hold the scale at {number(slot.scale, 4)}.", 1.0)

    amax, error = step.get("amax", slot.last_amax), step.get("rel_error", UNMEASURED)
    evidence = _evidence(slot, step)
    target = slot.format.max * 2**-slot.margin  # where a scale is meant to take the amax
    # An amax near the target earns a scale of 1. Early releases rounded scales down to a power of two.
    finished_steps = slot.history[1:]
    earns_one = ((finished_steps > target / 2) & (finished_steps <= target)).any()
    if slot.scale == 1 and not earns_one:
        harmless = not amax and (slot.role in OPTIONAL or bool(step))  # weights of 0 suit any scale
        return Judgement("" if harmless else "default", evidence, error)
    if amax > OVERSHOOT * slot.limit or step.get("clipped_error", 0) > CLIPPED_ERROR:
        return Judgement("clips", evidence, error if step else 1 - slot.limit / amax)
    # Below this even the largest values are nearly subnormal. Weights are judged by their error as well.
    faint = 0 < amax * slot.scale < slot.format.min_normal * (64 if step else 4)
    if faint and error > WORSE * step.get("fresh_error", 0):
        return Judgement("flushes", evidence, error)
    spike = float(slot.history.max())
    if slot.by_max and 0 < amax * target < 4 * slot.format.min_normal * spike:
        evidence += f" An amax of {number(spike, 4)} in the history sets the next scale."
        return Judgement("flushes", evidence, UNMEASURED)
    return Judgement("", evidence, error)


def _reader(tensors: Tensors) -> Reader:
    """Returns a function that reads a GEMM's weights as one vector.

    The function keeps a stacked tensor, which many layers share, in memory, and nothing else.
    """
    stack = cache(tensors.__getitem__)

    def read(weights: list[WeightSlice]) -> torch.Tensor:
        stored = (stack(name)[index] if index else tensors[name] for name, index in weights)
        # dequantize() gives plain values for Transformer Engine's tensors, and float32 for any other.
        parts = [part.dequantize().cpu().flatten() for part in stored]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    return read


def _judge_slots(layer: Layer, read: Reader, trained: bool) -> Iterator[tuple[ScaleRow, Judgement]]:
    """Yields a row and a judgement for each of the layer's scales that should be in use."""
    has_run = {slot.gemm for slot in layer.slots if slot.used}
    several = any(slot.gemm for slot in layer.slots)
    for slot in layer.slots:
        if slot.role in OPTIONAL and not slot.used:
            continue
        weights = layer.weights.get(slot.gemm) if slot.role == "weight" else None
        step = _first_step(slot, read(weights)) if weights else {}
        row: ScaleRow = {
            "tensor": f"{slot.role}[{slot.gemm}]" if several else slot.role,
            "format": slot.format.name,
        }
        row |= {"scale": slot.scale, "limit": slot.limit, "last_amax": slot.last_amax}
        row |= {"history_amax": float(slot.history.max()), **step}
        # A GEMM that runs always casts its weight. Where nothing of it was cast, the state was reset.
        optional = slot.role != "weight" and slot.gemm in has_run
        if not slot.used and (optional or (slot.role in GRADIENTS and not trained)):
            yield row | {"not_judged": NEVER_CAST}, FINE
            continue
        verdict = _verdict(slot, step)
        if verdict.problem or step or slot.last_amax:
            yield row, verdict
        else:
            yield row | {"not_judged": NO_AMAX}, FINE


def _in_any_block(layer: Layer) -> str:
    """Returns the module's name with "#" for each block number, which its peers in other blocks share."""
    return re.sub(r"\b\d+\b", "#", layer.module)


def _lost_states(tensors: Tensors, layers: list[Layer], delayed: list[Layer]) -> Callable[[Layer], bool]:
    """Returns a function that tells whether a layer that saved nothing should have scales, like its peers."""

    def family(layer: Layer) -> tuple[Any, ...]:
        shapes = {tensors.shapes[name] for weights in layer.weights.values() for name, _ in weights}
        return re.sub(r"\d+", "#", layer.module), *sorted(shapes)

    modules, kinds = {layer.module for layer in delayed}, set(map(_in_any_block, delayed))
    families = {family(layer) for layer in layers if layer.module in modules}
    peers = {layer.name for layer in [*layers, *delayed] if _in_any_block(layer) in kinds}
    has_blocks = len(peers) > len(kinds)  # without blocks to compare, any layer counts as a peer
    has_scales = any(layer.scales_weights for layer in layers)

    def lost(layer: Layer) -> bool:
        if not layer.has_key:
            return family(layer) in families  # an embedding has no key either, but nor do its peers
        return layer.module in modules or (has_scales and (_in_any_block(layer) in kinds or not has_blocks))

    return lost


def _stored_tensors(tensors: Tensors) -> Iterator[tuple[str, ScaleRow, Judgement]]:
    """Yields the name, row and judgement of each quantised weight, and of each entry that cannot be read."""
    for name, reason in tensors.skipped.items():
        if reason.startswith(NO_SCALE):
            yield name, {}, Judgement("no scale", f"It is {reason}.", 1.0)
        else:
            yield name, {"not_judged": UNREAD}, FINE
    for name in (name for name in tensors if name not in tensors.parts):
        shape, dtype = tensors.shapes[name], tensors.dtypes[name]
        if is_fp8_weight(name, shape, dtype):
            yield name, {}, Judgement("no scale", "It is stored in FP8, with no scale beside it.", 1.0)
        elif name in tensors.encodings or (len(shape) > 1 and dtype in NARROW):
            yield name, {"not_judged": QUANTISED}, FINE


def _judge(
    tensors: Tensors, layers: list[Layer], delayed: list[Layer]
) -> tuple[list[ScaleRow], list[ScaleFinding]]:
    """Returns a row for each scale in use and for each layer left out, and the faults.

    `delayed` holds the linear layers known to have scales, from this checkpoint or another.
    """
    rows, findings = [], []
    lost = _lost_states(tensors, layers, delayed)
    trained = any(slot.used for layer in layers for slot in layer.state.backward)
    scaled_count = len({layer.name for layer in delayed})

    def judged(layer: Layer, read: Reader) -> Iterator[tuple[ScaleRow, Judgement]]:
        if layer.error:
            yield {}, Judgement("unreadable", layer.error, 1.0)
        elif layer.not_judged:
            yield {"not_judged": layer.not_judged}, FINE
        elif layer.slots:
            yield from _judge_slots(layer, read, trained)
        elif layer.weights and not layer.state.recipe and lost(layer):
            evidence = (
                f"Its _extra_state is {'empty' if layer.has_key else 'absent'}, so it would start at a "
                f"scale of 1. Layers with scales: {scaled_count}."
            )
            yield {}, Judgement("missing", evidence, UNMEASURED)
        elif layer.weights and layer.has_key and scaled_count:
            yield {"not_judged": OUTSIDE_FP8}, FINE

    def record(module: str, numbers: ScaleRow, judgement: Judgement) -> None:
        problem, evidence, severity = judgement
        row = {"checkpoint": tensors.source, "module": module, "problem": problem, "not_judged": ""} | numbers
        rows.append(row)
        if problem:
            kind, where = KINDS.get(problem, "bad_scale"), (tensors.source, module, row["tensor"])
            findings.append(ScaleFinding(kind, *where, problem, evidence, FIXES[problem], severity))

    for _, stack in groupby(layers, lambda layer: layer.module):
        read = _reader(tensors)
        for layer in stack:
            for numbers, judgement in judged(layer, read):
                record(layer.name, {"tensor": "state", "recipe": layer.state.recipe} | numbers, judgement)
    under_delayed = {layer.module for layer in layers if layer.scales_weights}
    for name, numbers, judgement in _stored_tensors(tensors):
        module, _, tensor = name.rpartition(".")
        if name not in tensors.encodings or module not in under_delayed:
            record(module, {"tensor": tensor, "recipe": ""} | numbers, judgement)
    return rows, findings


def check_checkpoint(path_or_state_dict: Checkpoint, other: Checkpoint | None = None) -> CheckpointReport:
    """Returns a report of what Transformer Engine's saved scales would do on the first step after a resume.

    With `other`, both are checked, and the report also shows what changed from the first to the second.
    """
    if other is None:
        given = {"state dict": path_or_state_dict}
    else:
        given = {"first": path_or_state_dict, "second": other}
    opened = [as_tensors(checkpoint, label) for label, checkpoint in given.items()]
    layers_of_each = [find_layers(tensors) for tensors in opened]
    delayed = [layer for layers in layers_of_each for layer in layers if layer.scales_weights]
    findings, checked = [], dict[str, list[ScaleRow]]()
    for tensors, layers in zip(opened, layers_of_each, strict=True):
        rows, faults = _judge(tensors, layers, delayed)
        label = f"{tensors.source} (again)" if tensors.source in checked else tensors.source
        checked[label] = rows
        findings += faults
    return CheckpointReport(sorted(findings, key=lambda finding: -finding.severity), checked)
