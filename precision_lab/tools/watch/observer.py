"""Takes the x, weight and dy of the products that a tracer finds, and stays out of the training's way."""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from precision_lab.core.common import torch_private
from precision_lab.core.common.errors import error_text
from precision_lab.core.common.trees import tensors_in
from precision_lab.core.recipes import Notice
from precision_lab.models.tracing.coverage import Coverage
from precision_lab.models.tracing.layers import Layers, is_matrix, joined, layer_name
from precision_lab.models.tracing.lowering.lowered import Lowered
from precision_lab.models.tracing.lowering.table import ProductOp
from precision_lab.models.tracing.origins import Origin
from precision_lab.models.tracing.shards import holds_values
from precision_lab.models.tracing.steps import is_training
from precision_lab.models.tracing.tracer import Tracer
from .closed_modules import Operands, is_closed, operands_of
from .log_format import LayerTensor
from .values import matrix_of, values_of


class Guard:
    """Turns an error of the watch into a warning. `reason` says why the watching has stopped, if it has."""

    def __init__(self, step: Callable[[], int]) -> None:
        self._step, self.reason = step, ""

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Catches any error inside it, which then ends the watching and nothing else."""
        try:
            yield
        except Exception as error:
            self.stop(error_text(error))

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """Catches errors as `catching` does, and hides the work from torch's modes, autocast and autograd."""
        with self.catching(), ExitStack() as hidden:
            hidden.enter_context(torch_private.without_function_modes())
            hidden.enter_context(torch_private.without_autocast())
            hidden.enter_context(torch.no_grad())
            if torch_private.dispatch_mode():  # selective checkpointing counts the ops that it sees
                hidden.enter_context(torch_private.without_dispatch_modes())
            yield

    def stop(self, reason: str) -> None:
        if self.reason:
            return
        self.reason = reason
        message = f"lab.watch has stopped at step {self._step()}, and the training goes on: {reason}"
        try:
            warnings.warn(message, Notice, stacklevel=2)
        except Notice:  # warnings have been made errors
            print(message, file=sys.stderr)


class Sink(Protocol):
    """What an observer shows the tensors to. `is_sample` says whether this step is measured in full."""

    @property
    def is_sample(self) -> bool: ...

    def between_passes(self) -> None: ...

    def see(self, layers: tuple[str, ...], tensor: str, x: torch.Tensor, ends: Any = None) -> None: ...

    def see_parameter(self, name: str, parameter: torch.Tensor) -> None: ...


