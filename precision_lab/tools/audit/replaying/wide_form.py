"""What the plain forms of ops have in common.

A form takes its op's arguments by their names in the schema, and returns the results in the schema's order.
It leaves out those at the end that are only a kernel's scratch: random seeds, reserved space, a debug mask.
It raises NotImplementedError for a call that it cannot follow, and the replay then lists that op.
"""

from collections.abc import Callable
from typing import Any

import torch

Form = Callable[..., Any]


def refuse(**features: Any) -> None:
    """Raises NotImplementedError if the call uses any of these features: a tensor, or a true value."""
    for name, value in features.items():
        if isinstance(value, torch.Tensor) or value:
            raise NotImplementedError(f"The plain form does not follow {name}.")
