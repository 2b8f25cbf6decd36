"""The result of `attention`, with its error split by cause."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import torch

from ...common.display import Displayed, counted, percent
from ...hardware import GPU
from ...kernels.mps import float64_device, in_float64
from ..casts.quantize import Quantized
from ..casts.stats import amax, decibels, error_with_decibels, norm, relative
from .arguments import AttentionArguments
from .casting import Caster
from .passes import AttentionPass, attention_in_float64
from .products import Products
from .settings import BACKWARD, WHY_P_CLIPS, Attention

CAUSES = {
    "qk_error": "Q and K",
    "p_error": "P",
    "v_error": "V",
    "accumulation_error": "accumulation",
    "output_error": "the output",
}


class AttentionStats(Displayed):
    """The error of attention, split by cause.

    Each error is a norm over ‖exact‖, where exact is float64 attention of the tensors as given.

    The five causes are differences that add up to the whole error as vectors, not as norms. They cover the
    entries where exact is finite, and take more passes, which run when the first of them is read.
    """

    def __init__(self, result: "AttentionResult") -> None:
        self._finite = slice(None) if math.isfinite(result.exact.sum()) else result.exact.isfinite().flatten()
        exact, got = self._finite_entries(result.exact), self._finite_entries(result.output)
        # The result keeps its statistics, so a reference back to it would keep its tensors alive in a cycle.
        self._result = copy.copy(result)
        self._exact_norm = norm(exact)
        self.rel_error = relative(norm(got - exact), self._exact_norm)
        self.max_error = relative(amax(got - exact), amax(exact))  # max |got − exact| / max |exact|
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
            errors[name] = relative(norm((after - before)[before.isfinite()]), self._exact_norm)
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

    @property
    def sqnr_db(self) -> float:
        return decibels(self.rel_error)

    def _title(self) -> str:
        return "Error against float64"

    def _rows(self) -> Iterator[tuple[str, str]]:
        yield "relative error", error_with_decibels(self.rel_error)
        yield from ((f"from {CAUSES[name]}", percent(error)) for name, error in self.causes.items())
        if self._result.settings.can_clip_p and self.p_clipped_fraction:
            yield "clipping", f"{percent(self.p_clipped_fraction)} of P is clipped: {WHY_P_CLIPS}"
        yield "largest error", f"{percent(self.max_error)} of the largest entry"
        if self.nonfinite_count:
            entries = counted(self.nonfinite_count, "entry is", "entries are")
            yield "not finite", f"{entries} NaN or infinite, or should be"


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
