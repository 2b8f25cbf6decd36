"""The generated `prepare(model)`, which resolves a plan and converts each layer in place.

In the templates, `script.select` keeps the lines between `#if feature` and `#end` only where they are needed.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

from precision_lab.core.formats import FP32
from precision_lab.core.ops.casts.delayed import Delayed
from ..planned_recipe import PlannedRecipe
from ..request import Request
from ..script import select, table
from .attention_calls import ATTENDING
from .bare_weights import FOLLOWING
from .cards import card_check

# The ways of running experts in transformers whose products the generated code can take over.
EXPERT_IMPLEMENTATIONS = (None, "auto", "eager", "grouped_mm")
USE_GROUPED_MM = 'Call model.set_experts_implementation("grouped_mm")'

_IMPORTS = """
#if bare
import inspect
#if fp8_attention
import os
#end
#end
import re
#if bare
from collections import namedtuple
from contextvars import ContextVar
#end
from fnmatch import fnmatchcase
#if bare
from functools import partial, update_wrapper
#end
#if only_modules
from functools import partial
#end

import torch
#if bare
from torch.utils.weak import WeakIdKeyDictionary
#end"""

_NUMBERED = """def numbered(before, after, choice, numbers):
    return {f"{before}{number}{after}": choice for number in numbers}"""

_CHOOSE = r"""def specificity(glob):
    literal, wildcards = re.subn(r"\?|\[.+?\]", "", glob.replace("*", ""))
    return len(literal), wildcards


RANKS = {glob: (specificity(glob), at) for at, glob in enumerate(PLAN)}
WILD = [glob for glob in PLAN if set(glob) & set("*?[")]


def choose(*names):
    # A glob covers all inside it. The most specific glob wins, and of equals the later one.
    if len({PLAN[name] for name in names if name in PLAN}) > 1:
        raise ValueError(f"{names} are one layer, so they need one recipe.")
    globs = []
    for name in names:
        holders = [name.rsplit(".", depth)[0] for depth in range(name.count(".") + 1)]
        globs += [glob for glob in holders if glob in PLAN and (glob == name or glob not in WILD)]
        globs += [glob for glob in WILD if fnmatchcase(name, glob) or fnmatchcase(name, glob + ".*")]
    return PLAN[max(globs, key=RANKS.get)] if globs else None


def names_of_modules(model):
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = model.module
    names = {}  # a shared module has several
    for path, module in model.named_modules(remove_duplicate=False):
        uncompiled = ".".join(part for part in path.split(".") if part != "_orig_mod")
        names.setdefault(module, []).extend([uncompiled, path])
    return names


def is_linear(layer):
    if type(layer).__name__ == "Conv1D":  # GPT-2's. A pruned one is left to compute its own weight.
        return isinstance(layer.weight, torch.nn.Parameter)
    is_out_proj = isinstance(layer, torch.nn.modules.linear.NonDynamicallyQuantizableLinear)
    return isinstance(layer, torch.nn.Linear) and not is_out_proj  # whose forward is never called
#if in_dtype


def in_dtype(dtype, forward, *args, **kwargs):
    x = next(value for value in (*args, *kwargs.values()) if torch.is_tensor(value))
    with torch.autocast(x.device.type, dtype):
        return forward(*args, **kwargs).to(x.dtype)
#end
#if held


def require_dtype(dtype, weight):
    if weight.dtype != dtype:  # autocast would quantise the weight without rounding it first
        raise TypeError(f"The recipe needs {dtype} weights: use model.to, or an FSDP policy's param_dtype.")


def in_held_dtype(dtype, layer, forward, input):
    require_dtype(dtype, layer.weight)
    return forward(input.to(dtype))
#end"""

