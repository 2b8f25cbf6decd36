"""Every use of torch's private API. Each has a test, so a torch release that changes it is noticed."""

import inspect
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, lru_cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils.checkpoint import CheckpointFunction

Surround = Callable[[], AbstractContextManager[Any]]

DispatchMode = TorchDispatchMode
Operator = torch._ops.OpOverload
without_dispatch_modes = _disable_current_modes
without_function_modes = torch._C.DisableTorchFunction
without_autocast = torch._C._DisableAutocast
dispatch_modes = torch._C._len_torch_dispatch_stack  # how many are active
under_func_transform = torch._C._are_functorch_transforms_active  # `vmap`, `grad` or another of `torch.func`


# Modes and operators


def dispatch_mode() -> Any:
    """Returns the innermost active dispatch mode, or None."""
    return _get_current_dispatch_mode() if torch._C._len_torch_dispatch_stack() else None


def function_modes() -> list[Any]:
    """Returns the function modes that are active on this thread."""
    return torch.overrides._get_current_function_mode_stack()


@cache
def body_of(function: Any) -> Callable[..., Any]:
    """Returns a copy of one of torch's Python functions that does not hand the whole call to a mode.

    `torch.overrides.redispatch_function` does the same, but torch 2.11 lacks it.
    """
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = function.__globals__ | dict.fromkeys(checks, lambda *_: False)
    body = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body


def operator_name(function: Any) -> str | None:
    """Returns the name of an operator of `torch.ops`, such as "aten::mm", or None for any other function."""
    return getattr(getattr(function, "overloadpacket", function), "_qualified_op_name", None)


def schema_of(operator: Any) -> Any:
    return operator._schema


def has_kernel(operator: Any, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)


