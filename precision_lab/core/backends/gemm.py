"""`gemm`, on the emulation or on a real kernel."""

from functools import partial

import torch

from ..common.errors import require_choice
from ..formats import FormatLike
from ..hardware import GPU
from ..ops.casts.delayed import DelayedScaler
from ..ops.casts.transform import Transform
from ..ops.products.contraction import Computed
from ..ops.products.gemm import Gemm
from ..ops.products.gemm_arguments import GemmInputs, as_contraction, as_pair
from ..ops.products.split_k import split_of_real_kernel
from .device import SPLIT_INTERVAL, attached_gpu
from .dispatch import BACKENDS, contract


def gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor | None = None,
    inputs: GemmInputs = "bf16",
    accumulate: FormatLike = "fp32",
    out: FormatLike = "fp32",
    hardware: GPU | str | None = None,
    backend: str = "auto",
    promote_every: int | None = None,
    seed: int | None = None,
    transform: Transform | None = None,
    split_k: int | None = None,
) -> Gemm:
    """Returns a @ b + c with a precision for each stage, batched and broadcast like `torch.matmul`.

    `inputs` is a format for a plain cast, a scheme, or a pair of those or of `DelayedScaler`s. a is quantised
    as it is and b as its transpose, so blocks run along K in both. `accumulate` is the format of the running
    sum. `out` is the format that the sum is rounded to: "fp32" keeps the accumulator.

    `transform(a, b.mT)` may change both before they are quantised, in a way that cancels in the product.

    `hardware` (a name in `GPUS`, such as "h100", or a `GPU`) adds as that GPU's tensor cores do, and
    `promote_every` moves their running sum into a true float32 after that many elements. With `split_k`,
    that many terms are summed apart and the parts added in float32, as libraries do when the result is small.

    "auto" runs torch's kernel where the tensors are on CUDA, there is one, and neither `hardware` nor
    `split_k` is given. Otherwise it emulates. "emulated", "torch" and "te" never fall back.
    The result is detached.

    >>> ones = torch.ones(1, 1000)
    >>> gemm(ones, ones.T).values.item(), gemm(ones, ones.T, accumulate="bf16").values.item()
    (1000.0, 256.0)
    """
    require_choice("backend", backend, BACKENDS)
    contraction, shape = as_contraction(
        a, b, c, inputs, accumulate, out, hardware, promote_every, seed, transform, split_k
    )
    computed = contract(contraction, backend, keep_factors=True)
    for given, factor in zip(as_pair(inputs), computed.contraction.factors, strict=True):
        if isinstance(given, DelayedScaler):
            given.record_amax(factor.quantized.stats.amax)
    return Gemm(computed, shape, partial(_split_k_of, computed))


def _split_k_of(computed: Computed) -> int | None:
    if computed.backend == "emulated":
        return computed.contraction.split_k
    card = attached_gpu(computed.output.device)
    return split_of_real_kernel(computed, card, (None, SPLIT_INTERVAL)) if card else None
