"""Scaling a tensor, rounding it and measuring what that cost."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ... import kernels
from ...common.display import Displayed
from ...common.memory import require_memory
from ...common.torch_private import version_of
from ...formats import BF16
from ...kernels import choosing
from ...kernels.layout import BlockScales, as_matrix
from ...kernels.maths import arithmetic
from ...kernels.mps import in_float64
from .cast import announced, cast, require_float_tensor, resolve_seed
from .explain import CHANGED, Explanation, explain
from .hadamard import rotate
from .scheme import Scheme
from .stats import QuantizeStats, amax
from .user_function import scales_from_function


class WriteDetector:
    """A tensor, and whether it has been written to since this was made.

    It reads torch's version counter, which inference tensors lack and writes through `.data` skip.
    """

    __slots__ = ("_version", "tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self._version = None if tensor.is_inference() else version_of(tensor)

    @property
    def changed(self) -> bool:
        return self._version is not None and self._version != version_of(self.tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        return WriteDetector, (self.tensor,)  # a copy has a counter of its own


@dataclass(repr=False, eq=False)
class Quantized(Displayed):
    """A quantised tensor. `values` is `elements × scale`, times `tensor_scale` for NVFP4.

    With a zero point, it is `(elements − zero point) × scale`.

    With `hadamard`, every field describes the rotated tensor, which is what a GEMM multiplies.
    `restored` turns it back.
    """

    scheme: Scheme
    _source: WriteDetector
    values: torch.Tensor  # dequantised, in float32
    # Decode scales, one per block: ceil(rows / block rows) × ceil(columns / block columns).
    scales: torch.Tensor
    seed: int | None  # repeats a stochastic rounding
    _rule: kernels.ScaleRule
    compact_elements: torch.Tensor  # `elements`, in bfloat16 where that is exact
    totals: Any  # `kernels.Totals` as an array on the device, so that nothing waits for it until it is read
    backend: str = "emulated"
    _chosen: BlockScales | None = None  # where the scales were chosen in a pass of their own

    @property
    def source(self) -> torch.Tensor:
        """What was quantised: the caller's own memory, unless it had to be converted."""
        if self._source.changed:
            raise RuntimeError(CHANGED)
        return self._source.tensor

    @cached_property
    def elements(self) -> torch.Tensor:
        """The stored numbers, on the format's grid, in float32."""
        return self.compact_elements.float()

    @cached_property
    def stats(self) -> QuantizeStats:
        return QuantizeStats.from_totals(kernels.Totals(*self.totals.tolist()), self.values.numel())

    def _summary(self) -> Any:
        """Returns what a run keeps of the cast: a row of its `Totals` and its largest scale."""
        totals, scales = self.totals, self.scales
        if self.scheme.row_scaled:  # the second level cannot be derived later from the tensor's amax
            scales = scales * self.tensor_scale
        if isinstance(totals, np.ndarray):
            return np.append(totals, scales.numpy().max())[None]
        return torch.cat([totals, scales.max()[None].to(totals.device)])[None]

    @property
    def zero_points(self) -> torch.Tensor | None:
        """The code that stands for 0 in each block, in float32 and shaped as `scales`. None if symmetric."""
        return self._chosen.zero_points if self._chosen else None

    @property
    def tensor_scale(self) -> Any:
        """NVFP4's second level, amax / (448 × 6). It is 1 under every rule that has one level.

        It is a float, except that with `row_scaled` it is a column, with a number for each row of `scales`.
        """
        if self.scheme.row_scaled and self._chosen:
            return self._chosen.outers
        largest = np.array(self.stats.amax, np.float32)
        return float(arithmetic.outer_scale(largest, self._rule, self.scheme.grid))

    def whole_scales(self) -> torch.Tensor:
        """Returns `scales × tensor_scale` in float64, where it cannot underflow."""
        outer = self.tensor_scale
        return in_float64(self.scales) * (in_float64(outer) if isinstance(outer, torch.Tensor) else outer)

    def in_bfloat16(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns exact bfloat16 numbers, and the float32 scalar that makes `values` of them, or None for 1.

        The scheme must have `fits_bfloat16`. The scalar stays on the device, so nothing waits for it.
        """
        scheme, elements = self.scheme, self.compact_elements
        if not scheme.scale_format:
            if scheme.block:
                return self.values.bfloat16(), None
            is_unscaled = scheme.scale == 1 or not elements.numel()
            return elements.bfloat16(), None if is_unscaled else self.scales[0, 0]
        matrix, (height, width) = as_matrix(elements), self.block_shape
        scales = self.scales.bfloat16().repeat_interleave(width, 1)[:, : matrix.shape[1]]
        if height > 1:
            scales = scales.repeat_interleave(height, 0)[: len(matrix)]
        largest = torch.as_tensor(self.totals[-1], device=elements.device).float()
        outer = choosing.on_tensors.outer_scale(largest, self._rule, scheme.grid)
        return (matrix.bfloat16() * scales).reshape(elements.shape), outer

    @property
    def block_shape(self) -> tuple[int, int]:
        """The rows and columns that share a scale, with whole axes spelled out."""
        return _block_shape(self.scheme, self.values.shape)

    @property
    def restored(self) -> torch.Tensor:
        """`values` with any Hadamard rotation undone, so that they compare with the input."""
        if not self.scheme.hadamard:
            return self.values
        return rotate(self.values, self.scheme.rotates_columns, inverse=True, size=self.scheme.hadamard_size)

    def _transposed(self) -> "Quantized":
        """Returns the quantised transpose of a matrix, for a scheme that commutes with transposing."""
        return replace(
            self,
            _source=WriteDetector(self._source.tensor.mT),
            values=self.values.mT,
            scales=self.scales.T,
            compact_elements=self.compact_elements.mT,
        )

    def explain(self, index: int | tuple[int, ...]) -> Explanation:
        """Returns one value's steps: scaled, rounded and scaled back. A single integer is a flat index."""
        return explain(self, index)

    def _title(self) -> str:
        device = self.values.device
        return f"{tuple(self.values.shape)} as {self.scheme}, {self.backend} on {device}"

    def _rows(self) -> Iterator[tuple[str, str]]:
        yield from self.stats._rows()
        if self.scales.numel():
            low, high = map(float, self.whole_scales().aminmax())
            extent = f"from {low:.4g} to {high:.4g}" if low < high else f"{low:.6g}"
            yield "scales", f"{self.scales.numel():,}, {extent}"


def _block_shape(scheme: Scheme, shape: torch.Size) -> tuple[int, int]:
    rows, columns = scheme.block or (-1, -1)
    return (
        max(shape[:-1].numel(), 1) if rows == -1 else rows,
        max(shape[-1:].numel(), 1) if columns == -1 else columns,
    )


def choose_scales(x: torch.Tensor, scheme: Scheme, rule: kernels.ScaleRule) -> BlockScales:
    """Returns the scales of a scheme that needs more than each block's amax."""
    matrix, block = as_matrix(x), _block_shape(scheme, x.shape)
    if not x.numel():
        down, across = (-(-length // side) for length, side in zip(matrix.shape, block, strict=True))
        empty = x.new_empty(down, across, dtype=torch.float32)
        outers = empty.new_zeros(down, 1) if scheme.row_scaled else None
        return BlockScales(empty, empty, empty if scheme.zero_point else None, outers)
    if callable(scheme.scale):
        return scales_from_function(scheme.scale, matrix, block)
    if x.is_mps:
        return choose_scales(x.cpu(), scheme, rule).mapped(lambda scales: scales.to(x.device))
    if scheme.scale_format:
        return choosing.nvfp4_scales(matrix, block[0], rule, scheme.grid, scheme.row_scaled)
    return choosing.scales_from_ranges(matrix, block, rule, scheme.grid, clips=scheme.scale == "mse")


def _narrow_float64(x: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    """Returns x in float32, and refuses values that float32 cannot hold at all."""
    narrow = x.float()
    if not torch.finfo().tiny < amax(narrow) < arithmetic.INF:
        largest = amax(x.nan_to_num(0.0, 0.0, 0.0))
        if largest > arithmetic.FLOAT32_MAX or 0 < largest < 2.0**-149:
            raise ValueError(
                f"x has an amax of {largest:.3g}, outside float32, in which scaling is done. Rescale it."
            )
    if scheme.scale == 1 and scheme.rounding != "stochastic":
        # A plain cast must round once. Narrowing can move a value onto a tie, so such values step off it.
        wide, parts = torch.atleast_1d(x, narrow)
        axis = wide.shape.index(max(wide.shape))
        chunks = 1 + (x.numel() >> 18)  # to bound the extra memory
        for exact, part in zip(wide.chunk(chunks, axis), parts.chunk(chunks, axis), strict=True):
            once, twice = (kernels.cast(y, scheme.grid).float() for y in (exact, part))
            part.copy_(part.where((once == twice) | once.isnan(), part.nextafter(once)))
    return narrow


def rule_for(dtype: torch.dtype, scheme: Scheme, rule: kernels.ScaleRule) -> kernels.ScaleRule:
    """Returns the rule for this input dtype, whose largest value caps Transformer Engine's block scales."""
    return rule._replace(encode_limit=BF16.max) if dtype == torch.bfloat16 and scheme.block else rule


def quantize_by_rule(
    x: torch.Tensor,
    scheme: Scheme,
    rule: kernels.ScaleRule,
    seed: int | None,
    given: BlockScales | None = None,
) -> Quantized:
    """Returns x quantised under the scheme, with the `given` scales or else those of `rule`.

    The rule may differ from the scheme's own.
    """
    x = require_float_tensor(x)
    if x.requires_grad:
        x = x.detach()
    if scheme.hadamard or scheme.chooses_scales_first or x.dtype == torch.float64:
        require_memory(f"Quantising {x.numel():,} values", 12 * x.numel(), x.device)
    if x.dtype == torch.float64:
        x = _narrow_float64(x, scheme)
    rule = rule_for(x.dtype, scheme, rule)
    if scheme.hadamard:
        x = cast(rotate(x, scheme.rotates_columns, size=scheme.hadamard_size), BF16)
    seed = resolve_seed(scheme.rounding, seed)

    def run(x: torch.Tensor) -> tuple[Any, ...]:
        chosen = choose_scales(x, scheme, rule) if scheme.chooses_scales_first else given
        results = kernels.quantize(x, scheme.block or (-1, -1), rule, scheme.grid, seed, chosen)
        return *results, chosen

    name = "cast" if scheme.scale == 1 else "quantize"
    values, elements, scales, totals, chosen = announced(name, run, x, scheme.format, scheme.rounding)
    return Quantized(scheme, WriteDetector(x), values, scales, seed, rule, elements, totals, _chosen=chosen)
