"""The fix for a fault, chosen from the ops that the code really has."""

import math
from collections.abc import Collection, Sequence

from precision_lab.core.common.display import number
from ..judging.diagnosis import Diagnosis, scaling_of
from ..judging.experiments import Experiments
from ..recording import aten
from ..recording.precision import of_dtype
from ..recording.special_ops import flag_of
from ..recording.tape import Op, Storage, as_number, consumers, downstream, history_of, producer, upstream
from ..replaying.sites import Site
from ..thresholds import COARSE, HEADROOM, NEARBY, SHARE

_MAXIMA = frozenset({"amax", "amin", "aminmax", "max", "min", "linalg_vector_norm", "quantile"})
# Chains of steps that one of torch's functions computes without rounding in between.
_CURES = {
    ("softmax", "log"): "Use log_softmax in place of softmax followed by log.",
    ("sigmoid", "log"): "Use logsigmoid(x) in place of log(sigmoid(x)).",
    ("sigmoid", "minus one", "log"): "Use logsigmoid(−x) in place of log(1 − sigmoid(x)).",
    ("exp", "plus one", "log"): "Use softplus(x) in place of log(1 + exp(x)).",
    ("exp", "log1p"): "Use softplus(x) for log1p(exp(x)), and log(−expm1(x)) for log1p(−exp(x)).",
    ("exp", "minus one"): "Use expm1(x) in place of exp(x) − 1.",
    ("exp", "sum", "log"): "Use logsumexp(x) in place of log(sum(exp(x))).",
    ("exp", "sum", "div"): "Use softmax(x) in place of exp(x) / sum(exp(x)).",
    ("prod", "log"): "Use the sum of the logarithms in place of the logarithm of the product.",
    ("plus one", "log"): "Use log1p(x) in place of log(1 + x).",
    ("minus one", "log"): "Use log1p(−x) in place of log(1 − x).",
}


def _step_name(op: Op) -> str:
    """Returns the op's name in `_CURES`, where "minus one" is x − 1 or 1 − x."""
    numbers = [arg for arg in op.args[:2] if isinstance(arg, int | float)]
    if op.base in ("add", "sub", "rsub") and numbers == [1]:
        return "plus one" if op.base == "add" else "minus one"
    return op.base


def _chain(op: Op, steps: Sequence[str]) -> list[Op]:
    """Returns the ops that take these steps one after another, starting with `op`, or [] if none do."""
    if _step_name(op) != steps[0]:
        return []
    if len(steps) == 1:
        return [op]
    return next(([op, *rest] for user in consumers(op) if (rest := _chain(user, steps[1:]))), [])


def _squares(op: Op) -> bool:
    is_own_product = op.base in ("mul", "mm", "bmm") and len({ref.storage for ref in op.reads}) == 1
    return (op.base == "pow" and as_number(op.args[1]) == 2) or (is_own_product and len(op.reads) == 2)


def _two_passes(experiments: Experiments, subtraction: Op) -> list[Op]:
    """Returns the ops of a mean of squares minus the square of a mean, if two passes would do better."""
    sides = [history_of(ref, 3) for ref in subtraction.operands]
    squares = [next(filter(_squares, side), None) for side in sides]
    sums = [next((op for op in side if op.base in aten.SUMS | {"cumsum"}), None) for side in sides]
    if len(sides) != 2 or not (all(squares) and all(sums)):
        return []
    # Two passes still round the mean, which matters if the code also subtracts it from the data.
    size, mean = experiments.trace.size, sums[1]
    assert mean and squares[1]
    roundoff = mean.precision.roundoff if mean.precision else 0.0
    is_coarse = roundoff**2 * size[squares[1]] > COARSE**2 * size[subtraction]
    if is_coarse and not all(map(_squares, consumers(mean))):
        return []
    starts = [op for op in squares + sums if op]
    return [op for op in downstream(starts, 3) if op in sides[0] | sides[1]]


