"""The statistics of a run, by step, layer, product and tensor, within a budget of memory.

Kernels add them up in rows on their own device, which become records only when they are read.
"""

import threading
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from precision_lab.core.common.trees import joined_on
from precision_lab.core.kernels import Totals
from precision_lab.core.kernels.allocation import Zeros
from precision_lab.core.kernels.jobs import AMAX, SCALE, TOTALS
from precision_lab.core.ops.casts.scheme import Scheme
from precision_lab.core.ops.casts.stats import QuantizeStats
from ..tracing.layers import MOST_REMEMBERED

if TYPE_CHECKING:
    import pandas

KEYS = ["step", "layer", "product", "tensor", "backend"]
EARLIER = -1  # the step of a row that merges all those which no longer fit
ENTRY_BYTES = 600  # a little more than a cast's row and the tensor that holds it
# The columns of the records that have been fetched. A kernel's row follows them.
_STEP, _LABEL, _TOKENS, _VALUES, _TOTALS = range(5)


class CastRecord(NamedTuple):
    """The statistics of one cast, or of several that have the same key."""

    key: tuple[Any, ...]
    tokens: int
    values: int
    totals: np.ndarray  # `Totals`, and then the largest scale with both its levels multiplied together


class CastSize(NamedTuple):
    """What a cast's record needs besides its kernel's row. For experts, each one's tokens are known later."""

    tokens: int
    values: int
    values_per_token: int = 0  # which are added to `values`
    divisor: float = 0  # where it is not 0, amax over this is a second level of scale
    second_level: float = 1  # otherwise
    run: int = 1  # what an expert's tokens are padded to a multiple of

    @classmethod
    def of(cls, scheme: Scheme, tokens: int, values: int, values_per_token: int = 0) -> "CastSize":
        divisor = 0 if scheme.row_scaled or scheme.tensor_scale else scheme.amax_divisor
        run = scheme.hadamard_size or 1
        return cls(tokens, values, values_per_token, divisor, scheme.tensor_scale or 1, run)


def taken_from(waiting: list[Any]) -> list[Any]:
    """Removes and returns the items of a list, except any that another thread appends meanwhile."""
    taken = waiting[:]
    del waiting[: len(taken)]
    return taken


def _merged(rows: np.ndarray) -> np.ndarray:
    """Returns one row for each step and label, in the order of their first rows."""
    _, first, places = np.unique(rows[:, :_TOKENS], axis=0, return_index=True, return_inverse=True)
    if len(first) == len(rows):
        return rows
    merged, maxima = np.zeros((len(first), rows.shape[1])), _TOTALS + AMAX
    merged[:, :_TOKENS] = rows[first, :_TOKENS]
    with np.errstate(all="ignore"):
        np.add.at(merged[:, _TOKENS:maxima], places.ravel(), rows[:, _TOKENS:maxima])
        np.maximum.at(merged[:, maxima:], places.ravel(), rows[:, maxima:])
    return merged[first.argsort()]


def _as_records(rows: np.ndarray, keys: Iterable[tuple[Any, ...]]) -> list[CastRecord]:
    tokens, values = rows[:, _TOKENS:_TOTALS].astype(np.int64).T.tolist()
    return list(map(CastRecord, keys, tokens, values, rows[:, _TOTALS:]))


def merged(records: Iterable[CastRecord]) -> list[CastRecord]:
    """Returns one record for each key, which adds up all those that have that key."""
    labels: dict[tuple[Any, ...], int] = {}
    rows = [(0, labels.setdefault(key, len(labels)), *sizes, *totals) for key, *sizes, totals in records]
    return _as_records(_merged(np.array(rows).reshape(-1, _TOTALS + TOTALS)), labels)


