"""torch's own matrix kernels on a CUDA device."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import pad

from ..errors import Unsupported
from ..formats import BF16, E4M3, E5M2, FP16, FP32, TF32, Format
from ..ops.cast import cast
from ..ops.fp32 import matmul_flags
from ..ops.gemm import Gemm, round_output
from ..ops.problem import Problem
from ..ops.scheme import Scheme

Product = Callable[[torch.dtype], torch.Tensor]  # a @ b with this output dtype, without c


def on_cuda(x: torch.Tensor) -> bool:
    return x.is_cuda


def _require_capability(device: torch.device, lowest: tuple[int, int], what: str) -> None:
    if torch.version.hip:
        raise Unsupported("the torch backend knows only NVIDIA's kernels")
    found = torch.cuda.get_device_capability(device)
    if found < lowest:
        raise Unsupported(
            f"{what} needs compute capability {lowest[0]}.{lowest[1]}, not {found[0]}.{found[1]}"
        )


def _matmul(a: torch.Tensor, b: torch.Tensor, out: torch.dtype) -> torch.Tensor:
    """`torch.matmul` with an output dtype, which only `mm` and `bmm` take."""
    if out == a.dtype:
        return a @ b
    if b.dim() == 2:
        return torch.mm(a.flatten(0, -2), b, out_dtype=out).view(*a.shape[:-1], b.shape[-1])
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand(*batch, -1, -1).flatten(0, -3) for x in (a, b))
    return torch.bmm(a, b, out_dtype=out).unflatten(0, batch)


def _plain_operand(x: torch.Tensor, scheme: Scheme, seed: int | None, transposed: bool) -> torch.Tensor:
    format = scheme.format
    if x.dtype == format.dtype and not scheme.saturate:
        return x
    if transposed:  # stochastic rounding draws by position, and the emulation quantises b's transpose
        return _plain_operand(x.mT, scheme, seed, False).mT
    return cast(x, format, scheme.rounding, scheme.saturate, seed).to(format.dtype or torch.float32)


def _plain(problem: Problem, format: Format) -> tuple[str, Product]:
    device = problem.a.device
    _require_capability(device, (8, 0) if format in (BF16, TF32) else (5, 3), format.name)
    flags: dict[str, object]
    if format in (FP32, TF32):
        flags = {"fp32_precision": "tf32" if format == TF32 else "ieee"}
    else:  # by default cuBLAS may add partial sums in the narrow type
        flags = {f"allow_{'bf16' if format == BF16 else 'fp16'}_reduced_precision_reduction": False}
        flags["allow_fp16_accumulation"] = problem.accumulate == FP16
    a, b = map(_plain_operand, (problem.a, problem.b), problem.schemes, problem.seeds, (False, True))

    def product(out: torch.dtype) -> torch.Tensor:
        with matmul_flags(device, **flags):
            return _matmul(a, b, out)

    return f"torch.mm on {format} with {', '.join(f'{k}={v}' for k, v in flags.items())}", product


def _fp8_product(problem: Problem, out: torch.dtype) -> torch.Tensor:
    left, right = problem.quantized
    (m, n), k = problem.matrix_shape[-2:], problem.a.shape[-1]
    # K and N must be multiples of 16. The elements are on the grid, so the conversions are exact.
    a = pad(left.elements, (0, -k % 16)).to(left.scheme.format.dtype).contiguous()
    b = pad(right.elements, (0, -k % 16, 0, -n % 16)).to(right.scheme.format.dtype).contiguous()
    per_tensor = left.scales.numel() == right.scales.numel() == 1
    # torch's row-wise kernel does not give float32 everywhere, so those scales are applied afterwards.
    scales = [q.scales.view(()) if per_tensor else q.scales.new_ones(()) for q in (left, right)]
    multiply = partial(torch._scaled_mm, scale_a=scales[0], scale_b=scales[1], use_fast_accum=False)
    if b.dim() == 2:
        total = multiply(a.flatten(0, -2), b.T, out_dtype=out if per_tensor else torch.float32)
    else:
        batch = problem.matrix_shape[:-2]
        pairs = zip(*(x.expand(*batch, -1, -1).flatten(0, -3) for x in (a, b)), strict=True)
        total = torch.stack(
            [multiply(x, y.T, out_dtype=out if per_tensor else torch.float32) for x, y in pairs]
        )
    total = total.view(*problem.matrix_shape[:-2], m, -1)[..., :n]
    if per_tensor:
        return total
    rows, columns = (
        q.scales.reshape(*q.values.shape[:-1], 1) if q.scales.numel() > 1 else q.scales for q in (left, right)
    )
    return (total * rows * columns.mT).to(out)


def _fp8(problem: Problem) -> tuple[str, Product]:
    _require_capability(problem.a.device, (8, 9), "FP8")
    if all(scheme.format == E5M2 for scheme in problem.schemes):
        raise Unsupported("torch has no E5M2 × E5M2 kernel")
    if any(scheme.block not in (None, (1, -1)) or scheme.scale == "e4m3" for scheme in problem.schemes):
        raise Unsupported("the torch backend scales FP8 only per tensor or per row")
    return "torch._scaled_mm with use_fast_accum=False", partial(_fp8_product, problem)


def torch_gemm(problem: Problem) -> Gemm:
    """The product from a real kernel, or `Unsupported`."""
    if not on_cuda(problem.a):
        raise Unsupported("its kernels need CUDA tensors")
    if not problem.a.numel() or not problem.b.numel():
        raise Unsupported("an empty product runs no kernel")
    formats = {scheme.format for scheme in problem.schemes}
    plain = len(formats) == 1 and all(scheme.scale == 1 and not scheme.hadamard for scheme in problem.schemes)
    narrow = problem.accumulate != FP32
    if narrow and not (plain and formats == {problem.accumulate} == {FP16} and problem.c is None):
        raise Unsupported("torch's only narrow accumulator is fp16, for fp16 inputs and no c")
    if formats <= {E4M3, E5M2}:
        (kernel, product), direct = _fp8(problem), {BF16, FP16}
    elif plain and formats <= {FP32, TF32, BF16, FP16}:
        (kernel, product), direct = _plain(problem, *formats), formats & {BF16, FP16}
    else:
        raise Unsupported(f"torch has no kernel for {problem.schemes[0]} × {problem.schemes[1]}")

    if problem.a.is_inference() or problem.b.is_inference():  # these keep no record of being changed
        problem.snapshot()
    if problem.out in direct and problem.out.dtype and problem.c is None and not narrow:
        return Gemm("torch", kernel, problem, product(problem.out.dtype), partial(product, torch.float32))
    total = product(torch.float16 if narrow else torch.float32)
    if problem.c is not None:
        total = total + problem.c.float()
    return Gemm("torch", kernel, problem, round_output(total, problem.out), lambda: total)
