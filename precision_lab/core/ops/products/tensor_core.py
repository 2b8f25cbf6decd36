"""A product as a GPU's tensor cores compute it: which instruction runs, and where the scales enter."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from ... import kernels
from ...common.errors import Unsupported
from ...formats import E4M3, FP16, FP32, Format, ListedFormat
from ...hardware import GPU, TensorCore
from ...kernels.layout import Operand
from ...kernels.maths.accumulation import CoreStep
from ..casts.cast import cast
from ..casts.quantize import Quantized
from ..casts.scheme import Scheme, reciprocal
from .contraction import Contraction, Factor

_STORED_SCALES = {"e8m0_up": "e8m0", "e8m0_floor": "e8m0", "e4m3": "e4m3"}


class CoreProgram(NamedTuple):
    """How a GPU runs one kind of product: the instruction, and the settings that the kernels take for it."""

    core: TensorCore
    step: CoreStep
    grid: kernels.Grid  # the accumulator's
    blocked: tuple[bool, ...]  # for each operand, whether its scales change along K
    description: str


def _block_length(scheme: Scheme) -> int:
    """Returns how many elements along K share a scale, or 0 if all do."""
    return max(scheme.block[1], 0) if scheme.block else 0


def _choose_core(gpu: GPU, schemes: tuple[Scheme, Scheme], accumulate: Format, promoting: bool) -> TensorCore:
    """Returns the GPU's instruction for these schemes and this accumulator, or raises `Unsupported`."""
    formats = " × ".join(str(scheme.format) for scheme in schemes)
    if any(isinstance(scheme.format, ListedFormat) for scheme in schemes):
        raise Unsupported(
            f"{gpu} has no tensor core for {formats} in the emulation, which models only floating-point "
            "instructions. Leave out hardware=."
        )
    cores = [core for core in gpu.cores if all(scheme.format in core.formats for scheme in schemes)]
    if not cores:
        known = "; ".join(dict.fromkeys(" and ".join(map(str, core.formats)) for core in gpu.cores))
        raise Unsupported(f"{gpu} has no tensor core for {formats}. Its cores multiply: {known}.")
    block_scales = {(_STORED_SCALES.get(str(scheme.scale)), _block_length(scheme)) for scheme in schemes}
    scaling_cores = [
        core for core in cores if len(block_scales) == 1 and block_scales <= set(core.block_scales)
    ]
    lengths = [length for _, length in block_scales if length]
    if not scaling_cores and any(length % cores[0].terms for length in lengths):
        raise Unsupported(
            f"{gpu} adds {cores[0].terms} products at once, and has no instruction for the scales of "
            f"{schemes[0]} × {schemes[1]}, which change every {min(lengths)} along K."
        )
    if not scaling_cores and not promoting and any(kind and length for kind, length in block_scales):
        raise Unsupported(
            f"{gpu} has no instruction that applies the block scales of {schemes[0]} × {schemes[1]}. "
            f"Pass promote_every={math.gcd(*lengths)} to apply them in float32 between instructions."
        )
    for core in scaling_cores or [core for core in cores if not core.block_scales]:
        if any(accumulate == {"fp32": FP32, "fp16": FP16}[name] for name in core.accumulators):
            return core
    raise Unsupported(f"{gpu} cannot accumulate {schemes[0]} × {schemes[1]} in {accumulate}. Use 'fp32'.")


@lru_cache(maxsize=256)
def make_program(
    gpu: GPU, schemes: tuple[Scheme, Scheme], accumulate: Format, promote_every: int | None
) -> CoreProgram:
    """Returns how this GPU would run the product, or raises `Unsupported`."""
    core = _choose_core(gpu, schemes, accumulate, promote_every is not None)
    length = math.gcd(*map(_block_length, schemes))
    if promote_every is None and not core.block_scales:
        promote_every = length
    if promote_every and (promote_every % core.terms or (not core.block_scales and length % promote_every)):
        blocks = ""
        if length and not core.block_scales:
            blocks = f" and divide the scales' blocks of {length} along K"
        raise Unsupported(
            f"{gpu} adds {core.terms} products at once, so it cannot promote every {promote_every}. "
            f"The interval must be a multiple of {core.terms}{blocks}."
        )
    if core.exact_group > 1:
        product_range = math.prod(scheme.format.max / scheme.format.min_subnormal for scheme in schemes)
        fits_float32 = core.exact_group * product_range < 2**24
    else:
        fits_float32 = core.fraction_bits <= 25
    step = CoreStep(
        terms=core.terms,
        group=core.group,
        exact_groups=int(core.exact_group > 1),
        units=2.0**core.fraction_bits,
        fits_float32=int(fits_float32),
        lowest_power=2.0 ** (core.lowest_exponent(accumulate) + 100),
        scale_length=length or 1,
        scales_inside=int(bool(core.block_scales)),
        scale_min_normal=E4M3.min_normal if schemes[0].scale == "e4m3" else 0.0,
        promote_every=promote_every or 0,
    )
    if accumulate == FP16:
        grid = kernels.make_grid(FP16, "nearest_even", False)
    else:
        grid = kernels.make_grid(Format(8, core.sum_bits), "toward_zero", False)
    promotion = f", promoted to fp32 every {promote_every}" if promote_every else ""
    description = (
        f"{gpu} tensor cores, {core.terms} products a step aligned to {core.fraction_bits} bits{promotion}"
    )
    return CoreProgram(core, step, grid, tuple(_block_length(scheme) > 0 for scheme in schemes), description)


