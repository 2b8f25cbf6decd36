"""What a program is made for, and how it is called."""

from typing import Any, NamedTuple, Protocol

import torch

from ...kernels.jobs import CastInputs
from ...ops.products.contraction import Contraction
from ...ops.products.operand import Ragged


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


class Program(Protocol):
    """Casts two operands and multiplies them. `backend`, `kernel` and `why_emulated` are as in `Computed`."""

    backend: str
    kernel: str
    why_emulated: str
    # Where the `kept_form` of one program is the `left_form` of another, the second can take what the first
    # kept of its left operand as its own left operand's transpose.
    left_form: object
    kept_form: object

    def __call__(
        self,
        left: torch.Tensor,
        right: torch.Tensor,
        addend: torch.Tensor | None,
        inputs: tuple[CastInputs, CastInputs],
        kept: Any = None,
        weights: Any = None,
    ) -> tuple[torch.Tensor, Any]:
        """Returns left @ rightᵀ + addend, and what it keeps of the left operand.

        `weights` is a `WeightCache` and the right operand's name in it, if that operand is a weight.
        """
