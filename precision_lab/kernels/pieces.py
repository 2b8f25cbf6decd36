"""A long product in pieces, since a compiled loop cannot be interrupted."""

from collections.abc import Iterator
from itertools import product

import torch

from ..common.progress import Progress
from .layout import batch_pairs

PIECE = 1 << 32  # multiplications: under a second


def is_long(out: torch.Tensor, k: int) -> bool:
    return out.is_cpu and out.numel() * k > 2 * PIECE and (out.dim() > 2 or len(out) > 64)


def in_pieces(
    a: torch.Tensor, b: torch.Tensor, out: torch.Tensor
) -> Iterator[tuple[int, int, slice, torch.Tensor]]:
    """The numbers of the matrices of a and b, some rows, and those rows of the result."""
    (m, n), progress = out.shape[-2:], Progress("gemm")
    height = max(PIECE // (n * a.shape[-1]) // 64, 1) * 64
    matrices = zip(batch_pairs(a, b).tolist(), out.view(-1, m, n), strict=True)
    parts = list(product(matrices, range(0, m, height)))
    for done, (((i, j), matrix), top) in enumerate(parts, 1):
        yield i, j, slice(top, top + height), matrix[top : top + height]
        progress(done, len(parts))


def matrix_of(x: torch.Tensor, number: int) -> torch.Tensor:
    return x[torch.unravel_index(torch.tensor(number), x.shape[:-2])] if x.dim() > 2 else x
