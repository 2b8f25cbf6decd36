"""The export to Transformer Engine 2.21."""

from typing import Any

from ..formats import E5M2
from ..ops.delayed import Delayed
from ..recipes import OPERANDS
from .importing import TE_TENSORS, UNQUANTISED, read, settings
from .preparation import imports, preparation
from .request import Choice, Request
from .script import Code, call, join, member, table

_HEADER = """# For Transformer Engine 2.21. Before sharding the model or making its optimizer:
#     model = prepare(model)
# Then in each step:
#     with autocast():
#         loss = ...
#     loss.backward()
{imports}
import transformer_engine.pytorch as te
from transformer_engine.common import recipe as recipes"""

_LIBRARY = """def under_recipe(recipe, forward, input, *args):
    if recipe.delayed():  # delayed layers share the outer autocast, which updates their scales together
        return forward(input, *args)
    with te.autocast(recipe=recipe):
        return forward(input, *args)


def new_layer(old, recipe):
    weight, sides = next(old.parameters()), (old.in_features, old.out_features)
    options = {"params_dtype": weight.dtype, "device": weight.device, "init_method": torch.nn.init.zeros_}
    return te.Linear(*sides, bias=old.bias is not None, **options)
#if bare


SIDE_MULTIPLE = 32


def grouped_layer(count, device):
    # It has no weights of its own, and takes its shape from those that it is lent.
    options = {"bias": False, "use_grouped_tensor": False, "init_method": torch.nn.init.zeros_}
    layer = te.GroupedLinear(count, SIDE_MULTIPLE, SIDE_MULTIPLE, device=device, **options)
    for i in range(count):
        delattr(layer, f"weight{i}")
    return layer
#if delayed


def add_scaling(weight):
    # An amax history belongs to one weight, and is saved with the model.
    if weight.is_bare and weight.choice in RECIPES and RECIPES[weight.choice].delayed():
        tensor = getattr(weight.module, weight.attribute)
        layer = grouped_layer(len(tensor) if tensor.dim() == 3 else 1, tensor.device)
        weight.module.add_module(f"{weight.attribute}_scaling", layer)


def require_history(weight, matrices):
    if RECIPES[weight.choice].delayed():
        layer = getattr(weight.module, f"{weight.attribute}_scaling", None)
        is_whole = layer and getattr(weight.module, weight.attribute).numel() == matrices.numel()
        if not is_whole or layer.num_gemms != len(matrices):
            reason = "delayed scaling needs a module's own bare weight or stack, multiplied whole"
            raise refusal(weight, f"{reason}. Use fp8_current, or run experts with grouped_mm")
#end


STATELESS = {}


def multiply(weight, x, matrices, sizes):
    recipe, key = RECIPES[weight.choice], (weight.choice, len(sizes), x.device)
    if recipe.delayed():
        layer = getattr(weight.module, f"{weight.attribute}_scaling")
    elif (layer := STATELESS.get(key)) is None:
        layer = STATELESS[key] = grouped_layer(len(sizes), x.device)
    lent = {f"weight{i}": matrix for i, matrix in enumerate(matrices)}
    vars(layer).update(lent)
    try:
        return under_recipe(recipe, layer, x, sizes)
    finally:
        vars(layer).update(dict.fromkeys(lent))
#end"""


