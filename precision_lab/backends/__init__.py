"""The public `quantize` and `gemm`, which choose between the emulation and real kernels."""

import torch

from ..common.errors import Unsupported, require_choice
from ..formats import FormatLike
from ..hardware import GPU
from ..ops.gemm import Gemm, emulate_gemm
from ..ops.problem import Inputs, Problem
from ..ops.quantize import Quantized, quantize_by_rule
from ..ops.scheme import SchemeLike, get_scheme
from . import device
from .te.linear import te_gemm
from .te.quantizers import te_quantize
from .torch_cuda import torch_gemm

BACKENDS = ("auto", "emulated", "torch", "te")


def _refusal(backend: str, reason: Unsupported) -> Unsupported:
    return Unsupported(f"backend={backend!r} cannot run this: {reason}. backend='emulated' runs anywhere.")


def quantize(
    x: torch.Tensor, scheme: SchemeLike, seed: int | None = None, backend: str = "auto"
) -> Quantized:
    """x scaled, rounded and scaled back, with statistics from the same pass.

    `scheme` is a `Scheme`, a preset (fp8, fp8_rowwise, fp8_block, mxfp8, mxfp4, nvfp4), or a format for a
    plain cast. Every step is one float32 operation, in Transformer Engine's order; float64 input is rounded
    to float32 first. A NaN stays NaN, is counted, and takes no part in any amax. The result is detached.

    `backend="te"` runs Transformer Engine's quantizer and measures what it stored. "auto" emulates.

    >>> q = quantize(torch.tensor([[1.0, 2.6, 896.0]]), "fp8")
    >>> q.scales.tolist(), q.elements.tolist(), q.values.tolist()
    ([[2.0]], [[0.5, 1.25, 448.0]], [[1.0, 2.5, 896.0]])
    """
    scheme = get_scheme(scheme)
    require_choice("backend", backend, ("auto", "emulated", "te"))
    if backend != "te":
        return quantize_by_rule(x, scheme, scheme.rule, seed)
    try:
        return te_quantize(x, scheme, scheme.rule, seed)
    except Unsupported as reason:
        raise _refusal(backend, reason) from None


def run_problem(problem: Problem, backend: str) -> Gemm:
    if backend == "emulated" or (backend == "auto" and (problem.gpu or not device.on_cuda(problem.a))):
        return emulate_gemm(problem)
    if problem.a.is_inference() or problem.b.is_inference():  # these keep no record of being changed
        problem.snapshot()
    try:
        return te_gemm(problem) if backend == "te" else torch_gemm(problem)
    except Unsupported as reason:
        if backend != "auto":
            raise _refusal(backend, reason) from None
        why = str(reason)
    result = emulate_gemm(problem)
    result.kernel += f", because {why}"
    return result


def gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor | None = None,
    inputs: Inputs = "bf16",
    accumulate: FormatLike = "fp32",
    out: FormatLike = "fp32",
    hardware: GPU | str | None = None,
    backend: str = "auto",
    promote_every: int | None = None,
    seed: int | None = None,
) -> Gemm:
    """a @ b + c with a precision for each stage, batched and broadcast like `torch.matmul`.

    `inputs` is a format for a plain cast, a scheme, or a pair of those or of `DelayedScaler`s. a is quantised
    as it is and b as its transpose, so blocks run along K in both. `accumulate` is the format of the running
    sum. `out` is the format that the sum is rounded to: "fp32" keeps the accumulator.

    `hardware` ("v100", "a100", "ada", "h100", "b200" or a `GPU`) adds as that GPU's tensor cores do, and
    `promote_every` moves their running sum into a true float32 after that many elements.

    "auto" runs torch's kernel where the tensors are on CUDA, there is one, and no `hardware` is named.
    Otherwise it emulates. "emulated", "torch" and "te" never fall back. The result is detached.

    >>> ones = torch.ones(1, 1000)
    >>> gemm(ones, ones.T).values.item(), gemm(ones, ones.T, accumulate="bf16").values.item()
    (1000.0, 256.0)
    """
    require_choice("backend", backend, BACKENDS)
    problem = Problem(a, b, c, inputs, accumulate, out, hardware, promote_every, seed)
    result = run_problem(problem, backend)
    problem.record_amaxes()
    return result
