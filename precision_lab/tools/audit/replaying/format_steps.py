"""Recognises the steps that a call takes only because of a format, which its shadow must leave out."""

import math
from collections import Counter
from functools import partial
from typing import Any

import torch

from ..recording import aten
from ..recording.precision import Precision, of_dtype, of_levels
from ..recording.tape import Op, Ref, as_number, history_of, producer, reach
from ..thresholds import NEAR_ONE, NEAR_THE_TOP, NEARBY

_BYTES = torch.int8, torch.uint8
# Between its scalings, a quantiser may add a zero point, or subtract and add x to pass the gradient through.
_STEPS = aten.CLAMPS | aten.TO_WHOLE | aten.CARRIERS | {"add", "sub"}


def _bounds(base: str, others: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    given = [*others, None, None]
    if base in ("clamp_max", "minimum"):
        return None, given[0]
    return kwargs.get("min", given[0]), kwargs.get("max", given[1])


def bounds_of(op: Op) -> tuple[float | None, float | None]:
    """Returns the lower and upper bound of a clamp, a minimum or a maximum, where each is a single number."""
    low, high = _bounds(op.base, op.args[1:], op.kwargs)
    return as_number(low), as_number(high)


def _is_clamp(op: Op) -> bool:
    """Returns whether the op clamps. A minimum or maximum does if its second operand bounds many values."""
    if op.base in ("minimum", "maximum"):
        return len(op.reads) == 2 and op.reads[1].shape.numel() < op.reads[0].shape.numel()
    return op.base in aten.CLAMPS


def _is_symmetric_clamp(op: Op) -> bool:
    low, high = bounds_of(op) if _is_clamp(op) else (None, None)
    return high is not None and low == -high


def _following_cast(op: Op) -> Precision | None:
    """Returns the precision of the cast that comes right after this op, or after further clamps."""
    after = reach(op.users, lambda user: user.users if user.base in aten.CLAMPS else ())
    casts = [user.precision for user in after if user.is_cast and user.precision and not user.precision.wraps]
    return casts[0] if casts else None


def _stands_for(bound: float | None, precision: Precision) -> float | None:
    """Returns the infinity, zero or one that this bound keeps clear of, if it was chosen for the format."""
    if bound is None:
        return None
    if NEAR_THE_TOP * precision.highest <= abs(bound) <= precision.highest:
        return math.copysign(math.inf, bound)
    if abs(bound) in (2 * precision.roundoff, precision.min_normal):
        return 0.0
    if 0 < 1 - abs(bound) <= max(2 * precision.roundoff, NEAR_ONE):
        return math.copysign(1, bound)
    return None


def _lift_format_bounds(op: Op) -> None:
    """Lets the shadow leave out a bound just inside a format's range, or at its epsilon.

    Any other bound is part of the function.
    """
    low, high = bounds_of(op)
    for precision in filter(None, (_following_cast(op), of_dtype(op.targets[0].dtype))):
        lifted = _stands_for(low, precision), _stands_for(high, precision)
        # A floor at the most negative value, with no ceiling, makes a mask finite.
        if lifted not in ((None, None), (-math.inf, None)) and not precision.wraps:
            op.precision, op.exact_form = precision, partial(_exact_clamp, op, lifted)
            return


def _exact_clamp(op: Op, lifted: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Returns x clamped, where a lifted bound applies only at or beyond the value that it stands for."""
    result = x
    for bound, beyond, limit in zip(
        _bounds(op.base, args, kwargs), (torch.le, torch.ge), lifted, strict=True
    ):
        if bound is not None:
            result = torch.where(beyond(result, bound if limit is None else limit), bound, result)
    return x.copy_(result) if op.writes else result


def _makes_levels(op: Op) -> bool:
    """Returns whether the op rounds real numbers to whole ones, as an integer quantiser does."""
    to_bytes = op.is_cast and op.targets[0].dtype in _BYTES
    return bool(op.operands) and op.operands[0].is_real and (op.base in aten.TO_WHOLE or to_bytes)


def _factor(scaling: Op, data_writers: set[Op | None]) -> Any:
    """Returns the argument of a multiplication or division that is the scale, and not the data.

    `data_writers` are ops that are known to write the data. Otherwise the smaller tensor is the scale.
    """
    first, second = scaling.args[:2]
    if not isinstance(second, Ref) or scaling.base == "div":
        return second
    return min(first, second, key=lambda ref: (ref.writer in data_writers, ref.shape.numel()))


def _is_undone(scaling: Op, ends: list[Op]) -> bool:
    """Returns whether what follows multiplies by the same scale again, or by its reciprocal."""
    scale = _factor(scaling, set())
    later = reach(ends, lambda op: op.users if op.base in aten.PRODUCTS | _STEPS else (), NEARBY)
    factors = [_factor(op, set(later)) for op in later if op.base in aten.SCALINGS]
    if not isinstance(scale, Ref):
        numbers = [abs(factor) for factor in factors if isinstance(factor, int | float) and factor]
        return any(math.isclose(scale, n) or math.isclose(scale * n, 1) for n in numbers)

    def sources(ref: Ref) -> set[object]:
        return {ref.storage} | {read.storage for op in history_of(ref, 3) for read in op.reads}

    return any(isinstance(factor, Ref) and sources(factor) & sources(scale) for factor in factors)


def _mark_quantiser(start: Op) -> bool:
    """Returns False if `start` is part of a quantiser that the shadow cannot follow, and otherwise True.

    If it is part of one that can be followed, this marks its rounding, clamps and casts for the shadow to
    leave out.
    """
    before = reach([start], lambda op: op.parents() if op.base in _STEPS else (), NEARBY // 2)
    scaling = next((op for op in before if op.base in aten.SCALINGS), None)
    if scaling is None or len(scaling.args) < 2 or isinstance(scaling.args[0], list):
        return True
    after = reach([start], lambda op: (user for user in op.users if user.base in _STEPS | {"int_mm"}), NEARBY)
    chain = [op for op, distance in before.items() if 0 < distance < before[scaling]] + list(after)
    forward = [user for op in after for user in op.users if user.location.backward == start.location.backward]
    ends = [user for user in forward if user not in after]
    clamps = list(filter(_is_clamp, chain))
    casts = [op for op in after if op.is_cast and _makes_levels(op)]
    has_own_scale = isinstance(_factor(scaling, set()), Ref)
    limits = [limit for op in clamps for limit in bounds_of(op) if limit is not None]
    if not (clamps or casts):
        if start.base != "round" or not _is_undone(scaling, ends):
            return True
        # The clamp may be outside the two scalings. With none, this could as well wrap an angle.
        outside = [*scaling.parents(), *(user for end in ends for user in end.users)]
        if not (clamps := list(filter(_is_symmetric_clamp, outside))):
            return False
        chain += clamps
    if limits and min(limits) == 0 and _factor(scaling, set()) == max(limits):
        return True  # it saturates values between 0 and 1, as an image's are
    if any(op.base in aten.BITWISE for op in ends):
        return not has_own_scale
    if any(not op.targets[0].is_real or op.base in aten.LOOKUPS for op in ends):
        return True  # the levels are indices, and so part of the function
    if not (_is_undone(scaling, ends) or (casts and (ends or has_own_scale))):
        return True
    levels = of_levels(min(limits), max(limits)) if len(limits) > 1 else of_levels(-128, 127)
    for op in chain:
        if op in clamps or op.base in aten.TO_WHOLE:
            op.precision, op.only_rounds, op.exact_form = levels, True, None
        if not op.targets[0].is_real and op.targets[0].dtype != torch.bool:
            op.targets[0].storage.quantised = True
    return True


def _is_codebook(op: Op, from_reals: set[Op]) -> bool:
    """Returns whether the op reads a short constant table, at indices that come from comparing reals."""
    if op.base not in aten.LOOKUPS or len(op.reads) != 2:
        return False
    table, indices = op.reads
    is_short = table.dtype.is_floating_point and len(table.shape) == 1 and table.shape[0] <= 256
    is_constant = table.storage.role != "parameter" and producer(table) not in from_reals
    return (
        is_short and is_constant and indices.writer in from_reals and indices.shape.numel() > table.shape[0]
    )


def _is_dither(noise: Ref, addition: Op, narrow: Precision) -> bool:
    """Returns whether this operand is uniform noise that is centred on zero and about one spacing wide."""
    if not (noise.writer and _has_a_draw(noise)):
        return False
    values, sums = noise.writer.samples[0].double(), addition.samples[0].double()
    roundoffs = values.square().mean().sqrt() / sums.square().mean().sqrt() / narrow.roundoff
    return bool(1 / 4 < roundoffs < 1 and values.mean().abs() < values.std() / 2)


def _has_a_draw(ref: Ref) -> bool:
    return any(op.base in aten.UNIFORM_DRAWS for op in history_of(ref, NEARBY // 2))


def mark_stochastic_rounding(ops: list[Op]) -> None:
    """Marks the rounding that is made random by a dither, or by a draw that picks one of two neighbours."""
    for op in ops:
        if op.base == "add" and len(op.reads) == 2 and (narrow := _following_cast(op)):
            if noise := [ref for ref in op.reads if _is_dither(ref, op, narrow)]:
                op.reads.sort(key=noise.__contains__)  # the shadow passes on the first operand
                op.precision, op.only_rounds, op.stochastic = narrow, True, True
        elif op.base == "where" and (choice := op.reads[0].writer):
            op.stochastic |= len(choice.reads) == 2 and any(map(_has_a_draw, choice.reads))


def mark_quantisers(ops: list[Op], unshadowed: Counter[tuple[str, str]]) -> None:
    """Marks what the shadow leaves out, and lists the quantisers that it has to repeat as unshadowed."""
    from_reals: set[Op] = set()
    for op in ops:
        if any(ref.writer in from_reals or (ref.is_real and ref.shape.numel() > 256) for ref in op.reads):
            from_reals.add(op)
        if op.only_rounds or op.opaque:
            continue
        if op.base == "quantize":  # torch's fake quantiser, which ends with its lowest and highest level
            op.precision, op.only_rounds = of_levels(*op.args[-2:]), True
        elif op.base in aten.CLAMPS and op.operands[0].is_real and len(op.targets) == 1:
            if _is_clamp(op) and (narrow := _following_cast(op)) and narrow.quantises:
                op.precision, op.only_rounds = narrow, True
            else:
                _lift_format_bounds(op)
        elif _is_codebook(op, from_reals):
            unshadowed["a quantiser's codebook", op.location.source] += 1
        elif _makes_levels(op) and not op.targets[0].storage.quantised:
            is_followed = _mark_quantiser(op)
            if not is_followed:
                unshadowed["a quantiser with packed codes or no clamp", op.location.source] += 1
