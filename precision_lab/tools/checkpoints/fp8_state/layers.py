"""Whose scales a checkpoint holds: each one's layer, GEMM and tensor, and the weights that it will cast."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from ..load import Tensors
from .extra_state import ExtraState, ScalingSlot, decode

# Megatron's distributed format stacks the layers' weights, and names each state by its place in the stack and
# the stack's shape. It may also save the halves of a gated weight apart, as weight_w and weight_v.
NUMBERS = r"(\d+(?:\.\d+)*)"
STATE = re.compile(rf"(?:(.*)\.)?_extra_state(?:/shard_{NUMBERS}_{NUMBERS}\.0)?")
WEIGHT = re.compile(r"(?:(.*)\.)?(weight\d*|weight_[wv]|\w+_weight)")

# A state does not say which tensor a scale belongs to, and each kind of module has its own order.
FORWARD: tuple[str, ...] = "input", "weight", "output"
BACKWARD: tuple[str, ...] = "grad_output", "grad_input"
OPTIONAL = ("output", "grad_input")  # cast to FP8 only on request
# DotProductAttention borrows the places of three GEMMs. Under current scaling it keeps only the last GEMM's,
# so these count from the end.
ATTENTION = {-7: "qkv", -6: "o", -1: "s"}, {-6: "dqkv", -3: "do", -1: "dp"}
GRADIENTS = (*BACKWARD, *ATTENTION[1].values())

NO_FP8_ATTENTION = "attention that has never used its scales, as when fp8_dpa is off"
CUSTOM = "scales under a CustomRecipe, whose tensors and formats the file does not tell"
INCOMPLETE = "Megatron spread these experts' scales over several states, and some of those are not here"
UNKNOWN = "Megatron mixed these experts' scales, and the file does not tell how many experts shared a rank"

Index = tuple[int, ...]
WeightSlice = tuple[str, Index]  # a tensor's name, and an index into it


@dataclass
class Layer:
    """A module, or one layer of a stacked module, with its saved state and the names of its weights."""

    module: str
    index: Index = ()  # in the module's stack
    has_key: bool = False  # the checkpoint has an _extra_state for it, which may be empty
    state: ExtraState = field(default_factory=ExtraState)
    attention: bool = False
    slots: list[ScalingSlot] = field(default_factory=list)  # with their roles
    # By GEMM. Under `parameters_split`, one GEMM has several.
    weights: dict[int, list[WeightSlice]] = field(default_factory=dict)
    error: str = ""  # why the state is unreadable
    not_judged: str = ""  # why its scales have no roles

    @property
    def name(self) -> str:
        return self.module + (str(list(self.index)) if self.index else "")

    @property
    def scales_weights(self) -> bool:
        """Whether it is a linear layer under delayed scaling."""
        return len(self.state.forward) > 1 and not self.attention


def _in_order(slots: list[ScalingSlot], roles: tuple[str, ...], by_role: bool = False) -> list[ScalingSlot]:
    """Returns the slots with their GEMMs and roles. They are stored by GEMM, unless `by_role` is true."""
    gemms = range(len(slots) // len(roles))
    owners = [(gemm, role) for gemm in gemms for role in roles]
    if by_role:
        owners.sort(key=lambda owner: roles.index(owner[1]))
    return [replace(slot, gemm=gemm, role=role) for slot, (gemm, role) in zip(slots, owners, strict=True)]


def _any_used(slots: list[ScalingSlot]) -> bool:
    return any(slot.used for slot in slots)


def _linear_slots(forward: list[ScalingSlot], backward: list[ScalingSlot]) -> list[ScalingSlot]:
    """Returns the slots of a linear, MLP or grouped layer, with their GEMMs and roles."""
    # Up to 2.2, GroupedLinear kept all inputs first, and then all weights. It never casts its outputs, so
    # the unused places tell the two orders apart.
    by_role = _any_used(forward[2::3]) and not _any_used(forward[len(forward) // 3 * 2 :])
    return _in_order(forward, FORWARD, by_role) + _in_order(backward, BACKWARD, by_role)


def _is_attention(state: ExtraState, has_weights: bool) -> bool:
    """Returns whether the state is an attention module's.

    Early releases left no mark, but three GEMMs that have no weights, and never cast any, are attention.
    """
    no_weights = len(state.forward) == 9 and not has_weights and not _any_used(state.forward[1::3])
    return state.marked_as_attention or no_weights


def _attention_slots(state: ExtraState) -> list[ScalingSlot]:
    """Returns the slots that attention uses, with their roles. Any other used slot is named by its number."""
    named = []
    directions = ("fwd", state.forward, ATTENTION[0]), ("bwd", state.backward, ATTENTION[1])
    for direction, slots, roles in directions:
        for index, slot in enumerate(slots):
            from_the_end = index - len(slots)
            if from_the_end in roles or slot.used:
                named.append(replace(slot, role=roles.get(from_the_end, f"{direction}{index}")))
    return named


def _fusible_slots(state: ExtraState) -> list[ScalingSlot]:
    """Returns the slots of one of `te.ops`, with their roles.

    A linear op leaves each direction's last role to its neighbour, and Quantize has only that role.
    """
    kept = slice(-1) if len(state.forward) > 1 else slice(-1, None)
    return _in_order(state.forward, FORWARD[kept]) + _in_order(state.backward, BACKWARD[kept])


def _by_gemm(names: list[str], tensors: Tensors, index: Index, gemms: int) -> dict[int, list[WeightSlice]]:
    """Returns the weight matrices of the layer at `index` in its stack, by the GEMM that uses each."""
    weights: dict[int, list[WeightSlice]] = defaultdict(list)
    for name in names:
        shape, attribute = tensors.shapes[name], name.rpartition(".")[2]
        is_matrix = len(shape) - len(index) >= 2
        is_in_stack = all(i < size for i, size in zip(index, shape, strict=False))
        if "norm" in attribute or not is_matrix or not is_in_stack:
            continue
        if numbered := re.fullmatch(r"weight(\d+)", attribute):  # GroupedLinear
            weights[int(numbered[1])].append((name, index))
        elif gemms > 1 and attribute == "weight":  # GroupedLinear with one parameter
            if shape[len(index) : -2] == (gemms,):
                for gemm in range(gemms):
                    weights[gemm].append((name, (*index, gemm)))
        elif gemms > 1 and attribute == "fc2_weight":  # LayerNormMLP
            weights[1].append((name, index))
        else:
            weights[0].append((name, index))
    return dict(weights)


def _read_state(layer: Layer, stored: torch.Tensor, has_weights: bool) -> None:
    """Gives the layer its decoded state and its scales' roles, or the reason that it has none."""
    data = stored.cpu().byte().numpy().tobytes()
    try:
        if data and stored.dtype != torch.uint8:
            raise ValueError(f"The state is {stored.dtype}, not bytes, as if it was cast with the weights.")
        layer.state = state = decode(data)
    except ValueError as error:
        layer.error = f"{error} It has {len(data):,} bytes."
        return
    layer.attention = _is_attention(state, has_weights)
    # Beside current scaling, attention has three slots, and only its fused kernel uses any of them.
    expected_to_cast = state.fp8_attention and len(state.forward) > 3
    if state.custom:
        layer.not_judged = CUSTOM
    elif not layer.attention:
        layer.slots = _fusible_slots(state) if state.fusible else _linear_slots(state.forward, state.backward)
    elif expected_to_cast or any(slot.used for slot in state.forward + state.backward):
        layer.slots = _attention_slots(state)
    elif state.forward:
        layer.not_judged = NO_FP8_ATTENTION


