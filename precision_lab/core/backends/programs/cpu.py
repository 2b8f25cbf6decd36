"""A product on the CPU: a float32 matmul of the quantised values."""

from itertools import compress
from typing import Any

import numpy as np
import torch

from ...common.memory import require_memory
from ...common.torch_private import dispatch_mode
from ...formats import FP32
from ...kernels import drivers
from ...kernels.allocation import allocator
from ...kernels.grids import BF16_GRID, E4M3_GRID, GIVEN_RULE
from ...kernels.jobs import NO_KEYS, SCALE, CastInputs, Stack
from ...ops.casts.quantize import choose_scales
from ...ops.matmul import fp32_matmul, fp32_matmuls
from ...ops.products.contraction import IN_FLOAT32, Contraction, Factor
from .request import Ragged, Request, dense_target, is_transposed, job_for, readable
from .weight_cache import KnownScales

FEW_TOKENS = 8  # up to this many rows are multiplied as the weight is read; beyond that, torch is faster
SMALLEST_WEIGHT = 1 << 14  # values in a matrix that is worth that, or a place in the cache
NO_SCALES, NO_FINGERPRINTS = (0, 0, 0, 0, 0), (0, 0)


def _is_large(factor: Factor) -> bool:
    """Returns whether the loops of a weight take the factor's matrices. A dispatch mode cannot see them."""
    x = factor.tensor
    is_dense = x.dim() == 3 or x.is_contiguous() or x.mT.is_contiguous()
    return x.is_cpu and x.shape[-2:].numel() >= SMALLEST_WEIGHT and is_dense and dispatch_mode() is None


def _few_tokens(right: Factor) -> int:
    """Returns the most rows that are multiplied as this factor is read."""
    return FEW_TOKENS if _is_large(right) and right.scheme.format.bits < 32 else 0


def product_of_values(contraction: Contraction) -> torch.Tensor:
    """Returns the product of the factors' quantised values, added in the same order as a program adds it."""
    left, right = (quantized.values for quantized in contraction.quantized)
    if not (left.dim() == right.dim() == 2 and 0 < len(left) <= _few_tokens(contraction.right)):
        return fp32_matmul(left, right.mT)
    transposed = is_transposed(right, None)
    left, right, out = left.contiguous(), readable(right, transposed), left.new_empty(len(left), len(right))
    rows, columns = right.shape[::-1] if transposed else right.shape
    stack = Stack(rows, columns, 1, False, transposed, -1, -1)
    addresses = 0, 4, right.data_ptr(), *[0] * 11
    reading = 1, left.data_ptr(), out.data_ptr(), len(left), FEW_TOKENS, *NO_FINGERPRINTS
    drivers.load("cpu.weights").read_weights(
        right.numel(), addresses, reading, 1.0, stack, GIVEN_RULE, E4M3_GRID
    )
    return out


