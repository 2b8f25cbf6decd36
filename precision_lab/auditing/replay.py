"""Runs a tape again, rounding at chosen ops and nowhere else."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..formats import FP32
from . import aten
from .tape import Op, Ref, Storage, swap, tensors_in


@dataclass
class Setting:
    """With no narrow op, a replay is the float64 shadow."""

    narrow: Collection[Op] = ()
    range_only: bool = False  # round only the values that are clipped, flushed or subnormal
    initial: Mapping[Storage, torch.Tensor] = field(default_factory=dict)
    quick: bool = False  # float32 stands in for float64 where the call had 16 bits or fewer


def last_uses(ops: list[Op]) -> dict[Op, list[Storage]]:
    last = {ref.storage: op for op in ops for ref in (*op.reads, *op.targets)}
    dying: dict[Op, list[Storage]] = {}
    for storage, op in last.items():
        dying.setdefault(op, []).append(storage)
    return dying


def _converted(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype.to_complex() if x.is_complex() else dtype)


def _within_range(exact: torch.Tensor, rounded: torch.Tensor, op: Op) -> torch.Tensor:
    assert op.format
    rounded, size = rounded.to(exact.dtype), exact.abs()
    if op.only_rounds and op.base in aten.CLAMPS:
        return rounded
    if op.only_rounds:  # its scale is unknown, but an error of more than a whole step gives it away
        outside = (rounded - exact).abs() > size * (
            op.format.eps if op.is_cast and op.reads[0].is_real else 0.5
        )
        outside &= ((rounded - exact).abs() >= 1) | (size < 1) if op.format.name.startswith("int") else True
    else:
        outside = (size > op.format.max) | ((size < op.format.min_normal) & (size > 0))
    return rounded.where(outside | ~rounded.isfinite(), exact)


class Replay:
    def __init__(self, ops: list[Op], dying: dict[Op, list[Storage]], setting: Setting) -> None:
        self._ops, self._dying, self._setting = ops, dying, setting
        self._memory: dict[Storage, torch.Tensor] = {}
        self._owned: set[Storage] = set()
        self.not_wide: list[Op] = []  # ops that have no float64 kernel

    def run(self, before: Callable[[Op], None] = lambda _: None) -> Iterator[Op]:
        """Yields each op once it has run, while its operands and results can still be read."""
        for op in self._ops:
            before(op)
            for ref in op.writes:
                self._own(ref.storage)
            for ref, value in zip(op.targets, self._values(op), strict=True):
                self._store(ref, value)
            yield op
            for storage in self._dying.get(op, ()):
                self._memory.pop(storage, None)

    def read(self, ref: Ref) -> torch.Tensor:
        """A view, in whatever dtype the values are held."""
        storage = ref.storage
        flat = self._memory.get(storage, self._setting.initial.get(storage, storage.initial))
        if flat is None:
            flat = self._own(storage)
        if ref.dtype.is_complex:
            flat = torch.view_as_complex(flat.to(self._wide(flat.dtype))[: len(flat) // 2 * 2].view(-1, 2))
        view = flat.as_strided(ref.shape, ref.stride, ref.offset)
        return view.conj() if ref.conjugate else view

    def _wide(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if self._setting.quick and dtype.itemsize <= 2 else torch.float64

    def _own(self, storage: Storage) -> torch.Tensor:
        """Memory that may be written to, and is wide enough for anything."""
        dtype = (
            self._wide(storage.dtype)
            if storage.dtype.is_floating_point or storage.quantised
            else storage.dtype
        )
        flat = self._memory.get(storage, self._setting.initial.get(storage, storage.initial))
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
        else:
            self._own(storage)
            self.read(ref).copy_(value)

    def _values(self, op: Op) -> list[torch.Tensor]:
        if op.opaque and op.saved:
            return op.saved
        for compute in self._compute, self._compute_as_called:
            try:
                values = compute(op)
            except (RuntimeError, IndexError):
                continue
            if [value.shape for value in values] == [ref.shape for ref in op.targets]:
                if compute == self._compute_as_called:
                    self.not_wide.append(op)
                return values
        # The data has taken another turn, such as a mask that selects more. Follow the real run.
        self.not_wide += [op] * (op.saved is None)
        return op.saved or [
            torch.full(ref.shape, torch.nan if ref.is_real else 0, device=ref.storage.device)
            for ref in op.targets
        ]

    def _call(
        self, op: Op, convert: Callable[[Ref, torch.Tensor], torch.Tensor], call: Any
    ) -> list[torch.Tensor]:
        operands = {id(ref): convert(ref, self.read(ref)) for ref in op.reads}
        args, *values = swap([op.args, *op.kwargs.values()], Ref, lambda ref: operands[id(ref)])
        returned = tensors_in(call(args, dict(zip(op.kwargs, values, strict=True))))
        made = [x for x, ref in zip(returned, op.outputs, strict=False) if ref]
        return [*(operands[id(ref)] for ref in op.writes), *made]

    def _compute_as_called(self, op: Op) -> list[torch.Tensor]:
        def convert(ref: Ref, x: torch.Tensor) -> torch.Tensor:
            # A quantiser's step sees the exact value, so that it alone is measured.
            wide = op.only_rounds and op.base not in aten.OWN_KERNELS and ref.is_real
            return x.to(torch.float64 if wide else ref.dtype, copy=ref in op.writes)

        return self._call(op, convert, lambda args, kwargs: op.function(*args, **kwargs))[: len(op.targets)]

    def _compute_wide(self, op: Op) -> list[torch.Tensor]:
        real = [ref for ref in (*op.targets, *op.reads) if ref.is_real]
        wide = self._wide(real[0].storage.dtype if real else torch.float64)
        if op.only_rounds:
            unclipped = [torch.ones_like(self.read(op.operands[0]), dtype=torch.bool) for _ in op.targets[1:]]
            return [self.read(op.operands[0]).to(wide, copy=True), *unclipped]
        result = op.targets[0]
        arithmetic = result.is_real and aten.promotes(op.function, op.base)
        only_moves = (
            op.base in aten.MOVES
            and sum(ref.is_real for ref in op.reads) == 1
            and not (op.writes or arithmetic)
        )

        def convert(ref: Ref, x: torch.Tensor) -> torch.Tensor:
            promoted = arithmetic and ref.dtype != torch.bool
            return _converted(x, wide) if (ref.is_real or promoted) and not only_moves else x

        dtype = (wide.to_complex() if result.dtype.is_complex else wide) if result.is_real else None
        return self._call(op, convert, lambda args, kwargs: aten.call_wide(op.function, args, kwargs, dtype))

    def _compute(self, op: Op) -> list[torch.Tensor]:
        if op not in self._setting.narrow:
            return self._compute_wide(op)
        range_only = self._setting.range_only
        sums_narrow = op.base in ("sum", "mean") and op.format == FP32  # the other dtypes sum in float32
        if (
            op.only_rounds
            or sums_narrow
            or rounds_an_integer(op)
            or not aten.rounds_once(op.function, op.base)
        ):
            rounded = self._compute_as_called(op)
            exact = self._compute_wide(op) if range_only else rounded
        else:
            exact = self._compute_wide(op)
            rounded = [x.to(ref.dtype) for x, ref in zip(exact, op.targets, strict=True)]
        if not range_only:
            return rounded
        return [
            _within_range(x, y, op) if x.is_floating_point() else x
            for x, y in zip(exact, rounded, strict=True)
        ]


def rounds_an_integer(op: Op) -> bool:
    """Type promotion rounds an integer operand to the float's dtype before the arithmetic."""
    return aten.promotes(op.function, op.base) and any(
        ref.dtype.itemsize > 1 and not ref.is_real for ref in op.reads
    )
