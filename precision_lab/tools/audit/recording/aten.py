"""What the auditor knows about aten ops. Names are base names: `_foreach_add_` is "add"."""

import re
from functools import cache
from typing import Any

import torch

from precision_lab.core.common import torch_private

_ops = torch.ops.aten


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


OWN_KERNELS = _names("cast quantize")  # this library's, which are recorded as if they were aten ops
CASTS = _names("to_copy copy lift_fresh") | OWN_KERNELS
MOVES = _names(
    "clone cat stack index index_select gather embedding where repeat repeat_interleave flip roll tril triu "
    "masked_select slice_backward select_backward slice_scatter select_scatter diag_embed neg abs"
)
CARRIERS = CASTS | MOVES  # these pass values on with no arithmetic
# These never round, whatever the dtype.
EXACT = MOVES | _names(
    "zeros zeros_like new_zeros zero ones ones_like new_ones eye relu threshold_backward amax amin aminmax "
    "max min maximum minimum sort topk sign sgn floor ceil trunc round max_pool2d_with_indices"
)
UNINITIALISED = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
SIGN_AMBIGUOUS = _names("_linalg_svd _linalg_eigh linalg_eig")  # another precision may give other vectors
LAYERS = _names("convolution scaled_mm scaled_mm_v2 grouped_mm scaled_grouped_mm scaled_grouped_mm_v2")
PRODUCTS = LAYERS | _names("mm bmm mv dot addmm baddbmm addbmm addmv")
ADDITIONS = _names("add sub rsub addcmul addcdiv lerp fused_adam fused_adamw fused_sgd fused_adagrad")
# Nearly equal values can cancel in these.
SUBTRACTIONS = _names(
    "add sub rsub addcmul addmm baddbmm scatter_add index_add index_put mse_loss mse_loss_backward "
    "tanh_backward sigmoid_backward"
)
SUMS = _names("sum mean nansum") | PRODUCTS
# These add into totals of the same size as their operands.
ACCUMULATORS = _names(
    "index_add index_put index_reduce scatter scatter_add scatter_reduce put cumsum cumprod bincount histc "
    "embedding_dense_backward embedding_bag nll_loss_forward nll_loss2d_forward"
)
PERIODIC = _names("sin cos tan polar remainder fmod frac")
# These work on an operand's distance from 1, and so hide a subtraction.
NEAR_A_POLE = _names("log log2 log10 log1p logit acos asin atanh acosh erfinv binary_cross_entropy xlogy")
CLAMPS = _names("clamp clamp_min clamp_max clip hardtanh minimum maximum")
SCALINGS = _names("mul div")
TO_WHOLE = _names("round floor ceil trunc")
PACKING = _names("bitwise_or bitwise_left_shift or lshift ior ilshift")  # these drop no bit on purpose
BITWISE = PACKING | _names(
    "bitwise_and bitwise_xor bitwise_not bitwise_right_shift and xor rshift iand ixor irshift"
)
LOOKUPS = _names("index index_select take gather embedding")
UNIFORM_DRAWS = _names("rand rand_like uniform")
RANDOM_BITS = _names("randint randint_like random")
CHOICES = _names("topk argmax argmin")
# A tiny change of an operand can change a float result entirely.
JUMPS = TO_WHOLE | _names(
    "threshold_backward hardtanh_backward leaky_relu_backward prelu_kernel_backward sign sgn "
    "smooth_l1_loss_backward hardswish_backward hardsigmoid_backward"
)


@cache
def base_name(name: str) -> str:
    """Returns the name that an op shares with its in-place and foreach variants."""
    if re.match("_?fake_quantize_per.*mask", name) and "backward" not in name:
        return "quantize"
    return name.removeprefix("_foreach").strip("_")


def is_pointwise(function: Any) -> bool:
    return isinstance(function, torch_private.Operator) and _is_pointwise(function)


@cache
def _is_pointwise(function: Any) -> bool:
    return torch.Tag.pointwise in function.tags or "_foreach_" in function.name()


@cache
def is_composite(function: Any) -> bool:
    """Returns whether the op has no kernel of its own, and only calls other aten ops."""
    if function.namespace != "aten" or not torch_private.has_kernel(function, "CompositeImplicitAutograd"):
        return False
    return not any(torch_private.has_kernel(function, device) for device in ("CPU", "CUDA"))


def promotes(function: Any, base: str) -> bool:
    """Returns whether an integer operand is turned into the result's float dtype."""
    return is_pointwise(function) or base in ("cat", "stack")


@cache
def written_arguments(function: Any) -> tuple[tuple[int, str], ...]:
    """Returns the position and name of each argument that the op changes in place.

    Batch norm updates its running statistics although its schema does not say so.
    """
    schema = torch_private.schema_of(function)
    hidden = ("running_mean", "running_var") if re.search("batch_norm$", schema.name) else ()
    return tuple(
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if argument.name in hidden or (argument.alias_info and argument.alias_info.is_write)
    )


def named_arguments(function: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns all of the op's arguments by name, with the defaults of those that were not given."""
    defaults = {each.name: each.default_value for each in torch_private.schema_of(function).arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def is_random(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Returns whether the op draws numbers that a replay cannot repeat. Dropout's mask is kept for it."""
    if torch.Tag.nondeterministic_seeded not in function.tags or function is _ops.native_dropout.default:
        return False
    given = named_arguments(function, args, kwargs)
    if function is _ops._cudnn_rnn.default:
        return bool(given["train"] and given["dropout"])
    return bool(given.get("dropout_p", True))
