"""What each recipe would cost each layer, from a few passes of the model and a replay of each layer alone.

An error in a layer matters through everything after it. That is never run again for each layer. Random probes
are sent through the model once instead, and a layer's error is weighed against the probe that reaches it.
They go back one stretch of the model at a time, and its layers are scored before they go further.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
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
from ..emulation.scalers import Scalers
from ..emulation.site_call import SiteCall
from ..tracing.attention.attending import Attending
from ..tracing.layers import Layers
from ..tracing.shards import local_values
from ..tracing.widening import as_float32
from .alone import Alone, Choose, Key
from .capture import WHOLE, Capture, Reach, Start, Use, Visit
from .metrics import PassOutput, row_chunks
from .model_runner import ModelRunner
from .saving import held, saving
from .stretches import stretches

PROBES = 6
NUDGE = 1e-2  # of the weights' rms: about what a narrow cast changes, so that kinks are crossed as often
STRETCHES = 5  # about how many a large batch is cut into. Each costs a forward pass.
BYTES_PER_VALUE = 24  # about what a stretch holds for each output of a use, as probes and as activations
SMALLEST_STRETCH = 1 << 22  # bytes

# An effect is on the outputs, or on the gradients by way of the forward or the backward pass.
EFFECTS = ("forward", "gradient_by_forward", "gradient")
TENSORS = ("x", "weight", "dy")
COLUMNS = [f"{effect} {tensor}" for effect in EFFECTS for tensor in TENSORS]

Projections = Mapping[str, Callable[[torch.Tensor], torch.Tensor]]  # a linear function for each effect


class _Directions:
    """Some directions for each token of a tensor, in float16 with a scale for each."""

    def __init__(self, like: torch.Tensor, count: int) -> None:
        tokens = like.shape[:-1].numel()
        self._values = like.new_empty(tokens, count, like.shape[-1], dtype=torch.float16)
        self._scales = like.new_empty(tokens, count, 1)

    def put(self, number: int, x: torch.Tensor) -> "_Directions":
        places = self._values[:, number], self._scales[:, number]
        for rows, values, scales in row_chunks(x.reshape(-1, x.shape[-1]), *places):
            scales.copy_(rows.abs().amax(-1, keepdim=True).clamp_(min=torch.finfo(x.dtype).tiny))
            values.copy_(rows / scales)
        return self

    def __call__(self, y: torch.Tensor) -> torch.Tensor:
        """Returns ⟨y, direction⟩ for each token and direction.

        Taking the tokens' errors as independent gives a sample from each token, where their sum would give
        only one.
        """
        chunks = row_chunks(y.reshape(-1, y.shape[-1]), self._values)
        products = [fp32_matmul(rows[:, None], values.to(y.dtype).mT) for rows, values in chunks]
        return in_float64(torch.cat(products)) * in_float64(self._scales.mT)


class _Sensitivity(NamedTuple):
    """What an error in one use's results is weighed against."""

    effects: dict[
        str, _Directions
    ]  # for each effect of an error in y: the probes, and how the nudge moves dy
    dy: torch.Tensor | None = None
    nudged_x: Any = None  # from a pass with a little noise in every weight. For attention, x is Q, K and V.


def _slope(nudged: torch.Tensor, clean: torch.Tensor, nudge: float) -> _Directions:
    return _Directions(clean, 1).put(0, (nudged - clean).div_(nudge))


def _probes(pass_output: PassOutput, seed: int) -> Iterator[Start]:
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
    size = 2 * pass_output.positions if pass_output.is_logits else (values * kept).square().sum()
    weights = kept / (PROBES * size + 1e-30) ** 0.5

    def probe() -> torch.Tensor:
        noise = torch.randn(values.shape, generator=generator, device=values.device, dtype=values.dtype)
        if pass_output.is_logits:
            for rows, logits in row_chunks(noise.flatten(0, -2), values.flatten(0, -2)):
                p = logits.softmax(-1)
                rows.mul_(p.sqrt())
                rows.sub_(p.mul_(rows.sum(-1, keepdim=True)))
        return noise.mul_(weights)

    for _ in range(PROBES):
        yield output, probe()


def _nudge_size(model: nn.Module) -> float:
    matrices = [local_values(p) for p in model.parameters() if p.dim() > 1]
    squares = [p[:8].float().square().mean().to(matrices[0].device) for p in matrices if p.numel()]
    rms = float(torch.stack(squares).median().sqrt()) if squares else 0
    return NUDGE * rms or NUDGE


