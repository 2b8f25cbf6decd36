"""Checks that promise equal bits: casts, quantizers, and the Triton kernels against Numba's."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from precision_lab.core import samples
from precision_lab.core.backends.gemm import gemm
from precision_lab.core.backends.quantize import quantize
from precision_lab.core.formats import FORMATS, FP32
from precision_lab.core.kernels import ROUNDINGS, driver_name
from precision_lab.core.ops.casts.cast import cast
from precision_lab.core.ops.casts.scheme import SCHEMES, Scheme
from precision_lab.core.ops.casts.stats import amax
from precision_lab.core.ops.timing import milliseconds
from .report import Difference, KernelCheck, PendingCheck


def _compared(
    real: Callable[[], torch.Tensor], reference: Callable[[], torch.Tensor], signed_zeros: bool = True
) -> Difference:
    """Returns how the bits of two float32 results differ. All NaNs count as equal."""
    got = real()
    time = milliseconds(real, got.device)
    got, expected = got.cpu().contiguous(), reference().cpu().contiguous()
    same = (got.view(torch.int32) == expected.view(torch.int32)) | (got.isnan() & expected.isnan())
    if not signed_zeros:
        same |= got == expected
    difference = amax((got - expected).where(~same, 0).nan_to_num(math.inf, math.inf, math.inf))
    return Difference(float(same.double().mean()), difference / amax(expected.nan_to_num(0, 0, 0)), 0.0, time)


def _quantized(x: torch.Tensor, scheme: Scheme, backend: str = "emulated") -> torch.Tensor:
    return quantize(x, scheme, backend=backend).values


def torch_casts(device: torch.device) -> Iterator[PendingCheck]:
    """Yields checks of this library's casts against torch's.

    Inputs stay in range, where torch's casts do not depend on its version.
    """
    kernel = f"{driver_name(device)} on {device.type}"
    wide = samples.synthetic("log_uniform").to(device)
    for format in FORMATS.values():
        if format.dtype and format != FP32:
            x = wide.clamp(-format.max, format.max)
            by_torch = partial(lambda x, dtype: x.to(dtype).float(), x, format.dtype)
            yield (
                KernelCheck(f"cast {format}", kernel, "torch's cast"),
                partial(_compared, partial(cast, x, format), by_torch),
            )

    def eager() -> torch.Tensor:
        encode = wide.new_tensor(448.0) / wide.abs().amax()
        return (wide * encode).clamp(-448, 448).to(torch.float8_e4m3fn).float() * encode.reciprocal()

    yield (
        KernelCheck("quantize fp8", kernel, "torch's cast"),
        partial(_compared, partial(_quantized, wide, SCHEMES["fp8"]), eager),
    )


def triton_against_numba(device: torch.device, size: int) -> Iterator[PendingCheck]:
    """Yields checks that each op gives the same bits on the device as on the CPU."""
    x = samples.synthetic("heavy_tailed", (size, size))
    ops: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {}
    for rounding in ROUNDINGS:
        seed = 0 if rounding == "stochastic" else None
        ops[f"cast e4m3 {rounding}"] = partial(cast, format="e4m3", rounding=rounding, seed=seed)
    ops |= {f"quantize {name}": partial(_quantized, scheme=scheme) for name, scheme in SCHEMES.items()}

    def product(y: torch.Tensor, **settings: Any) -> torch.Tensor:
        return gemm(y[: size // 8], y[:, : size // 8], backend="emulated", **settings).values

    ops["gemm, bf16 accumulator"] = partial(product, accumulate="bf16")
    for gpu, inputs in (
        ("v100", "fp16"),
        ("a100", "bf16"),
        ("h100", "fp8_block"),
        ("b200", "mxfp8"),
        ("b200", "nvfp4"),
    ):
        ops[f"gemm {inputs} as {gpu}"] = partial(product, inputs=inputs, hardware=gpu)
    for name, op in ops.items():
        yield (
            KernelCheck(name, "Triton", "Numba"),
            partial(_compared, partial(op, x.to(device)), partial(op, x)),
        )


def te_quantizers(device: torch.device, size: int) -> Iterator[PendingCheck]:
    """Yields checks of Transformer Engine's quantisers against the emulation."""
    x = samples.synthetic("heavy_tailed", (size, size)).to(device, torch.bfloat16)
    schemes = {name: SCHEMES[name] for name in ("fp8", "fp8_block", "mxfp8", "nvfp4")} | {
        "fp8, fixed scale": Scheme("e4m3", scale=0.25),
        "fp8 128×128": Scheme("e4m3", (128, 128), "pow2"),
        "nvfp4 16×16": Scheme("e2m1", (16, 16), "e4m3"),
    }
    for name, scheme in schemes.items():
        real, emulated = (partial(_quantized, x, scheme, backend) for backend in ("te", "emulated"))
        yield (
            KernelCheck(f"quantize {name}", "te", "emulated"),
            partial(_compared, real, emulated, signed_zeros=False),
        )
