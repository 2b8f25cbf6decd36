"""The shadow of a tape, and replays that are measured against it."""

import math
from collections.abc import Callable, Iterable
from itertools import count

import numpy as np
import torch

from ..common.memory import require_memory
from ..common.progress import Progress
from .outcomes import Outcome, Part, meaningful
from .replay import Replay, Setting, last_uses
from .sites import Site
from .tape import Op, Ref, Storage, sample

Errors = dict[Outcome, float]
Watcher = Callable[[Replay, Op], None]

OP_COST, CHEAP = 10_000, 1e8  # in elements read or written


def _stepwise_error(got: torch.Tensor, exact: torch.Tensor) -> float:
    """The relative L2 error of a sample, or the root of the share of integers that differ."""
    a, b = (x.to("cpu", torch.float64).numpy().ravel() for x in (got, exact))
    differ = (a != b) & ~np.isnan(b)
    if not differ.any():
        return 0.0
    if not exact.is_floating_point():
        return math.sqrt(differ.mean())
    size = np.where(np.isfinite(b) & (b > -1e30), b, 0)
    largest = abs(size).max()
    error = np.linalg.norm((a - b)[differ & ((b > -1e30) | ~np.isfinite(a))] / largest) / np.linalg.norm(
        size / largest
    )
    return float(error) if math.isfinite(error) else 1.0 if np.isfinite(a).all() else math.inf


class Trace:
    """The error at each op's results, and the largest among its operands."""

    def __init__(self) -> None:
        self.after: dict[Op, float] = {}
        self.before: dict[Op, float] = {}
        self._held: dict[Storage, float] = {}

    def add(self, op: Op, got: list[torch.Tensor], exact: list[torch.Tensor]) -> None:
        self.before[op] = max((self._held.get(ref.storage, 0.0) for ref in op.operands), default=0.0)
        errors = list(map(_stepwise_error, got, exact))
        for ref, error in zip(op.targets, errors, strict=True):
            partly = ref.shape.numel() < ref.storage.numel
            self._held[ref.storage] = max(error, self._held.get(ref.storage, 0.0) * partly)
        self.after[op] = max(errors)

    def gain(self, op: Op, floor: float) -> float:
        return self.after[op] / max(self.before[op], floor)


class Experiments:
    """Making one runs the shadow. `real` is then each outcome's error in the call itself."""

    def __init__(self, ops: list[Op], sites: list[Site], outcomes: list[Outcome]) -> None:
        self.ops, self.sites, self.outcomes = ops, sites, outcomes
        self.trace, self._dying = Trace(), last_uses(ops)
        self.progress, self._replays = Progress("audit: experiment"), count(1)
        self.exact_samples: dict[Op, list[torch.Tensor]] = {}
        work = sum(OP_COST + sum(ref.shape.numel() for ref in (*op.reads, *op.targets)) for op in ops)
        self.is_cheap, self._quick = work < CHEAP, False

        def watch(replay: Replay, op: Op) -> None:
            self.exact_samples[op] = self.samples(replay, op)
            self.trace.add(op, op.samples, self.exact_samples[op])
            op.samples = []

        require_memory("The float64 shadow of this call", self._peak_bytes())
        self.shadow = Replay(ops, self._dying, Setting())
        values, starts = self._collect(self.shadow, watch, choosing=True)
        real = {}
        for outcome in outcomes:
            outcome.exact = values[outcome]
            real[outcome] = np.concatenate(
                [part.values(part.real) - starts.get(part, 0) for part in outcome.parts]
            )
        self.outcomes, self.real_values = meaningful(real), real
        self.real = {outcome: outcome.error(real[outcome]) for outcome in self.outcomes}
        # float32 has no more range than bf16, so it can stand in only where nothing has overflowed.
        self._quick = not self.is_cheap and all(map(math.isfinite, self.real.values()))

    def _peak_bytes(self) -> int:
        held, size, peak = set[Storage](), 0, 0
        for op in self.ops:
            made = {ref.storage for ref in op.targets if ref.storage.device.type == "cpu"} - held
            held |= made
            size += sum(storage.numel for storage in made)
            peak = max(peak, size)
            size -= sum(storage.numel for storage in self._dying.get(op, ()) if storage in held)
        return 8 * peak

    @staticmethod
    def samples(replay: Replay, op: Op) -> list[torch.Tensor]:
        return [sample(replay.read(ref)) for ref in op.targets]

    def _collect(
        self, replay: Replay, after: Watcher | None, before: Watcher | None = None, choosing: bool = False
    ) -> tuple[dict[Outcome, np.ndarray], dict[Part, np.ndarray]]:
        ending: dict[Op | None, list[Part]] = {}
        starting: dict[Op, list[tuple[Part, Ref]]] = {}
        for part in (part for outcome in self.outcomes for part in outcome.parts):
            ending.setdefault(part.ref.writer, []).append(part)
            if part.start:
                starting.setdefault(part.chain[0], []).append((part, part.start))
        values: dict[Part, np.ndarray] = {}
        starts: dict[Part, np.ndarray] = {}

        def prepare(op: Op) -> None:
            for part, start in starting.get(op, ()):
                if choosing:
                    part.choose_positions(part.real)
                starts[part] = part.values(replay.read(start))
            if before:
                before(replay, op)

        for op in replay.run(prepare):
            if after:
                after(replay, op)
            for part in ending.get(op, ()):
                x = replay.read(part.ref)
                if choosing:
                    part.choose_positions(x)
                values[part] = part.values(x) - starts.get(part, 0)
        return {o: np.concatenate([values[part] for part in o.parts]) for o in self.outcomes}, starts

    def run(self, setting: Setting, after: Watcher | None = None, before: Watcher | None = None) -> Errors:
        self.progress(next(self._replays))
        setting.quick = self._quick and not setting.range_only
        values, _ = self._collect(Replay(self.ops, self._dying, setting), after, before)
        return {outcome: outcome.error(got) for outcome, got in values.items()}

    def watch_shadow(self, until: Op, after: Watcher, before: Watcher) -> None:
        replay = Replay(self.ops[: until.index + 1], self._dying, Setting(quick=self._quick))
        for op in replay.run(lambda op: before(replay, op)):
            after(replay, op)

    def only(self, sites: Iterable[Site], range_only: bool = False) -> Setting:
        return Setting({op for site in sites for op in site.ops}, range_only)

    def without(self, sites: Iterable[Site]) -> Errors:
        """The errors that remain when these sites are kept wide."""
        wide = set(sites)
        return self.run(self.only(site for site in self.sites if site not in wide))
