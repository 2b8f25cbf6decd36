"""A lowered product under a recipe, as an autograd function."""

from typing import Any

import torch
from torch import nn

from precision_lab.core.common import torch_private
from precision_lab.core.common.errors import Unsupported
from precision_lab.core.formats import FP32
from precision_lab.core.kernels.allocation import empty_like
from precision_lab.core.ops.casts.cast import rounded
from ..tracing.lowering.lowered import SitePart
from ..tracing.shards import as_gradient_of, as_product_of, whole
from .run import Run
from .site_call import SiteCall

_PLAIN = torch.Tensor, nn.Parameter, type(None)


def require_first_derivative() -> None:
    """Refuses a backward pass that builds a graph of its own."""
    if torch.is_grad_enabled():
        raise Unsupported(
            "A recipe's gradients cannot be differentiated again, so create_graph must be False."
        )


class EachExpert:
    """A stack whose experts take turns, as their recipes or the backend need, in place of a `SiteCall`.

    A part with no call is not quantised. Rows of no expert, and idle experts' gradients, are zero.
    """

    def __init__(self, run: Run, calls: list[tuple[SitePart, SiteCall | None]]) -> None:
        self.run, self._calls = run, calls

    def forward(
        self, x: torch.Tensor, weight: torch.Tensor, bias: Any, dtype: torch.dtype, record: bool
    ) -> torch.Tensor:
        y = x.new_zeros(len(x), weight.shape[1], dtype=dtype)
        for part, call in self._calls:
            rows, matrix = x[part.rows], weight[part.matrix]
            y[part.rows] = (
                call.forward(rows, matrix, None, dtype, record)
                if call
                else rows.to(dtype) @ matrix.to(dtype).mT
            )
        return y

    def backward(
        self, x: torch.Tensor, weight: torch.Tensor, dy: torch.Tensor, dx_dtype: Any, dweight_dtype: Any
    ) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        dx = dx_dtype and _zeros_like(x, dx_dtype)
        dweight = dweight_dtype and _zeros_like(weight, dweight_dtype)
        for part, call in self._calls:
            rows, matrix, gradient = x[part.rows], weight[part.matrix], dy[part.rows]
            own: Any
            if call:
                own = call.backward(rows, matrix, gradient, dx_dtype, dweight_dtype)
            else:
                own = (
                    dx_dtype and gradient @ matrix.to(dy.dtype),
                    dweight_dtype and gradient.mT @ rows.to(dy.dtype),
                )
            if dx is not None:
                dx[part.rows] = own[0]
            if dweight is not None:
                dweight[part.matrix] = own[1]
        return dx, dweight


def _zeros_like(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    is_dense = x.is_contiguous() or x.mT.is_contiguous()
    return empty_like(x, dtype).zero_() if is_dense else x.new_zeros(x.shape, dtype=dtype)


Call = SiteCall | EachExpert


class RecipeProduct(torch.autograd.Function):
    """x·weightᵀ + bias under a recipe. It saves only x and the weight, and nothing if `ctx` is None."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any, call: Call, record: bool
    ) -> torch.Tensor:
        if ctx is not None:
            ctx.save_for_backward(x, weight)
            ctx.call, ctx.bias = call, bias
        if type(x) in _PLAIN and type(weight) in _PLAIN and type(bias) in _PLAIN:
            return call.forward(x, weight, bias, x.dtype, record)
        y = call.forward(whole(x), whole(weight), None if bias is None else whole(bias), x.dtype, record)
        return as_product_of(y, x, weight)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        require_first_derivative()
        (x, weight), call, needs, dbias = ctx.saved_tensors, ctx.call, ctx.needs_input_grad, None
        is_plain = {type(x), type(weight), type(dy), type(ctx.bias)} <= {*_PLAIN}
        with torch_private.without_function_modes():
            call.run.joins_backward()
            rows, matrices, dy = (x, weight, dy) if is_plain else map(whole, (x, weight, dy))
            dtypes = x.dtype if needs[0] else None, weight.dtype if needs[1] else None
            dx, dweight = call.backward(rows, matrices, dy, *dtypes)
            if needs[2]:
                dbias = _bias_gradient(dy, call.recipe.output_dtype).view(ctx.bias.shape)
            if not is_plain:
                dx, dweight, dbias = map(as_gradient_of, (dx, dweight, dbias), (x, weight, ctx.bias))
        return dx, dweight, dbias, None, None


def _bias_gradient(dy: torch.Tensor, held: Any) -> torch.Tensor:
    if dy.is_cuda and dy.itemsize <= 4 and (held is FP32 or held.dtype == dy.dtype):
        return dy.sum(-2)  # CUDA adds in float32 and rounds once, which saves a launch
    return rounded(rounded(dy, held).sum(-2, dtype=torch.float32), held)


apply_recipe_product = torch_private.bare_apply(RecipeProduct)
