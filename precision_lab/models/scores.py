"""What each recipe would cost each layer, from a few passes of the model and a replay of each layer alone.

An error in a layer matters through everything after it. That is never run again for each layer. Random probes
are sent through the model once instead, and a layer's error is weighed against the probe that reaches it.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import nn

from ..backends.dispatch import contract
from ..kernels.mps import float64_device, in_float64
from ..ops.fp32 import fp32_matmul
from ..recipes import OPERANDS, RECIPES, Recipe
from .attention.call import Attending, AttentionCall
from .capture import Capture, Reach, Use
from .layers import Layers
from .metrics import PassOutput
from .model_runner import ModelRunner
from .recipe_plan import RecipePlan
from .run import Run
from .shards import gathered, local_values
from .site_call import SiteCall
from .widening import as_float32

PROBES = 6
NUDGE = 1e-2  # of the weights' rms: about what a narrow cast changes, so that kinks are crossed as often

# An effect is on the outputs, or on the gradients by way of the forward or the backward pass.
EFFECTS = ("forward", "gradient_by_forward", "gradient")
TENSORS = ("x", "weight", "dy")
COLUMNS = [f"{effect} {tensor}" for effect in EFFECTS for tensor in TENSORS]

Choose = Callable[[Use], Recipe | None]  # the recipe that a candidate gives a use


class _Sensitivity(NamedTuple):
    """What an error in one use's results is weighed against."""

    probes: list[torch.Tensor]  # each probe as it arrives at y, for the effect on the outputs
    dy: torch.Tensor | None = None
    # x and dy again, from a pass with a little noise in every weight. For attention, x is Q, K and V.
    nudged_x: Any = None
    nudged_dy: torch.Tensor | None = None


def _probes(pass_output: PassOutput, seed: int) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
    """Yields a tensor and a random gradient to send back from it, for each probe.

    The gradients' covariance is the second derivative of the gap.

    The gap is the mean KL, the squared relative error of any other output, or the squared change of the loss.
    """
    output = pass_output.output
    if output is None:
        assert pass_output.loss is not None
        yield pass_output.loss, None
        return
    values, generator = output.detach(), torch.Generator(output.device).manual_seed(seed)
    kept = values.new_ones(()) if pass_output.mask is None else pass_output.mask[..., None].to(values)
    p = values.softmax(-1) if pass_output.is_logits else None
    size = 2 * pass_output.positions if pass_output.is_logits else (values * kept).square().sum()
    weights = kept / (PROBES * size + 1e-30) ** 0.5
    for _ in range(PROBES):
        noise = torch.randn(values.shape, generator=generator, device=values.device, dtype=values.dtype)
        if p is not None:
            noise.mul_(p.sqrt())
            noise.sub_(p * noise.sum(-1, keepdim=True))
        yield output, noise.mul_(weights)


def _nudge_size(model: nn.Module) -> float:
    matrices = [local_values(p) for p in model.parameters() if p.dim() > 1]
    squares = [p[:8].float().square().mean().to(matrices[0].device) for p in matrices if p.numel()]
    rms = float(torch.stack(squares).median().sqrt()) if squares else 0
    return NUDGE * rms or NUDGE


def _activations(use: Use, operands: Any) -> Any:
    return [x.detach() for x in operands.inputs] if use.is_attention else operands[0]


def _sensitivities(
    runner: ModelRunner, batch: Any, reach: Reach, seed: int, nudge: float, detailed: bool
) -> tuple[list[_Sensitivity], float]:
    """Returns the sensitivity of each use in order, and the batch's weight in a mean."""
    clean = Capture(runner.layers, reach)
    with runner.isolated_pass(gradients=True) as isolated:
        pass_output = clean.run(runner, batch, isolated)
        if not clean.uses:
            raise ValueError("The model ran no product with a weight, so there is nothing to score.")
        if pass_output.loss is not None and not pass_output.loss.isfinite():
            own_loss = pass_output.loss.item()
            raise ValueError(
                f"The model's own loss is {own_loss} on batch {seed}, so nothing can be compared."
            )
        by_probe = [clean.gradients(*probe) for probe in _probes(pass_output, seed)]
        sensitivities = [_Sensitivity(list(probes)) for probes in zip(*by_probe, strict=True)]
        if not runner.gradients or pass_output.loss is None:
            return sensitivities, pass_output.positions
        sensitivities = [
            sensitivity._replace(dy=dy)
            for sensitivity, dy in zip(sensitivities, clean.gradients(pass_output.loss), strict=True)
        ]
    positions, uses = pass_output.positions, clean.uses
    del pass_output, clean  # and with them the graph

    inputs: list[Any] = []
    nudged = Capture(
        runner.layers, reach, lambda use, operands: inputs.append(_activations(use, operands)), nudge, seed
    )
    with runner.isolated_pass(detailed, isolated.choices) as isolated:
        loss = nudged.run(runner, batch, isolated).loss
        dys = nudged.gradients(loss) if detailed and loss is not None else [None] * len(inputs)
    if nudged.uses != uses:  # the model took another path, so the differences would mean nothing
        return sensitivities, positions
    sensitivities = [
        sensitivity._replace(nudged_x=x, nudged_dy=dy)
        for sensitivity, x, dy in zip(sensitivities, inputs, dys, strict=True)
    ]
    return sensitivities, positions