def can_run(gpu: GPU, schemes: tuple[Scheme, Scheme], accumulate: Format, promote_every: int | None) -> bool:
    try:
        make_program(gpu, schemes, accumulate, promote_every)
    except Unsupported:
        return False
    return True


def row_scales(q: Quantized) -> torch.Tensor:
    """Returns the scales with one row for each row of the tensor, and with the tensor's batch axes."""
    height, rows = q.block_shape[0], q.values.shape[:-1]
    scales = q.scales if height == 1 else q.scales.repeat_interleave(height, 0)[: rows.numel()]
    return scales.reshape(*rows, -1)


def operand(
    elements: torch.Tensor,
    scheme: Scheme,
    quantized: Callable[[], Quantized],
    blocked: bool,
    program: CoreProgram,
) -> Operand:
    """Returns one side as the instruction reads it. `quantized` is called only if its scales are needed."""
    scales, blocks = None, -(-elements.shape[-1] // program.step.scale_length)
    if blocked:
        scales = row_scales(quantized())
        repeats = _block_length(scheme) // program.step.scale_length
        if repeats != 1:
            scales = scales.repeat_interleave(repeats, -1)
        scales = scales[..., :blocks].contiguous()
    elif any(program.blocked):
        scales = torch.ones(*elements.shape[:-1], blocks, dtype=torch.float32, device=elements.device)
    powers = (1.0, 1.0) if program.step.exact_groups else (scheme.format.min_normal, 2.0**127)
    return Operand(elements, scales, *powers)


def operands(contraction: Contraction, program: CoreProgram) -> list[Operand]:
    """Returns a and the transpose of b, as the instruction reads them."""

    def as_operand(factor: Factor, blocked: bool) -> Operand:
        elements = contraction.elements(factor)
        return operand(elements, factor.scheme, lambda: factor.quantized, blocked, program)

    return list(map(as_operand, contraction.factors, program.blocked))


def final_scale(contraction: Contraction, program: CoreProgram) -> torch.Tensor | float | None:
    """Returns the product of the scales that do not change along K, or None.

    It is applied once, at the end.
    """
    if contraction.is_plain:
        return None
    left, right = contraction.quantized
    factors: list[torch.Tensor | float] = []
    if all(
        q.scheme.scale_format and not (q.scheme.row_scaled or q.scheme.tensor_scale) for q in (left, right)
    ):
        ranges = left.scheme.amax_divisor * right.scheme.amax_divisor  # in Transformer Engine's order
        with np.errstate(all="ignore"):
            factors.append(
                float(np.float32(left.stats.amax) * right.stats.amax * np.float32(reciprocal(ranges)))
            )
    else:
        for q in left, right:
            if q.scheme.row_scaled:
                outers = q.tensor_scale.reshape(*q.values.shape[:-1], 1)
                factors.append(outers if q is left else outers.mT)
            elif q.scheme.scale_format:
                factors.append(q.tensor_scale)
    for q, blocked in zip((left, right), program.blocked, strict=True):
        if not blocked:
            scales = q.scales if q.scales.numel() == 1 else row_scales(q)
            factors.append(scales if q is left else scales.mT)
    return math.prod(factors[1:], start=factors[0]) if factors else None


def starting_sum(
    contraction: Contraction, program: CoreProgram, scale: torch.Tensor | float | None
) -> torch.Tensor:
    """Returns the sum before any product: c, or zeros if a final scale must be applied before c is added."""
    total = contraction.left.tensor.new_zeros(contraction.shape, dtype=torch.float32)
    if contraction.addend is not None and scale is None:
        if program.step.promote_every:  # c then joins the float32 sum, and not the accumulator
            total.copy_(contraction.addend)
        else:
            total.copy_(cast(contraction.addend, contraction.accumulate))
    return total


def sum_in_parts(left: Operand, right: Operand, program: CoreProgram, split_k: int) -> torch.Tensor:
    """Returns left @ rightᵀ, from a separate sum for every `split_k` terms. They are added in float32."""
    a, b, step = left.elements, right.elements, program.step
    multiple = math.lcm(step.terms, step.scale_length, step.promote_every or 1)
    if split_k < a.shape[-1] and split_k % multiple:
        raise Unsupported(
            f"split_k={split_k} would end within an instruction, a block of scales or an interval of "
            f"promotion. It must be a multiple of {multiple}."
        )
    shape = *torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2]
    total = a.new_zeros(shape, dtype=torch.float32)
    for start in range(0, a.shape[-1], split_k):
        parts = [x.terms(start, start + split_k, step.scale_length).contiguous() for x in (left, right)]
        total += kernels.tensor_core_product(parts[0], parts[1], torch.zeros_like(total), step, program.grid)
    return total


def tensor_core_product(contraction: Contraction, program: CoreProgram) -> torch.Tensor:
    """Returns the accumulator of the whole product, in float32."""
    if not all(factor.tensor.numel() for factor in contraction.factors):
        return starting_sum(contraction, program, None)
    scale = final_scale(contraction, program)
    left, right = operands(contraction, program)
    if contraction.split_k:
        total = sum_in_parts(left, right, program, contraction.split_k)
    else:
        total = starting_sum(contraction, program, scale)
        total = kernels.tensor_core_product(left, right, total, program.step, program.grid)
        if scale is None:
            return total
    total = total if scale is None else total * scale
    return total if contraction.addend is None else total + contraction.addend.float()
