"""A linear layer's three products under a recipe."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from ..backends import device, run_problem
from ..backends.te.product import te_product
from ..formats import FP32, Format
from ..kernels import ScaleRule
from ..ops.cast import cast
from ..ops.fp32 import fp32_matmul
from ..ops.gemm import round_output
from ..ops.problem import Problem
from ..ops.quantize import Quantized, quantize_by_rule
from ..ops.scheme import Scheme
from ..recipes import OPERANDS, Delayed, Product, Recipe

Resolved = tuple[Scheme, ScaleRule, int | None]  # a cast with this step's scale rule and seed


@dataclass
class Call:
    """One use of a layer. `run` is the `Emulation` that holds its state."""

    run: Any
    layer: str
    recipe: Recipe
    step: int
    replay: bool  # a recomputation for activation checkpointing, whose forward pass is already recorded

    def product(
        self,
        name: str,
        a: torch.Tensor,
        b: torch.Tensor,
        bias: torch.Tensor | None = None,
        reuse: Quantized | None = None,
    ) -> tuple[torch.Tensor, Quantized]:
        """a @ bᵀ + bias in the output dtype, and the quantised a. `reuse` is a's quantised transpose."""
        recipe, backend = self.recipe, self.run.backend
        product = getattr(recipe, name)
        casts = [
            self._resolve(name, *pair)
            for pair in zip(OPERANDS[name], (product.left, product.right), strict=True)
        ]
        a, b = (
            self._as_held(x, tensor, scheme)
            for x, tensor, (scheme, _, _) in zip((a, b), OPERANDS[name], casts, strict=True)
        )
        if backend == "auto" and not device.on_cuda(a):
            backend = "emulated"
        if backend == "emulated" and recipe.hardware is None and product.accumulate == FP32:
            shared = reuse is not None and reuse.scheme == casts[0][0] and _is_symmetric(reuse.scheme)
            left = reuse if reuse and shared else quantize_by_rule(a, *casts[0])
            right = quantize_by_rule(b, *casts[1])
            total = fp32_matmul(left.values.T if shared else left.values, right.values.T)
            result = round_output(total if bias is None else total.add_(bias), recipe.output_dtype)
        else:
            problem = self._problem(product, a, b, bias, casts)
            outcome = te_product(problem) if backend == "te" else run_problem(problem, backend)
            result, backend, (left, right) = outcome.values, outcome.backend, problem.quantized
        if not (self.replay and name == "fprop"):
            for tensor, q, source in zip(OPERANDS[name], (left, right), (a, b), strict=True):
                self.run.record(self, name, tensor, q, source, backend)
        return result, left

    def _problem(
        self,
        product: Product,
        a: torch.Tensor,
        b: torch.Tensor,
        bias: torch.Tensor | None,
        casts: list[Resolved],
    ) -> Problem:
        # A named backend runs on the card that is there, which decides what the split accumulator means.
        named = self.run.backend in ("torch", "te")
        real = named and device.on_cuda(a) and product.schemes[0].format.bits <= 8
        gpu = self.recipe.hardware or (device.attached_gpu(a.device) if real else None)
        schemes, out = (casts[0][0], casts[1][0]), self.recipe.output_dtype
        problem = Problem(
            a, b.T, bias, schemes, product.accumulate, out, gpu, product.promote_every(gpu), None
        )
        problem.rules, problem.seeds = [rule for _, rule, _ in casts], [seed for _, _, seed in casts]
        return problem

    def _resolve(self, product: str, tensor: str, how: Scheme | Delayed) -> Resolved:
        if isinstance(how, Delayed):
            scheme, rule = self.run.scalers.in_effect(self.layer, tensor, how, self.step)
            return scheme, rule, None
        return (
            how,
            how.rule,
            self.run.seed_for(self, product, tensor) if how.rounding == "stochastic" else None,
        )

    def _as_held(self, x: torch.Tensor, tensor: str, scheme: Scheme) -> torch.Tensor:
        """x in the dtype that the recipe holds it in, unless the product's own cast does the same."""
        held = self.recipe.param_dtype if tensor == "weight" else self.recipe.output_dtype
        return x if scheme.format == held and scheme.scale == 1 else rounded(x, held)


def rounded(x: torch.Tensor, format: Format) -> torch.Tensor:
    return x if format == FP32 or x.dtype == format.dtype else cast(x, format)


def _is_symmetric(scheme: Scheme) -> bool:
    """Whether quantising commutes with transposing."""
    square = scheme.block is None or scheme.block[0] == scheme.block[1]
    return square and not scheme.hadamard and scheme.rounding != "stochastic"


class RecipeLinear(torch.autograd.Function):
    """x·Wᵀ + bias for a matrix x. The backward pass casts again from the unquantised tensors."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, call: Call
    ) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        ctx.call = call
        bias = None if bias is None else rounded(bias.detach(), call.recipe.param_dtype)
        return call.product("fprop", x.detach(), weight.detach(), bias)[0].to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, weight), call = ctx.saved_tensors, ctx.call
        dx = dweight = dbias = quantized = None
        if ctx.needs_input_grad[0]:
            dx, quantized = call.product("dgrad", dy, weight.detach().T)
        if ctx.needs_input_grad[1]:
            dweight, _ = call.product("wgrad", dy.T, x.detach().T, reuse=quantized)
        if ctx.needs_input_grad[2]:
            held = call.recipe.output_dtype
            dbias = rounded(rounded(dy, held).sum(0, dtype=torch.float32), held)
        return dx, dweight, dbias, None
