"""The fix for a fault, chosen from the ops that the code really has."""

from collections.abc import Collection

from ..common.display import number
from . import aten
from .diagnosis import Diagnosis, scaling_of
from .experiments import Experiments
from .narrow_products import flag_of
from .sites import Site
from .tape import Op, Ref, Storage, as_number, consumers, history_of, producer, upstream
from .thresholds import NEARBY, SHARE

_MAXIMA = frozenset({"amax", "amin", "aminmax", "max", "min", "linalg_vector_norm", "quantile"})


def _adds_one(op: Op) -> bool:
    """Returns whether the op is x + 1, x − 1 or 1 − x."""
    return op.base in ("add", "sub", "rsub") and any(_is_one(arg) for arg in op.args[:2])


def _is_one(arg: object) -> bool:
    return not isinstance(arg, Ref) and as_number(arg) in (1, -1)


def _squares(op: Op) -> bool:
    is_own_product = op.base in ("mul", "mm", "bmm") and len({ref.storage for ref in op.reads}) == 1
    return (op.base == "pow" and as_number(op.args[1]) == 2) or (is_own_product and len(op.reads) == 2)


def _is_variance(subtraction: Op) -> bool:
    """Returns whether the op subtracts the square of a mean from a mean of squares."""
    sides = [history_of(ref, 3) for ref in subtraction.operands]
    are_squares = len(sides) == 2 and all(any(map(_squares, side)) for side in sides)
    return are_squares and all(any(op.base in aten.SUMS | {"cumsum"} for op in side) for side in sides)


def _goes_to_log(op: Op) -> bool:
    """Returns whether the op's result goes into a logarithm, directly or after an addition or a clamp."""
    users = consumers(op)
    adjustments = [user for user in users if user.base in aten.ADDITIONS | aten.CLAMPS]
    later = [user for adjustment in adjustments for user in consumers(adjustment)]
    return any(user.base == "log" for user in users + later)


def _standard_cure(op: Op, magnifier: Op | None) -> str | None:
    """Returns advice to use a function that computes this op and the next in one step, if torch has one."""
    users, goes_to_log = consumers(op), _goes_to_log(op)
    after = {user.base for user in users}
    if magnifier and magnifier.base == "sub" and _is_variance(magnifier):
        return "Use two passes: subtract the mean first, then square, as torch.var does."
    if op.base == "softmax" and goes_to_log:
        return "Use log_softmax in place of softmax followed by log."
    if op.base == "sigmoid" and goes_to_log:
        return "Use logsigmoid, of x or of −x, in place of sigmoid followed by log."
    if op.base == "exp" and any(_adds_one(user) and user.base == "add" for user in users) and goes_to_log:
        return "Use softplus(x) or logaddexp in place of log(1 + exp(x))."
    if op.base == "exp" and any(_adds_one(user) and user.base != "add" for user in users):
        return "Use expm1(x) in place of exp(x) − 1."
    if op.base == "exp" and "log1p" in after:
        return "Use softplus(x) for log1p(exp(x)), and log(−expm1(x)) for log1p(−exp(x))."
    if _adds_one(op) and "log" in after:
        source = producer(op.operands[0]) if op.operands else None
        if source and source.base == "exp":
            return "Use softplus(x) in place of log(1 + exp(x))."
        return "Use log1p(x) in place of log(1 + x)."
    return None


def _scale_fix(diagnosis: Diagnosis) -> str:
    """Returns the fix for a bad scale, which depends on whether it comes from the data's own amax."""
    op, clips = diagnosis.site.first, "largest" in diagnosis.evidence
    if op.exact_form:
        return "Compute the scale in float32, and put its floor far lower, such as at 1e-12."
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


def fix_for(experiments: Experiments, diagnosis: Diagnosis, wide: Collection[Site]) -> str:
    """Returns a sentence that tells how to repair this fault."""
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
    if cure := _standard_cure(op, diagnosis.magnifier.op if diagnosis.magnifier else None):
        return cure
    wider = _wider_dtype(experiments, diagnosis, wide)
    in_optimiser = len(op.location.instruction) > 1  # only an optimiser's frames add offsets to the user's
    if op.exact_form:
        return f"The clamp hides the problem. Compute these values in {wider}, and move or remove the bound."
    if kind in ("overflow", "underflow") and op.base in ("exp", "softmax", "sigmoid", "prod", "cumprod"):
        return "Stay in log space (log_softmax, logsumexp, a sum of logs), or subtract the maximum first."
    if kind in ("underflow", "absorbed_update") and in_optimiser:
        return (
            f"Keep master weights and the optimiser's state in {wider}, and cast a copy for the forward pass."
        )
    if "error_with_wide_accumulator" in diagnosis.evidence:
        return f"Run this op on {wider} operands, and cast only its result."
    if kind == "overflow" and op.base in aten.PRODUCTS:
        return f"Multiply in {wider}, or scale an operand down before the product."
    if kind == "underflow" and (op.location.backward or op.is_cast):
        return f"Scale these values up before storing them (as a loss scale does), or keep them in {wider}."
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
        "absorbed_update": f"Hold the sum in {wider} and use a cast copy, or keep the small part apart.",
        "cancellation": f"Compute these steps in {wider} until after the subtraction, or avoid it.",
        "rounded_then_widened": f"Compute this value in {wider}. A cast afterwards restores nothing.",
        "narrowed_input": f"Leave this tensor out of the cast: keep it in {wider} until after it is used.",
        "index_collision": f"Keep positions, ids and ranking scores in int64 or {wider}.",
    }[kind]
