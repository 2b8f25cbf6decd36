"""The forward and the backward pass, a band of queries at a time, so that memory is linear in the length."""

from collections.abc import Callable, Iterator

import torch
from torch.nn.functional import scaled_dot_product_attention

from ...kernels.mps import in_float64
from .arguments import AttentionArguments, Band
from .casting import BandScaling, Stored
from .products import (
    Probabilities,
    ProductOperand,
    Products,
    grouped_matmul,
    largest_magnitude,
    multiplied,
    summed_over_queries,
)
from .settings import TILE

KEPT_BANDS = 8  # from the pass that finds an amax to the one that casts. The others are computed twice.


def _through_softmax(dp: torch.Tensor, p: torch.Tensor) -> torch.Tensor:
    """Returns the gradient of the scores, from that of their softmax p, which it overwrites."""
    if dp.is_cuda:  # as torch's own kernel does it, with a pass less
        return dp.mul_(p).addcmul_(p, dp.sum(-1, keepdim=True), value=-1)
    return dp.sub_(torch.linalg.vecdot(dp, p)[..., None]).mul_(p)


class _InBands:
    """A tensor of the scores' shape that is computed a band at a time, and whose amax may be needed first."""

    def __init__(self, bands: list[Band], compute: Callable[[Band], torch.Tensor]) -> None:
        self._bands, self._compute = bands, compute
        self._kept: dict[int, torch.Tensor] = {}

    def _keeping(self, band: Band) -> torch.Tensor:
        x = self._compute(band)
        if len(self._kept) < KEPT_BANDS:
            self._kept[band.number] = x
        return x

    def amax(self) -> torch.Tensor:
        return largest_magnitude(map(self._keeping, self._bands))

    def __iter__(self) -> Iterator[tuple[Band, torch.Tensor]]:
        for band in self._bands:
            yield band, self._kept.pop(band.number) if band.number in self._kept else self._compute(band)


class AttentionPass:
    """One call of attention, computed from its inputs after their casts.

    With `dtype=torch.float64`, only the casts lose anything.
    """

    scaling_of_p: BandScaling  # `stored_probabilities` finds it

    def __init__(
        self,
        arguments: AttentionArguments,
        products: Products,
        inputs: list[Stored],
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.arguments, self._products, self._dtype = arguments, products, dtype
        self._bands = arguments.bands(products.settings.tile)
        self._q, self._k, self._v = products.sides(*(x._replace(values=x.values.to(dtype)) for x in inputs))

    def _probabilities(self, band: Band) -> torch.Tensor:
        q, k = self._q.rows(band.of_queries), self._k.rows(band.of_keys)
        return self.arguments.probabilities(self._products.scores(q, k, self.arguments.scale), band)

    def _values(self, band: Band) -> ProductOperand:
        """Returns the transpose of the values that a band sees."""
        v = self._v.rows((band.batch, band.heads))
        return v.terms(band.keys.start, band.keys.stop, self._products.output_program)

    def _count(self, x: torch.Tensor) -> int:
        """Returns how many scores a band's x stands for, with the keys that it leaves out."""
        return x.shape[:-1].numel() * self.arguments.k.shape[-2]

    def stored_probabilities(self) -> Iterator[tuple[Band, Probabilities]]:
        """Yields each band, with its probabilities after dropout and their cast."""
        weights = _InBands(self._bands, lambda band: self.arguments.dropped(self._probabilities(band), band))
        self.scaling_of_p = self._products.scaling_of_p(weights.amax)
        for band, x in weights:
            yield band, self._products.stored_p(x, self.scaling_of_p, band.number, self._count(x))

    def forward(self) -> torch.Tensor:
        """Returns the accumulator, before the output's cast."""
        q = self._q.values
        result = q.new_zeros(*q.shape[:-1], self._v.values.shape[-2])
        for band, p in self.stored_probabilities():
            result[band.of_queries] = self._products.output(
                p, self._values(band), band.keys.start, self._dtype
            )
        return result

    def gradients(
        self, do: Stored, scaling_of_p: BandScaling, output: torch.Tensor | None, dmask: torch.Tensor | None
    ) -> list[torch.Tensor]:
        """Returns the gradients of Q, K and V, given the forward pass's scaling of P.

        cuDNN takes each row's Σ P·dP from its stored `output`. The gradient of the mask is added to `dmask`.
        """
        arguments, products, caster = self.arguments, self._products, self._products.caster
        dy = products.operand(do)
        dq, dk, dv = (
            torch.zeros_like(x, dtype=torch.float32) for x in (self._q.values, self._k.values, arguments.v)
        )
        row_sums = None if output is None else torch.linalg.vecdot(dy.values, output)[..., None]
        # cuDNN casts the gradient of Q·Kᵀ, and FlashAttention that of the scaled and masked scores.
        is_cudnn = caster.settings.is_cudnn
        before, after = (arguments.scale, 1.0) if is_cudnn and arguments.scale else (1.0, arguments.scale)
        added_to_dv: set[int] = set()

        def score_gradient(band: Band) -> torch.Tensor:
            probabilities, rows = self._probabilities(band), dy.rows(band.of_queries)
            dp = arguments.dropped(multiplied(grouped_matmul, rows, self._values(band), before), band)
            if row_sums is None:
                ds = _through_softmax(dp, probabilities)
            else:
                ds = dp.sub_(row_sums[band.of_queries], alpha=before).mul_(probabilities)
            if band.number not in added_to_dv:  # now, so that P is not computed again for it
                added_to_dv.add(band.number)
                p = products.p_for_backward(arguments.dropped(probabilities, band), scaling_of_p, band.number)
                dv[band.of_keys].add_(multiplied(summed_over_queries, p, rows))
            return ds

        score_gradients = _InBands(self._bands, score_gradient)
        scaling = caster.scaling_in_bands("ds", score_gradients.amax)
        for band, exact in score_gradients:
            ds = caster.store("ds", exact, scaling, band.number, self._count(exact))
            if dmask is not None:
                part = band.of_scores(dmask)
                part += (exact / before if is_cudnn else ds.values).sum_to_size(part.shape)
            q = self._q.rows(band.of_queries)
            dk[band.of_keys].add_(multiplied(summed_over_queries, products.operand(ds), q))
            dq[band.of_queries] = products.query_gradient(exact, ds, self._k.rows(band.of_keys))
        return [dq.mul_(after), dk.mul_(after), dv]


def attention_in_float64(
    arguments: AttentionArguments, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> torch.Tensor:
    """Returns the attention of these tensors in float64, with no cast."""
    q, k, v = map(in_float64, (q, k, v))
    is_plain = arguments.mask is None and arguments.window is None and q.shape[-1] == v.shape[-1]
    # Here torch has a fused kernel, with linear memory. Over a few keys, it gives zeros for a row of NaN.
    if is_plain and q.is_cpu and q.numel() and k.numel() and (q.sum() + k.sum()).isfinite():
        groups = q.shape[1:3]
        q, k, v = (x.flatten(1, 2).contiguous() for x in (q, k, v))
        fused = scaled_dot_product_attention(
            q, k, v, None, 0, arguments.causal, scale=arguments.scale, enable_gqa=True
        )
        return fused.unflatten(1, groups)
    result = q.new_zeros(*q.shape[:-1], v.shape[-1])
    for band in arguments.bands(TILE):
        scores = grouped_matmul(q[band.of_queries], k[band.of_keys].mT).mul_(arguments.scale)
        result[band.of_queries] = grouped_matmul(arguments.probabilities(scores, band), v[band.of_keys])
    return result