def _numbers(text: str | None) -> Index:
    return tuple(map(int, text.split("."))) if text else ()


def find_layers(tensors: Tensors) -> list[Layer]:
    """Returns every module that has a state or a weight matrix."""
    names: dict[str, list[str]] = defaultdict(list)
    for name in tensors:
        dtype = tensors.dtypes[name]
        if (weight := WEIGHT.fullmatch(name)) and dtype.is_floating_point and dtype.itemsize > 1:  # not codes
            names[weight[1] or ""].append(name)
    layers: dict[tuple[str, Index], Layer] = {}
    stacks: dict[str, Index] = {}
    for key in filter(None, map(STATE.fullmatch, tensors)):
        module, index, stack = key[1] or "", _numbers(key[2]), _numbers(key[3])
        stacked = any(tensors.shapes[name][: len(stack)] == stack for name in names[module])
        if stack == (1,) and not stacked:  # how Megatron names a state that is in no stack
            index = stack = ()
        stacks[module] = stack if stacked else ()
        layers[module, index] = Layer(module, index, has_key=True)
        _read_state(layers[module, index], tensors[key[0]], bool(names[module]))
    for module in names:
        if module not in stacks or stacks[module]:  # a place in a stack may have no state either
            for index in np.ndindex(stacks.get(module, ())):
                layers.setdefault((module, index), Layer(module, index))
    for layer in layers.values():
        gemms = sum(slot.role == "weight" for slot in layer.slots)
        layer.weights = _by_gemm(names[layer.module], tensors, layer.index, gemms)
    # The order keeps the layers of one stack together, so that it is read once.
    found = sorted((layer for layer in layers.values() if layer.has_key or layer.weights), key=_natural)
    _rejoin_experts(found)
    return found


