"""What the auditor knows about aten ops. Names are base names: `_foreach_add_` is "add"."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from ..common import torch_private

_ops = torch.ops.aten


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


OWN_KERNELS = _names("cast quantize")
CASTS = _names("to_copy copy lift_fresh") | OWN_KERNELS
MOVES = _names(
    "clone cat stack index index_select gather embedding where repeat repeat_interleave flip roll tril triu "
    "masked_select slice_backward select_backward slice_scatter select_scatter diag_embed neg abs"
)
CARRIERS = CASTS | MOVES
EXACT = MOVES | _names(
    "zeros zeros_like new_zeros zero ones ones_like new_ones eye relu threshold_backward amax amin aminmax "
    "max min maximum minimum sort topk sign sgn floor ceil trunc round max_pool2d_with_indices"
)
UNINITIALISED = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
SIGN_AMBIGUOUS = _names("_linalg_svd _linalg_eigh linalg_eig")  # another precision may give other vectors
PRODUCTS = _names("mm bmm mv dot addmm baddbmm addbmm addmv convolution scaled_mm")
ADDITIONS = _names("add sub rsub addcmul addcdiv lerp fused_adam fused_adamw fused_sgd fused_adagrad")
SUBTRACTIONS = _names(
    "add sub rsub addcmul addmm baddbmm scatter_add index_add index_put mse_loss mse_loss_backward"
)
SUMS = _names("sum mean nansum") | PRODUCTS
# These may round at every addition, inside one kernel.
ACCUMULATORS = _names(
    "index_add index_put index_reduce scatter scatter_add scatter_reduce put cumsum cumprod bincount histc "
    "embedding_dense_backward embedding_bag nll_loss_forward nll_loss2d_forward"
)
PERIODIC = _names("sin cos tan polar remainder fmod frac")
CLAMPS = _names("clamp clamp_min clamp_max clip hardtanh")
SCALINGS = _names("mul div")
# A tiny change of an operand can change a float result entirely.
JUMPS = _names(
    "threshold_backward hardtanh_backward leaky_relu_backward prelu_kernel_backward sign sgn round floor "
    "ceil trunc smooth_l1_loss_backward hardswish_backward hardsigmoid_backward"
)
_ROUNDS_ONCE = re.compile(r"softmax|(layer|batch|group|rms)_norm|scaled_dot|^(convolution|fused_)")
_KNOWN_TO_ROUND_ONCE = (
    SUMS
    | CASTS
    | _names("arange linspace logspace full full_like new_full fill scalar_tensor native_dropout")
)


@cache
def base_name(name: str) -> str:
    return (
        "quantize"
        if re.match("_?fake_quantize_per.*mask", name) and "backward" not in name
        else name.removeprefix("_foreach").strip("_")
    )


def is_pointwise(function: Any) -> bool:
    return isinstance(function, torch_private.Operator) and _is_pointwise(function)


@cache
def _is_pointwise(function: Any) -> bool:
    return torch.Tag.pointwise in function.tags or "_foreach_" in function.name()


@cache
def is_composite(function: Any) -> bool:
    has_steps = function.namespace == "aten" and torch_private.has_kernel(
        function, "CompositeImplicitAutograd"
    )
    return has_steps and not torch_private.has_kernel(function, "CPU")


def promotes(function: Any, base: str) -> bool:
    """Whether an integer operand is turned into the result's float dtype."""
    return is_pointwise(function) or base in ("cat", "stack")


def rounds_once(function: Any, base: str) -> bool:
    """Whether its kernel computes wide and rounds only the result. The others are replayed as they are."""
    return base in _KNOWN_TO_ROUND_ONCE or bool(_ROUNDS_ONCE.search(base)) or is_pointwise(function)


@cache
def written_arguments(function: Any) -> tuple[tuple[int, str], ...]:
    """Batch norm updates its running statistics although its schema does not say so."""
    schema = torch_private.schema_of(function)
    hidden = ("running_mean", "running_var") if re.search("batch_norm$", schema.name) else ()
    return tuple(
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if argument.name in hidden or (argument.alias_info and argument.alias_info.is_write)
    )


@cache
def _takes_dtype(function: Any) -> bool:
    return any(
        argument.name == "dtype" and argument.kwarg_only
        for argument in torch_private.schema_of(function).arguments
    )


def is_random(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Dropout's mask is kept, and so it does not count."""
    if torch.Tag.nondeterministic_seeded not in function.tags or function is _ops.native_dropout.default:
        return False
    names = [argument.name for argument in torch_private.schema_of(function).arguments]
    return "dropout_p" not in names or bool((dict(zip(names, args, strict=False)) | kwargs).get("dropout_p"))


def _scaled_mm(a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any = None, *_: Any, **__: Any) -> Any:
    product = (a * scale_a) @ (b * scale_b)
    return product if bias is None else product + bias


# Forms of these ops that take any dtype.
_WIDE: dict[Any, Callable[..., Any]] = {
    _ops._scaled_mm.default: _scaled_mm,
    _ops._int_mm.default: torch.mm,
    _ops.mm.dtype: lambda a, b, _: a @ b,
    _ops.bmm.dtype: lambda a, b, _: a @ b,
    _ops.addmm.dtype: lambda c, a, b, _, **factors: torch.addmm(c, a, b, **factors),
    _ops._softmax.default: lambda x, dim, _: x.softmax(dim),
    _ops._log_softmax.default: lambda x, dim, _: x.log_softmax(dim),
}


def call_wide(function: Any, args: Any, kwargs: dict[str, Any], dtype: torch.dtype | None) -> Any:
    """Runs an op on wide operands. `dtype` is for a real result, and replaces any that the op asks for."""
    if dtype is not None:
        args = [dtype if isinstance(arg, torch.dtype) else arg for arg in args]
        kwargs = (
            kwargs | {"dtype": dtype}
            if isinstance(function, torch_private.Operator) and _takes_dtype(function)
            else kwargs
        )
    return _WIDE.get(function, function)(*args, **kwargs)
