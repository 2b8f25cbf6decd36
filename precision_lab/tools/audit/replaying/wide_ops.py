"""Runs any aten op on wide operands, also those whose kernels take only narrow ones."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from precision_lab.core.common import torch_private
from . import wide_attention, wide_products, wide_recurrent
from .wide_form import UNUSED, Form, refuse

__all__ = ["NEVER_RUN_NARROW", "UNUSED", "call_wide"]

_ops = torch.ops.aten

# To replay one of these with its loss, round the results of its plain form. The kernel itself would mislead.
NEVER_RUN_NARROW = frozenset(
    {
        # These read their forward op's scratch, which a replay has replaced with zeros.
        _ops._cudnn_rnn_backward.default,
        _ops.mkldnn_rnn_layer_backward.default,
        _ops.cudnn_batch_norm_backward.default,
        _ops.batch_norm_backward.default,
        # These would need their operands cast again, and so take the blame for the quantiser before them.
        _ops._scaled_mm_v2.default,
        _ops._scaled_grouped_mm.default,
        _ops._scaled_grouped_mm_v2.default,
        _ops._weight_int8pack_mm.default,
    }
)


def _batch_norm(training: bool, **arguments: Any) -> tuple[Tensor, ...]:
    """Returns the output, the saved mean and inverse deviation, and the kernel's scratch.

    Outside training, the saved statistics are not read, and their shape depends on the kernel.
    """
    output, mean, inverse_std = torch.native_batch_norm(training=training, **arguments)
    return (output, mean, inverse_std, UNUSED) if training else (output, UNUSED, UNUSED, UNUSED)


def _cudnn_batch_norm(exponential_average_factor: float, epsilon: float, **others: Any) -> tuple[Tensor, ...]:
    return _batch_norm(momentum=exponential_average_factor, eps=epsilon, **others)


def _batch_norm_backward(save_var: Any, update: bool, reserve: Any = None, **others: Any) -> Any:
    if not update:  # CUDA's kernel turns to the running statistics only if the saved ones are empty
        others["save_mean"] = save_var = others["input"].new_empty(0)
    return _ops.native_batch_norm_backward(save_invstd=save_var, train=update, **others)


def _cudnn_batch_norm_backward(grad_output: Tensor, epsilon: float, **others: Any) -> Any:
    others.pop("reserveSpace", None)
    return _batch_norm_backward(
        grad_out=grad_output, eps=epsilon, update=True, output_mask=[True] * 3, **others
    )


def _rms_norm(input: Tensor, normalized_shape: list[int], weight: Any, eps: float | None) -> Any:
    """Returns the output and the inverse rms. The default `eps` is float32's, as in the kernel."""
    mean_square = input.square().mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    rstd = (mean_square + (torch.finfo(torch.float32).eps if eps is None else eps)).rsqrt()
    return input * rstd * (1 if weight is None else weight), rstd


def _rms_norm_backward(
    grad_out: Tensor, input: Tensor, normalized_shape: list[int], rstd: Tensor, weight: Any, output_mask: Any
) -> tuple[Tensor | None, Tensor | None]:
    normalised, grad = input * rstd, grad_out * (1 if weight is None else weight)
    along = (grad * normalised).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    return (
        (grad - normalised * along) * rstd if output_mask[0] else None,
        (grad_out * normalised).sum_to_size(normalized_shape) if output_mask[1] else None,
    )


def _cudnn_ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, blank: int, **_: Any
) -> tuple[Tensor, Tensor]:
    """Returns the loss and its gradient. cuDNN takes a softmax of its own first."""
    lengths = [torch.as_tensor(given).tolist() for given in (input_lengths, target_lengths)]
    operands = log_probs.log_softmax(-1), targets.to(log_probs.device, torch.long), *lengths
    loss, alpha = _ops._ctc_loss.default(*operands, blank)
    refuse(impossible_alignments=bool(loss.isinf().any()))
    return loss, _ops._ctc_loss_backward.default(torch.ones_like(loss), *operands, loss, alpha, blank)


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
    "cudnn_batch_norm_backward": _cudnn_batch_norm_backward,
    "_batch_norm_with_update": partial(_batch_norm, training=True),
    "_batch_norm_no_update": partial(_batch_norm, training=False),
    "batch_norm_backward": _batch_norm_backward,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "_cudnn_ctc_loss": _cudnn_ctc_loss,
    "_cudnn_ctc_loss.Tensor": _cudnn_ctc_loss,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    **{
        name + overload: partial(_fused_step, getattr(_ops, name))
        for name in ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
        for overload in ("", ".tensor_lr")
    },
}


@cache
def _form_of(function: Any) -> Form | None:
    """Returns the op's plain form, if it has one. An overload that only adds `out=` shares the form."""
    parameters = torch_private.schema_of(function).arguments
    name = function.name().removeprefix("aten::")
    if [parameter.name for parameter in parameters if parameter.is_out] == ["out"]:
        name = name.removesuffix(".out").removesuffix("_out")
    return _FORMS.get(name)


@cache
def _takes_dtype(function: Any) -> bool:
    return any(
        argument.name == "dtype" and argument.kwarg_only
        for argument in torch_private.schema_of(function).arguments
    )


def _call_form(form: Form, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    parameters = torch_private.schema_of(function).arguments
    arguments = {parameter.name: parameter.default_value for parameter in parameters}
    arguments |= dict(zip(arguments, args, strict=False)) | kwargs
    if parameters[-1].is_out:
        return arguments.pop("out").copy_(form(**arguments))
    return form(**arguments)


def call_wide(function: Any, args: Any, kwargs: dict[str, Any], dtype: torch.dtype | None) -> Any:
    """Returns an op's results on wide operands. `dtype` is for a real result, and replaces the op's own.

    A result that is only a kernel's scratch is `UNUSED`. Raises NotImplementedError for a call that has no
    plain form, such as attention with dropout.
    """
    is_operator = isinstance(function, torch_private.Operator)
    if is_operator and (form := _form_of(function)):
        return _call_form(form, function, args, kwargs)
    if dtype is not None:
        args = [dtype if isinstance(arg, torch.dtype) else arg for arg in args]
        if is_operator and _takes_dtype(function):
            kwargs = kwargs | {"dtype": dtype}
    return function(*args, **kwargs)
