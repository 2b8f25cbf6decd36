"""Which values of a finished call are its results."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ..common import torch_private
from .recorder import Recorder, Tap
from .sites import is_product
from .tape import Ref, downstream, upstream


@contextmanager
def undisturbed() -> Iterator[None]:
    """For replays, which must not meet the caller's autocast or emulation."""
    with (
        torch_private.without_function_modes(),
        torch_private.without_autocast(),
        torch.enable_grad(),  # nothing here requires one, but an LSTM kernel keeps its workspace only so
        np.errstate(all="ignore"),
    ):
        yield


def leaves(value: Any, path: str = "", depth: int = 8) -> Iterator[tuple[str, Any]]:
    """Everything inside containers, dataclasses and other plain objects, with its path."""
    if depth and isinstance(value, Mapping):
        children = [(f"[{key!r}]", item) for key, item in value.items()]
    elif depth and isinstance(value, list | tuple):
        children = [(f"[{index}]", item) for index, item in enumerate(value)]
    elif depth and dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = [
            (f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)
        ]
    elif (
        depth > 4
        and hasattr(value, "__dict__")
        and not (callable(value) or isinstance(value, torch.Tensor | ModuleType))
    ):
        children = [
            (f".{name}", item)
            for name, item in vars(value).items()
            if not isinstance(item, int | float | str)
        ]
    else:
        yield path, value
        return
    for step, child in children:
        yield from leaves(child, path + step, depth - 1)


def results_of(recorder: Recorder, result: Any) -> list[Tap]:
    """What it returned, its gradients, the state that it changed, and what Python read on its behalf."""
    during, recorder.taps, has_numbers = recorder.taps, [], False
    for path, leaf in leaves(result):
        if isinstance(leaf, torch.Tensor):
            recorder.tap(f"the result{path}", "returned", leaf)
        has_numbers |= isinstance(leaf, int | float | str | np.ndarray | np.generic)
    recorder.tap_gradients()
    taps = recorder.taps + [tap for tap in during if tap.role not in ("read", "table")]
    for storage in recorder.storages:
        if storage.writer and storage.live is not None and storage.writer.writes:
            ref = Ref(storage, storage.dtype, storage.live.shape, (1,), 0, storage.writer)
            taps.append(
                Tap(
                    storage.name or f"a tensor of {storage.numel:,} values, changed in place",
                    "state",
                    ref,
                    storage.live,
                )
            )
    if has_numbers or not taps:
        taps += [tap for tap in during if tap.role == "read"]
    if any(op.name == "_amp_foreach_non_finite_check_and_unscale_" for op in recorder.ops):
        # A loss scaler overflows on purpose now and then, and skips that step.
        taps = [tap for tap in taps if tap.role == "returned" or bool(tap.real.isfinite().all())]
    used = upstream(tap.ref.writer for tap in taps if tap.ref.writer)
    learned = downstream(
        op for op in recorder.ops if is_product(op) or any(r.storage.role == "parameter" for r in op.reads)
    )
    fixed = used.keys() - learned.keys()
    # A position code's error grows with the length, so a short call understates its effect on the result.
    return taps + [tap for tap in during if tap.role == "table" and tap.ref.writer in fixed]
