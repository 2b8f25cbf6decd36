"""What each recipe would do to the tensors of one optimiser step."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ..formats import FP16
from ..kernels.mps import in_float64
from ..models.layers import Layers
from ..models.plan import Plan
from ..models.records import CastRecord, CastSize, Records, merged, row_of
from ..ops.cast import cast, rounded
from ..ops.contraction import Factor
from ..ops.custom import Custom
from ..ops.delayed import Delayed, DelayedScaler
from ..ops.quantizer import Quantizer
from ..ops.user_function import Context
from ..recipes import Recipe
from .log_format import MEASURES, TENSORS
from .log_writer import LayerTensor
from .worst import Worst

SPIKE = 1.5  # an amax this far beyond a delayed scale's range is logged at any step
LEAST_LIMIT, TIMES_THE_USUAL = 0.05, 2  # an error is unsafe above both
CastKey = tuple[str, str, str]  # a recipe, a layer and a tensor


def first_cast(recipe: Recipe, tensor: str) -> Quantizer:
    """Returns the quantizer that the tensor meets first: fprop's for x and the weight, and dgrad's for dy."""
    return {"x": recipe.fprop.left, "weight": recipe.fprop.right, "dy": recipe.dgrad.left}[tensor]


def _factor(quantizer: Quantizer, x: torch.Tensor, scaler: DelayedScaler | None, layer: str | None) -> Factor:
    """Returns x under the quantizer. Without a history, a delayed scale comes from x itself."""
    if isinstance(quantizer, Delayed):
        scaling = quantizer.scaling(scaler) if scaler and scaler.has_history else quantizer.scaling_from(x)
    else:
        scaling = quantizer.scaling(None)
    seed = 0 if quantizer.scheme.rounding == "stochastic" else None
    factor = Factor(x, *scaling, seed, context=Context(layer))
    if isinstance(quantizer, Custom) or callable(quantizer.scheme.scale):  # it may draw random numbers
        with torch.random.fork_rng([x.device] if x.is_cuda else []):
            _ = factor.quantized
    return factor


def limits_of(recipe: Recipe) -> dict[str, float]:
    """Returns each tensor's largest safe error, which is well above what its cast does to normal values."""
    normal = torch.randn(
        256, 256, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32
    )
    limits = {}
    for tensor in TENSORS:
        quantizer = first_cast(recipe, tensor)
        if isinstance(quantizer, Custom):  # it may fit only the layers that it was written for
            usual = 2.0 ** (1 - (quantizer.bits or 8) + 0.5)
        else:
            usual = _factor(quantizer, normal, None, None).quantized.stats.rel_error
        limits[tensor] = max(TIMES_THE_USUAL * usual, LEAST_LIMIT)
    return limits


def _squared_row_errors(x: torch.Tensor, got: torch.Tensor) -> torch.Tensor:
    """Returns the sum of the rows' squared relative errors, and the number of rows that are not all zero."""
    largest = x.abs().amax(1, keepdim=True).float().clamp_(min=torch.finfo().tiny)  # tiny squares would be 0
    norms, errors = (torch.linalg.vector_norm(rows / largest, dim=1) for rows in (x, got - x))
    return torch.stack([(errors / norms).where(norms > 0, 0).square().sum(), norms.count_nonzero()])


@dataclass
class StepSummary:
    """One rank's part of a step, on the host."""

    amaxes: dict[LayerTensor, float] = field(default_factory=dict)
    entries: list[CastRecord] = field(default_factory=list)
    row_errors: dict[CastKey, list[float]] = field(default_factory=dict)
    # Of dy: the number of values that fp16 would flush, and the number that are not 0.
    flushed_by_fp16: tuple[float, float] = (0, 0)


def _entries_of(ranks: list[StepSummary]) -> Iterator[CastRecord]:
    """Yields all the ranks' entries. A weight that several ranks hold counts once, but each shard counts."""
    weights = set()
    for entry in (entry for rank in ranks for entry in rank.entries):
        if entry.key[2] == "weight":
            identity = entry.key, entry.totals.tobytes()  # shards of one weight differ in their totals
            if identity in weights:
                continue
            weights.add(identity)
        yield entry


