"""Measurements of one site: what its rounding does to the exact values that reach it."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch

from ..recording import aten
from ..recording.precision import Precision
from ..recording.tape import Op
from ..recording.tensors import numbers, plain, sample
from ..replaying.format_steps import bounds_of
from ..replaying.sites import Site
from .error_measures import evenly_spaced
from .experiments import Experiments
from .outcomes import Outcome

MEASURED_OPS, MEASURED_VALUES = 64, 1 << 16


@dataclass
class SiteStatistics:
    """What a site's rounding does to the exact values that reach it."""

    overflowing: list[Op] = field(default_factory=list)
    count: int = 0
    too_large: int = 0
    too_small: int = 0
    largest: float = 0.0
    smallest: float = math.inf
    distinct: tuple[int, int] = (1, 1)  # values before and after rounding, in the op that merges most
    whole_numbers: bool = False  # it changes a tensor of whole numbers
    evenly_spaced: bool = False
    addends: int = 0
    addends_lost: int = 0
    addend_ratio: float = math.inf  # typical addend ÷ running value, at its smallest


def _values(x: torch.Tensor) -> np.ndarray:
    return numbers(sample(x, MEASURED_VALUES))


def _broadcasts(shape: torch.Size, to: torch.Size) -> bool:
    return len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1], strict=False))


def _update_behind(op: Op) -> Op | None:
    """Returns the addition or scaling whose result this op rounds: the op itself, or one that it casts."""
    while op.is_cast and op.operands and op.operands[0].writer:
        op = op.operands[0].writer
    return op if op.base in aten.ADDITIONS | aten.SCALINGS | {"addmm", "baddbmm"} else None


def _rounded(x: np.ndarray, precision: Precision) -> np.ndarray:
    """Returns x with the precision's digits, and with no limit on its range."""
    mantissa, exponent = np.frexp(x)
    steps = 1 / (precision.roundoff or 2.0**-53)
    return np.ldexp(np.rint(mantissa * steps) / steps, exponent)


def measure_site(experiments: Experiments, site: Site, outcome: Outcome) -> SiteStatistics:
    """Returns the statistics of some of the site's ops, from one more run of the shadow.

    Where the site changes many tensors in place, as an optimiser does, only the outcome's are measured.
    """
    harmed = {part.ref.storage for part in outcome.parts if part.ref.storage.name}
    targets = {op: ref for op in site.ops for ref in op.writes if ref.storage in harmed}
    site = Site(list(targets)) if targets else site
    precision, statistics = site.precision, SiteStatistics()
    most = MEASURED_OPS if experiments.is_cheap else MEASURED_OPS // 8
    overflowing = [op for op in site.ops if op in experiments.too_large]
    ops = {*site.some(most), *overflowing[:most]}
    updates = {_update_behind(op) for op in ops}
    operands: dict[Op, list[np.ndarray]] = {}
    replay = experiments.shadow_up_to(site.ops[-1])

    def note_operands(op: Op) -> None:
        if op in updates:
            shape = targets.get(op, op.targets[0]).shape
            tensors = [replay.read(ref) for ref in op.operands if ref.is_real]
            operands[op] = [_values(x.expand(shape)) for x in tensors if _broadcasts(x.shape, shape)]
            operands[op] += [np.array(float(arg)) for arg in op.args[1:2] if isinstance(arg, int | float)]

    for op in replay.run(note_operands):
        if terms := operands.pop(op, None):
            _tally_addends(statistics, _values(replay.read(targets.get(op, op.targets[0]))), terms, precision)
        if op not in ops:
            continue
        # Type promotion rounds an integer operand to the float's dtype before the arithmetic.
        promotes = not precision.wraps and aten.promotes(op.function, op.base)
        integers = [ref for ref in op.reads if promotes and not ref.is_real and ref.dtype.itemsize > 1]
        for ref in [*integers, *(ref for ref in op.targets if ref.is_real or precision.wraps)]:
            if ref.shape.numel():
                x = replay.read(ref)
                _tally_range(statistics, x, op, precision)
                _tally_distinct(statistics, x, precision)
    return statistics


def _tally_addends(
    statistics: SiteStatistics, total: np.ndarray, terms: list[np.ndarray], precision: Precision
) -> None:
    """Counts the addends that rounding undoes. The term nearest to the total is the running value."""
    running = np.broadcast_to(min(terms, key=lambda term: np.median(abs(total - term))), total.shape)
    moved = (total != running) & (running != 0) & np.isfinite(total)
    if moved.any():
        total, running = total[moved], running[moved]
        statistics.addends += len(total)
        statistics.addends_lost += int((_rounded(total, precision) == _rounded(running, precision)).sum())
        statistics.addend_ratio = min(statistics.addend_ratio, float(np.median(abs(total / running - 1))))


def _tally_distinct(statistics: SiteStatistics, x: torch.Tensor, precision: Precision) -> None:
    """Counts the distinct values before and after rounding, and notes whether whole numbers change."""
    distinct = np.unique(_values(x))
    rounded = _rounded(distinct, precision)
    before, after = len(distinct), len(np.unique(rounded))
    worst_before, worst_after = statistics.distinct
    if after / max(before, 1) < worst_after / worst_before and not statistics.whole_numbers:
        statistics.distinct, statistics.evenly_spaced = (before, after), evenly_spaced(distinct)
    if (distinct == distinct.round()).all() and (rounded != distinct).any():
        statistics.whole_numbers = True


def _tally_range(statistics: SiteStatistics, x: torch.Tensor, op: Op, precision: Precision) -> None:
    """Counts the values that are too large or too small for the precision."""
    values = plain(x).double().flatten()
    values = values[values.isfinite() & (values != 0)]
    size, lowest, highest = values.abs(), precision.lowest, precision.highest
    if op.only_rounds and op.base in aten.CLAMPS:
        low, high = bounds_of(op)
        lowest = lowest if low is None else low
        highest = highest if high is None else high
    large, small = size[(values < lowest) | (values > highest)], size[size < precision.smallest / 2]
    statistics.count += x.numel()
    if len(large):
        statistics.overflowing.append(op)
    statistics.too_large += len(large)
    statistics.too_small += len(small)
    if len(size):
        statistics.largest = max(statistics.largest, float(size.max()))
        statistics.smallest = min(statistics.smallest, float(size.min()))
