"""What a call produces, and how wrong each of those results is."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from statistics import median_low

import numpy as np
import torch

from precision_lab.core.common.display import number
from .. import thresholds
from ..recording import aten
from ..recording.source_locations import layer_pattern
from ..recording.tape import Op, Ref, Result, Storage, producer
from ..recording.tensors import is_level, numbers, plain, sample_positions
from .error_measures import (
    distance,
    error_text,
    lost_variation,
    mask_entries,
    merged_share,
    typical_error,
    weighted_rms,
)

_CARRY_A_VALUE = aten.ADDITIONS | aten.CASTS | aten.SCALINGS | {"clone"}


def _carried(op: Op, ref: Ref, lengths: dict[Op | None, int]) -> Ref | None:
    """Returns the operand that an update passes on, slightly changed."""
    if op.opaque or not (op.base in _CARRY_A_VALUE or op.name == "addmm_"):
        return None
    operands = [read for read in op.operands if read.is_real]
    own = [read for read in operands if read.storage is ref.storage]
    alike = own or [read for read in operands if read.shape.numel() == ref.shape.numel()]
    return max(alike, key=lambda read: lengths.get(read.writer, 0), default=None)


def _chain_lengths(ops: list[Op]) -> dict[Op | None, int]:
    """Returns for each op the number of additions that its result has been carried through."""
    lengths: dict[Op | None, int] = {}
    for op in ops:
        if carried := _carried(op, op.targets[0], lengths):
            lengths[op] = lengths.get(carried.writer, 0) + (op.base in aten.ADDITIONS)
    return lengths


def _running_value(result: Result, lengths: dict[Op | None, int]) -> tuple[Ref, list[Op]] | None:
    """Returns the value that this result started from, and the ops that changed it, in order.

    Returns None unless the result is state that was updated, or the end of a loop of additions.
    """
    steps: list[tuple[Op, Ref]] = []  # from the last op back, each with the value before it
    ref = result.ref
    while ref.writer and (carried := _carried(ref.writer, ref, lengths)):
        steps.append((ref.writer, carried))
        ref = carried
    narrowest = min([result.ref.dtype.itemsize] + [start.dtype.itemsize for _, start in steps])
    while steps and steps[-1][1].dtype.itemsize > narrowest:  # a copy of a master weight is not the weight
        steps.pop()
    if not steps:
        return None
    chain, start = [op for op, _ in reversed(steps)], steps[-1][1]
    in_place = start.storage is result.ref.storage
    is_state = result.role == "state" and (in_place or start.storage.name == result.name)
    additions_by_line = Counter(op.location.file_and_line for op in chain if op.base in aten.ADDITIONS)
    is_loop = max(additions_by_line.values(), default=0) >= 3
    if not (is_state or is_loop) or _is_compensated(chain, start):
        return None
    if in_place:
        start = replace(result.ref, writer=start.writer, conjugate=False)
    return (start, chain) if start.shape.numel() == result.ref.shape.numel() else None


def _is_compensated(chain: list[Op], start: Ref) -> bool:
    """Returns whether the sum uses Kahan's method, which feeds back in what each addition lost.

    The method shows in a subtraction of the old value from the new one.
    """
    members, held = set(chain), {start.storage} | {ref.storage for op in chain for ref in op.targets}

    def is_version(ref: Ref) -> bool:
        """Returns whether this is the running value at some step, or a copy of it."""
        if ref.storage in held:
            return True
        op = ref.writer
        return bool(op and op.base in aten.CARRIERS and op.operands and is_version(op.operands[0]))

    readers = {user for op in chain for near in (op, *op.users) for user in near.users} - members
    differences = [op for op in readers if op.base == "sub" and sum(map(is_version, op.operands)) > 1]
    return any(op.users or op.targets[0].storage.live is not None for op in differences)


JUDGED_WHOLE = 1 << 14  # a tensor with more values is judged on a sample and on its extremes
EXTREMES = 256


def _extremes(x: torch.Tensor) -> torch.Tensor:
    """Returns the positions of the largest magnitudes, at most one from each run of values.

    Taking them from runs avoids a search of all of x, which is slow.
    """
    length = min(len(x) // EXTREMES, 1024)
    runs = x[: len(x) // length * length].view(-1, length)
    worst = torch.maximum(runs.amax(1), -runs.amin(1)).topk(EXTREMES).indices
    last = x[-length:].abs().argmax(0, keepdim=True) + len(x) - length
    return torch.cat([worst * length + runs[worst].abs().argmax(1), last])


@dataclass(eq=False)
class OutcomeTensor:
    """One tensor of an outcome."""

    name: str
    ref: Ref
    actual: torch.Tensor  # what the call computed
    start: Ref | None = None  # of a running value, before `chain` changed it
    chain: list[Op] = field(default_factory=list)
    owner: Storage | None = None  # the tensor whose gradient it is
    positions: torch.Tensor | None = None  # of the entries that are judged; None for all
    # How many entries each of those stands for.
    weights: np.ndarray = field(default_factory=lambda: np.ones(0))

    @property
    def is_wide_weight(self) -> bool:
        """Whether it is a parameter in fp32, where some update of some parameter is always too small."""
        return self.ref.dtype.itemsize > 2 and self.ref.storage.role == "parameter"

    def choose_positions(self, exact: torch.Tensor) -> None:
        """Picks the entries to judge: all of a small tensor, or a sample and the extremes of a large one."""
        actual = plain(self.actual)
        if actual.numel() <= JUDGED_WHOLE:
            self.weights = np.ones(actual.numel())
            return
        count = actual.numel()
        chosen = [sample_positions(count, max(JUDGED_WHOLE // 2, count >> 10), actual.device)]
        if not self.chain:
            size = plain(exact).to(torch.float32, copy=True).flatten()
            chosen += _extremes(size), _extremes(size.sub_(actual.flatten()))
        self.positions = torch.cat(chosen)
        self.weights = np.ones(len(self.positions))
        self.weights[: len(chosen[0])] = count / len(chosen[0])

    def lines(self) -> list[np.ndarray]:
        """Returns three labels for each judged entry: one that all share, its row, and its column."""
        flat = np.arange(len(self.weights)) if self.positions is None else self.positions.cpu().numpy()
        return [0 * flat, *np.divmod(flat, plain(self.actual).shape[-1:].numel())]

    def values(self, x: torch.Tensor) -> np.ndarray:
        """Returns the judged entries of x, in float64."""
        return numbers(x if self.positions is None else plain(x).take(self.positions))


Values = dict[OutcomeTensor, np.ndarray]  # the judged entries of each tensor


@dataclass(eq=False)
class Outcome:
    """A result, or the same result of every layer.

    An "update" is the change of a running value, and a "variation" is how a result's entries differ.
    """

    name: str
    role: str
    parts: list[OutcomeTensor] = field(default_factory=list)
    exact: np.ndarray = field(default_factory=lambda: np.ones(0))
    floor: float = 0.0  # if its rms is smaller, errors are relative to this instead
    in_nats: bool = False  # it holds log-probabilities, whose absolute error is what counts
    tolerance: float | None = None  # the caller's

    def limit(self, roundoff: float = 0.0) -> float:
        """Returns the smallest error for which a site with this unit roundoff can be at fault."""
        if self.role == "decision":  # the code may have reacted well to it
            return math.inf
        if self.tolerance is not None:
            return self.tolerance
        harm = thresholds.ROUNDOFFS * roundoff
        # Storing a log-probability of −10 already costs several roundoffs of the probability.
        if self.in_nats:
            harm = min(thresholds.FAULTY_ROUNDOFFS * roundoff, thresholds.COARSE)
        return thresholds.NOTICEABLE_FOR.get(self.role, max(thresholds.NOTICEABLE, harm))

    def times_the_limit(self, error: float, roundoff: float = 0.0) -> float:
        """Returns the error as a multiple of the limit, by which outcomes are ranked."""
        return min(error, 1e6) / self.limit(roundoff)

    def error_text(self, error: float) -> str:
        return f"{number(error, 2)} nats" if self.in_nats and math.isfinite(error) else error_text(error)

    @property
    def weights(self) -> np.ndarray:
        return np.concatenate([part.weights for part in self.parts])

    @property
    def writers(self) -> list[Op]:
        return [part.ref.writer for part in self.parts if part.ref.writer]

    def rms(self, values: np.ndarray) -> float:
        return weighted_rms(np.where(np.isfinite(values), values, 0), self.weights / self.weights.sum())

    def error(self, got: np.ndarray) -> float:
        """Returns the error of `got` against the exact values. A new NaN or infinity makes it infinite."""
        exact, weights = self.exact, self.weights
        if not self.parts[0].ref.is_real:
            return math.sqrt(np.average(got != exact, weights=weights))  # like an L2 error
        if (~np.isfinite(got) & (got != exact) & ~np.isnan(exact)).any():
            return math.inf
        judged = np.isfinite(exact) & ~(mask_entries(exact) & np.isclose(got, exact, rtol=0.01))
        if not judged.any() or not (got != exact)[judged].any():
            return 0.0
        if self.role == "variation":
            return max(
                lost_variation(got[judged], exact[judged], line[judged]) for line in self.parts[0].lines()
            )
        got, exact, weights = got[judged], exact[judged], weights[judged] / weights[judged].sum()
        # Only the part along the exact change counts, so that unbiased noise passes.
        if self.role == "update":
            direction = exact / (abs(exact).max() or 1)
            if not direction.any():
                return 0.0
            return abs(1 - float((weights * direction) @ got / ((weights * direction) @ exact)))
        if self.in_nats:
            return max(weighted_rms(got - exact, weights), distance(got, exact, weights, self.floor))
        typical = 0 if self.role == "gradient" else typical_error(got, exact) * thresholds.TYPICAL_WEIGHT
        return float(max(distance(got, exact, weights, self.floor), typical, merged_share(got, exact)))


def _behind_token_losses(op: Op | None) -> Op | None:
    """Returns the op itself, or for a loss with a value for each token, the op that the loss picks from."""
    while op and op.base == "nll_loss_forward" and op.targets[0].shape:
        op = producer(op.reads[0])
    return op


def _subtracted(op: Op | None) -> list[Op | None]:
    """Returns the producers of the two tensors of a subtraction, and an empty list for any other op."""
    if op is None or op.base != "sub" or len(op.operands) != 2:
        return []
    return [producer(ref) for ref in op.operands]


def _gives_log_probabilities(op: Op | None) -> bool:
    op = _behind_token_losses(op)
    if op and op.base == "log_softmax":
        return True
    sides = _subtracted(op)
    return bool(sides and sides[1] and sides[1].base == "logsumexp")


def _compares_log_probabilities(op: Op | None) -> bool:
    sides = _subtracted(_behind_token_losses(op))
    return bool(sides) and all(map(_gives_log_probabilities, sides))


def find_outcomes(results: list[Result], ops: list[Op], tolerance: float | None) -> list[Outcome]:
    """Returns the results grouped over layers, and an "update" outcome for each running value."""
    outcomes: dict[tuple[str, str, bool], Outcome] = {}
    lengths, seen = _chain_lengths(ops), set()

    def add(name: str, role: str, part: OutcomeTensor) -> None:
        key = name, role, part.ref.is_real
        outcome = outcomes.setdefault(key, Outcome(name, role, tolerance=tolerance))
        outcome.parts.append(part)
        if role == "update" or not part.ref.is_real:
            return
        op = producer(part.ref)
        if _gives_log_probabilities(op):
            outcome.in_nats, outcome.floor = True, 0.0
        elif _compares_log_probabilities(op):  # the difference should be 0, so it has no relative error
            outcome.in_nats, outcome.floor = True, math.inf

    for result in results:
        key = result.ref.storage, result.ref.writer, result.ref.shape.numel(), result.ref.offset
        if not result.actual.numel():
            continue
        if key not in seen:
            part = OutcomeTensor(result.name, result.ref, result.actual, owner=result.owner)
            add(layer_pattern(result.name), result.role, part)
        may_run = result.ref.dtype.is_floating_point and (key not in seen or result.role == "state")
        if may_run and (running := _running_value(result, lengths)):
            part = OutcomeTensor(f"the change in {result.name}", result.ref, result.actual, *running)
            add(
                "the change in the parameters" if part.is_wide_weight else layer_pattern(part.name),
                "update",
                part,
            )
        seen.add(key)
    return list(outcomes.values())


def singled_out(outcome: Outcome, actual: Values, exact: Values, is_cheap: bool) -> list[Outcome]:
    """Returns the outcome, with each layer that is far more wrong than most as an outcome of its own."""

    def of(parts: list[OutcomeTensor], name: str) -> Outcome:
        return replace(outcome, name=name, parts=parts, exact=np.concatenate([exact[part] for part in parts]))

    whole, names = of(outcome.parts, outcome.name), [part.name for part in outcome.parts]
    if len(set(names)) == 1:
        return [of(outcome.parts, names[0])]
    pooled = whole.error(np.concatenate([actual[part] for part in whole.parts]))
    # Some layer of a healthy large model is always grossly off, and would start the long search.
    is_ordinary = not is_cheap and outcome.role != "update" and pooled < thresholds.GROSS
    if is_ordinary or (outcome.parts[0].is_wide_weight and pooled < whole.limit()):
        return [whole]
    errors = {part: of([part], part.name).error(actual[part]) for part in outcome.parts}
    bar = max(outcome.limit(), thresholds.STANDS_OUT * median_low(errors.values()))
    wrong = dict.fromkeys(part.name for part, error in errors.items() if error > bar)
    alone = [of([part for part in errors if part.name == name], name) for name in wrong]
    rest = [part for part in errors if part.name not in wrong]
    return [*alone, of(rest, outcome.name)] if rest else alone


def collapsed(outcomes: list[Outcome], actual: Values, exact: Values, no_signal: set[Op]) -> list[Outcome]:
    """Returns a "variation" outcome for each result that is near its exact values, but has lost their spread.

    A running value is judged by its change instead, and what comes from `no_signal` has no spread to lose.
    """
    running = {part.ref for outcome in outcomes for part in outcome.parts if part.chain}
    variations = []
    for outcome in outcomes:
        if outcome.role not in ("returned", "read", "state") or outcome.in_nats:
            continue
        for part in outcome.parts:
            if not part.ref.is_real or part.ref in running or part.ref.storage.role == "parameter":
                continue
            if part.ref.writer in no_signal:
                continue
            op = producer(part.ref)
            if op and op.base in ("softmax", "sigmoid", "tanh") and not is_level(torch.tensor(exact[part])):
                continue  # some of its entries are meant to saturate
            whole = replace(outcome, parts=[part], exact=exact[part])
            variation = replace(whole, name=f"the variation in {part.name}", role="variation")
            is_near = whole.error(actual[part]) < thresholds.LARGEST_CLEAN
            if is_near and variation.error(actual[part]) >= thresholds.NOTICEABLE_FOR["variation"]:
                variations.append(variation)
    return variations
