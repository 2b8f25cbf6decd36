"""Runs any aten op on wide operands, also those whose kernels take only narrow ones."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from precision_lab.core.common import torch_private
from ..recording import aten
from . import wide_attention, wide_products, wide_recurrent
from .wide_form import Form

_ops = torch.ops.aten
_decompositions = cache(torch.export.default_decompositions)

# To replay one of these with its loss, round the results of its plain form. The kernel itself would mislead.
NEVER_RUN_NARROW = frozenset(
    {
        # These read their forward op's scratch, which a replay has replaced with zeros.
        _ops._cudnn_rnn_backward.default,
        _ops.mkldnn_rnn_layer_backward.default,
        _ops.cudnn_batch_norm_backward.default,
        # These would need their operands cast again, and so take the blame for the quantiser before them.
        _ops._scaled_mm_v2.default,
        _ops._scaled_grouped_mm.default,
        _ops._scaled_grouped_mm_v2.default,
        _ops._weight_int8pack_mm.default,
    }
)


def _cudnn_batch_norm(exponential_average_factor: float, epsilon: float, **others: Any) -> tuple[Tensor, ...]:
    """Returns the output, and in training the saved mean and inverse deviation, which are else scratch."""
    results = torch.native_batch_norm(momentum=exponential_average_factor, eps=epsilon, **others)
    return results if others["training"] else results[:1]


def _decomposed(op: Any, **arguments: Any) -> Any:
    """Returns the op's results from torch's own formula, or from its kernel if this torch has none."""
    formulas = _decompositions()
    return formulas[op](**arguments) if op in formulas else op(**arguments)


def _rms_norm(input: Tensor, normalized_shape: list[int], weight: Any, eps: float | None) -> Any:
    """Returns the output and the inverse rms. The default `eps` is float32's, as in the kernel."""
    mean_square = input.square().mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    rstd = (mean_square + (torch.finfo(torch.float32).eps if eps is None else eps)).rsqrt()
    return input * rstd * (1 if weight is None else weight), rstd


def _fused_step(op: Any, **arguments: Any) -> None:
    """Runs a fused optimiser step on float64 parameters.

    The kernels read their counters and factors as float32, and on CUDA they do so without a check.
    """
    if "state_steps" in arguments:
        arguments["state_steps"] = [step.float() for step in arguments["state_steps"]]
    for name in "grad_scale", "found_inf":
        arguments[name] = None if arguments[name] is None else arguments[name].float()
    arguments["lr"] = float(arguments["lr"])
    op.default(arguments.pop("self"), **arguments)


def _unscale(self: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    for grad in self:
        found_inf.masked_fill_(~grad.isfinite().all(), 1)
        grad.mul_(inv_scale.reshape(()))


# By name, since not every version of torch has every op.
_FORMS: dict[str, Form] = {
    **wide_attention.FORMS,
    **wide_products.FORMS,
    **wide_recurrent.FORMS,
    "_softmax": lambda self, dim, half_to_float: self.softmax(dim),
    "_log_softmax": lambda self, dim, half_to_float: self.log_softmax(dim),
    "cudnn_batch_norm": _cudnn_batch_norm,
    "cudnn_batch_norm_backward": partial(_decomposed, _ops.cudnn_batch_norm_backward.default),
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": partial(_decomposed, _ops._fused_rms_norm_backward.default),
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    **{
        name + overload: partial(_fused_step, getattr(_ops, name))
        for name in ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
        for overload in ("", ".tensor_lr")
    },
}


@cache
def _form_of(operator: Any) -> Form | None:
    """Returns the op's plain form, if it has one. An overload that only adds `out=` shares the form."""
    name = operator.name().removeprefix("aten::")
    parameters = torch_private.schema_of(operator).arguments
    if [parameter.name for parameter in parameters if parameter.is_out] == ["out"]:
        name = name.removesuffix(".out").removesuffix("_out")
    return _FORMS.get(name)


def has_plain_form(function: Any) -> bool:
    return isinstance(function, torch_private.Operator) and _form_of(function) is not None


@cache
def _takes_dtype(operator: Any) -> bool:
    parameters = torch_private.schema_of(operator).arguments
    return any(parameter.name == "dtype" and parameter.kwarg_only for parameter in parameters)


def call_wide(function: Any, args: Any, kwargs: dict[str, Any], dtype: torch.dtype | None) -> Any:
    """Returns an op's results on wide operands. `dtype` is for a real result, and replaces the op's own.

    A plain form leaves out the kernel's scratch, and raises NotImplementedError for a call that it cannot
    follow, such as attention with dropout.
    """
    is_operator = isinstance(function, torch_private.Operator)
    if is_operator and (form := _form_of(function)):
        arguments = aten.named_arguments(function, args, kwargs)
        if torch_private.schema_of(function).arguments[-1].is_out:
            return arguments.pop("out").copy_(form(**arguments))
        return form(**arguments)
    if dtype is not None:
        args = [dtype if isinstance(arg, torch.dtype) else arg for arg in args]
        if is_operator and _takes_dtype(function):
            kwargs = kwargs | {"dtype": dtype}
    return function(*args, **kwargs)
