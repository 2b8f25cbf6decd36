"""Runs each op on each real backend of this machine, beside the emulation."""

import math
import platform
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from . import samples
from .backends import gemm, quantize
from .backends.device import SPLIT_INTERVAL, attached_gpu
from .backends.te import library
from .common.errors import Unsupported
from .formats import FORMATS, FP32
from .kernels import ROUNDINGS, driver_name
from .ops.cast import cast
from .ops.delayed import DelayedScaler
from .ops.scheme import SCHEMES, Scheme, get_scheme
from .ops.stats import amax
from .ops.timing import milliseconds

REPORT_VERSION = 1
# A library may split K or reorder tiles, so a product is held to a share of the largest entry of |a| @ |b|.
WIDE_TOLERANCE, FP8_TOLERANCE = 2.0**-17, 2.0**-9


@dataclass
class Check:
    op: str
    real: str  # what ran
    against: str
    equal_bits: float = 0.0  # the share of entries
    difference: float = math.inf  # the largest, over the largest |expected|, or of |a| @ |b| for a product
    tolerance: float = 0.0  # 0 promises equal bits
    milliseconds: float = 0.0
    error: str = ""

    @property
    def passed(self) -> bool:
        return not self.error and (
            self.difference <= self.tolerance if self.tolerance else self.equal_bits == 1
        )


@dataclass
class Report:
    machine: dict[str, str]
    backends: dict[str, str]  # "usable", or why not
    checks: list[Check] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


Outcome = tuple[torch.Tensor, torch.Tensor, float, float]  # got, expected, the size to judge by, milliseconds
Trial = tuple[Check, Callable[[], Outcome]]


def _timed(real: Callable[[], torch.Tensor], expected: Callable[[], torch.Tensor]) -> Outcome:
    got, reference = real(), expected()
    return got, reference, amax(reference.nan_to_num(0, 0, 0)), milliseconds(real, got.device)


def _quantized(x: torch.Tensor, scheme: Scheme, backend: str = "emulated") -> torch.Tensor:
    return quantize(x, scheme, backend=backend).values


def _torch_casts(device: torch.device) -> Iterator[Trial]:
    """Inputs stay in range, where torch's casts do not depend on its version."""
    kernel = f"{driver_name(device)} on {device.type}"
    wide = samples.synthetic("log_uniform").to(device)
    for format in FORMATS.values():
        if format.dtype and format != FP32:
            x = wide.clamp(-format.max, format.max)
            by_torch = partial(lambda x, dtype: x.to(dtype).float(), x, format.dtype)
            yield (
                Check(f"cast {format}", kernel, "torch's cast"),
                partial(_timed, partial(cast, x, format), by_torch),
            )

    def eager() -> torch.Tensor:
        encode = wide.new_tensor(448.0) / wide.abs().amax()
        return (wide * encode).clamp(-448, 448).to(torch.float8_e4m3fn).float() * encode.reciprocal()

    yield (
        Check("quantize fp8", kernel, "torch's cast"),
        partial(_timed, partial(_quantized, wide, SCHEMES["fp8"]), eager),
    )


def _triton_against_numba(device: torch.device, size: int) -> Iterator[Trial]:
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
        yield Check(name, "Triton", "Numba"), partial(_timed, partial(op, x.to(device)), partial(op, x))


def _product(a: torch.Tensor, b: torch.Tensor, backend: str, inputs: Any, **settings: Any) -> Outcome:
    real = gemm(a, b, inputs=inputs, backend=backend, **settings)
    emulated = gemm(a, b, inputs=inputs, backend="emulated", **settings)
    return real.values, emulated.values, amax(a.abs().double() @ b.abs().double()), real.milliseconds()


