"""What a run works out once about a recipe, for all the sites that follow it."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from precision_lab.core.backends import device
from precision_lab.core.backends.programs.choice import Program, has_program, program_for
from precision_lab.core.backends.programs.request import Ragged, Request
from precision_lab.core.formats import FP32, Format
from precision_lab.core.ops.casts.delayed import Quantizer
from precision_lab.core.ops.products.contraction import Contraction, Factor
from precision_lab.core.recipes import OPERANDS, Recipe
from .records import CastSize

KEPT_PROGRAMS = 1 << 12  # for each product of a recipe. Each number of tokens has its own.
Chosen = tuple[Program, tuple[CastSize, ...]]


def format_before_cast(recipe: Recipe, tensor: str) -> Format:
    return recipe.param_dtype if tensor == "weight" else recipe.output_dtype


def cast_sizes(
    contraction: Contraction, tokens: int, ragged: tuple[Ragged, Ragged] = (None, None), matrices: int = 1
) -> tuple[CastSize, ...]:
    """Returns the size of each factor's cast, for one of a stack's matrices."""
    return tuple(
        CastSize.of(factor.scheme, tokens, factor.tensor.numel() // matrices)
        if axis is None
        else CastSize.of(factor.scheme, 0, 0, factor.tensor.shape[1 - axis])
        for factor, axis in zip(contraction.factors, ragged, strict=True)
    )


class Cast(NamedTuple):
    """How a recipe casts one operand of one product."""

    tensor: str
    quantizer: Quantizer
    held: Format  # what it is rounded to first. That is skipped where the cast is a plain one to that format.
    is_stochastic: bool
    is_delayed: bool
    enters_history: bool

    @classmethod
    def of(cls, recipe: Recipe, product: str, tensor: str, quantizer: Quantizer) -> "Cast":
        scheme, held = quantizer.scheme, format_before_cast(recipe, tensor)
        return cls(
            tensor,
            quantizer,
            held=FP32 if scheme.format == held and scheme.scale == 1 else held,
            is_stochastic=scheme.rounding == "stochastic",
            is_delayed=quantizer.has_state,
            enters_history=(product, tensor) in recipe.amax_sources,
        )


class ProductPlan:
    """One product of a recipe: its casts, and the program for each kind of operands so far, or None."""

    def __init__(self, recipe: Recipe, name: str, backend: str) -> None:
        self.name, self._recipe, self.settings = name, recipe, getattr(recipe, name)
        is_left_to_torch = backend == "te" and device.is_unquantised(self.settings.schemes)
        self.backend = "torch" if is_left_to_torch else backend
        self.casts = [Cast.of(recipe, *cast) for cast in recipe.casts() if cast[0] == name]
        self.dequantizes = recipe.dequantized_backward and name != "fprop"
        is_rounded = any(cast.held is not FP32 for cast in self.casts)
        self.changes_operands = bool(self.dequantizes or self.settings.transform or is_rounded)
        self.pads = self.settings.schemes[0].hadamard is True
        # Only a weight's scales are worth caching, and a transform can change it at every call.
        self.has_weight = name != "wgrad" and not self.settings.transform
        self.programs: dict[Hashable, Chosen | None] = {}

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
        """Returns the contraction that a program is chosen for. Each call brings its seeds and its scales."""
        first, second = (
            Factor(x, cast.quantizer.scheme, cast.quantizer.rule)
            for cast, x in zip(self.casts, (left, right), strict=True)
        )
        return self.contraction(first, second, bias, dtype, overlapping)

    def choose(self, request: Request, key: Hashable, tokens: int) -> Chosen | None:
        """Returns the request's program with the sizes of its casts, or None, and keeps that choice."""
        if len(self.programs) > KEPT_PROGRAMS:
            self.programs.clear()
        chosen = None
        if program := program_for(request, self.backend):
            chosen = program, cast_sizes(request.contraction, tokens, request.ragged, request.experts or 1)
        self.programs[key] = chosen
        return chosen


class RecipePlan:
    """A recipe's three products on one backend."""

    def __init__(self, recipe: Recipe, backend: str) -> None:
        self.recipe, self.products = recipe, [ProductPlan(recipe, name, backend) for name in OPERANDS]
        self.fprop, self.dgrad, self.wgrad = self.products
        self.is_stochastic = any(cast.is_stochastic for product in self.products for cast in product.casts)
        self.delayed_in_forward = tuple(tensor for tensor in OPERANDS["fprop"] if tensor in recipe.stateful)
        self.shares_dy = not recipe.dgrad.transform and not recipe.wgrad.transform
        self._takes_stacks: dict[Hashable, bool] = {}

    def takes_stack(self, x: torch.Tensor, weight: torch.Tensor) -> bool:
        """Returns whether each of the three products can be one program for all the experts."""
        key = x.device, weight.device, x.dtype, weight.dtype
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
