"""How a tensor lies in memory, as both drivers see it: a dense row-major matrix."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ..common.memory import require_memory
from .recycling import allocate

Pair = tuple[int, int]

HUGE_PAGE_BYTES = 1 << 22


class Layout(NamedTuple):
    """The stored matrix. A transposed tensor is read as it lies, so its rows are the tensor's columns."""

    rows: int
    columns: int
    # Stochastic rounding draws by the position in the tensor, so that strides do not change the result.
    row_step: int
    column_step: int

    @property
    def flat(self) -> "Layout":
        """The same memory as one long row."""
        size = self.rows * self.columns
        return Layout(1, size, size, 1)


class BlockScales(NamedTuple):
    """A tensor's scales, as float32 matrices with a number for each block."""

    decodes: torch.Tensor
    encodes: torch.Tensor | None = None
    zero_points: torch.Tensor | None = None
    outers: torch.Tensor | None = None  # the second level. It broadcasts to the others.

    def mapped(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "BlockScales":
        """Returns the scales with `change` applied to each matrix that is present."""
        return BlockScales._make(None if matrix is None else change(matrix) for matrix in self)

    def as_stored(self, transposed: bool) -> "BlockScales":
        """Returns the scales dense, in the order of the tensor's memory. A single number is not repeated."""

        def stored(matrix: torch.Tensor) -> torch.Tensor:
            whole = matrix if matrix.numel() == 1 else matrix.expand_as(self.decodes)
            return (whole.T if transposed else whole).contiguous()

        return self.mapped(stored)


class Operand(NamedTuple):
    """One side of a tensor-core product."""

    elements: torch.Tensor  # dense rows × K matrices, or their transposes, in float32 or bfloat16
    scales: torch.Tensor | None  # contiguous: for each row, one for each block along K
    lowest: float  # limits on the power of two that an element is aligned by
    highest: float

    @property
    def geometry(self) -> tuple[int, int, int]:
        """The rows of a matrix, and the strides along the rows and along K."""
        rows, k = self.elements.shape[-2:]
        return (rows, k, 1) if self.elements.is_contiguous() else (rows, 1, rows)

    def terms(self, start: int, stop: int, block: int) -> "Operand":
        """Returns a view of a part of K. `start` is a multiple of `block`, the length that shares a scale."""
        scales = None if self.scales is None else self.scales[..., start // block : -(-stop // block)]
        return self._replace(elements=self.elements[..., start:stop], scales=scales)

    def contiguous(self) -> "Operand":
        scales = None if self.scales is None else self.scales.contiguous()
        return self._replace(elements=self.elements.contiguous(), scales=scales)


def as_matrix(x: torch.Tensor) -> torch.Tensor:
    """Returns x with its leading axes joined into rows. It may be a scalar, or have no values."""
    return x.reshape(x.shape[:-1].numel(), x.shape[-1:].numel())


def as_stored(
    x: torch.Tensor, dtypes: tuple[torch.dtype, ...], result_bytes: int
) -> tuple[torch.Tensor, Layout, bool]:
    """Returns x, dense and in one of these dtypes or float32; its layout; and whether it lies transposed.

    `result_bytes` is what the caller will allocate for each value.
    """
    if (count := x.numel()) > 1 << 24:
        copied = x.dtype not in dtypes or not (x.is_contiguous() or (x.dim() == 2 and x.T.is_contiguous()))
        copy_bytes = 4 if copied else 0
        require_memory(f"Rounding {count:,} values", count * (result_bytes + copy_bytes), x.device)
    if x.dtype not in dtypes:
        x = x.float()
    shape = x.shape
    if not x.is_contiguous():
        if len(shape) == 2 and x.stride() == (1, shape[0]):
            return x, Layout(shape[1], shape[0], 1, shape[1]), True
        x = x.contiguous()
    columns = shape[-1] if shape else 1
    return x, Layout(shape[:-1].numel(), columns, columns, 1), False


def _recyclable(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    # NumPy asks for huge pages and torch does not. Faulting in small pages takes longer than the kernels.
    count = math.prod(shape)
    memory = allocate(count * dtype.itemsize + 64)
    to_cache_line = -np.asarray(memory).ctypes.data % 64
    aligned = torch.frombuffer(memory, dtype=dtype, count=count, offset=to_cache_line)
    return aligned.as_strided(shape, strides).detach()


def allocator(
    device: torch.device, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Callable[[], torch.Tensor]:
    """Returns a function that gives uninitialised dense tensors, as `empty_like` does."""
    if device.type == "cpu" and math.prod(shape) * dtype.itemsize >= HUGE_PAGE_BYTES:
        return partial(_recyclable, shape, strides, dtype)
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


def empty_like(x: torch.Tensor, dtype: torch.dtype, recycled_from: int = HUGE_PAGE_BYTES) -> torch.Tensor:
    """Returns uninitialised memory with the shape and strides of a dense tensor.

    On the CPU, a result of at least `recycled_from` bytes comes from NumPy, and may be recycled.
    """
    if x.numel() * dtype.itemsize < recycled_from or not x.is_cpu:
        return torch.empty_like(x, dtype=dtype)
    return _recyclable(x.shape, x.stride(), dtype)


def copy_of(x: torch.Tensor) -> torch.Tensor:
    dense = x.is_contiguous() or x.mT.is_contiguous()
    return empty_like(x, x.dtype).copy_(x) if dense and x.nbytes >= HUGE_PAGE_BYTES else x.clone()


def batch_pairs(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Returns the numbers of the two operands of each matrix of a @ b, so broadcasting copies neither."""
    if a.dim() == b.dim() == 2:
        return a.new_zeros(1, 2, dtype=torch.int64)
    numbers = (torch.arange(x.shape[:-2].numel(), device=x.device).view(x.shape[:-2]) for x in (a, b))
    return torch.stack(torch.broadcast_tensors(*numbers), dim=-1).view(-1, 2)
