"""What happened to one value in a quantisation, step by step."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch

from ... import kernels
from ...common.display import Displayed, percent
from ...formats import Format
from ...kernels.maths import arithmetic, elements

CHANGED = "The input has been changed in place since it was quantised. Quantise it again."


class _OneValue(Displayed):
    """What became of one value."""

    index: tuple[int, ...]
    input: float
    value: float
    outcome: str  # "exact", "rounded", "clipped", "flushed", "overflowed" or "not finite"

    def _title(self) -> str:
        return f"The value at {list(self.index)}: {self.outcome}"

    def _error_rows(self) -> Iterator[tuple[str, str]]:
        if self.input and math.isfinite(self.input):
            error = self.value - self.input
            yield "error", f"{error:.3g}, or {percent(abs(error / self.input))}"


@dataclass(repr=False)
class FunctionExplanation(_OneValue):
    """One value before and after a user's function."""

    index: tuple[int, ...]
    name: str
    input: float
    value: float
    outcome: str

    def _rows(self) -> Iterator[tuple[str, str]]:
        yield "input", f"{self.input:.9g}"
        yield self.name, f"gives {self.value:.9g}"
        yield from self._error_rows()


@dataclass(repr=False)
class Explanation(_OneValue):
    """One value's steps through a quantisation: scaling, rounding and scaling back."""

    index: tuple[int, ...]
    format: Format
    rounding: str
    input: float
    block: tuple[int, int]  # the block's index in `scales`
    block_amax: float
    encode_scale: float
    scaled: float
    below: float  # the neighbours of `scaled` on the format's grid
    above: float
    element: float
    scale: float
    tensor_scale: float
    value: float
    outcome: str
    zero_point: float = 0.0  # `scaled`, its neighbours and `element` include it

    def _rows(self) -> Iterator[tuple[str, str]]:
        yield "input", f"{self.input:.9g}, in block {list(self.block)} whose amax is {self.block_amax:.9g}"
        shift = f" + {self.zero_point:g} (the zero point)" if self.zero_point else ""
        yield "scale", f"× {self.encode_scale:.9g}{shift} = {self.scaled:.9g}"
        if self.scaled < self.below == self.format.min != -self.format.max:
            position = f"beyond {self.format}'s lowest value, {self.format.min:.9g}"
        elif abs(self.scaled) > self.format.max and abs(self.below) == abs(self.above) == self.format.max:
            position = f"beyond {self.format}'s largest value, {self.format.max:.9g}"
        elif self.below < self.above:
            position = f"between {self.below:.9g} and {self.above:.9g} in {self.format}"
        else:
            position = f"unchanged by {self.format}"
        yield "round", f"{position}; {self.rounding} gives {self.element:.9g}"
        outer = f" × {self.tensor_scale:.9g}" if self.tensor_scale != 1 else ""
        unshift = f"less {self.zero_point:g}, " if self.zero_point else ""
        yield "scale back", f"{unshift}× {self.scale:.9g}{outer} = {self.value:.9g}"
        yield from self._error_rows()


def flat_index(index: Any, shape: tuple[int, ...]) -> int:
    """Returns an element's position in the flattened tensor. `index` is its full index or that position."""
    if isinstance(index, torch.Tensor | np.ndarray):
        index = index.tolist()
    if isinstance(index, tuple | list):
        coordinates, sizes = index, shape
    else:
        coordinates, sizes = (index,), (math.prod(shape),)
    axes = list(zip(coordinates, sizes, strict=False))
    is_inside = all(isinstance(at, Integral) and -size <= int(at) < size for at, size in axes)
    if len(coordinates) != len(sizes) or not is_inside:
        raise IndexError(f"{index} is not one element of a tensor of shape {tuple(shape)}.")
    flat = 0
    for at, size in axes:
        flat = flat * size + int(at) % size
    return flat


def _block_scales(q: Any, block: tuple[int, int], amax: Any) -> tuple[Any, ...]:
    """Returns the block's encode scale, decode scale and zero point, as the kernel had them."""
    if q._chosen is None:
        scale_grid = kernels.scale_grid(q._rule)
        encode, decode = arithmetic.derive_scales(amax, q.stats.amax, q._rule, q.scheme.grid, scale_grid)
        return encode, decode, np.float32(0)
    matrices = q._chosen.encodes, q._chosen.decodes, q._chosen.zero_points
    return tuple(np.array(0 if matrix is None else float(matrix[block]), np.float32) for matrix in matrices)


def _outcome(x: Any, element: Any, value: float, grid: kernels.Grid) -> str:
    """Returns the word for what became of the input x, which was stored as `element` and gives `value`."""
    if not math.isfinite(x):
        return "not finite"
    if not math.isfinite(value):
        return "overflowed"
    if value == x:
        return "exact"
    if value == 0:
        return "flushed"
    is_at_an_end = abs(element - grid.centre) == grid.clips_at
    return "clipped" if is_at_an_end and abs(x) > abs(value) * arithmetic.CLIP_MARGIN else "rounded"


def explain(q: Any, index: Any) -> Explanation:
    """Returns one value's steps, found by repeating the kernel's arithmetic on it in NumPy."""
    scheme, shape = q.scheme, q.values.shape
    flat = flat_index(index, shape)
    index = tuple(map(int, np.unravel_index(flat, shape)))
    row, column = divmod(flat, shape[-1:].numel())
    height, width = q.block_shape
    down, across = row // height, column // width
    block = q.source.reshape(shape[:-1].numel(), -1)[down * height :, across * width :][:height, :width]
    amax = np.array(float(block.float().abs().nan_to_num(0.0, math.inf).max()), np.float32)
    x = np.array(float(q.source[index]), np.float32)

    grid = scheme.grid
    saturating = grid._replace(rounding=arithmetic.DIRECTED, clips_at=max(grid.clips_at, grid.largest))
    with np.errstate(all="ignore"):
        encode, decode, zero_point = _block_scales(q, (down, across), amax)
        scaled = np.asarray(elements.scale_value(x, encode, decode, grid))
        noise = np.array(flat).astype(np.int32), *kernels.seed_key(q.seed)
        element = elements.round_element(scaled, zero_point, grid, noise)
        below, above = (
            float(elements.round_element(scaled, zero_point, saturating._replace(direction=way), noise))
            for way in (-1.0, 1.0)
        )
    stored_element, stored_scale = float(q.compact_elements[index]), float(q.scales[down, across])
    is_as_stored = np.array_equal((element, decode), (stored_element, stored_scale), equal_nan=True)
    if q.backend == "emulated" and not is_as_stored:
        raise RuntimeError(CHANGED)

    value = float(q.values[index])
    return Explanation(
        index=index,
        format=scheme.format,
        rounding=scheme.rounding,
        input=float(x),
        block=(down, across),
        block_amax=float(amax),
        encode_scale=float(encode),
        scaled=float(scaled + zero_point if zero_point else scaled),
        below=below,
        above=above,
        element=stored_element,
        scale=stored_scale,
        tensor_scale=float(q.tensor_scale[down]) if scheme.row_scaled else q.tensor_scale,
        value=value,
        outcome=_outcome(x, element, value, grid),
        zero_point=float(zero_point),
    )


def explain_function(q: Any, index: Any) -> FunctionExplanation:
    """Returns what a user's function made of one value. Only its result can be seen."""
    shape = q.values.shape
    index = tuple(map(int, np.unravel_index(flat_index(index, shape), shape)))
    x, value = float(q.source[index].float()), float(q.values[index])
    return FunctionExplanation(index, str(q.scheme), x, value, _outcome(x, value, value, q.scheme.grid))