def run_decomposed(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns the operator's result, computed by torch's own decomposition into other operators."""
    return operator._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


# Tensors and modules


def version_of(x: torch.Tensor) -> int:
    """Returns the counter that torch raises whenever x is changed in place."""
    return x._version


base_of = attrgetter("_base")  # the tensor that a tensor is a view of, or None


unshared_view: Any = torch.ops.aten._unsafe_view.default._op  # `view`, for memory that nothing else refers to


def as_no_view(x: torch.Tensor) -> torch.Tensor:
    """Returns a contiguous view as a tensor that autograd does not treat as a view, and any other x as is.

    Nothing else may refer to the memory of x.
    """
    return unshared_view(x, x.shape) if x._base is not None and x.is_contiguous() else x


def has_storage(x: torch.Tensor) -> bool:
    return torch._C._has_storage(x)


def storage_address(x: torch.Tensor) -> int:
    return int(x.untyped_storage()._cdata)


def tensor_without_memory(subclass: Any, like: torch.Tensor, dtype: torch.dtype) -> Any:
    """Returns an instance of `subclass` with the shape and strides of `like`, and no data.

    The subclass has to answer every op itself.
    """
    geometry = like.shape, like.stride(), like.storage_offset()
    return subclass._make_wrapper_subclass(subclass, *geometry, dtype=dtype, device=like.device)


def local_shard(x: Any) -> torch.Tensor:
    """Returns the tensor that a DTensor's `to_local` gives views of."""
    return x._local_tensor


# A module's own tensors by name, or whatever `functional_call` has put in their place.
own_parameters, own_buffers = attrgetter("_parameters"), attrgetter("_buffers")


def compiled_from(module: nn.Module) -> nn.Module:
    """Returns the module that `torch.compile` made this one from, or else the module itself."""
    return dict(module.named_children()).get("_orig_mod", module)


def is_compiled_in_place(module: nn.Module) -> bool:
    return getattr(module, "_compiled_call_impl", None) is not None


def is_compiled(module: nn.Module) -> bool:
    """Returns whether the module or its forward came from `torch.compile`, or `module.compile()` has run."""
    if compiled_from(module) is not module or is_compiled_in_place(module):
        return True
    forward = getattr(module, "forward", None)
    return hasattr(forward, "_torchdynamo_orig_callable") and not getattr(forward, "_torchdynamo_disable", 0)


@contextmanager
def surrounding_compiled_call(module: Any, surround: Callable[..., Any]) -> Iterator[None]:
    """Makes a module that was compiled in place run as `surround(compiled_call, *args, **kwargs)`."""
    call = module._compiled_call_impl
    module._compiled_call_impl = surrounded = partial(surround, call)
    try:
        yield
    finally:
        if module._compiled_call_impl is surrounded:
            module._compiled_call_impl = call


@contextmanager
def hook_after_every_module(hook: Callable[..., None]) -> Iterator[None]:
    """Calls `hook(module, args, kwargs, output)` as each module ends.

    torch leaves a note of such a hook behind, for which compiled modules would warn ever after.
    """
    with nn.modules.module.register_module_forward_hook(hook, with_kwargs=True) as handle:
        try:
            yield
        finally:
            nn.modules.module._global_forward_hooks_with_kwargs.pop(handle.id, None)


def shared_with_replicas(module: nn.Module) -> object:
    """Returns an object that only a module and its `DataParallel` replicas hold."""
    return module._forward_hooks


# Autograd


def backward_pass() -> int | None:
    """Returns the number of the backward pass that this thread is working for, or None."""
    number = torch._C._current_graph_task_id()
    return None if number == -1 else number


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Returns the function's `apply` without the Python before it, which serves only `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def may_be_in_region() -> bool:
    """Returns False if `enclosing_functions` and `enclosing_checkpoints` would both yield nothing."""
    is_in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return is_in_function or bool(torch._C._autograd._top_saved_tensors_default_hooks(True))


def after_backward(callback: Callable[[], None]) -> None:
    """Runs the callback when the current backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node_number() -> int | None:
    """Returns the sequence number of the autograd node whose backward is running, or None."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def last_node_number() -> int:
    """Returns the sequence number of the autograd node that this thread made last."""
    return torch.autograd._get_sequence_nr() - 1


@lru_cache(maxsize=4096)
def _is_forward(code: types.CodeType) -> bool:
    """Returns whether the code is the forward of an `autograd.Function`.

    The forward is what to look for on the stack, because from torch 2.14 `apply` leaves no frame.
    """
    classes = [torch.autograd.Function]
    for cls in classes:  # the list grows until it holds every descendant
        classes += cls.__subclasses__()
    return any(getattr(inspect.unwrap(cls.forward), "__code__", None) is code for cls in classes)


def enclosing_functions() -> Iterator[Any]:
    """Yields the context of each `autograd.Function` whose forward is running, or None if it takes none."""
    # Such a forward turns forward-mode gradients off, so while they are on there is no need to search.
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return
    contexts = []
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        if _is_forward(frame.f_code):
            names, varargs, _, values = inspect.getargvalues(frame)
            given = [values.get(name) for name in names]
            if varargs:
                given += values[varargs]
            contexts.append(next((x for x in given if isinstance(x, BackwardCFunction)), None))
    yield from dict.fromkeys(contexts)  # a forward may call its parent class's


def is_checkpoint(context: Any) -> bool:
    """Returns whether a function's context is that of torch's reentrant checkpoint."""
    return issubclass(context._forward_cls, CheckpointFunction)


def is_compiled_graph(context: Any) -> bool:
    """Returns whether a function's context is that of a graph which `torch.compile` made."""
    return context is not None and hasattr(context._forward_cls, "_aot_id")


def enclosing_checkpoints() -> Iterator[Any]:
    """Yields the state of each running non-reentrant checkpoint, and None for other saved-tensor hooks."""
    autograd: Any = torch._C._autograd
    hooks = []
    while pair := autograd._top_saved_tensors_default_hooks(True):  # only the top one can be read
        hooks.append(pair)
        autograd._pop_saved_tensors_default_hooks()
    for pair in reversed(hooks):
        autograd._push_saved_tensors_default_hooks(*pair)
    for pack, _ in hooks:
        name = getattr(pack, "__qualname__", "")
        if name.startswith("_checkpoint_hook."):
            yield pack.__closure__[pack.__code__.co_freevars.index("frame")].cell_contents
        elif not name.startswith("_recomputation_hook."):
            yield None


def surround_recomputation(region: Any, surround: Surround) -> None:
    """Makes a function's backward, or a checkpoint's recomputation, run inside `surround()`."""
    if isinstance(region, BackwardCFunction):
        name = "apply"
        inner = vars(region).get(name) or _weakly_bound(region.apply)  # the node must not keep itself alive
    else:
        name, inner = "recompute_fn", region.recompute_fn

    def surrounded(*args: Any) -> Any:
        with surround():
            return inner(*args)

    setattr(region, name, surrounded)


def _weakly_bound(method: Any) -> Callable[..., Any]:
    reference: Any = weakref.WeakMethod(method)
    return lambda *args: reference()(*args)
