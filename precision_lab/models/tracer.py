"""Finds a model's matrix products as they run, and hands those with a weight to a handler."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..common import torch_private
from ..common.errors import Unsupported
from ..common.module_stack import Leave, ModuleStack
from .coverage import Coverage
from .eager import Shared, running_eagerly
from .layers import Layers, joined
from .lowering.lowered import Lowered
from .lowering.matmul import einsum_in_pairs
from .lowering.table import Op, estimated_flops, op_of, steps_of
from .origins import Origin, Origins, tensors_in
from .recomputation import Recomputations
from .shards import holds_values


class Handler(Protocol):
    """What is done with the products."""

    def install(self, undo: ExitStack) -> None:
        """Makes whatever change to the model is needed while it is traced."""

    def begin_step(self) -> None: ...

    def end_step(self, training: bool) -> None: ...

    def during_backward(self) -> AbstractContextManager[Any]: ...

    def takes(self, site: str, convolution: bool) -> bool: ...

    def prepare(self, product: Lowered, origin: Origin, training: bool, recomputed: bool) -> Any:
        """Whatever must be the same if this product is computed again."""

    def multiply(self, product: Lowered, prepared: Any, recomputed: bool) -> torch.Tensor: ...


class Decision(NamedTuple):
    position: int = 0  # of the weight among the arguments
    origin: Origin | None = None
    prepared: Any = None  # None for a product that is left to torch


class Tracer(TorchFunctionMode):
    """Each outermost call of the model, or of a module in it, is a step. Calls that overlap share one."""

    def __init__(self, layers: Layers, handler: Handler) -> None:
        super().__init__()
        self.coverage, self._layers, self._handler = Coverage(), layers, handler
        self._names = {id(torch_private.shared_with_replicas(m)): name for m, name in layers.name_of.items()}
        self._stack = ModuleStack(self._entering)
        self._origins = Origins(layers, self._running)
        self._recomputations = Recomputations(self._recomputing)
        self._installed = Shared(self._install)
        self._lock, self._threads_in_step, self._training = threading.RLock(), 0, False
        self._expected: dict[
            str, int
        ] = {}  # the estimated FLOPs of the weights whose modules ran in this step

    @contextmanager
    def active(self) -> Iterator[None]:
        with running_eagerly(), self._installed.held(), self._on_this_thread():
            yield

    def _install(self, undo: ExitStack) -> None:
        undo.callback(self._origins.forget_all)
        self._origins.adopt_all()
        self._stack.install(undo)
        self._handler.install(undo)

    def _on_this_thread(self) -> AbstractContextManager[Any]:
        return nullcontext() if self in torch_private.function_modes() else self

    @contextmanager
    def _recomputing(self) -> Iterator[None]:
        with self.active(), self._handler.during_backward():
            yield

    def _running(self) -> list[tuple[str, nn.Module]]:
        return [(each.name, each.module) for each in self._stack.running() if each.name is not None]

    # Modules

    def _entering(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[str | None, Leave | None]:
        name = self._names.get(id(torch_private.shared_with_replicas(module)))
        if name is None:
            return None, None
        with torch_private.without_function_modes():
            self._origins.adopt(name, module)
            if self._recomputations.is_replaying:
                return name, None
            recomputing = torch_private.backward_pass() is not None
            if not recomputing:
                self.coverage.modules_run.add(name)
                self._expect_weights(name, module, args)
        outermost, scripted = not self._running(), isinstance(module, torch.jit.ScriptModule)
        if not outermost and not scripted:
            return name, None
        with ExitStack() as undo:
            if outermost and (not recomputing or self._recomputations.has_unknown_regions):
                undo.enter_context(self._on_this_thread())
            if outermost and not recomputing:
                self._begin_step()
                undo.callback(self._end_step)
            if scripted and not recomputing:  # its ops can be seen only below autograd, too late to replace
                from torch.utils.flop_counter import FlopCounterMode  # it imports Triton

                counter = FlopCounterMode(display=False)
                undo.callback(lambda: self._leave_out(name, "TorchScript", counter.get_total_flops()))
                undo.enter_context(torch_private.without_function_modes())
                undo.enter_context(counter)
            return name, undo.pop_all().close

    def _begin_step(self) -> None:
        with self._lock:
            self._threads_in_step += 1
            if self._threads_in_step == 1:
                self._training = _is_training()
                self._handler.begin_step()

    def _end_step(self) -> None:
        with self._lock:
            self._threads_in_step -= 1
            if not self._threads_in_step:
                for layer in self._expected.keys() - self._origins.used:
                    self._leave_out(layer, "unseen code", self._expected[layer])
                self._expected.clear()
                self._origins.used.clear()
                self._handler.end_step(self._training)

    def _expect_weights(self, name: str, module: nn.Module, args: tuple[Any, ...]) -> None:
        """A weight that fits its module's input and meets no torch function went into a kernel of its own."""
        if args and isinstance(args[0], torch.Tensor) and not isinstance(module, torch.jit.ScriptModule):
            for weight, origin in self._origins.weights_of(name, module):
                self._expected[origin.layer] = self._expected.get(origin.layer, 0) + estimated_flops(
                    args[0], weight
                )

    def _leave_out(self, layer: str, op: str, flops: int) -> None:
        if flops:
            self.coverage.left_out[layer, op] += flops

    # Functions

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op := op_of(func):
            return self._product(op, func, args, kwargs)
        if steps := steps_of(func):
            with self:
                return steps(*args, **kwargs)
        result = func(*args, **kwargs)
        self._origins.follow(func, args, kwargs, result)
        return result

    def _product(
        self, op: Op, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        arguments = op.arguments(args, kwargs)
        replaying = self._recomputations.is_replaying
        recomputed = replaying or torch_private.backward_pass() is not None
        if op.name == "einsum" and len(arguments) > 3 and (self._running() or recomputed):
            with self:
                return einsum_in_pairs(arguments[0], arguments[1:])
        if not replaying and recomputed and not self._recomputations.has_unknown_regions:
            return func(*args, **kwargs)
        with torch_private.without_function_modes():
            tensors = list(tensors_in(arguments))
            recalled = self._recomputations.recall(op.name, tensors) if replaying else None
            decision = recalled or (Decision() if replaying else self._find_weight(op, arguments))
            if product := self._lowered(op, decision, arguments, tensors, kwargs):
                assert decision.origin
                if recalled is None:
                    training = self._training if self._threads_in_step else _is_training()
                    prepared = self._handler.prepare(product, decision.origin, training, recomputed)
                    decision = decision._replace(prepared=prepared)
            self._recomputations.record(op.name, tensors, decision)
            if product:
                result = product.restore(self._handler.multiply(product, decision.prepared, recomputed))
                result = torch_private.as_no_view(result)  # as torch's results are, which FSDP2 relies on
                if not recomputed:
                    self._count(op, decision, product, op.flops(result, *arguments))
                return (
                    result if kwargs.get("out") is None else kwargs["out"].resize_(result.shape).copy_(result)
                )
        result = func(*args, **kwargs)
        self._origins.follow(func, args, kwargs, result)
        if not recomputed or (replaying and recalled is None):  # the second is a hand-written backward
            with torch_private.without_function_modes():
                self._count_left_out(op, decision, arguments, tensors, result)
        return result

    def _find_weight(self, op: Op, arguments: list[Any]) -> Decision:
        if len(arguments) != len(op.parameters) or not op.weights:
            return Decision()
        if not all(isinstance(arguments[position], torch.Tensor) for position in op.weights):
            return Decision()
        found = {position: self._origins.find(arguments[position]) for position in op.weights}
        weights = [position for position, origin in found.items() if origin and origin.size]
        if not op.always_has_weight:  # with no activation in it, a product only prepares a weight
            return (
                Decision(weights[0], found[weights[0]]) if weights and None in found.values() else Decision()
            )
        if weights:
            return Decision(weights[-1], found[weights[-1]])
        position, stack = op.weights[-1], self._stack.running()
        weight = arguments[position]
        if not stack or stack[-1].name is None or weight.dim() < 2:
            return Decision()
        name, module = stack[-1].name, stack[-1].module
        self._origins.adopt_within(name, module)
        if (origin := self._origins.find(weight)) and origin.size:
            return Decision(position, origin)
        if isinstance(weight, nn.Parameter):  # it is another model's
            return Decision()
        is_own = (
            name in self._layers.weights
            or isinstance(module, nn.Linear)
            or vars(module).get("weight") is weight
        )
        layer = name if is_own else joined(name, "x".join(map(str, weight.shape[-2:])))
        return Decision(position, Origin.of_matrix(layer, weight.numel()))

    def _lowered(
        self,
        op: Op,
        decision: Decision,
        arguments: list[Any],
        tensors: list[torch.Tensor],
        kwargs: dict[str, Any],
    ) -> Lowered | None:
        origin = decision.origin
        if origin is None or op.lower is None:
            return None
        self._origins.used.update(origin.fused or (origin.layer,))
        if not any(self._handler.takes(site, op.is_convolution) for site in origin.sites + origin.fused):
            self.coverage.stacks_run.add(origin.layer)
            return None
        if torch_private.under_func_transform():
            raise Unsupported(
                f"{origin.layer!r} ran under a transform of torch.func, such as vmap or grad, which a recipe "
                "cannot follow. Use a batch axis and torch.autograd instead."
            )
        if any(x.is_nested for x in tensors):
            raise Unsupported(f"{origin.layer!r} was given a nested tensor. Pad it, with to_padded_tensor.")
        known_keywords = all(key == "out" or key in op.parameters for key in kwargs)
        if not (
            known_keywords
            and arguments[decision.position].is_floating_point()
            and all(map(holds_values, tensors))
        ):
            return None
        product = op.lower(origin, decision.position, *arguments)
        if product is not None:
            self.coverage.stacks_run.add(origin.layer)
        return product if product is not None and product.x.numel() and product.weight.numel() else None

    def _count(self, op: Op, decision: Decision, product: Lowered, flops: int) -> None:
        assert decision.origin
        self.coverage.fused.update(decision.origin.fused)
        for part in product.parts:
            counts = (
                self.coverage.covered
                if self._handler.takes(part.site, op.is_convolution)
                else self.coverage.left_out
            )
            counts[part.site, op.name] += flops * product.tokens(part) // max(product.x.shape[-2], 1)

    def _count_left_out(
        self, op: Op, decision: Decision, arguments: list[Any], tensors: list[torch.Tensor], result: Any
    ) -> None:
        running = self._running()
        if not running and decision.origin is None and not self._recomputations.is_replaying:
            return
        layer = running[-1][0] if running else ""
        if origin := decision.origin:
            layer = origin.sites[0] if origin.axis is None else origin.layer
        flops = op.flops(result, *arguments)
        if "::" in op.name:  # another library's operator
            weights = [x for x in tensors if isinstance(x, nn.Parameter) or self._origins.find(x)]
            inputs = [x for x in tensors if not any(x is weight for weight in weights)]
            flops = sum(max((estimated_flops(x, weight) for x in inputs), default=0) for weight in weights)
        self._leave_out(layer, op.name, flops)


def _is_training() -> bool:
    """Whether gradients are on, or only off because a reentrant checkpoint will turn them on later."""
    return torch.is_grad_enabled() or any(
        context is not None and context.next_functions for context in torch_private.enclosing_functions()
    )
