"""torch's own matrix kernels on a CUDA device."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import pad

from ..common.errors import Unsupported
from ..formats import BF16, E4M3, E5M2, FP16, FP32, TF32, Format
from ..ops.contraction import Computed, Contraction, Factor, round_output
from ..ops.fp32 import matmul_flags
from ..ops.tensor_core import row_scales
from .device import require_capability, require_cuda, split_accumulator

Product = Callable[[torch.dtype], torch.Tensor]  # a @ b with this output dtype, without c


def _matmul(a: torch.Tensor, b: torch.Tensor, out: torch.dtype) -> torch.Tensor:
    """`torch.matmul` with an output dtype, which only `mm` and `bmm` take."""
    if out == a.dtype:
        return a @ b
    if b.dim() == 2:
        return torch.mm(a.flatten(0, -2), b, out_dtype=out).view(*a.shape[:-1], b.shape[-1])
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand(*batch, -1, -1).flatten(0, -3) for x in (a, b))
    return torch.bmm(a, b, out_dtype=out).unflatten(0, batch)


def _plain_operand(contraction: Contraction, factor: Factor) -> torch.Tensor:
    if factor.tensor.dtype == factor.scheme.format.dtype and not factor.scheme.saturate:
        return factor.tensor
    return contraction.elements(factor).to(factor.scheme.format.dtype or torch.float32)


def _plain(contraction: Contraction, format: Format) -> tuple[str, Product]:
    device = contraction.device
    require_capability(device, (8, 0) if format in (BF16, TF32) else (5, 3), format.name)
    flags: dict[str, object]
    if format in (FP32, TF32):
        flags = {"fp32_precision": "tf32" if format == TF32 else "ieee"}
    else:  # by default cuBLAS may add partial sums in the narrow type
        flags = {f"allow_{'bf16' if format == BF16 else 'fp16'}_reduced_precision_reduction": False}
        flags["allow_fp16_accumulation"] = contraction.accumulate == FP16
    split_accumulator(contraction, (False,))
    a, b = _plain_operand(contraction, contraction.left), _plain_operand(contraction, contraction.right).mT

    def product(out: torch.dtype) -> torch.Tensor:
        with matmul_flags(device, **flags):
            return _matmul(a, b, out)

    return f"torch.mm on {format} with {', '.join(f'{k}={v}' for k, v in flags.items())}", product


def _fp8(contraction: Contraction) -> tuple[str, Product]:
    require_capability(contraction.device, (8, 9), "FP8")
    if all(scheme.format == E5M2 for scheme in contraction.schemes):
        raise Unsupported("torch has no E5M2 × E5M2 kernel")
    if any(scheme.block not in (None, (1, -1)) or scheme.scale == "e4m3" for scheme in contraction.schemes):
        raise Unsupported("the torch backend scales FP8 only per tensor or per row")
    fast = not split_accumulator(contraction, (True, False))
    left, right = contraction.quantized
    (*batch, m, n), k = contraction.shape, contraction.length
    # K and N must be multiples of 16. The elements are on the grid, so the conversions are exact.
    a = pad(left.elements, (0, -k % 16)).to(left.scheme.format.dtype).contiguous()
    b = pad(right.elements, (0, -k % 16, 0, -n % 16)).to(right.scheme.format.dtype).contiguous()
    if b.dim() == 2:
        pairs = [(a.flatten(0, -2), b)]
    else:
        pairs = list(zip(*(x.expand(*batch, -1, -1).flatten(0, -3) for x in (a, b)), strict=True))
    # torch's row-wise kernel does not give float32 everywhere, so those scales are applied afterwards.
    per_tensor = left.scales.numel() == right.scales.numel() == 1
    scale_a, scale_b = [q.scales.view(()) if per_tensor else q.scales.new_ones(()) for q in (left, right)]

    def product(out: torch.dtype) -> torch.Tensor:
        dtype = out if per_tensor else torch.float32
        parts = [
            torch._scaled_mm(x, y.T, scale_a, scale_b, out_dtype=dtype, use_fast_accum=fast) for x, y in pairs
        ]
        total = (parts[0] if len(parts) == 1 else torch.stack(parts)).view(*batch, m, -1)[..., :n]
        return total if per_tensor else (total * (row_scales(left) * row_scales(right).mT)).to(out)

    return f"torch._scaled_mm with use_fast_accum={fast}", product


def torch_product(contraction: Contraction) -> Computed:
    """The product from a real kernel, or `Unsupported`."""
    for factor in contraction.factors:
        require_cuda(factor.tensor)
    formats = {scheme.format for scheme in contraction.schemes}
    plain = len(formats) == 1 and contraction.is_plain
    narrow = contraction.accumulate != FP32
    if narrow and not (
        plain and formats == {contraction.accumulate} == {FP16} and contraction.addend is None
    ):
        raise Unsupported("torch's only narrow accumulator is fp16, for fp16 inputs and no c")
    if formats <= {E4M3, E5M2}:
        (kernel, product), direct = _fp8(contraction), {BF16, FP16}
    elif plain and formats <= {FP32, TF32, BF16, FP16}:
        (kernel, product), direct = _plain(contraction, *formats), formats & {BF16, FP16}
    else:
        raise Unsupported(f"torch has no kernel for {contraction.schemes[0]} × {contraction.schemes[1]}")

    if contraction.out in direct and contraction.out.dtype and contraction.addend is None and not narrow:
        run = partial(product, contraction.out.dtype)
        return Computed("torch", kernel, contraction, run(), partial(product, torch.float32), run)
    run = partial(product, torch.float16 if narrow else torch.float32)
    total = run() if contraction.addend is None else run() + contraction.addend.float()
    return Computed("torch", kernel, contraction, round_output(total, contraction.out), total.detach, run)