class _Passes:
    """The passes of one batch that find its uses' sensitivities. Each makes the first one's top-k choices."""

    def __init__(
        self, runner: ModelRunner, batch: Any, reach: Reach, seed: int, nudge: float, detailed: bool
    ) -> None:
        self._runner, self._batch, self._reach = runner, batch, reach
        self._seed, self._nudge, self._detailed = seed, nudge, detailed
        self.choices: Any = None
        self.positions = 0.0  # the batch's weight in a mean
        self.missed: set[str] = set()  # the layers whose effect no probe shows
        self.has_routers = False
        self.uses: list[Use] = []
        self._is_checkpointed = False
        self._carried: list[Any] = []
        self._carried_nudged: list[Any] = []

    def stretches(self) -> list[slice]:
        """Returns the stretches of uses to score, the last first."""
        runner, capture = self._runner, Capture(self._runner.layers, self._reach)
        if not runner.can_save_less:
            return [WHOLE]
        with runner.isolated_pass(gradients=True) as isolated:
            output = capture.run(runner, self._batch, isolated, saved=slice(0, 0))
        self.choices, self._is_checkpointed = isolated.choices, capture.is_checkpointed
        sizes = [BYTES_PER_VALUE * size for size in capture.sizes]
        model_size = sum(p.numel() * p.itemsize for p in runner.model.parameters())
        limit = max(sum(sizes) / STRETCHES, model_size / 2, SMALLEST_STRETCH)
        return stretches(sizes, capture.cuts(output), limit) if sum(sizes) > limit else [WHOLE]

    def _saved(self, stretch: slice) -> slice:
        # A checkpoint saves little, but it may do so long before the stretch that needs it.
        return WHOLE if self._is_checkpointed else stretch

    def sensitivities(self, stretch: slice, visit: Visit) -> dict[int, _Sensitivity]:
        """Returns the sensitivity of each use in the stretch, from a pass that shows every use to `visit`."""
        found = self._clean(stretch, visit)
        if self._runner.gradients:
            found = self._with_nudge(stretch, found)
        return dict(enumerate(found, stretch.start))

    def _clean(self, stretch: slice, visit: Visit) -> list[_Sensitivity]:
        runner, capture = self._runner, Capture(self._runner.layers, self._reach, visit)
        with runner.isolated_pass(True, self.choices) as isolated:
            output = capture.run(runner, self._batch, isolated, self._saved(stretch))
            self.choices, self.positions, self.uses = isolated.choices, output.positions, capture.uses
            if not capture.uses:
                raise ValueError("The model ran no product with a weight, so there is nothing to score.")
            if output.loss is not None and not output.loss.isfinite():
                raise ValueError(
                    f"The model's own loss is {output.loss.item()} on batch {self._seed}, "
                    "so nothing can be compared."
                )
            losses = [(output.loss, None)] if runner.gradients and output.loss is not None else []
            starts = chain(_probes(output, self._seed), losses)
            gradients = capture.gradients(output, starts, stretch, self._carried)
            count, probes = 1 if output.output is None else PROBES, list[_Directions]()
            silent: list[int] = []
            for number in range(count):
                arrived = next(gradients)
                silent = silent if number else self._note_missed(capture.uses[stretch], arrived)
                for place in silent:  # noise still shows how an error is shared between the operands
                    arrived[place] = torch.randn_like(arrived[place])
                probes = probes or [_Directions(x, count) for x in arrived]
                probes = [directions.put(number, x) for directions, x in zip(probes, arrived, strict=True)]
                del arrived
            dys = next(gradients, [None] * len(probes))
        return [_Sensitivity({"forward": each}, dy) for each, dy in zip(probes, dys, strict=True)]

    def _note_missed(self, uses: list[Use], gradients: list[torch.Tensor]) -> list[int]:
        """Notes the layers that choose, and those that no gradient reaches, whose places it returns.

        A gradient does not show what a change of choice does, such as a token's going to another expert.
        """
        reached = _stacked([x.any() for x in gradients], gradients[0].device).tolist() if uses else []
        # One expert of a stack may have had nothing but padding.
        stacks = {
            use.layer
            for use, is_reached in zip(uses, reached, strict=True)
            if is_reached and use.site != use.layer
        }
        silent = [place for place, use in enumerate(uses) if not reached[place] and use.layer not in stacks]
        options = {choice.options for choice in self.choices}
        routers = {use.layer for use in uses if use.outputs in options}
        self.missed |= routers | {uses[place].layer for place in silent}
        self.has_routers |= bool(routers)
        return silent

    def _with_nudge(self, stretch: slice, found: list[_Sensitivity]) -> list[_Sensitivity]:
        runner, inputs, numbers = self._runner, list[Any](), range(len(self.uses))[stretch]

        def keep(number: int, use: Use, operands: Any) -> None:
            if number in numbers:
                inputs.append([x.detach() for x in operands.inputs] if use.is_attention else operands[0])

        capture = Capture(runner.layers, self._reach, keep, self._nudge, self._seed)
        with runner.isolated_pass(self._detailed, self.choices) as isolated:
            output = capture.run(runner, self._batch, isolated, self._saved(stretch))
            is_same_path, dys = capture.uses == self.uses, []
            # Under FSDP2, all the ranks must run the backward pass.
            if self._detailed and output.loss is not None and (is_same_path or stretch == WHOLE):
                (dys,) = capture.gradients(output, [(output.loss, None)], stretch, self._carried_nudged)
        del output
        if not is_same_path:  # the differences would mean nothing
            return found
        for (effects, dy, _), nudged_dy in zip(found, dys, strict=False):
            assert dy is not None
            effects["gradient_by_forward"] = _slope(nudged_dy, dy, self._nudge)
        return [each._replace(nudged_x=x) for each, x in zip(found, inputs, strict=True)]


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


