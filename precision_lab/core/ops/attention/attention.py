"""`attention`: its arguments, checked and run."""

from dataclasses import replace
from numbers import Real
from typing import Any

import torch

from ...common.errors import require_choice, require_integer
from ...common.memory import require_memory
from ...formats import FormatLike, get_format
from ...hardware import GPU, get_gpu
from ..casts.scheme import Scheme
from .arguments import as_arguments
from .products import has_bfloat16_cores
from .result import AttentionResult
from .settings import FORWARD, Attention, AttentionLike, get_attention


def _with_scaled_p(settings: Attention, p_scale: Any) -> Attention:
    """Returns the settings with P multiplied by `p_scale` before its cast, in place of its scale rule."""
    if not isinstance(p_scale, Real) or not 2.0**-126 <= float(p_scale) <= 2.0**126:
        raise ValueError(f"p_scale must be a positive number, not {p_scale!r}.")
    scheme = settings.p.scheme
    if scheme.scale == "function":
        raise ValueError("p_scale cannot be given to a function. Scale P inside it.")
    return replace(settings, p=Scheme(scheme.format, None, 1 / float(p_scale), scheme.rounding))


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    inputs: AttentionLike = "bf16",
    causal: bool = False,
    hardware: GPU | str | None = None,
    promote_every: int | None = None,
    *,
    mask: torch.Tensor | None = None,
    window: int | None = None,
    scale: float | None = None,
    scales: str | None = None,
    p_scale: float | None = None,
    smooth_k: bool | None = None,
    out: FormatLike | None = None,
    seed: int | None = None,
    backend: str = "auto",
) -> AttentionResult:
    """Returns softmax(q·kᵀ × scale)·v as flash attention computes it, with its error split by cause.

    Shapes, `mask`, `causal` and `scale` are as for `scaled_dot_product_attention`, and k and v may have
    fewer heads than q. With `window`, a query sees only the keys that are fewer than that many places away.

    `inputs` is one cast for Q, K, V and P, or an `Attention` with one for each. `scales`, `smooth_k`, `out`
    and `promote_every` replace its settings, and `p_scale` gives P a fixed factor before its cast.

    `hardware` keeps the running output in that GPU's accumulator. Without it, `backend="auto"` multiplies on
    a CUDA card's bf16 tensor cores whatever is exact in bf16, and "emulated" keeps IEEE float32 sums.
    The result is detached.

    >>> q, k, v = torch.zeros(1, 32), torch.zeros(1 << 15, 32), torch.ones(1 << 15, 1)
    >>> [attention(q, k, v, "e4m3", hardware="h100", promote_every=n).values.item() for n in (None, 128)]
    [0.5, 1.0]
    """
    require_choice("backend", backend, ("auto", "emulated"))
    changes: dict[str, Any] = {"scales": scales, "smooth_k": smooth_k, "promote_every": promote_every}
    changes["out"] = None if out is None else Scheme(get_format(out), scale=1.0)
    settings = replace(get_attention(inputs), **{name: x for name, x in changes.items() if x is not None})
    if p_scale is not None:
        settings = _with_scaled_p(settings, p_scale)
    if any(getattr(settings, name).has_state for name in FORWARD):
        raise ValueError("Delayed scaling needs the steps of a run. Give this Attention to a recipe instead.")
    if seed is not None and all(getattr(settings, name).scheme.rounding != "stochastic" for name in FORWARD):
        raise ValueError("A seed has no effect unless a cast has rounding='stochastic'.")
    arguments = as_arguments(q, k, v, mask, causal, window, scale)
    values = sum(x.numel() for x in (arguments.q, arguments.k, arguments.v))
    require_memory("This attention", 20 * values, arguments.q.device)
    # Copies, since the statistics are read later. A mask can be as large as the scores, and is not copied.
    copies = {name: getattr(arguments, name).detach().clone() for name in "qkv"}
    arguments = replace(arguments, mask=None if arguments.mask is None else arguments.mask.detach(), **copies)
    gpu = None if hardware is None else get_gpu(hardware)
    seed = None if seed is None else require_integer("seed", seed, 0)
    on_card = backend == "auto" and gpu is None and arguments.q.is_cuda
    return AttentionResult(arguments, settings, gpu, seed, on_card and has_bfloat16_cores(arguments.q.device))
