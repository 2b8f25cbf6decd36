"""A finding: one fault of the audited code, as the report shows it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from ..judging.blame import Blame, removed_fraction
from ..judging.diagnosis import Diagnosis
from ..judging.error_measures import error_text
from ..judging.experiments import Experiments
from ..judging.outcomes import Outcome
from ..recording.source_locations import layer_pattern, statement_at
from ..recording.tape import Op, Storage
from ..thresholds import SHARE
from .fixes import fix_for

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
    # Such as the result's "error", its "error_alone" when only this op rounds, and its "error_when_wide".
    evidence: dict[str, float]
    count: int = 1  # times that the op ran
    backward: bool = False
    steps: list[int] = field(default_factory=list, repr=False)  # its positions along the trace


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
        first.full_name,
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


def _in_harmful_layers(experiments: Experiments, fault: Diagnosis) -> list[Op]:
    """Returns the blamed ops, without those of layers that a replay shows to be harmless."""
    layers: dict[tuple[str, ...], list[Op]] = {}
    for op in fault.site.ops:
        layers.setdefault((op.location.module, *(ref.storage.name for ref in op.writes)), []).append(op)
    if len(layers) == 1 or "out_of_range_fraction" in fault.evidence:  # only ops that overflow are blamed
        return fault.blamed
    shares = experiments.shares(fault.outcome)
    ranked = sorted(layers.values(), key=lambda ops: -sum(shares.get(op, 0.0) for op in ops))
    roundoff, bar = fault.site.precision.roundoff, SHARE * min(fault.harm, 1)
    for count in range(1, min(len(ranked), (MODULES_NAMED if experiments.is_cheap else 1) + 1)):
        harmful = sorted((op for ops in ranked[:count] for op in ops), key=lambda op: op.index)
        rest = experiments.rounding_at(set(fault.site.ops).difference(harmful))
        is_harmless = rest[fault.outcome] < bar and all(rest[o] < o.limit(roundoff) for o in rest)
        if is_harmless and experiments.rounding_at(harmful)[fault.outcome] >= bar:
            # A cancellation is blamed on the subtraction that follows.
            following = (next((b for b in fault.blamed if b.index >= op.index), None) for op in harmful)
            return list(filter(None, following)) or fault.blamed
    return fault.blamed


def _finding(worst: Diagnosis, ops: list[Op], fix: str, kept: str, before: float, after: float) -> Finding:
    """Returns the finding for a diagnosis. `kept` says in words what took the error from before to after."""
    outcome = worst.outcome
    explanation = (
        f"{worst.explanation} The error of {outcome.name} is {outcome.error_text(before)}; "
        f"with {kept} kept wide, {outcome.error_text(after)}.{beyond_tables(outcome, worst.errors)}"
    )
    evidence = {
        "error": before,
        "error_alone": worst.harm,
        "error_when_wide": after,
        "removed_fraction": removed_fraction(before, after),
        **worst.evidence,
    }
    wrong = [o for o, error in worst.errors.items() if error >= o.limit(worst.site.precision.roundoff)]
    harmed = {part.ref.storage for o in wrong for part in o.parts}
    return finding_at(ops, worst.kind, explanation, fix, evidence, harmed)


def findings_of(experiments: Experiments, blame: Blame) -> Iterator[Finding]:
    """Yields the findings for these faults. Those of one kind in one op of one line make a single finding."""
    groups: dict[tuple[object, ...], list[Diagnosis]] = {}
    for fault in blame.faults:
        op = fault.blamed[0]
        groups.setdefault((fault.kind, op.name, op.location.file_and_line), []).append(fault)
    kept = "this op"
    if len(blame.wide) > len(blame.faults):
        kept += " and those beside it"
    if len(groups) > 1:
        kept += " and the other findings"
    for group in groups.values():
        group.sort(key=lambda fault: -fault.harm)
        worst = group[0]
        ops = list(dict.fromkeys(op for fault in group for op in _in_harmful_layers(experiments, fault)))
        others = {fault.site for fault in blame.faults if fault not in group}
        fix = fix_for(experiments, worst, blame.wide, others)
        after = experiments.without(blame.wide)[worst.outcome]
        yield _finding(worst, ops, fix, kept, blame.faults[worst], after)