def nearest(choice: Choice) -> tuple[str, dict[str, Any], dict[str, Code]]:
    """The class, keywords and QParams that compute a quantised choice, or `Unsupported`.

    Keywords whose defaults come from environment variables are always given.
    """
    recipe, first = choice.recipe, choice.scaled
    (x, weight), dy = recipe.fprop.schemes, recipe.dgrad.schemes[0]
    keywords: dict[str, Any] = {
        "fp8_format": member("recipes.Format", "HYBRID" if dy.format == E5M2 else "E4M3"),
        "backward_override": "high_precision" if settings(recipe)["dgrad dy"] == UNQUANTISED else None,
    }
    square = [bool(scheme.block and scheme.block[0] > 1) for scheme in (x, weight, dy)]
    qparams: dict[str, Code] = {}
    assert first
    layout = first.scheme
    if isinstance(first, Delayed):
        kind = "DelayedScaling"
        keywords.update(
            backward_override=None,
            margin=first.margin,
            amax_history_len=first.history,
            amax_compute_algo=first.algo,
        )
    elif choice.is_mx:
        kind, keywords["enable_2d_quantization"] = "MXFP8BlockScaling", square[1]
    elif layout.scale == "e4m3":
        kind, rotated, random = (
            "NVFP4BlockScaling",
            recipe.wgrad.schemes[0].hadamard,
            dy.rounding == "stochastic",
        )
        keywords.update(
            fp8_format=member("recipes.Format", "E4M3"),
            disable_rht=not rotated,
            disable_stochastic_rounding=not random,
            disable_2d_quantization=not square[1],
            row_scaled_activation=False,
            nvfp4_4over6="none",
        )
        flags = ("random_hadamard_transform", "stochastic_rounding", "fp4_2d_quantization")
        rows = (rotated, False, False), (False, False, square[1]), (rotated, random, False)
        for tensor, row in zip(TE_TENSORS, rows, strict=True):
            qparams[f"fp4_quant_{tensor}"] = call("recipes.QParams", **dict(zip(flags, row, strict=True)))
    else:
        kind, powers = (
            "Float8BlockScaling" if layout.block else "Float8CurrentScaling",
            layout.scale == "pow2",
        )
        if layout.block:
            keywords["use_f32_scales"] = not powers
            for i, short in enumerate(("x", "w", "grad")):  # at most one tensor may have square blocks
                keywords[f"{short}_block_scaling_dim"] = 2 if square[i] and not any(square[:i]) else 1
        else:
            keywords["use_power_2_scales"] = powers
        for name in OPERANDS:
            split = bool(layout.block or getattr(recipe, name).split_accumulator)
            keywords[f"fp8_gemm_{name}"] = call("recipes.MMParams", use_split_accumulator=split)
        for tensor, scheme in zip(TE_TENSORS, (x, weight, dy), strict=True):
            qparams[f"fp8_quant_{tensor}"] = call("recipes.QParams", power_2_scale=scheme.scale == "pow2")
    choice.require(read(kind, Code(kind, **keywords, **qparams)))
    return kind, keywords, qparams


def only_delayed(request: Request) -> Choice | None:
    """Delayed scales are updated by the one autocast around the model, so a plan can have one such recipe."""
    delayed = [choice for choice in request.quantised if isinstance(choice.scaled, Delayed)]
    for choice in delayed[1:]:
        if settings(choice.recipe) != settings(delayed[0].recipe):
            raise choice.refusal(f"its delayed scaling differs from that of {delayed[0].where!r}")
    return delayed[0] if delayed else None


def write(request: Request) -> str:
    rows, lines = [], []
    for choice in request.quantised:
        kind, keywords, qparams = nearest(choice)
        rows.append(f"{choice.label!r}: {call(f'recipes.{kind}', **keywords)}")
        # Layers read these, and some versions' constructors leave them at their defaults.
        if kind.startswith("Float8"):
            lines += [f"RECIPES[{choice.label!r}].{name} = {value}" for name, value in qparams.items()]
        if keywords.get("disable_rht") is False:
            lines.append(f"# The Hadamard transform of {choice.label!r} needs the model in bfloat16.")
    if delayed := only_delayed(request):
        autocast = f'''def autocast(group=None):
    """`group` holds the ranks whose amaxes are reduced together. None stands for all."""
    return te.autocast(recipe=RECIPES[{delayed.label!r}], amax_reduction_group=group)'''
    else:
        root = request.globs.get("*")
        outer = f"recipe=RECIPES[{root.label!r}]" if root and root.scaled else "enabled=False"
        autocast = f"def autocast():\n    return te.autocast({outer})"
    header, recipes = _HEADER.format(imports=imports(request)), "\n".join([table("RECIPES", rows), *lines])
    return join(header, recipes, *preparation(request, _LIBRARY), autocast)
