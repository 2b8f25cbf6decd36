"""The arguments of `gemm`, checked and made into a contraction."""

from dataclasses import replace
from typing import Any

import torch

from ...common.errors import require_integer
from ...formats import E5M2, FormatLike, get_format
from ...hardware import GPU, get_gpu
from ..casts.cast import require_float_tensor, resolve_seed
from ..casts.custom import SchemeOrFunction, as_scheme
from ..casts.delayed import DelayedScaler
from ..casts.hadamard import in_whole_runs
from ..casts.scheme import Scheme, get_scheme
from ..casts.transform import Transform, require_transform, transformed
from .contraction import Contraction, Factor, check_rotation

Input = SchemeOrFunction | DelayedScaler
GemmInputs = SchemeOrFunction | tuple[Input, Input]


def as_contraction(
    a: Any,
    b: Any,
    c: Any,
    inputs: GemmInputs,
    accumulate: FormatLike,
    out: FormatLike,
    hardware: GPU | str | None,
    promote_every: int | None,
    seed: int | None,
    transform: Transform | None = None,
    split_k: int | None = None,
) -> tuple[Contraction, tuple[int, ...]]:
    """Returns a @ b + c with vectors made into matrices, and the shape that `torch.matmul` would give."""
    a, b = require_float_tensor(a, "a").detach(), require_float_tensor(b, "b").detach()
    left, right = (_as_stored(given, x) for given, x in zip(as_pair(inputs), (a, b), strict=True))
    check_rotation(left.scheme, right.scheme)
    gpu = None if hardware is None else get_gpu(hardware)
    if promote_every is not None:
        promote_every = require_integer("promote_every", promote_every, 1)
        if gpu is None:
            raise ValueError(
                "promote_every describes a tensor core's accumulator. Name the GPU with hardware=."
            )
    seeds = _seed_pair((left.scheme, right.scheme), seed)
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
    if len(devices := {str(x.device) for x in (a, b, c) if x is not None}) > 1:
        raise ValueError(f"The operands are on different devices: {', '.join(sorted(devices))}.")
    require_transform(transform)
    if transform:
        rows, columns = transformed(transform, rows, columns)
    if left.scheme.hadamard is True:
        rows, columns = in_whole_runs(rows), in_whole_runs(columns)
    factors = (
        Factor(rows, left.scheme, left.rule, seeds[0]),
        Factor(columns, right.scheme, right.rule, seeds[1]),
    )
    if split_k is not None:
        split_k = require_integer("split_k", split_k, 1)
    formats = get_format(accumulate), get_format(out)
    return Contraction(factors[0], factors[1], c, *formats, gpu, promote_every, split_k=split_k), shape


def as_pair(inputs: GemmInputs) -> tuple[Input, Input]:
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
