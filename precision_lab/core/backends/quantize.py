"""`quantize`, on the emulation or on Transformer Engine."""

import torch

from ..common.errors import Unsupported, require_choice
from ..ops.casts.custom import Custom, SchemeOrFunction, as_scheme
from ..ops.casts.quantize import Quantized, quantize_by_rule
from .dispatch import refusal
from .te.quantizers import store


def quantize(
    x: torch.Tensor, scheme: SchemeOrFunction, seed: int | None = None, backend: str = "auto"
) -> Quantized:
    """Returns x scaled, rounded and scaled back, with statistics from the same pass.

    `scheme` is a `Scheme`, a preset of `SCHEMES`, a format for a plain cast, or a function (see `Custom`).
    The scheme "fp8" is current scaling, with one scale from x's own amax, and is also accepted as
    "fp8_current". The recipe "fp8" differs: it is delayed scaling.

    Every step is one float32 operation, in Transformer Engine's order; float64 input is rounded
    to float32 first. A NaN stays NaN, is counted, and takes no part in any amax. The result is detached.

    `backend="te"` runs Transformer Engine's quantizer and measures what it stored. "auto" emulates.

    >>> q = quantize(torch.tensor([[1.0, 2.6, 896.0]]), "fp8")
    >>> q.scales.tolist(), q.elements.tolist(), q.values.tolist()
    ([[2.0]], [[0.5, 1.25, 448.0]], [[1.0, 2.5, 896.0]])
    """
    scheme = as_scheme(scheme)
    require_choice("backend", backend, ("auto", "emulated", "te"))
    if isinstance(scheme, Custom):
        if seed is not None or backend == "te":
            raise Unsupported(f"The function {scheme} runs as it is written, and takes no seed or backend.")
        return scheme.apply(x)
    if backend != "te":
        return quantize_by_rule(x, scheme, scheme.rule, seed)
    try:
        _, read_back = store(x, scheme, scheme.rule, seed)
    except Unsupported as reason:
        raise refusal(backend, reason) from None
    return read_back()
