"""What changes while a plan is applied: the step, the delayed scales and the statistics so far."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import lru_cache
from itertools import repeat
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch

from precision_lab.core.backends.dispatch import BACKENDS
from precision_lab.core.backends.programs.weight_cache import WeightCache
from precision_lab.core.common import torch_private
from precision_lab.core.common.errors import require_choice, require_integer
from precision_lab.core.common.globs import covers
from precision_lab.core.ops.casts.delayed import Delayed
from precision_lab.core.ops.casts.user_function import FunctionState
from ..tracing.layers import MOST_REMEMBERED, Layers, joined, layer_name, uncompiled
from ..tracing.shards import gathered
from . import records
from .plan import Plan, PlanLike, require_matches
from .scalers import Scalers, Scales, Slots

if TYPE_CHECKING:
    import pandas

STATE_VERSION = 1


class Run:
    """The state of one plan on one model."""

    def __init__(
        self,
        layers: Layers,
        plan: PlanLike,
        backend: str = "auto",
        group: Any = None,
        seed: int = 0,
        capture: Iterable[str] = (),
        capture_mb: float = 256,
        table_mb: float = 64,
        cache_mb: float = 512,
    ) -> None:
        require_choice("backend", backend, BACKENDS)
        for name, megabytes in ("capture_mb", capture_mb), ("table_mb", table_mb), ("cache_mb", cache_mb):
            if not isinstance(megabytes, Real) or not float(megabytes) >= 0:
                raise ValueError(f"{name} must be a number of megabytes, not {megabytes!r}.")
        self.layers, self.plan, self.backend, self.group = layers, Plan(plan, layers), backend, group
        self.seed = require_integer("seed", seed, 0)
        self.steps = 0
        self.scalers = Scalers(self._delayed, group)
        self.entries = records.Records(table_mb)
        self.weights, self.caches = WeightCache(cache_mb), lru_cache(MOST_REMEMBERED)(self._caches)
        # What users' functions keep, by site, product, and "x", "weight", "dy" or "transform".
        self.function_states: dict[tuple[str, str, str], FunctionState] = {}
        # Why "auto" ran no real kernel on a GPU, and the first such site.
        self.why_emulated: dict[str, str] = {}
        self.captured: dict[tuple[str, str], torch.Tensor] = {}
        self.device = layers.device
        # Training starts unscaled, as in Transformer Engine. A measurement of a settled run does not.
        self.starts_unscaled = True
        self.capture = [capture] if isinstance(capture, str) else list(capture)
        self._capture_bytes = capture_mb * 1e6
        self._is_delayed = self.plan.has_delayed_scaling
        require_matches(self.capture, layers)
        self._uses: dict[str, int] = {}  # in this step
        self._backward_pass: int | None = None
        self._backward_depth = 0

    # The clock

    def begin_step(self) -> None:
        self.steps += 1
        self._uses.clear()

    def end_step(self, training: bool) -> None:
        if training and self._is_delayed:  # as on leaving Transformer Engine's autocast
            self.scalers.update(backward=False, device=self.device)

    def count_uses(self, sites: tuple[str, ...]) -> list[int]:
        """Returns how often each site had been used in this step, and counts one more use."""
        numbers = list(map(self._uses.get, sites, repeat(0)))
        self._uses |= {site: number + 1 for site, number in zip(sites, numbers, strict=True)}
        return numbers

    def joins_backward(self) -> None:
        """Makes the scales of dy update when the outermost backward pass ends."""
        if self._is_delayed and not self._backward_depth:
            number = torch_private.backward_pass()
            if number not in (None, self._backward_pass):
                self._backward_pass = number
                torch_private.after_backward(lambda: self.scalers.update(backward=True, device=self.device))

    @contextmanager
    def during_backward(self) -> Iterator[None]:
        """Marks a part of a backward pass that may start backward passes of its own."""
        self.joins_backward()
        self._backward_depth += 1
        try:
            yield
        finally:
            self._backward_depth -= 1

    # Scales and statistics

    def _delayed(self, site: str, tensor: str) -> Delayed | None:
        recipe = self.plan[site] if site in self.layers else None
        return recipe.delayed(tensor) if recipe else None

    def scales(
        self, sites: tuple[str, ...], tensors: tuple[str, ...], device: torch.device, training: bool
    ) -> dict[str, tuple[Scales, Slots]]:
        """Returns, for each tensor, the delayed scales in effect and which of them the sites have."""
        scales = {}
        for tensor in tensors:
            slots = self.scalers.slots(sites, tensor, device)
            if training and not slots.is_kept:
                self.scalers.keep(slots)
            scales[tensor] = slots.bank.scales, slots
        return scales

    def _caches(self, sites: tuple[str, ...]) -> bool:
        """Returns whether these sites' weight has its scales cached. Picked experts change too often."""
        is_whole = len(sites) in (1, self.layers.stacks.get(self.layers.stack_of(sites[0])))
        return is_whole and self.weights.megabytes > 0

    def captures(self, site: str) -> bool:
        return any(covers(glob, name) for glob in self.capture for name in self.layers.aliases(site))

    def keep(self, site: str, tensor: str, x: torch.Tensor) -> None:
        """Stores a copy of x in `captured`, in place of the site's earlier one."""
        self.captured.pop((site, tensor), None)
        if sum(kept.nbytes for kept in self.captured.values()) + x.nbytes > self._capture_bytes:
            raise MemoryError(
                f"Capturing {site, tensor} would pass capture_mb={self._capture_bytes / 1e6:g}. "
                "Capture fewer layers."
            )
        self.captured[site, tensor] = x.clone()

    def rows(self, group: Any = None, first_step: int = records.EARLIER) -> list[dict[str, Any]]:
        """Returns a row of statistics for each cast, from `first_step` on.

        With a group, every rank must call this, and each gets the statistics of all the ranks.
        """
        casts = self.entries.read(first_step)
        if group is not None:
            casts = records.merged(
                cast for rank in gathered(casts, group, self.layers.device) for cast in rank
            )
        return [dict(zip(records.KEYS, cast.key, strict=True)) | records.row_of(cast) for cast in casts]

    def table(self, group: Any = None) -> "pandas.DataFrame":
        """Returns statistics for each step, layer, product and tensor.

        A group merges those of all its ranks.
        """
        return records.table(self.rows(group))

    # Saving

    def state_dict(self) -> dict[str, Any]:
        """Returns the delayed scales, and the step and seed of stochastic rounding, as plain Python data.

        It also has a copy of whatever users' functions keep.
        """
        scalers = self.scalers.state_dict()
        state = {"version": STATE_VERSION, "steps": self.steps, "seed": self.seed, "scalers": scalers}
        if self.function_states:
            state["functions"] = [[*key, deepcopy(kept)] for key, kept in self.function_states.items()]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != STATE_VERSION or not {"steps", "seed", "scalers"} <= set(state):
            raise ValueError(f"This is not the state of a run, in version {STATE_VERSION}.")
        steps, seed = (require_integer(name, state[name], 0) for name in ("steps", "seed"))
        saved = {layer_name(uncompiled(site)): tensors for site, tensors in state["scalers"].items()}
        functions = {
            (site, product, role): deepcopy(kept) for site, product, role, kept in state.get("functions", ())
        }
        self.scalers.load_state_dict(dict(self._inherited(saved)) | saved)
        self.steps, self.seed, self.function_states = steps, seed, functions

    def _inherited(self, saved: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """Yields each site that takes over scales which were saved under a shape, with those scales.

        Scales that were saved as "mlp.64x32" go to the weights of `mlp` that have that shape.
        """
        for site, tensors in saved.items():
            match = re.fullmatch(r"(?:(.*)\.)?(\d+)x(\d+)", site)
            if not match or site not in self.layers:
                continue
            owner, sides = self.layers.owner(site), sorted(map(int, match.groups()[1:]))
            for name, parameter in self.layers.modules[owner].named_parameters(owner):
                layer = layer_name(uncompiled(name))
                experts = [joined(layer, str(i)) for i in range(self.layers.stacks.get(layer, 0))]
                if sorted(parameter.shape[-2:]) == sides:
                    heirs = [heir for heir in experts or [layer] if self.plan[heir] == self.plan[site]]
                    yield from ((heir, tensors) for heir in heirs)
