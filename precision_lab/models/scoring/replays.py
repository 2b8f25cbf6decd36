"""Each product run alone under each candidate, with its error weighed against its `Sensitivity`."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import nn

from precision_lab.core.backends.dispatch import contract
from precision_lab.core.kernels.mps import float64_device, in_float64
from precision_lab.core.ops.matmul import fp32_matmul
from precision_lab.core.recipes import OPERANDS, RECIPES, Recipe
from ..emulation.attention_call import AttentionCall
from ..emulation.recipe_plan import RecipePlan
from ..emulation.run import Run
from ..emulation.site_call import SiteCall
from ..tracing.attention.attending import Attending
from ..tracing.layers import Layers
from ..tracing.widening import as_float32
from .capture import Choose, Use
from .saving import held, saving
from .sensitivities import Sensitivity, slope

# An effect is on the outputs, or on the gradients by way of the forward or the backward pass.
EFFECTS = ("forward", "gradient_by_forward", "gradient")
TENSORS = ("x", "weight", "dy")
COLUMNS = [f"{effect} {tensor}" for effect in EFFECTS for tensor in TENSORS]

Projections = Mapping[str, Callable[[torch.Tensor], torch.Tensor]]  # a linear function for each effect
RecipeSums = list[tuple[Recipe, torch.Tensor]]  # each recipe with its effects × tensors


def _squared_norm(x: torch.Tensor) -> torch.Tensor:
    return in_float64(torch.linalg.vector_norm(x)).square()


def _projected(effects: Projections, y: torch.Tensor) -> dict[str, torch.Tensor]:
    return {effect: project(y) for effect, project in effects.items()}


def _share_of_first(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first / (first + second)).nan_to_num(0.5)


def _errors(
    results: Iterator[torch.Tensor], exact: dict[str, torch.Tensor], effects: Projections
) -> dict[str, tuple[torch.Tensor, Any]]:
    """Returns each effect of a product's error, and the left operand's share, from a replay's results."""
    got, *by_left = map(partial(_projected, effects), results)
    errors: dict[str, tuple[torch.Tensor, Any]] = {}
    for effect in effects:
        error = got[effect].sub_(exact[effect])
        total = _squared_norm(error)
        if by_left:
            part = by_left[0][effect]
            errors[effect] = total, _share_of_first(_squared_norm(part), _squared_norm(error.sub_(part)))
        else:
            errors[effect] = total, 1.0
    return errors


