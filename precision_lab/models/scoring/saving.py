"""Keeping less than autograd would for a backward pass, with no change to any gradient's bits."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from precision_lab.core.common import torch_private

Saved = Callable[[], torch.Tensor]

_CHEAP = {torch.mul, torch.Tensor.mul, torch.Tensor.__mul__, functional.silu, functional.gelu}
# A write through one of these leaves a tensor's version as it was.
_UNTRACKED = {torch.Tensor.data.__get__, torch.Tensor.data.__set__, torch.Tensor.data_ptr}  # type: ignore[attr-defined]


def saving(save: Callable[[torch.Tensor], Saved]) -> AbstractContextManager[Any]:
    """Returns a context in which autograd keeps `save(x)` in place of x, and calls it when it needs x."""

    def pack(x: torch.Tensor) -> Saved:
        with torch_private.without_function_modes():
            return save(x)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved())


def held(x: torch.Tensor) -> Saved:
    """Returns a function that gives x back if it is unchanged. Under `saving`, autograd does not check."""
    x = x.detach()
    version = torch_private.version_of(x)

    def unchanged() -> torch.Tensor:
        if torch_private.version_of(x) != version:
            raise RuntimeError(
                f"The model has modified by an inplace operation a tensor of shape {tuple(x.shape)}, "
                "which its gradients need."
            )
        return x

    return unchanged


def _is_plain_with_gradient(x: Any) -> bool:
    is_dense = type(x) in (torch.Tensor, nn.Parameter) and x.layout == torch.strided and not x.is_nested
    return is_dense and x.requires_grad and x.is_floating_point()


class Remaker:
    """Lets the backward pass compute the results of `mul`, `silu` and `gelu` again, and not save them.

    They are half of what a Llama saves. Without this, an 8B model and its gradients would not fit in 80 GB.
    """

    def __init__(self) -> None:
        self._makers = WeakIdKeyDictionary()

    def note(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Notes how to compute a cheap op's result again, from the operands that autograd saves for it."""
        if func in _CHEAP and args and not any(map(torch.is_tensor, kwargs.values())):
            with torch_private.without_function_modes():
                if all(map(_is_plain_with_gradient, (result, *args))):
                    operands = [self.save(x) for x in args]
                    self._makers[result] = lambda: func(*(operand() for operand in operands), **kwargs)
        elif func in _UNTRACKED:
            self._makers.clear()

    def save(self, x: torch.Tensor) -> Saved:
        base = torch_private.base_of(x)
        base = x if base is None else base
        make = self._makers.get(base)
        if make is None or torch_private.version_of(x) or x.dtype != base.dtype:
            return held(x)
        geometry = x.shape, x.stride(), x.storage_offset()
        return lambda: make().as_strided(*geometry)
