"""How a tensor lies in memory, as both drivers see it: a dense row-major matrix."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..common.memory import require_memory

Pair = tuple[int, int]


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

    def in_memory(self) -> tuple[list[int], float]:
        """Returns the four addresses, with 0 for what is missing, and the second level if all share it."""
        addresses = [0 if matrix is None else matrix.data_ptr() for matrix in self]
        if self.outers is not None and self.outers.numel() == 1:
            return [*addresses[:-1], 0], self.outers.item()
        return addresses, 1.0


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

    def mapped(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Operand":
        """Returns the operand with `change`, such as a choice of rows, applied to its elements and scales."""
        scales = None if self.scales is None else change(self.scales)
        return self._replace(elements=change(self.elements), scales=scales)

    def contiguous(self) -> "Operand":
        return self.mapped(lambda x: x.contiguous())


class KeyTiles(NamedTuple):
    """Attention's tiles of keys, between which the running sums of a product are rescaled."""

    length: int  # whole instructions and whole blocks
    first: int  # the place of the operands' first key among all the keys
    promote_every: int  # if it exceeds `length`, the sums move to float32 on reaching a multiple of it
    forwards: bool  # from the first tile to the last, or the other way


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