class Measurer:
    """Casts a step's tensors under each recipe, and keeps their delayed scales from step to step."""

    def __init__(self, recipes: dict[str, Recipe], layers: Layers, worst: Worst) -> None:
        self._plans = {name: Plan(recipe, layers) for name, recipe in recipes.items()}
        self.limits, self._worst = {name: limits_of(recipe) for name, recipe in recipes.items()}, worst
        self._scalers: dict[LayerTensor, dict[str, DelayedScaler]] = {}
        self.begin(0, False)

    def begin(self, step: int, is_sample: bool) -> None:
        self._step, self._is_sample = step, is_sample
        self._amaxes: dict[LayerTensor, list[Any]] = {}  # each tensor's amaxes. On a GPU they wait there.
        self._entries = Records(math.inf)
        self._row_errors: dict[CastKey, torch.Tensor] = {}
        self._flushed_by_fp16: list[torch.Tensor] = []

    def _recipes_of(self, layer: str) -> Iterator[tuple[str, Recipe]]:
        return ((name, recipe) for name, plan in self._plans.items() if (recipe := plan[layer]))

    def scalers_of(self, layer_tensor: LayerTensor) -> dict[str, DelayedScaler]:
        """Returns the tensor's scaler under each recipe that scales it with a delay."""
        if layer_tensor not in self._scalers:
            layer, tensor = layer_tensor
            casts = {name: first_cast(recipe, tensor) for name, recipe in self._recipes_of(layer)}
            self._scalers[layer_tensor] = {
                name: quantizer.scaler()
                for name, quantizer in casts.items()
                if isinstance(quantizer, Delayed)
            }
        return self._scalers[layer_tensor]

    def _overshoots(self, layer_tensor: LayerTensor, amax: float) -> dict[str, float]:
        """Returns the amax over the largest value that each recipe's delayed scale can hold."""
        scalers = self.scalers_of(layer_tensor).items()
        return {
            name: amax * scaler.encode_scale / scaler.format.max
            for name, scaler in scalers
            if scaler.has_history
        }

    def see(self, layer: str, tensor: str, x: torch.Tensor) -> None:
        """Records x's amax, and measures its casts on a measured step or a spike.

        x is a matrix, with the reduction of its first product last.
        """
        layer_tensor = layer, tensor
        if not x.numel() or (tensor == "weight" and layer_tensor in self._amaxes):
            return
        seen = self._amaxes.setdefault(layer_tensor, [])
        if not x.is_cpu and not self._is_sample:  # reading it now would wait for the GPU
            seen.append(torch.linalg.vector_norm(x, math.inf))
            return
        low, high = (x if x.is_contiguous() else x.mT).aminmax()
        amax = max(-float(low), float(high))
        if not math.isfinite(amax):  # the run itself has overflowed, as it does while a loss scale settles
            return
        seen.append(amax)
        spiking = [
            name for name, overshoot in self._overshoots(layer_tensor, amax).items() if overshoot > SPIKE
        ]
        if self._is_sample or spiking:
            for name, recipe in self._recipes_of(layer):
                if self._is_sample or name in spiking:
                    self._measure((name, layer, tensor), recipe, x)
        if self._is_sample and tensor == "dy":
            kept, nonzero = cast(x, FP16).count_nonzero(), x.count_nonzero()
            self._flushed_by_fp16.append(torch.stack([nonzero - kept, nonzero]).cpu())

    def see_amaxes(self, layers: tuple[str, ...], tensor: str, amaxes: torch.Tensor) -> None:
        """Records an amax for each of the layers, between measured steps. NaN means that it did not run."""
        for layer, amax in zip(layers, amaxes.unbind(), strict=True):
            self._amaxes.setdefault((layer, tensor), []).append(amax)

    def _measure(self, key: CastKey, recipe: Recipe, x: torch.Tensor) -> None:
        name, layer, tensor = key
        quantizer = first_cast(recipe, tensor)
        held = recipe.param_dtype if tensor == "weight" else recipe.output_dtype
        given = x if quantizer.scheme.format == held else rounded(x, held)
        factor = _factor(quantizer, given, self.scalers_of((layer, tensor)).get(name), layer)
        size, labels = (
            CastSize.of(factor.scheme, len(x), x.numel()),
            self._entries.labels((name,), layer, tensor),
        )
        self._entries.add(0, labels, size, factor.quantized._summary())
        error = factor.quantized.stats.rel_error
        if tensor != "weight":
            sums = in_float64(_squared_row_errors(given, factor.quantized.restored)).cpu()
            self._row_errors[key] = self._row_errors.get(key, 0) + sums
            error = math.sqrt((error**2 + float(sums[0] / sums[1].clamp(min=1))) / 2)
        if error > self.limits[name][tensor]:
            label = f"{tensor} of {layer or 'the model'}"
            self._worst.offer(self._step, label, error / self.limits[name][tensor], x)

    def summary(self) -> StepSummary:
        on_device = [
            amax for seen in self._amaxes.values() for amax in seen if isinstance(amax, torch.Tensor)
        ]
        transferred: Iterator[float] = iter(())
        if on_device:  # they are read in one transfer
            device = on_device[0].device
            transferred = iter(torch.stack([amax.to(device, torch.float32) for amax in on_device]).tolist())
        amaxes = {}
        for layer_tensor, seen in self._amaxes.items():
            sizes = [next(transferred) if isinstance(amax, torch.Tensor) else amax for amax in seen]
            if finite := list(filter(math.isfinite, sizes)):
                amaxes[layer_tensor] = max(finite)
        flushed, nonzero = sum(self._flushed_by_fp16, torch.zeros(2, device="cpu")).tolist()
        row_errors = {key: sums.tolist() for key, sums in self._row_errors.items()}
        return StepSummary(
            amaxes,
            [entry._replace(key=entry.key[1:]) for entry in self._entries.read()],
            row_errors,
            (flushed, nonzero),
        )

    def end(self, ranks: list[StepSummary]) -> tuple[dict[LayerTensor, float], list[dict[str, Any]]]:
        """Returns the step's amaxes and casts over all the ranks, and updates the delayed scales."""
        amaxes = dict(ranks[0].amaxes)
        for rank in ranks[1:]:
            amaxes |= {
                layer_tensor: max(amax, amaxes.get(layer_tensor, 0))
                for layer_tensor, amax in rank.amaxes.items()
            }
        casts: dict[CastKey, dict[str, Any]] = {}
        for entry in merged(_entries_of(ranks)):
            row_errors = [rank.row_errors.get(entry.key, [0, 0]) for rank in ranks]
            squares = sum(total for total, _ in row_errors)
            rows = sum(count for _, count in row_errors)
            casts[entry.key] = row_of(entry) | {"row_error": math.sqrt(squares / rows) if rows else math.nan}
        for layer_tensor, amax in amaxes.items():
            for name, overshoot in self._overshoots(layer_tensor, amax).items():
                key = name, *layer_tensor
                if key not in casts and overshoot > SPIKE:  # only its amax is known
                    unknown = dict.fromkeys(MEASURES, math.nan) | {"count": 0, "nonfinite_count": 0}
                    scale = 1 / self._scalers[layer_tensor][name].encode_scale
                    casts[key] = unknown | {"amax": amax, "scale": scale}
                if key in casts:
                    casts[key]["overshoot"] = overshoot
        self.record(amaxes)
        labelled = []
        for (name, layer, tensor), row in casts.items():
            labels = {"recipe": name, "layer": layer, "tensor": tensor, "is_sample": self._is_sample}
            labelled.append({**labels, "overshoot": math.nan, **row})
        return amaxes, labelled

    def record(self, amaxes: dict[LayerTensor, float]) -> None:
        """Adds one step's amaxes to the histories of the delayed scales."""
        for layer_tensor, amax in amaxes.items():
            for scaler in self.scalers_of(layer_tensor).values():
                scaler.record_amax(amax)
                scaler.update()
