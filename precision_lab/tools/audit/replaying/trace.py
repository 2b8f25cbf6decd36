"""The error after each op of a run, from samples, and an estimate of where a result's error was made."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch

from ..recording import aten
from ..recording.tape import Op, Storage
from ..thresholds import WORST_ENTRIES, WORST_ENTRIES_WEIGHT

_ADDS_ERRORS = aten.ADDITIONS | aten.MOVES  # their operands' errors arrive in absolute terms


class SampleError(NamedTuple):
    relative: float  # L2; for integers, the root of the share that differ
    size: float  # the rms of the exact values

    @property
    def absolute(self) -> float:
        return self.relative * self.size if self.size else self.relative


NO_ERROR = SampleError(0.0, 0.0)


def _as_array(samples: torch.Tensor) -> np.ndarray:
    return samples.to("cpu", torch.float64).numpy().ravel()


def sample_error(got: torch.Tensor, exact: torch.Tensor) -> SampleError:
    """Returns the error of sampled values. A new NaN or infinity makes it infinite."""
    values, truth = _as_array(got), _as_array(exact)
    if not len(truth):
        return NO_ERROR
    if not (exact.is_floating_point() and got.is_floating_point()) and (truth == truth.round()).all():
        return SampleError(math.sqrt((values != truth).mean()), 1.0)
    difference, squares = values - truth, truth @ truth
    if 1e-200 < squares < 1e60:
        squared_error = difference @ difference
        if math.isfinite(squared_error):
            return SampleError(math.sqrt(squared_error / squares), math.sqrt(squares / len(truth)))
    # The slower way handles masks, NaN, and magnitudes whose squares do not fit.
    differ, unmasked = (values != truth) & ~np.isnan(truth), truth > -1e30
    size = np.where(np.isfinite(truth) & unmasked, truth, 0)
    largest = abs(size).max()
    length = np.linalg.norm(size / largest) if largest else 0.0
    rms = float(largest * length) / math.sqrt(len(truth))
    if not differ.any():
        return SampleError(0.0, rms)
    error = np.linalg.norm(difference[differ & (unmasked | ~np.isfinite(values))] / largest) / length
    if not math.isfinite(error):
        error = 1.0 if np.isfinite(values[differ]).all() else math.inf
    return SampleError(float(error), rms)


def _with_worst_entries(error: SampleError, got: torch.Tensor, exact: torch.Tensor) -> SampleError:
    """Returns the error, raised to count the entries that are furthest off for their size.

    A norm misses those entries if they are small.
    """
    values, truth = _as_array(got), _as_array(exact)
    ratios = np.nan_to_num(abs(values - truth) / abs(truth), posinf=1 / WORST_ENTRIES_WEIGHT)
    if not len(ratios):
        return error
    rank = int(len(ratios) * (1 - WORST_ENTRIES))
    worst = min(np.partition(ratios, rank)[rank] * WORST_ENTRIES_WEIGHT, 1.0)
    return error._replace(relative=max(error.relative, float(worst)))


class Trace:
    """The errors before and after each op of one run. `by_entry` also counts small, badly wrong entries."""

    def __init__(self, by_entry: bool = False) -> None:
        self._by_entry = by_entry
        self.after: dict[Op, float] = {}  # the largest error among each op's results
        self.before: dict[Op, float] = {}  # and among its operands
        self.size: dict[Op, float] = {}  # the rms of its exact results
        self.own: dict[Op, float] = {}  # what the op would lose on exact operands, where that was measured
        self._operands: dict[Op, list[SampleError]] = {}
        self._written_share: dict[Op, float] = {}  # of a storage's squared error, where it wrote only a part
        self._held: dict[Storage, SampleError] = {}
        self._squares: dict[Storage, float] = defaultdict(float)

    def add(self, op: Op, got: list[torch.Tensor], exact: list[torch.Tensor]) -> None:
        """Notes the op's errors, from samples of its targets in this run and in the shadow."""
        self._operands[op] = [self._held.get(ref.storage, NO_ERROR) for ref in op.operands]
        self.before[op] = max(self._operands[op], default=NO_ERROR).relative
        errors = list(map(sample_error, got, exact))
        if self._by_entry and all(x.is_floating_point() for x in exact):
            errors = list(map(_with_worst_entries, errors, got, exact))
        self.after[op], self.size[op] = max(errors)
        for ref, error in zip(op.targets, errors, strict=True):
            storage, squares = ref.storage, min(error.absolute, 1e100) ** 2 * ref.shape.numel()
            if ref.shape.numel() < storage.numel:
                error = max(error, self._held.get(storage, NO_ERROR))
                self._written_share[op] = squares / (squares + self._squares[storage] or 1)
                squares += self._squares[storage]
            self._held[storage], self._squares[storage] = error, squares

    def gain(self, op: Op, floor: float) -> float:
        """Returns how many times the op multiplies the error. A NaN counts as an error of 100%."""
        after = self.after[op]
        return (1.0 if math.isinf(after) else after) / max(self.before[op], floor)

    def shares(self, writers: list[Op]) -> dict[Op, float]:
        """Returns each op's estimated share of the squared error in these ops' results.

        It walks the tape backwards. An op keeps the part of its error that its own rounding explains, and
        hands the rest to its operands in proportion to their errors, taking all roundings as independent.
        """
        arriving: dict[Op, float] = {}
        for op in writers:
            arriving[op] = arriving.get(op, 0.0) + min(self.after[op], 1e3) ** 2 + 1e-60
        total, shares = sum(arriving.values()), dict[Op, float]()
        for op in reversed(self.after):
            if not (share := arriving.pop(op, 0.0)):
                continue
            if op in self._written_share and op.writes and (earlier := op.writes[0].writer):
                arriving[earlier] = arriving.get(earlier, 0.0) + share * (1 - self._written_share[op])
                share *= self._written_share[op]
            weights = self._operand_weights(op)
            if weights:
                kept = self._own_share(op)
            elif op.precision is None:
                kept = 0.0
            else:  # its operands are exact, so all of its error is its own
                kept = 1.0
            shares[op] = share * kept / total
            for parent, weight in weights.items():
                arriving[parent] = arriving.get(parent, 0.0) + share * (1 - kept) * weight
        return shares

    def _own_share(self, op: Op) -> float:
        """Returns the share of the op's squared error that its own rounding explains."""
        after, before = self.after[op], self.before[op]
        if op.precision is None or not after or math.isinf(before):
            return 0.0
        if math.isinf(after):
            return 1.0 if math.isinf(self.own.get(op, 0.0)) or not before else 0.0
        if op in self.own:
            return min(self.own[op] / after, 1.0) ** 2
        return max(1 - (before / after) ** 2, 0.0)

    def _operand_weights(self, op: Op) -> dict[Op, float]:
        """Returns the share of the op's incoming error that each of its parents brings."""
        weights: dict[Op, float] = {}
        for ref, error in zip(op.operands, self._operands[op], strict=True):
            if ref.writer and error.relative:
                size = error.absolute if op.base in _ADDS_ERRORS and ref.is_real else error.relative
                weights[ref.writer] = weights.get(ref.writer, 0.0) + min(size, 1e100) ** 2 + 1e-300
        total = sum(weights.values())
        return {parent: weight / total for parent, weight in weights.items()}
