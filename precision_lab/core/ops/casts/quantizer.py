"""How one operand of a product is stored, as a recipe describes it."""

from typing import Any, Protocol, runtime_checkable

from ...formats import Format
from ...kernels import ScaleRule
from .scheme import Scheme

Scaling = tuple[Scheme, ScaleRule]  # all that one call of the quantising kernel needs


@runtime_checkable
class Quantizer(Protocol):
    """How one operand is stored, as a frozen value such as a `Scheme` or a `Delayed`.

    What changes between steps lives in a run.
    """

    @property
    def format(self) -> Format: ...

    @property
    def scheme(self) -> Scheme:
        """The format and the blocks, which decide the kernels that can multiply the operand."""

    @property
    def rule(self) -> ScaleRule: ...

    @property
    def has_state(self) -> bool:
        """Whether a run keeps a history for each tensor that this quantises."""

    def scaling(self, state: Any) -> Scaling:
        """Returns how a tensor is scaled at this step, given its history."""

    def describe(self) -> str: ...
