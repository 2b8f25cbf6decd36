"""Finds the running values of a call: state that it updates, and sums that a loop builds up."""

from collections import Counter
from dataclasses import replace

from ..recording import aten
from ..recording.tape import Op, Ref, Result

_CARRY_A_VALUE = aten.ADDITIONS | aten.CASTS | aten.SCALINGS | {"clone"}


def _carried(op: Op, ref: Ref, lengths: dict[Op | None, int]) -> Ref | None:
    """Returns the operand that an update passes on, slightly changed."""
    if op.opaque or not (op.base in _CARRY_A_VALUE or op.name == "addmm_"):
        return None
    operands = [read for read in op.operands if read.is_real]
    own = [read for read in operands if read.storage is ref.storage]
    alike = own or [read for read in operands if read.shape.numel() == ref.shape.numel()]
    return max(alike, key=lambda read: lengths.get(read.writer, 0), default=None)


def chain_lengths(ops: list[Op]) -> dict[Op | None, int]:
    """Returns for each op the number of additions that its result has been carried through."""
    lengths: dict[Op | None, int] = {}
    for op in ops:
        if carried := _carried(op, op.targets[0], lengths):
            lengths[op] = lengths.get(carried.writer, 0) + (op.base in aten.ADDITIONS)
    return lengths


def running_value(result: Result, lengths: dict[Op | None, int]) -> tuple[Ref, list[Op]] | None:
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
