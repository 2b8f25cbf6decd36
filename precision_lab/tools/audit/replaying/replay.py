"""Runs a tape again, rounding at chosen ops and nowhere else."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from precision_lab.core.common import torch_private
from precision_lab.core.common.trees import swap, tensors_in
from precision_lab.core.ops.casts.cast import cast
from ..recording import aten
from ..recording.precision import Precision, of_dtype
from ..recording.tape import Op, Ref, Storage
from .wide_ops import call_wide, has_plain_form

NOISE_LENGTH = 65_521  # a prime, so that it falls in step with no row


@cache
def _noise(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Returns uniform noise in ±1, twice over, so that a whole period can be sliced from any start."""
    once = np.random.default_rng(0).uniform(-1, 1, NOISE_LENGTH)
    return torch.from_numpy(np.tile(once, 2)).to(device, dtype)


def perturbed(x: torch.Tensor, roundoff: float, seed: int) -> torch.Tensor:
    """Returns a copy of a wide x, with each value moved by a random share of itself, up to `roundoff`."""
    if x.is_complex():
        return torch.view_as_complex(perturbed(torch.view_as_real(x.resolve_conj()), roundoff, seed))
    result = x.clone(memory_format=torch.contiguous_format)
    flat, start = result.view(-1), seed * 7919 % NOISE_LENGTH
    factors = 1 + roundoff * _noise(x.device, x.dtype)[start : start + min(len(flat), NOISE_LENGTH)]
    whole = len(flat) // NOISE_LENGTH * NOISE_LENGTH
    if whole:
        flat[:whole].view(-1, NOISE_LENGTH).mul_(factors)
    flat[whole:].mul_(factors[: len(flat) - whole])
    return result


def unrounded(x: torch.Tensor, roundoff: float, seed: int = 0) -> torch.Tensor:
    """Returns a tensor that x could have been rounded from. Short numbers and small integers stay exact."""
    moved = perturbed(x, roundoff, seed)
    if x.numel() > 1 << 16:  # data and weights, in which the search would take longer than it is worth
        return moved
    is_exact = (x.frexp().mantissa * 16 % 1 == 0) | ((x % 1 == 0) & (x.abs() <= 1 / roundoff))
    return x.where(is_exact, moved)


REFUSALS = RuntimeError, IndexError, ValueError, TypeError  # how a kernel declines a dtype or a shape


class Loss(Enum):
    """Which part of an op's real loss a replay keeps."""

    ALL = "all of it"
    RANGE = "only what is clipped, flushed or subnormal"
    TOO_LARGE = "only what is clipped or overflows"
    OUTSIDE_THE_KERNEL = "the rounding of its operands and results, with a wide accumulator"
    FLOAT32 = "none, but a rounding to float32"
    RANDOM = "none, but a random change of the same size"


@contextmanager
def undisturbed() -> Iterator[None]:
    """Shields replays from the caller's autocast and emulation."""
    with (
        torch_private.without_function_modes(),
        torch_private.without_autocast(),
        torch.enable_grad(),  # an LSTM kernel keeps its workspace only in this mode
        np.errstate(all="ignore"),
    ):
        yield


def _converted(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype.to_complex() if x.is_complex() else dtype)


def _wrapped(x: torch.Tensor, precision: Precision) -> torch.Tensor:
    """Returns x after the wrap-around of an integer dtype."""
    lowest, highest = precision.lowest, precision.highest
    if precision.bits == 64:
        if not x.is_floating_point():
            return x
        lowest, highest = float(lowest), float(highest)
    outside = (x <= lowest - 1) | (x >= highest + 1)
    return x.where(~outside, (x - lowest) % (highest - lowest + 1) + lowest)


