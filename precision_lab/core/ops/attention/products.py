"""Attention's two products, for one band of queries."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from ... import kernels
from ...kernels.layout import KeyTiles, Operand
from ..casts.cast import cast
from ..matmul import bf16_matmul, fp32_matmul
from ..products.tensor_core import CoreProgram, operand, row_scales
from .casting import BandScaling, Caster, Stored
from .settings import NO_CAST, CorePrograms

SMALLEST_MAXIMUM = 2.0**-100  # stands for the maximum of the tiles that a row does not see
EVERYTHING = (slice(None),) * 4


class ProductOperand(NamedTuple):
    """One operand of a product, with the reduction last."""

    values: torch.Tensor
    core: Operand | None = None  # as a tensor core reads it
    outer: torch.Tensor | None = None  # for each row, the scale that is applied after the sum
    narrow: torch.Tensor | None = None  # the same matrices in bfloat16, for the card's own tensor cores
    scale: torch.Tensor | None = None  # the scalar that `narrow` leaves out

    @staticmethod
    def of(stored: Stored, program: CoreProgram | None, position: int) -> "ProductOperand":
        """Returns the operand of stored matrices. `position` is 0 on a product's left and 1 on its right."""
        values, q = stored
        if program is None or q is None:
            return ProductOperand(values)
        rows, is_blocked = values.shape[-2], program.blocked[position]
        outer: Any = 1.0
        if q.scheme.scale_format:  # as a float, it would have to wait for a GPU
            outer = q.in_bfloat16()[1] if values.is_cuda and q.scheme.fits_bfloat16 else q.tensor_scale
        if q.scheme.row_scaled:
            outer = outer.reshape(*q.values.shape[:-1], 1)
        if not is_blocked:
            outer = outer * (q.scales if q.scales.numel() == 1 else row_scales(q))
        outer = (outer * values.new_ones(*q.values.shape[:-1], 1, dtype=torch.float32))[..., :rows, :]
        whole = ProductOperand(
            values, operand(q.compact_elements, q.scheme, lambda: q, is_blocked, program), outer
        )
        return whole.rows((*EVERYTHING[:3], slice(rows)))

    def viewed(self, view: Callable[[torch.Tensor], torch.Tensor]) -> "ProductOperand":
        """Returns a view of the matrices, for a product that is not on emulated tensor cores."""
        narrow = None if self.narrow is None else view(self.narrow)
        return ProductOperand(view(self.values), narrow=narrow, scale=self.scale)

    def rows(self, index: tuple[slice, ...]) -> "ProductOperand":
        """Returns the part at this index, which leaves the reduction whole."""
        if self.core is None or self.outer is None:
            return self.viewed(lambda x: x[index])
        return ProductOperand(self.values[index], self.core.mapped(lambda x: x[index]), self.outer[index])

    def terms(self, start: int, stop: int, program: CoreProgram | None) -> "ProductOperand":
        """Returns a part of the reduction. `start` must be the start of a block."""
        if self.core is None or program is None:
            return self.viewed(lambda x: x[..., start:stop])
        core = self.core.terms(start, stop, program.step.scale_length)
        return ProductOperand(self.values[..., start:stop], core, self.outer)


