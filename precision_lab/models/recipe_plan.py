"""What a run works out once about a recipe, for all the sites that follow it."""

from typing import Any, NamedTuple

import torch

from ..backends import device
from ..backends.programs.choice import has_program
from ..backends.programs.program import Program, Request
from ..formats import FP32, Format
from ..ops.contraction import Contraction, Factor
from ..ops.quantizer import Quantizer
from ..recipes import OPERANDS, Recipe
from .records import CastSize


class Cast(NamedTuple):
    """How a recipe casts one operand of one product."""

    tensor: str
    quantizer: Quantizer
    held: Format  # what it is rounded to first. That is skipped where the cast is a plain one to that format.
    is_stochastic: bool
    is_delayed: bool
    enters_history: bool


class ProductPlan:
    """One product of a recipe in one run: its casts, and the program for each kind of operands so far."""

    def __init__(self, recipe: Recipe, name: str, backend: str) -> None:
        self.name, self._recipe, self.settings = name, recipe, getattr(recipe, name)
        self.backend = (
            "torch" if backend == "te" and device.is_unquantised(self.settings.schemes) else backend
        )
        casts = []
        for tensor, quantizer in zip(OPERANDS[name], (self.settings.left, self.settings.right), strict=True):
            scheme, held = quantizer.scheme, format_before_cast(recipe, tensor)
            held = FP32 if scheme.format == held and scheme.scale == 1 else held
            flags = (
                scheme.rounding == "stochastic",
                quantizer.has_state,
                (name, tensor) in recipe.amax_sources,
            )
            casts.append(Cast(tensor, quantizer, held, *flags))
        self.casts = tuple(casts)
        self.dequantizes = recipe.dequantized_backward and name != "fprop"
        self.changes_operands = bool(
            self.dequantizes or self.settings.transform or any(c.held is not FP32 for c in casts)
        )
        # Only a weight's scales are worth caching, and a transform can change it at every call.
        self.has_weight = name != "wgrad" and not self.settings.transform
        self.programs: dict[Any, tuple[Program, tuple[CastSize, ...]] | None] = {}

    def contraction(
        self, left: Factor, right: Factor, bias: Any, dtype: torch.dtype, overlapping: bool
    ) -> Contraction:
        settings, gpu = self.settings, self._recipe.gpu_for(self.name)
        out = FP32 if overlapping and self.name == "dgrad" else self._recipe.output_dtype
        sums = settings.accumulate, out, gpu, settings.promote_every(gpu)
        return Contraction(left, right, bias, *sums, dtype, settings.split_accumulator)

    def template(
        self,
        left: torch.Tensor,
        right: torch.Tensor,
        bias: Any,
        dtype: torch.dtype,
        overlapping: bool = False,
    ) -> Contraction:
        """Returns the contraction that a program is chosen for. It leaves seeds and delayed scales to each call."""
        first, second = (
            Factor(x, cast.quantizer.scheme, cast.quantizer.rule)
            for cast, x in zip(self.casts, (left, right), strict=True)
        )
        return self.contraction(first, second, bias, dtype, overlapping)


class RecipePlan:
    """What one run has decided about one recipe, for all the sites that follow it."""

    def __init__(self, recipe: Recipe, backend: str) -> None:
        self.recipe = recipe
        self.fprop, self.dgrad, self.wgrad = self.products = [
            ProductPlan(recipe, name, backend) for name in OPERANDS
        ]
        self.is_stochastic = any(cast.is_stochastic for product in self.products for cast in product.casts)
        self.delayed_in_forward = [tensor for tensor in OPERANDS["fprop"] if tensor in recipe.stateful]
        self.shares_dy = not recipe.dgrad.transform and not recipe.wgrad.transform
        self._takes_stacks: dict[Any, bool] = {}

    def takes_stack(self, x: torch.Tensor, weight: torch.Tensor) -> bool:
        """Returns whether each of the three products can be one program for all the experts."""
        key = x.device, x.dtype, weight.dtype
        if key not in self._takes_stacks:
            operands = (x, weight), (x, weight.mT), (x.mT, x.mT)  # x stands for dy
            self._takes_stacks[key] = all(
                not product.dequantizes
                and not product.settings.transform
                and has_program(
                    Request(product.template(*pair, None, x.dtype), x.dtype, experts=1), product.backend
                )
                for product, pair in zip(self.products, operands, strict=True)
            )
        return self._takes_stacks[key]


def format_before_cast(recipe: Recipe, tensor: str) -> Format:
    return recipe.param_dtype if tensor == "weight" else recipe.output_dtype
