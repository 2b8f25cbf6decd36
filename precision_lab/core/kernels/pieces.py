"""A long product in pieces, since a compiled loop cannot be interrupted."""

from collections.abc import Iterator
from itertools import product

import torch

from ..common.progress import Progress
from .layout import batch_pairs

PIECE = 1 << 32  # multiplications: under a second


def is_long(out: torch.Tensor, k: int) -> bool:
    """Returns whether the product with this result and this K should be computed in pieces."""
    return out.is_cpu and out.numel() * k > 2 * PIECE and (out.dim() > 2 or len(out) > 64)


def in_pieces(
    a: torch.Tensor, b: torch.Tensor, out: torch.Tensor
) -> Iterator[tuple[int, int, slice, torch.Tensor]]:
    """Yields each piece: the numbers of its matrices of a and b, its rows, and those rows of the result."""
    m, n = out.shape[-2:]
    progress = Progress("gemm")
    height = max(PIECE // (n * a.shape[-1]) // 64, 1) * 64
    pairs, matrices = batch_pairs(a, b).tolist(), out.view(-1, m, n)
    pieces = list(product(range(len(matrices)), range(0, m, height)))
    for done, (number, top) in enumerate(pieces, 1):
        i, j = pairs[number]
        rows = slice(top, top + height)
        yield i, j, rows, matrices[number, rows]
        progress(done, len(pieces))


def matrix_of(x: torch.Tensor, number: int) -> torch.Tensor:
    """Returns the matrix with this number in x's flattened batch."""
    return x[torch.unravel_index(torch.tensor(number), x.shape[:-2])] if x.dim() > 2 else x
