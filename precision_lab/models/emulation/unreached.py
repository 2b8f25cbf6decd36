"""Refusing a plan whose entries can have no effect."""

import re

from torch import nn

from precision_lab.core.common.errors import Unsupported
from ..tracing.coverage import Coverage
from ..tracing.layers import (
    ATTENTION,
    CONVOLUTIONS,
    Layers,
    is_attention,
    is_matrix,
    joined,
    prefixes,
    te_kind,
)
from .plan import Plan

_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict
_PRODUCTS_OF_ACTIVATIONS = "matmul", "bmm", "baddbmm", "einsum"
_WITH_CONVOLUTIONS = "convolutions follow a recipe only with lab.recipe(..., convolutions=True)."


def require_no_te_layers(layers: Layers) -> None:
    """Refuses a model with layers of Transformer Engine, whose kernels multiply out of torch's sight."""
    for name, module in layers.modules.items():
        if (kind := te_kind(module)) and any(map(is_matrix, module.parameters(recurse=False))):
            raise Unsupported(
                f"{name or 'The model'} is a {kind} of Transformer Engine, whose products no recipe can "
                "replace. lab.watch measures recipes on such a model while it trains. To use emulate, "
                "compare or search, build the model from torch.nn layers."
            )


def require_no_latent_cache(plan: Plan, layers: Layers) -> None:
    """Refuses `kv_cache` for attention that declares a latent, since its K and V are never stored."""
    for name, module in layers.modules.items():
        recipe = plan[joined(name, ATTENTION)] if getattr(module, "kv_lora_rank", None) else None
        if recipe and recipe.kv_cache:
            raise Unsupported(
                f"{name or 'The model'} has latent attention, so a server caches its latent and not the "
                "K and V that kv_cache casts. Cast the input of the layer that expands the latent: "
                "{'*.kv_b_proj': lab.recipe('fp32', fprop=lab.Product('e4m3', 'fp32'))}."
            )


def require_reachable(plan: Plan, layers: Layers) -> None:
    """Refuses a narrow glob that names only torch's own modules, of kinds that no recipe of its can cover."""
    names_by_glob: dict[str, list[str]] = {}
    for name in *layers.modules, *layers.weights:
        for glob in plan.globs_for(name):
            names_by_glob.setdefault(glob, []).append(name)
    for glob, names in names_by_glob.items():
        recipe = plan.recipes[glob]
        owners = [layers.modules[layers.owner(name)] for name in names]
        weights = [owner for name, owner in zip(names, owners, strict=True) if name in layers.weights]
        are_torch_modules = all(type(owner).__module__.startswith("torch.nn.modules") for owner in owners)
        if not recipe.is_narrow or not are_torch_modules:
            continue
        if all(isinstance(owner, CONVOLUTIONS) and not recipe.convolutions for owner in weights):
            way_out = _WITH_CONVOLUTIONS if weights else "it holds no weight matrix."
            raise ValueError(f"{glob!r} asks for {recipe.name}, and can reach no matrix product: {way_out}")


def require_reached(plan: Plan, layers: Layers, coverage: Coverage) -> bool:
    """Returns whether every glob has reached a product.

    It refuses a run in which a narrow glob, or the whole plan, met the model and changed nothing.
    """
    _require_whole(plan, layers, coverage)
    _require_attention(plan, coverage)
    covered = {site for site, _ in coverage.covered} | coverage.reachable
    covered |= {site for site, _ in coverage.left_out if plan.is_idle_head(site)}
    experts = {
        joined(stack, str(i)) for stack in coverage.stacks_run for i in range(layers.stacks.get(stack, 0))
    }
    reached = {glob for name in covered | experts for glob in plan.globs_for(name)}
    if len(reached) == len(plan.recipes) and reached:
        return True
    weights_run = {name for name in layers.weights if layers.owner(name) in coverage.modules_run}
    ran = coverage.modules_run | weights_run
    ran |= {site for site, _ in coverage.left_out}
    met = {glob for name in ran for glob in plan.globs_for(name)}
    ran_whole = "" in coverage.modules_run
    for glob, recipe in plan.recipes.items():
        if recipe.is_narrow and glob in met - reached and (ran_whole or reached or coverage.left_out):
            raise ValueError(
                f"{glob!r} asks for {recipe.name}, and reached no product. {_why(plan, glob, coverage)}"
            )
    changes_inputs = (root := plan[""]) is not None and root.cast_inputs
    if ran_whole and not reached and not changes_inputs and not _names_idle_expert(plan, layers, coverage):
        raise ValueError(
            f"The model ran, and the plan covered none of its products. {_why(plan, None, coverage)}"
        )
    return False


