"""Activation checkpointing: a recomputation repeats what its forward pass decided.

Each checkpointed region keeps a journal of its products. When autograd runs the region again, inside the
run's block or after it, each product finds its entry, and so its site, its scales and its random bits.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from precision_lab.core.common import torch_private


class _JournalEntry(NamedTuple):
    parameters: list[int]  # the ids of the parameters among the operands
    layout: list[bool]  # for each operand, whether it is row-major
    decision: Any


Journal = dict[Hashable, list[_JournalEntry]]


class _JournalState(threading.local):
    is_replaying = False
    unused: Journal | None = None  # while a region is recomputed, the entries that have not yet been recalled


def _described(name: str, tensors: list[torch.Tensor], decision: Any) -> tuple[Hashable, _JournalEntry]:
    """Returns the key that a product has in a journal, and its entry."""
    bases = [x if (base := torch_private.base_of(x)) is None else base for x in tensors]
    parameters = [id(x) for x in bases if isinstance(x, nn.Parameter)]
    layout = [x.layout == torch.strided and x.stride()[-1:] == (1,) for x in tensors]
    return (name, *(x.shape for x in tensors)), _JournalEntry(parameters, layout, decision)


class Recomputations:
    """The journals of the checkpointed regions. `activated()` makes the tracer see the calling thread."""

    def __init__(self, activated: Callable[[], AbstractContextManager[Any]]) -> None:
        self._activated = activated
        self._journals: WeakKeyDictionary[Any, Journal] = WeakKeyDictionary()
        self._orientations: WeakKeyDictionary[Any, dict[str, bool]] = WeakKeyDictionary()
        self.thread = _JournalState()
        self.has_unknown_regions = False  # whether something that keeps no journal may recompute a product

    def record(self, name: str, tensors: list[torch.Tensor], decision: Any) -> None:
        """Adds a product's decision to the journal of each region that the product runs in."""
        for region in *torch_private.enclosing_functions(), *torch_private.enclosing_checkpoints():
            if region is None:
                self.has_unknown_regions = True
                continue
            if region not in self._journals:
                self._journals[region] = {}
                torch_private.surround_recomputation(region, partial(self._replaying, self._journals[region]))
            key, entry = _described(name, tensors, decision)
            self._journals[region].setdefault(key, []).append(entry)

    def is_hand_written_dgrad(self, site: str, weight: torch.Tensor) -> bool:
        """Returns whether a custom function multiplies a weight the other way round from how it first did.

        A fused loss computes dy·W in its forward pass, and that is no fprop. torch's checkpoint
        computes no gradient there.
        """
        context = next(torch_private.enclosing_functions(), None)
        if context is None or torch_private.is_checkpoint(context):
            return False
        is_row_major = weight.stride(-1) == 1
        first_orientations = self._orientations.setdefault(context, {})
        was_row_major = first_orientations.setdefault(site, is_row_major)
        return was_row_major != is_row_major

    def recall(self, name: str, tensors: list[torch.Tensor]) -> Any:
        """Returns what the forward pass decided for this product, or None if it ran no such product."""
        key, wanted = _described(name, tensors, None)
        unused = (self.thread.unused or {}).get(key, [])
        # A hand-written dy·W has the shapes of x·Wᵀ if W is square, but not its layout.
        matching = [entry for entry in unused if torch.is_grad_enabled() or entry.layout == wanted.layout]
        if not matching:
            return None
        # A reversible network recomputes its layers backwards.
        recalled = next((entry for entry in matching if entry.parameters == wanted.parameters), matching[0])
        unused[:] = [entry for entry in unused if entry is not recalled]
        return recalled.decision

    @contextmanager
    def _replaying(self, journal: Journal) -> Iterator[None]:
        outer = self.thread.unused
        self.thread.unused = {key: list(entries) for key, entries in journal.items()}
        self.thread.is_replaying = True
        try:
            with self._activated():
                yield
        finally:
            self.thread.unused, self.thread.is_replaying = outer, outer is not None
