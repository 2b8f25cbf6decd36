"""`gemm`: its arguments, checked and run on the emulation or on a real kernel."""

from dataclasses import replace
from functools import partial

import torch

from ..common.errors import optional_integer, require_choice, require_integer
from ..formats import E5M2, FormatLike, get_format
from ..hardware import GPU, get_gpu
from ..ops.casts.cast import require_float_tensor, require_one_device, resolve_seed
from ..ops.casts.custom import SchemeOrFunction, as_scheme
from ..ops.casts.delayed import DelayedScaler
from ..ops.casts.hadamard import in_whole_runs
from ..ops.casts.scheme import Scheme, get_scheme
from ..ops.products.contraction import Computed, Contraction, Factor, check_promotion, check_rotation
from ..ops.products.result import Gemm
from ..ops.products.split_k import split_of_real_kernel
from ..ops.products.transform import Transform, require_transform, transformed
from .device import SPLIT_INTERVAL, attached_gpu
from .dispatch import BACKENDS, contract

Input = SchemeOrFunction | DelayedScaler
GemmInputs = SchemeOrFunction | tuple[Input, Input]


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
    rows, columns, c, shape = _as_matrices(a, b, c)
    left, right = map(_as_stored, _as_pair(inputs), (a, b))
    check_rotation(left.scheme, right.scheme)
    require_transform(transform)
    gpu = None if hardware is None else get_gpu(hardware)
    promote_every = optional_integer("promote_every", promote_every, 1)
    check_promotion(gpu, promote_every)
    left_seed, right_seed = _seed_pair((left.scheme, right.scheme), seed)

    if transform:
        rows, columns = transformed(transform, rows, columns)
    if left.scheme.hadamard is True:
        rows, columns = in_whole_runs(rows), in_whole_runs(columns)
    contraction = Contraction(
        Factor(rows, left.scheme, left.rule, left_seed),
        Factor(columns, right.scheme, right.rule, right_seed),
        c,
        get_format(accumulate),
        get_format(out),
        gpu,
        promote_every,
        split_k=optional_integer("split_k", split_k, 1),
    )
    computed = contract(contraction, backend, keep_factors=True)
    for given, factor in zip((left, right), computed.contraction.factors, strict=True):
        if isinstance(given, DelayedScaler):
            given.record_amax(factor.quantized.stats.amax)
    return Gemm(computed, shape, partial(_split_k_of, computed))


def _as_matrices(
    a: torch.Tensor, b: torch.Tensor, c: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, tuple[int, ...]]:
    """Returns a, bᵀ and c with vectors made into matrices, and the shape that `torch.matmul` would give."""
    a, b = require_float_tensor(a, "a").detach(), require_float_tensor(b, "b").detach()
    if not a.dim() or not b.dim() or a.shape[-1] != b.shape[max(b.dim() - 2, 0)]:
        raise ValueError(f"Cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)}: K must be the same.")
    rows = a[None] if a.dim() == 1 else a
    columns = b[None] if b.dim() == 1 else b.mT
    batch = _broadcast(rows.shape[:-2], columns.shape[:-2])
    if batch is None:
        raise ValueError(f"The batch axes of shapes {tuple(a.shape)} and {tuple(b.shape)} do not broadcast.")
    shape = (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])  # a vector adds no axis
    if c is not None:
        c = require_float_tensor(c, "c").detach()
        if _broadcast(c.shape, shape) != shape:
            raise ValueError(f"c has shape {tuple(c.shape)}, which does not broadcast to {shape}.")
        c = c.clone().expand(shape).reshape(*batch, rows.shape[-2], columns.shape[-2])
    require_one_device(a, b, c)
    return rows, columns, c, shape


def _as_pair(inputs: GemmInputs) -> tuple[Input, Input]:
    """Returns the inputs of a and of b. A single one serves both."""
    if isinstance(inputs, DelayedScaler):
        raise ValueError("Each operand needs a DelayedScaler of its own. Pass a pair.")
    pair = inputs if isinstance(inputs, tuple | list) else (inputs, inputs)
    if len(pair) != 2:
        raise ValueError(f"inputs must be one format or scheme, or a pair, not {len(pair)} of them.")
    return pair


def _broadcast(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...] | None:
    """Returns the shape that both broadcast to, or None if there is none."""
    try:
        return tuple(first if first == second else torch.broadcast_shapes(first, second))
    except RuntimeError:
        return None


def _as_stored(given: Input, x: torch.Tensor) -> Scheme | DelayedScaler:
    """Returns the scheme or scaler for x. A plain cast to E5M2 keeps the infinities of an E5M2 tensor."""
    if isinstance(given, DelayedScaler):
        return given
    scheme = as_scheme(given)
    if x.dtype == torch.float8_e5m2 and scheme == get_scheme(E5M2):
        return replace(scheme, saturate=False)
    return scheme


def _seed_pair(schemes: tuple[Scheme, Scheme], seed: int | None) -> list[int | None]:
    """Returns a different seed for each operand that rounds stochastically, and None for the others."""
    if seed is None:  # drawn here, so that quantising an operand again gives the same bits
        return [resolve_seed(scheme.rounding, None) for scheme in schemes]
    seed = require_integer("seed", seed, 0)
    if all(scheme.rounding != "stochastic" for scheme in schemes):
        raise ValueError("A seed has no effect unless an input's scheme has rounding='stochastic'.")
    return [2 * seed + i if scheme.rounding == "stochastic" else None for i, scheme in enumerate(schemes)]


def _split_k_of(computed: Computed) -> int | None:
    if computed.backend == "emulated":
        return computed.contraction.split_k
    card = attached_gpu(computed.output.device)
    return split_of_real_kernel(computed, card, (None, SPLIT_INTERVAL)) if card else None