def _natural(layer: Layer) -> list[str]:
    """Returns a sort key under which layer 2 comes before layer 10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", layer.name)]


def _name_and_expert(layer: Layer) -> tuple[str, int]:
    """Returns the layer's name without its last number, and that number, which is the expert's."""
    match = re.fullmatch(r"(.*)\b(\d+)\b(.*)", layer.name)
    return (f"{match[1]}#{match[3]}", int(match[2])) if match else (layer.name, 0)


def _give_up(layers: list[Layer], reason: str) -> None:
    for layer in layers:
        layer.slots, layer.not_judged = [], reason


def _rejoin(rank: list[Layer], count: int) -> None:
    """Deals the scales of the experts that shared a rank back to their owners, if all `count` are here."""
    if len(rank) != count:
        _give_up(rank, INCOMPLETE)
        return
    rank.sort(key=_name_and_expert)
    forward = [layer.state.forward[role] for role in range(3) for layer in rank]
    backward = [layer.state.backward[role] for role in range(2) for layer in rank]
    for layer in rank:
        layer.slots = []
    for slot in _linear_slots(forward, backward):
        rank[slot.gemm].slots.append(replace(slot, gemm=0))


def _rejoin_experts(layers: list[Layer]) -> None:
    """Gives each expert the scales that a resume would, or none and the reason.

    Of a rank's n experts, Megatron saves places e, n + e and 2n + e under expert e, and joins them again on
    loading. Transformer Engine keeps that expert at 3e, 3e + 1 and 3e + 2, so a piece holds others' scales.
    Each piece is saved as a view, whose offset is e and whose stride is n.
    """
    ranks: dict[tuple[str, int, int], list[Layer]] = defaultdict(list)
    unmarked: dict[str, list[Layer]] = defaultdict(list)
    for layer in layers:
        if (len(layer.state.forward), len(layer.state.backward)) == (3, 2):
            name, expert = _name_and_expert(layer)
            if layer.state.pieces > 1:
                ranks[name, expert - layer.state.piece, layer.state.pieces].append(layer)
            elif "experts.experts." in layer.name:
                unmarked[name].append(layer)
    for (_, _, count), rank in ranks.items():
        _rejoin(rank, count)
    for experts in unmarked.values():
        # No expert casts its output, so a scale in that place marks a piece that was copied out of its view.
        if any(layer.state.forward[2].used for layer in experts):
            _give_up(experts, UNKNOWN)
