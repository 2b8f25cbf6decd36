"""Writes the text for Transformer Engine, from the recipes that the other files here spell."""

from precision_lab.core.common.errors import Unsupported
from precision_lab.core.ops.casts.delayed import Delayed
from ..generated.preparation import imports, preparation
from ..planned_recipe import PlannedRecipe
from ..request import Request
from ..script import call, join, table
from ..settings import settings
from . import attention as te_attention
from .builtin import TeRecipe, builtin_recipe
from .custom import custom_recipe
from .limits import conditions, require_kernels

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


def only_delayed(request: Request) -> PlannedRecipe | None:
    """Returns the plan's recipe with delayed scaling, or None. Refuses a second one with other settings.

    The one autocast around the model updates all delayed scales, and it takes a single recipe.
    """
    delayed = [planned for planned in request.quantised if isinstance(planned.scaled_cast, Delayed)]
    for planned in delayed[1:]:
        if settings(planned.recipe) != settings(delayed[0].recipe):
            raise planned.refusal(f"its delayed scaling differs from that of {delayed[0].where!r}")
    return delayed[0] if delayed else None


def _source(te_recipe: TeRecipe) -> str:
    return repr(call(f"recipes.{te_recipe.kind}", **te_recipe.keywords))


def _sharing_with_attention(te_recipe: TeRecipe, attention: TeRecipe | None) -> TeRecipe | None:
    """Returns the linear layers' recipe with `fp8_dpa` on, if that computes the attention too, or None."""
    if attention is None or attention.kind != te_recipe.kind:
        return None
    shared = te_recipe._replace(keywords=te_recipe.keywords | {"fp8_dpa": True})
    return shared if shared.computed_attention() == attention.computed_attention() else None


def _definitions(request: Request) -> list[str]:
    """Returns the source of each qfactory that a `CustomRecipe` needs, and then the tables of recipes."""
    attentions = {planned: te_attention.attention_recipe(planned) for planned in request.fp8_attention}
    attention_sources = {planned: _source(te_recipe) for planned, te_recipe in attentions.items()}
    factories: list[str] = []
    rows, lines = [], []
    for planned in request.quantised:
        try:
            te_recipe = builtin_recipe(planned)
        except Unsupported:
            # Only DelayedScaling's scales are updated by the outer autocast.
            if any(cast.has_state for _, _, cast in planned.recipe.casts()):
                raise
            factory, te_recipe = custom_recipe(planned, f"quantizers_{len(factories) + 1}")
            factories.append(factory)
        require_kernels(planned)
        table_entry = f"RECIPES[{planned.label!r}]"
        if shared := _sharing_with_attention(te_recipe, attentions.get(planned)):
            te_recipe = shared
            attention_sources[planned] = table_entry
        rows.append(f"{planned.label!r}: {_source(te_recipe)}")
        lines += [f"{table_entry}.{name} = {value}" for name, value in te_recipe.assigned.items()]
        lines += conditions(planned)
    if attention_sources:
        attention_rows = (f"{planned.label!r}: {source}" for planned, source in attention_sources.items())
        lines += [table("ATTENTION_RECIPES", attention_rows), te_attention.conditions(request)]
    return [*factories, "\n".join([table("RECIPES", rows), *lines])]


def _autocast(request: Request) -> str:
    """Returns the source of `autocast()`, which goes around the whole forward pass.

    The scales of a forward pass are updated when the outermost autocast ends, if that one is enabled.
    """
    root = request.globs.get("*")
    delayed = only_delayed(request)
    if delayed:
        options = f"recipe=RECIPES[{delayed.label!r}]"
    elif root and root.is_quantised:
        options = f"recipe=RECIPES[{root.label!r}]"
    elif request.fp8_attention:
        options = f"recipe=ATTENTION_RECIPES[{request.fp8_attention[0].label!r}]"
    else:
        options = "enabled=False"
    # FP8 attention has amaxes to reduce under any recipe, since its kernels always delay two scales.
    if not delayed and not request.fp8_attention:
        return f"def autocast():\n    return te.autocast({options})"
    return f'''def autocast(group=None):
    """`group` holds the ranks whose amaxes are reduced together. None stands for all."""
    return te.autocast({options}, amax_reduction_group=group)'''


def write(request: Request) -> str:
    definitions, autocast = _definitions(request), _autocast(request)
    header = _HEADER.format(imports=imports(request))
    if request.fp8_attention:
        header += "\nfrom transformer_engine.pytorch.cpp_extensions.fused_attn import META_S"
        header += "\nfrom transformer_engine.pytorch.quantization import FP8GlobalStateManager"
    return join(header, *definitions, *preparation(request, _LIBRARY, te_attention.LIBRARY), autocast)
