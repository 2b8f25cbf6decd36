"""One value's way through a quantisation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from numbers import Integral
from typing import Any

import numpy as np
import torch

from .. import kernels
from ..common.display import Displayed, percent
from ..formats import Format
from ..kernels import arithmetic
from .cast import cast

CHANGED = "The input has been changed in place since it was quantised. Quantise it again."


@dataclass(repr=False)
class Explanation(Displayed):
    index: tuple[int, ...]
    format: Format
    rounding: str
    input: float
    block: tuple[int, int]  # its place in `scales`
    block_amax: float
    encode_scale: float
    scaled: float
    below: float  # the neighbours of `scaled` on the format's grid
    above: float
    element: float
    scale: float
    tensor_scale: float
    value: float
    outcome: str  # "exact", "rounded", "clipped", "flushed", "overflowed" or "not finite"

    def _title(self) -> str:
        return f"The value at {list(self.index)}: {self.outcome}"

    def _rows(self) -> Iterator[tuple[str, str]]:
        yield "input", f"{self.input:.9g}, in block {list(self.block)} whose amax is {self.block_amax:.9g}"
        yield "scale", f"× {self.encode_scale:.9g} = {self.scaled:.9g}"
        if abs(self.scaled) > self.format.max:
            place = f"beyond {self.format}'s largest value, {self.format.max:.9g}"
        elif self.below < self.above:
            place = f"between {self.below:.9g} and {self.above:.9g} in {self.format}"
        else:
            place = f"unchanged by {self.format}"
        yield "round", f"{place}; {self.rounding} gives {self.element:.9g}"
        outer = f" × {self.tensor_scale:.9g}" if self.tensor_scale != 1 else ""
        yield "scale back", f"× {self.scale:.9g}{outer} = {self.value:.9g}"
        if self.input and math.isfinite(self.input):
            error = self.value - self.input
            yield "error", f"{error:.3g}, or {percent(abs(error / self.input))}"


def flat_index(index: Any, shape: tuple[int, ...]) -> int:
    """Where in the flattened tensor an element lies, given its full index or that place itself."""
    index = index.tolist() if isinstance(index, torch.Tensor | np.ndarray) else index
    parts, sizes = (index, shape) if isinstance(index, tuple | list) else ((index,), (math.prod(shape),))
    pairs = list(zip(parts, sizes, strict=False))
    if len(parts) != len(sizes) or not all(
        isinstance(at, Integral) and -size <= int(at) < size for at, size in pairs
    ):
        raise IndexError(f"{index} is not one element of a tensor of shape {tuple(shape)}.")
    return reduce(lambda flat, pair: flat * pair[1] + int(pair[0]) % pair[1], pairs, 0)


def explain(q: Any, index: Any) -> Explanation:
    """See `Quantized.explain`."""
    scheme, shape = q.scheme, q.values.shape
    flat = flat_index(index, shape)
    index = tuple(map(int, np.unravel_index(flat, shape)))
    (row, column), (height, width) = divmod(flat, shape[-1:].numel()), q.block_shape
    down, across = row // height, column // width
    block = q.source.reshape(shape[:-1].numel(), -1)[down * height :, across * width :][:height, :width]
    amax = np.array(float(block.float().abs().nan_to_num(0.0, math.inf).max()), np.float32)
    x = np.array(float(q.source[index]), np.float32)

    with np.errstate(all="ignore"):
        encode, decode = arithmetic.derive_scales(amax, q.stats.amax, q._rule, scheme.grid, kernels.E4M3_GRID)
        scaled = np.asarray(x * encode)
        noise = np.array(flat).astype(np.int32), *kernels.seed_key(q.seed)
        element = arithmetic.round_to_grid(scaled, scheme.grid, *noise)
    stored = float(q._elements[index]), float(q.scales[down, across])
    if q.backend == "emulated" and not np.array_equal((element, decode), stored, equal_nan=True):
        raise RuntimeError(CHANGED)

    value = float(q.values[index])
    outcomes = {
        "not finite": not math.isfinite(x),
        "overflowed": not math.isfinite(value),
        "exact": value == x,
        "flushed": value == 0,
        "clipped": abs(element) == scheme.grid.clips_at and abs(x) > abs(value) * arithmetic.CLIP_MARGIN,
        "rounded": True,
    }
    below, above = (float(cast(torch.from_numpy(scaled), scheme.format, way, True)) for way in ("down", "up"))
    return Explanation(
        index=index,
        format=scheme.format,
        rounding=scheme.rounding,
        input=float(x),
        block=(down, across),
        block_amax=float(amax),
        encode_scale=float(encode),
        scaled=float(scaled),
        below=below,
        above=above,
        element=stored[0],
        scale=stored[1],
        tensor_scale=q.tensor_scale,
        value=value,
        outcome=next(name for name, holds in outcomes.items() if holds),
    )
