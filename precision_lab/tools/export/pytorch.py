"""The export to torch alone: autocast, loss scaling, matmul flags and an FSDP2 policy."""

from precision_lab.core.recipes import RECIPES
from .generated.preparation import imports, preparation
from .planned_recipe import PlannedRecipe
from .request import Request
from .script import join

_STEP = """#     scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()
{imports}
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
scaler = torch.amp.GradScaler(DEVICE, enabled={scaling})  # only fp16's gradients need loss scaling

torch.backends.cuda.matmul.allow_tf32 = {tf32}
# Keep every partial sum in float32.
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
torch.backends.cuda.matmul.allow_fp16_accumulation = False"""

_AUTOCAST_IMPORTS = "from contextlib import contextmanager\nfrom functools import partial\n\nimport torch"

_AUTOCAST = """@contextmanager
def autocast():
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # on a CPU, fused layers do not give way to autocast
    try:
        with torch.autocast(DEVICE, {options}):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)"""

_AUTOCAST_EXPERTS = """def cast_experts(library, name, x, stack, *args, **kwargs):
    dtype, op = torch.get_autocast_dtype(DEVICE), getattr(getattr(torch.ops, library), name)
    with torch.autocast(DEVICE, enabled=False):
        return op(x.to(dtype), stack.to(dtype), *args, **kwargs)


# The products of experts have no autocast rule. These hold for as long as RULES lives.
RULES = []
for op in ("aten", "_grouped_mm"), ("transformers", "grouped_mm_fallback"):
    RULES.append(torch.library.Library(op[0], "IMPL"))
    RULES[-1].impl(op[1], partial(cast_experts, *op), f"Autocast{DEVICE.upper()}", allow_override=True)"""

_SHARD = '''def shard(model, blocks=(), **options):
    """FSDP2. By default it would round every float that enters a block, rotary angles among them."""
    policy = partial(MixedPrecisionPolicy, param_dtype={dtype}, reduce_dtype=torch.float32)
    for block in blocks:
        fully_shard(block, mp_policy=policy(cast_forward_inputs=False), **options)
    return fully_shard(model, mp_policy=policy(cast_forward_inputs={cast}), **options)'''


def _recipe_of_whole_model(request: Request) -> PlannedRecipe | None:
    """Returns the plan's only recipe if one autocast around the model can apply it, and otherwise None."""
    # One autocast gives attention the dtype of the layers.
    is_alike = all(planned.attention_dtype == planned.recipe.param_dtype for planned in request.attending)
    return request.globs.get("*") if len(request.recipes) == 1 and is_alike else None


def _uses_tf32(planned: PlannedRecipe) -> bool:
    return planned.recipe.fprop.left == RECIPES["tf32"].fprop.left


def _with_one_autocast(request: Request, planned: PlannedRecipe, step: str) -> str:
    """Returns the export of a plan that gives the whole model this one recipe."""
    dtype, casts_inputs = planned.recipe.param_dtype.dtype, bool(planned.recipe.cast_inputs)
    why = "It is what casts the inputs" if casts_inputs else "It is optional"
    usage = f"# shard(model, blocks) applies FSDP2. {why}. In each step:\n#     with autocast(): loss = ...\n"
    is_16_bit = planned.dtype != "fp32"
    return join(
        usage + step,
        _AUTOCAST_EXPERTS if is_16_bit and request.may_have_experts else "",
        _AUTOCAST.format(options=dtype if is_16_bit else "enabled=False"),
        _SHARD.format(dtype=dtype, cast=casts_inputs),
    )


def write(request: Request) -> str:
    """Returns the script: one autocast where that is enough, and otherwise a `prepare(model)`."""
    whole_model = _recipe_of_whole_model(request)
    tf32 = next(filter(_uses_tf32, request.recipes), None)
    for planned in request.recipes:
        planned.require(RECIPES["tf32" if tf32 and planned.dtype == "fp32" else "fp32"])
        if planned.recipe.keep:
            raise planned.refusal(f"FSDP casts all inputs or none, so it has no keep={planned.recipe.keep!r}")
        if planned.recipe.cast_inputs and not whole_model:
            raise planned.refusal(
                "cast_inputs needs one recipe for the whole model, as FSDP's param_dtype does"
            )
    if tf32 and "*" not in request.globs:
        raise tf32.refusal("allow_tf32 holds for the whole process, so the plan needs an entry for '*'")
    step = _STEP.format(
        imports=_AUTOCAST_IMPORTS if whole_model else imports(request),
        scaling=any(planned.dtype == "fp16" for planned in request.recipes),
        tf32=bool(tf32),
    )
    if whole_model:
        return _with_one_autocast(request, whole_model, step)
    usage = "# Call prepare(model) once, and shard(model, blocks) after it for FSDP2. Then in each step:\n"
    return join(usage + step, *preparation(request), _SHARD.format(dtype=None, cast=False))
