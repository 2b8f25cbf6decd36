"""Running a 16-bit model in float32 without a float32 copy of its weights."""

from typing import Any

import torch

from precision_lab.core.common import torch_private
from precision_lab.core.common.errors import Unsupported
from precision_lab.core.common.trees import swap
from precision_lab.core.kernels.allocation import empty_like

_aten = torch.ops.aten
_LOOKUPS = {_aten.embedding.default, _aten.index.Tensor, _aten.index_select.default}


def is_narrow(x: torch.Tensor) -> bool:
    return x.is_floating_point() and x.itemsize < 4


class Widened(torch.Tensor):
    """A float32 tensor whose values are stored in a narrower one.

    Each op converts the values that it reads, and views stay narrow. Autograd therefore saves no float32
    weight, and still computes float32 gradients.
    """

    stored: torch.Tensor

    def __new__(cls, stored: torch.Tensor) -> "Widened":
        result = torch_private.tensor_without_memory(cls, stored, torch.float32)
        result.stored = stored
        return result

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Widened({self.stored!r})"

    def data_ptr(self) -> int:
        raise Unsupported(
            "The model hands a 16-bit weight to a kernel of its own, which cannot run it in float32. "
            "Convert the model first, with model.float()."
        )

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if isinstance(first, Widened) and op.is_view and op is not _aten.view.dtype:
            views = op(first.stored, *args[1:], **kwargs)
            return Widened(views) if isinstance(views, torch.Tensor) else [Widened(view) for view in views]
        if isinstance(first, Widened) and op in _LOOKUPS:
            return op(first.stored, *args[1:], **kwargs).float()
        wide, wide_kwargs = swap((args, kwargs), Widened, _converted)
        result = op(*wide, **wide_kwargs)
        if isinstance(first, Widened) and result is wide[0]:  # the op worked in place
            first.stored.copy_(result)
            return first
        return result


def _converted(x: Widened) -> torch.Tensor:
    return as_float32(x.stored)


def as_float32(x: torch.Tensor) -> torch.Tensor:
    """Returns a float32 copy of a weight for a moment's use, in recycled memory where that can be done.

    torch's own allocator would leave a hole in the heap for each copy. A float32 weight is returned as it is.
    """
    if (
        x.dtype == torch.float32
        or not x.is_cpu
        or x.dim() < 2
        or not (x.is_contiguous() or x.mT.is_contiguous())
    ):
        return x.float()
    return empty_like(x, torch.float32, recycled_from=1 << 16).copy_(x)


def stored(x: torch.Tensor) -> torch.Tensor:
    """Returns the tensor that holds x's values."""
    return x.stored if isinstance(x, Widened) else x
