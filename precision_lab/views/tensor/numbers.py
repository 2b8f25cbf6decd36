"""Where a quantised tensor's values and errors lie. Every value is counted, however large the tensor."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
from torch.nn.functional import pad

from precision_lab.core.common.errors import require_choice
from precision_lab.core.kernels.mps import in_float64
from precision_lab.core.ops.casts.custom import Custom
from precision_lab.core.ops.casts.quantize import Quantized

BINS_PER_OCTAVE = 2
MAPS = ("error", "scale", "flushed", "magnitude")
CPU_BAND, GPU_BAND = 1 << 18, 1 << 24  # values at a time: to stay in cache, and to bound the extra memory


def as_matrix(x: torch.Tensor) -> torch.Tensor:
    """Returns x with its leading axes flattened into rows, which is how blocks see it."""
    return x.reshape(x.shape[:-1].numel(), x.shape[-1:].numel())


def bands(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Yields the same few rows of each tensor at a time, in float32."""
    matrices = list(map(as_matrix, tensors))
    size = CPU_BAND if tensors[0].is_cpu else GPU_BAND
    height = max(size // max(matrices[0].shape[1], 1), 1)
    for parts in zip(*(matrix.split(height) for matrix in matrices), strict=True):
        yield tuple(part.float().contiguous() for part in parts)


def finite_bands(q: Quantized, *more: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Yields bands of the input, its quantised values and `more`, zeroed where the input is not finite."""
    for parts in bands(q.source, q.values, *more):
        if q.stats.nonfinite_count:
            finite = parts[0].isfinite()
            parts = tuple(part.where(finite, 0) for part in parts)
        yield parts


def magnitude_histogram(q: Quantized, only_flushed: bool = False) -> pd.Series:
    """Returns counts of the finite, non-zero values, by their magnitude after scaling.

    The index is log2 of each bin's upper edge. One bin ends exactly at the format's largest value.
    """
    log2_max, (height, width) = math.log2(q.scheme.format.max), q.block_shape
    log2_boost = 64 if q.stats.amax < 2.0**-64 else 0  # log2 is ten times slower on subnormals
    # A block whose scale is 0 or infinite keeps nothing, so its values belong at the bottom.
    log2_scales = q.whole_scales().log2().nan_to_num(300, 300, 300)
    shifts = log2_scales.float().to(q.values.device) + log2_boost + log2_max + 2e-5
    bin_of_max, first_row = 600 * BINS_PER_OCTAVE, 0
    counts = torch.zeros(2 * bin_of_max, dtype=torch.int64, device=shifts.device)
    for band, got in bands(q.source, q.values) if q.stats.count else ():
        if only_flushed:
            band = band.where(got == 0, 0)
        rows, columns = band.shape
        shift = shifts[torch.arange(first_row, first_row + rows, device=shifts.device) // height]
        if shift.shape[1] > 1:
            shift = shift.repeat_interleave(width, 1)[:, :columns]
        magnitudes = band.abs().mul_(2.0**log2_boost) if log2_boost else band.abs()
        # Zeros and values that are not finite go to bin 0, which is dropped.
        bins = (
            magnitudes.log2_().sub_(shift).mul_(BINS_PER_OCTAVE).ceil_().add_(bin_of_max).nan_to_num_(0, 0, 0)
        )
        counts += torch.bincount(bins.int().flatten(), minlength=len(counts))
        first_row += rows
    totals = counts.cpu().numpy()
    used = totals[1:].nonzero()[0] + 1
    return pd.Series(totals[used], index=log2_max + (used - bin_of_max) / BINS_PER_OCTAVE, name="count")


def _pool(x: torch.Tensor, cell: tuple[int, int], reduce: Any) -> torch.Tensor:
    """Returns the matrix with each cell of (rows, columns) reduced to one number. Zeros pad the edges."""
    for axis, side in enumerate(cell):
        if side == 1:
            continue
        if missing := -x.shape[axis] % side:
            x = pad(x, (0, missing) if axis == 1 else (0, 0, 0, missing))
        x = reduce(x.unflatten(axis, (-1, side)), dim=axis + 1)
    return x


def _cells_of_rows(exact: torch.Tensor, got: torch.Tensor, show: str, width: int) -> torch.Tensor:
    """Returns the stacked planes that a map is made from, pooled over `width` columns but not over rows.

    "magnitude" has one plane. The other maps have two, a numerator and a denominator.
    """
    if show == "magnitude":
        return _pool(exact.abs(), (1, width), torch.amax)[None]
    if show == "flushed":
        planes = ((got == 0) & (exact != 0)).float(), torch.ones_like(exact)
    else:
        error = (got - exact).nan_to_num_(math.inf, math.inf, math.inf)
        planes = in_float64(error).square_(), in_float64(exact).square_()
    return torch.stack([_pool(plane, (1, width), torch.sum) for plane in planes])


def block_map(
    q: Quantized, show: str = "error", cells: tuple[int, int] = (32, 96)
) -> tuple[torch.Tensor, tuple[int, int]]:
    """Returns a grid of at most `cells` numbers, and how many rows and columns of the tensor each covers.

    "error" is a cell's relative error and "flushed" its share of flushed values. "scale" and "magnitude"
    are log2 of its largest, so no outlier is averaged away.
    """
    require_choice("map", show, MAPS)
    if show == "scale" and isinstance(q.scheme, Custom):
        raise ValueError(f"The function {q.scheme} shows only its result, so it has no scales to map.")
    unit = q.block_shape if show == "scale" else (1, 1)
    rows, columns = (q.scales if show == "scale" else as_matrix(q.values)).shape
    cell = max(math.ceil(rows / cells[0]), 1), max(math.ceil(columns / cells[1]), 1)
    if not q.values.numel():
        return torch.empty(0, 0), cell
    if show == "scale":
        pooled = _pool(q.whole_scales(), cell, torch.amax).log2()
    else:
        planes = torch.cat([_cells_of_rows(exact, got, show, cell[1]) for exact, got in finite_bands(q)], 1)
        if show == "magnitude":
            pooled = _pool(planes[0], (cell[0], 1), torch.amax).log2()
        else:
            part, whole = (_pool(plane, (cell[0], 1), torch.sum) for plane in planes)
            pooled = part / whole if show == "flushed" else (part / whole).sqrt()
    return pooled.cpu(), (cell[0] * unit[0], cell[1] * unit[1])


def worst_index(q: Quantized, rows: slice, columns: slice) -> int:
    """Returns the flat index of the value with the largest error in this part of the matrix."""
    exact, got = (as_matrix(x)[rows, columns] for x in (q.source, q.values))
    row, column = divmod(int((got - exact.float()).abs().argmax()), got.shape[1])
    return (rows.start + row) * q.values.shape[-1:].numel() + columns.start + column