def _out_of_range(exact: torch.Tensor, rounded: torch.Tensor, op: Op, too_small: bool) -> torch.Tensor:
    """Returns the rounded values where they left the range, and elsewhere the exact ones.

    Values that are flushed or subnormal count as out of range only if `too_small` is true.
    """
    assert op.precision
    precision, rounded, size = op.precision, rounded.to(exact.dtype), exact.abs()
    is_clamp = op.exact_form or (op.only_rounds and op.base in aten.CLAMPS)
    if is_clamp:  # all that it does is to limit the range
        large = rounded.abs() < size
        small = ~large
    elif op.only_rounds:  # its scale may be unknown, but an error of more than a whole step gives it away
        step = size * 2 * precision.roundoff if op.is_cast else size * 0.5
        wrong = (rounded - exact).abs() > step
        small = wrong & ((rounded == 0) | (rounded.abs() > size))
        large = wrong & ~small
    else:
        large, small = size > precision.highest, size < precision.min_normal
        small |= (rounded == 0) & (size.square() < precision.min_normal)  # a kernel may square them inside
    large = large | ~rounded.isfinite()
    return rounded.where(large | small if too_small else large, exact)


def _is_addend(op: Op, ref: Ref) -> bool:
    """Returns whether a product adds this operand, and does not multiply it."""
    return ref is op.args[2] if op.base == "convolution" else "add" in op.base and ref is op.args[0]


def _is_narrow_integer(ref: Ref) -> bool:
    return not ref.is_real and of_dtype(ref.dtype) is not None


