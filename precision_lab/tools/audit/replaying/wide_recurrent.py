"""Plain forms of cuDNN's and oneDNN's recurrent layers.

Their backward kernels read scratch whose size depends on the dtype. These forms run the layers again instead.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .wide_form import Form, refuse

_LAYERS: list[Any] = [torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru]  # by cuDNN's `mode`
_ONEDNN_LSTM = 2

RecurrentKernel = Callable[..., list[Tensor]]  # from input, states and weights to output and states


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """Turns cuDNN off, since it would warn that the weights are not in one buffer."""
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


def _run(layers: RecurrentKernel, operands: Sequence[Tensor]) -> list[Tensor]:
    """Returns the layers' results, computed in float64, since float32 would go back to oneDNN."""
    with _without_cudnn():
        return [x.to(operands[0].dtype) for x in layers(*(x.double() for x in operands))]


def _gradients(
    layers: RecurrentKernel, operands: Sequence[Tensor], incoming: Sequence[Tensor | None]
) -> list[Tensor]:
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [x.detach().clone().requires_grad_() for x in operands]
        results = _run(layers, leaves)
        filled = [torch.zeros_like(x) if g is None else g for x, g in zip(results, incoming, strict=False)]
        return list(torch.autograd.grad(results, leaves, filled, materialize_grads=True))


def _cudnn_layers(
    input: Tensor, weight: list[Tensor], hx: Tensor, cx: Tensor | None, mode: int, train: bool, **given: Any
) -> tuple[RecurrentKernel, list[Tensor]]:
    """Returns the layers that cuDNN's arguments describe, and the operands to call them with."""
    refuse(dropout=train and given["dropout"] and given["num_layers"] > 1)
    states = [hx] if cx is None else [hx, cx]
    has_biases = given["weight_stride0"] >= 4  # a layer has two matrices, or three with a projection

    def layers(x: Tensor, *rest: Tensor) -> list[Tensor]:
        state = rest[0] if cx is None else rest[:2]
        settings = (
            state,
            rest[len(states) :],
            has_biases,
            given["num_layers"],
            0.0,
            train,
            given["bidirectional"],
        )
        if batch_sizes := given["batch_sizes"]:
            return _LAYERS[mode](x, torch.tensor(batch_sizes, device="cpu"), *settings)
        return _LAYERS[mode](x, *settings, given["batch_first"])

    return layers, [input, *states, *weight]


def _cudnn_rnn(**arguments: Any) -> list[Tensor]:
    return _run(*_cudnn_layers(**arguments))


def _cudnn_rnn_backward(
    grad_output: Any, grad_hy: Any, grad_cy: Any, output_mask: list[bool], **arguments: Any
) -> tuple[Any, ...]:
    """Returns the gradients. Like the kernel, it leaves out only the weights' when they are not wanted."""
    x, hx, *rest = _gradients(*_cudnn_layers(**arguments), [grad_output, grad_hy, grad_cy])
    cx = None if arguments["cx"] is None else rest.pop(0)
    return x, hx, cx, rest if output_mask[3] else []


def _onednn_layer(
    mode: int, reverse: bool, has_biases: bool, batch_sizes: list[int], **_: Any
) -> RecurrentKernel:
    """Returns one direction of one LSTM layer. Time comes first, whatever `batch_first` says."""
    refuse(this_mode=mode != _ONEDNN_LSTM, packed_sequences=batch_sizes)

    def layer(x: Tensor, hx: Tensor, cx: Tensor, *weights: Tensor) -> list[Tensor]:
        states = [state.reshape(1, x.shape[1], -1) for state in (hx, cx)]
        used = weights if has_biases else weights[:2]
        y, hy, cy = torch.lstm(
            x.flip(0) if reverse else x, states, used, has_biases, 1, 0, True, False, False
        )
        return [y.flip(0) if reverse else y, hy.reshape(hx.shape), cy.reshape(cx.shape)]

    return layer


def _onednn_rnn(input: Tensor, hx_: Tensor, cx_: Tensor, **others: Any) -> list[Tensor]:
    weights = [others[f"weight{number}"] for number in range(4)]
    return _run(_onednn_layer(**others), [input, hx_, cx_, *weights])


def _onednn_rnn_backward(input: Tensor, hx_: Tensor, cx_tmp: Tensor, **others: Any) -> tuple[Tensor, ...]:
    weights = [others[f"weight{number}"] for number in range(1, 5)]
    if not others["has_biases"]:  # it is given placeholders of another shape
        weights[2:] = [input.new_zeros(len(weights[0]))] * 2
    incoming = [others[name] for name in ("grad_output", "grad_hy", "grad_cy")]
    x, hx, cx, *of_weights = _gradients(_onednn_layer(**others), [input, hx_, cx_tmp, *weights], incoming)
    return x, *of_weights, hx, cx


FORMS: dict[str, Form] = {
    "_cudnn_rnn": _cudnn_rnn,
    "_cudnn_rnn_backward": _cudnn_rnn_backward,
    "mkldnn_rnn_layer": _onednn_rnn,
    "mkldnn_rnn_layer_backward": _onednn_rnn_backward,
}
