"""The places where a tape rounds. The repeats of one op over layers and steps are one site."""

from collections import Counter
from dataclasses import dataclass, field

import torch

from ..recording import aten
from ..recording.precision import INT64, Precision, of_dtype
from ..recording.source_locations import layer_pattern
from ..recording.tape import Op, consumers, is_product, reach
from ..thresholds import NEARBY
from .format_steps import mark_quantisers
from .wide_ops import NEVER_RUN_NARROW


@dataclass(eq=False)
class Site:
    """The runs of one rounding op on one line, which experiments switch on and off together."""

    ops: list[Op] = field(default_factory=list)

    @property
    def first(self) -> Op:
        return self.ops[0]

    @property
    def precision(self) -> Precision:
        assert self.first.precision
        return self.first.precision

    @property
    def only_has_a_range(self) -> bool:
        """Whether it can be at fault only by leaving or limiting the range."""
        is_levels = self.first.only_rounds and self.precision.quantises and not self.first.is_cast
        return is_levels or self.precision.wraps or self.first.exact_form is not None

    def some(self, count: int) -> list[Op]:
        """Returns about `count` of its ops, evenly spread, ending with the last."""
        step = max(len(self.ops) // count, 1)
        return self.ops[::-step][::-1]


def _holds(target: torch.dtype, source: torch.dtype) -> bool:
    """Returns whether a cast from `source` to `target` is taken to lose nothing."""
    if source.is_floating_point == target.is_floating_point:
        return source == target or (source.itemsize < target.itemsize and target != torch.uint8)
    return source.itemsize == 1 and not source.is_floating_point and target.itemsize > 1


def _precision(op: Op) -> Precision | None:
    """Returns what the op rounds to, or None if it is exact or cannot be replayed."""
    reals = [ref.dtype for ref in op.targets if ref.dtype.is_floating_point]
    narrow = [dtype for dtype in reals or [op.targets[0].dtype] if of_dtype(dtype)]
    narrow.sort(key=lambda dtype: dtype.itemsize)  # a norm has float32 statistics beside its result
    if op.targets[0].dtype == torch.int64 and op.base in ("mul", "pow", "prod", "cumprod") and not op.opaque:
        return INT64  # only these reach its end in practice
    if not narrow or op.opaque or (op.fits and not reals):
        return None
    promotes = aten.promotes(op.function, op.base) and any(
        not _holds(narrow[0], r.dtype) for r in op.reads if r.dtype != torch.bool
    )
    if op.base in aten.EXACT and not promotes and (reals or op.base not in ("neg", "abs")):
        return None
    if op.is_cast and all(_holds(narrow[0], ref.dtype) or ref.dtype == torch.bool for ref in op.operands):
        return None
    return of_dtype(narrow[0])


def _is_modular(op: Op) -> bool:
    """Returns whether an integer result goes on into bit operations or a remainder, as in a hash."""
    drops_bits = (aten.BITWISE - aten.PACKING) | {"remainder", "fmod"}

    def integer_users(step: Op) -> list[Op]:
        users = [] if step.base in drops_bits else step.users
        return [user for user in users if not user.targets[0].is_real and user.base not in aten.LOOKUPS]

    later = {step.base for step in reach([op], integer_users, NEARBY)}
    return bool(later & drops_bits) and not later & {"div", "floor_divide"}


def prepare(ops: list[Op], unshadowed: Counter[tuple[str, str]]) -> None:
    """Marks what replays need to know of each op, and adds to `unshadowed` what they cannot follow."""
    for op in ops:
        op.precision = op.precision or _precision(op)
        op.modular = bool(op.precision and op.precision.wraps) and _is_modular(op)
        # A kernel that adds in place cannot be tried again on its operands, so it is always run as it is.
        is_simple = op.is_cast or aten.is_pointwise(op.function)
        op.rounds_inside = bool(op.writes) and not is_simple and op.function not in NEVER_RUN_NARROW
    mark_quantisers(ops, unshadowed)
    last_users = {ref.storage: op for op in ops for ref in (*op.reads, *op.targets)}
    for storage, op in last_users.items():
        op.frees.append(storage)


def find_sites(ops: list[Op]) -> list[Site]:
    """Returns the ops that round, grouped into sites, in the order of the tape."""
    sites: dict[tuple[object, ...], Site] = {}
    for op in ops:
        if not op.precision:
            continue
        key: tuple[object, ...] = op.origin, op.precision
        shape = op.targets[0].shape
        # One helper or one Sequential can run unrelated tensors through the same line.
        if op.is_cast and op.operands:
            operand = op.operands[0]
            key += shape, layer_pattern(operand.storage.name), operand.writer is None
        if op.base in aten.PRODUCTS:
            key += layer_pattern(op.location.module), shape[-1:]
        sites.setdefault(key, Site()).ops.append(op)
    return list(sites.values())


def feeds_only_products(op: Op) -> bool:
    """Returns whether the op's result goes into matrix products, and nothing else in the same pass."""
    users = [user for user in consumers(op) if user.location.backward == op.location.backward]
    return bool(users) and all(map(is_product, users))
