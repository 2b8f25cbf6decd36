"""Finds a model's matrix products as they run, for every tool. `lowering/table.py` says which it knows.

It hands those with a weight, and attention, to a `Handler` to compute, or shows them to an `Onlooker`.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import lru_cache
from typing import Any, Protocol, cast, runtime_checkable

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from precision_lab.core.common import torch_private
from precision_lab.core.common.errors import Unsupported
from precision_lab.core.common.trees import tensors_in
from precision_lab.core.ops.casts.cast import is_causal_bias
from .attention.finder import AttentionFinder, AttentionHandler, Moment
from .coverage import Coverage
from .eager import running_eagerly
from .layers import MOST_REMEMBERED, Layers, joined
from .lowering.equation import einsum_in_pairs
from .lowering.lowered import Lowered
from .lowering.table import ProductOp, estimated_flops, op_of, steps_of, weight_of
from .origins import MAY_HOLD_A_WEIGHT, Origin
from .recomputation import Recomputations
from .shards import holds_values
from .shared_change import SharedChange
from .steps import StepCounter, Steps, is_training

_NO_TENSORS = {bool, int, float, str, torch.Size, torch.dtype, torch.device}
_NOT_IN_FORWARD = object()  # stands for the position in a product that only a backward pass has run


class Handler(StepCounter, AttentionHandler, Protocol):
    """What a tracer hands its products to: `Emulation` applies a recipe, and `Capture` scores layers."""

    def install(self, undo: ExitStack) -> None:
        """Makes whatever change to the model is needed while it is traced."""

    def during_backward(self) -> AbstractContextManager[Any]: ...

    def takes(self, site: str, convolution: bool) -> bool: ...

    def prepare(self, product: Lowered, origin: Origin, training: bool, recomputed: bool) -> Any:
        """Returns whatever must be the same if this product is computed again. `multiply` is given it."""

    def multiply(self, product: Lowered, prepared: Any, recomputed: bool) -> torch.Tensor: ...


@runtime_checkable
class Onlooker(StepCounter, Protocol):
    """A handler that replaces no result, such as the watch's. The model keeps its bits and its graphs."""

    def install(self, undo: ExitStack) -> None: ...

    def guard(self) -> AbstractContextManager[Any]:
        """Returns a context that keeps the work inside it, and any error, from the model."""

    def is_looking(self) -> bool:
        """Returns whether the product that is about to run is wanted."""

    def see(self, op: ProductOp, arguments: list[Any], position: int, origin: Origin, result: Any) -> None:
        """Is given a finished product, whose weight is at this position. It may be a recomputation."""


