"""A factor's elements and scales, laid out as torch's kernels read them."""

from typing import NamedTuple

import torch
from torch.nn.functional import ScalingType, SwizzleType, pad

from ...formats import E4M3, FORMATS
from ...ops.products.contraction import Factor
from ...ops.products.tensor_core import row_scales

E2M1 = FORMATS["e2m1"]
TILE = 128  # block-scaled matrices are padded to whole tiles, so that their scales fill whole tiles too
SWIZZLED = {ScalingType.BlockWise1x32: torch.float8_e8m0fnu, ScalingType.BlockWise1x16: torch.float8_e4m3fn}


class Packed(NamedTuple):
    """One matrix, padded with zeros, and the arguments of `scaled_mm` that describe its scales."""

    elements: torch.Tensor  # row-major, with K along the rows
    scales: list[torch.Tensor]
    scalings: list[ScalingType]
    swizzles: list[SwizzleType]


def is_stored_as_it_is(factor: Factor) -> bool:
    """Returns whether the factor's own tensor gives its elements when torch converts it to their dtype."""
    x, scheme = factor.tensor, factor.scheme
    if scheme.scale != 1 or scheme.hadamard:
        return False
    if x.dtype == scheme.format.dtype and (scheme.format == E4M3 or not scheme.saturate):
        return True
    is_torchs_cast = scheme.rounding == "nearest_even" and not scheme.saturate
    return bool(is_torchs_cast and scheme.format.dtype and scheme.format.bits > 8 and x.itemsize <= 4)


def stored_elements(factor: Factor) -> torch.Tensor:
    """Returns a tensor that gives the factor's elements when it is converted to the format's dtype."""
    return factor.tensor if is_stored_as_it_is(factor) else factor.quantized.compact_elements


def _padded(x: torch.Tensor, multiple: int, dtype: torch.dtype) -> torch.Tensor:
    """Returns x converted, padded with zeros and made row-major in one pass, or x if it is so already."""
    rows, columns = (side + -side % multiple for side in x.shape)
    is_whole = (rows, columns) == x.shape
    if is_whole and x.dtype == dtype and x.is_contiguous() and x.data_ptr() % 16 == 0:
        return x
    allocate = x.new_empty if is_whole else x.new_zeros
    result = allocate((rows, columns), dtype=dtype)
    result[: x.shape[0], : x.shape[1]].copy_(x)
    return result


def _two_to_a_byte(elements: torch.Tensor) -> torch.Tensor:
    """Returns the elements' E2M1 codes, two to a byte, with the first of each pair in the low half."""
    # An E2M1 number with the bits `s ee m`, divided by 64, is the E4M3 number with the bits `s 00ee m00`.
    pairs = _padded(elements * 2.0**-6, TILE, torch.float8_e4m3fn).view(torch.int16)
    codes = (pairs >> 2) & 0x0707 | (pairs >> 4) & 0x0808
    return (codes | codes >> 4).to(torch.uint8).view(torch.float4_e2m1fn_x2)


def _with_nan_blocks(scales: torch.Tensor, elements: torch.Tensor, width: int) -> torch.Tensor:
    """Returns the scales with NaN for each block that holds one.

    E2M1 has no NaN, so the block's scale has to carry it into the product.
    """
    if missing := -elements.shape[1] % width:
        elements = pad(elements, (0, missing))
    return scales.masked_fill(elements.unflatten(1, (-1, width)).sum(2).isnan(), torch.nan)


def _swizzled(scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns the scales in cuBLAS's tiles of 128 rows by 4 scales.

    In a tile, rows r, r + 32, r + 64 and r + 96 lie together.
    """
    tiles = scales.reshape(len(scales) // TILE, 4, 32, -1, 4).permute(0, 3, 2, 1, 4)
    return tiles.to(dtype, memory_format=torch.contiguous_format).flatten()


def _grown(scales: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Returns the scales padded with ones to exactly this shape, row-major.

    torch checks the stride even of an axis of length 1.
    """
    result = scales.new_ones(rows, columns)
    result[: scales.shape[0], : scales.shape[1]] = scales
    return result


def pack(factor: Factor, scaling: ScalingType | None, matrix: int | None = None) -> Packed:
    """Returns one matrix of the factor's batch, packed, or all its rows if `matrix` is None.

    With no `scaling`, the scale is 1.
    """

    def rows_of(x: torch.Tensor) -> torch.Tensor:
        return x.flatten(0, -2) if matrix is None else x.reshape(-1, *x.shape[-2:])[matrix]

    scheme, elements = factor.scheme, rows_of(stored_elements(factor))
    dtype = scheme.format.dtype or torch.float4_e2m1fn_x2
    if scaling is None or scaling == ScalingType.TensorWise:
        is_unit = scaling is None or scheme.scale == 1
        scale = elements.new_ones(1, 1, dtype=torch.float32) if is_unit else factor.quantized.scales
        return Packed(_padded(elements, 16, dtype), [scale], [ScalingType.TensorWise], [])
    quantized = factor.quantized
    if scaling == ScalingType.RowWise:
        stored = _padded(elements, 16, dtype)
        return Packed(stored, [_grown(rows_of(row_scales(quantized)), len(stored), 1)], [scaling], [])

    stored = _two_to_a_byte(elements) if scheme.format == E2M1 else _padded(elements, TILE, dtype)
    width = quantized.block_shape[1]
    rows, blocks = len(stored), -(-elements.shape[1] // TILE) * TILE // width
    if scaling == ScalingType.BlockWise128x128:
        return Packed(stored, [_grown(quantized.scales, rows // TILE, blocks + -blocks % 4).T], [scaling], [])
    scales = rows_of(row_scales(quantized))
    if scaling == ScalingType.BlockWise1x128:
        return Packed(stored, [_grown(scales.T, blocks, rows).T], [scaling], [])
    if scheme.format == E2M1:
        scales = _with_nan_blocks(scales, elements, width)
    if scales.shape != (rows, blocks):
        scales = _grown(scales, rows, blocks)
    packed = Packed(stored, [_swizzled(scales, SWIZZLED[scaling])], [scaling], [SwizzleType.SWIZZLE_32_4_4])
    if scheme.scale == "e4m3":  # the second level, from an amax that stays on the device
        amax = torch.as_tensor(quantized.totals[-1:]).double()
        amax = torch.full_like(amax, scheme.rule.fixed_amax) if scheme.tensor_scale else amax
        packed.scales.append((amax / scheme.amax_divisor).float())
        packed.scalings.append(ScalingType.TensorWise)
        packed.swizzles.append(SwizzleType.NO_SWIZZLE)
    return packed
