"""Faults that the shadow repeats, so that no comparison with it can show them."""

from collections.abc import Iterator

import numpy as np
import torch

from ..formats import get_format
from . import aten
from .diagnose import GROSS
from .experiments import Experiments
from .findings import Finding, amount, beyond_tables, finding_at, fix_for
from .places import pattern
from .replay import Replay, Setting
from .sites import is_product
from .tape import Op, Storage, downstream, plain, reach, upstream


def zero_scales(experiments: Experiments) -> Iterator[Finding]:
    """A division by a scale of zero gives NaN at any precision."""
    broken = [
        o
        for o in experiments.outcomes
        if np.isnan(o.exact).any() and np.isnan(experiments.real_values[o]).any()
    ]
    quantisers = [op for site in experiments.sites if site.quantises for op in site.ops]
    near = (
        upstream(quantisers, 8).keys() & upstream(op for outcome in broken for op in outcome.writers).keys()
    )
    zeros: dict[Op, int] = {}

    def watch(replay: Replay, op: Op) -> None:
        if op in near and op.base in ("div", "reciprocal", "log2") and op.reads:
            zeros[op] = int((plain(replay.read(op.reads[-1])) == 0).sum()) * (
                op.base != "div" or len(op.reads) > 1
            )

    if near:
        experiments.run(Setting(), before=watch)
    if guilty := [op for op, count in zeros.items() if count]:
        ops = [op for op in guilty if op.place[:2] == guilty[0].place[:2]]
        count, share = sum(zeros[op] for op in ops), float(np.isnan(broken[0].exact).mean())
        yield finding_at(
            ops,
            "bad_scale",
            f"A scale or amax is zero in {count:,} places, and {amount(share)} of {broken[0].name} is NaN. "
            "Wider arithmetic does not help.",
            "Put a floor under amax, such as amax.clamp(min=1e-12), or use a scale of 1 where it is 0.",
            {"zero_scales": count, "nan_fraction": share},
        )


def blurred(x: torch.Tensor, relative: float) -> torch.Tensor:
    """x in float64, with each value moved up or down by this share of itself."""
    signs = torch.from_numpy(np.random.default_rng(0).choice([-1.0, 1.0], x.shape)).to(x.device)
    return x.double() * (1 + relative * signs)


def _unrounded(x: torch.Tensor) -> torch.Tensor:
    """One tensor that x could have been rounded from. Short numbers and small integers are taken as exact."""
    eps, wide = get_format(x.dtype).eps, x.double()
    exact = (wide.frexp().mantissa * 16 % 1 == 0) | ((wide % 1 == 0) & (wide.abs() <= 2 / eps))
    return wide.where(exact, blurred(x, eps / 4))


def _is_table(storage: Storage) -> bool:
    """A module's buffer, or a geometric series such as frequencies. Other inputs are taken as they are."""
    if storage.dtype not in (torch.bfloat16, torch.float16) or storage.writer or storage.initial is None:
        return False
    if storage.role == "buffer" or not 4 <= storage.numel <= 4096:
        return storage.role == "buffer"
    steps = storage.initial.double().log().diff()
    return float((steps - steps.mean()).abs().max()) < min(0.02, abs(float(steps.mean())) / 2)


def rounded_before_the_call(experiments: Experiments) -> Iterator[Finding]:
    """Without an original, a 16-bit table is moved by as much as storing it has moved it."""
    readers: dict[Storage, list[Op]] = {}
    for op in experiments.ops:
        for ref in op.operands:
            readers.setdefault(ref.storage, []).append(op)
    readers = {storage: ops for storage, ops in readers.items() if _is_table(storage)}
    groups: dict[tuple[object, bool], list[Storage]] = {}
    for storage, ops in readers.items():
        phases = reach(ops, lambda op: () if is_product(op) else op.users, 6)
        if (periodic := any(op.base in aten.PERIODIC for op in phases)) or storage.role == "buffer":
            groups.setdefault((pattern(storage.name) or storage, periodic), []).append(storage)
    for (_, periodic), storages in groups.items():
        initial = {
            storage: _unrounded(storage.initial) for storage in storages if storage.initial is not None
        }
        errors = experiments.run(Setting(initial=initial))
        reached = downstream(op for storage in storages for op in readers[storage])
        errors = {
            o: error for o, error in errors.items() if o.role != "update" and reached.keys() & o.writers
        }
        outcome = max(errors, key=lambda outcome: errors[outcome] / outcome.limit, default=None)
        if outcome and errors[outcome] >= (outcome.limit if periodic else GROSS):
            first, values = storages[0], initial[storages[0]].to(storages[0].dtype).double()
            repeats = bool(
                (values % 1 == 0).all() and (values.diff() == 0).any() and (values.diff() >= 0).all()
            )
            kind = "index_collision" if repeats else "narrowed_input"
            finding = finding_at(
                [readers[storage][0] for storage in storages],
                kind,
                f"{pattern(first.name) or 'An input'} was stored in {get_format(first.dtype)} before the "
                f"call. Moving it by that much rounding changes {outcome.name} by {amount(errors[outcome])}."
                f"{beyond_tables(outcome, errors)} "
                "Pass high_precision= to measure against the true values.",
                "Module.to(dtype) casts buffers too. " * (first.role == "buffer")
                + fix_for(kind, readers[first][0]),
                {"error_alone": errors[outcome]},
            )
            finding.op = "aten._to_copy"
            yield finding
