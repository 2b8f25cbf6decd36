"""A finding, and the fix for each kind."""

import linecache
import math
from dataclasses import dataclass, field

from ..common.display import percent
from . import aten
from .outcomes import Outcome
from .places import pattern
from .tape import Op, Place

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
    kind: str  # one of KINDS
    op: str  # such as "aten.mm"
    module: str  # "" outside any module; "*" stands for the numbers of merged layers
    source: str  # "file:line"
    code: str  # that line
    explanation: str
    fix: str
    evidence: dict[str, float]
    count: int = 1  # times that the op ran
    backward: bool = False
    steps: list[int] = field(default_factory=list, repr=False)  # its positions along the trace


def op_name(op: Op) -> str:
    return f"{'precision_lab' if op.name in aten.OWN_KERNELS else 'aten'}.{op.name}"


def amount(error: float) -> str:
    if not math.isfinite(error):
        return "NaN or infinite"
    return percent(error) if error < 100 else f"{error:.2g} times its size"


def beyond_tables(outcome: Outcome, errors: dict[Outcome, float]) -> str:
    """Says what a wrong table does to the results proper."""
    others = [error for other, error in errors.items() if other.role not in ("table", "update")]
    if outcome.role != "table" or not others:
        return ""
    return f" At this length, that changes the results by up to {amount(max(others))}."


def line_of(place: Place) -> str:
    return linecache.getline(place.file, place.line).strip()


def _merged_name(names: list[str]) -> str:
    parts = zip(*(name.split(".") for name in names), strict=True)
    return ".".join(part[0] if len(set(part)) == 1 else "*" for part in parts)


def finding_at(ops: list[Op], kind: str, explanation: str, fix: str, evidence: dict[str, float]) -> Finding:
    first = ops[0]
    owners = [ref.storage.name.rpartition(".")[0] for op in ops for ref in op.writes[:1]]
    modules = list(
        dict.fromkeys(filter(None, [op.place.module for op in ops] + owners * (not first.place.module)))
    )
    alike: dict[str, list[str]] = {}
    for name in modules:
        alike.setdefault(pattern(name), []).append(name)
    modules = list(map(_merged_name, alike.values())) if len(modules) > 3 else modules
    module = ", ".join(modules[:3]) + ", …" * (len(modules) > 3)
    place, steps = first.place, [op.index for op in ops]
    return Finding(
        kind,
        op_name(first),
        module,
        place.source,
        line_of(place),
        explanation,
        fix,
        evidence,
        len(ops),
        place.backward,
        steps,
    )


def fix_for(kind: str, op: Op) -> str:
    """`op` is the one to blame."""
    wider = "float64" if op.format and op.format.bits >= 32 else "float32"
    widen = f"Compute this step in {wider}, and cast back only once the values are in range again."
    in_optimiser = len(op.place.instruction) > 1
    if kind in ("overflow", "underflow") and op.base in ("exp", "softmax", "sigmoid", "prod", "cumprod"):
        return "Stay in log space (log_softmax, logsumexp, logaddexp, softplus), or subtract the maximum."
    if kind in ("underflow", "absorbed_update") and in_optimiser:
        return (
            f"Keep master weights and the optimiser's state in {wider}, and cast a copy for the forward pass."
        )
    if kind == "overflow" and op.base in aten.PRODUCTS:
        return f"Apply any scale factor to an operand before the product, or multiply in {wider}."
    if kind == "underflow" and (op.place.backward or op.is_cast):
        return f"Scale these values up before storing them (as a loss scale does), or keep them in {wider}."
    if kind == "rounded_then_widened" and op.base in aten.PRODUCTS:
        return (
            "Widen the operands, not the result: a.float() @ b.float(), or out_dtype=torch.float32 on CUDA."
        )
    return {
        "overflow": widen,
        "underflow": f"{widen} An epsilon must be representable in the dtype that it is added in.",
        "absorbed_update": f"Hold the running value in {wider} and use a cast copy, or use Kahan summation.",
        "cancellation": f"Keep both operands in {wider} until after the subtraction, or rearrange to "
        "avoid it (subtract the mean first; expm1, log1p).",
        "rounded_then_widened": f"Compute this value in {wider}. A cast afterwards restores nothing.",
        "narrowed_input": f"Leave this tensor out of the cast: keep it in {wider} until after it is used.",
        "index_collision": f"Keep positions, ids and ranking scores in int64 or {wider}.",
        "bad_scale": "Derive the scale from the amax of the data being cast and this format's own maximum. "
        "If outliers set that amax, scale by row or by block.",
    }[kind]
