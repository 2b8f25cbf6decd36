"""How much of a model's matrix work ran under a recipe, and whether a plan reached what it names."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import nn

from ..common.display import percent
from .layers import CONVOLUTIONS, Layers, joined, prefixes
from .plan import Plan

if TYPE_CHECKING:
    import pandas

_CONTAINERS = nn.ModuleList, nn.ModuleDict


def share_text(share: float) -> str:
    """As a percentage, which reads 100% only if nothing is missing."""
    return percent(share if share == 1 else min(share, 0.999))


class Coverage:
    """FLOPs are those of the forward pass, with a multiplication and an addition as two."""

    def __init__(self) -> None:
        self.covered: Counter[tuple[str, str]] = Counter()  # by layer and op
        self.left_out: Counter[tuple[str, str]] = Counter()
        self.modules_run: set[str] = set()
        self.stacks_run: set[str] = set()  # any of their experts could have been covered, given tokens
        self.fused: set[str] = set()  # layers that were covered as part of another's matrix

    @property
    def share(self) -> float:
        return self.covered.total() / (self.covered.total() + self.left_out.total() or 1)

    def table(self) -> "pandas.DataFrame":
        import pandas

        rows = [
            (*key, flops, counts is self.covered)
            for counts in (self.covered, self.left_out)
            for key, flops in counts.items()
        ]
        table = pandas.DataFrame(rows, columns=["layer", "op", "flops", "covered"])
        return table.assign(share=table.flops / table.flops.sum())

    def omissions(self) -> Iterator[str]:
        """One phrase for each op that was left out, the largest first."""
        total = self.covered.total() + self.left_out.total()
        by_op: dict[str, Counter[str]] = {}
        for (layer, op), flops in self.left_out.items():
            by_op.setdefault(op, Counter())[layer] += flops
        for op, layers in sorted(by_op.items(), key=lambda pair: -pair[1].total()):
            where = layers.most_common(1)[0][0] or "the model"
            others = f" and {len(layers) - 1} more" if len(layers) > 1 else ""
            yield f"{share_text(layers.total() / (total or 1))} {op} (in {where}{others})"

    def rows(self) -> Iterator[tuple[str, str]]:
        """For a result's display."""
        yield "coverage", f"{share_text(self.share)} of the matrix FLOPs ran under a recipe"
        yield from (("left out", omission) for omission in self.omissions())


def require_reachable(plan: Plan, layers: Layers) -> None:
    """Refuses a narrow glob that names only torch's own modules, of kinds that no recipe of its can cover."""
    named: dict[str, list[str]] = {}
    for name in *layers.modules, *layers.weights:
        for glob in plan.globs_for(name):
            named.setdefault(glob, []).append(name)
    for glob, names in named.items():
        recipe = plan.recipes[glob]
        owners = [layers.modules[layers.owner(name)] for name in names]
        weights = [owner for name, owner in zip(names, owners, strict=True) if name in layers.weights]
        if not recipe.is_narrow or not all(
            type(owner).__module__.startswith("torch.nn.modules") for owner in owners
        ):
            continue
        if all(isinstance(owner, CONVOLUTIONS) and not recipe.convolutions for owner in weights):
            way_out = _WITH_CONVOLUTIONS if weights else "it holds no weight matrix."
            raise ValueError(f"{glob!r} asks for {recipe.name}, and can reach no matrix product: {way_out}")


_WITH_CONVOLUTIONS = "convolutions follow a recipe only with lab.recipe(..., convolutions=True)."


def require_reached(plan: Plan, layers: Layers, coverage: Coverage) -> bool:
    """Whether every glob has reached a product.

    It refuses a run in which a narrow glob, or the whole plan, met the model and changed nothing.
    """
    covered = {site for site, _ in coverage.covered} | coverage.fused
    experts = {
        joined(stack, str(i)) for stack in coverage.stacks_run for i in range(layers.stacks.get(stack, 0))
    }
    reached = {glob for name in covered | experts for glob in plan.globs_for(name)}
    if len(reached) == len(plan.recipes) and reached:
        return True
    ran = coverage.modules_run | {
        name for name in layers.weights if layers.owner(name) in coverage.modules_run
    }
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


def _names_idle_expert(plan: Plan, layers: Layers, coverage: Coverage) -> bool:
    """Whether the plan names an item of a module list that did not run, although others of that list did."""
    active = {prefix for name in coverage.modules_run for prefix in prefixes(name)}
    for name in layers.modules.keys() - active:
        holder = next(prefix for prefix in prefixes(name) if prefix in active)
        if isinstance(layers.modules.get(holder), _CONTAINERS) and plan.globs_for(name):
            return True
    return False


def _why(plan: Plan, glob: str | None, coverage: Coverage) -> str:
    ops = {op: None for layer, op in coverage.left_out if glob is None or glob in plan.globs_for(layer)}
    if not ops:
        return "Nothing there multiplies by a weight matrix."
    way_out = " Note that " + _WITH_CONVOLUTIONS if any(op.startswith("conv") for op in ops) else ""
    if "TorchScript" in ops:
        way_out += " Pass the module as it was before scripting or tracing."
    return f"Left out: {', '.join(ops)}.{way_out}"
