"""Each layer's error in a quantised file, beside what each scheme would give on the original."""

import copy
import math
import random
import re
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import pandas as pd
import torch

from precision_lab.core.backends.quantize import quantize
from precision_lab.core.common.display import Displayed, counted, dtype_name, number, percent, shape_text
from precision_lab.core.common.errors import require_integer
from precision_lab.core.common.memory import require_memory
from precision_lab.core.common.progress import Progress
from precision_lab.core.ops.casts.scheme import SCHEMES
from precision_lab.core.ops.casts.stats import amax
from precision_lab.core.ops.default_device import require_device
from precision_lab.tools.checkpoints.entries import Encoding
from precision_lab.tools.checkpoints.load import Checkpoint, Tensors, as_tensors
from ..tensor.ranking import GivenSchemes, balanced_error, compare_schemes

FAR_OFF = 3  # times the largest error among the schemes of its width. E5M2 alone has twice that of E4M3.
UNRELATED = 0.7  # an error that rounding does not reach at any width
LARGEST_KERNEL = 15  # a 3-D weight whose last axis is longer is a stack of experts, and not a convolution
WORKING_BYTES = 24  # for each value of a matrix that is being measured
FITTING_ROUNDS, BF16_STEP = 8, 2.0**-7


class LayerError(NamedTuple):
    """A row of `FileComparison.layers`."""

    format: str
    element_bits: int
    bits_per_value: float
    error: float
    is_rescaled: bool
    is_far_off: bool


def layer_kind(name: str) -> str:
    """Returns the name with "*" for each number of a block or an expert, as in "layers.*.mlp.weight"."""
    return re.sub(r"(?<![^.\[])\d+(?![^.\]])", "*", name)


def _reading_order(name: str) -> tuple[str, list[int]]:
    return layer_kind(name), [int(digits) for digits in re.findall(r"\d+", name)]


def _matrix_names(tensors: Tensors) -> list[str]:
    return [
        name
        for name, shape in tensors.shapes.items()
        if len(shape) > 1 and 0 not in shape and name not in tensors.parts
        if tensors.dtypes[name].is_floating_point
    ]


def _why_not_compared(name: str, original: Tensors, quantized: Tensors) -> str | None:
    for label, tensors in ("the original", original), ("the quantised file", quantized):
        if name in tensors.skipped:
            return f"in {label} it is {tensors.skipped[name]}"
        if name not in tensors:
            return f"{label} has no tensor of this name"
        if not tensors.dtypes[name].is_floating_point:
            return f"in {label} it is {dtype_name(tensors.dtypes[name])}, with no known scale"
    before, after = original.shapes[name], quantized.shapes[name]
    if before != after:
        return f"it is {shape_text(before)} in the original, and {shape_text(after)} in the quantised file"
    return None


def _matrices(name: str, x: torch.Tensor, encoding: Encoding) -> dict[str, torch.Tensor]:
    """Returns the weight as its products see it: a matrix for each expert, with the reduction last."""
    x = x.mT if encoding.is_transposed else x
    if x.ndim == 3 and x.shape[-1] > LARGEST_KERNEL:
        return {f"{name}[{expert}]": matrix for expert, matrix in enumerate(x)}
    return {name: x.flatten(1)}


def _balanced_error_of(exact: torch.Tensor, dequantised: torch.Tensor) -> float:
    return balanced_error(quantize(exact, lambda _: dequantised))


def _has_sign_of_rescaling(original: Tensors, quantized: Tensors) -> bool:
    """Returns whether some tensor may hold the inverses of factors that smoothing put on rows and columns.

    That is ModelOpt's `pre_quant_scale`, or a norm's weight or a bias that differs from the original.
    """
    for name, shape in quantized.shapes.items():
        if name.endswith("pre_quant_scale") and name not in original:
            return True
        is_shared_vector = len(shape) == 1 and original.shapes.get(name) == shape
        if is_shared_vector and name not in quantized.parts and quantized.dtypes[name].is_floating_point:
            before, after = (tensors[name].cpu().float() for tensors in (original, quantized))
            if (after - before).norm() > BF16_STEP * before.norm():
                return True
    return False


def _without_factors(exact: torch.Tensor, got: torch.Tensor) -> torch.Tensor:
    """Returns `got`, times the factors for each row and column that bring it closest to `exact`."""
    products, squares = got * exact, got * got
    rows = exact.new_ones(len(exact))
    for _ in range(FITTING_ROUNDS):
        columns = (rows @ products / (rows.square() @ squares)).nan_to_num_(1, 1, 1)
        rows = (products @ columns / (squares @ columns.square())).nan_to_num_(1, 1, 1)
    return got * rows[:, None] * columns


