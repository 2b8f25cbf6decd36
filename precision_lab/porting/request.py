"""A plan on its way to one target, and the checks that all targets share."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from torch import nn

from ..common.errors import Unsupported
from ..models.plan import Plan, PlanLike, matches
from ..recipes import RECIPES, Cast, Delayed, Recipe, describe_cast
from .importing import MX_RULES, settings


@dataclass(eq=False)
class Choice:
    """One of a plan's distinct recipes. `label` is unique, and `where` is a layer or glob that has it."""

    recipe: Recipe
    label: str
    where: str
    target: str

    @property
    def scaled(self) -> Cast | None:
        """The first cast that takes a scale from the data. It decides which kind of recipe is nearest."""
        casts = (cast for _, _, cast in self.recipe.casts())
        return next((c for c in casts if isinstance(c, Delayed) or isinstance(c.scale, str)), None)

    @property
    def dtype(self) -> str:
        return self.recipe.param_dtype.name

    @property
    def is_mx(self) -> bool:
        return getattr(self.scaled, "scale", None) in MX_RULES.values()

    def refusal(self, reason: str, layer: str | None = None) -> Unsupported:
        where = self.where if layer is None else layer
        return Unsupported(f"{self.target} cannot express {self.recipe.name} for {where!r}: {reason}.")

    def require(self, offered: Recipe) -> None:
        """Refuses unless the products of `offered`, run in this recipe's dtype, compute the same."""
        dtype = self.recipe.param_dtype
        nearest = settings(replace(offered, param_dtype=dtype, output_dtype=dtype))
        for setting, wanted in settings(self.recipe).items():
            if wanted != nearest[setting]:
                ours, theirs = (
                    describe_cast(v) if isinstance(v, Cast) else v for v in (wanted, nearest[setting])
                )
                raise self.refusal(f"{setting} is [{ours}], and the nearest on offer is [{theirs}]")


class Request:
    def __init__(self, plan: PlanLike, target: str, model: nn.Module | None) -> None:
        if not isinstance(model, nn.Module | None):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
        plan = plan if isinstance(plan, Mapping) else {"*": plan}
        if not all(isinstance(glob, str) for glob in plan):
            raise TypeError(f"A plan's keys must be module globs, not {list(plan)!r}.")
        model = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        modules = {} if model is None else dict(model.named_modules())
        self.target, self.has_model, self._plan = target, model is not None, Plan(plan, modules or plan)
        self.layers: dict[str, Any] = {
            name: module
            for name, module in modules.items()
            if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
        }
        self.choices: dict[Recipe, Choice] = {}
        for glob, recipe in self._plan.recipes.items():
            if recipe not in self.choices:
                self._add(glob, recipe)
        self.globs = {glob: self.choices[recipe] for glob, recipe in self._plan.recipes.items()}
        self.quantised = [choice for choice in self.choices.values() if choice.scaled]
        if self.has_model and target != "torch":
            self._check_layers()
            self._check_bare_weights(modules)

    def __getitem__(self, layer: str) -> Choice | None:
        recipe = self._plan[layer]
        return self.choices[recipe] if recipe else None

    def _add(self, glob: str, recipe: Recipe) -> None:
        taken = {choice.label for choice in self.choices.values()}
        labels = (f"{recipe.name}_{n}" if n > 1 else str(recipe.name) for n in count(1))
        where = next((name for name in self.layers if self._plan[name] == recipe), glob)
        choice = Choice(recipe, next(label for label in labels if label not in taken), where, self.target)
        self.choices[recipe] = choice
        if recipe.param_dtype != recipe.output_dtype:
            raise choice.refusal("param_dtype and output_dtype differ, and a layer has one dtype")
        if self.target != "torch":  # which has further unquantised settings, and checks them itself
            if recipe.cast_inputs:
                raise choice.refusal('cast_inputs belongs to an FSDP policy, which the target "torch" writes')
            if not choice.scaled:
                choice.require(RECIPES["fp32"])

    def _check_bare_weights(self, modules: Mapping[str, nn.Module]) -> None:
        """Only modules are converted, though a plan can name a bare weight and Megatron quantises experts."""
        for name, module in modules.items():
            ranks = {x.dim() for x in module.parameters(recurse=False)}
            named = self.globs.get(name)
            if 2 in ranks and name not in self.layers and named and named.scaled:
                raise named.refusal("it has a weight of its own, which is in no Linear module", name)
            if self.target == "megatron" and self.quantised and 3 in ranks:
                raise self.quantised[0].refusal(
                    "its stacked experts are not emulated, and Megatron would quantise them", name
                )

    def _check_layers(self) -> None:
        for glob, choice in self.globs.items():
            if (
                choice.scaled
                and glob not in self.layers
                and not any(matches(glob, name) for name in self.layers)
            ):
                raise choice.refusal("it holds no Linear or Conv1D module to convert", glob)
        for name, layer in self.layers.items():
            if (found := self[name]) and found.scaled:
                multiple, shape = found.recipe.side_multiple, tuple(layer.weight.shape)
                if any(side % multiple for side in shape):
                    raise found.refusal(
                        f"its kernels need multiples of {multiple}, not a {shape} weight", name
                    )
