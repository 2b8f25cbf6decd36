"""Shows the x, weight and dy of a model's products to a function, and changes none of them.

A linear module is seen by hooks, which cost little and also see inside other libraries' modules. Products
with any other weight, such as an expert's, are seen by a function mode, which is on only where it finds some.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from precision_lab.core.common import torch_private
from precision_lab.core.common.trees import tensors_in
from precision_lab.models.tracing.layers import Layers, is_matrix, joined, layer_name
from precision_lab.models.tracing.lowering.lowered import Lowered
from precision_lab.models.tracing.lowering.table import ProductOp, op_of, weight_of
from precision_lab.models.tracing.origins import Origins
from precision_lab.models.tracing.shards import holds_values
from precision_lab.models.tracing.steps import is_training
from .guard import Guard
from .hooks import ModuleHooks
from .linear_modules import LinearOperands, has_own_forward, is_linear_module, operands_of
from .log_writer import LayerTensor
from .values import matrix_of, values_of


class Sink(Protocol):
    """What an observer shows the tensors to. `is_sample` says whether this step is measured in full."""

    @property
    def is_sample(self) -> bool: ...

    def between_passes(self) -> None: ...

    def see(self, layers: tuple[str, ...], tensor: str, x: torch.Tensor, ends: Any = None) -> None: ...

    def see_parameter(self, name: str, parameter: torch.Tensor) -> None: ...


@dataclass
class _ModuleCall:
    """A call of a module that is still running."""

    name: str
    module: nn.Module
    undo: ExitStack = field(default_factory=ExitStack)
    parts: list[LinearOperands] = field(default_factory=list)  # of a linear module
    # A subclass's own forward is searched for the product, outside any autograd function that it starts.
    searched_at_depth: int | None = None


class _ObserverState(threading.local):
    def __init__(self) -> None:
        self.calls: list[_ModuleCall] = []  # of the linear modules, and those that may need the mode
        self.training = False


def _function_depth() -> int:
    """Returns the number of custom autograd functions that this thread is inside."""
    return len(list(torch_private.enclosing_functions()))


class Observer(TorchFunctionMode):
    """Finds the x, weight and dy of each product. `hidden` has those that a product was seen without."""

    def __init__(self, layers: Layers, sink: Sink, guard: Guard) -> None:
        super().__init__()
        self._layers, self._sink, self._guard, self._thread = layers, sink, guard, _ObserverState()
        self._origins = Origins(layers, lambda: [(call.name, call.module) for call in self._thread.calls])
        self.is_on = True
        self._has_bare_products = False  # whether a product has been found outside a linear module
        self._gradient_edges: list[Any] | None = None
        self._seen: set[str] = set()
        self.hidden: dict[LayerTensor, None] = {}
        self._regions: WeakSet[Any] = WeakSet()

    def install(self, undo: ExitStack) -> None:
        undo.callback(self._origins.forget_all)
        self._origins.adopt_all()
        hooks = ModuleHooks(undo)
        for name, module in self._layers.modules.items():
            has_weights = any(map(is_matrix, module.parameters(recurse=False)))
            may_multiply = not name or has_weights or hasattr(module, "parametrizations")
            if isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                continue
            if is_linear := is_linear_module(module):
                hooks.add(module.register_forward_pre_hook, self._enter_linear, name, with_kwargs=True)
            elif may_multiply and type(module) is not nn.Embedding:
                hooks.add(module.register_forward_pre_hook, self._enter, name)
            else:
                continue
            # A user's own hook may change a linear module's output, or multiply by another one's weight.
            hooks.add(module.register_forward_hook, self._leave, name, always_call=True, prepend=is_linear)

    @contextmanager
    def repeating(self) -> Iterator[list[Any]]:
        """Observes a compiled model's eager pass. It yields the graph's edges that wait for a gradient."""
        self.is_on, self._gradient_edges = True, []
        try:
            yield self._gradient_edges
        finally:
            self.is_on, self._gradient_edges = False, None

    def count_as_seen(self, layers: Iterable[str]) -> None:
        self._seen.update(layers)

    def unseen(self) -> list[str]:
        """Returns the weights that no product was seen with, and the tensors that a product did not show."""
        seen = {self._layers.stack_of(layer) for layer in self._seen}
        seen |= {layer.rpartition(".")[0] for layer in seen}  # which was seen in parts
        names = []
        for name, module in self._layers.modules.items():
            if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
                weights = module.named_parameters(recurse=False)
                names += [
                    layer_name(joined(name, parameter_name))
                    for parameter_name, parameter in weights
                    if is_matrix(parameter) and not parameter_name.endswith("bias")
                ]
        unseen_weights = [
            name
            for name in dict.fromkeys(names)
            if name not in seen and self._layers.owner(name) not in self._seen
        ]
        return unseen_weights + [f"{tensor} of {layer or 'the model'}" for layer, tensor in self.hidden]

    def _is_training(self) -> bool:
        """Returns whether the module that is about to run is part of a training pass that is observed."""
        thread = self._thread
        if not thread.calls:
            with self._guard.catching():
                thread.training = is_training()
            if thread.training and self._gradient_edges is None and torch_private.backward_pass() is None:
                self._sink.between_passes()  # the user may call the model's parts, and never the model
        return (
            self.is_on
            and thread.training
            and not (self._guard.reason or torch_private.under_func_transform())
        )

    def _leave(self, name: str, module: nn.Module, _: Any, output: Any) -> None:
        if self._thread.calls and self._thread.calls[-1].module is module:
            call = self._thread.calls.pop()
            call.undo.close()
            if call.parts:
                with self._guard():
                    self._leave_linear(call, next(iter(tensors_in(output)), None))

    def leave_all(self) -> None:
        """Ends every running call, as after a `KeyboardInterrupt`, for which torch calls no hook."""
        while self._thread.calls:
            self._thread.calls.pop().undo.close()

    # Modules that may multiply by a weight of their own

    def _on_this_thread(self) -> AbstractContextManager[Any]:
        return nullcontext() if self in torch_private.function_modes() else self

    def _enter(self, name: str, module: nn.Module, _: Any) -> None:
        is_needed = self._is_training() and (self._has_bare_products or self._sink.is_sample)
        call = _ModuleCall(name, module)
        self._thread.calls.append(call)
        if is_needed:
            self._search(call)

    def _search(self, call: _ModuleCall) -> None:
        """Turns the function mode on until this call ends, to find the module's products."""
        with self._guard():
            self._origins.adopt(call.name, call.module)
            for parameter_name, parameter in call.module.named_parameters(recurse=False):
                self._sink.see_parameter(joined(call.name, parameter_name), parameter)
        call.undo.enter_context(self._on_this_thread())

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if func is nn.functional.multi_head_attention_forward:
            with self:
                return torch_private.body_of(func)(*args, **kwargs)
        result = func(*args, **kwargs)
        if (op := op_of(func)) is None:
            try:  # the guard would take longer than most ops
                self._origins.follow(func, args, kwargs, result)
            except Exception:
                with self._guard():
                    raise
        else:
            with self._guard():
                self._see_product(op, op.arguments(args, kwargs), result)
        return result

    def _see_product(self, op: ProductOp, arguments: list[Any], result: Any) -> None:
        call = self._thread.calls[-1] if self._thread.calls else None
        is_in_linear = call is not None and (bool(call.parts) or call.searched_at_depth is not None)
        if torch_private.under_func_transform():
            return
        if call and is_in_linear and call.searched_at_depth != _function_depth():
            return
        position, origin = weight_of(op, arguments, self._origins)
        self._origins.follow_product(tensors_in(arguments), result)
        if position is None or origin is None or op.lower is None or op.is_convolution:
            return
        regions = list(torch_private.enclosing_functions())
        is_in_graph = any(type(region).__name__ == "CompiledFunctionBackward" for region in regions)
        if is_in_graph or (values := _values_of(arguments, position)) is None:
            return
        if (product := op.lower(origin, position, *values)) is None:
            return
        if call and is_in_linear and self._layers.owner(origin.layer) == call.name:
            call.parts = []
        if not is_in_linear:
            self._has_bare_products = True
        for region in regions:
            # A reentrant checkpoint makes its graph only when it runs again, in the backward pass.
            if "Checkpoint" in type(region).__name__ and region not in self._regions:
                self._regions.add(region)
                torch_private.surround_recomputation(region, self._on_this_thread)
        if product.ends is None or product.ends.is_cpu:
            self._show(
                [LinearOperands(part.site, *product.operands(part), part.rows) for part in product.parts]
            )
            show = partial(self._show_parts_of_dy, _without_values(product))
        else:  # to cut the stack into parts would wait for the GPU
            show = partial(self._sink.see, product.sites, "dy", ends=product.ends)
            if torch_private.backward_pass() is None:
                self._sink.see(product.sites, "x", product.x.detach(), product.ends)
                self._sink.see(product.sites, "weight", product.weight.detach(), product.ends)
        restore = partial(_in_form_of, _without_values(product), result.shape)
        self._wait_for_gradient(result, lambda dy: show(restore(dy)))

    def _show_parts_of_dy(self, product: Lowered, dy: torch.Tensor) -> None:
        for part in product.parts:
            self._see(part.site, "dy", dy[part.rows or slice(None)])

    # Linear modules

    def _enter_linear(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        is_training = self._is_training()
        call = _ModuleCall(name, module)
        self._thread.calls.append(call)
        if not is_training:
            return
        with self._guard():
            call.parts = list(operands_of(name, module, args, kwargs))
            if has_own_forward(module):
                call.searched_at_depth = _function_depth()
            else:
                self._show(call.parts)
                for part in call.parts:
                    for index, parameter in enumerate(part.parameters):
                        self._sink.see_parameter(joined(part.layer, str(index)), parameter)
        if call.searched_at_depth is not None:
            self._search(call)

    def _leave_linear(self, call: _ModuleCall, y: torch.Tensor | None) -> None:
        if y is None:
            return
        if call.searched_at_depth is not None:  # its product is in a kernel of its own
            x, module = call.parts[0].x, call.module
            if x is None or (x.shape[-1:], y.shape[-1:]) != ((module.in_features,), (module.out_features,)):
                return
            self._show(call.parts)
        rows = [(part.layer, part.rows or slice(None)) for part in call.parts if part.makes_the_output]
        self._wait_for_gradient(y, partial(self._show_gradient, rows, y.shape[-1]))

    def _show_gradient(self, rows: list[tuple[str, slice]], width: int, dy: torch.Tensor) -> None:
        matrix = matrix_of(dy if dy.shape[-1] == width else dy.reshape(-1, width))
        for layer, part in rows:
            self._see(layer, "dy", None if matrix is None else matrix[part])

    # Both

    def _see(self, layer: str, tensor: str, x: torch.Tensor | None) -> None:
        if (matrix := matrix_of(x)) is None:
            self.hidden[layer, tensor] = None
        else:
            self._sink.see((layer,), tensor, matrix)

    def _show(self, parts: list[LinearOperands]) -> None:
        if torch_private.backward_pass() is not None:  # a checkpoint recomputes what has been seen
            return
        for part in parts:
            self._seen.add(part.layer)
            self._see(part.layer, "x", part.x)
            self._see(part.layer, "weight", part.weight)
            if not part.makes_the_output:
                self._see(part.layer, "dy", None)

    def _wait_for_gradient(self, y: torch.Tensor, show: Callable[[torch.Tensor], None]) -> None:
        if not y.requires_grad:
            return
        base = torch_private.base_of(y)
        # A later write to a view would cut the view's own node out of the graph.
        is_whole = (
            base is not None and base.numel() == y.numel() and base.is_contiguous() and y.is_contiguous()
        )
        if base is not None and is_whole and base.requires_grad:
            y = base

        def hook(dy: torch.Tensor | None) -> None:
            if dy is not None and not torch.compiler.is_compiling():
                with self._guard():
                    show(dy)

        y.register_hook(hook)
        if self._gradient_edges is not None:
            self._gradient_edges.append(torch.autograd.graph.get_gradient_edge(y))


def _values_of(arguments: list[Any], position: int) -> list[Any] | None:
    """Returns the arguments in the weight's dtype, or None if one has no plain values.

    Under autocast, their dtypes may differ.
    """
    converted = []
    for x in arguments:
        if isinstance(x, torch.Tensor) and x.is_floating_point():
            values = x if holds_values(x) and not x.is_nested else values_of(x)
            if values is None:
                return None
            x = values.to(arguments[position].dtype)
        converted.append(x)
    return converted if arguments[position].is_floating_point() else None


def _in_form_of(product: Lowered, shape: torch.Size, dy: torch.Tensor) -> torch.Tensor:
    """Returns dy in the form of the lowered product. `restore` is linear, so its backward pass does that."""
    y = dy.new_empty(*product.x.shape[:-1], product.weight.shape[-2]).requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(product.restore(y) if product.restore else y, y, dy.reshape(shape))[0]


def _without_values(product: Lowered) -> Lowered:
    """Returns the product with shapes but no values, so that waiting for dy keeps no activation alive."""
    return replace(product, x=product.x.to("meta"), weight=product.weight.to("meta"), bias=None)
