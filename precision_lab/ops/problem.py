"""A checked request for a matrix product, which the emulation and every backend start from."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from ..common.errors import require_integer
from ..formats import E5M2, FormatLike, get_format
from ..hardware import GPU, get_gpu
from ..kernels.layout import copy_of
from .cast import cast, require_float_tensor
from .delayed import DelayedScaler
from .quantize import Quantized, quantize_by_rule
from .scheme import Scheme, SchemeLike, get_scheme
from .watched import Watched

Input = SchemeLike | DelayedScaler
Inputs = SchemeLike | tuple[Input, Input]


class Problem:
    """A checked request for a @ b + c, with vectors made into matrices."""

    def __init__(
        self,
        a: Any,
        b: Any,
        c: Any,
        inputs: Inputs,
        accumulate: FormatLike,
        out: FormatLike,
        hardware: GPU | str | None,
        promote_every: int | None,
        seed: int | None,
    ) -> None:
        a, b = require_float_tensor(a, "a").detach(), require_float_tensor(b, "b").detach()
        pair = _as_pair(inputs)
        self._scalers = [x if isinstance(x, DelayedScaler) else None for x in pair]
        left, right = check_rotation(
            *(x.scheme if isinstance(x, DelayedScaler) else get_scheme(x) for x in pair)
        )
        self.schemes = _as_stored(left, a), _as_stored(right, b)
        self.rules = [
            (scaler or scheme).rule for scaler, scheme in zip(self._scalers, self.schemes, strict=True)
        ]
        self.quantizer = quantize_by_rule  # a backend may put its own here, and the amaxes that it saw below
        self.amaxes: list[float] = []
        self.gpu = None if hardware is None else get_gpu(hardware)
        self.promote_every = (
            None if promote_every is None else require_integer("promote_every", promote_every, 1)
        )
        if self.promote_every and self.gpu is None:
            raise ValueError(
                "promote_every describes a tensor core's accumulator. Name the GPU with hardware=."
            )
        self.accumulate, self.out = get_format(accumulate), get_format(out)
        self.seeds = _seed_pair(self.schemes, seed)
        if not a.dim() or not b.dim() or a.shape[-1] != b.shape[max(b.dim() - 2, 0)]:
            raise ValueError(
                f"Cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)}: K must be the same."
            )
        self.a, self.b = a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b
        batch = _broadcast(self.a.shape[:-2], self.b.shape[:-2])
        if batch is None:
            raise ValueError(
                f"The batch axes of shapes {tuple(a.shape)} and {tuple(b.shape)} do not broadcast."
            )
        self.matrix_shape = (*batch, self.a.shape[-2], self.b.shape[-1])
        self.shape = (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])
        self.c = None
        if c is not None:
            c = require_float_tensor(c, "c").detach()
            if _broadcast(c.shape, self.shape) != self.shape:
                raise ValueError(f"c has shape {tuple(c.shape)}, which does not broadcast to {self.shape}.")
            self.c = c.clone().expand(self.shape).reshape(self.matrix_shape)
        if len(devices := {str(x.device) for x in (a, b, c) if x is not None}) > 1:
            raise ValueError(f"The operands are on different devices: {', '.join(sorted(devices))}.")
        self._watched = [Watched(self.a), Watched(self.b)]

    def snapshot(self) -> None:
        """Copies the operands, so that statistics read later do not depend on what becomes of them."""
        self.a, self.b, self._watched = copy_of(self.a), copy_of(self.b), []

    def watch(self, x: torch.Tensor) -> None:
        self._watched.append(Watched(x))

    def require_unchanged(self) -> None:
        if any(watched.changed for watched in self._watched):
            raise RuntimeError("An operand or the result has been changed in place. Read .stats before that.")

    @property
    def is_plain(self) -> bool:
        """Whether both operands are cast with no scale or rotation."""
        return all(scheme.scale == 1 and not scheme.hadamard for scheme in self.schemes)

    def elements(self, side: int) -> torch.Tensor:
        """The stored numbers of a (side 0) or of b's transpose (side 1), dense, in float32 or bfloat16."""
        x, scheme = self.b.mT if side else self.a, self.schemes[side]
        if not self.is_plain or scheme.rounding == "stochastic":
            return self.quantized[side]._elements
        if x.dtype == scheme.format.dtype == torch.bfloat16 and not scheme.saturate:
            return x if x.mT.is_contiguous() else x.contiguous()
        if x.mT.is_contiguous():  # batches too can stay as they lie
            return cast(x.mT, scheme.format, scheme.rounding, scheme.saturate).float().mT
        return cast(x, scheme.format, scheme.rounding, scheme.saturate).float()

    @cached_property
    def quantized(self) -> tuple[Quantized, Quantized]:
        """a and the transpose of b, so that blocks run along K in both."""
        left, right = map(self.quantizer, (self.a, self.b.mT), self.schemes, self.rules, self.seeds)
        return left, right

    def record_amaxes(self) -> None:
        for side, scaler in enumerate(self._scalers):
            if scaler:
                scaler.record_amax(self.amaxes[side] if self.amaxes else self.quantized[side].stats.amax)


def _broadcast(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...] | None:
    try:
        return tuple(first if first == second else torch.broadcast_shapes(first, second))
    except RuntimeError:
        return None


def _as_pair(inputs: Inputs) -> tuple[Input, Input]:
    if isinstance(inputs, DelayedScaler):
        raise ValueError("Each operand needs a DelayedScaler of its own. Pass a pair.")
    pair = inputs if isinstance(inputs, tuple | list) else (inputs, inputs)
    if len(pair) != 2:
        raise ValueError(f"inputs must be one format or scheme, or a pair, not {len(pair)} of them.")
    return pair


def check_rotation(left: Scheme, right: Scheme) -> tuple[Scheme, Scheme]:
    if left.hadamard != right.hadamard or left.rotates_columns or right.rotates_columns:
        raise ValueError("A Hadamard transform cancels in a product only if both operands have it along K.")
    return left, right


def _as_stored(scheme: Scheme, x: torch.Tensor) -> Scheme:
    """An operand that is already in its format is not cast, so it keeps its infinities."""
    if x.dtype == torch.float8_e5m2 and scheme == get_scheme(E5M2):
        return replace(scheme, saturate=False)
    return scheme


def _seed_pair(schemes: tuple[Scheme, Scheme], seed: int | None) -> list[int | None]:
    if seed is None:
        return [None, None]
    seed = require_integer("seed", seed, 0)
    if all(scheme.rounding != "stochastic" for scheme in schemes):
        raise ValueError("A seed has no effect unless an input's scheme has rounding='stochastic'.")
    return [2 * seed + i if scheme.rounding == "stochastic" else None for i, scheme in enumerate(schemes)]
