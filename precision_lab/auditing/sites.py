"""The places where a tape rounds. The repeats of one op over layers and steps are one site."""

from dataclasses import dataclass, field

import torch

from ..formats import Format, get_format
from . import aten
from .places import pattern
from .replay import rounds_an_integer
from .tape import Op, consumers, reach

_BYTES = torch.int8, torch.uint8


@dataclass(eq=False)
class Site:
    ops: list[Op] = field(default_factory=list)

    @property
    def first(self) -> Op:
        return self.ops[0]

    def some(self, count: int) -> list[Op]:
        """About this many of its ops, evenly spread, ending with the last."""
        return self.ops[:: -max(len(self.ops) // count, 1)][::-1]

    @property
    def format(self) -> Format:
        assert self.first.format
        return self.first.format

    @property
    def quantises(self) -> bool:
        """At 8 bits and fewer, rounding is the price agreed on, and only leaving the range is a fault."""
        return self.format.bits <= 8


def _holds(target: torch.dtype, source: torch.dtype) -> bool:
    if not source.is_floating_point:
        return source.itemsize == 1 and target.itemsize > 1
    return source == target or source.itemsize < target.itemsize


def _format(op: Op) -> Format | None:
    dtypes = [ref.dtype for ref in op.targets if ref.dtype.is_floating_point and ref.dtype.itemsize < 8]
    if not dtypes or op.opaque or (op.base in aten.EXACT and not rounds_an_integer(op)):
        return None
    if op.is_cast and all(_holds(dtypes[0], ref.dtype) for ref in op.operands):
        return None
    try:
        return get_format(dtypes[0])
    except ValueError:  # E8M0, whose rounding is a scale's own business
        return None


def _integer_format(largest: float) -> Format:
    """Evenly spaced levels, as a format whose values are all subnormal."""
    bits = 3 if largest <= 15 else 7
    return Format(1, bits - 1, 2 - bits, "none", f"int{bits + 1}")


def _mark_integer_quantiser(start: Op) -> None:
    """round, clamp and a cast to bytes, in any order, on the way to being scaled back."""

    def is_step(op: Op) -> bool:
        return op.base in aten.CLAMPS or op.base == "round" or op.base in aten.CARRIERS or op.base == "int_mm"

    chain = reach([start], lambda op: filter(is_step, op.users), 6)
    ends = [user for op in chain for user in op.users if user not in chain]
    clamps = [op for op in chain if op.base in aten.CLAMPS]
    integers = [op for op in chain if not op.targets[0].is_real]
    narrowing = [op for op in integers if op.targets[0].dtype in _BYTES and op.operands[0].is_real]
    bounds = [bound for op in clamps for bound in op.args[1:] if isinstance(bound, int | float)]
    has_levels = any(op.base == "round" for op in chain) and max(bounds, default=0) in (3, 7, 15, 127, 255)
    arithmetic = aten.SCALINGS | aten.PRODUCTS | {"sub", "add"}
    if not (has_levels or narrowing) or (
        not any(op.base in aten.SCALINGS for op in start.parents()) and not has_levels
    ):
        return
    if not ends or any(op.base not in arithmetic or not op.targets[0].is_real for op in ends):
        return
    for op in integers:
        op.targets[0].storage.quantised = True
    for op in chain:
        if op in clamps or op in narrowing or op.base == "round":
            op.format, op.only_rounds = _integer_format(max(bounds, default=127)), True


def find_sites(ops: list[Op]) -> list[Site]:
    """Also marks the clamps of quantisers, which a shadow must leave out along with their casts."""
    for op in ops:
        if op.base == "quantize" and not op.format:  # torch's fake quantiser, which ends with its top level
            op.format, op.only_rounds = _integer_format(op.args[-1]), True
        op.format = op.format or _format(op)
    for op in ops:
        if op.only_rounds or op.opaque or not op.reads or not op.operands or not op.operands[0].is_real:
            continue
        if op.base in aten.CLAMPS:
            after = reach(op.users, lambda user: user.users if user.base in aten.CLAMPS else ())
            if formats := [
                user.format for user in after if user.is_cast and user.format and user.format.bits <= 8
            ]:
                op.format, op.only_rounds = formats[0], True
                continue
        if op.base in aten.CLAMPS or op.base == "round" or (op.is_cast and op.targets[0].dtype in _BYTES):
            _mark_integer_quantiser(op)
    sites: dict[tuple[object, ...], Site] = {}
    for op in ops:
        if op.format:
            shape = op.targets[0].shape
            # One helper or one Sequential can run unrelated tensors through the same line.
            operand = op.operands[0].storage if op.is_cast and op.operands else None
            tensor = (shape, pattern(operand.name), op.operands[0].writer is None) if operand else ()
            width = shape[-1:] if op.base in aten.PRODUCTS else ()
            module = pattern(op.place.module) if op.base in aten.PRODUCTS else ""
            key = op.origin, op.format, module, tensor, width
            sites.setdefault(key, Site()).ops.append(op)
    return list(sites.values())


def feeds_only_products(op: Op) -> bool:
    """Whether it is an operand of real matrix products, and of nothing else in the forward pass."""
    users = [user for user in consumers(op) if user.place.backward == op.place.backward]
    return bool(users) and all(map(is_product, users))


def is_product(op: Op) -> bool:
    """An outer product, such as positions × frequencies, does not count."""
    matrices = [ref for ref in op.reads if ref.is_real]
    inner = (
        matrices[-2].shape[-1] if op.base in aten.PRODUCTS and len(matrices) > 1 and matrices[-2].shape else 0
    )
    return op.base in ("convolution", "scaled_mm") or "scaled_dot" in op.base or inner > 1
