"""Each layer's saved state, paired with its weights by name alone."""

import re
from collections import defaultdict
from dataclasses import dataclass

import torch

from ..loading import Tensors
from .state import State, decode

# Megatron's distributed format stacks the layers' weights, and names each state by its place in the stack.
STATE = re.compile(r"(?:(.*)\.)?_extra_state(?:/shard_(\d+(?:\.\d+)*)_[\d.]+\.0)?")
WEIGHT = re.compile(r"(?:(.*)\.)?(weight\d*|\w+_weight)")

Weight = tuple[str, tuple[int, ...]]  # a tensor's name, and an index into it


@dataclass
class Layer:
    name: str
    weights: dict[int, list[Weight]]  # by GEMM; `parameters_split` gives one GEMM several
    state: State | None = None  # None if it has no key, or an unreadable one
    error: str = ""


def _by_gemm(
    names: list[str], tensors: Tensors, index: tuple[int, ...], gemms: int
) -> dict[int, list[Weight]]:
    weights: dict[int, list[Weight]] = defaultdict(list)
    for name in names:
        shape, own = tensors.shapes[name], name.rpartition(".")[2]
        at = index if len(shape) > 2 else ()
        if "norm" in own or len(shape) - len(at) < 2 or any(i >= n for i, n in zip(at, shape, strict=False)):
            continue
        if numbered := re.fullmatch(r"weight(\d+)", own):  # GroupedLinear
            weights[int(numbered[1])].append((name, at))
        elif gemms > 1 and own == "weight":  # GroupedLinear with one parameter
            for gemm in range(gemms if shape[len(at) : -2] == (gemms,) else 0):
                weights[gemm].append((name, (*at, gemm)))
        else:
            weights[int(gemms > 1 and own == "fc2_weight")].append((name, at))
    return dict(weights)


def find_layers(tensors: Tensors) -> list[Layer]:
    """Every module that has a state or a weight matrix."""
    names: dict[str, list[str]] = defaultdict(list)
    for name in tensors:
        if (weight := WEIGHT.fullmatch(name)) and tensors.dtypes[name].is_floating_point:
            names[weight[1] or ""].append(name)
    layers, with_state = [], set()
    for name in tensors:
        if key := STATE.fullmatch(name):
            module, index = key[1] or "", tuple(map(int, key[2].split("."))) if key[2] else ()
            layer = Layer(module + (str(list(index)) if index else ""), {})
            stored = tensors[name].cpu()
            data = stored.byte().numpy().tobytes()
            try:
                if data and stored.dtype != torch.uint8:
                    raise ValueError(
                        f"The state is {stored.dtype}, not bytes, as if it was cast with the weights."
                    )
                layer.state = decode(data)
            except ValueError as error:
                layer.error = f"{error} It has {len(data):,} bytes."
            gemms = sum(slot.role == "weight" for slot in layer.state.slots) if layer.state else 1
            layer.weights = _by_gemm(names.get(module, []), tensors, index, gemms)
            layers.append(layer)
            with_state.add(module)
    others = (Layer(module, _by_gemm(names[module], tensors, (), 1)) for module in names.keys() - with_state)
    # The order keeps the layers of one stack together, so that it is read once.
    return sorted([*layers, *(layer for layer in others if layer.weights)], key=_natural)


def _natural(layer: Layer) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", layer.name)]
