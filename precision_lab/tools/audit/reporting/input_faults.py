"""Faults that the shadow repeats, so that no comparison with it can show them."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from precision_lab.core.formats import get_format
from ..judging.error_measures import error_text
from ..judging.experiments import Errors, Experiments
from ..recording import aten
from ..recording.source_locations import layer_pattern
from ..recording.tape import Op, Storage, downstream, is_product, reach, upstream
from ..recording.tensors import plain
from ..replaying.replay import Replay, unrounded
from ..thresholds import COARSE, GROSS, NEARBY
from .findings import Finding, beyond_tables, finding_at
from .fixes import keep_stored_wide


def zero_scales(experiments: Experiments) -> Iterator[Finding]:
    """Yields a finding if a quantiser divides by a scale of zero, which gives NaN at any precision."""
    broken = [
        outcome
        for outcome in experiments.outcomes
        if np.isnan(outcome.exact).any() and np.isnan(experiments.actual_values[outcome]).any()
    ]
    quantisers = [op for site in experiments.sites if site.precision.quantises for op in site.ops]
    behind_the_nan = upstream(op for outcome in broken for op in outcome.writers)
    near = upstream(quantisers, NEARBY).keys() & behind_the_nan.keys()
    divisions = [op for op in near if op.base in ("div", "reciprocal", "log2") and op.reads]
    divisions = [op for op in divisions if op.base != "div" or len(op.reads) > 1]  # not by a number
    if not divisions:
        return
    replay, zeros = experiments.shadow_up_to(max(divisions, key=lambda op: op.index)), dict[Op, int]()

    def count_zeros(op: Op) -> None:
        if op in divisions:
            zeros[op] = int((plain(replay.read(op.reads[-1])) == 0).sum())

    list(replay.run(count_zeros))
    if guilty := [op for op, count in zeros.items() if count]:
        ops = [op for op in guilty if op.location.file_and_line == guilty[0].location.file_and_line]
        count, share = sum(zeros[op] for op in ops), float(np.isnan(broken[0].exact).mean())
        yield finding_at(
            ops,
            "bad_scale",
            f"A scale or amax is zero in {count:,} places, and {error_text(share)} of {broken[0].name} is "
            "NaN. Wider arithmetic does not help.",
            "Put a floor under amax, such as amax.clamp(min=1e-12), or use a scale of 1 where it is 0.",
            {"zero_scales": count, "nan_fraction": share},
        )


def _is_table(storage: Storage) -> bool:
    """Returns whether this 16-bit input is a module's buffer, or a geometric series such as frequencies.

    Any other input is taken as exact.
    """
    if storage.dtype not in (torch.bfloat16, torch.float16) or storage.writer or storage.initial is None:
        return False
    if storage.role == "buffer":
        return True
    if not 4 <= storage.numel <= 4096:
        return False
    steps = storage.initial.double().log().diff()
    return float((steps - steps.mean()).abs().max()) < min(0.02, abs(float(steps.mean())) / 2)


def rounded_before_the_call(experiments: Experiments) -> Iterator[Finding]:
    """Yields a finding for each table that was stored in 16 bits before the call, if that matters.

    With no original to compare with, the table is moved by as much as storing it has moved it.
    """
    readers: dict[Storage, list[Op]] = {}
    for op in experiments.ops:
        for ref in op.operands:
            readers.setdefault(ref.storage, []).append(op)
    readers = {storage: ops for storage, ops in readers.items() if _is_table(storage)}
    groups: dict[tuple[object, bool], list[Storage]] = {}
    for storage, ops in readers.items():
        phases = reach(ops, lambda op: () if is_product(op) else op.users, 6)
        periodic = any(op.base in aten.PERIODIC for op in phases)
        if periodic or storage.role == "buffer":
            groups.setdefault((layer_pattern(storage.name) or storage, periodic), []).append(storage)
    # One replay clears all the buffers that are no phases, such as the running statistics of every norm.
    others = [storage for (_, periodic), storages in groups.items() if not periodic for storage in storages]
    others_matter = bool(others) and max(_moved(experiments, others, readers).values(), default=0) >= GROSS
    for (_, periodic), storages in groups.items():
        if not (periodic or (others_matter and experiments.can_afford_more)):
            continue
        errors = _moved(experiments, storages, readers)
        limits = {outcome: max(outcome.limit(), COARSE) if periodic else GROSS for outcome in errors}
        outcome = max(errors, key=lambda outcome: errors[outcome] / limits[outcome], default=None)
        if outcome and errors[outcome] >= limits[outcome]:
            first = storages[0]
            assert first.initial is not None
            steps = first.initial.double().diff()
            repeats = bool((first.initial % 1 == 0).all() and (steps == 0).any() and (steps >= 0).all())
            name = layer_pattern(first.name) or "An input"
            finding = finding_at(
                [readers[storage][0] for storage in storages],
                "index_collision" if repeats else "narrowed_input",
                f"{name} was stored in {get_format(first.dtype)} before the call. Moving it by that much "
                f"rounding changes {outcome.name} by {error_text(errors[outcome])}."
                f"{beyond_tables(outcome, errors)} "
                "Pass high_precision= to measure against the true values.",
                keep_stored_wide(first),
                {"error_alone": errors[outcome]},
            )
            finding.op = "aten._to_copy"
            yield finding


def _moved(experiments: Experiments, storages: list[Storage], readers: dict[Storage, list[Op]]) -> Errors:
    """Returns the errors of the outcomes that depend on these tensors, when each is moved by one rounding."""
    inputs = {storage: partial(unrounded, roundoff=get_format(storage.dtype).eps / 2) for storage in storages}
    reached = downstream(op for storage in storages for op in readers[storage]).keys()
    errors = experiments.run(Replay(experiments.ops, inputs=inputs))
    return {
        outcome: error
        for outcome, error in errors.items()
        if outcome.role != "update" and reached & outcome.writers
    }
