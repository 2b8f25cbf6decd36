"""The torch functions that multiply matrices: how each is counted, and how it is lowered if it can be.

This table is the tracer's whole contract. A function that it lacks is no product, for any tool.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple

import torch
from torch import nn

from precision_lab.core.common import torch_private
from precision_lab.core.common.trees import tensors_in
from ..origins import Origin, Origins
from . import convolution, equation, grouped, matmul
from .equation import Equation
from .lowered import Lowered


class ProductOp(NamedTuple):
    """A torch function that multiplies matrices.

    `flops(result, *arguments)` and `lower(origin, position, *arguments)` take the arguments that `parameters`
    names.
    """

    name: str
    parameters: tuple[str, ...]
    flops: Callable[..., int]
    lower: Callable[..., Lowered | None] | None = None
    weights: tuple[int, ...] = ()  # the positions at which a weight can stand
    always_has_weight: bool = False  # at the last of those positions, wherever the tensor comes from
    is_convolution: bool = False
    equation: Callable[..., Equation] | None = None  # of the arguments

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Returns a call's arguments by position, with None for each that was left out."""
        if self.name == "einsum":
            return [args[0], *tensors_in(args[1:])]
        if not self.parameters:
            return [*args, *kwargs.values()]
        return [*args, *map(kwargs.get, self.parameters[len(args) :])]


def weight_of(op: ProductOp, arguments: list[Any], origins: Origins) -> tuple[int | None, Origin | None]:
    """Returns the position of the product's weight and its origin. Either is None if it is not known."""
    weight: tuple[int | None, Origin | None] = None, None
    if not op.always_has_weight and (len(arguments) != len(op.parameters) or not op.weights):
        return weight
    has_activation = False
    for position in op.weights:
        if type(x := arguments[position]) is not nn.Parameter and not isinstance(x, torch.Tensor):
            return None, None
        if (origin := origins.find(x)) is None:
            has_activation = True
        elif origin.size:
            weight = position, origin
    if weight[1] and (op.always_has_weight or has_activation):
        return weight
    # Otherwise they are two activations, or two weights that are combined before they are used.
    return op.weights[-1] if op.always_has_weight else None, None


def _equation(name: str, parameters: str, write: Callable[..., Equation], first: int = 0) -> ProductOp:
    """Returns an op that `write` turns into an equation. `first` is the position of its first operand."""

    def lower(origin: Origin, position: int, *arguments: Any) -> Lowered | None:
        if position == first + 1 and origin.axis is None and (layer := matmul.as_linear(name, *arguments)):
            return matmul.lower_linear(origin, 1, *layer)
        return matmul.lower(origin, position - first, write(*arguments))

    def flops(_: Any, *arguments: Any) -> int:
        return write(*arguments).flops

    return ProductOp(name, tuple(parameters.split()), flops, lower, (first, first + 1), equation=write)


