"""The delayed-scaling state of a model."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from ..kernels import ScaleRule
from ..ops.delayed import DelayedScaler
from ..ops.scheme import Scheme
from ..recipes import Delayed

REMEMBERED_STEPS = 256  # forward passes that may wait for their backward pass


class Scalers:
    """One `DelayedScaler` for each layer's x, weight and dy."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._scalers: dict[tuple[str, str], DelayedScaler] = {}
        self._used: dict[int, dict[tuple[str, str], tuple[Scheme, ScaleRule]]] = {}

    def in_effect(self, layer: str, tensor: str, how: Delayed, step: int) -> tuple[Scheme, ScaleRule]:
        """The scale for this cast. In the backward pass, x and the weight keep their forward pass's."""
        key = layer, tensor
        if key not in self._scalers:
            self._scalers[key] = how.scaler()
        scaler = self._scalers[key]
        if tensor == "dy":
            return scaler.scheme, scaler.rule
        if step not in self._used:
            if self._used and step < max(self._used) - REMEMBERED_STEPS:
                raise RuntimeError(
                    f"A backward pass must come within {REMEMBERED_STEPS} steps of its forward pass."
                )
            self._used = {
                past: used for past, used in self._used.items() if past >= step - REMEMBERED_STEPS
            } | {step: {}}
        if key not in self._used[step]:
            self._used[step][key] = scaler.scheme, scaler.rule
        return self._used[step][key]

    def record(self, layer: str, tensor: str, amax: float) -> None:
        self._scalers[layer, tensor].record_amax(amax)

    def update(self, backward: bool, device: torch.device) -> None:
        """Ends the step for dy, or for x and the weights, with one reduction over the group."""
        scalers = [scaler for key, scaler in sorted(self._scalers.items()) if (key[1] == "dy") == backward]
        if scalers and self._group is not None:
            amaxes = torch.stack([scaler.amax_history[0] for scaler in scalers]).to(device)
            dist.all_reduce(amaxes, dist.ReduceOp.MAX, self._group)
            for scaler, amax in zip(scalers, amaxes.tolist(), strict=True):
                scaler.record_amax(amax)
        for scaler in scalers:
            scaler.update()

    def state_dict(self) -> dict[str, dict[str, Any]]:
        state: dict[str, dict[str, Any]] = {}
        for (layer, tensor), scaler in self._scalers.items():
            state.setdefault(layer, {})[tensor] = scaler.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any], wanted: Any) -> None:
        """`wanted(layer, tensor)` is the plan's `Delayed` there, if any. A refused state changes nothing."""
        loaded = {}
        for layer, tensors in state.items():
            for tensor, saved in tensors.items():
                if (how := wanted(layer, tensor)) is None:
                    raise ValueError(
                        f"The state scales {tensor} of {layer!r} with a delay, and this run does not."
                    )
                loaded[layer, tensor] = how.scaler()
                loaded[layer, tensor].load_state_dict(saved)
        self._scalers, self._used = loaded, {}
