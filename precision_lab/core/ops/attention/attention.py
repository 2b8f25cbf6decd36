"""`attention`, and its result with the error split by cause."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import Any

import torch

from ...common.display import Displayed, counted, percent
from ...common.errors import optional_integer, require_choice
from ...common.memory import require_memory
from ...formats import FormatLike, get_format
from ...hardware import GPU, get_gpu
from ...kernels.mps import float64_device, in_float64
from ..casts.quantize import Quantized
from ..casts.scheme import Scheme
from ..casts.stats import StagedStats, added_error, amax, norm, relative
from ..matmul import has_bfloat16_cores
from .arguments import AttentionArguments, as_arguments
from .casting import Caster
from .passes import AttentionPass, attention_in_float64
from .products import Products
from .settings import BACKWARD, FORWARD, WHY_P_CLIPS, Attention, AttentionLike, get_attention

CAUSES = {
    "qk_error": "Q and K",
    "p_error": "P",
    "v_error": "V",
    "accumulation_error": "accumulation",
    "output_error": "the output",
}


class AttentionStats(StagedStats):
    """The error of attention, split into five causes as `StagedStats` describes.

    The causes take more passes, which run when the first of them is read.
    """

    def __init__(self, result: "AttentionResult") -> None:
        self._finite = slice(None) if math.isfinite(result.exact.sum()) else result.exact.isfinite().flatten()
        exact, got = self._finite_entries(result.exact), self._finite_entries(result.output)
        # The result keeps its statistics, so a reference back to it would keep its tensors alive in a cycle.
        self._result = copy.copy(result)
        self._exact_norm = norm(exact)
        self.rel_error = relative(norm(got - exact), self._exact_norm)
        self.max_error = relative(amax(got - exact), amax(exact))
        self.nonfinite_count = result.exact.numel() - int(got.isfinite().sum())

    def _finite_entries(self, x: torch.Tensor) -> torch.Tensor:
        """Returns x's entries where the exact result is finite, flat and in float64."""
        return in_float64(x).flatten()[self._finite]

    @cached_property
    def causes(self) -> dict[str, float]:
        """The five errors by name. Each is also an attribute."""
        stages = list(map(self._finite_entries, self._result.stages()))
        order = "qk_error", "v_error", "p_error", "accumulation_error", "output_error"
        errors = {}
        for name, before, after in zip(order, stages, stages[1:], strict=False):
            errors[name] = relative(added_error(before, after), self._exact_norm)
        return {name: errors[name] for name in CAUSES}

    @cached_property
    def p_clipped_fraction(self) -> float:
        """The share of the probabilities that their cast clipped. It takes another pass."""
        clipped = sum(p.stats.clipped_fraction * p.stats.count for p in self._result.probabilities())
        return clipped / (math.prod(self._result._arguments.scores_shape) or 1)

    def __getattr__(self, name: str) -> float:
        if name not in CAUSES:
            raise AttributeError(f"The statistics of attention have no {name!r}.")
        return self.causes[name]

    def _stage_rows(self) -> Iterator[tuple[str, str]]:
        yield from ((f"from {CAUSES[name]}", percent(error)) for name, error in self.causes.items())
        if self._result.settings.can_clip_p and self.p_clipped_fraction:
            yield "clipping", f"{percent(self.p_clipped_fraction)} of P is clipped: {WHY_P_CLIPS}"


class AttentionResult(Displayed):
    """The result of `attention`. `values` holds it in float32, and `settings` is the `Attention` used."""

    def __init__(
        self,
        arguments: AttentionArguments,
        settings: Attention,
        gpu: GPU | None,
        seed: int | None,
        in_bfloat16: bool,
    ) -> None:
        self._caster = Caster(settings, seed)
        if settings.drops_unseen_keys:
            k, v = self._caster.without_unseen(arguments.unseen_keys(), arguments.k, arguments.v)
            arguments = replace(arguments, k=k, v=v)
        self.settings, self.hardware, self._arguments = settings, gpu, arguments
        self._products = Products(self._caster, settings.core_programs(gpu), in_bfloat16)
        self.stored_inputs = self._caster.inputs(arguments.q, arguments.k, arguments.v)
        self.accumulator = AttentionPass(arguments, self._products, self.stored_inputs).forward()
        self.output, _ = self._caster.output(self.accumulator, torch.float32)
        self.values = self.output.reshape(arguments.shape).clone()

    @property
    def kernel(self) -> str:
        program, every = self._products.output_program, self.settings.promote_every or 0
        if narrow := [name for name, is_narrow in self._products.ran_in_bfloat16.items() if is_narrow]:
            other = "" if len(narrow) == 2 else ", and the other product in float32"
            return f"{' and '.join(narrow)} of the quantised values on bf16 tensor cores into float32{other}"
        if program is None:
            return "float32 products of the quantised values"
        return program.description + (
            f", promoted to fp32 every {every}" if every > self.settings.tile else ""
        )

    @cached_property
    def _arguments_for_float64(self) -> AttentionArguments:
        """The arguments, with the mask on a device that has float64."""
        arguments, device = self._arguments, float64_device(self._arguments.q)
        return replace(arguments, mask=None if arguments.mask is None else arguments.mask.to(device))

    @cached_property
    def exact(self) -> torch.Tensor:
        """The same attention in float64. It is computed when first read."""
        arguments = self._arguments_for_float64
        return attention_in_float64(arguments, arguments.q, arguments.k, arguments.v).reshape(arguments.shape)

    @cached_property
    def stats(self) -> AttentionStats:
        return AttentionStats(self)

    def probabilities(self) -> Iterator[Quantized]:
        """Yields P as it was cast, for a few queries at a time. Tiles that none of them sees are left out."""
        for _, p in AttentionPass(self._arguments, self._products, self.stored_inputs).stored_probabilities():
            if p.stored.quantized:
                yield p.stored.quantized

    def stages(self) -> list[torch.Tensor]:
        """Returns the exact result, and the result after rounding Q and K, V, P, the sum and the output.

        Each stage keeps the roundings of those before it.
        """
        arguments, device = self._arguments_for_float64, float64_device(self._arguments.q)
        q, k, v = (stored.values for stored in self.stored_inputs)
        with_qk, with_v = (attention_in_float64(arguments, q, k, values) for values in (arguments.v, v.mT))
        inputs = [stored._replace(values=stored.values.to(device)) for stored in self.stored_inputs]
        with_p = AttentionPass(arguments, Products(self._caster, None), inputs, torch.float64).forward()
        return [self.exact, with_qk, with_v, with_p, self.accumulator, self.output]

    def _title(self) -> str:
        *_, queries, keys = self._arguments.scores_shape
        return f"Attention of {counted(queries, 'query', 'queries')} over {counted(keys, 'key')}"

    def _rows(self) -> Iterator[tuple[str, str]]:
        for names, text in self.settings.setting_rows():
            forward = [name for name in names.split(", ") if name not in (*BACKWARD, "promoted")]
            if forward:
                yield ", ".join(forward), text
        yield "sums", f"emulated on {self.values.device}: {self.kernel}"
        yield from self.stats._rows()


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
    seed = optional_integer("seed", seed, 0)
    on_card = backend == "auto" and gpu is None and arguments.q.is_cuda
    return AttentionResult(arguments, settings, gpu, seed, on_card and has_bfloat16_cores(arguments.q.device))
