"""Delayed scaling over steps, through a spike and a checkpoint load."""

from typing import Any

import pandas as pd
import torch

from precision_lab.core.ops.casts.delayed import DelayedScaler
from precision_lab.core.samples import synthetic
from ..tensor.ranking import scheme_row


def delayed_scaling(
    x: torch.Tensor,
    scaler: DelayedScaler,
    steps: int = 48,
    spike_at: int | None = None,
    spike: float = 32.0,
    load_at: int | None = None,
    initial_std: float = 0.02,
    record_amax: bool = True,
) -> pd.DataFrame:
    """Returns a table with a `scheme_row` for each step, which shows what the scaler does to x.

    x is multiplied by `spike` for the one step `spike_at`. With `load_at`, earlier steps see a random
    initialisation instead, and x is copied in half a step before, as when a checkpoint is loaded.
    """
    tensors = {"x": x.detach().float()}
    if load_at:
        tensors["initial"] = synthetic("normal", tuple(x.shape)).to(x.device).mul_(initial_std)
    rows: dict[float, dict[str, Any]] = {}
    casts: dict[tuple[str, float, float], dict[str, float]] = {}  # most steps repeat an earlier step's cast

    def run(step: float, event: str, name: str, gain: float = 1, record: bool = True) -> None:
        scale = scaler.encode_scale
        cast = name, gain, scale
        if cast not in casts:
            values = tensors[name] if gain == 1 else tensors[name] * gain
            casts[cast] = scheme_row(scaler.copy_in(values, record_amax=False))
        if record:
            scaler.record_amax(casts[cast]["amax"])
        scaler.update()
        limit = scaler.format.max / scale
        rows[step] = {"event": event, "encode_scale": scale, "clips_above": limit, **casts[cast]}

    for step in range(steps):
        if step == load_at:
            run(step - 0.5, "load", "x", record=record_amax)
        name = "initial" if load_at and step < load_at else "x"
        if step == spike_at:
            run(step, "spike", name, spike)
        else:
            run(step, "", name)
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("step")