class CPUCast:
    """Casts operands of one shape to their float32 values."""

    def __init__(self, factor: Factor, ragged: Ragged = None, matrices: int = 1) -> None:
        x, self._scheme = factor.tensor, factor.scheme
        self.job = job = job_for(x, factor.scheme, factor.rule, ragged, matrices)
        self.work, layout = x.numel(), dense_target(x.shape, job.stack.is_transposed, torch.float32)
        self.new_values = allocator(x.device, *layout[:3])
        self._new_rotated = allocator(x.device, *layout[:2], torch.bfloat16)
        self._converts = readable(x, job.stack.is_transposed) is not x
        self._element_size = 2 if job.grid.eps >= BF16_GRID.eps else 4
        self.settings = job.stack, GIVEN_RULE if factor.scheme.chooses_scales_first else job.rule, job.grid

    def source(self, x: torch.Tensor, inputs: CastInputs) -> tuple[torch.Tensor, Any, Any]:
        """Returns the tensor that the loops read, and its `Addresses` before and after that of the values."""
        job, ends = self.job, 0 if inputs.ends is None else inputs.ends.data_ptr()
        if self._converts:
            x = readable(x, job.stack.is_transposed)
        address = x.data_ptr()
        if job.rotation is not None:
            rotated = self._new_rotated()
            settings = ends, job.stack, job.rotation.data_ptr(), BF16_GRID
            drivers.load("cpu.rotation").rotate_stack(
                self.work, (address, x.itemsize), rotated.data_ptr(), *settings
            )
            x, address = rotated, rotated.data_ptr()
        totals, *history = map(torch.Tensor.data_ptr, (inputs.totals, *(inputs.history or ())))
        return x, (address, x.itemsize), (0, self._element_size, totals, ends, *(history or (0, 0)))

    def quantize(
        self, source: Any, values: int, inputs: CastInputs, known: KnownScales | None = None
    ) -> None:
        """Writes the values of a `source` to this address, or nowhere if that is 0."""
        (x, before, after), job = source, self.job
        if self.settings[1] is GIVEN_RULE:
            chosen, known = choose_scales(x, self._scheme, job.rule), known or KnownScales(job.stack, 0)
            known.keep(chosen.as_stored(job.stack.is_transposed))
            second_level: Any = chosen.outers if self._scheme.row_scaled else 1
            inputs.totals[0, SCALE] = (chosen.decodes * second_level).max()
        scales, outer = (known.addresses, known.outer) if known else (NO_SCALES, 1.0)
        addresses, keys = (*before, values, *after, *scales), NO_KEYS if inputs.keys is None else inputs.keys
        drivers.load("cpu.quantize").quantize_stack(
            self.work, addresses, outer, keys, *self.settings, job.scale_grid
        )