class _Replays:
    """Runs each use alone under each candidate. With `detailed`, its effects are split by operand."""

    def __init__(self, candidates: Mapping[str, Choose], nudge: float, detailed: bool) -> None:
        self._candidates, self._nudge, self._detailed = candidates, nudge, detailed
        self._run = Run(Layers(nn.Identity()), "fp32", cache_mb=0)
        self.waiting: dict[int, _Sensitivity] = {}  # of the uses to replay, by number
        self.sums: dict[
            tuple[int, str, str], torch.Tensor
        ] = {}  # effects × tensors, by use, layer and recipe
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
        self,
        use: Use,
        attending: Attending,
        sensitivity: _Sensitivity,
        recipe_sums: list[tuple[Recipe, torch.Tensor]],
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
                slope = _slope(sensitivity.nudged_x[index], attending.inputs[index], self._nudge)
                sums[EFFECTS.index("gradient"), 2] += _squared_norm(slope(gradient - exact_gradients[index]))

    def _replay_layer(
        self,
        use: Use,
        operands: Any,
        sensitivity: _Sensitivity,
        recipe_sums: list[tuple[Recipe, torch.Tensor]],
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
        # Without a history, each delayed scale comes from the tensor at hand.
        self._run.scalers = Scalers(lambda _, tensor: recipe.delayed(tensor), group=None)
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

    def _products(self, x: torch.Tensor, weight: torch.Tensor, sensitivity: _Sensitivity) -> Iterator[Any]:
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
                {"gradient": _slope(sensitivity.nudged_x, x, self._nudge)},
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


def survey(
    runner: ModelRunner, batch: Any, reach: Reach, visit: Visit | None = None, choices: Any = None
) -> list[Use]:
    """Returns the uses of one plain pass, and shows each of them to `visit`."""
    capture = Capture(runner.layers, reach, visit)
    with runner.isolated_pass(False, choices) as isolated:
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
    nudge, tables, uses, missed, has_routers = _nudge_size(runner.model), [], [], set[str](), False
    for seed, batch in enumerate(batches):
        passes = _Passes(runner, batch, reach, seed, nudge, detailed)
        replays = _Replays(candidates, nudge, detailed)
        for stretch in passes.stretches():  # each is replayed in the next pass, which has its weights at hand
            replays.waiting = passes.sensitivities(stretch, replays)
        survey(runner, batch, reach, replays, passes.choices)
        if replays.sums:
            tables.append((passes.positions, replays.table()))
        uses.append(passes.uses)
        missed, has_routers = missed | passes.missed, has_routers or passes.has_routers
        advance()
    tables = [
        (positions, table) for rank in runner.gathered(tables) for positions, table in rank if positions
    ]
    if not tables:
        return pd.DataFrame(
            index=pd.MultiIndex.from_tuples([], names=["layer", "recipe"]), columns=COLUMNS, dtype=float
        )
    total = sum(positions for positions, _ in tables)
    weighted = pd.concat([table * (positions / total) for positions, table in tables])
    scores = weighted.groupby(["layer", "recipe"], sort=False).sum()
    alone = Alone(runner, batches, uses, candidates)

    def correct(found: dict[Key, np.ndarray]) -> None:
        for key, gaps in found.items():
            scores.loc[key] = _scaled_to(scores.loc[key].to_numpy().reshape(len(EFFECTS), -1), *gaps)

    is_missed = scores.index.isin(missed.union(*runner.gathered(missed)), "layer")
    correct(alone.measure(scores.index[is_missed], detailed))
    if any(runner.gathered(has_routers)):
        gradient = effect(scores, "gradient") + effect(scores, "gradient_by_forward")
        estimates = pd.DataFrame({"forward": effect(scores, "forward"), "gradient": gradient})
        correct(alone.with_flips(estimates[~is_missed], detailed))
    by_forward = [column for column in COLUMNS if "forward" in column]
    scores[by_forward] = scores[by_forward].mul(alone.shortfalls(effect(scores, "forward")), axis=0)
    return scores


def _scaled_to(estimates: np.ndarray, forward: float, gradient: float) -> np.ndarray:
    """Returns a layer's scores with measured totals, which its tensors share as they do the estimate."""
    parts = estimates[0] if 0 < estimates[0].sum() < np.inf else np.array([1.0, 1.0, 0.0])
    scores = estimates.copy()
    with np.errstate(invalid="ignore"):
        scores[0] = np.where(parts, parts / parts.sum() * forward, 0)
        if not np.isnan(gradient):  # the backward casts are a part of what was measured
            scores[1] = np.where(parts, parts / parts.sum() * np.fmax(gradient - scores[2].sum(), 0), 0)
    return scores.ravel()


def effect(scores: pd.DataFrame, name: str) -> pd.Series:
    """Returns one effect, summed over the tensors."""
    return scores[[f"{name} {tensor}" for tensor in TENSORS]].sum(axis=1)