def _real_kernels(device: torch.device, size: int) -> Iterator[Trial]:
    a, b = (samples.synthetic("normal", (size, size), seed).to(device) for seed in (0, 1))
    gpu, scalers = attached_gpu(device), (DelayedScaler(), DelayedScaler())
    for scaler in scalers:
        scaler.record_amax(6.0)
        scaler.update()
    cases: list[tuple[str, Any, int | None]] = [
        ("torch", name, None) for name in ("fp32", "tf32", "bf16", "fp16")
    ]
    intervals = (None, SPLIT_INTERVAL) if gpu and gpu.capabilities[0] < (10, 0) else (None,)
    cases += [
        (*case, n) for case in (("torch", "fp8"), ("torch", "fp8_rowwise"), ("te", "fp8")) for n in intervals
    ]
    cases += [("te", inputs, None) for inputs in (scalers, "fp8_block", "mxfp8", "nvfp4")]
    for backend, inputs, every in cases:
        name, hardware = inputs if isinstance(inputs, str) else "delayed", None if inputs == "fp32" else gpu
        tolerance = (
            WIDE_TOLERANCE if name != "delayed" and get_scheme(name).format.bits > 8 else FP8_TOLERANCE
        )
        check = Check(
            f"gemm {name}{', split' if every else ''}",
            backend,
            f"emulated {hardware or 'fp32'}",
            tolerance=tolerance,
        )
        yield check, partial(_product, a, b, backend, inputs, hardware=hardware, promote_every=every)

    x = samples.synthetic("heavy_tailed", (size, size)).to(device, torch.bfloat16)
    schemes = {name: SCHEMES[name] for name in ("fp8", "fp8_block", "mxfp8", "nvfp4")} | {
        "fp8, fixed scale": Scheme("e4m3", scale=0.25),
        "fp8 128×128": Scheme("e4m3", (128, 128), "pow2"),
        "nvfp4 16×16": Scheme("e2m1", (16, 16), "e4m3"),
    }
    for name, scheme in schemes.items():
        runs = (partial(_quantized, x, scheme, backend) for backend in ("te", "emulated"))
        yield Check(f"quantize {name}", "te", "emulated"), partial(_timed, *runs)


def _describe(device: torch.device, cuda: bool) -> Report:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({platform.machine()})"
    machine = {"device": name, "python": platform.python_version()}
    if cuda:
        machine["compute capability"] = ".".join(map(str, torch.cuda.get_device_capability(device)))
        machine |= {
            "modelled as": str(attached_gpu(device) or "no known GPU"),
            "CUDA": str(torch.version.cuda),
        }
    for package in "precision-lab", "torch", "numba", "triton", "transformer-engine":
        with suppress(PackageNotFoundError):
            machine[package] = version(package)
    backends = {"emulated": "usable", "torch": "usable" if cuda else "needs a CUDA device"}
    for kind in library.KINDS:
        try:
            backends[f"te {kind}"] = "usable" if cuda and library.load(kind) else "needs a CUDA device"
        except Unsupported as reason:
            backends[f"te {kind}"] = str(reason)
    return Report(machine, backends)


def _run(check: Check, trial: Callable[[], Outcome]) -> None:
    got, expected, size, check.milliseconds = trial()
    got, expected = got.cpu().contiguous(), expected.cpu().contiguous()
    same = (got.view(torch.int32) == expected.view(torch.int32)) | (got.isnan() & expected.isnan())
    if check.real == "te":  # its quantizers need not keep the sign of a zero
        same |= got == expected
    check.equal_bits = float(same.double().mean())
    check.difference = amax((got - expected).where(~same, 0).nan_to_num(math.inf, math.inf, math.inf)) / size


def verify(device: torch.device, real_kernels: bool, size: int = 1024) -> Report:
    """Every check that this device allows. `real_kernels` says whether it has CUDA's."""
    report = _describe(device, real_kernels)
    trials = list(_torch_casts(torch.device("cpu")))
    if real_kernels:
        trials += [*_torch_casts(device), *_triton_against_numba(device, size), *_real_kernels(device, size)]
    else:
        report.unchecked = [
            f"{what}: needs a CUDA device"
            for what in (
                "the Triton kernels",
                "torch's matrix kernels, against hardware=",
                "Transformer Engine",
            )
        ]
    for check, trial in trials:
        try:
            _run(check, trial)
        except Unsupported as reason:
            report.unchecked.append(f"{check.op} on {check.real}: {reason}")
            continue
        except Exception as error:  # a kernel that crashes has failed, and the others should still run
            check.error = f"{type(error).__name__}: {error}"
        report.checks.append(check)
    return report
