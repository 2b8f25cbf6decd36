"""A scheme says how one tensor is quantised: its format, its blocks and the rule for their scales."""

from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import torch

from .. import kernels
from ..common.errors import require_choice, require_integer
from ..formats import FORMATS, Format, FormatLike, format_code, get_format
from ..kernels import arithmetic
from .cast import resolve_saturate

SCALE_RULES = {
    "fp32": arithmetic.QUOTIENT,
    "pow2": arithmetic.POWER_OF_TWO,
    "e8m0_up": arithmetic.E8M0_UP,
    "e8m0_floor": arithmetic.E8M0_FLOOR,
    "e4m3": arithmetic.TWO_LEVEL,
}


@dataclass(frozen=True, init=False)
class Scheme:
    """How to quantise a tensor. A scale is always a decode scale: value = element × scale.

    `block` is None for one scale, or (rows, columns) with -1 for a whole axis. Leading axes count as rows.

    `scale` is the rule that turns a block's amax into its scale, or a fixed number:

    - "fp32": amax lands on the format's largest value
    - "pow2": the same, rounded to a power of two so that nothing clips
    - "e8m0_up": the smallest power of two that avoids clipping (Transformer Engine's MX)
    - "e8m0_floor": 2^(floor(log2 amax) − the format's top exponent), which can clip (OCP MX 1.0)
    - "e4m3": an E4M3 scale per block under one float32 scale per tensor (NVFP4)

    `hadamard` first rotates each run of 16 along the blocks, as NVFP4's weight gradient does.
    `saturate` defaults to True under a rule, and to the format's own default under a fixed scale.

    >>> Scheme("e4m3", block=(1, 32), scale="e8m0_up") == SCHEMES["mxfp8"]
    True
    """

    format: Format
    block: tuple[int, int] | None
    scale: str | float
    rounding: str
    hadamard: bool
    saturate: bool

    def __init__(
        self,
        format: FormatLike,
        block: tuple[int, int] | None = None,
        scale: str | float = "fp32",
        rounding: str = "nearest_even",
        hadamard: bool = False,
        saturate: bool | None = None,
    ) -> None:
        format, block = get_format(format), _checked_block(block)
        require_choice("rounding", rounding, kernels.ROUNDINGS)
        if isinstance(scale, Real) and not isinstance(scale, bool):
            scale = float(scale)
            if not 2.0**-128 <= scale <= 2.0**127:
                raise ValueError(f"A fixed scale must be between 2^-128 and 2^127, not {scale!r}.")
            if block is not None:
                raise ValueError(
                    "A fixed scale is the same for every block. Use block=None, or a scale rule."
                )
        else:
            require_choice("scale rule", scale, SCALE_RULES)
            if format.max < 1 or (scale == "e4m3" and format.max * 448 > arithmetic.FLOAT32_MAX):
                raise ValueError(f"scale={scale!r} cannot aim at {format}'s largest value, {format.max:.3g}.")
            saturate = True if saturate is None else saturate
        vars(self).update(
            format=format,
            block=block,
            scale=scale,
            rounding=rounding,
            hadamard=bool(hadamard),
            saturate=resolve_saturate(format, saturate),
        )

    @cached_property
    def grid(self) -> kernels.Grid:
        return kernels.make_grid(self.format, self.rounding, self.saturate)

    @cached_property
    def rule(self) -> kernels.ScaleRule:
        if isinstance(self.scale, str):
            kind = SCALE_RULES[self.scale]
            floor_rule = kind == arithmetic.E8M0_FLOOR
            factor = 2.0**-self.format.max_exponent if floor_rule else reciprocal(self.format.max)
            return kernels.ScaleRule(kind, factor, arithmetic.FLOAT32_MAX)
        return kernels.ScaleRule(arithmetic.FIXED, self.scale, reciprocal(self.scale))

    # These four make it a `Quantizer`.
    has_state: ClassVar[bool] = False

    @property
    def scheme(self) -> "Scheme":
        return self

    def scaling(self, state: None) -> tuple["Scheme", kernels.ScaleRule]:
        return self, self.rule

    def describe(self) -> str:
        parts = [str(self.format)]
        if self.scale != 1:
            sides = ["all" if side == -1 else str(side) for side in self.block or ()]
            parts.append(f"{self.scale} scale per {'×'.join(sides) or 'tensor'}")
        if self.rounding != "nearest_even":
            parts.append(self.rounding)
        if self.hadamard:
            parts.append("Hadamard")
        return ", ".join(parts)

    @property
    def commutes_with_transpose(self) -> bool:
        square = self.block is None or self.block[0] == self.block[1]
        return square and not self.hadamard and self.rounding != "stochastic"

    @property
    def rotates_columns(self) -> bool:
        """Whether the Hadamard transform follows column blocks down the columns."""
        return self.hadamard and self.block is not None and self.block[1] == 1 and self.block[0] != 1

    @property
    def bits_per_value(self) -> float:
        """Storage per value, with its share of a block's scale. A scale for a whole axis counts as free."""
        if self.block is None or -1 in self.block:
            return self.format.bits
        return self.format.bits + (32 if self.scale in ("fp32", "pow2") else 8) / (
            self.block[0] * self.block[1]
        )

    def __str__(self) -> str:
        return scheme_name(self) or repr(self)

    def __repr__(self) -> str:
        defaults = Scheme(self.format) if isinstance(self.scale, str) else Scheme(self.format, scale=1.0)
        shown = [
            f.name
            for f in fields(self)
            if f.name == "scale" or getattr(self, f.name) != getattr(defaults, f.name)
        ]
        return f"Scheme({format_code(self.format)}, {', '.join(f'{n}={getattr(self, n)!r}' for n in shown)})"