def _stacked(tensors: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    return torch.stack([x.to(device) for x in tensors])


class Replays:
    """Runs each use alone under each candidate. With `detailed`, its effects are split by operand."""

    def __init__(self, candidates: Mapping[str, Choose], nudge: float, detailed: bool) -> None:
        self._candidates, self._nudge, self._detailed = candidates, nudge, detailed
        # This run has no history, so each delayed scale comes from the tensor at hand.
        self._run = Run(Layers(nn.Identity()), "fp32", cache_mb=0)
        self.waiting: dict[int, Sensitivity] = {}  # of the uses to replay, by number
        self.sums: dict[tuple[int, str, str], torch.Tensor] = {}  # effects × tensors, by use, layer, recipe
        self.gradient_squares: list[torch.Tensor] = []

    def __call__(self, number: int, use: Use, operands: Any) -> None:
        if (sensitivity := self.waiting.pop(number, None)) is None:
            return
        shape, device = (len(EFFECTS), len(TENSORS)), float64_device(operands[0])
        recipe_sums = []
        for name, choose in self._candidates.items():
            if recipe := choose(use):
                self.sums[number, use.layer, name] = torch.zeros(shape, dtype=torch.float64, device=device)
                recipe_sums.append((recipe, self.sums[number, use.layer, name]))
        replay = self._replay_attention if use.is_attention else self._replay_layer
        with torch.no_grad(), saving(held):  # a replay is no part of the pass's graph
            replay(use, operands, sensitivity, recipe_sums)

    def _replay_attention(
        self, use: Use, attending: Attending, sensitivity: Sensitivity, recipe_sums: RecipeSums
    ) -> None:
        """Adds one attention's effects under each recipe to that recipe's sums.

        K and V count as its weight, Q, P and the output as its x, and the backward pass as its dy.
        """
        has_gradients = sensitivity.nudged_x is not None

        def run(recipe: Recipe, inputs: Any) -> tuple[torch.Tensor, Any]:
            leaves = [x.detach().requires_grad_(has_gradients) for x in inputs]
            with torch.set_grad_enabled(has_gradients):
                y = attending.compute(AttentionCall(use.site, recipe), *leaves)
                return y.detach(), torch.autograd.grad(y, leaves, sensitivity.dy) if has_gradients else ()

        exact, exact_gradients = run(RECIPES["fp32"], attending.inputs)
        for recipe, sums in recipe_sums:
            got, gradients = run(recipe, attending.inputs)
            error = by_weight = got - exact
            if self._detailed:
                _, k, v = AttentionCall(use.site, recipe).inputs(*(x.detach() for x in attending.inputs))
                plain = AttentionCall(use.site, RECIPES["fp32"])
                by_weight = attending.compute(plain, attending.q.detach(), k.values, v.values.mT) - exact
            for effect, project in sensitivity.effects.items():
                whole, of_weight = project(error), project(by_weight)
                share = _share_of_first(_squared_norm(whole - of_weight), _squared_norm(of_weight))
                sums[EFFECTS.index(effect), :2] += _squared_norm(whole) * torch.stack([share, 1 - share])
            for index, gradient in enumerate(gradients):
                project = slope(sensitivity.nudged_x[index], attending.inputs[index], self._nudge)
                sums[EFFECTS.index("gradient"), 2] += _squared_norm(
                    project(gradient - exact_gradients[index])
                )

    def _replay_layer(
        self, use: Use, operands: Any, sensitivity: Sensitivity, recipe_sums: RecipeSums
    ) -> None:
        """Adds the effects of one layer's three products under each recipe to that recipe's sums."""
        x, weight = operands
        for product, left, right, effects in self._products(x, weight, sensitivity):
            # Projections are linear, so each result can be dropped as soon as it is projected.
            exact = _projected(effects, fp32_matmul(left.float(), as_float32(right).mT))
            if product == "wgrad":
                self.gradient_squares.append(_squared_norm(exact["gradient"]))
            columns = [TENSORS.index(tensor) for tensor in OPERANDS[product]]
            for recipe, sums in recipe_sums:
                results = self._under_recipe(use, recipe, x, product, left, right)
                for effect, (total, share) in _errors(results, exact, effects).items():
                    sums[EFFECTS.index(effect), columns[0]] += total * share
                    sums[EFFECTS.index(effect), columns[1]] += total * (1 - share)

    def _under_recipe(
        self, use: Use, recipe: Recipe, x: torch.Tensor, product: str, left: torch.Tensor, right: torch.Tensor
    ) -> Iterator[torch.Tensor]:
        """Yields left·rightᵀ under the recipe, and then with `detailed` the error that left's cast causes."""
        plan = RecipePlan(recipe, "auto")
        call = SiteCall(self._run, (use.site,), plan, x, overlapping=use.is_convolution)
        chosen = getattr(plan, product)
        self._run.function_states.clear()  # the recipes take turns with this one run
        computed = contract(call.contraction(chosen, *call.operands(chosen, left, right)), "auto")
        yield computed.output.float()  # a real kernel gives its output in 16 bits
        if self._detailed:
            restored = computed.contraction.left.quantized.restored
            del computed
            if getattr(recipe, product).transform:
                self._run.function_states.clear()
                left, right = call.transformed(chosen, left, right)
            yield fp32_matmul(restored[..., : left.shape[-1]] - left, as_float32(right).mT)

    def _products(self, x: torch.Tensor, weight: torch.Tensor, sensitivity: Sensitivity) -> Iterator[Any]:
        """Yields each product's name and operands, and for each of its effects a projection of its result.

        The gradients' error is found along the nudge. By symmetry, an error in y or dx moves the gradients
        that way as far as the nudge moves dy or x.
        """
        yield "fprop", x, weight, sensitivity.effects
        sensitivity.effects.clear()  # a head's probes are larger than what the backward products need
        if sensitivity.nudged_x is not None:
            yield (
                "dgrad",
                sensitivity.dy,
                weight.mT,
                {"gradient": slope(sensitivity.nudged_x, x, self._nudge)},
            )
        if sensitivity.dy is not None:
            yield "wgrad", sensitivity.dy.mT, x.mT, {"gradient": lambda result: result}

    def table(self) -> pd.DataFrame:
        """Returns `COLUMNS` for each use and recipe. An effect that overflowed is infinite."""
        keys = sorted(self.sums, key=lambda key: key[0])
        device = self.sums[keys[0]].device
        sums = _stacked([self.sums[key] for key in keys], device)
        if self.gradient_squares:  # the effects on the gradients are relative to their size
            sums[:, 1:] /= _stacked(self.gradient_squares, device).sum().clamp(min=1e-300)
        index = pd.MultiIndex.from_tuples([key[1:] for key in keys], names=["layer", "recipe"])
        return pd.DataFrame(sums.nan_to_num(torch.inf, torch.inf).flatten(1).cpu().numpy(), index, COLUMNS)
