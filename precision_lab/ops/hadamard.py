"""The random Hadamard transform of Transformer Engine's NVFP4 recipe."""

from functools import cache

import torch

from .fp32 import fp32_matmul

SIZE, CHUNK = 16, 1 << 20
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
    result = x.reshape(x.shape[:-1].numel(), x.shape[-1:].numel()).to(torch.float32, copy=True)
    rotation = _matrix(x.device).T if inverse else _matrix(x.device)
    # Work on rows of memory, which saves a transposed copy, and on few at a time, which bounds the others.
    stored, down = (result, along_columns) if result.is_contiguous() else (result.T, not along_columns)
    for rows in stored.split(SIZE * (1 + CHUNK // (SIZE * stored.shape[1] + 1))):
        if down:
            runs = rows[: len(rows) // SIZE * SIZE].unflatten(0, (len(rows) // SIZE, SIZE))
            runs.copy_(fp32_matmul(rotation.T.expand(len(runs), SIZE, SIZE), runs))
        else:
            runs = rows[:, : rows.shape[1] // SIZE * SIZE]
            runs.copy_(fp32_matmul(runs.reshape(-1, SIZE), rotation).view(runs.shape))
    return result.view(x.shape)