def _convolution(name: str, parameters: str) -> ProductOp:
    names = "input", "weight", *parameters.split()

    def settings(arguments: tuple[Any, ...]) -> dict[str, Any]:
        return {"transposed": "transpose" in name} | dict(zip(names[2:], arguments, strict=True))

    def flops(result: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> int:
        return convolution.flops(result, x, weight, settings(rest)["transposed"])

    def lower(origin: Origin, _: int, x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> Lowered | None:
        return convolution.lower(origin, x, weight, **settings(rest))

    return ProductOp(name, names, flops, lower, (1,), always_has_weight=True, is_convolution=True)


def _attention_flops(_: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any) -> int:
    queries = query.numel() // max(query.size(-1), 1)
    # Nested sequences differ in length, so their mean number of keys is taken.
    keys = key.numel() // (key.size(0) * key.size(1) * key.size(-1)) if key.is_nested else key.shape[-2]
    return 2 * queries * keys * (query.size(-1) + value.size(-1))


def _recurrent_flops(_: Any, x: torch.Tensor, *rest: Any) -> int:
    """Returns the FLOPs of each token meeting each matrix once. The matrices come last, after the state."""
    weights = next((argument for argument in reversed(rest) if isinstance(argument, list)), rest[1:])
    return 2 * x.shape[:-1].numel() * sum(w.numel() for w in tensors_in(weights) if w.dim() == 2)


def _bilinear_flops(result: torch.Tensor, _: Any, __: Any, weight: torch.Tensor, *rest: Any) -> int:
    return 2 * result.numel() * weight.shape[1:].numel()


def _flops_by_length(result: Any, a: torch.Tensor, *_: Any) -> int:
    return 2 * (result if isinstance(result, torch.Tensor) else result[0]).numel() * a.size(-1)


def estimated_flops(x: torch.Tensor, weight: torch.Tensor) -> int:
    """Returns the FLOPs of each row of x meeting one matrix of the weight, or 0 if their shapes do not fit.

    It stands in for the count in code that cannot be looked into.
    """
    if x.is_nested or not x.dim() or weight.dim() < 2 or 1 in weight.shape[-2:]:
        return 0
    if x.shape[-1] not in weight.shape[-2:]:
        return 0
    return 2 * x.shape[:-1].numel() * math.prod(weight.shape[-2:])


FUSED_ATTENTION = "scaled_dot_product_attention"
_LINEAR = "input", "weight", "bias"
_GROUPED = "input", "mat2", "offs", "bias", "out_dtype"
_OPS = [
    ProductOp("linear", _LINEAR, _flops_by_length, matmul.lower_linear, (1,), always_has_weight=True),
    ProductOp("grouped_mm", _GROUPED, grouped.flops, grouped.lower, (0, 1), always_has_weight=True),
    _equation("matmul", "input other", equation.matmul),
    _equation("rmatmul", "self other", lambda b, a: equation.matmul(a, b).swapped()),
    *(_equation(name, "input mat2", equation.matmul) for name in ("mm", "bmm")),
    _equation("mv", "input vec", equation.matmul),
    _equation("inner", "input other", equation.inner),
    _equation("tensordot", "a b dims", equation.tensordot),
    _equation("einsum", "equation a b", equation.einsum, 1),
    _equation("addmm", "input mat1 mat2 beta alpha", equation.addmm, 1),
    _equation("addmv", "input mat vec beta alpha", equation.addmm, 1),
    _equation("baddbmm", "input batch1 batch2 beta alpha", equation.addmm, 1),
    _equation("addbmm", "input batch1 batch2 beta alpha", equation.addbmm, 1),
    *(_convolution(f"conv{n}d", "bias stride padding dilation groups") for n in (1, 2, 3)),
    *(
        _convolution(f"conv_transpose{n}d", "bias stride padding output_padding groups dilation")
        for n in (1, 2, 3)
    ),
    _convolution("convolution", "bias stride padding dilation transposed output_padding groups"),
    ProductOp(FUSED_ATTENTION, ("query", "key", "value"), _attention_flops),
    # The rest are only counted.
    ProductOp("flex_attention", ("query", "key", "value"), _attention_flops),
    ProductOp("bilinear", ("input1", "input2", "weight"), _bilinear_flops),
    *(
        ProductOp(f"{kind}{cell}", (), _recurrent_flops)
        for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")
        for cell in ("", "_cell")
    ),
    *(
        ProductOp(name, (), _flops_by_length)
        for name in (
            "scaled_mm",
            "scaled_mm_v2",
            "scaled_grouped_mm",
            "scaled_grouped_mm_v2",
            "int_mm",
            "sparse_mm",
            "cdist",
        )
    ),
]
_BY_NAME = {op.name: op for op in _OPS}
# transformers calls its own operator on cards that torch's `grouped_mm` does not support.
_OTHER_LIBRARIES = {"transformers::grouped_mm_fallback": "grouped_mm"}
_NO_PRODUCTS = "aten", "prim", "prims", "profiler", "c10d", "_c10d_functional", "_dtensor", "fsdp"


def _name_of(function: Any) -> str:
    if operator := torch_private.operator_name(function):
        library, _, name = operator.partition("::")
        return name.strip("_") if library in _NO_PRODUCTS else _OTHER_LIBRARIES.get(operator, operator)
    return str(getattr(function, "__name__", "")).strip("_").removeprefix("linalg_")


@lru_cache(maxsize=4096)
def op_of(function: Any) -> ProductOp | None:
    """Returns the function's entry in the table, or None if it multiplies no matrices.

    Another library's operator may multiply some, so it gets an entry that is only counted.
    """
    name = _name_of(function)
    if "::" in name:
        return ProductOp(name, (), lambda *_: 0)
    op = _BY_NAME.get(name)
    in_place = getattr(function, "__name__", "").partition(".")[0] == f"{name}_"
    return op._replace(lower=None, equation=None) if op and in_place else op


@lru_cache(maxsize=4096)
def steps_of(function: Any, same_bits: bool) -> Callable[..., Any] | None:
    """Returns the same function as separate calls of torch if it hides several products, or else None."""
    name = _name_of(function)
    if name in ("multi_head_attention_forward", "linear_cross_entropy") and hasattr(function, "__code__"):
        return torch_private.body_of(function)
    if name == "multi_dot" and not same_bits:  # torch may choose another order
        return partial(reduce, torch.matmul)
    return None