_PREPARE = """
#if quantised
def convert(name, layer, recipe):
    # The layer only changes its class, so it keeps its parameters, hooks, pruning and training mode.
    is_conv1d = not isinstance(layer, torch.nn.Linear)
    if "forward" in vars(layer) or not (is_conv1d or type(layer).forward is torch.nn.Linear.forward):
        raise TypeError(
            f"{name!r} has a forward of its own, which converting it would drop. "
            f"Add {({name: 'bf16'})} to the plan to leave it unquantised."
        )
    if is_conv1d:  # its weight is transposed from here on
        layer.weight = torch.nn.Parameter(layer.weight.detach().T.contiguous(), layer.weight.requires_grad)
        layer.out_features, layer.in_features = layer.weight.shape
    new, kept = new_layer(layer, recipe), {"weight", "bias", *vars(torch.nn.Module())}
    vars(layer).update({key: value for key, value in vars(new).items() if key not in kept})
    if torch.nn.utils.parametrize.is_parametrized(layer):  # the class holds the computed tensors
        layer.__class__ = type(f"Parametrized{type(new).__name__}", (type(new),), dict(vars(type(layer))))
    else:
        layer.__class__ = type(new)
    layer.forward = partial(under_recipe, recipe, layer.forward)


#end
def prepare(model):
    names = names_of_modules(model)
#if quantised
    require_card()
#end
#if fp8_attention
    require_attention_kernels(names)
#end
#if bare
    weights = {module: list(own_weights(module, paths)) for module, paths in names.items()}
#end
    for module, paths in names.items():
        choice = choose(*paths)
        if is_linear(module):
#if quantised
            if choice in RECIPES:
                convert(paths[0], module, RECIPES[choice])
#end
#if held
            if choice in RECIPES and choice in DTYPES:
                module.forward = partial(in_held_dtype, DTYPES[choice], module, module.forward)
#end
#if unquantised
            if choice in UNQUANTISED:
                module.forward = partial(in_dtype, DTYPES[choice], module.forward)
#end
#if bare
            if choice in PLANNED or not has_custom_forward(module):
                module.forward = partial(unfollowed, module.forward)
                continue
#end
#if nothing
            pass  # the plan changes no layer
#end
#if convolutions
        if isinstance(module, torch.nn.modules.conv._ConvNd) and choice in CONVOLUTIONS:
            module.forward = partial(in_dtype, DTYPES[choice], module.forward)
#if bare
            module.forward = partial(unfollowed, module.forward)
            continue
#end
#end
#if attention
        if has_custom_forward(module) or isinstance(module, torch.nn.MultiheadAttention) or "" in paths:
            watch_attention(module, paths)
#end
#if bare
        if has_custom_forward(module) or isinstance(module, (torch.nn.MultiheadAttention, torch.nn.Linear)):
            inside = [weight for inner in module.modules() for weight in weights.get(inner, ())]
            module.forward = FollowedForward(module, paths, inside)
        # In eval, these would run fused kernels that call no layer.
        if isinstance(module, torch.nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        if isinstance(module, torch.nn.TransformerEncoder):
            module.use_nested_tensor = False
#if delayed
        for weight in weights[module]:
            add_scaling(weight)
#end
#end
    return model"""


def _ranges(numbers: list[int]) -> Iterator[str]:
    """Yields the source of each run of consecutive numbers. A long run is written as a `range`."""
    # Within a run, every number is at the same distance from its index.
    for _, pairs in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        yield f"*range({run[0]}, {run[-1] + 1})" if len(run) > 4 else ", ".join(map(str, run))


def _has_wildcard(glob: str) -> bool:
    return any(character in glob for character in "*?[")


def _rows_of_plain_names(request: Request, names: Iterable[str]) -> Iterator[str]:
    """Yields sorted rows of PLAN, in which names that differ only in a block's number share a row."""
    groups: dict[tuple[str, str | None, str], list[int]] = {}
    for name in names:
        label = request.globs[name].label
        if parts := re.fullmatch(r"(.*?\.)(0|[1-9][0-9]{0,8})(\..*|)", name):
            before, number, after = parts.groups()
            groups.setdefault((before, after, label), []).append(int(number))
        else:
            groups[name, None, label] = []
    for before, after, label in sorted(groups, key=str):
        numbers = groups[before, after, label]
        if len(numbers) > 1:
            yield f"**numbered({before!r}, {after!r}, {label!r}, [{', '.join(_ranges(numbers))}])"
        else:
            name = f"{before}{numbers[0]}{after}" if numbers else before
            yield f"{name!r}: {label!r}"


def _plan_rows(request: Request) -> Iterator[str]:
    """Yields the rows of the generated PLAN.

    Their order breaks ties. Two plain names never tie on a layer, so a run of those can be regrouped.
    """
    for has_wildcard, globs in groupby(request.globs, _has_wildcard):
        if has_wildcard:
            yield from (f"{glob!r}: {request.globs[glob].label!r}" for glob in globs)
        else:
            yield from _rows_of_plain_names(request, globs)


def _check_expert_implementations(request: Request) -> None:
    for stack in request.stacks:
        config = getattr(request.owner(stack), "config", None)
        implementation = getattr(config, "_experts_implementation", None)
        planned = request[stack]
        if planned and planned.is_quantised and implementation not in EXPERT_IMPLEMENTATIONS:
            reason = f"{implementation!r} experts would bypass the conversion. {USE_GROUPED_MM}"
            raise planned.refusal(reason, stack)


