"""One recipe of a plan that is being exported, and the refusals that name it."""

from dataclasses import dataclass, fields, replace
from typing import Any

from precision_lab.core.common.errors import Unsupported
from precision_lab.core.formats import Format
from precision_lab.core.ops.attention.settings import Attention
from precision_lab.core.ops.casts.delayed import Quantizer
from precision_lab.core.ops.casts.scheme import Scheme
from precision_lab.core.recipes import Recipe
from precision_lab.core.recipes.definition import DTYPES, as_dtype
from .settings import MX_RULES, settings


def _difference(setting: str, wanted: Any, nearest: Any) -> str:
    ours, theirs = (
        value.describe() if isinstance(value, Quantizer) else value for value in (wanted, nearest)
    )
    return f"{setting} is [{ours}], and the nearest on offer is [{theirs}]"


def _differing_fields(cls: Any, first: Any, second: Any) -> list[str]:
    names = (field.name for field in fields(cls))
    return [name for name in names if getattr(first, name) != getattr(second, name)]


@dataclass(eq=False)
class PlannedRecipe:
    """One of a plan's distinct recipes. The generated code calls it a "choice".

    `label` is its unique name in that code. `where` is a layer or a glob that has it, for a refusal to name.
    """

    recipe: Recipe
    label: str
    where: str
    target: str
    is_wide_head: bool = False  # whether `wide_heads` made it, and no entry of the plan

    @property
    def scaled_cast(self) -> Quantizer | None:
        """The first cast that takes a scale from the data. It decides which kind of recipe is nearest."""
        casts = (cast for _, _, cast in self.recipe.casts())
        return next((cast for cast in casts if isinstance(cast.scheme.scale, str)), None)

    @property
    def is_quantised(self) -> bool:
        return self.scaled_cast is not None

    @property
    def dtype(self) -> str:
        return self.recipe.param_dtype.name

    @property
    def leaves_dtype_open(self) -> bool:
        """Whether layers keep the model's dtype, as under a quantised recipe in fp32 and its wide heads."""
        return self.dtype == "fp32" and (self.is_quantised or self.is_wide_head)

    @property
    def is_mx(self) -> bool:
        return getattr(self.scaled_cast, "scale", None) in MX_RULES.values()

    @property
    def attention(self) -> Attention:
        assert self.recipe.attention
        return self.recipe.attention

    @property
    def attention_dtype(self) -> Format:
        """The dtype of attention's inputs. For quantised attention it is the recipe's dtype."""
        format = self.attention.q.scheme.format
        if self.dtype == "fp32" and not self.attention.is_narrow and format.name in DTYPES:
            return as_dtype(format.name)
        return self.recipe.param_dtype

    def refusal(self, reason: str, layer: str | None = None) -> Unsupported:
        """Returns the error to raise when the target cannot express this recipe."""
        where = self.where if layer is None else layer
        return Unsupported(f"{self.target} cannot express {self.recipe.name} for {where!r}: {reason}.")

    def refusal_to_quantise(self, reason: str, layer: str) -> Unsupported:
        """Returns a refusal that also says how to leave the layer unquantised."""
        entry = {layer: "bf16"}
        return self.refusal(f"{reason}. Add {entry} to the plan to leave it unquantised", layer)

    def require(self, offered: Recipe) -> None:
        """Refuses unless the products of `offered`, run in this recipe's dtype, compute the same."""
        dtype = self.recipe.param_dtype
        for setting, nearest in settings(replace(offered, param_dtype=dtype, output_dtype=dtype)).items():
            self.require_setting(setting, nearest)

    def require_setting(self, setting: str, nearest: Any) -> None:
        """Refuses unless this entry of `settings` equals the nearest value that the target offers."""
        wanted = settings(self.recipe)[setting]
        if wanted == nearest:
            return
        reason = _difference(setting, wanted, nearest)
        if isinstance(wanted, Scheme) and isinstance(nearest, Scheme):
            reason += f". They differ in {', '.join(_differing_fields(Scheme, wanted, nearest))}"
        raise self.refusal(reason)

    def require_attention(self, offered: Attention, way_out: str) -> None:
        """Refuses unless the recipe's attention equals the one that the target offers."""
        if differing := _differing_fields(Attention, self.attention, offered):
            name = differing[0]
            reason = _difference(f"attention's {name}", getattr(self.attention, name), getattr(offered, name))
            raise self.refusal(f"{reason}. {way_out}")

    def require_sides(self, layer: str, shape: tuple[int, ...]) -> None:
        """Refuses a weight whose shape the recipe's kernels do not take."""
        multiple = self.recipe.side_multiple
        if any(side % multiple for side in shape):
            reason = f"its kernels need multiples of {multiple}, not a {shape} weight"
            raise self.refusal_to_quantise(reason, layer)