class Records:
    """A run's cast records.

    When they pass the budget, the older steps are merged into one row for each cast. Threads may share it.
    """

    def __init__(self, megabytes: float) -> None:
        self._capacity = megabytes * 1e6 / ENTRY_BYTES
        self._labels: dict[tuple[Any, ...], int] = {}
        self._unread: list[tuple[Any, ...]] = []  # it is only changed in place, so adding needs no lock
        self._lock = threading.Lock()
        self.zeros = Zeros(torch.float64)  # for the kernels to add to
        self.labels = lru_cache(MOST_REMEMBERED)(self._numbered)
        self.clear()

    def __len__(self) -> int:
        return self._count

    def clear(self) -> None:
        self._unread.clear()
        self._rows, self._count, self._limit = np.zeros((0, _TOTALS + TOTALS)), 0, self._capacity

    def _numbered(self, sites: tuple[str, ...], *rest: Any) -> np.ndarray:
        """Returns a number for each site's label, which is its key without the step."""
        with self._lock:
            return np.array([self._labels.setdefault((site, *rest), len(self._labels)) for site in sites])

    def add(self, step: int, labels: np.ndarray, size: CastSize, totals: Any, ends: Any = None) -> None:
        """Adds the casts of these `labels`, with a kernel's row for each. Experts have `ends`."""
        self._unread += [(step, labels, size, totals, ends)]
        self._count += labels.size
        if self._count > self._limit:
            with self._lock:
                self._merge_older_half()

    def _fetched(self) -> np.ndarray:
        """Returns all the rows, after fetching the unread ones. An expert with no tokens has none."""
        if unread := taken_from(self._unread):
            steps, labels, sizes, totals, ends = zip(*unread, strict=True)
            counts, cpu = list(map(len, labels)), torch.device("cpu")
            columns = np.repeat(np.array(sizes, float), counts, 0).T
            tokens, values, values_per_token, divisors, second_levels, runs = columns
            if stacks := [x for x in ends if x is not None]:
                stops = joined_on(cpu, stacks).numpy()
                starts = np.roll(stops, 1)
                starts[np.cumsum([0, *map(len, stacks[:-1])])] = 0
                tokens[np.repeat([x is not None for x in ends], counts)] = stops - starts
            numbers = joined_on(cpu, totals).numpy()
            with np.errstate(all="ignore"):
                numbers[:, SCALE] *= np.where(divisors, numbers[:, AMAX] / divisors, second_levels)
            sized = (
                np.repeat(steps, counts),
                np.concatenate(labels),
                tokens,
                values + values_per_token * (tokens + -tokens % runs),
            )
            self._rows = np.concatenate([self._rows, np.column_stack([*sized, numbers])[tokens > 0]])
            self._count = len(self._rows)
        return self._rows

    def _merge_older_half(self) -> None:
        steps = self._fetched()[:, _STEP]
        if len(steps) > self._limit / 2:  # otherwise most were of idle experts
            steps[steps < min(np.sort(steps)[len(steps) // 2] + 1, steps.max())] = EARLIER
            self._rows = _merged(self._rows)
        # A model whose single step passes the budget would otherwise be merged again at every cast.
        self._count, self._limit = len(self._rows), max(self._capacity, 1.25 * len(self._rows))

    def read(self, first_step: int = EARLIER) -> list[CastRecord]:
        """Returns a record for each key, from `first_step` on."""
        with self._lock:
            rows, labels = self._fetched(), list(self._labels)
            rows = _merged(rows[rows[:, _STEP] >= first_step])
        return _as_records(
            rows, ((step, *labels[label]) for step, label in rows[:, :_TOKENS].astype(int).tolist())
        )

    def backends(self) -> list[str]:
        """Returns the backends that have run a cast, in the order of their first."""
        return list(dict.fromkeys(label[-1] for label in list(self._labels)))


def row_of(record: CastRecord) -> dict[str, Any]:
    *totals, scale = record.totals.tolist()
    stats = QuantizeStats.from_totals(Totals(*totals), record.values)
    return {"tokens": record.tokens, "scale": scale, **vars(stats), "sqnr_db": stats.sqnr_db}


def table(rows: list[dict[str, Any]]) -> "pandas.DataFrame":
    import pandas

    return pandas.DataFrame(
        rows, columns=[*KEYS, "tokens", "scale", *QuantizeStats.__annotations__, "sqnr_db"]
    )
