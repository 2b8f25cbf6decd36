"""Whole products on real kernels: `gemm`, and a layer and experts under recipes, forward and backward.

These find operands or scales that a kernel reads wrongly. The way of adding is checked in `accumulation`, so
here a result may be a few times as far from an IEEE sum as the coarsest tensor core is.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from precision_lab.core import samples
from precision_lab.core.backends.gemm import gemm
from precision_lab.core.backends.quantize import quantize
from precision_lab.core.formats import BF16, FP32
from precision_lab.core.hardware import GPUS
from precision_lab.core.ops.casts.cast import cast
from precision_lab.core.ops.casts.scheme import Scheme, get_scheme
from precision_lab.core.ops.products.tensor_core import can_run
from precision_lab.core.ops.timing import milliseconds
from precision_lab.core.recipes import OPERANDS, RECIPES, Product, Recipe
from precision_lab.models.emulation.emulate import emulate
from .report import Difference, KernelCheck, PendingCheck, equal_share, relative_difference

MARGIN = 4  # times the models' distance, which is measured on a corner of the result
NARROW = {
    "torch": ("fp8", "fp8_rowwise", "fp8_block", "mxfp8", "mxfp4", "nvfp4"),
    "te": ("fp8", "fp8_block", "mxfp8", "nvfp4"),
}
# Tokens for each expert, inputs and outputs. The torch backend pads what Transformer Engine refuses.
SHAPES = {"torch": ((37, 0, 150, 1), 304, 136), "te": ((32, 0, 160, 64), 288, 160)}


def _uneven(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    """Returns values whose neighbouring rows and blocks differ in size, so that a misplaced scale shows."""
    return samples.synthetic("normal", shape, seed) * samples.synthetic("normal", shape, seed + 10).exp2()


def _tolerance(schemes: tuple[Scheme, Scheme], a: torch.Tensor, b: torch.Tensor) -> float:
    """Returns how far a @ bᵀ may be from an IEEE sum, as a share of its norm."""
    corner = partial(gemm, a[:32].cpu(), b[:32].cpu().T, inputs=schemes, backend="emulated")
    if any(scheme.rounding == "stochastic" for scheme in schemes):
        corner = partial(corner, seed=0)
    reference = corner().values
    rows = [gpu for gpu in GPUS.values() if can_run(gpu, schemes, FP32, None)]
    distances = [relative_difference(corner(hardware=gpu).values, reference) for gpu in rows]
    return MARGIN * max([*distances, math.sqrt(a.shape[1]) * FP32.eps / 2])


def _gemm(a: torch.Tensor, b: torch.Tensor, name: str, backend: str) -> Difference:
    scheme = get_scheme(name)
    out = BF16 if name == "mxfp4" else FP32  # the MXFP4 kernel gives nothing else
    real = gemm(a, b.T, inputs=name, out=out, backend=backend)
    # The reference is in float64, since the card's float32 product is one of the things to check.
    left, right = (quantize(x, scheme).values.double() for x in (a, b))
    got, expected = real.values, cast(left @ right.T, out)
    tolerance = _tolerance((scheme, scheme), a, b) + out.eps / 4
    return Difference(
        equal_share(got, expected), relative_difference(got, expected), tolerance, real.milliseconds()
    )


class _Weights(nn.Module):
    """A linear layer, or with offsets a stack of experts."""

    def __init__(self, weight: torch.Tensor, offsets: torch.Tensor | None) -> None:
        super().__init__()
        self.weight, self.offsets = nn.Parameter(weight), offsets

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.offsets is None:
            return nn.functional.linear(x, self.weight)
        return nn.functional.grouped_mm(x, self.weight.mT, offs=self.offsets)


def _steps(model: _Weights, x: torch.Tensor, dy: torch.Tensor, recipe: Recipe, backend: str) -> list[Any]:
    """Returns the output and both gradients of a second step, by which delayed scales are in effect."""
    with torch.enable_grad(), emulate(model, recipe, backend):
        for _ in range(2):
            y = model(x)
            gradients = torch.autograd.grad(y, (x, model.weight), dy)
    return [y.detach(), *gradients]


def _under_recipe(device: torch.device, recipe: Recipe, backend: str, experts: bool) -> Difference:
    """Returns the worst difference from the CPU among a layer's output and its two gradients.

    The card's own emulation would share its casts with the real kernel. Experts are in bfloat16.
    """
    counts, inputs, outputs = SHAPES["te" if backend == "te" else "torch"]
    format = BF16 if experts or recipe.name == "mxfp4" else FP32
    shapes = (sum(counts), inputs), (len(counts), outputs, inputs), (sum(counts), outputs)
    x, weight, dy = (_uneven(shape, seed).to(format.dtype) for seed, shape in enumerate(shapes))
    offsets = torch.tensor(list(accumulate(counts)), dtype=torch.int32, device=x.device)

    def steps_on(device: torch.device) -> Any:
        model = _Weights(weight, offsets.to(device)) if experts else _Weights(weight[0], None)
        return partial(
            _steps, model.to(device), x.to(device, copy=True).requires_grad_(), dy.to(device), recipe
        )

    run = steps_on(device)
    results, references = [y.cpu() for y in run(backend)], steps_on(torch.device("cpu"))("emulated")
    operands = (x, weight[0]), (dy, weight[0].T), (dy.T, x.T)
    rounding = max(format.eps, recipe.output_dtype.eps) / 4  # a few sums round the other way
    tolerances = [
        _tolerance(getattr(recipe, name).schemes, *pair) + rounding
        for name, pair in zip(OPERANDS, operands, strict=True)
    ]
    differences = map(relative_difference, results, references)
    difference, tolerance = max(zip(differences, tolerances, strict=True), key=lambda pair: pair[0] / pair[1])
    got = torch.cat([result.flatten() for result in results])
    expected = torch.cat([reference.flatten() for reference in references])
    time = milliseconds(partial(run, backend), device, repeats=1) / 2
    return Difference(equal_share(got, expected), difference, tolerance, time)


def _recipes(backend: str) -> Iterator[Recipe]:
    for name in "bf16", "fp8_current", *NARROW[backend]:
        recipe = RECIPES[name]
        if backend == "te" and name == "nvfp4":  # it has a random stream of its own
            recipe = replace(
                recipe, dgrad=recipe.fprop, wgrad=Product(recipe.wgrad.right, recipe.wgrad.right)
            )
        yield recipe


def trials(device: torch.device, size: int, backend: str) -> Iterator[PendingCheck]:
    """Yields checks of `gemm` in each scheme, and of a layer and of experts under each recipe."""
    a, b = (_uneven((size, size), seed).to(device) for seed in (0, 1))
    wide = ("fp32", "tf32", "bf16", "fp16") if backend == "torch" else ()
    for name in *wide, *NARROW[backend]:
        yield KernelCheck(f"gemm {name}", backend, "float64"), partial(_gemm, a, b, name, backend)
    for recipe in _recipes(backend):
        for kind in "layer", "experts":
            check = KernelCheck(f"{kind} under {recipe.name}", backend, "CPU")
            yield check, partial(_under_recipe, device, recipe, backend, kind == "experts")


def program_trials(device: torch.device) -> Iterator[PendingCheck]:
    """Yields checks of "auto" where it multiplies with this library's own kernel."""
    for kind, name in ("experts", "fp8"), ("experts", "nvfp4"), ("layer", "nvfp4"):
        check = KernelCheck(f"{kind} under {name}", "auto", "CPU")
        yield check, partial(_under_recipe, device, RECIPES[name], "auto", kind == "experts")