def _standard_cure(
    experiments: Experiments, diagnosis: Diagnosis, wide: Collection[Site], others: set[Site]
) -> str | None:
    """Returns advice to use another formula, if a replay in which that formula's steps are wide is right."""
    op, outcome = diagnosis.site.first, diagnosis.outcome
    starts = [op, *filter(None, map(producer, op.operands))]
    chains = [(cure, _chain(start, steps)) for steps, cure in _CURES.items() for start in starts]
    # No formula cures an overflow whose result the code also uses elsewhere.
    needed = consumers(op) if op in experiments.too_large else []
    needed = [user for user in needed if user.location.backward == op.location.backward]
    cures = [(cure, chain[:-1]) for cure, chain in chains if {op, *needed} <= set(chain)]
    if diagnosis.magnifier and diagnosis.magnifier.op.base == "sub":
        advice = "Use two passes: subtract the mean first, then square, as torch.var does."
        cures.insert(0, (advice, _two_passes(experiments, diagnosis.magnifier.op)))
    enough = max(outcome.limit(diagnosis.site.precision.roundoff), 2 * experiments.without(wide)[outcome])
    for cure, ops in cures:
        sites = {experiments.site_of[step] for step in ops if step in experiments.site_of}
        if sites and experiments.without(sites | others)[outcome] <= enough:
            return cure
    return None


def _loss_scale(experiments: Experiments, site: Site) -> int | None:
    """Returns a power of two that brings this site's gradients into range and keeps the others in it."""
    size, precision = experiments.trace.size, site.precision
    gradients = [
        op
        for op in experiments.ops
        if (op.location.backward or op.base == "ones_like") and of_dtype(op.targets[0].dtype) == precision
    ]  # the loss's own gradient is the scale itself
    largest = max((size[op] for op in gradients), default=0) or precision.highest
    scale = 2 ** math.floor(math.log2(precision.highest / HEADROOM / largest))
    is_enough = all(size[op] * scale >= precision.min_normal for op in site.ops if size[op])
    return scale if is_enough and scale > 1 else None


def _scale_fix(diagnosis: Diagnosis) -> str:
    """Returns the fix for a bad scale, which depends on whether it comes from the data's own amax."""
    op, clips = diagnosis.site.first, "largest" in diagnosis.evidence
    if op.base == "quantize":
        return "Use a scale from this tensor's own amax, or give delayed scaling a margin."
    scaling = scaling_of(op)
    behind = upstream(filter(None, [scaling]), NEARBY)
    data = {ref.storage for ref in scaling.reads} if scaling else set()
    casts = [step for step in behind if step.is_cast and step.targets[0].storage in data]
    data |= {ref.storage for step in casts for ref in step.operands}
    maxima = [step for step in behind if step.base in _MAXIMA]
    uses_own_amax = any(ref.storage in data for step in upstream(maxima, 3) for ref in step.reads)
    if not uses_own_amax:
        source = "The scale comes from another tensor's amax. " if maxima else ""
        return f"{source}Derive the scale from the amax of the data being cast."
    if clips:
        top = diagnosis.evidence.get("format_max", diagnosis.site.precision.highest)
        return (
            f"The scale takes the largest value to {number(diagnosis.evidence['largest'], 4)}. "
            f"It must land within {top:g}: check the constant, how the scale is rounded, and any limit on it."
        )
    return "A few large values set the scale. Use one for each row or block, or keep those values apart."


def keep_stored_wide(storage: Storage) -> str:
    """Returns the fix for a tensor that was stored in too narrow a dtype."""
    cause = "Module.to(dtype) casts buffers too. " if storage.role == "buffer" else ""
    return f"{cause}Keep this tensor in float32 from where it is made until after it is used."


