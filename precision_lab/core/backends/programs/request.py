"""What a program is made for, and how each operand is cast straight into what its product reads."""

from typing import Literal, NamedTuple

import torch

from ... import kernels
from ...kernels import ScaleRule
from ...kernels.jobs import ROTATED, VALUES, Job, Stack, Target, fits_gpu_tiles
from ...ops.casts.custom import Custom
from ...ops.casts.hadamard import hadamard_matrix
from ...ops.casts.quantize import rule_for
from ...ops.casts.scheme import Scheme
from ...ops.products.contraction import Contraction

# The axis of a matrix that holds the tokens of several experts, one after another, or None.
Ragged = Literal[0, 1] | None
READ_AS_THEY_ARE = torch.float32, torch.bfloat16


def has_job(scheme: Scheme, runs_down_columns: bool) -> bool:
    """Returns whether a `Job` can describe the scheme, given how K lies in memory."""
    is_jobs_rotation = (
        scheme.hadamard_size == ROTATED and runs_down_columns and not scheme.chooses_scales_first
    )
    return not isinstance(scheme, Custom) and (not scheme.hadamard or is_jobs_rotation)


def has_gpu_job(scheme: Scheme) -> bool:
    return not scheme.chooses_scales_first and fits_gpu_tiles(scheme.block or (-1, -1), scheme.rule)


def is_transposed(x: torch.Tensor, ragged: Ragged) -> bool:
    """Returns whether `readable` leaves the operand's K running down the columns of its memory."""
    if ragged is not None:
        return ragged == 1
    if x.dim() == 2 and x.dtype in READ_AS_THEY_ARE:
        return not x.is_contiguous() and x.mT.is_contiguous()
    return 0 < x.stride(-2) < x.stride(-1) and 1 not in x.shape[-2:]


def readable(x: torch.Tensor, transposed: bool) -> torch.Tensor:
    """Returns the operand as the kernels read it: dense, in float32 or bfloat16. It may be x itself."""
    dense = x
    if not (x.mT if transposed else x).is_contiguous():
        dense = x.mT.contiguous().mT if transposed else x.contiguous()
    return dense if dense.dtype in READ_AS_THEY_ARE else dense.float()


def dense_target(
    shape: tuple[int, ...], transposed: bool, dtype: torch.dtype, content: int = VALUES
) -> Target:
    """Returns the target of this shape whose matrices are row-major, or else column-major."""
    *stack, rows, columns = shape
    strides = (1, rows) if transposed else (columns, 1)
    return Target(tuple(shape), (*(rows * columns for _ in stack), *strides), dtype, content)


def job_for(
    x: torch.Tensor, scheme: Scheme, rule: ScaleRule, ragged: Ragged, matrices: int, has_history: bool = False
) -> Job:
    """Returns the job of a matrix, or of a stack of this many, with no targets yet."""
    transposed, shape, block = is_transposed(x, ragged), x.shape[-2:], scheme.block or (-1, -1)
    (rows, columns), block = (shape[::-1], block[::-1]) if transposed else (shape, block)
    stack = Stack(rows, columns, matrices, ragged is not None, transposed, *block)
    rotation = hadamard_matrix(ROTATED, x.device) if scheme.hadamard else None
    rule = rule_for(x.dtype, scheme, rule)
    return Job(
        stack,
        2 if x.dtype == torch.bfloat16 else 4,
        rule,
        scheme.grid,
        kernels.scale_grid(rule),
        rotation,
        has_history,
    )


class Request(NamedTuple):
    """The first of the products that a program will compute. The program keeps none of its tensors.

    For a stack of experts, either the right factor is the stack and the left one has each expert's rows in
    turn, or both are matrices whose K is shared out among the experts.
    """

    contraction: Contraction
    dtype: torch.dtype  # of the result
    by_columns: bool = False  # whether the result is best column-major, as the gradient of such a weight is
    experts: int = 0
    has_history: bool = False  # as in `Job`
    keeps_left: bool = False  # whether another product will multiply the left factor's transpose

    @property
    def ragged(self) -> tuple[Ragged, Ragged]:
        if not self.experts:
            return None, None
        return (0, None) if self.contraction.right.tensor.dim() == 3 else (1, 1)

    @property
    def shape(self) -> tuple[int, ...]:
        left, right = (factor.tensor.shape[-2] for factor in self.contraction.factors)
        return (self.experts, left, right) if self.ragged[0] == 1 else (left, right)