class Tracer(TorchFunctionMode):
    """A torch function mode that sees the calls that a model makes.

    For a handler it is `active`, and counts FLOPs in `coverage`. For an onlooker it is only `installed`.
    """

    def __init__(self, layers: Layers, handler: Handler | Onlooker, coverage: Coverage) -> None:
        super().__init__()
        self._layers, self._handler, self._coverage = layers, cast(Handler, handler), coverage
        self._onlooker = onlooker = handler if isinstance(handler, Onlooker) else None
        self._guard = onlooker.guard if onlooker else nullcontext
        self._recomputations = Recomputations(self._recomputing)
        self._attention = AttentionFinder(self._handler, coverage, self._recomputations)
        self._follows_attention = not onlooker and self._handler.follows_attention
        counted = None if onlooker else coverage  # counting a scripted module could change its bits
        self.steps = Steps(layers, handler, counted, self._recomputations, self._during_a_step, self._guard)
        self._origins = self.steps.origins
        self.installed, self._is_installed = SharedChange(self._install).held, False
        # What these find and note depends only on the weight, so each is done once.
        self._meet_once, self._reach_once, self._takes_all_once = (
            lru_cache(MOST_REMEMBERED)(method) for method in (self._meet, self._reach, self._takes_all)
        )

    @contextmanager
    def active(self) -> Iterator[None]:
        with running_eagerly(), self.installed(), self._on_this_thread():
            yield

    def _install(self, undo: ExitStack) -> None:
        undo.callback(self._origins.forget_all)
        undo.callback(self._attention.tapes.clear)
        self._origins.adopt_all()
        self.steps.stack.install(undo)
        self._handler.install(undo)
        self._is_installed = True
        undo.callback(setattr, self, "_is_installed", False)

    def _on_this_thread(self) -> AbstractContextManager[Any]:
        return nullcontext() if self in torch_private.function_modes() else self

    @contextmanager
    def _set_aside(self) -> Iterator[None]:
        self.__exit__(None, None, None)
        try:
            yield
        finally:
            self.__enter__()

    def _during_a_step(self, on: bool) -> AbstractContextManager[Any]:
        if not on:
            return self._set_aside() if torch_private.function_modes() == [self] else nullcontext()
        # A mode keeps torch off its fused paths, which an onlooker leaves to an evaluation.
        return nullcontext() if self._onlooker and not is_training() else self._on_this_thread()

    @contextmanager
    def _recomputing(self) -> Iterator[None]:
        if self._onlooker:
            with self._on_this_thread():
                yield
        else:
            with self.active(), self._handler.during_backward():
                yield

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._onlooker is not None and torch.compiler.is_compiling():
            return func(*args, **kwargs)
        op = op_of(func)
        # An einsum of one operand is no product.
        if op and (op.name != "einsum" or len(op.arguments(args, kwargs)) >= 3):
            if types and any(map(_has_own_functions, types)):
                return NotImplemented  # torch then asks the subclass, whose own calls come back here
            return self._product(op, func, args, kwargs)
        if steps := steps_of(func, self._onlooker is not None):
            with self:
                return steps(*args, **kwargs)
        tapes = self._attention.tapes
        if self._follows_attention and tapes:
            result = tapes.call(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        # Most calls read only activations, and this runs for each of them.
        if type(result) not in _NO_TENSORS and (
            self._origins.ids & map(id, args) or {*map(type, args)} & MAY_HOLD_A_WEIGHT
        ):
            try:  # entering the guard would take longer than most ops
                self._origins.follow(func, args, kwargs, result)
            except Exception:
                with self._guard():
                    raise
        return result

    def _product(self, op: ProductOp, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns a matrix product's result, from the handler if it takes the product, or else from torch."""
        replaying = self._recomputations.thread.is_replaying
        recomputed = replaying or torch_private.backward_pass() is not None
        is_plain_backward = recomputed and not replaying and not self._recomputations.has_unknown_regions
        if is_plain_backward or not self._is_installed:  # a thread can outlive the block
            return func(*args, **kwargs)
        if self._onlooker:
            return self._shown(self._onlooker, op, func, args, kwargs)
        arguments, module_name = op.arguments(args, kwargs), self.steps.stack.innermost_name()
        module_name = self.steps.module_of_method() if module_name is None else module_name
        if op.name == "einsum" and len(arguments) > 3 and (module_name is not None or recomputed):
            with self:
                return einsum_in_pairs(arguments[0], arguments[1:])
        with torch_private.without_function_modes():
            may_be_attention = self._follows_attention and (module_name is not None or recomputed)
            if may_be_attention and not op.always_has_weight:
                moment = Moment(module_name, self.steps.training, recomputed)
                if (attended := self._attention.result_of(op, args, kwargs, moment)) is not None:
                    return attended
            is_in_region = torch_private.may_be_in_region()
            position, origin, prepared = self._find(op, arguments)
            product = None
            if replaying and prepared is not None and op.lower:
                product = op.lower(origin, position, *arguments)
            # Outside the model's code, a matmul with a weight may be an optimiser's or a regulariser's.
            elif not replaying and origin and (module_name is not None or op.always_has_weight):
                product = self._lowered(op, position, origin, arguments, kwargs, is_in_region)
                if product:
                    prepared = self._handler.prepare(product, origin, self.steps.training, recomputed)
            if is_in_region:
                self._recomputations.record(op.name, tensors_in(arguments), (position, origin, prepared))
            if product:
                result = self._handler.multiply(product, prepared, recomputed)
                result = product.restore(result) if product.restore else result
                if torch_private.base_of(result) is not None:  # FSDP2 relies on results being no views
                    result = torch_private.as_no_view(result)
                if not recomputed:
                    self._count(op, product, arguments, result)
                out = kwargs.get("out") if kwargs else None
                return result if out is None else out.resize_(result.shape).copy_(result)
        result = func(*args, **kwargs)
        with torch_private.without_function_modes():
            self._origins.follow_product(tensors_in(arguments), result)
            if may_be_attention and origin is None and len(arguments) == len(op.parameters):
                self._attention.note_product(op, arguments, module_name or "", result)
            if position is _NOT_IN_FORWARD:  # a hand-written backward
                self._count_left_out(op, arguments, result, module_name or "")
            elif not recomputed:
                layer = origin.name if origin else module_name
                if layer is not None:
                    self._count_left_out(op, arguments, result, layer)
        return result

    def _shown(self, onlooker: Onlooker, op: ProductOp, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Returns torch's own result of a matrix product, after showing it to the onlooker."""
        arguments, position, origin = op.arguments(args, kwargs), 0, None
        with self._guard():
            if onlooker.is_looking() and not torch_private.under_func_transform():
                position, origin, _ = decision = self._find(op, arguments)
                if torch_private.may_be_in_region():  # first, so as to be above any other tracer in a replay
                    self._recomputations.record(op.name, tensors_in(arguments), decision)
        result = func(*args, **kwargs)
        with self._guard():
            if origin:
                onlooker.see(op, arguments, position, origin, result)
            else:
                self._origins.follow_product(tensors_in(arguments), result)
        return result

    def _find(self, op: ProductOp, arguments: list[Any]) -> tuple[Any, Any, Any]:
        """Returns the weight's position, its origin, and what a handler prepared in the forward pass.

        Each is None if there is none.
        """
        if self._recomputations.thread.is_replaying:
            recalled = self._recomputations.recall(op.name, tensors_in(arguments))
            return recalled or (_NOT_IN_FORWARD, None, None)
        position, origin = weight_of(op, arguments, self._origins)
        if position is not None and origin is None:
            origin = self._name_unknown_weight(arguments[position])
        return position, origin, None

    def _meet(self, origin: Origin, is_convolution: bool) -> bool:
        """Notes that a weight has met an activation, and returns whether the handler takes any of it."""
        self._origins.used.update(origin.fused or (origin.layer,))
        if origin.sites != (origin.layer,):
            self._coverage.stacks_run.add(origin.layer)
        return any(self._handler.takes(site, is_convolution) for site in origin.sites + origin.fused)

    def _reach(self, origin: Origin) -> None:
        self._coverage.reachable.update(origin.fused or (origin.name,))
        if origin.fused and origin.axis is None:
            self._coverage.fused_with[origin.layer] = origin.fused

    def _takes_all(self, sites: tuple[str, ...], is_convolution: bool) -> bool:
        return all(self._handler.takes(site, is_convolution) for site in sites)

    def _lowered(
        self,
        op: ProductOp,
        position: Any,
        origin: Any,
        arguments: list[Any],
        kwargs: dict[str, Any],
        is_in_region: bool,
    ) -> Lowered | None:
        """Returns a product with a weight in its lowered form, or None if it is left to torch."""
        if op.lower is None or not self._meet_once(origin, op.is_convolution):
            return None
        if torch_private.under_func_transform():
            raise Unsupported(
                f"{origin.layer or 'the model'!r} ran under a transform of torch.func, such as vmap or grad, "
                "which a recipe cannot follow. Use a batch axis and torch.autograd instead."
            )
        for x in arguments:
            is_plain = type(x) in _NO_TENSORS or x is None
            if type(x) is torch.Tensor or type(x) is nn.Parameter:
                is_plain = x.layout is torch.strided and not x.is_nested and not x.is_meta
            if not is_plain and not _have_values(origin, tensors_in([x])):
                return None
        has_other_keywords = kwargs and kwargs.keys() - {"out", *op.parameters}
        if has_other_keywords or not arguments[position].dtype.is_floating_point:
            return None
        product = op.lower(origin, position, *arguments)
        if product is None or (
            is_in_region and self._recomputations.is_hand_written_dgrad(origin.name, product.weight)
        ):
            return None
        self._reach_once(origin)
        is_taken = product.ends is not None or self._takes_all_once(product.sites, op.is_convolution)
        return product if is_taken and 0 not in product.x.shape and 0 not in product.weight.shape else None

    def _name_unknown_weight(self, weight: torch.Tensor) -> Origin | None:
        """Returns an origin for a weight that could not be traced to a parameter, or None.

        It is named after the running module, with its shape added unless it is that module's own weight.
        """
        stack = self.steps.stack.last_known()
        if not stack or stack[-1].name is None or weight.dim() < 2:
            return None
        name, module = stack[-1].name, stack[-1].module
        self._origins.adopt_within(name, module)  # a replica's children may not have run yet
        if (origin := self._origins.find(weight)) and origin.size:
            return origin
        if isinstance(weight, nn.Parameter):  # it is another model's
            return None
        is_own = isinstance(module, nn.Linear) or vars(module).get("weight") is weight
        if is_own or name in self._layers.weights:
            return Origin.of_matrix(name, weight.numel())
        return Origin.of_matrix(joined(name, "x".join(map(str, weight.shape[-2:]))), weight.numel())

    def _count(self, op: ProductOp, product: Lowered, arguments: list[Any], result: torch.Tensor) -> None:
        per_token = 2 * product.weight.shape[-2] * product.weight.shape[-1]
        if product.ends is None:
            is_matrix = product.x.ndim == 2 and not op.is_convolution
            flops = per_token * product.x.shape[0] if is_matrix else op.flops(result, *arguments)
            self._coverage.cover(product.sites, op.name, flops)
        elif self._takes_all_once(product.sites, op.is_convolution):
            self._coverage.cover(product.sites, op.name, per_token, product.ends)
        else:
            for part in product.parts:
                if self._handler.takes(part.site, op.is_convolution):
                    self._coverage.cover((part.site,), op.name, per_token * product.tokens(part))
                else:
                    self._coverage.leave_out(part.site, op.name, per_token * product.tokens(part))

    def _count_left_out(self, op: ProductOp, arguments: list[Any], result: Any, layer: str) -> None:
        flops = op.flops(result, *arguments)
        if "::" in op.name:  # another library's operator
            tensors = tensors_in(arguments)
            weights = [x for x in tensors if isinstance(x, nn.Parameter) or self._origins.find(x)]
            inputs = [x for x in tensors if not any(x is weight for weight in weights)]
            flops = sum(max((estimated_flops(x, weight) for x in inputs), default=0) for weight in weights)
        self._coverage.leave_out(layer, op.name, flops)


def _has_own_functions(kind: Any) -> bool:
    """Returns whether a class may change what a torch function means, before plain tensors compute it."""
    is_plain_below = getattr(kind, "__torch_dispatch__", None) is torch.Tensor.__torch_dispatch__
    return kind is not torch.Tensor and is_plain_below and not is_causal_bias(kind)


def _have_values(origin: Origin, tensors: list[torch.Tensor]) -> bool:
    """Returns whether the tensors' values can be read. A nested tensor is refused."""
    if any(x.is_nested for x in tensors):
        raise Unsupported(
            f"{origin.layer or 'the model'!r} was given a nested tensor. Pad it, with to_padded_tensor."
        )
    return all(map(holds_values, tensors))