class CPUProgram:
    """A `Program` whose right operand is read only once if it has few tokens and its scales are known."""

    backend, kernel, why_emulated = "emulated", IN_FLOAT32, ""
    left_form: object
    kept_form: object

    def __init__(self, request: Request) -> None:
        contraction, (left, right), shape = request.contraction, request.contraction.factors, request.shape
        values = left.tensor.numel() + right.tensor.numel()
        require_memory("This product", 4 * values + 8 * int(np.prod(shape)))
        self._left, self._right = (
            CPUCast(factor, ragged, request.experts or 1)
            for factor, ragged in zip(contraction.factors, request.ragged, strict=True)
        )
        self._ragged, self._tokens, self._dtype = request.ragged[0], len(left.tensor), request.dtype
        self._few_tokens = 0 if self._ragged == 1 else _few_tokens(right)
        self._is_thin = self._tokens <= self._few_tokens
        self._rounds_to = None if contraction.out == FP32 else contraction.out.dtype
        by_columns = request.by_columns and request.dtype == torch.float32 and not self._is_thin
        self._new_total = allocator(contraction.device, *dense_target(shape, by_columns, torch.float32)[:3])
        self._new_result = allocator(
            contraction.device, *dense_target(shape, request.by_columns, request.dtype)[:3]
        )
        self._cache_key = self._key_in_cache(right)
        self.left_form = self.kept_form = (
            (left.scheme, left.rule) if left.scheme.commutes_with_transpose else None
        )

    def _key_in_cache(self, right: Factor) -> tuple[Any, ...] | None:
        """Returns what a weight's scales depend on besides its values, or None if they cannot be kept."""
        scheme, job, x = right.scheme, self._right.job, right.tensor
        # A scale function may read anything, so it may not give the same scales again.
        is_repeatable = scheme.rounding != "stochastic" and not scheme.hadamard and not callable(scheme.scale)
        fits_fingerprint = (
            x.dtype in (torch.float32, torch.bfloat16) and job.stack.columns * x.itemsize % 8 == 0
        )
        if not is_repeatable or not fits_fingerprint or not _is_large(right):
            return None
        if scheme.chooses_scales_first:
            return job.stack, x.itemsize, 3 if scheme.zero_point or scheme.row_scaled else 2, repr(scheme)
        # With square blocks, or one scale, fprop and dgrad share an entry.
        return job.stack._replace(is_transposed=False), x.itemsize, 2, job.rule, job.grid

    def __call__(
        self,
        left: torch.Tensor,
        right: torch.Tensor,
        addend: torch.Tensor | None,
        inputs: tuple[CastInputs, CastInputs],
        kept: Any = None,
        weights: Any = None,
    ) -> tuple[torch.Tensor, Any]:
        if kept is None:
            rows = self._left.new_values()
            self._left.quantize(self._left.source(left, inputs[0]), rows.data_ptr(), inputs[0])
        else:
            rows = kept.mT
        total = self._new_total()
        if known := weights and self._cache_key and weights[0][weights[1], self._cache_key]:
            with known.lock:
                values = self._read(rows, right, total, inputs[1], known)
        else:
            values = self._read(rows, right, total, inputs[1], None)
        if inputs[1].ends is not None:
            self._multiply_experts(rows, values, total, inputs[1].ends)
        elif values is not None and not self._is_thin:
            fp32_matmul(rows, values.mT, total)
        if addend is not None:
            total += addend if addend.itemsize <= 4 else addend.float()
        if self._rounds_to:
            total = total.to(self._rounds_to)
        return total if total.dtype is self._dtype else self._new_result().copy_(total), rows

    def _read(
        self,
        rows: torch.Tensor,
        right: torch.Tensor,
        total: torch.Tensor,
        inputs: CastInputs,
        known: KnownScales | None,
    ) -> torch.Tensor | None:
        """Returns the right operand's values, after multiplying its matrices that have only a few tokens.

        The values of those matrices may be missing.
        """
        cast, source = self._right, self._right.source(right, inputs)
        values = None if known and self._is_thin else cast.new_values()
        address = 0 if values is None else values.data_ptr()
        reading: tuple[int, ...] = 0, 0, self._tokens, 0
        if self._is_thin or (self._few_tokens and self._ragged == 0):
            rows = rows.contiguous() if self._left.job.stack.is_transposed else rows
            reading = rows.data_ptr(), total.data_ptr(), self._tokens, self._few_tokens
        read = drivers.load("cpu.weights").read_weights
        if known:
            addresses = *source[1], address, *source[2], *known.addresses
            if not read(
                cast.work, addresses, (0, *reading, *known.fingerprints), known.outer, *cast.settings
            ):
                return values
            if values is None:
                values = cast.new_values()
                address = values.data_ptr()
        cast.quantize(source, address, inputs, known)
        if known or reading[0]:
            scales, fingerprints = (
                (known.addresses, known.fingerprints) if known else (NO_SCALES, NO_FINGERPRINTS)
            )
            addresses = *source[1], address, *source[2], *scales
            read(cast.work, addresses, (1, *reading, *fingerprints), 1.0, *cast.settings)
        return values

    def _multiply_experts(
        self, rows: torch.Tensor, values: torch.Tensor | None, total: torch.Tensor, ends: torch.Tensor
    ) -> None:
        """Multiplies the experts that `_read` has not, and zeroes what belongs to no expert."""
        stops = ends.numpy()
        counts, unrouted = stops.copy(), int(stops[-1])
        counts[1:] -= stops[:-1]
        sizes = counts.tolist()
        if self._ragged == 0:
            total[unrouted:] = 0
        if values is None:
            return
        if self._ragged == 1:
            lefts = rows[:, :unrouted].split_with_sizes(sizes, 1)
            rights = values.mT[:unrouted].split_with_sizes(sizes)
            fp32_matmuls(zip(total.unbind(), lefts, rights, strict=True))
        else:
            outs, lefts = total[:unrouted].split_with_sizes(sizes), rows[:unrouted].split_with_sizes(sizes)
            fp32_matmuls(
                compress(zip(outs, lefts, values.mT.unbind(), strict=True), counts > self._few_tokens)
            )
