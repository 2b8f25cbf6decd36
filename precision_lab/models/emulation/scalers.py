"""The delayed-scaling state of a model, in arrays on its device that are updated all at once."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from precision_lab.core.common import torch_private
from precision_lab.core.common.trees import joined_on
from precision_lab.core.kernels.jobs import AMAX, TOTALS
from precision_lab.core.ops.attention.settings import BACKWARD
from precision_lab.core.ops.casts.delayed import Delayed, DelayedScaler, advanced, has_history
from ..tracing.layers import MOST_REMEMBERED
from ..tracing.shards import gathered
from .records import taken_from

UNREAD_LIMIT = 1 << 14  # casts whose amaxes may wait. Evaluation ends no step, so they would pile up.
GRADIENTS = "dy", *BACKWARD
CPU = torch.device("cpu")
ScalerKey = tuple[str, str]  # a site and a tensor


@contextmanager
def _unseen() -> Iterator[None]:
    """Hides this bookkeeping from a tracer and from an audit."""
    with torch_private.without_function_modes(), torch_private.without_dispatch_modes():
        yield


class Scales(dict[tuple[torch.device, bool], torch.Tensor]):
    """A bank's encode scales at one moment, by device and by whether a tensor with no history is unscaled.

    If it is not, it has 0, for which a kernel takes the scale from the tensor's own amax.
    """

    def __init__(self, encodes: torch.Tensor, history: torch.Tensor) -> None:
        self._encodes, self._settled = encodes, encodes * has_history(history, encodes)

    def __missing__(self, key: tuple[torch.device, bool]) -> torch.Tensor:
        with _unseen():
            scales = self._encodes if key[1] else self._settled
            return self.setdefault(key, scales.to(key[0], non_blocking=key[0].type == "cuda"))

    def on_host(self, slots: "Slots", is_unscaled: bool) -> float:
        """Returns one tensor's scale. Only the first that is asked for waits for the GPU."""
        return self[CPU, is_unscaled].numpy().item(slots.numbers[0])


class _Bank:
    """The histories of the tensors that have the same settings and end their steps together."""

    def __init__(self, delayed: Delayed) -> None:
        self.delayed = delayed
        self.slots: dict[ScalerKey, int] = {}
        # Slots and the rows of their casts, for evaluation (False) and for training (True).
        self.unread: dict[bool, list[tuple[torch.Tensor, Any]]] = {False: [], True: []}
        empty = torch.zeros(0, delayed.history, dtype=torch.float32, device=CPU)
        self.set(empty, empty[:, 0])

    def set(self, history: torch.Tensor, encodes: torch.Tensor) -> None:
        """Replaces the arrays. None is changed in place, since a backward pass may need the old scales."""
        self.history, self.encodes, self.scales = history, encodes, Scales(encodes, history)

    def slots_of(self, keys: list[ScalerKey]) -> list[int]:
        slots = [self.slots.setdefault(key, len(self.slots)) for key in keys]
        if len(self.slots) > len(self.history):
            more = self.history.new_zeros(len(self.slots) + 16, self.delayed.history)
            self.set(torch.cat([self.history, more]), torch.cat([self.encodes, more[:, 0] + 1]))
        return slots

    def read(self, device: torch.device) -> torch.Tensor:
        """Returns the histories, after moving them to the device and entering the waiting amaxes."""
        self.history, self.encodes = self.history.to(device), self.encodes.to(device)
        for training, waiting in self.unread.items():
            if unread := taken_from(waiting):
                slots, totals = (joined_on(device, parts) for parts in zip(*unread, strict=True))
                before = self.history[:, 0]
                current = before.scatter_reduce(0, slots.long(), totals[:, AMAX].float(), "amax")
                if not training:  # evaluation does not start a history, such as an idle expert's
                    current = current.where(has_history(self.history, self.encodes), before)
                self.history = torch.cat([current[:, None], self.history[:, 1:]], 1)
        return self.history

    def scalers(self, keys: list[ScalerKey]) -> Iterator[DelayedScaler]:
        """Yields a copy of each tensor's state."""
        slots = self.slots_of(keys)
        history = self.read(self.history.device)[slots].cpu().numpy()
        for own, encode_scale in zip(history, self.encodes[slots].tolist(), strict=True):
            yield self.delayed.scaler(own, encode_scale)

    def put(self, scalers: dict[ScalerKey, DelayedScaler]) -> None:
        slots = self.slots_of(list(scalers))
        history, encodes = self.read(self.history.device).clone(), self.encodes.clone()
        history[slots] = torch.stack([scaler.amax_history for scaler in scalers.values()]).to(history.device)
        encodes[slots] = encodes.new_tensor([scaler.encode_scale for scaler in scalers.values()])
        self.set(history, encodes)


@dataclass(slots=True)
class Slots:
    """Where the same tensor of some sites has its histories."""

    bank: _Bank
    keys: list[ScalerKey]
    numbers: list[int]
    on_device: torch.Tensor  # the numbers, in int32
    is_kept: bool = False


