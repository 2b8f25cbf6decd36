"""Measurements of one site: what its rounding does to its values, and where that error grows."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from ..formats import Format
from . import aten
from .experiments import Experiments, Trace
from .outcomes import Outcome, evenly_spaced
from .replay import Replay, rounds_an_integer
from .sites import Site
from .tape import Op, plain, spread, upstream

MAGNIFIES = 3.0
PROBED_OPS, PROBED_VALUES = 64, 1 << 16


@dataclass
class Probe:
    """What a site's rounding does to the exact values that reach it."""

    out_of_range: list[Op] = field(default_factory=list)
    count: int = 0
    too_large: int = 0
    too_small: int = 0
    largest: float = 0.0
    smallest: float = math.inf
    distinct: tuple[int, int] = (1, 1)  # before and after, where most are merged
    whole_numbers: bool = False
    evenly_spaced: bool = False
    addends: int = 0
    addends_lost: int = 0
    addend_ratio: float = math.inf  # typical addend ÷ running value, at its smallest


def _values(x: torch.Tensor) -> np.ndarray:
    x = plain(x)
    x = x.flatten() if x.numel() <= PROBED_VALUES else x.take(spread(x.numel(), PROBED_VALUES, x.device))
    return x.to("cpu", torch.float64, copy=True).numpy()


def _update_behind(op: Op) -> Op | None:
    """The addition whose sum this op rounds: itself, or the one that it casts."""
    while op.is_cast and op.operands and op.operands[0].writer:
        op = op.operands[0].writer
    return op if op.base in aten.ADDITIONS | aten.SCALINGS | {"addmm", "baddbmm"} else None


def probe_site(experiments: Experiments, site: Site) -> Probe:
    format, probe = site.format, Probe()
    ops = set(site.some(PROBED_OPS))
    updates = {update for op in ops if (update := _update_behind(op))}
    operands: dict[Op, list[np.ndarray]] = {}

    def rounded(x: np.ndarray) -> np.ndarray:
        return torch.from_numpy(x).to(format.dtype or torch.float32).double().numpy()

    def before(replay: Replay, op: Op) -> None:
        if op in updates:
            alike = [ref for ref in op.operands if ref.is_real and ref.shape == op.targets[0].shape]
            operands[op] = [_values(replay.read(ref)) for ref in alike]
            operands[op] += [np.array(float(arg)) for arg in op.args[1:2] if isinstance(arg, int | float)]
            operands[op] += [_values(replay.read(ref)) for ref in op.operands if ref.shape.numel() == 1]

    def after(replay: Replay, op: Op) -> None:
        if op in updates and (candidates := operands.pop(op)):
            exact = _values(replay.read(op.targets[0]))
            running = min(candidates, key=lambda x: np.median(abs(exact - x))) + 0 * exact
            if (moved := (exact != running) & (running != 0) & np.isfinite(exact)).any():
                exact, running = exact[moved], running[moved]
                probe.addends += len(exact)
                probe.addends_lost += int((rounded(exact) == rounded(running)).sum())
                probe.addend_ratio = min(probe.addend_ratio, float(np.median(abs(exact / running - 1))))
        if op not in ops:
            return
        integers = [ref for ref in op.reads if not ref.is_real and rounds_an_integer(op)]
        for ref in [*integers, *(ref for ref in op.targets if ref.is_real)]:
            _tally_range(probe, replay.read(ref), op, site.format)
            distinct = np.unique(_values(replay.read(ref)))
            merged = len(distinct), len(np.unique(rounded(distinct)))
            if (
                merged[1] / max(merged[0], 1) < probe.distinct[1] / probe.distinct[0]
                and not probe.whole_numbers
            ):
                probe.distinct, probe.evenly_spaced = merged, evenly_spaced(distinct)
            probe.whole_numbers |= bool(
                (distinct == distinct.round()).all() and (rounded(distinct) != distinct).any()
            )

    experiments.watch_shadow(site.ops[-1], after, before)
    return probe


def _tally_range(probe: Probe, x: torch.Tensor, op: Op, format: Format) -> None:
    size = plain(x).double().abs().flatten()
    size = size[size.isfinite() & (size > 0)]
    bounds = [abs(bound) for bound in op.args[1:] if isinstance(bound, int | float)]
    top = max(bounds) if bounds and op.only_rounds and op.base in aten.CLAMPS else format.max
    large, small = size[size > top], size[size < format.min_subnormal / 2]
    probe.count += x.numel()
    probe.out_of_range += [op] * bool(len(large) + len(small))
    probe.too_large, probe.too_small = probe.too_large + len(large), probe.too_small + len(small)
    if len(size):
        probe.largest, probe.smallest = (
            max(probe.largest, float(size.max())),
            min(probe.smallest, float(size.min())),
        )


class Magnifier(NamedTuple):
    op: Op
    gain: float
    error: float  # of its result


def find_magnifier(experiments: Experiments, site: Site, outcome: Outcome, harm: float) -> Magnifier | None:
    """The op that makes most of the site's small error, on the way to the point where it has become large."""
    trace, own, eps = Trace(), set(site.ops), site.format.eps

    def watch(replay: Replay, op: Op) -> None:
        trace.add(op, experiments.samples(replay, op), experiments.exact_samples[op])

    experiments.run(experiments.only([site]), watch)
    leads_there, best = upstream(outcome.writers), None
    for op in experiments.ops[site.first.index :]:
        if op in leads_there and (error := trace.after[op]) > eps / 2:
            if (gain := trace.gain(op, eps / 4 if op in own else eps / 1000)) > (
                best.gain if best else MAGNIFIES
            ):
                best = Magnifier(op, gain, error)
            if best and error >= min(harm, 0.2) / 2:
                break
    return best