class Observer:
    """A tracer's `Onlooker`. `hidden` has the tensors that a product was seen without."""

    def __init__(self, layers: Layers, sink: Sink, guard: Guard) -> None:
        self._layers, self._sink, self.guard = layers, sink, guard
        self._tracer = Tracer(layers, self, Coverage())
        self._installation: ExitStack | None = None
        self._gradient_edges: list[Any] | None = None
        # By the id of each running closed module: its name, and how many autograd functions it runs inside.
        self._closed: dict[int, tuple[str, int]] = {}
        self._seen: set[str] = set()
        self.hidden: dict[LayerTensor, None] = {}

    def turn(self, on: bool) -> None:
        """Installs or removes the tracer. While it is off, a compiled model meets none of its hooks."""
        if on and not self._installation:
            self._installation = ExitStack()
            self._installation.enter_context(self._tracer.installed())
        elif not on and self._installation:
            self._installation.close()
            self._installation = None

    @contextmanager
    def repeating(self) -> Iterator[list[Any]]:
        """Observes a compiled model's eager pass. It yields the graph's edges that wait for a gradient."""
        self._gradient_edges = []
        try:
            with self._tracer.installed():
                yield self._gradient_edges
        finally:
            self._gradient_edges = None

    def unseen(self, seen_by_any_rank: Iterable[str]) -> list[str]:
        """Returns the weights that no product was seen with, and the tensors that a product did not show."""
        self._seen.update(seen_by_any_rank)
        seen = {self._layers.stack_of(layer) for layer in self._seen}
        seen |= {layer.rpartition(".")[0] for layer in seen}  # which was seen in parts
        weights = dict.fromkeys(
            layer_name(joined(name, parameter_name))
            for name, module in self._layers.modules.items()
            if not isinstance(module, nn.Embedding | nn.EmbeddingBag)
            for parameter_name, parameter in module.named_parameters(recurse=False)
            if is_matrix(parameter) and not parameter_name.endswith("bias")
        )
        names = [name for name in weights if name not in seen and self._layers.owner(name) not in self._seen]
        return names + [f"{tensor} of {layer or 'the model'}" for layer, tensor in self.hidden]

    # What the tracer calls

    def install(self, undo: ExitStack) -> None:
        if any(map(is_closed, self._layers.modules.values())):
            undo.enter_context(register_module_forward_pre_hook(self._enter_module))
            undo.enter_context(torch_private.hook_after_every_module(self._leave_module))

    def begin_step(self) -> None:
        if is_training() and self._gradient_edges is None:
            self._sink.between_passes()  # the user may call the model's parts, and never the model

    def end_step(self, training: bool) -> None:
        pass

    @property
    def _has_stopped(self) -> bool:
        """A repeated pass goes on after a fault, since all the ranks must run the same backward pass."""
        return bool(self.guard.reason) and self._gradient_edges is None

    def is_looking(self) -> bool:
        """A product is passed over in a compiled graph, and in an autograd function of a closed module."""
        functions, call = list(torch_private.enclosing_functions()), self._tracer.steps.stack.thread.innermost
        if self._has_stopped or any(map(torch_private.is_compiled_graph, functions)):
            return False
        closed = self._closed.get(id(call.module)) if call else None
        return closed is None or closed[1] == len(functions)

    def see(self, op: ProductOp, arguments: list[Any], position: int, origin: Origin, result: Any) -> None:
        if op.lower is None or op.is_convolution:
            return
        if self._sink.is_sample:
            owner = self._layers.owner(origin.layer)
            self._show_parameters(owner, self._layers.modules[owner])
        call = self._tracer.steps.stack.thread.innermost
        if self._closed and call and call.name == self._layers.owner(origin.layer):
            self._closed.pop(id(call.module), None)  # it has shown its product after all
        if op.name == "linear" and arguments[1].dim() == 2:  # which needs no lowering, nor plain values
            self._show([Operands(origin.sites[0], *arguments[:2])], result)
        elif (values := _values_of(arguments, position)) and (product := op.lower(origin, position, *values)):
            self._show_lowered(product, result)

    # Closed modules

    def _enter_module(self, module: nn.Module, _: Any) -> None:
        if torch.compiler.is_compiling() or self._has_stopped or not is_closed(module):
            return
        with self.guard():
            self._closed.pop(id(module), None)  # an error may have ended its last call
            steps = self._tracer.steps
            name = steps.stack.running()[-1].name
            is_trained = steps.training or torch_private.backward_pass() is not None
            if name is not None and is_trained and not torch_private.under_func_transform():
                self._closed[id(module)] = name, len(list(torch_private.enclosing_functions()))

    def _leave_module(self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if torch.compiler.is_compiling() or id(module) not in self._closed:
            return
        name, _ = self._closed.pop(id(module))
        with self.guard():
            if outputs := tensors_in(output):
                self._show_parameters(name, module)
                self._show(list(operands_of(name, module, args, kwargs, outputs[0])), outputs[0])

    # Showing tensors

    def _show_parameters(self, name: str, module: nn.Module) -> None:
        for parameter_name, parameter in module.named_parameters(recurse=False):
            if is_matrix(parameter):
                self._sink.see_parameter(joined(name, parameter_name), parameter)

    def _show_lowered(self, product: Lowered, y: torch.Tensor) -> None:
        as_rows = partial(_in_form_of, _without_values(product), y.shape)
        sites, ends = product.sites, product.ends
        if ends is None or ends.is_cpu:
            parts = [Operands(part.site, *product.operands(part), part.rows) for part in product.parts]
            self._show(parts, y, as_rows)
            return
        # To cut the stack into parts would wait for the GPU.
        self._wait_for_gradient(y, lambda dy: self._sink.see(sites, "dy", as_rows(dy), ends))
        if torch_private.backward_pass() is None:
            self._sink.see(sites, "x", product.x.detach(), ends)
            self._sink.see(sites, "weight", product.weight.detach(), ends)

    def _show(
        self, parts: list[Operands], y: torch.Tensor, as_rows: Callable[..., Any] | None = None
    ) -> None:
        """Shows each part's x and weight now, and its rows of dy when they come.

        `as_rows` arranges dy, unless it has the outputs along its last axis already.
        """
        rows, width = [(part.layer, part.rows) for part in parts if part.makes_the_output], y.shape[-1:]

        def show_dy(dy: torch.Tensor) -> None:
            if as_rows:
                dy = as_rows(dy)
            elif dy.shape[-1:] != width:  # it is that of y's base
                dy = dy.reshape(-1, *width)
            for layer, own_rows in rows:
                self._show_tensor(layer, "dy", dy, own_rows)

        self._wait_for_gradient(y, show_dy)
        if torch_private.backward_pass() is not None:  # a checkpoint recomputes what has been seen
            return
        for part in parts:
            self._seen.add(part.layer)
            self._show_tensor(part.layer, "x", part.x)
            self._show_tensor(part.layer, "weight", part.weight)
            if not part.makes_the_output:
                self._show_tensor(part.layer, "dy", None)

    def _show_tensor(self, layer: str, tensor: str, x: Any, rows: slice | None = None) -> None:
        if (matrix := matrix_of(x)) is None:
            self.hidden[layer, tensor] = None
        else:
            self._sink.see((layer,), tensor, matrix if rows is None else matrix[rows])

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
                with self.guard():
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
