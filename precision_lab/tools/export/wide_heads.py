"""`wide_heads` as entries of a plan, since exported code goes by names alone."""

from dataclasses import replace

from precision_lab.core.common.errors import Unsupported
from precision_lab.core.recipes import Recipe
from precision_lab.models.emulation.plan import Plan
from precision_lab.models.tracing.layers import Layers, prefixes


def _without_wide_heads(recipe: Recipe) -> Recipe:
    return replace(recipe, wide_heads=False)


def with_named_heads(plan: Plan, layers: Layers, target: str) -> Plan:
    """Returns an equivalent plan without `wide_heads`, in which the head and the routers have entries."""
    unquantised = {recipe.unquantised for recipe in plan.recipes.values() if recipe.wide_heads}
    wanted = {name: recipe for name in (*layers.modules, *sorted(layers.weights)) if (recipe := plan[name])}
    wide = {name for name, recipe in wanted.items() if recipe in unquantised}
    # An entry covers all that is inside it, so a weight in there needs its own to stay as it was.
    inside = {name for name in layers.weights if wide.intersection(prefixes(name))}
    entries = plan.recipes | {name: recipe for name, recipe in wanted.items() if name in wide | inside}
    named = Plan({glob: _without_wide_heads(recipe) for glob, recipe in entries.items()}, layers)
    for name in sorted(inside & wanted.keys()):
        if named[name] != _without_wide_heads(wanted[name]):
            longest = max(named.globs_for(name), key=len)
            raise Unsupported(
                f"{target} cannot express wide_heads for {name!r}: the glob {longest!r} would win over "
                "that name. Write the glob with fewer characters."
            )
    return named
