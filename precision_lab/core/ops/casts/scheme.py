"""A scheme says how one tensor is quantised: its format, its blocks and the rule for their scales."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch

from ... import kernels
from ...common.errors import require_choice, require_flag
from ...formats import (
    BF16,
    E4M3,
    FORMATS,
    NF4,
    UE5M3,
    Format,
    FormatLike,
    ListedFormat,
    format_code,
    get_format,
)
from ...kernels.grids import GIVEN_RULE
from ...kernels.maths import arithmetic
from . import scheme_checks as checks
from .cast import resolve_saturate
from .hadamard import SIZES
from .user_function import ScaleFunction, function_name

SCALE_RULES = {
    "fp32": arithmetic.QUOTIENT,
    "pow2": arithmetic.POWER_OF_TWO,
    "e8m0_up": arithmetic.E8M0_UP,
    "e8m0_floor": arithmetic.E8M0_FLOOR,
    "e4m3": arithmetic.TWO_LEVEL,
    "ue5m3": arithmetic.TWO_LEVEL,
    "mse": arithmetic.QUOTIENT,  # of the amax that is left after clipping
}
SCALE_FORMATS = {"e4m3": E4M3, "ue5m3": UE5M3}
FOUR_OVER_SIX = {"mae": arithmetic.LEAST_ABSOLUTE, "mse": arithmetic.LEAST_SQUARES}
FLOAT32_EPS = 2.0**-23


@dataclass(frozen=True, init=False)
class Scheme:
    """How to quantise a tensor. A scale is always a decode scale: value = element × scale.

    `block` is None for one scale, or (rows, columns) with -1 for a whole axis. Leading axes count as rows.

    `scale` is the rule that gives a block its scale, or a fixed number:

    - "fp32": amax lands on the format's largest value
    - "pow2": the same, rounded to a power of two so that nothing clips
    - "e8m0_up": the smallest power of two that avoids clipping (Transformer Engine's MX)
    - "e8m0_floor": 2^(floor(log2 amax) − the format's top exponent), which can clip (OCP MX 1.0)
    - "e4m3": an E4M3 scale per block under one float32 scale per tensor (NVFP4)
    - "ue5m3": the same, with scales of a wider range
    - "mse": the float32 scale whose clipping gives the least squared error; never worse than "fp32"
    - a function: it takes float32 blocks × values, and returns a decode scale for each block

    `hadamard` first rotates each run of 16 (or True), 32, 64, 128 or 256 along the blocks.
    `saturate` defaults to True under a rule, and to the format's own default under a fixed scale.

    Under a rule, integers are symmetric: int8 is round(x / (amax / 127)), from −127 to 127. `zero_point`
    spreads each block's range over all the codes instead. `convention` is "torchao" or "compressed_tensors",
    for that library's bits.

    `tensor_scale` fixes the second level of "e4m3" and "ue5m3", as a server's calibrated scale does.

    The other settings are Transformer Engine's. `amax_epsilon` is a floor under each amax. For NVFP4,
    `four_over_six` ("mae" or "mse") takes a block's amax to 4 where that errs less than 6, `scale_max` is
    the block scale that the tensor's amax gets, and `row_scaled` gives each row a second level of its own.

    >>> Scheme("e4m3", block=(1, 32), scale="e8m0_up") == SCHEMES["mxfp8"]
    True
    """

    format: Format
    block: tuple[int, int] | None
    scale: str | float | ScaleFunction
    rounding: str
    hadamard: bool | int
    saturate: bool
    zero_point: bool = field(default=False, kw_only=True)
    convention: str | None = field(default=None, kw_only=True)
    four_over_six: str | None = field(default=None, kw_only=True)
    scale_max: int | None = field(default=None, kw_only=True)
    row_scaled: bool = field(default=False, kw_only=True)
    amax_epsilon: float = field(default=0.0, kw_only=True)
    tensor_scale: float | None = field(default=None, kw_only=True)

    def __init__(
        self,
        format: FormatLike,
        block: tuple[int, int] | None = None,
        scale: str | float | ScaleFunction = "fp32",
        rounding: str = "nearest_even",
        hadamard: bool | int = False,
        saturate: bool | None = None,
        *,
        zero_point: bool = False,
        convention: str | None = None,
        four_over_six: str | None = None,
        scale_max: int | None = None,
        row_scaled: bool = False,
        amax_epsilon: float = 0.0,
        tensor_scale: float | None = None,
    ) -> None:
        format, block = get_format(format), checks.checked_block(block)
        require_choice("rounding", rounding, kernels.ROUNDINGS)
        scale = checks.checked_scale(scale, block, SCALE_RULES)
        if saturate is None and not isinstance(scale, float):
            saturate = True
        vars(self).update(
            format=format,
            block=block,
            scale=scale,
            rounding=rounding,
            hadamard=checks.checked_hadamard(hadamard),
            saturate=resolve_saturate(format, saturate),
            zero_point=require_flag("zero_point", zero_point),
            convention=convention,
            four_over_six=four_over_six,
            scale_max=checks.checked_scale_max(scale_max, SCALE_FORMATS.get(str(scale))),
            row_scaled=require_flag("row_scaled", row_scaled),
            amax_epsilon=checks.checked_epsilon(amax_epsilon),
            tensor_scale=checks.checked_tensor_scale(tensor_scale),
        )
        checks.check_together(self)

    @cached_property
    def scale_format(self) -> Format | None:
        """The format of the block scales, under a rule with two levels of scale. Otherwise None."""
        return SCALE_FORMATS.get(str(self.scale))

    @cached_property
    def amax_divisor(self) -> float:
        """What an amax is divided by to give the second level: 448 × 6 for NVFP4, or 0 with one level."""
        if not self.scale_format:
            return 0.0
        largest_scale = self.scale_max or self.scale_format.max
        return largest_scale * self.format.max

    @cached_property
    def chooses_scales_first(self) -> bool:
        """Whether a block's amax is not enough, so that the scales take a pass of their own."""
        searches = callable(self.scale) or self.scale == "mse" or self.four_over_six is not None
        return searches or self.zero_point or self.row_scaled

    @cached_property
    def fits_bfloat16(self) -> bool:
        """Whether element × block scale is exact in bfloat16, leaving out one scale for the whole tensor.

        This counts significant bits. Below 2^−126, bfloat16's subnormals have fewer of them than float32's.
        """
        if self.format == NF4 or self.zero_point or self.row_scaled or callable(self.scale):
            return False
        leaves_a_scale = self.scale_format or (self.block is None and self.scale != 1)
        if leaves_a_scale and self.format.max > 2.0**32:  # products of such elements could overflow float32
            return False
        bits = self.format.mantissa_bits + (0 if isinstance(self.format, ListedFormat) else 1)
        if self.scale_format:
            bits += self.scale_format.mantissa_bits + 1
        elif self.block and self.scale not in ("pow2", "e8m0_up", "e8m0_floor"):
            return False
        return bits <= BF16.mantissa_bits + 1

    @property
    def hadamard_size(self) -> int:
        """How many values are rotated together, or 0 with no rotation."""
        return SIZES[0] if self.hadamard is True else int(self.hadamard)

    @cached_property
    def grid(self) -> kernels.Grid:
        """The format and its rounding, as the numbers that a kernel takes."""
        grid = kernels.make_grid(self.format, self.rounding, self.saturate)
        if not (self.zero_point or self.convention or isinstance(self.scale, float)) and grid.centre:
            grid = grid._replace(centre=0.0, clips_at=grid.largest)  # the most negative code goes unused
        if self.convention == "compressed_tensors":
            return grid._replace(scaling=arithmetic.DIVIDE_AND_SHIFT)
        if self.convention == "torchao" and self.format == NF4:
            return grid._replace(kind=arithmetic.SHORT_NF4)
        if self.convention == "torchao" or self.scale_format:
            return grid._replace(scaling=arithmetic.MULTIPLY)
        return grid._replace(scaling=arithmetic.DIVIDE) if callable(self.scale) else grid

    @cached_property
    def rule(self) -> kernels.ScaleRule:
        """The scale rule, as the numbers that a kernel takes."""
        if callable(self.scale):
            return GIVEN_RULE
        if not isinstance(self.scale, str):
            return kernels.ScaleRule(arithmetic.FIXED, self.scale, reciprocal(self.scale))
        kind = FOUR_OVER_SIX[self.four_over_six] if self.four_over_six else SCALE_RULES[self.scale]
        floor_rule = kind == arithmetic.E8M0_FLOOR
        factor = 2.0**-self.format.max_exponent if floor_rule else reciprocal(self.format.max)
        rule = kernels.ScaleRule(kind, factor, arithmetic.FLOAT32_MAX, self.amax_epsilon)
        if self.scale_format:
            largest = self.scale_format.max
            return rule._replace(
                scale_max=float(self.scale_max or largest),
                scale_format_max=largest,
                fixed_amax=(self.tensor_scale or 0.0) * self.amax_divisor,
            )
        if kind == arithmetic.QUOTIENT and isinstance(self.format, ListedFormat):
            return self._step_rule(rule)
        return rule

    def _step_rule(self, rule: kernels.ScaleRule) -> kernels.ScaleRule:
        """Returns the rule for integers and NF4.

        It divides an amax by the steps above zero or, with a zero point, a whole range by all the steps.
        """
        if self.zero_point:
            rule = rule._replace(kind=arithmetic.AFFINE, factor=2 * self.grid.clips_at)
        else:
            rule = rule._replace(kind=arithmetic.STEP, factor=self.grid.clips_at)
        if self.convention == "torchao" and self.format != NF4:
            return rule._replace(least_step=FLOAT32_EPS)
        return rule._replace(empty_step=FLOAT32_EPS) if self.convention == "compressed_tensors" else rule

    # With these, a recipe can treat it as it does a `Delayed`.
    has_state: ClassVar[bool] = False

    @property
    def scheme(self) -> "Scheme":
        return self

    def describe(self) -> str:
        parts = [str(self.format)]
        if self.scale != 1:
            sides = ["all" if side == -1 else str(side) for side in self.block or ()]
            parts.append(f"{_setting_text(self.scale, str)} scale per {'×'.join(sides) or 'tensor'}")
        if self.rounding != "nearest_even":
            parts.append(self.rounding)
        if self.hadamard:
            parts.append("Hadamard" if self.hadamard is True else f"Hadamard {self.hadamard}")
        phrases = {
            "zero_point": "zero point",
            "convention": f"as in {self.convention}",
            "four_over_six": f"four over six by {self.four_over_six}",
            "scale_max": f"scales aimed at {self.scale_max}",
            "row_scaled": "second level per row",
            "tensor_scale": f"second level fixed at {self.tensor_scale or 0:g}",
            "amax_epsilon": f"amax at least {self.amax_epsilon:g}",
        }
        return ", ".join(parts + [phrase for name, phrase in phrases.items() if getattr(self, name)])

    @property
    def commutes_with_transpose(self) -> bool:
        """Whether quantising a matrix's transpose gives the transpose of the quantised matrix."""
        square = self.block is None or self.block[0] == self.block[1]
        return (
            square and not self.hadamard and self.rounding != "stochastic" and not self.chooses_scales_first
        )

    @property
    def rotates_columns(self) -> bool:
        """Whether the Hadamard transform follows column blocks down the columns."""
        return bool(self.hadamard) and self.block is not None and self.block[1] == 1 and self.block[0] != 1

    @property
    def bits_per_value(self) -> float:
        """Storage per value, with its share of a block's scale. A scale for a whole axis counts as free."""
        if self.block is None or -1 in self.block:
            return self.format.bits
        scale_bits = 8 if self.scale_format or self.scale in ("e8m0_up", "e8m0_floor") else 32
        zero_point_bits = self.format.bits if self.zero_point else 0
        return self.format.bits + (scale_bits + zero_point_bits) / (self.block[0] * self.block[1])

    def __str__(self) -> str:
        return scheme_name(self) or repr(self)

    def __repr__(self) -> str:
        defaults = Scheme(self.format, scale=1.0)
        if not isinstance(self.scale, float):
            defaults = replace(defaults, saturate=True)
        names = [setting.name for setting in fields(self)]
        shown = [name for name in names if name == "scale" or getattr(self, name) != getattr(defaults, name)]
        settings = ", ".join(f"{name}={_setting_text(getattr(self, name), repr)}" for name in shown)
        return f"Scheme({format_code(self.format)}, {settings})"


def _setting_text(value: object, text: Callable[[object], str]) -> str:
    return function_name(value) if callable(value) else text(value)


def reciprocal(value: float) -> float:
    """Returns 1 / value in float32, and no larger than float32 allows."""
    return float(np.float32(min(1 / float(np.float32(value)), arithmetic.FLOAT32_MAX)))


SchemeLike = Scheme | FormatLike

SCHEMES = {
    "fp8": Scheme("e4m3"),
    "fp8_rowwise": Scheme("e4m3", (1, -1), "pow2"),
    "fp8_block": Scheme("e4m3", (1, 128), "pow2"),
    "mxfp8": Scheme("e4m3", (1, 32), "e8m0_up"),
    "mxfp4": Scheme("e2m1", (1, 32), "e8m0_floor"),
    "nvfp4": Scheme("e2m1", (1, 16), "e4m3"),
    "nvfp4_4over6": Scheme("e2m1", (1, 16), "e4m3", four_over_six="mae", scale_max=256),
    "int8": Scheme("int8", (1, -1)),
    "int4": Scheme("int4", (1, 128)),
    "nf4": Scheme("nf4", (1, 64)),
}
_BY_NAME = SCHEMES | {
    name: Scheme(format, (1, 128)) if isinstance(format, ListedFormat) else Scheme(format, scale=1.0)
    for name, format in FORMATS.items()
    if name not in SCHEMES
}
# The longer name is unambiguous: the scheme "fp8" is current scaling, but the recipe "fp8" is delayed.
_BY_NAME["fp8_current"] = SCHEMES["fp8"]


def get_scheme(scheme: SchemeLike) -> Scheme:
    """Returns the `Scheme` that a preset's name stands for. A format stands for a plain cast, with scale 1.

    The scheme "fp8" is current scaling, with one scale from the tensor's own amax, and is also accepted as
    "fp8_current". The recipe "fp8" differs: it is delayed scaling.

    "int8", "int4" and "nf4" name both a preset and a format. Here they mean the preset. The other
    integers' names are scaled as "int4" is, so that a sweep over widths does not meet a plain cast.
    """
    if isinstance(scheme, Scheme):
        return scheme
    if isinstance(scheme, Format | torch.dtype):
        return Scheme(scheme, scale=1.0)
    require_choice("scheme", scheme, _BY_NAME)
    return _BY_NAME[scheme]


def scheme_name(scheme: Scheme) -> str | None:
    """Returns the first name that `get_scheme` knows this scheme by, or None if it has none."""
    return next((name for name, known in _BY_NAME.items() if known == scheme), None)


def scheme_code(scheme: Scheme) -> str:
    """Returns Python source that gives this scheme to a `precision_lab` call."""
    name = scheme_name(scheme)
    return repr(name) if name else f"lab.{scheme!r}".replace("(Format(", "(lab.Format(")
