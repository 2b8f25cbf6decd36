"""One plain forward pass that keeps the operands of each product."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from ..models.layers import Layers
from ..models.lowering.lowered import Lowered
from ..models.origins import Origin
from ..models.shards import is_sharded


class Use(NamedTuple):
    """One site's share of one product."""

    layer: str  # the experts of a stack count as one layer, since trainers run them in one kernel
    x: torch.Tensor
    weight: torch.Tensor
    weight_values: int  # of the whole layer
    is_convolution: bool
    fused: tuple[str, ...]  # the layers whose weights were concatenated into this one
    tap: torch.Tensor  # zeros added to the product's output, whose gradient is the output's
    rows: slice  # of the tap


class Capture:
    """A tracer's handler. With a `nudge`, it first adds random noise of that size to every weight."""

    def __init__(
        self, layers: Layers, convolutions: bool, nudge: float = 0, generator: torch.Generator | None = None
    ) -> None:
        self.layers, self._convolutions, self._nudge, self._generator = layers, convolutions, nudge, generator
        self.uses: list[Use] = []

    def install(self, undo: ExitStack) -> None:
        pass

    def begin_step(self) -> None:
        pass

    def end_step(self, training: bool) -> None:
        pass

    def during_backward(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def takes(self, site: str, convolution: bool) -> bool:
        return self._convolutions or not convolution

    def prepare(self, product: Lowered, origin: Origin, training: bool, recomputed: bool) -> torch.Tensor:
        if is_sharded(product.weight):
            raise ValueError(
                f"The weight of {origin.layer!r} is a DTensor. Search before the model is distributed."
            )
        shape = *product.x.shape[:-1], product.weight.shape[-2]
        tap = product.x.new_zeros((), requires_grad=True).expand(shape)
        fused = origin.fused if origin.axis is None else ()
        for part in [] if recomputed else product.parts:
            x, weight = (each.detach() for each in product.operands(part))
            layer = self.layers.stack_of(part.site)
            values = (
                weight.numel() * self.layers.stacks.get(layer, 1) if layer != part.site else weight.numel()
            )
            is_convolution = product.unfolded_from is not None
            self.uses.append(
                Use(layer, x, weight, values, is_convolution, fused, tap, part.rows or slice(None))
            )
        return tap

    def multiply(self, product: Lowered, tap: torch.Tensor, recomputed: bool) -> torch.Tensor:
        x, weight = product.x, product.weight
        if self._nudge:
            weight = (
                torch.randn(weight.shape, generator=self._generator).to(weight).mul_(self._nudge).add_(weight)
            )
        if any(part.rows is None for part in product.parts):
            y = x @ weight.mT
        else:
            matrices = weight.unbind()
            results = [x[part.rows] @ matrices[part.matrix or 0].mT for part in product.parts]
            y = torch.cat([*results, x.new_zeros(len(x) - sum(map(len, results)), weight.shape[1])])
        return y + tap if product.bias is None else y + product.bias + tap


class SameRouting(TorchFunctionMode):
    """After `repeat`, a pass makes the first one's top-k choices, so each token meets the same experts."""

    def __init__(self) -> None:
        super().__init__()
        self._choices: list[torch.Tensor] = []
        self._repeating = False

    def repeat(self) -> "SameRouting":
        self._repeating = True
        return self

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func not in (torch.topk, torch.Tensor.topk):
            return result
        if not self._repeating:
            self._choices.append(result.indices)
        elif self._choices and (indices := self._choices.pop(0)).shape == result.indices.shape:
            scores = args[0] if args else kwargs["input"]
            axis = args[2] if len(args) > 2 else kwargs.get("dim", -1)
            return torch.return_types.topk((scores.gather(axis, indices), indices))
        return result
