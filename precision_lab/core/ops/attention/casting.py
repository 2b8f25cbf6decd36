"""The casts of one call of attention."""

import secrets
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from ... import kernels
from ...formats import FP32, Format
from ...kernels import choosing
from ...kernels.layout import BlockScales
from ...kernels.maths import arithmetic
from ..casts.cast import rounded
from ..casts.delayed import Delayed, Quantizer, Scaling
from ..casts.quantize import Quantized, quantize_by_rule
from ..casts.scheme import Scheme
from ..casts.user_function import OUTSIDE_A_RUN
from ..products.contraction import Factor
from .settings import FORWARD, NO_CAST, Attention, has_one_scale


class BandScaling(NamedTuple):
    """How each band of a tensor is scaled."""

    scheme: Scheme
    rule: kernels.ScaleRule
    given: BlockScales | None = None  # the whole tensor's scales, where they are on a GPU


class Stored(NamedTuple):
    """Matrices as a product reads them, with the reduction last."""

    values: torch.Tensor  # dequantised, with any rotation undone
    quantized: Quantized | None = None  # None where nothing is cast. Its rows may be padded.


class Caster:
    """Casts attention's tensors. A subclass supplies scales from a history, and keeps the statistics.

    `held` is the dtype that the tensors have on their way in and out.
    """

    context = OUTSIDE_A_RUN

    def __init__(self, settings: Attention, seed: int | None = None, held: Format = FP32) -> None:
        self.settings, self.held = settings, held
        self.seed = secrets.randbits(63) if seed is None else seed
        self._scalings: dict[str, Scaling] = {}  # of the forward pass, which a backward pass repeats

    def delayed_scaling(self, name: str, delayed: Delayed, x: torch.Tensor) -> Scaling:
        """Returns the scaling of a tensor under delayed scaling. With no history, x's own amax sets it."""
        return delayed.scaling_from(x)

    def record(self, name: str, factor: Factor, count: int, amax: torch.Tensor | None = None) -> None:
        """Lets a subclass keep the statistics of a cast.

        `count` is the number of values that the factor stands for, masked ones included. If `amax` is given,
        it enters a history in place of the factor's own.
        """

    def cached(self, name: str, x: torch.Tensor) -> torch.Tensor:
        """Returns K or V as a KV cache would give it back. A subclass may quantise it."""
        return x

    def _rounded(self, x: torch.Tensor) -> torch.Tensor:
        """Returns x rounded to the `held` format."""
        return rounded(x, self.held)

    def _scaling(self, tensor: str, x: torch.Tensor) -> Scaling:
        quantizer, name = getattr(self.settings, tensor), self.settings.name_of_scale(tensor)
        if not isinstance(quantizer, Delayed):
            return quantizer.scheme, quantizer.rule
        if tensor not in FORWARD:
            return self.delayed_scaling(name, quantizer, x)
        if name not in self._scalings:
            self._scalings[name] = self.delayed_scaling(name, quantizer, x)
        return self._scalings[name]

    def scaling_in_bands(self, tensor: str, amax: Callable[[], torch.Tensor]) -> BandScaling:
        """Returns the scaling of a tensor that only exists a band at a time.

        If the whole tensor has one scale, and no history gives it, `amax` is called to fix it beforehand.
        """
        quantizer: Quantizer = getattr(self.settings, tensor)
        if not has_one_scale(quantizer):
            return BandScaling(quantizer.scheme, quantizer.rule)
        # Only a margin makes a delayed scaling read the tensor. Without one it has a scale, or gives a rule.
        reads_amax = isinstance(quantizer, Delayed) and quantizer.margin
        scheme, rule = self._scaling(tensor, amax().float().reshape(1) if reads_amax else torch.empty(0))
        if rule.kind == arithmetic.FIXED:
            return BandScaling(scheme, rule)
        largest = amax()
        largest = (largest if largest.is_cuda else largest.cpu()).float().reshape(1, 1)
        grids = scheme.grid, kernels.scale_grid(rule)
        encode, decode = choosing.on_tensors.derive_scales(largest, largest, rule, *grids)
        if largest.is_cuda:  # as floats, they would have to wait for the GPU
            return BandScaling(scheme, rule, BlockScales(decode, encode))
        return BandScaling(scheme, kernels.ScaleRule(arithmetic.FIXED, float(decode), float(encode)))

    def store(
        self,
        tensor: str,
        x: torch.Tensor,
        scaling: BandScaling | None = None,
        band: int = 0,
        count: int = 0,
        amax: torch.Tensor | None = None,
    ) -> Stored:
        """Returns x under the cast of the named tensor. No block reaches from one matrix into the next."""
        if getattr(self.settings, tensor) == NO_CAST or not x.numel():
            return Stored(x)
        scheme, rule, given = scaling or BandScaling(*self._scaling(tensor, x))
        rows = x.shape[-2]
        together = rows * x.shape[2] if tensor == "q" and self.settings.scales == "kv_head" else rows
        scheme = self.settings.scheme_in_a_head(tensor, scheme, together)
        padding = -together % scheme.block[0] if scheme.block else 0
        seed = None
        if scheme.rounding == "stochastic":
            seed = zlib.crc32(f"{tensor} {band}".encode()) + (self.seed << 32)
        is_flipped = scheme.block is None and scheme.commutes_with_transpose and x.stride(-1) != 1
        if is_flipped:  # one scale serves either way round, so V is cast as it lies
            x = x.mT
        read_back = None if given is None else partial(quantize_by_rule, x, scheme, rule, seed, given)
        padded = pad(x, (0, 0, 0, padding)) if padding else x
        factor = Factor(padded, scheme, rule, seed, read_back, context=self.context)
        self.record(self.settings.name_of_scale(tensor), factor, count or x.numel(), amax)
        quantized = (factor.transposed() if is_flipped else factor).quantized
        return Stored(quantized.restored[..., :rows, :], quantized)

    def store_together(self, tensor: str, tensors: list[torch.Tensor]) -> list[Stored]:
        """Returns several tensors cast under one scale."""
        whole = self.store(tensor, torch.cat([x.float().flatten() for x in tensors])[None])

        def parts(x: torch.Tensor) -> list[torch.Tensor]:
            pieces = x[0].split([original.numel() for original in tensors])
            return [piece.view(original.shape) for piece, original in zip(pieces, tensors, strict=True)]

        if (q := whole.quantized) is None:
            return list(map(Stored, parts(whole.values)))
        return [
            Stored(values, replace(q, values=values, compact_elements=elements))
            for values, elements in zip(parts(whole.values), parts(q.compact_elements), strict=True)
        ]

    def without_unseen(
        self, unseen: torch.Tensor | None, k: torch.Tensor, v: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns K and V with values that set no scale in place of the `unseen` keys."""
        if unseen is None:
            return k, v
        unseen = unseen & ~unseen.all(-2, keepdim=True)  # with no key left, there is no scale to protect
        k, v = k.masked_fill(unseen, 0), v.masked_fill(unseen, 0)
        if self.settings.smooth_k:
            mean = k.detach().float().sum(-2, keepdim=True) / (~unseen).sum(-2, keepdim=True)
            k = torch.where(unseen, mean.to(k.dtype), k)
        return k, v

    def inputs(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> list[Stored]:
        """Returns Q, K and the transpose of V after their casts, in float32."""
        q, k, v = map(self._rounded, (q, k, v))
        k, v = self.cached("k", k), self.cached("v", v)
        if self.settings.smooth_k:  # it moves all the scores of a query alike, which the softmax ignores
            k = k.float() - k.float().mean(-2, keepdim=True)
        if self.settings.scales == "qkv":
            stored = self.store_together("q", [q, k, v.mT])
        else:
            stored = [self.store(name, x) for name, x in zip("qkv", (q, k, v.mT), strict=True)]
        return [operand._replace(values=operand.values.float()) for operand in stored]

    def output(
        self, accumulator: torch.Tensor, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns the output in this dtype, and also as cuDNN's backward pass reads it, if that is to run."""
        stored = self.store("out", accumulator).values
        output = self._rounded(stored).to(dtype)
        if not self.settings.is_cudnn:
            return output, None
        return output, (output if self.settings.out == NO_CAST else stored).to(torch.float32, copy=True)

    def output_gradient(self, do: torch.Tensor) -> Stored:
        stored = self.store("do", self._rounded(do))
        return stored._replace(values=stored.values.float())

    def input_gradients(self, gradients: list[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the gradients of Q, K and V after their casts."""
        if has_one_scale(self.settings.dqkv) and self.settings.scales == "qkv":
            stored = self.store_together("dqkv", gradients)
        else:
            stored = [self.store("dqkv", x) for x in gradients]
        return [self._rounded(gradient.values) for gradient in stored]