class Scalers:
    """An amax history for each tensor of each site. `wanted(site, tensor)` is the plan's setting.

    A tensor's history is kept, and is a part of the state, once it has been trained or loaded.
    """

    def __init__(self, wanted: Callable[[str, str], Delayed | None], group: Any) -> None:
        self._wanted, self._group, self._lock = wanted, group, threading.RLock()
        self.slots = lru_cache(MOST_REMEMBERED)(self._slots)
        self._reset()

    def _reset(self) -> None:
        self.slots.cache_clear()
        self._banks: dict[tuple[Delayed, bool], _Bank] = {}
        self._kept: dict[ScalerKey, _Bank] = {}
        # The tensors that all the ranks know of, for the forward pass (False) and the backward pass (True).
        self._agreed: dict[bool, dict[ScalerKey, None]] = {False: {}, True: {}}

    def _bank(self, site: str, tensor: str) -> _Bank:
        if (delayed := self._wanted(site, tensor)) is None:
            raise ValueError(f"Another rank scales {tensor} of {site!r} with a delay, and this one does not.")
        key = delayed, tensor in GRADIENTS
        return self._banks.get(key) or self._banks.setdefault(key, _Bank(delayed))

    def _slots(self, sites: tuple[str, ...], tensor: str, device: torch.device) -> Slots:
        """Returns the slots of sites that have one recipe."""
        with self._lock, _unseen():
            bank, keys = self._bank(sites[0], tensor), [(site, tensor) for site in sites]
            numbers = bank.slots_of(keys)
            on_host = torch.tensor(numbers, dtype=torch.int32, device=CPU)
            return Slots(bank, keys, numbers, on_host.to(device, non_blocking=True))

    def keep(self, slots: Slots) -> None:
        with self._lock:
            self._kept.update(dict.fromkeys(slots.keys, slots.bank))
        slots.is_kept = True

    def record(self, slots: Slots, totals: Any, training: bool) -> None:
        """Records the amax in each of a cast's rows. Nothing is read yet."""
        if self._kept:
            waiting = slots.bank.unread[training]
            waiting += [(slots.on_device, totals)]
            if waiting[UNREAD_LIMIT:]:
                with self._lock, _unseen():
                    slots.bank.read(slots.bank.history.device)

    def record_amaxes(self, amaxes: Mapping[ScalerKey, float]) -> None:
        """Records amaxes that are on the host, and keeps their tensors."""
        by_bank: dict[_Bank, list[ScalerKey]] = {}
        for key in amaxes:
            by_bank.setdefault(
                self._kept.get(key) or self._kept.setdefault(key, self._bank(*key)), []
            ).append(key)
        for bank, keys in by_bank.items():
            totals = np.zeros((len(keys), TOTALS))
            totals[:, AMAX] = list(map(amaxes.__getitem__, keys))
            slots = torch.tensor(bank.slots_of(keys), dtype=torch.int32, device=CPU)
            bank.unread[True].append((slots, totals))

    def settled(self) -> dict[ScalerKey, tuple[float, float]]:
        """Returns each tensor's encode scale, or 0 if it has no history, and its format's largest value."""
        found: dict[ScalerKey, tuple[float, float]] = {}
        for bank in self._banks.values():
            scales = zip(bank.scales[CPU, False].tolist(), repeat(bank.delayed.format.max))
            found.update(zip(bank.slots, scales, strict=False))
        return found

    def put(self, slots: Slots, scaler: DelayedScaler) -> None:
        """Replaces the state of one tensor."""
        self.keep(slots)
        with self._lock, _unseen():
            slots.bank.put({slots.keys[0]: scaler})

    def update(self, backward: bool, device: torch.device) -> None:
        """Ends the step for the gradients, or for the tensors of the forward pass."""
        home = CPU if device.type == "mps" else device  # which has no float64
        with self._lock, _unseen():
            if self._group is not None:
                self._reduce(backward, device)
            for (delayed, is_gradient), bank in self._banks.items():
                if is_gradient == backward:
                    bank.set(*advanced(bank.read(home), bank.encodes, delayed, torch))

    def _reduce(self, backward: bool, device: torch.device) -> None:
        """Gives every rank the largest amaxes of the group.

        That takes one reduction, and an exchange of names when a rank has met a new site or expert.
        """
        agreed, own = self._agreed[backward], dict[ScalerKey, float]()
        for bank in (bank for (_, is_gradient), bank in self._banks.items() if is_gradient == backward):
            own |= dict(zip(bank.slots, bank.read(bank.history.device)[:, 0].tolist(), strict=False))
        new = {key: amax for key, amax in own.items() if key in self._kept and key not in agreed}
        amaxes = torch.tensor([len(new), *map(own.get, agreed)], dtype=torch.float32, device=device)
        dist.all_reduce(amaxes, dist.ReduceOp.MAX, self._group)
        any_new, *reduced = amaxes.tolist()
        self.record_amaxes(dict(zip(agreed, reduced, strict=True)))
        if any_new:
            for rank_amaxes in gathered(new, self._group, device):
                self.record_amaxes(rank_amaxes)
                agreed.update(dict.fromkeys(rank_amaxes))

    def state_dict(self) -> dict[str, dict[str, Any]]:
        scalers: dict[ScalerKey, DelayedScaler] = {}
        with self._lock, _unseen():
            kept = list(self._kept)
            for bank in self._banks.values():
                keys = [key for key in bank.slots if key in self._kept]
                scalers.update(zip(keys, bank.scalers(keys), strict=True))
        state: dict[str, dict[str, Any]] = {}
        for site, tensor in kept:
            state.setdefault(site, {})[tensor] = scalers[site, tensor].state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces all the histories. A state that is refused changes nothing."""
        loaded = {}
        for site, tensors in state.items():
            for tensor, saved in tensors.items():
                if (delayed := self._wanted(site, tensor)) is None:
                    raise ValueError(
                        f"The state scales {tensor} of {site!r} with a delay, and this run does not."
                    )
                loaded[site, tensor] = delayed.scaler()
                loaded[site, tensor].load_state_dict(saved)
        with self._lock, _unseen():
            self._reset()
            self._kept = {key: self._bank(*key) for key in loaded}
            for bank in self._banks.values():
                bank.put({key: scaler for key, scaler in loaded.items() if self._kept[key] is bank})
