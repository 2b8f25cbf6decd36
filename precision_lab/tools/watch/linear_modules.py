"""The modules whose job is x·Wᵀ: torch's and its subclasses, GPT-2's, and Transformer Engine's."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from precision_lab.core.common import torch_private
from precision_lab.models.tracing.layers import joined, te_kind
from .values import values_of


class LinearOperands(NamedTuple):
    """The operands of one layer, with the reduction last. One that the module does not show is None."""

    layer: str
    x: torch.Tensor | None
    weight: torch.Tensor | None
    rows: slice | None = None  # of the output
    parameters: tuple[torch.Tensor, ...] = ()
    makes_the_output: bool = True


def is_linear_module(module: nn.Module) -> bool:
    parameters = torch_private.own_parameters(module)
    if kind := te_kind(module):
        if kind == "GroupedLinear":
            return parameters.get("weight0") is not None
        return kind == "LayerNormMLP" or (
            kind in ("Linear", "LayerNormLinear") and hasattr(module, "weight_names")
        )
    is_known = isinstance(module, nn.Linear) or (type(module).__name__ == "Conv1D" and hasattr(module, "nf"))
    # Reading a parametrized weight would compute it again, which can change the module's state.
    return is_known and ("weight" in parameters or "weight" in vars(module))


def has_own_forward(module: nn.Module) -> bool:
    """Returns whether a subclass may do more than the product, like a router that picks top scores."""
    if not isinstance(module, nn.Linear) or type(module).forward is nn.Linear.forward:
        return False
    return not getattr(type(module).forward, "__module__", "").startswith("torchao.")


def operands_of(name: str, module: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[LinearOperands]:
    """Yields the operands of each product that a linear module is about to compute."""
    keywords = sorted(kwargs, key=lambda key: key not in ("inp", "input"))  # the input first
    given = [*args, *(kwargs[key] for key in keywords)]
    x = given[0] if given else None
    if not isinstance(x, torch.Tensor):
        return
    kind = te_kind(module)
    if kind == "GroupedLinear":
        splits = kwargs["m_splits"] if "m_splits" in kwargs else given[1]
        counts = splits.tolist() if isinstance(splits, torch.Tensor) else splits
        values = values_of(x)
        matrix = None if values is None else values.flatten(0, -2)
        for expert, stop in enumerate(accumulate(counts)):
            if counts[expert]:
                rows, weight = slice(stop - counts[expert], stop), getattr(module, f"weight{expert}")
                tokens = None if matrix is None else matrix[rows]
                yield LinearOperands(joined(name, f"weight{expert}"), tokens, weight, rows, (weight,))
    elif kind == "LayerNormMLP":  # what passes between its two products stays inside it
        first, second = module.fc1_weight, module.fc2_weight
        normalised = _normalised(module, x)
        yield LinearOperands(
            joined(name, "fc1_weight"), normalised, first, parameters=(first,), makes_the_output=False
        )
        yield LinearOperands(joined(name, "fc2_weight"), None, second, parameters=(second,))
    elif kind:
        parts = tuple(getattr(module, weight_name) for weight_name in module.weight_names)
        weight = parts[0] if len(parts) == 1 else torch.cat(parts)
        yield LinearOperands(
            name, x if kind == "Linear" else _normalised(module, x), weight, parameters=parts
        )
    else:
        weight = module.weight
        matrix = weight if isinstance(module, nn.Linear) else weight.mT  # GPT-2 keeps the transpose
        yield LinearOperands(name, x, matrix, parameters=(weight,))


def _normalised(module: Any, given: torch.Tensor) -> torch.Tensor | None:
    """Returns x after the norm of a fused Transformer Engine module, which keeps that result to itself."""
    x, gain, bias = map(values_of, (given, module.layer_norm_weight, module.layer_norm_bias))
    if x is None or gain is None:
        return None
    gain = gain.float() + 1 if module.zero_centered_gamma else gain.float()
    if module.normalization == "RMSNorm":
        return functional.rms_norm(x.float(), gain.shape, gain, module.eps).to(x.dtype)
    bias = None if bias is None else bias.float()
    return functional.layer_norm(x.float(), gain.shape, gain, bias, module.eps).to(x.dtype)
