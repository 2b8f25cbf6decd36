"""Chooses between the emulation and real kernels."""

import torch

from ..errors import Unsupported, require_choice
from ..formats import FormatLike
from ..hardware import GPU
from ..ops.gemm import Gemm, emulate_gemm
from ..ops.problem import Inputs, Problem
from .torch_cuda import on_cuda, torch_gemm

BACKENDS = ("auto", "emulated", "torch")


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

    `inputs` is a format for a plain cast, a scheme, or a pair of them. a is quantised as it is and b as its
    transpose, so blocks run along K in both. `accumulate` is the format of the running sum, which starts at
    c. `out` is the format that the sum is rounded to: "fp32" keeps the accumulator.

    "auto" runs torch's kernel where the tensors are on CUDA and there is one, and otherwise emulates and
    says why in `kernel`. A backend asked for by name never falls back. The result is detached.

    >>> ones = torch.ones(1, 1000)
    >>> gemm(ones, ones.T).values.item(), gemm(ones, ones.T, accumulate="bf16").values.item()
    (1000.0, 256.0)
    """
    require_choice("backend", backend, BACKENDS)
    problem = Problem(a, b, c, inputs, accumulate, out, hardware, promote_every, seed)
    if backend == "emulated" or (backend == "auto" and (problem.gpu or not on_cuda(a))):
        return emulate_gemm(problem)
    try:
        return torch_gemm(problem)
    except Unsupported as reason:
        if backend == "torch":
            raise Unsupported(f"backend='torch' cannot run this: {reason}. Use backend='emulated'.") from None
        why = str(reason)
    result = emulate_gemm(problem)
    result.kernel += f", because {why}"
    return result
