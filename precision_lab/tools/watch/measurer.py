"""What each recipe would do to the tensors of one optimiser step."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple
from weakref import ref

import numpy as np
import torch

from precision_lab.core.common.torch_private import version_of
from precision_lab.core.common.trees import joined_on
from precision_lab.core.formats import FP16
from precision_lab.core.kernels import Totals
from precision_lab.core.kernels.jobs import SCALE
from precision_lab.core.kernels.mps import float64_device, in_float64
from precision_lab.core.ops.casts.cast import rounded
from precision_lab.core.ops.casts.custom import Custom
from precision_lab.core.ops.casts.delayed import Delayed, Quantizer
from precision_lab.core.ops.casts.stats import QuantizeStats
from precision_lab.core.recipes import Recipe
from precision_lab.models.emulation.plan import Plan
from precision_lab.models.emulation.records import CastRecord, CastSize, Records, merged, row_of
from precision_lab.models.emulation.scalers import CPU, Scalers
from precision_lab.models.tracing.layers import Layers
from .casts import Cast, measure, quantized, row_squares
from .log_format import MEASURES, TENSORS, LayerTensor
from .values import fetched, layer_amaxes, layer_sums, nonzero_counts
from .worst import Excerpt, Worst

SPIKE = 1.5  # an amax this far beyond a delayed scale's range is logged at any step
LEAST_LIMIT, TIMES_THE_USUAL = 0.05, 2  # an error is unsafe above both
FLUSHED_BY_FP16 = 2.0**-25  # the largest magnitude that rounds to 0
NO_HISTORY = 0.0, 1.0
CastKey = tuple[str, str, str]  # a recipe, a layer and a tensor


def first_cast(recipe: Recipe, tensor: str) -> Quantizer:
    """Returns the quantizer that the tensor meets first: fprop's for x and the weight, and dgrad's for dy."""
    return {"x": recipe.fprop.left, "weight": recipe.fprop.right, "dy": recipe.dgrad.left}[tensor]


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
            usual = quantized(quantizer, normal, 0, None).stats.rel_error
        limits[tensor] = max(TIMES_THE_USUAL * usual, LEAST_LIMIT)
    return limits


@dataclass
class StepSummary:
    """One rank's part of a step, on the host."""

    amaxes: dict[LayerTensor, float] = field(default_factory=dict)
    entries: list[CastRecord] = field(default_factory=list)
    row_errors: dict[CastKey, list[float]] = field(default_factory=dict)
    nonzero_dy: float = 0
    nonzero_dy_in_fp16: float = 0


class _Measured(NamedTuple):
    """A tensor whose casts have been started. A stack of experts has a layer for each."""

    layers: tuple[str, ...]
    tensor: str
    recipes: list[str]
    # A column for each layer: its amax; for x and dy, each recipe's sum of the rows' squared relative errors
    # and then each one's number of rows that are not all zero; for a sample of dy, `nonzero_dy` and in fp16.
    numbers: torch.Tensor
    counts_fp16: bool
    excerpt: Excerpt


def _entries_of(ranks: list[StepSummary]) -> Iterator[CastRecord]:
    """Yields all the ranks' entries. A weight that several ranks hold counts once, but each shard counts."""
    weights = set()
    for entry in (entry for rank in ranks for entry in rank.entries):
        if entry.key[2] == "weight":
            # Shards of one weight differ in their totals. A GPU's order of adding moves only the last bits.
            identity = entry.key, (entry.totals.view(np.int64) >> 24).tobytes()
            if identity in weights:
                continue
            weights.add(identity)
        yield entry


