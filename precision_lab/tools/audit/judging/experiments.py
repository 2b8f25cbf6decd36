"""The shadow of a tape, and replays that are measured against it."""

import math
from collections.abc import Callable, Collection, Iterable
from functools import partial

import numpy as np
import torch

from precision_lab.core.common.memory import require_memory
from precision_lab.core.common.progress import Progress
from ..recording import aten
from ..recording.tape import Op, Ref, Storage, choices
from ..recording.tensors import is_level, sample
from ..replaying.replay import REFUSALS, Loss, Replay, unrounded
from ..replaying.sites import Site, find_sites
from ..replaying.trace import Trace, sample_error
from ..replaying.wide_ops import NEVER_RUN_NARROW
from ..thresholds import GROSS, MAGNIFIES, ROUNDS_ONCE
from .near_zero import meaningful, noise_gradients
from .outcomes import Outcome, OutcomeTensor, Values, collapsed, singled_out

Errors = dict[Outcome, float]
Watcher = Callable[[Replay, Op], None]

# Work is counted in elements read or written. A call below CHEAP is replayed as often as the search needs.
OP_COST, CHEAP = 10_000, 1e8
MOST_SLOW_REPLAYS = 16
KERNELS_TRIED = 2  # of each site's ops, for what they lose inside


class Experiments:
    """The replays of one recorded call, each measured against the float64 shadow.

    Making one runs the shadow. `actual_errors` then holds each outcome's error in the call itself.
    """

    def __init__(self, ops: list[Op], outcomes: list[Outcome]) -> None:
        self.ops, self.outcomes, self.trace = ops, outcomes, Trace()
        self.progress, self._replays = Progress("audit: experiment"), 0
        self.flipped: dict[Op, int] = {}  # how many rows of each top-k or argmax chose differently
        self.too_large: set[Op] = set()  # the ops whose exact results are beyond their range
        self._exact_samples: dict[Op, list[torch.Tensor]] = {}
        self._without_signal: set[Op] = set()
        self._quick = False
        self._measured: dict[object, Errors] = {}
        self._traces: dict[frozenset[Site], Trace] = {}
        self._shares: dict[Outcome, dict[Op, float]] = {}
        work = sum(OP_COST + sum(ref.shape.numel() for ref in (*op.reads, *op.targets)) for op in ops)
        self.is_cheap = work < CHEAP

        sites = find_sites(ops)
        self.site_of = {op: site for site in sites for op in site.ops}
        self._kernel_errors = dict.fromkeys(sites, 0.0)  # the error that each site's kernel was seen to make
        self._kernels_tried = dict.fromkeys(sites, 0)
        require_memory("The float64 shadow of this call", self._peak_bytes())
        shadow = Replay(ops)
        values, starts = self._collect(shadow, self._compare_with_the_call, choosing=True)
        self.not_wide = shadow.not_wide
        self.sites = [s for s in sites if not s.precision.wraps or not self.too_large.isdisjoint(s.ops)]

        actual = {part: part.values(part.actual) - starts.get(part, 0) for part in values}
        self._set_aside(noise_gradients(actual, values))
        # An optimiser that takes signs moves on float64's noise too, so the shadow runs again without it.
        if any(op.noise and op.users for op in ops):
            values, _ = self._collect(Replay(ops))
        self.outcomes = [
            each for outcome in self.outcomes for each in singled_out(outcome, actual, values, self.is_cheap)
        ]
        self.actual_values = self._joined(actual)
        self.outcomes = meaningful(self.actual_values, self.trace, self._exact_samples)
        self.outcomes += collapsed(self.outcomes, actual, values, self._without_signal)
        self.actual_values |= self._joined(actual)
        self.actual_errors = {
            outcome: outcome.error(self.actual_values[outcome]) for outcome in self.outcomes
        }
        # float32 has no more range than bf16, so it can stand in only where no range is at stake.
        has_long_overflow = any(op.precision and not op.precision.has_short_range for op in self.too_large)
        self._quick = not self.is_cheap and not has_long_overflow

    # The shadow

    def _compare_with_the_call(self, shadow: Replay, op: Op) -> None:
        """Notes the op's error in the call, and how much of it the op itself makes."""
        exact = _samples(shadow, op)
        self._exact_samples[op] = exact
        self.trace.add(op, op.samples, exact)
        op.samples = []
        if op.chosen is not None:
            self.flipped[op] = int((op.chosen != choices(op, shadow.read(op.targets[-1]))).any(-1).sum())
        if self._has_no_signal(shadow, op, exact[0]):
            self._without_signal.add(op)
        if op.precision is None:
            return
        if op.precision.has_short_range or math.isinf(self.trace.after[op]):
            filled = [ref for ref in op.targets if ref.shape.numel() and ref.dtype != torch.bool]
            if not all(op.precision.holds(shadow.read(r)) for r in filled if r.is_real or op.precision.wraps):
                self.too_large.add(op)
        site, roundoff = self.site_of[op], op.precision.roundoff
        if op.only_rounds or op.exact_form or op.precision.wraps or (op.rounds_inside and op.writes):
            return
        rounded = (x.to(ref.storage.dtype) for x, ref in zip(exact, op.targets, strict=True))
        self.trace.own[op] = max(self._kernel_errors[site], max(map(sample_error, rounded, exact)).relative)
        jumps = self.trace.after[op] > MAGNIFIES * max(self.trace.before[op], self.trace.own[op], roundoff)
        is_worth_trying = jumps or (self.is_cheap and not (op.is_cast or aten.is_pointwise(op.function)))
        can_be_tried = not op.writes and op.function not in NEVER_RUN_NARROW
        if is_worth_trying and can_be_tried and self._kernels_tried[site] < KERNELS_TRIED:
            self._kernels_tried[site] += 1
            self._try_the_kernel(shadow, op, site)

    def _has_no_signal(self, shadow: Replay, op: Op, exact: torch.Tensor) -> bool:
        """Returns whether the op leaves noise, or a constant that was meant, as a unit vector's norm is."""
        if self.trace.after[op] >= GROSS:
            return True
        if not self._without_signal.isdisjoint(op.parents()):
            return is_level(exact)
        reduces = op.reads and 1 < op.targets[0].shape.numel() < op.reads[0].shape.numel()
        may_level = bool(reduces) or op.base == "div"
        return may_level and is_level(exact) and not is_level(sample(shadow.read(op.reads[0])))

    def _try_the_kernel(self, shadow: Replay, op: Op, site: Site) -> None:
        """Measures the real kernel against wide arithmetic, on the same rounded operands."""
        try:
            pairs = list(zip(shadow.as_called(op), shadow.widely(op, rounded_operands=True), strict=True))
        except REFUSALS:
            return
        for got, exact in pairs:
            if not got.is_floating_point():
                continue
            got, exact = sample(got), sample(exact)
            kernel_error = sample_error(got, exact).relative
            one_rounding = sample_error(exact.to(got.dtype), exact).relative
            if kernel_error > ROUNDS_ONCE * one_rounding and exact.any():
                self.trace.own[op] = self._kernel_errors[site] = max(self.trace.own[op], kernel_error)
                for repeat in site.ops:
                    repeat.rounds_inside = True

    def _set_aside(self, noise: list[OutcomeTensor]) -> None:
        """Makes replays zero these gradients of pure noise, and stops judging their parameters.

        Adam would scale such a gradient up to a full step.
        """
        for part in noise:
            writer = part.ref.writer
            if writer is None:
                continue
            targets = tuple(i for i, ref in enumerate(writer.targets) if ref.storage is part.ref.storage)
            for op in self.ops:
                is_repeat = (op.name, op.location) == (writer.name, writer.location)
                shapes = [ref.shape for ref in op.targets] if is_repeat else []
                if len(shapes) > max(targets) and shapes[targets[0]] == part.ref.shape:
                    op.noise = targets
        owners = {part.owner for part in noise}
        for outcome in self.outcomes:
            if outcome.role in ("state", "update"):
                outcome.parts = [part for part in outcome.parts if part.ref.storage not in owners]
        self.outcomes = [outcome for outcome in self.outcomes if outcome.parts]

    def _peak_bytes(self) -> int:
        """Returns the most main memory that the shadow holds at once."""
        held, size, peak = set[Storage](), 0, 0
        for op in self.ops:
            new = {ref.storage for ref in op.targets if ref.storage.device.type == "cpu"} - held
            held |= new
            size += sum(storage.numel for storage in new)
            peak = max(peak, size)
            size -= sum(storage.numel for storage in op.frees if storage in held)
        return 8 * peak

    # Replays

    def _collect(
        self, replay: Replay, watch: Watcher | None = None, choosing: bool = False
    ) -> tuple[Values, Values]:
        """Returns the judged values of each outcome tensor in this replay, and where running values start.

        A running value is given as its change from the start. `choosing` first picks the entries to judge.
        """
        ending: dict[Op | None, list[OutcomeTensor]] = {}
        starting: dict[Op, list[tuple[OutcomeTensor, Ref]]] = {}
        for part in (part for outcome in self.outcomes for part in outcome.parts):
            ending.setdefault(part.ref.writer, []).append(part)
            if part.start:
                starting.setdefault(part.chain[0], []).append((part, part.start))
        values: Values = {}
        starts: Values = {}

        def note_starts(op: Op) -> None:
            for part, start in starting.get(op, ()):
                if choosing:
                    part.choose_positions(part.actual)
                starts[part] = part.values(replay.read(start))

        for op in replay.run(note_starts):
            if watch:
                watch(replay, op)
            for part in ending.get(op, ()):
                x = replay.read(part.ref)
                if choosing:
                    part.choose_positions(x)
                values[part] = part.values(x) - starts.get(part, 0)
        return values, starts

    def _joined(self, values: Values) -> dict[Outcome, np.ndarray]:
        return {o: np.concatenate([values[part] for part in o.parts]) for o in self.outcomes}

    def run(self, replay: Replay, watch: Watcher | None = None) -> Errors:
        """Returns each outcome's error in a new replay. `watch` is called after every op."""
        self._replays += 1
        self.progress(self._replays)
        replay.quick = self._quick
        values, _ = self._collect(replay, watch)
        return {outcome: outcome.error(got) for outcome, got in self._joined(values).items()}

    def shadow_up_to(self, last: Op) -> Replay:
        """Returns a new shadow, for the caller to run and read, that ends with this op."""
        return Replay(self.ops[: last.index + 1], quick=self._quick)

    def rounding_at(self, ops: Iterable[Op], loss: Loss = Loss.ALL) -> Errors:
        """Returns the errors when these ops have this loss, and the others lose nothing."""
        key = frozenset(ops), loss
        if key not in self._measured:
            self._measured[key] = self.run(Replay(self.ops, dict.fromkeys(key[0], loss)))
        return self._measured[key]

    def only(self, sites: Iterable[Site], loss: Loss = Loss.ALL) -> Errors:
        """Returns the errors when these sites have this loss, and the others lose nothing."""
        return self.rounding_at(_losses(sites, loss), loss)

    def traced(self, sites: list[Site]) -> Trace:
        """Returns the error after each op when these sites alone round."""
        key = frozenset(sites)
        if key not in self._traces:
            trace = self._traces[key] = Trace(by_entry=True)
            first = min(site.first.index for site in sites)

            def watch(replay: Replay, op: Op) -> None:
                if op.index >= first:
                    trace.add(op, _samples(replay, op), self._exact_samples[op])

            losses = _losses(sites, Loss.ALL)
            self._measured[frozenset(losses), Loss.ALL] = self.run(Replay(self.ops, losses), watch)
        return self._traces[key]

    def without(self, sites: Collection[Site], in_float32: bool = False) -> Errors:
        """Returns the errors that remain when these sites are kept wide."""
        others = [site for site in self.sites if site not in sites]
        if not in_float32:
            return self.only(others)
        return self.run(Replay(self.ops, _losses(others, Loss.ALL) | _losses(sites, Loss.FLOAT32)))

    def ordinary(self, roundoff: float, wide: Collection[Site] = (), draw: int = 0) -> Errors:
        """Returns the errors of ordinary rounding, in which each rounding is a random change of its size.

        Each input moves by `roundoff`, as if it had been rounded too. The `wide` sites lose nothing, unless
        they make the constants that the call starts from, which count as inputs. `draw` picks the random
        numbers.
        """
        key = frozenset(wide), roundoff, draw
        if key not in self._measured:
            rounding = {op for op in self.site_of if self.trace.own.get(op, 1)}
            given = [ref for op in self.ops for ref in op.operands if ref.writer is None]
            given += [ref for op in self.ops if op.opaque for ref in op.targets]
            storages = dict.fromkeys(ref.storage for ref in given if ref.storage.dtype.is_floating_point)
            inexact: set[Op | None] = set()  # the ops with an input or a rounding behind them
            losses = {}
            for op in self.ops:
                has_inexact_operand = any(
                    ref.writer in inexact or ref.storage in storages for ref in op.operands
                )
                if has_inexact_operand or op in rounding:
                    inexact.add(op)
                if op in rounding and not (has_inexact_operand and self.site_of[op] in wide):
                    losses[op] = Loss.RANDOM
            seed = draw * len(self.ops)
            inputs = {}
            if roundoff:
                for i, storage in enumerate(storages):
                    inputs[storage] = partial(unrounded, roundoff=roundoff, seed=seed + i)
            self._measured[key] = self.run(Replay(self.ops, losses, inputs, seed))
        return self._measured[key]

    def shares(self, outcome: Outcome) -> dict[Op, float]:
        """Returns each op's estimated share of this outcome's squared error."""
        if outcome not in self._shares:
            self._shares[outcome] = self.trace.shares(outcome.writers)
        return self._shares[outcome]

    @property
    def can_afford_more(self) -> bool:
        return self.is_cheap or self._replays < MOST_SLOW_REPLAYS


def _losses(sites: Iterable[Site], loss: Loss) -> dict[Op, Loss]:
    return {op: loss for site in sites for op in site.ops}


def _samples(replay: Replay, op: Op) -> list[torch.Tensor]:
    return [sample(replay.read(ref)) for ref in op.targets]
