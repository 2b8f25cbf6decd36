"""FP8 values joined with their scales."""

import math
from dataclasses import replace

import torch

from ..common.display import dtype_name
from .entries import Entry

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
SUFFIXES = ("_scale_inv", "_scale")  # despite their names, both multiply the stored values


def _block(length: int, count: int) -> int:
    """How many values along an axis share a scale, or 0 if none fits. A last block may be partial."""
    if count == 1:
        return length
    sizes = [*(2**k for k in range(length.bit_length())), max(length // max(count, 1), 1)]
    return next((size for size in sizes if math.ceil(length / size) == count), 0)


def dequantized(values: Entry, scales: Entry, source: str) -> Entry:
    shape = values.shape or (1,)
    given = () if math.prod(scales.shape) == 1 else scales.shape
    grid = given + (1,) * (len(shape) - len(given))
    block = tuple(map(_block, shape, grid))
    if len(grid) > len(shape) or 0 in block:
        return replace(values, note=f"as stored: {source} has shape {scales.shape}, which does not fit")

    def read() -> torch.Tensor:
        result, factors = values.read().float(), scales.read().reshape(grid)
        if factors.dtype == torch.uint8:
            factors = factors.view(torch.float8_e8m0fnu)
        # A band at a time, so that the scales are never spread to the full size.
        for band, factor in zip(torch.atleast_1d(result).split(block[0]), factors.float(), strict=True):
            for axis, (size, length) in enumerate(zip(block[1:], shape[1:], strict=True)):
                if 1 < size < length:
                    factor = factor.repeat_interleave(size, axis).narrow(axis, 0, length)
            band *= factor
        return result

    per = {(1, *shape[1:]): "row", shape: "tensor"}.get(block, "×".join(map(str, block)) + " block")
    if any(
        length % size and not length % count
        for length, size, count in zip(shape, block, grid, strict=True)
        if size
    ):
        per += " (an even division would also fit the scales, and give other values)"
    stored = dtype_name(values.dtype)
    return Entry(values.shape, torch.float32, read, f"dequantised from {stored} with {source}, per {per}")


def with_scales(name: str, entries: dict[str, Entry]) -> Entry:
    entry = entries[name]
    if entry.dtype not in FP8:
        return entry
    beside = [
        name.removesuffix("weight") + own for own in ("scale_weight", "scale") if name.endswith("weight")
    ]
    for scale in [name + suffix for suffix in SUFFIXES] + beside:
        if scale in entries:
            return dequantized(entry, entries[scale], scale.rpartition(".")[2])
    return replace(entry, note=entry.note or "as stored: no scale was found beside it")