def _require_attention(plan: Plan, coverage: Coverage) -> None:
    """Refuses a glob for attention that lacks the settings, or met only kinds that it cannot follow."""
    reached = {glob for site, _ in coverage.covered if is_attention(site) for glob in plan.globs_for(site)}
    for glob, recipe in plan.recipes.items():
        if glob in reached or "" not in coverage.modules_run:
            continue
        if is_attention(glob) and recipe.is_narrow and not recipe.covers_attention:
            raise ValueError(
                f"{glob!r} names attention, which follows only a recipe with attention= or kv_cache=, "
                f"such as lab.recipe({recipe.name!r}, attention='fp8')."
            )
        left_out_ops = [
            op
            for site, op in coverage.left_out
            if ("attention" in op or op in _PRODUCTS_OF_ACTIVATIONS)
            and plan.recipe_for_attention(site) is recipe
        ]
        if left_out_ops or (is_attention(glob) and recipe.covers_attention):
            why = (
                f"It cannot follow this use of {left_out_ops[0]} as attention."
                if left_out_ops
                else "None ran there."
            )
            raise ValueError(f"{glob!r} asks for attention under {recipe.name}, and reached none. {why}")


def _require_whole(plan: Plan, layers: Layers, coverage: Coverage) -> None:
    """Refuses a recipe of its own for a part of a weight that the model multiplies only with other parts."""
    sites = {site for site, _ in coverage.covered + coverage.left_out}
    whole = (sites & layers.weights) - coverage.stacks_run
    parts = [joined(stack, str(number)) for stack in whole for number in range(layers.stacks.get(stack, 0))]
    whole |= {site.rpartition(".")[0] for site in sites if re.search(r"(^|\.)\d+-\d+$", site)}
    for glob in plan.recipes.keys() - sites - layers.modules.keys() - layers.weights:
        holder, _, last = glob.rpartition(".")
        if holder in whole and re.fullmatch(r"[\d-]+", last):
            parts.append(glob)
    for part in sorted(parts):
        holder = part.rpartition(".")[0]
        if plan[part] != plan[holder]:
            raise ValueError(
                f"{part!r} cannot have a recipe of its own, because no product with it alone was found. "
                f"Name the whole of {holder!r}."
            )


def _names_idle_expert(plan: Plan, layers: Layers, coverage: Coverage) -> bool:
    """Returns whether the plan names an item of a list that did not run, although others of that list did."""
    ran = coverage.modules_run | {site for site, _ in coverage.left_out}
    active = {prefix for name in ran for prefix in prefixes(name)}
    for name in (layers.modules.keys() | layers.weights) - active:
        holder = next(prefix for prefix in prefixes(name) if prefix in active)
        if isinstance(layers.modules.get(holder), _CONTAINERS) and plan.globs_for(name):
            return True
    return False


def _why(plan: Plan, glob: str | None, coverage: Coverage) -> str:
    """Returns a sentence on what was left out under the glob, or under the whole plan if it is None."""
    ops = {op: None for layer, op in coverage.left_out if glob is None or glob in plan.globs_for(layer)}
    if not ops:
        return "Nothing there multiplies by a weight matrix."
    way_out = " Note that " + _WITH_CONVOLUTIONS if any(op.startswith("conv") for op in ops) else ""
    if "TorchScript" in ops:
        way_out += " Pass the module as it was before scripting or tracing."
    return f"Left out: {', '.join(ops)}.{way_out}"
