"""One call as a list of aten ops over storages, which can be run again at another precision."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from precision_lab.core.formats import Format
from . import aten
from .precision import Precision
from .source_locations import SourceLocation


@dataclass(eq=False)
class Storage:
    """Memory, seen as one dtype. Complex numbers are pairs of reals."""

    dtype: torch.dtype
    numel: int
    device: torch.device
    initial: torch.Tensor | None = None  # what it held when first seen, unless an op made it
    live: torch.Tensor | None = None  # the real memory, if it is state that outlasts the call
    name: str = ""
    role: str = "input"  # or "parameter", "buffer" or "temporary"
    writer: "Op | None" = None
    quantised: bool = False  # integers that stand for scaled reals


@dataclass(eq=False, slots=True)
class Ref:
    """A view of a storage, at the time when `writer` was the last op to write there."""

    storage: Storage
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    writer: "Op | None"
    conjugate: bool = False

    @property
    def is_real(self) -> bool:
        """Whether it holds real numbers, as floats or as a quantiser's integer codes."""
        return self.storage.dtype.is_floating_point or self.storage.quantised


@dataclass(eq=False, slots=True)
class Op:
    """One aten op of the recorded call."""

    name: str  # without "aten."
    function: Callable[..., Any]
    args: Any  # with a Ref for each tensor
    kwargs: dict[str, Any]
    reads: list[Ref]
    writes: list[Ref]  # those reads that it changes in place
    outputs: list[Ref | None]  # for each returned tensor; None if it is a view of an operand
    location: SourceLocation
    index: int = 0  # on the tape
    samples: list[torch.Tensor] = field(default_factory=list)  # of each target, in the call itself
    saved: list[torch.Tensor] | None = None  # the actual targets, for a replay that cannot compute them
    opaque: bool = False  # a replay takes its saved results, as it cannot compute them
    chosen: torch.Tensor | None = None  # what a top-k or an argmax really chose
    precision: Precision | None = None  # what it rounds to
    only_rounds: bool = False  # in exact arithmetic it would return its first operand
    exact_form: Callable[..., Any] | None = None  # a clamp without the bounds that only a format needs
    fits: bool = False  # a cast to 8 bits or to integers, whose actual operand was within the range
    noise: tuple[int, ...] = ()  # its targets that are zero but for rounding, and stay zero in replays
    stochastic: bool = False  # it rounds up or down at random, or prepares that
    modular: bool = False  # integer arithmetic that is meant to wrap
    rounds_inside: bool = False  # its kernel loses more than one rounding of the result would
    narrowed_to: Format | None = None  # what a float32 product's kernel rounded its operands to
    frees: list[Storage] = field(default_factory=list)  # no later op uses these
    users: "list[Op]" = field(default_factory=list)  # the ops that read its results
    targets: list[Ref] = field(init=False)  # the tensors that it changes in place, then those that it makes
    base: str = field(init=False)  # the name that its in-place and foreach variants share
    is_cast: bool = field(init=False)

    def __post_init__(self) -> None:
        self.targets = [*self.writes, *filter(None, self.outputs)]
        self.base = aten.base_name(self.name)
        self.is_cast = self.base in aten.CASTS

    @property
    def full_name(self) -> str:
        """The name that a report shows, such as "aten.mm"."""
        return f"{'precision_lab' if self.name in aten.OWN_KERNELS else 'aten'}.{self.name}"

    @property
    def operands(self) -> list[Ref]:
        """The reads whose values matter."""
        if self.base == "copy":
            return self.reads[1:]
        return self.reads[:1] if self.is_cast else self.reads

    @property
    def origin(self) -> tuple[Any, ...]:
        """A key that is equal for the ops that one piece of code runs, in whichever module."""
        return self.name, self.location._replace(module="")

    def parents(self) -> "Iterator[Op]":
        """Returns the ops that wrote its operands."""
        return (ref.writer for ref in self.operands if ref.writer)


@dataclass(eq=False)
class Result:
    """A value that the caller may care about, and what it really was."""

    name: str
    role: str  # "returned", "gradient", "state", "table", "read" or "decision" (by Python), or "lost"
    ref: Ref
    actual: torch.Tensor
    owner: Storage | None = None  # the tensor whose gradient it is


def reach(start: Iterable[Op], step: Callable[[Op], Iterable[Op]], depth: int | None = None) -> dict[Op, int]:
    """Returns the ops within `depth` steps of `start`, with their distances. `step` gives the next ops."""
    distances, distance = dict.fromkeys(start, 0), 0
    frontier = list(distances)
    while frontier and distance != depth:
        distance += 1
        frontier = list({new: None for op in frontier for new in step(op) if new not in distances})
        distances |= dict.fromkeys(frontier, distance)
    return distances


def upstream(start: Iterable[Op], depth: int | None = None) -> dict[Op, int]:
    """Returns these ops and the ops that they depend on, with their distances."""
    return reach(start, lambda op: (ref.writer for ref in op.reads if ref.writer), depth)


def history_of(ref: Ref, depth: int | None = None) -> dict[Op, int]:
    """Returns the op that wrote this tensor and the ops upstream of it. An input has none."""
    return upstream([ref.writer], depth) if ref.writer else {}


def downstream(start: Iterable[Op], depth: int | None = None) -> dict[Op, int]:
    """Returns these ops and the ops that depend on them, with their distances."""
    return reach(start, lambda op: op.users, depth)


def consumers(op: Op) -> list[Op]:
    """Returns the ops that compute with its result, looking through casts and moves."""
    reached = reach(op.users, lambda user: user.users if user.base in aten.CARRIERS else ())
    return [user for user in reached if user.base not in aten.CARRIERS]


def producer(ref: Ref) -> Op | None:
    """Returns the op that computed these values, looking through casts and moves."""
    while ref.writer and ref.writer.base in aten.CARRIERS and ref.writer.operands:
        reals = [operand for operand in ref.writer.operands if operand.is_real]
        ref = (reals or ref.writer.operands)[0]
    return ref.writer


def as_number(value: Any) -> float | None:
    """Returns the number that an op's argument held in the call, or None if it is not a single number."""
    if isinstance(value, Ref):
        storage, writer = value.storage, value.writer
        if storage.numel != 1 or value.dtype.is_complex:
            return None
        held = writer.samples[0] if writer and len(writer.samples) == 1 else storage.initial
        return float(held) if held is not None and held.numel() == 1 else None
    return float(value) if isinstance(value, int | float) else None


def choices(op: Op, indices: torch.Tensor) -> torch.Tensor:
    """Returns the indices that a top-k or an argmax chose, as one sorted row for each choice."""
    if op.base != "topk" or not indices.dim():
        return indices.reshape(-1, 1).clone()
    rows = indices.movedim(op.args[2] if len(op.args) > 2 else -1, -1)
    return rows.reshape(rows.shape[:-1].numel(), rows.shape[-1]).sort(-1).values


def is_product(op: Op) -> bool:
    """Returns whether the op is a matrix product. An outer product, like positions × frequencies, is not."""
    if op.base in aten.LAYERS or "scaled_dot" in op.base:
        return True
    matrices = [ref for ref in op.reads if ref.is_real]
    return op.base in aten.PRODUCTS and len(matrices) > 1 and matrices[-2].shape[-1:].numel() > 1


def coarsest_roundoff(ops: Iterable[Op]) -> float:
    return max((op.precision.roundoff for op in ops if op.precision), default=0.0)