@dataclass(eq=False)
class Replay:
    """One run of a tape, in memory of its own. The defaults give the float64 shadow."""

    ops: list[Op]
    losses: Mapping[Op, Loss] = field(default_factory=dict)  # the ops that round
    inputs: Mapping[Storage, Callable[[torch.Tensor], torch.Tensor]] = field(default_factory=dict)  # changed
    seed: int = 0  # of the random changes
    quick: bool = False  # float32 stands in for float64 where the call had 16 bits or fewer
    kept: Collection[Storage] = ()  # these can still be read at the end

    def __post_init__(self) -> None:
        self._memory: dict[Storage, torch.Tensor] = {}
        self._owned: set[Storage] = set()
        self.not_wide: list[Op] = []  # ops that have no float64 kernel

    def run(self, before: Callable[[Op], None] = lambda _: None) -> Iterator[Op]:
        """Yields each op once it has run, while its operands and results can still be read."""
        for op in self.ops:
            before(op)
            for ref in op.writes:
                self._own(ref.storage)
            for position, (ref, value) in enumerate(zip(op.targets, self._values(op), strict=True)):
                self._store(ref, torch.zeros_like(value) if position in op.noise else value)
            yield op
            for storage in op.frees:
                if storage not in self.kept:
                    self._memory.pop(storage, None)

    # Memory

    def read(self, ref: Ref) -> torch.Tensor:
        """Returns a view of the tensor's current values, in whatever dtype they are held."""
        flat = self._held(ref.storage)
        if flat is None:
            flat = self._own(ref.storage)
        if ref.dtype.is_complex:
            flat = torch.view_as_complex(flat.to(self._wide(flat.dtype))[: len(flat) // 2 * 2].view(-1, 2))
        view = flat.as_strided(ref.shape, ref.stride, ref.offset)
        return view.conj() if ref.conjugate else view

    def _held(self, storage: Storage) -> torch.Tensor | None:
        """Returns the storage's current values, or None if it has none yet."""
        if storage in self._memory or storage.initial is None:
            return self._memory.get(storage)
        if change := self.inputs.get(storage):
            self._memory[storage] = change(storage.initial.to(self._wide(storage.dtype)))
        return self._memory.get(storage, storage.initial)

    def _wide(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if self.quick and dtype.itemsize <= 2 else torch.float64

    def _own(self, storage: Storage) -> torch.Tensor:
        """Returns memory for the storage that may be written to, and is wide enough for any real number."""
        flat = self._held(storage)
        if storage.dtype.is_floating_point or storage.quantised:
            dtype = self._wide(storage.dtype)
        else:
            dtype = storage.dtype if flat is None else flat.dtype
        if flat is None:
            flat = torch.zeros(storage.numel, dtype=dtype, device=storage.device)
        elif storage not in self._owned:
            flat = flat.to(dtype, copy=True)
        self._memory[storage] = flat
        self._owned.add(storage)
        return flat

    def _store(self, ref: Ref, value: torch.Tensor) -> None:
        storage = ref.storage
        whole = value.numel() == storage.numel and value.stride() == ref.stride and not value.storage_offset()
        if whole and storage.initial is None and storage not in self._memory and not value.is_complex():
            self._memory[storage] = value.as_strided((storage.numel,), (1,))
            return
        flat = self._own(storage)
        has_outgrown_its_dtype = not ref.is_real and value.dtype != flat.dtype and value.itemsize == 8
        if has_outgrown_its_dtype:
            self._memory[storage] = flat.to(torch.promote_types(flat.dtype, value.dtype))
        self.read(ref).copy_(value)

    # Ops

    def _values(self, op: Op) -> list[torch.Tensor]:
        """Returns the op's results, or the nearest stand-in if it cannot be run so."""
        if op.opaque and op.saved:
            changes = [self.inputs.get(ref.storage) for ref in op.targets]
            return [change(x.double()) if change else x for x, change in zip(op.saved, changes, strict=True)]
        for compute in self._compute, self.as_called:
            try:
                values = compute(op)
            except REFUSALS:
                continue
            if [value.shape for value in values] == [ref.shape for ref in op.targets]:
                if compute == self.as_called:
                    self.not_wide.append(op)
                return values
        # The data has taken another turn, such as a mask that selects more. Follow the real run.
        if op.saved:
            return op.saved
        self.not_wide.append(op)
        return [
            torch.full(ref.shape, torch.nan if ref.is_real else 0, device=ref.storage.device)
            for ref in op.targets
        ]

    def _call(
        self, op: Op, convert: Callable[[Ref, torch.Tensor], torch.Tensor], call: Any
    ) -> list[torch.Tensor]:
        """Returns the op's targets from `call(args, kwargs)`, with each operand passed through `convert`."""
        operands = {id(ref): convert(ref, self.read(ref)) for ref in op.reads}
        args, *values = swap([op.args, *op.kwargs.values()], Ref, lambda ref: operands[id(ref)])
        returned = tensors_in(call(args, dict(zip(op.kwargs, values, strict=True))))
        outputs = [x for x, ref in zip(returned, op.outputs, strict=False) if ref]
        if len(returned) < len(op.outputs) and has_plain_form(op.function):
            scratch = filter(None, op.outputs[len(returned) :])
            outputs += [torch.zeros(ref.shape, dtype=ref.dtype, device=ref.storage.device) for ref in scratch]
        return [*(operands[id(ref)] for ref in op.writes), *outputs]

    def as_called(self, op: Op) -> list[torch.Tensor]:
        """Returns the op's results from its real kernel."""

        def convert(ref: Ref, x: torch.Tensor) -> torch.Tensor:
            # A step that only rounds or limits sees the exact value, so that it alone is measured.
            wide = (op.only_rounds or op.exact_form) and op.base not in aten.OWN_KERNELS and ref.is_real
            return x.to(torch.float64 if wide else ref.dtype, copy=ref in op.writes)

        return self._call(op, convert, lambda args, kwargs: op.function(*args, **kwargs))[: len(op.targets)]

    def widely(self, op: Op, rounded_operands: bool = False) -> list[torch.Tensor]:
        """Returns the op's results in wide arithmetic. `rounded_operands` first rounds each to its dtype."""
        real = [ref for ref in (*op.targets, *op.reads) if ref.is_real]
        wide = self._wide(real[0].storage.dtype) if real else torch.float64
        result = op.targets[0]
        if op.only_rounds:
            x = self.read(op.operands[0]).to(wide, copy=True)
            x = x.view(result.shape) if x.numel() == result.shape.numel() else x.expand(result.shape)
            return [x, *(torch.ones_like(x, dtype=torch.bool) for _ in op.targets[1:])]  # nothing is clipped
        if _is_narrow_integer(result) or (op.precision and op.precision.wraps and not result.is_real):
            return self._without_wrapping(op, wide)
        arithmetic = result.is_real and aten.promotes(op.function, op.base)
        has_one_source = sum(ref.is_real for ref in op.reads) == 1
        only_moves = op.base in aten.MOVES and has_one_source and not (op.writes or arithmetic)

        def convert(ref: Ref, x: torch.Tensor) -> torch.Tensor:
            promoted = arithmetic and ref.dtype != torch.bool
            if only_moves or not (ref.is_real or promoted):
                return x
            if rounded_operands and op.narrowed_to and ref.is_real and not _is_addend(op, ref):
                x = cast(x, op.narrowed_to)
            return _converted(x.to(ref.dtype) if rounded_operands else x, wide)

        dtype = None
        if result.is_real:
            dtype = wide.to_complex() if result.dtype.is_complex else wide
        function = op.exact_form or op.function
        return self._call(op, convert, lambda args, kwargs: call_wide(function, args, kwargs, dtype))

    def _without_wrapping(self, op: Op, wide: torch.dtype) -> list[torch.Tensor]:
        """Returns an integer op's results, computed in a dtype with room for them.

        They go back to their own dtype if they fit it, since other kernels may require that.
        """
        dtype = op.targets[0].dtype
        if op.base in aten.BITWISE - aten.PACKING:
            return self.as_called(op)
        roomy = torch.float64 if dtype == torch.int64 else torch.int64

        def convert(ref: Ref, x: torch.Tensor) -> torch.Tensor:
            if ref.is_real:
                return _converted(x, wide)
            return x.to(roomy) if ref.dtype == dtype or _is_narrow_integer(ref) else x

        values = self._call(op, convert, lambda args, kwargs: call_wide(op.function, args, kwargs, roomy))
        first, *others = values
        if roomy == torch.float64:
            fits = not (first.abs() >= 2.0**63).any()
        elif op.base in aten.PACKING:  # the sign bit holds data like any other
            fits = not (first.abs() >> 8 * dtype.itemsize).any()
        else:
            fits = torch.equal(first, first.to(dtype).to(first.dtype))
        if op.modular and not fits:  # the wrap is taken as meant, which no replay can confirm
            self.not_wide.append(op)
        elif not fits:
            return values
        return self.as_called(op) if roomy == torch.float64 else [first.to(dtype), *others]

    def _compute(self, op: Op) -> list[torch.Tensor]:
        """Returns the op's results with the loss that this replay gives it, if any."""
        loss, precision = self.losses.get(op), op.precision
        if loss is None or precision is None:
            return self.widely(op)
        if loss == Loss.FLOAT32:
            return [x.float() if x.is_floating_point() else x for x in self.widely(op)]
        if precision.wraps:
            return [_wrapped(x, precision) if loss != Loss.RANDOM else x for x in self.widely(op)]
        if loss == Loss.RANDOM and not precision.quantises:
            moved = partial(perturbed, roundoff=precision.roundoff, seed=self.seed + op.index)
            pairs = zip(self.widely(op), op.targets, strict=True)
            return [moved(x) if ref.is_real and not op.exact_form else x for x, ref in pairs]
        range_only = loss in (Loss.RANGE, Loss.TOO_LARGE)
        if op.narrowed_to and not range_only:  # the flag may be off again by now
            return [x.float() for x in self.widely(op, rounded_operands=True)]
        if op.only_rounds or op.exact_form or (op.rounds_inside and loss != Loss.OUTSIDE_THE_KERNEL):
            rounded = self.as_called(op)
            exact = self.widely(op) if range_only else rounded
        else:
            exact = self.widely(op, rounded_operands=loss == Loss.OUTSIDE_THE_KERNEL)
            rounded = [x.to(ref.dtype) for x, ref in zip(exact, op.targets, strict=True)]
            if op.fits:  # what is too large now was held back by a clamp that this replay leaves out
                rounded = [exact[0].where(exact[0].abs() > precision.highest, rounded[0].to(exact[0].dtype))]
        if not range_only:
            return rounded
        return [
            _out_of_range(x, y, op, too_small=loss == Loss.RANGE) if x.is_floating_point() else x
            for x, y in zip(exact, rounded, strict=True)
        ]