class FileComparison(Displayed):
    """The result of `compare_quantized`. Every error is a balanced error against the original.

    `kept_wide` names the matrices that the file holds as they were, `not_compared` gives the reason for each
    that could not be paired, and `waiting` names those that are not measured yet.
    """

    def __init__(
        self,
        original: Checkpoint,
        quantized: Checkpoint,
        schemes: GivenSchemes = tuple(SCHEMES),
        device: torch.device | str | None = None,
    ) -> None:
        self.original = original = as_tensors(original, "the original")
        self.quantized = quantized = as_tensors(quantized, "the quantised state dict")
        self.device = None if device is None else require_device(device)
        self._schemes = list(schemes) if isinstance(schemes, Iterator) else schemes
        self.scheme_bits = pd.DataFrame(columns=["bits_per_value", "element_bits"])
        self.kept_wide: list[str] = []
        self.not_compared: dict[str, str] = {}
        self._measured: dict[str, tuple[LayerError, list[float]]] = {}
        self._values_compared = self.tensors_done = 0
        matrices = _matrix_names(original)
        self._values = sum(math.prod(original.shapes[name]) for name in matrices)
        paired = []
        candidates = [*matrices, *quantized.skipped, *_matrix_names(quantized), *original.skipped]
        for name in dict.fromkeys(candidates):
            if reason := _why_not_compared(name, original, quantized):
                self.not_compared[name] = reason
            else:
                paired.append(name)
        if not paired:
            raise ValueError(self._nothing_in_common())
        # Whatever part is measured should stand for the whole model, and not for its first blocks.
        random.Random(0).shuffle(paired)
        self.waiting = deque(sorted(paired, key=lambda name: name not in quantized.encodings))
        self._may_be_rescaled = _has_sign_of_rescaling(original, quantized)

    def _nothing_in_common(self) -> str:
        reasons = list(self.not_compared.items())
        first_and_last = dict(reasons[:1] + reasons[-1:])
        examples = "".join(f" {name}: {reason}." for name, reason in first_and_last.items())
        return f"{self.original.source} and {self.quantized.source} have no matrix to compare.{examples}"

    def measure_next(self) -> int:
        """Returns the number of values in the first tensor of `waiting`, after measuring and removing it."""
        name = self.waiting[0]
        values = math.prod(self.original.shapes[name])
        try:
            self._values_compared += self._measure(name)
        except MemoryError as error:
            self.not_compared[name] = str(error).removesuffix(".") or "it does not fit in memory"
        self.waiting.popleft()
        self.tensors_done += 1
        return values

    def _measure(self, name: str) -> int:
        """Returns the number of values that were compared."""
        before, after = self.original[name], self.quantized[name]
        bits = 8 * after.dtype.itemsize
        encoding = self.quantized.encodings.get(name, Encoding(dtype_name(after.dtype), bits, bits))
        if encoding.element_bits > 8 and torch.equal(before.to(after), after):
            self.kept_wide.append(name)
            return before.numel()
        stored = _matrices(name, after, encoding)
        measured, values = {}, 0
        for layer, matrix in _matrices(name, before, encoding).items():
            device = torch.device(self.device or before.device)
            require_memory(f"Measuring {layer}", WORKING_BYTES * matrix.numel(), device)
            exact, dequantised = (x.to(device, torch.float32).contiguous() for x in (matrix, stored[layer]))
            if 0 < amax(exact) < math.inf:
                measured[layer] = self._measure_matrix(exact, dequantised, encoding)
                values += exact.numel()
            else:
                self.not_compared[layer] = (
                    "the original is all zeros or is not finite, so has no relative error"
                )
        self._measured |= measured
        vars(self).pop("_tables", None)
        return values

    def _measure_matrix(
        self, exact: torch.Tensor, dequantised: torch.Tensor, encoding: Encoding
    ) -> tuple[LayerError, list[float]]:
        """Returns the matrix's row of `layers`, and its row of `scheme_errors`."""
        error, is_rescaled = _balanced_error_of(exact, dequantised), False
        if self._may_be_rescaled:
            fitted = _balanced_error_of(exact, _without_factors(exact, dequantised))
            # Factors also fit a little of the rounding: more in a small matrix, and under a large error.
            by_chance = 0.1 + 4 * sum(1 / side for side in exact.shape) + 2 * fitted * fitted
            if fitted * fitted < error * error * (1 - by_chance):
                error, is_rescaled = fitted, True
        schemes = compare_schemes(exact, self._schemes)
        if schemes.empty:
            raise ValueError("schemes is empty. Give at least one to hold the file against.")
        self.scheme_bits = schemes[["bits_per_value", "element_bits"]]
        peers = schemes.balanced_error[schemes.element_bits == encoding.element_bits]
        # A scheme can be exact, as on a weight that was trained in its format.
        limit = FAR_OFF * peers.max() if peers.any() else UNRELATED
        format, element_bits, bits_per_value, _ = encoding
        is_far_off = not error <= limit  # which a NaN is too
        row = LayerError(format, element_bits, bits_per_value, error, is_rescaled, is_far_off)
        return row, schemes.balanced_error.tolist()

    @property
    def coverage(self) -> float:
        """The share of the values in the original's matrices that were compared."""
        return self._values_compared / self._values

    def snapshot(self) -> "FileComparison":
        """Returns a copy that stays as it is while another thread goes on measuring."""
        frozen = copy.copy(self)
        for name in "_measured", "waiting", "kept_wide", "not_compared":
            setattr(frozen, name, getattr(self, name).copy())
        vars(frozen).pop("_tables", None)
        return frozen

    @cached_property
    def _tables(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        names = sorted(self._measured, key=_reading_order)
        rows = [self._measured[name] for name in names]
        layers = pd.DataFrame([layer for layer, _ in rows], names, LayerError._fields)
        scheme_errors = pd.DataFrame([errors for _, errors in rows], names, self.scheme_bits.index)
        return layers, scheme_errors

    @property
    def layers(self) -> pd.DataFrame:
        """How the file stores each measured layer, and its error. Layers of one kind stand together."""
        return self._tables[0]

    @property
    def scheme_errors(self) -> pd.DataFrame:
        """The error that each scheme would give on the original, with the rows of `layers`."""
        return self._tables[1]

    def table(self) -> pd.DataFrame:
        """Returns `layers` and `scheme_errors` side by side."""
        return pd.concat([self.layers, self.scheme_errors], axis=1)

    def summary(self, of: str | None = None) -> pd.DataFrame:
        """Returns the error and the bits of the file, in the first row, and of each scheme.

        `of` is a layer, or a format for the medians of its layers. The default is the commonest format.
        """
        layers = self.layers
        if layers.empty:
            raise ValueError("No quantised layer has been measured.")
        of = layers.format.value_counts().index[0] if of is None else of
        chosen = layers.loc[[of]] if of in layers.index else layers[layers.format == of]
        if chosen.empty:
            raise ValueError(f"{of!r} is neither a measured layer nor one of {sorted(set(layers.format))}.")
        file = chosen[["error", "bits_per_value", "element_bits"]].median().to_frame("the file").T
        schemes = self.scheme_bits.assign(error=self.scheme_errors.loc[chosen.index].median())
        return pd.concat([file, schemes])

    def _title(self) -> str:
        return f"{self.quantized.source} against {self.original.source}: {percent(self.coverage)} compared"

    def _rows(self) -> Iterator[tuple[str, ...]]:
        for format, count in self.layers.format.value_counts().items():
            yield f"{counted(count, 'layer')} in {format}", "median error", "bits"
            for name, row in self.summary(format).iterrows():
                yield f"  {name}", percent(row.error), number(row.bits_per_value)

    def _footnotes(self) -> Iterator[str]:
        layers = self.layers
        counts = {
            "Far off": layers.is_far_off.sum(),
            "Rescaled": layers.is_rescaled.sum(),
            "Kept wide": len(self.kept_wide),
            "Not measured": len(self.waiting),
            "Not compared": len(self.not_compared),
        }
        yield from (f"{label}: {count:,}" for label, count in counts.items() if count)


def compare_quantized(
    original: Checkpoint,
    quantized: Checkpoint,
    schemes: GivenSchemes = tuple(SCHEMES),
    device: torch.device | str | None = None,
    limit: int | None = None,
) -> FileComparison:
    """Returns the error of each matrix of `quantized` against `original`, and what each scheme would give.

    Both are a path, a state dict or the result of `load`. They are read a tensor at a time, and matrices are
    paired by name. `limit` measures only that many tensors, from a fixed random order.
    """
    comparison, progress = FileComparison(original, quantized, schemes, device), Progress("Comparing")
    count = len(comparison.waiting)
    if limit is not None:
        count = min(count, require_integer("limit", limit, 1))
    for done in range(1, count + 1):
        comparison.measure_next()
        progress(done, count)
    return comparison