class Measurer:
    """Casts a step's tensors under each recipe, and keeps their delayed scales from step to step.

    What a GPU finds is read only by `summary`.
    """

    def __init__(self, recipes: dict[str, Recipe], layers: Layers, worst: Worst) -> None:
        self._plans = {name: Plan(recipe, layers) for name, recipe in recipes.items()}
        self.limits, self._worst = {name: limits_of(recipe) for name, recipe in recipes.items()}, worst
        self._tensors = len(TENSORS) * max(len(layers.weights) + sum(layers.stacks.values()), 1)
        self._casts, self._delayed = cache(self._casts_of), cache(self._delayed_of)
        self._scalers = {
            name: Scalers(partial(self._delayed, name), None)
            for name, recipe in recipes.items()
            if recipe.stateful
        }
        self._unrecorded: list[dict[LayerTensor, float]] = []
        self._settled: dict[str, dict[LayerTensor, tuple[float, float]]] = {}
        self._records, self._numbers = Records(math.inf), count()
        self.begin(0, False)

    def begin(self, step: int, is_sample: bool) -> None:
        self._step, self._is_sample, self._summary = step, is_sample, StepSummary()
        self._uses: Counter[tuple[tuple[str, ...], str]] = Counter()
        self._unread_amaxes: list[tuple[tuple[str, ...], str, torch.Tensor]] = []
        self._unread: dict[int, _Measured] = {}
        self._last_x: tuple[Any, Any, set[str]] = None, None, set()  # its identity, its amax and its readers

    def _casts_of(self, layer: str, tensor: str) -> list[Cast]:
        return [
            Cast(name, first_cast(own, tensor), own.param_dtype if tensor == "weight" else own.output_dtype)
            for name, plan in self._plans.items()
            if (own := plan[layer])
        ]

    def _delayed_of(self, name: str, layer: str, tensor: str) -> Delayed | None:
        quantizers = (cast.quantizer for cast in self._casts(layer, tensor) if cast.recipe == name)
        return next((quantizer for quantizer in quantizers if isinstance(quantizer, Delayed)), None)

    def record(self, amaxes: dict[LayerTensor, float]) -> None:
        """Adds one step's amaxes to the histories of the delayed scales, once those are next needed.

        By then a GPU has the next step to work on.
        """
        self._unrecorded.append(amaxes)

    def _scales(self) -> dict[str, dict[LayerTensor, tuple[float, float]]]:
        """Returns what `Scalers.settled` does, for each recipe with delayed scales."""
        if self._unrecorded:
            steps, self._unrecorded = self._unrecorded, []
            for name, scalers in self._scalers.items():
                for amaxes in steps:
                    scalers.record_amaxes({key: x for key, x in amaxes.items() if self._delayed(name, *key)})
                    scalers.update(False, CPU)
                    scalers.update(True, CPU)
                self._settled[name] = scalers.settled()
        return self._settled

    def _amaxes(self, layer: str, tensor: str, x: torch.Tensor, ends: torch.Tensor | None) -> Any:
        """Returns what `layer_amaxes` does. Layers that take the same x in turn share one read of it."""
        if tensor != "x" or ends is not None or x.is_inference():
            return layer_amaxes(x, ends)
        identity = ref(x.untyped_storage()), x.data_ptr(), x.shape, x.stride(), x.dtype, version_of(x)
        last, amax, readers = self._last_x
        if identity != last or layer in readers:
            amax, readers = layer_amaxes(x, None), set()
        self._last_x = identity, amax, readers | {layer}
        return amax

    def see(self, layers: tuple[str, ...], tensor: str, x: torch.Tensor, ends: torch.Tensor | None) -> None:
        """Records x's amax, and measures its casts on a measured step or, on a CPU, at a spike.

        x is one layer's matrix, with the reduction of its first product last. On a GPU it may instead have
        the rows or the matrices of several experts, with `ends` as in `Lowered`.
        """
        if not x.numel() or (tensor == "weight" and ends is None and (layers, tensor) in self._uses):
            return
        casts = self._casts(layers[0], tensor)
        if ends is not None and self._is_sample and not all(cast.has_job(x) for cast in casts):
            stops = ends.tolist()
            for number, (layer, start, stop) in enumerate(zip(layers, [0, *stops], stops, strict=False)):
                if stop > start:
                    self.see((layer,), tensor, x[start:stop] if x.dim() == 2 else x[number], None)
            return
        self._uses[layers, tensor] += 1
        amaxes = self._amaxes(layers[0], tensor, x, ends)
        if not x.is_cpu:
            self._unread_amaxes.append((layers, tensor, amaxes))
            if self._is_sample:
                self._measure(layers, tensor, x, ends, casts, amaxes)
        elif math.isfinite(amaxes):  # else the run itself has overflowed, as while a loss scale settles
            key, seen = (layers[0], tensor), self._summary.amaxes
            seen[key] = max(amaxes, seen.get(key, 0.0))
            if not self._is_sample:
                spiking = [
                    name for name, _, overshoot in self._overshoots({key: amaxes}) if overshoot > SPIKE
                ]
                casts = [cast for cast in casts if cast.recipe in spiking]
            if casts:
                self._measure(layers, tensor, x, None, casts, x.new_tensor([amaxes]))
                self._read()  # while x is still here, to be kept if it is among the worst

    def _overshoots(self, amaxes: dict[LayerTensor, float]) -> list[tuple[str, LayerTensor, float]]:
        """Returns recipes, tensors, and their amaxes over the largest values that the delayed scales hold."""
        return [
            (name, key, amax * scales[key][0] / scales[key][1])
            for name, scales in self._scales().items()
            for key, amax in amaxes.items()
            if key in scales and scales[key][0]
        ]

    def _measure(
        self,
        layers: tuple[str, ...],
        tensor: str,
        x: torch.Tensor,
        ends: torch.Tensor | None,
        casts: list[Cast],
        amaxes: torch.Tensor,
    ) -> None:
        number, squares, numbers = next(self._numbers), None, in_float64(amaxes)[None]
        counts_fp16 = self._is_sample and tensor == "dy"
        if tensor != "weight":
            squares = torch.zeros(len(casts), len(x), 2, dtype=torch.float64, device=float64_device(x))
        is_ragged = ends is not None and x.dim() == 2
        sizes = (0, 0, x.shape[1]) if is_ragged else (x.shape[-2], x.shape[-2:].numel())
        for index, cast in enumerate(casts):
            totals = self._cast(cast, layers, tensor, x, ends, None if squares is None else squares[index])
            labels = self._records.labels(layers, cast.recipe, tensor)
            self._records.add(number, labels, CastSize.of(cast.quantizer.scheme, *sizes), totals, ends)
        if squares is not None:
            exact, errors = squares.unbind(2)
            is_counted = exact > 0
            by_row = [(errors / exact).where(is_counted, 0), is_counted]
            if counts_fp16:
                by_row += [in_float64(nonzero_counts(x, FLUSHED_BY_FP16))]
            numbers = torch.cat([numbers, layer_sums(torch.cat(by_row), ends)])
        # Each further batch of a step gets less room, so that many take little more than one.
        excerpt = self._worst.excerpt(x, ends, len(layers) / self._tensors / self._uses[layers, tensor])
        recipes = [cast.recipe for cast in casts]
        self._unread[number] = _Measured(layers, tensor, recipes, numbers, counts_fp16, excerpt)

    def _cast(
        self, cast: Cast, layers: tuple[str, ...], tensor: str, x: torch.Tensor, ends: Any, squares: Any
    ) -> Any:
        """Returns a kernel's row for each layer, after filling `squares` if it is given."""
        quantizer, history, encodes = cast.quantizer, None, [0.0]
        given = x if quantizer.scheme.format == cast.held else rounded(x, cast.held)
        if quantizer.has_state:
            settled = self._scales().get(cast.recipe, {})
            encodes = [settled.get((layer, tensor), NO_HISTORY)[0] for layer in layers]
            slots = self._scalers[cast.recipe].slots(layers, tensor, x.device)
            history = slots.bank.scales[x.device, False], slots.on_device
        if cast.has_job(given):
            return measure(quantizer, given, ends, history, all(encodes), squares, self._records.zeros)
        result = quantized(quantizer, given, encodes[0], layers[0])
        if squares is not None:
            squares.copy_(in_float64(row_squares(given, result.restored - given)))
        return result._summary()

    def _read(self) -> None:
        """Adds the measured tensors to the summary, and offers those that are unsafe to be kept."""
        unread, self._unread, summary = self._unread, {}, self._summary
        columns = {}
        tables = fetched([measured.numbers for measured in unread.values()])
        for (number, measured), table in zip(unread.items(), tables, strict=True):
            for index, (layer, column) in enumerate(zip(measured.layers, table.T.tolist(), strict=True)):
                if math.isfinite(column[0]):
                    columns[number, layer] = index, column
                    if measured.counts_fp16:
                        summary.nonzero_dy += column[-2]
                        summary.nonzero_dy_in_fp16 += column[-1]
        records = self._records.read()
        self._records.clear()
        for (number, layer, name, tensor), tokens, values, totals in records:
            if (number, layer) not in columns:
                continue
            measured, (index, column) = unread[number], columns[number, layer]
            summary.entries.append(CastRecord((name, layer, tensor), tokens, values, totals))
            error = QuantizeStats.from_totals(Totals(*totals[:SCALE].tolist()), values).rel_error
            if tensor != "weight":
                squares, rows = column[1 + measured.recipes.index(name) :: len(measured.recipes)][:2]
                earlier = summary.row_errors.get((name, layer, tensor), [0, 0])
                summary.row_errors[name, layer, tensor] = [earlier[0] + squares, earlier[1] + rows]
                error = math.sqrt((error**2 + squares / max(rows, 1)) / 2)
            if (severity := error / self.limits[name][tensor]) > 1:
                label = f"{tensor} of {layer or 'the model'}"
                self._worst.offer(self._step, label, severity, measured.excerpt, index)

    def summary(self) -> StepSummary:
        """Returns this rank's part of the step. It waits for the GPU, but only after all other work."""
        self._scales()
        if self._unread_amaxes:
            keys = [(layer, tensor) for layers, tensor, _ in self._unread_amaxes for layer in layers]
            found = joined_on(CPU, [amaxes for *_, amaxes in self._unread_amaxes]).tolist()
            seen = self._summary.amaxes
            for key, amax in zip(keys, found, strict=True):
                if amax < math.inf and (key not in seen or amax > seen[key]):
                    seen[key] = amax
        if self._unread:
            self._read()
        return self._summary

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
            squares, rows = map(sum, zip(*row_errors, strict=True))
            casts[entry.key] = row_of(entry) | {"row_error": math.sqrt(squares / rows) if rows else math.nan}
        for name, layer_tensor, overshoot in self._overshoots(amaxes):
            key = name, *layer_tensor
            if key not in casts and overshoot > SPIKE:  # only its amax is known
                unknown = dict.fromkeys(MEASURES, math.nan) | {"count": 0, "nonfinite_count": 0}
                scale = 1 / self._settled[name][layer_tensor][0]
                casts[key] = unknown | {"amax": amaxes[layer_tensor], "scale": scale}
            if key in casts:
                casts[key]["overshoot"] = overshoot
        self.record(amaxes)
        labelled = []
        for (name, layer, tensor), row in casts.items():
            labels = {"recipe": name, "layer": layer, "tensor": tensor, "is_sample": self._is_sample}
            labelled.append({**labels, "overshoot": math.nan, **row})
        return amaxes, labelled


def fp16_scalars(amaxes: dict[LayerTensor, float], ranks: list[StepSummary]) -> dict[str, float]:
    """Returns how far dy is from overflowing in fp16, and the share of it that fp16 would flush."""
    largest = max((amax for (_, tensor), amax in amaxes.items() if tensor == "dy"), default=0)
    nonzero = sum(rank.nonzero_dy for rank in ranks)
    flushed = nonzero - sum(rank.nonzero_dy_in_fp16 for rank in ranks)
    if not largest or not nonzero:
        return {}
    return {"fp16_headroom": FP16.max / largest, "fp16_flushed_fraction": flushed / nonzero}


def recipe_scalars(casts: list[dict[str, Any]]) -> dict[str, float]:
    """Returns the largest value of each measure, by recipe and tensor."""
    scalars: dict[str, float] = {}
    for cast in casts:
        for column in "rel_error", "clipped_fraction", "flushed_fraction":
            name = f"{cast['recipe']}/{cast['tensor']}/{column}"
            if not math.isnan(cast[column]):
                scalars[name] = max(scalars.get(name, 0.0), cast[column])
    return scalars