def _attention_dtypes(request: Request) -> list[str]:
    """Returns the rows of ATTENTION_DTYPES. Attention in float32 has none, and keeps the model's dtype."""
    in_16_bits = (planned for planned in request.attending if planned.attention_dtype != FP32)
    return [f"{planned.label!r}: {planned.attention_dtype.dtype}" for planned in in_16_bits]


def _in_16_bits(request: Request) -> list[PlannedRecipe]:
    """Returns the recipes whose dtype is bf16 or fp16."""
    return [planned for planned in request.recipes if planned.dtype != "fp32"]


def _features(request: Request) -> dict[str, bool]:
    """Returns whether each `#if` of the templates is on."""
    in_16_bits = _in_16_bits(request)
    unquantised = [planned for planned in in_16_bits if not planned.is_quantised]
    has_bare_products = request.may_have_bare_products
    has_attention_dtypes = bool(_attention_dtypes(request))
    is_delayed = any(isinstance(planned.scaled_cast, Delayed) for planned in request.quantised)
    return {
        "quantised": bool(request.quantised),
        "unquantised": bool(unquantised),
        "in_dtype": bool(unquantised) or has_attention_dtypes,
        "attention": has_attention_dtypes or bool(request.fp8_attention),
        "attention_dtypes": has_attention_dtypes,
        "fp8_attention": bool(request.fp8_attention),
        "delayed_attention": any(planned.attention.q.has_state for planned in request.fp8_attention),
        "held": any(planned.is_quantised for planned in in_16_bits),  # the model must be held in that dtype
        "convolutions": any(planned.recipe.convolutions for planned in unquantised),
        "nothing": not (request.quantised or in_16_bits or has_bare_products),
        "bare": has_bare_products,
        "only_modules": not has_bare_products,
        "experts": request.may_have_experts,
        "no_experts": not request.may_have_experts,
        "delayed": has_bare_products and is_delayed,
    }


def imports(request: Request) -> str:
    """Returns the import statements that the code of `preparation` needs."""
    return select(_IMPORTS, **_features(request))


def _tables(request: Request, needs: dict[str, bool]) -> Iterator[str]:
    """Yields the source of each constant that the templates read, besides PLAN."""
    in_16_bits = _in_16_bits(request)
    unquantised = [planned for planned in in_16_bits if not planned.is_quantised]
    if in_16_bits:
        rows = (f"{planned.label!r}: {planned.recipe.param_dtype.dtype}" for planned in in_16_bits)
        yield table("DTYPES", rows)
    if unquantised:
        yield f"UNQUANTISED = {[planned.label for planned in unquantised]!r}"
    if needs["attention_dtypes"]:
        yield table("ATTENTION_DTYPES", _attention_dtypes(request))
    if needs["bare"]:
        labels = [planned.label for planned in (*request.quantised, *unquantised)]
        yield f"PLANNED = {labels!r}  # the choices that change a product"
    if needs["convolutions"]:
        labels = [planned.label for planned in unquantised if planned.recipe.convolutions]
        yield f"CONVOLUTIONS = {labels!r}"
    if needs["experts"] and needs["quantised"]:
        yield f"EXPERT_IMPLEMENTATIONS = {EXPERT_IMPLEMENTATIONS!r}"
        yield f"USE_GROUPED_MM = {USE_GROUPED_MM!r}"


def preparation(
    request: Request, library: str = "", attention: str = "", /, **library_features: bool
) -> list[str]:
    """Returns the parts of a script that define PLAN, and a `prepare(model)` that applies it.

    `library` is the target's template. It defines `new_layer` and `under_recipe` for a Linear, and
    `multiply` and `SIDE_MULTIPLE` for bare weights. `attention` is its template for `fp8_attention`.
    """
    _check_expert_implementations(request)
    rows, needs = list(_plan_rows(request)), _features(request)
    tables = [table("PLAN", rows), *_tables(request, needs)]
    return [
        _NUMBERED if any(row.startswith("**") for row in rows) else "",
        "\n".join([*tables, select(_CHOOSE, **needs)]),
        *(card_check(request) if needs["quantised"] else ()),
        select(library, **needs, **library_features) if needs["quantised"] else "",
        select(FOLLOWING, **needs) if needs["bare"] else "",
        select(attention, **needs) if needs["fp8_attention"] else "",
        select(ATTENDING, **needs) if needs["attention"] else "",
        select(_PREPARE, **needs),
    ]
