"""The random Hadamard transform of Transformer Engine's NVFP4 recipe."""

from functools import cache

import torch

from .fp32 import fp32_matmul

SIZE = 16
SIGNS = "+++-+------+-+--"  # fixed in Transformer Engine


@cache
def _matrix(device: torch.device) -> torch.Tensor:
    """diag(signs) · H / 4, with H the Sylvester matrix. It is orthogonal."""
    rows = [
        [float(f"{SIGNS[i]}0.25") * (-1) ** (i & j).bit_count() for j in range(SIZE)] for i in range(SIZE)
    ]
    return torch.tensor(rows, dtype=torch.float32, device=device)


def rotate(x: torch.Tensor, along_columns: bool, inverse: bool = False) -> torch.Tensor:
    """x in float32, with each run of 16 along its rows or its columns rotated. A shorter last run stays."""
    matrix = x.reshape(x.shape[:-1].numel(), x.shape[-1] if x.dim() else 1).float()
    rotation = _matrix(x.device).T if inverse else _matrix(x.device)
    lines = matrix.T if along_columns else matrix
    count, whole = len(lines), lines.shape[1] // SIZE * SIZE
    if lines.T.is_contiguous():  # mixing whole rows of memory saves a transposed copy
        runs = lines.T[:whole].view(whole // SIZE, SIZE, count)
        rotated = fp32_matmul(rotation.T.expand(len(runs), SIZE, SIZE), runs).view(whole, count).T
    else:
        rotated = fp32_matmul(lines[:, :whole].reshape(-1, SIZE), rotation).view(count, whole)
    if whole < lines.shape[1]:
        rotated = torch.cat([rotated, lines[:, whole:]], dim=1)
    return (rotated.T if along_columns else rotated).reshape(x.shape)
