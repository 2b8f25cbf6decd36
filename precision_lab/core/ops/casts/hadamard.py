"""The random Hadamard transform of Transformer Engine's NVFP4 recipe, and its larger sizes."""

import hashlib
from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
from torch.nn.functional import pad

from ...kernels.layout import as_matrix
from ..matmul import fp32_matmul

SIZES = (16, 32, 64, 128, 256)
CPU_CHUNK, GPU_CHUNK = 1 << 20, 1 << 26  # about this many values are rotated at a time
# The first 16 are fixed in Transformer Engine. The others are arbitrary, and the same in every process.
SIGNS = "+++-+------+-+--" + "".join("+-"[byte % 2] for byte in hashlib.shake_128(b"hadamard").digest(240))


@cache
def hadamard_matrix(size: int, device: torch.device) -> torch.Tensor:
    """Returns the orthogonal matrix diag(signs) · H / √size, where H is the Sylvester matrix."""
    sylvester: np.ndarray = np.ones((1, 1))
    while len(sylvester) < size:
        sylvester = np.kron([[1, 1], [1, -1]], sylvester)
    signs = np.array([[1 if sign == "+" else -1] for sign in SIGNS[:size]])
    return torch.tensor(signs * sylvester / size**0.5, dtype=torch.float32, device=device)


def _stretches(length: int, size: int) -> Iterator[tuple[int, int, int]]:
    """Yields the start and the end of each part of an axis, and the size of the runs in that part.

    The remainder of the axis is rotated in the smaller powers of two in turn, except that under size 16 it is
    not rotated.
    """
    start, smallest = 0, size if size == SIZES[0] else 2
    while size >= smallest:
        stop = length - length % size
        if stop > start:
            yield start, stop, size
        start, size = stop, size // 2


def rotate(x: torch.Tensor, along_columns: bool, inverse: bool = False, size: int = SIZES[0]) -> torch.Tensor:
    """Returns x in float32, with each run of `size` values along its rows or its columns rotated."""
    result = as_matrix(x).to(torch.float32, copy=True)
    # Working on rows of memory saves a transposed copy, and taking few at a time keeps temporaries small.
    stored, down = (result, along_columns) if result.is_contiguous() else (result.T, not along_columns)
    rows_at_once = size * (1 + (CPU_CHUNK if x.is_cpu else GPU_CHUNK) // (size * stored.shape[1] + 1))
    for rows in stored.split(rows_at_once):
        for start, stop, run in _stretches(rows.shape[0 if down else 1], size):
            rotation = hadamard_matrix(run, x.device).T if inverse else hadamard_matrix(run, x.device)
            if down:
                runs = rows[start:stop].unflatten(0, ((stop - start) // run, run))
                runs.copy_(fp32_matmul(rotation.T.expand(len(runs), run, run), runs))
            else:
                runs = rows[:, start:stop]
                runs.copy_(fp32_matmul(runs.reshape(-1, run), rotation).view(runs.shape))
    return result.view(x.shape)


def in_whole_runs(x: torch.Tensor) -> torch.Tensor:
    """Returns a product's operand with zeros that fill K's last run of 16, as trainers pad their tokens."""
    missing = -x.shape[-1] % SIZES[0]
    if not missing:
        return x
    return pad(x.mT, (0, 0, 0, missing)).mT if x.mT.is_contiguous() else pad(x, (0, missing))


def experts_in_whole_runs(
    operands: tuple[torch.Tensor, ...], ends: torch.Tensor
) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Does the same for each expert's part of K, and returns the parts' new ends too. Nothing waits."""
    bounds, tokens = pad(ends, (1, 0)), operands[0].shape[1]
    added = pad((bounds[:-1] - ends).remainder_(SIZES[0]).cumsum(0, dtype=torch.int32), (1, 0))
    places = torch.arange(tokens, device=ends.device)
    places += added[torch.bucketize(places, ends, right=True)]
    most = tokens + (SIZES[0] - 1) * len(ends)
    padded = [x.new_zeros(most, len(x)).index_copy_(0, places, x.mT).mT for x in operands]
    return padded, ends + added[1:]
