"""Linear modules that multiply in a kernel of their own, where no tracer can find the product.

Their operands are read off the module's call. They are Transformer Engine's modules, and the subclasses of
`nn.Linear` with a forward of their own, such as torchao's, unless that turns out to call torch's product.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from precision_lab.core.common import torch_private
from precision_lab.models.tracing.layers import joined, te_kind
from .values import values_of


class Operands(NamedTuple):
    """The operands of one layer, with the reduction last. One that the module does not show is None."""

    layer: str
    x: torch.Tensor | None
    weight: torch.Tensor | None
    rows: slice | None = None  # of the output
    makes_the_output: bool = True


def is_closed(module: nn.Module) -> bool:
    parameters = torch_private.own_parameters(module)
    if kind := te_kind(module):
        if kind == "GroupedLinear":
            return parameters.get("weight0") is not None
        return kind == "LayerNormMLP" or (
            kind in ("Linear", "LayerNormLinear") and hasattr(module, "weight_names")
        )
    has_own_forward = isinstance(module, nn.Linear) and type(module).forward is not nn.Linear.forward
    # Reading a parametrized weight would compute it again, which can change the module's state.
    return has_own_forward and ("weight" in parameters or "weight" in vars(module))


def operands_of(name: str, module: Any, args: Any, kwargs: Any, y: torch.Tensor) -> Iterator[Operands]:
    """Yields the operands of each product that a closed module has computed on its way to y."""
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
                yield Operands(joined(name, f"weight{expert}"), tokens, weight, rows)
    elif kind == "LayerNormMLP":  # what passes between its two products stays inside it
        first, second = joined(name, "fc1_weight"), joined(name, "fc2_weight")
        yield Operands(first, _normalised(module, x), module.fc1_weight, makes_the_output=False)
        yield Operands(second, None, module.fc2_weight)
    elif kind:
        parts = [getattr(module, weight_name) for weight_name in module.weight_names]
        weight = parts[0] if len(parts) == 1 else torch.cat(parts)
        yield Operands(name, x if kind == "Linear" else _normalised(module, x), weight)
    elif (x.shape[-1:], y.shape[-1:]) == ((module.in_features,), (module.out_features,)):
        yield Operands(name, x, module.weight)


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