def _squared_projection(error: torch.Tensor, probe: torch.Tensor) -> torch.Tensor:
    """Returns the sum over the tokens of ⟨error, probe⟩².

    Taking the tokens' errors as independent gives a sample from each token, where their sum would give only
    one.
    """
    return in_float64(torch.linalg.vecdot(error, probe)).square().sum()


def _squared_norm(x: torch.Tensor) -> torch.Tensor:
    return in_float64(torch.linalg.vector_norm(x)).square()


def _share_of_first(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first / (first + second)).nan_to_num(0.5)


def _stacked(tensors: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    return torch.stack([x.to(device) for x in tensors])


class _Replays:
    """Runs each use alone under each candidate. With `detailed`, its effects are split by operand."""

    def __init__(
        self,
        candidates: Mapping[str, Choose],
        sensitivities: list[_Sensitivity],
        nudge: float,
        detailed: bool,
    ) -> None:
        self._candidates, self._nudge, self._detailed = candidates, nudge, detailed
        self._sensitivities = sensitivities[::-1]
        self._run = Run(Layers(nn.Identity()), "fp32", cache_mb=0)
        self.keys: list[tuple[Use, str]] = []
        self.sums: list[torch.Tensor] = []  # for each key: effects × tensors
        self.gradient_squares: list[torch.Tensor] = []

    def __call__(self, use: Use, operands: Any) -> None:
        sensitivity, first = self._sensitivities.pop(), len(self.sums)
        recipes = {name: recipe for name, choose in self._candidates.items() if (recipe := choose(use))}
        self.keys += [(use, name) for name in recipes]
        shape, device = (len(EFFECTS), len(TENSORS)), float64_device(operands[0])
        self.sums += [torch.zeros(shape, dtype=torch.float64, device=device) for _ in recipes]
        replay = self._replay_attention if use.is_attention else self._replay_layer
        replay(use, operands, sensitivity, list(zip(recipes.values(), self.sums[first:], strict=True)))

    def _forward_measures(self, sensitivity: _Sensitivity) -> dict[str, Callable[[torch.Tensor], Any]]:
        """Returns a function for each effect of an error in the output, which measures that effect."""
        measures = {
            "forward": lambda error: sum(_squared_projection(error, probe) for probe in sensitivity.probes)
        }
        if sensitivity.nudged_dy is not None and sensitivity.dy is not None:
            dy_slope = (sensitivity.nudged_dy - sensitivity.dy) / self._nudge
            measures["gradient_by_forward"] = lambda error: _squared_projection(error, dy_slope)
        return measures

    def _replay_attention(
        self,
        use: Use,
        attending: Attending,
        sensitivity: _Sensitivity,
        recipe_sums: list[tuple[Recipe, torch.Tensor]],
    ) -> None:
        """Adds one attention's effects under each recipe to that recipe's sums.

        K and V count as its weight, Q, P and the output as its x, and the backward pass as its dy.
        """
        has_gradients = sensitivity.nudged_x is not None and sensitivity.dy is not None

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
            for effect, measure in self._forward_measures(sensitivity).items():
                share = _share_of_first(measure(error - by_weight), measure(by_weight))
                sums[EFFECTS.index(effect), :2] += measure(error) * torch.stack([share, 1 - share])
            for index, gradient in enumerate(gradients):
                slope = (sensitivity.nudged_x[index] - attending.inputs[index].detach()) / self._nudge
                sums[EFFECTS.index("gradient"), 2] += _squared_projection(
                    gradient - exact_gradients[index], slope
                )

    def _replay_layer(
        self,
        use: Use,
        operands: Any,
        sensitivity: _Sensitivity,
        recipe_sums: list[tuple[Recipe, torch.Tensor]],
    ) -> None:
        """Adds the effects of one layer's three products under each recipe to that recipe's sums."""
        x, weight = operands
        for product, left, right, measures in self._products(x, weight, sensitivity):
            wide = as_float32(right).mT
            exact = fp32_matmul(left.float(), wide)
            if product == "wgrad":
                self.gradient_squares.append(_squared_norm(exact))
            for recipe, sums in recipe_sums:
                # Without a history, each delayed scale comes from the tensor at hand.
                plan = RecipePlan(recipe, "auto")
                call, chosen = (
                    SiteCall(self._run, (use.site,), plan, x, False, use.is_convolution),
                    getattr(plan, product),
                )
                self._run.function_states.clear()  # the recipes take turns with this one run
                computed = contract(call.contraction(chosen, *call.operands(chosen, left, right)), "auto")
                got, factor = computed.output, computed.contraction.left
                error = got.float().sub_(exact)  # a real kernel gives its output in 16 bits
                columns = [TENSORS.index(tensor) for tensor in OPERANDS[product]]
                whole = {effect: measure(error) for effect, measure in measures.items()}
                shares: dict[str, Any] = dict.fromkeys(measures, 1.0)
                if self._detailed:
                    before_cast = left, wide.mT
                    if getattr(recipe, product).transform:
                        self._run.function_states.clear()
                        before_cast = call.transformed(chosen, left, right)
                    by_left = fp32_matmul(factor.quantized.restored - before_cast[0], before_cast[1].mT)
                    by_right = error.sub_(by_left)
                    for effect, measure in measures.items():
                        shares[effect] = _share_of_first(measure(by_left), measure(by_right))
                for effect, total in whole.items():
                    sums[EFFECTS.index(effect), columns[0]] += total * shares[effect]
                    sums[EFFECTS.index(effect), columns[1]] += total * (1 - shares[effect])

    def _products(self, x: torch.Tensor, weight: torch.Tensor, sensitivity: _Sensitivity) -> Iterator[Any]:
        """Yields each product's name and operands, and for each of its effects a function of its error.

        The gradients' error is found along the nudge. By symmetry, an error in y or dx moves the gradients
        that way as far as the nudge moves dy or x.
        """
        yield "fprop", x, weight, self._forward_measures(sensitivity)
        if sensitivity.nudged_x is not None and sensitivity.dy is not None:
            x_slope = (sensitivity.nudged_x - x) / self._nudge
            yield (
                "dgrad",
                sensitivity.dy,
                weight.mT,
                {"gradient": lambda error: _squared_projection(error, x_slope)},
            )
        if sensitivity.dy is not None:
            yield "wgrad", sensitivity.dy.mT, x.mT, {"gradient": _squared_norm}

    def table(self) -> pd.DataFrame:
        """Returns `COLUMNS` for each use and recipe. An effect that overflowed is infinite."""
        device = self.sums[0].device
        sums = _stacked(self.sums, device)
        if self.gradient_squares:  # the effects on the gradients are relative to their size
            sums[:, 1:] /= _stacked(self.gradient_squares, device).sum().clamp(min=1e-300)
        keys = [(use.layer, name) for use, name in self.keys]
        index = pd.MultiIndex.from_tuples(keys, names=["layer", "recipe"])
        return pd.DataFrame(sums.nan_to_num(torch.inf, torch.inf).flatten(1).cpu().numpy(), index, COLUMNS)


def survey(runner: ModelRunner, batch: Any, reach: Reach, visit: Any = None) -> list[Use]:
    """Returns the uses of one plain pass, and shows each of them to `visit`."""
    capture = Capture(runner.layers, reach, visit)
    with runner.isolated_pass(gradients=False) as isolated:
        capture.run(runner, batch, isolated)
    return capture.uses


def score(
    runner: ModelRunner,
    batches: list[Any],
    candidates: Mapping[str, Choose],
    reach: Reach,
    advance: Callable[[], object],
    detailed: bool = False,
) -> pd.DataFrame:
    """Returns the mean over the batches of each of `COLUMNS`, by layer and recipe.

    `forward` is the gap that the layer alone would cause: see `_probes`. The others are squared relative
    errors of the weights' gradient. Only with `detailed` is `gradient_by_forward` found, and each effect
    split among the tensors; otherwise only an effect's sum has a meaning.
    """
    nudge, tables = _nudge_size(runner.model), []
    for seed, batch in enumerate(batches):
        sensitivities, positions = _sensitivities(runner, batch, reach, seed, nudge, detailed)
        replays = _Replays(candidates, sensitivities, nudge, detailed)
        del sensitivities
        survey(runner, batch, reach, replays)
        if replays.sums:
            tables.append((positions, replays.table()))
        advance()
    tables = [
        (positions, table)
        for rank in gathered(tables, runner.group)
        for positions, table in rank
        if positions
    ]
    if not tables:
        return pd.DataFrame(
            index=pd.MultiIndex.from_tuples([], names=["layer", "recipe"]), columns=COLUMNS, dtype=float
        )
    total = sum(positions for positions, _ in tables)
    weighted = pd.concat([table * (positions / total) for positions, table in tables])
    return weighted.groupby(["layer", "recipe"], sort=False).sum()


def effect(scores: pd.DataFrame, name: str) -> pd.Series:
    """Returns one effect, summed over the tensors."""
    return scores[[f"{name} {tensor}" for tensor in TENSORS]].sum(axis=1)
