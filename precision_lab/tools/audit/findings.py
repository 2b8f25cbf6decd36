"""A finding: one fault of the audited code, as the report shows it."""

from collections.abc import Collection
from dataclasses import dataclass, field

from . import aten
from .error_measures import error_text
from .outcomes import Outcome
from .source_locations import layer_pattern, statement_at
from .tape import Op, Storage

MODULES_NAMED = 3  # more than these merge into a pattern
KINDS = (
    "overflow",
    "underflow",
    "absorbed_update",
    "cancellation",
    "rounded_then_widened",
    "narrowed_input",
    "index_collision",
    "bad_scale",
    "dtype_mismatch",
)


@dataclass
class Finding:
    """One fault: where it is, how it loses information, and what to do about it."""

    kind: str  # one of KINDS
    op: str  # such as "aten.mm"
    module: str  # "" outside any module; "*" stands for the numbers of merged layers
    source: str  # "file:line"
    code: str  # the statement on that line
    explanation: str
    fix: str
    evidence: dict[str, float]
    count: int = 1  # times that the op ran
    backward: bool = False
    steps: list[int] = field(default_factory=list, repr=False)  # its positions along the trace


def op_name(op: Op) -> str:
    return f"{'precision_lab' if op.name in aten.OWN_KERNELS else 'aten'}.{op.name}"


def beyond_tables(outcome: Outcome, errors: dict[Outcome, float]) -> str:
    """Returns a sentence on what a wrong table of sines does to the results, or "" for another outcome."""
    others = [error for other, error in errors.items() if other.role not in ("table", "update")]
    if outcome.role != "table" or not others:
        return ""
    return f" At this length, that changes the results by up to {error_text(max(others))}."


def _merged_name(names: list[str]) -> str:
    """Returns one dotted name for all of these, with "*" wherever they differ."""
    parts = zip(*(name.split(".") for name in names), strict=True)
    return ".".join(part[0] if len(set(part)) == 1 else "*" for part in parts)


def modules_of(ops: list[Op], harmed: Collection[Storage] = ()) -> str:
    """Returns the modules that these ops ran in, or whose tensors they changed. Many layers merge as "*".

    Of the changed tensors, only the `harmed` ones count, if there are any.
    """
    names = [op.location.module for op in ops]
    if not names[0]:
        changed = [ref.storage for op in ops for ref in op.writes]
        changed = [storage for storage in changed if storage in harmed] or changed
        names += [storage.name.rpartition(".")[0] for storage in changed]
    modules = list(dict.fromkeys(filter(None, names)))
    if len(modules) > MODULES_NAMED:
        alike: dict[str, list[str]] = {}
        for name in modules:
            alike.setdefault(layer_pattern(name), []).append(name)
        modules = list(map(_merged_name, alike.values()))
    return ", ".join([*modules[:MODULES_NAMED], "…"] if len(modules) > MODULES_NAMED else modules)


def finding_at(
    ops: list[Op],
    kind: str,
    explanation: str,
    fix: str,
    evidence: dict[str, float],
    harmed: Collection[Storage] = (),
) -> Finding:
    """Returns the finding for these runs of one op, located at the first."""
    first, module = ops[0], modules_of(ops, harmed)
    location, steps = first.location, [op.index for op in ops]
    return Finding(
        kind,
        op_name(first),
        module,
        location.source,
        statement_at(location),
        explanation,
        fix,
        evidence,
        len(ops),
        location.backward,
        steps,
    )
