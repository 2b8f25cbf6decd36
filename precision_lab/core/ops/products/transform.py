"""A change of both operands that cancels in their product, such as a rotation or a smoothing."""

from collections.abc import Callable
from typing import Any

import torch

from ...common import torch_private
from ...common.display import percent
from ..casts.stats import norm, relative
from ..casts.user_function import OUTSIDE_A_RUN, Context, as_result, call_on_copies, function_name
from ..matmul import fp32_matmul

Transform = Callable[..., tuple[torch.Tensor, torch.Tensor]]
TEST_VECTORS = 4
TOLERANCE = 1e-3  # above float32's rounding of a rotation, and below what any quantiser loses


def require_transform(transform: Any) -> None:
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be a function of the two operands, not {transform!r}.")


def transformed(
    transform: Transform, left: torch.Tensor, right: torch.Tensor, context: Context = OUTSIDE_A_RUN
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the operands of left @ rightᵀ after the transform, in float32.

    The transform may change K, but not the product.
    """
    if not left.numel() or not right.numel():
        return left, right
    name = function_name(transform)
    pair = call_on_copies(transform, name, context, left, right)
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name} must return both operands, as a pair.")
    new_left, new_right = (as_result(operand, name, left.device) for operand in pair)
    before, after = (left.shape, right.shape), (new_left.shape, new_right.shape)
    keeps_rows = [shape[:-1] for shape in before] == [shape[:-1] for shape in after]
    if not keeps_rows or new_left.shape[-1] != new_right.shape[-1]:
        given, returned = (" and ".join(str(tuple(shape)) for shape in shapes) for shapes in (before, after))
        raise ValueError(
            f"{name} was given operands of shapes {given}, and returned {returned}. Keep their rows, and "
            "give them the same last axis, which is the reduction."
        )
    _require_same_product(name, (left.float(), right.float()), (new_left, new_right))
    return new_left, new_right


def _require_same_product(
    name: str, before: tuple[torch.Tensor, torch.Tensor], after: tuple[torch.Tensor, torch.Tensor]
) -> None:
    """Raises if the transform changed the product.

    Both products are compared on a few random vectors, which costs no more than reading the operands.
    """
    (left, right), (new_left, new_right) = before, after
    generator = torch.Generator().manual_seed(0)
    vectors = torch.randn(right.shape[-2], TEST_VECTORS, generator=generator).to(left.device)
    with torch.no_grad(), torch_private.without_autocast():
        projected = fp32_matmul(right.mT, vectors)
        expected = fp32_matmul(left, projected)
        got = fp32_matmul(new_left, fp32_matmul(new_right.mT, vectors))
    if not expected.isfinite().all():
        return
    # A product that cancels to nearly zero is judged against the size that it would have had.
    size = max(norm(expected), norm(left) * norm(projected) / left.shape[-1] ** 0.5 * TOLERANCE)
    if not got.isfinite().all():
        raise ValueError(f"{name} turned finite operands into NaN or infinity. Does it divide by zero?")
    if (change := relative(norm(got - expected), size)) > TOLERANCE:
        raise ValueError(
            f"{name} changes the product by {percent(change)} before anything is quantised. A transform must "
            "cancel: the new left @ right.T has to equal the old."
        )