def reciprocal(value: float) -> float:
    """1 / value in float32, and no larger than float32 allows."""
    return float(np.float32(min(1 / float(np.float32(value)), arithmetic.FLOAT32_MAX)))


def _checked_block(block: Any) -> tuple[int, int] | None:
    if block is None:
        return None
    if not isinstance(block, tuple | list) or len(block) != 2 or 0 in block:
        raise ValueError(
            f"block must be None or (rows, columns), each positive or -1 for all, not {block!r}."
        )
    rows, columns = (require_integer("A block's side", side, -1) for side in block)
    return None if rows == columns == -1 else (rows, columns)


SchemeLike = Scheme | FormatLike

SCHEMES = {
    "fp8": Scheme("e4m3"),
    "fp8_rowwise": Scheme("e4m3", (1, -1), "pow2"),
    "fp8_block": Scheme("e4m3", (1, 128), "pow2"),
    "mxfp8": Scheme("e4m3", (1, 32), "e8m0_up"),
    "mxfp4": Scheme("e2m1", (1, 32), "e8m0_floor"),
    "nvfp4": Scheme("e2m1", (1, 16), "e4m3"),
}
_BY_NAME = SCHEMES | {name: Scheme(format, scale=1.0) for name, format in FORMATS.items()}


def get_scheme(scheme: SchemeLike) -> Scheme:
    """The `Scheme` that a preset's name stands for. A format stands for a plain cast: a fixed scale of 1."""
    if isinstance(scheme, Scheme):
        return scheme
    if isinstance(scheme, Format | torch.dtype):
        return Scheme(scheme, scale=1.0)
    require_choice("scheme", scheme, _BY_NAME)
    return _BY_NAME[scheme]


def scheme_name(scheme: Scheme) -> str | None:
    """The shortest name that `get_scheme` knows this scheme by."""
    return next((name for name, known in _BY_NAME.items() if known == scheme), None)


def scheme_code(scheme: Scheme) -> str:
    """Python source that gives this scheme to a `precision_lab` call."""
    name = scheme_name(scheme)
    return repr(name) if name else f"lab.{scheme!r}".replace("(Format(", "(lab.Format(")