def _matmul(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Returns left @ right for equal batches. Tensor cores multiply bfloat16 into float32."""
    if left.dtype != torch.bfloat16:
        return fp32_matmul(left, right.to(left.dtype))
    return bf16_matmul(left.flatten(0, -3), right.flatten(0, -3)).unflatten(0, left.shape[:-2])


def grouped_matmul(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Returns left @ right, where the query heads of a group share `right`, which is not copied for them."""
    return _matmul(left.flatten(2, 3), right.squeeze(2)).unflatten(2, left.shape[2:4])


def summed_over_queries(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Returns leftᵀ @ right, added up over the query heads of a group."""
    return _matmul(left.flatten(2, 3).mT, right.flatten(2, 3)).unsqueeze(2)


def multiplied(
    product: Callable[..., torch.Tensor],
    left: ProductOperand,
    right: ProductOperand,
    factor: float = 1.0,
) -> torch.Tensor:
    """Returns factor × product(left, right), from their `narrow` forms if both have one."""
    scales: list[Any] = [] if factor == 1 else [factor]
    if left.narrow is None or right.narrow is None:
        total = product(left.values, right.values)
    else:
        total = product(left.narrow, right.narrow)
        scales += [side.scale for side in (left, right) if side.scale is not None]
    return total.mul_(math.prod(scales[1:], start=scales[0])) if scales else total


def row_amaxes(x: torch.Tensor) -> torch.Tensor:
    """Returns the largest magnitude of each row, or NaN if it has one."""
    if x.is_cuda:  # one pass, which on the CPU is slower than two
        return torch.linalg.vector_norm(x, math.inf, -1)
    return torch.maximum(x.amax(-1), -x.amin(-1))


def largest_magnitude(parts: Iterable[torch.Tensor]) -> torch.Tensor:
    """Returns the amax of all the parts as a tensor. It skips NaN, as the kernels do.

    To read each part only once, a GPU skips the whole row of a NaN. A softmax leaves nothing finite there.
    """
    amaxes = [row_amaxes(x) if x.is_cuda else x.abs().nan_to_num_(0, torch.inf).amax() for x in parts]
    if not amaxes:
        return torch.zeros(())
    return torch.cat([x.flatten() for x in amaxes]).nan_to_num_(0, torch.inf).amax()


def _scaled_back(total: torch.Tensor, left: ProductOperand, right: ProductOperand) -> torch.Tensor:
    assert left.outer is not None and right.outer is not None
    return total.mul_(left.outer).mul_(right.outer.mT)


class Probabilities(NamedTuple):
    """A band's probabilities after their cast, as the second product reads them."""

    stored: Stored
    maxima: torch.Tensor | None  # what each tile of a row was divided by


class Products:
    """Attention's two products: Q with K, and P with V.

    With `programs` they run as on that GPU's tensor cores. With `in_bfloat16`, the card's own tensor cores
    multiply operands that are exact in bfloat16. The rest runs in the dtype of the left operand.
    """

    def __init__(self, caster: Caster, programs: CorePrograms | None, in_bfloat16: bool = False) -> None:
        self.caster, self.settings, self._in_bfloat16 = caster, caster.settings, in_bfloat16
        self.scores_program = programs.scores if programs else None
        self.output_program = programs.output if programs else None
        self.ran_in_bfloat16: dict[str, bool] = {}  # for each product that was not on emulated tensor cores

    def operand(
        self, stored: Stored, program: CoreProgram | None = None, position: int = 0
    ) -> ProductOperand:
        """Returns stored matrices as an operand. `position` is 0 on a program's left and 1 on its right."""
        values, q = stored
        if not self._in_bfloat16 or q is None or not q.scheme.fits_bfloat16 or q.scheme.hadamard:
            return ProductOperand.of(stored, program, position)
        narrow, scale = q.in_bfloat16()
        return ProductOperand(values, narrow=narrow[..., : values.shape[-2], :], scale=scale)

    def sides(self, q: Stored, k: Stored, v: Stored) -> tuple[ProductOperand, ProductOperand, ProductOperand]:
        """Returns Q, K and the transpose of V as operands of their products."""
        scores, output = self.scores_program, self.output_program
        return self.operand(q, scores, 0), self.operand(k, scores, 1), self.operand(v, output, 1)

    def scores(self, q: ProductOperand, k: ProductOperand, factor: float = 1.0) -> torch.Tensor:
        """Returns factor × Q·Kᵀ."""
        program = self.scores_program
        if program is None or q.core is None or k.core is None:
            self.ran_in_bfloat16["Q·Kᵀ"] = q.narrow is not None and k.narrow is not None
            return multiplied(grouped_matmul, q, k.viewed(lambda x: x.mT), factor=factor)
        total = q.values.new_zeros(*q.values.shape[:-1], k.values.shape[-2], dtype=torch.float32)
        a, b = q.core.contiguous(), k.core.contiguous()
        total = kernels.tensor_core_product(a, b, total, program.step, program.grid)
        return _scaled_back(total, q, k).mul_(factor)

    def scaling_of_p(self, amax: Callable[[], torch.Tensor]) -> BandScaling:
        """Returns P's scaling. `amax` gives that of the normalised P, which FlashAttention has no use for."""
        is_read = self.settings.normalize_p or self.settings.is_cudnn
        return self.caster.scaling_in_bands("p", amax if is_read else lambda: torch.ones(()))

    def _tiles(self, x: torch.Tensor) -> torch.Tensor:
        tile = min(self.settings.tile, x.shape[-1])
        padding = -x.shape[-1] % tile
        return (pad(x, (0, padding)) if padding else x).unflatten(-1, (-1, tile))

    def stored_p(
        self, weights: torch.Tensor, scaling: BandScaling, band: int = 0, count: int = 0
    ) -> Probabilities:
        """Returns a band's probabilities, cast as an online softmax would. It may overwrite `weights`.

        An online softmax casts exp(score − the row's largest score so far), which is the probability over the
        largest probability so far. FlashAttention goes from the last tile to the first, and cuDNN forwards.
        """
        if self.settings.normalize_p or self.settings.p == NO_CAST:
            return Probabilities(self.caster.store("p", weights, scaling, band, count), None)
        tiles = self._tiles(weights)
        amaxes, is_cudnn = row_amaxes(tiles), self.settings.is_cudnn
        maxima = amaxes.cummax(-1).values if is_cudnn else amaxes.flip(-1).cummax(-1).values.flip(-1)
        maxima.clamp_(min=SMALLEST_MAXIMUM)
        relative = tiles.div_(maxima[..., None]).flatten(-2)[..., : weights.shape[-1]]
        recorded = largest_magnitude([amaxes]) if is_cudnn and self.settings.p.has_state else None
        return Probabilities(self.caster.store("p", relative, scaling, band, count, recorded), maxima)

    def p_for_backward(self, weights: torch.Tensor, scaling: BandScaling, band: int = 0) -> ProductOperand:
        """Returns the probabilities that V's gradient is computed from. It may overwrite `weights`."""
        if self.settings.is_cudnn:  # which knows each row's sum by now, and keeps the forward pass's scale
            return self.operand(self.caster.store("p", weights, scaling, band))
        return self.weights_of(self.stored_p(weights, scaling, band), weights.dtype)

    def query_gradient(self, exact: torch.Tensor, ds: Stored, k: ProductOperand) -> torch.Tensor:
        """Returns the scores' gradient times K. `ds` is that gradient's cast, and `exact` may be overwritten.

        For this product alone, cuDNN rounds the scaled gradient to float16 on its way to FP8.
        """
        operand, stored = self.operand(ds), ds.quantized
        if not self.settings.is_cudnn or stored is None or stored.scheme.format.bits > 8:
            return multiplied(grouped_matmul, operand, k)
        scale, scheme = stored.scales[0, 0], stored.scheme
        elements = cast(exact.div_(scale).half(), scheme.format, saturate=scheme.saturate)
        is_narrow = operand.narrow is not None and k.narrow is not None
        left = (
            ProductOperand(elements, narrow=elements.bfloat16())
            if is_narrow
            else ProductOperand(elements.float())
        )
        return multiplied(grouped_matmul, left, k).mul_(scale)

    def weights_of(self, p: Probabilities, dtype: torch.dtype) -> ProductOperand:
        """Returns the probabilities that the stored ones stand for. It may overwrite the stored ones."""
        values = p.stored.values.to(dtype)
        if p.maxima is None:
            return self.operand(p.stored._replace(values=values))
        return ProductOperand(
            self._tiles(values).mul_(p.maxima[..., None]).flatten(-2)[..., : values.shape[-1]]
        )

    def _weighted_tiles(self, p: torch.Tensor, v: torch.Tensor, maxima: torch.Tensor) -> torch.Tensor:
        """Returns the sum of each tile's P·V times its maximum, which would not leave P exact in bfloat16."""
        left, right = (self._tiles(x.flatten(2, 3)).transpose(2, 3) for x in (p, v))
        parts = _matmul(left, right.mT).mul_(maxima.flatten(2, 3).mT[..., None])
        return parts.sum(2).unflatten(2, p.shape[2:4])

    def output(self, p: Probabilities, v: ProductOperand, first_key: int, dtype: torch.dtype) -> torch.Tensor:
        """Returns the accumulator of P times V. `v` is the transpose of the values, from `first_key` on."""
        program, tile = self.output_program, self.settings.tile
        left = self.operand(p.stored, program, 0)
        if program is None or left.core is None or v.core is None:
            # With more channels than a tile has keys, the tiles' products would outgrow the scores.
            is_small = p.maxima is None or v.values.shape[-2] <= tile
            self.ran_in_bfloat16["P·V"] = is_small and left.narrow is not None and v.narrow is not None
            if not self.ran_in_bfloat16["P·V"]:
                return grouped_matmul(self.weights_of(p, dtype).values, v.values.mT)
            if p.maxima is None:
                return multiplied(grouped_matmul, left, v.viewed(lambda x: x.mT))
            return multiplied(partial(self._weighted_tiles, maxima=p.maxima), left, v)
        tiles = KeyTiles(tile, first_key, self.settings.promote_every or 0, self.settings.is_cudnn)
        maxima = p.maxima if p.maxima is None or tiles.forwards else p.maxima.flip(-1)  # in the order of work
        rescales = None if maxima is None else (maxima[..., :-1] / maxima[..., 1:]).contiguous()
        a, b = left.core.contiguous(), v.core.contiguous()
        total = kernels.tiled_product(a, b, program.step, program.grid, tiles, rescales)
        total = _scaled_back(total, left, v)
        return total if maxima is None else total.mul_(maxima[..., -1:])