def _wider_dtype(experiments: Experiments, diagnosis: Diagnosis, wide: Collection[Site]) -> str:
    """Returns the dtype to recommend: "float32", unless that would not be enough."""
    precision, outcome = diagnosis.site.precision, diagnosis.outcome
    if precision.bits >= 32:
        return "float64"
    if not experiments.is_cheap:  # its replays ran in float32
        needs_more_range = diagnosis.kind in ("overflow", "underflow") and not precision.has_short_range
        return "float64" if needs_more_range else "float32"
    enough = max(2 * experiments.without(wide)[outcome], SHARE * min(diagnosis.harm, 1))
    narrower = [site for site in wide if site.precision.bits < 32]
    return "float32" if experiments.without(narrower, in_float32=True)[outcome] <= enough else "float64"


def fix_for(experiments: Experiments, diagnosis: Diagnosis, wide: Collection[Site], others: set[Site]) -> str:
    """Returns a sentence that tells how to repair this fault, if the `others` are repaired too."""
    kind, op = diagnosis.kind, diagnosis.site.first
    if kind == "bad_scale":
        return _scale_fix(diagnosis)
    if diagnosis.site.precision.wraps:
        if op.is_cast:
            return "Clamp the values to the integer dtype's range before this cast, or cast to a wider one."
        if diagnosis.site.precision.bits == 64:
            return "Convert an operand to float64 before this arithmetic, as with x.double()."
        return "Convert an operand to int64 before this arithmetic, as with x.long()."
    if op.narrowed_to and _wider_dtype(experiments, diagnosis, wide) == "float32":
        flag = "torch.backends.{}.{}.fp32_precision".format(*flag_of(op.base, op.targets[0].storage.device))
        return (
            f"A flag lets this float32 product round its operands to {op.narrowed_to}. Set {flag} = 'ieee'."
        )
    if cure := _standard_cure(experiments, diagnosis, wide, others):
        return cure
    wider = _wider_dtype(experiments, diagnosis, wide)
    in_optimiser = len(op.location.instruction) > 1  # only an optimiser's frames add offsets to the user's
    if op.exact_form:
        return f"The clamp hides the problem. Compute these values in {wider}, and move or remove the bound."
    if kind in ("underflow", "absorbed_update") and in_optimiser:
        return (
            f"Keep master weights and the optimiser's state in {wider}, and cast a copy for the forward pass."
        )
    if "error_with_wide_accumulator" in diagnosis.evidence:
        return f"Run this op on {wider} operands, and cast only its result."
    if kind == "underflow" and op.location.backward and (scale := _loss_scale(experiments, diagnosis.site)):
        return f"Multiply the loss by {scale:,}, and divide the gradients by that in {wider}."
    if kind == "underflow" and op.is_cast:
        return f"Leave these values out of the cast: keep them in {wider} until after they are used."
    if kind == "rounded_then_widened" and op.base in aten.PRODUCTS and wider == "float32":
        return (
            "Widen the operands, not the result: a.float() @ b.float(), or out_dtype=torch.float32 on CUDA."
        )
    if kind == "narrowed_input" and (op.name == "lift_fresh" or not op.is_cast):
        return f"Make this tensor in {wider}, and keep it so until after it is used."
    if kind == "narrowed_input" and op.targets[0].storage.name:
        return keep_stored_wide(op.targets[0].storage)
    return {
        "overflow": f"Compute this step in {wider}, and cast back only once the values are in range again.",
        "underflow": f"Compute this step in {wider}, and cast back only once the values are in range again.",
        "absorbed_update": f"Hold the sum in {wider} for as long as its small part matters.",
        "cancellation": f"Compute these steps in {wider} until after the subtraction.",
        "rounded_then_widened": f"Compute this value in {wider}. A cast afterwards restores nothing.",
        "narrowed_input": f"Leave this tensor out of the cast: keep it in {wider} until after it is used.",
        "index_collision": f"Keep positions, ids and ranking scores in int64 or {wider}.",
    }[kind]
