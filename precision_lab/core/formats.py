"""Formats as data. Every limit of a floating-point format is derived from four facts."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cached_property

import torch

from .common.errors import require_choice, require_integer

SPECIALS = ("ieee", "fn", "fnuz", "none")
# QLoRA's NormalFloat (Dettmers et al., 2023): quantiles of the normal distribution, each a float32.
NF4_LEVELS = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)


@dataclass(frozen=True, init=False)
class Format:
    """A signed binary format with subnormals, whose values all fit in float32.

    `specials` says which codes are not numbers:

    - "ieee": the top exponent holds infinity and NaN (fp16, E5M2)
    - "fn": no infinity; only the all-ones code is NaN (E4M3)
    - "fnuz": no infinity; the code of −0 is NaN
    - "none": every code is a number (E2M1)

    `bias` defaults to 2^(exponent_bits − 1) − 1, and to one more for "fnuz".

    >>> Format(4, 3, specials="fn").max
    448.0
    """

    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: str
    name: str = field(compare=False)

    def __init__(
        self,
        exponent_bits: int,
        mantissa_bits: int,
        bias: int | None = None,
        specials: str = "ieee",
        name: str | None = None,
    ) -> None:
        require_choice("specials", specials, SPECIALS)
        exponent_bits = require_integer("exponent_bits", exponent_bits, 1, 8)
        mantissa_bits = require_integer("mantissa_bits", mantissa_bits, 0, 23)
        if bias is None:
            bias = 2 ** (exponent_bits - 1)
            if specials != "fnuz":
                bias -= 1
        vars(self).update(
            exponent_bits=exponent_bits,
            mantissa_bits=mantissa_bits,
            bias=bias,
            specials=specials,
            name=name or f"custom e{exponent_bits}m{mantissa_bits}",
        )
        if not -126 <= require_integer("bias", bias, -1024, 1024) <= 127 or self.max >= 2.0**128:
            raise ValueError(
                f"{self!r} has normal exponents outside float32's −126 to 127, and emulated values are held "
                "in float32. Change its bias, or use fewer exponent bits or specials='ieee'."
            )
        if self.max == 0:
            raise ValueError(f"{self!r} has no number but zero. Give it more bits, or specials='none'.")

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @cached_property
    def max(self) -> float:
        """The largest finite value."""
        per_binade = 2**self.mantissa_bits
        special_codes = {"ieee": per_binade, "fn": 1}.get(self.specials, 0)
        exponent, mantissa = divmod(2 ** (self.bits - 1) - 1 - special_codes, per_binade)
        if exponent == 0:
            return mantissa * self.min_subnormal
        return (1 + mantissa / per_binade) * 2.0 ** min(exponent - self.bias, 1023)

    @property
    def min(self) -> float:
        """The most negative finite value."""
        return -self.max

    @property
    def max_exponent(self) -> int:
        return math.frexp(self.max)[1] - 1

    @property
    def min_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def min_subnormal(self) -> float:
        return self.min_normal * self.eps

    @property
    def eps(self) -> float:
        """The spacing of normal values, relative to the power of two below them."""
        return 2.0**-self.mantissa_bits

    @property
    def dtype(self) -> torch.dtype | None:
        """The torch dtype with exactly these values, if there is one."""
        return next((dtype for dtype, known in _BY_DTYPE.items() if known == self), None)

    def decode(self, code: int) -> float:
        """Returns the value of a bit pattern, which holds the sign, then the exponent, then the mantissa.

        >>> FORMATS["e4m3"].decode(0b0_0111_100), bin(FORMATS["e4m3"].encode(-1.5))
        (1.5, '0b10111100')
        """
        sign, magnitude = divmod(require_integer("code", code, 0, 2**self.bits - 1), 2 ** (self.bits - 1))
        exponent, mantissa = divmod(magnitude, 2**self.mantissa_bits)
        leading_bit = 1 if exponent else 0  # a subnormal has none
        value = (leading_bit + mantissa * self.eps) * 2.0 ** (max(exponent, 1) - self.bias)
        if value > self.max or (self.specials == "fnuz" and sign and not magnitude):
            value = math.inf if self.specials == "ieee" and not mantissa else math.nan
        return -value if sign else value

    def encode(self, value: float) -> int:
        """Returns the bit pattern of a value that the format holds. `cast` gives the nearest such value."""
        sign_bit = 2 ** (self.bits - 1)
        if math.isnan(value):
            code = sign_bit if self.specials == "fnuz" else sign_bit - 1
        else:
            code = bisect_left(range(sign_bit), True, key=lambda code: not self.decode(code) < abs(value))
            if math.copysign(1, value) < 0:
                code += sign_bit
        if code >= 2 * sign_bit or repr(self.decode(code)) != repr(float(value)):
            raise ValueError(f"{self} does not hold {value!r}. Round it with lab.cast first.")
        return code

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        widths = f"{self.exponent_bits}, {self.mantissa_bits}"
        return f"Format({widths}, bias={self.bias}, specials={self.specials!r})"


class ListedFormat(Format):
    """A format with no exponent, whose codes stand for a short list of numbers.

    It has no subnormals, no −0 and nothing to overflow to. `eps` is its finest step, relative to `max`.
    """

    levels: tuple[float, ...]  # the number that each code stands for

    def __init__(self, levels: tuple[float, ...], name: str) -> None:
        bits = (len(levels) - 1).bit_length()
        vars(self).update(
            exponent_bits=0, mantissa_bits=bits - 1, bias=0, specials="none", name=name, levels=levels
        )

    @cached_property
    def max(self) -> float:
        return max(self.levels)

    @cached_property
    def min(self) -> float:
        return min(self.levels)

    @cached_property
    def min_normal(self) -> float:
        return min(abs(level) for level in self.levels if level)

    @property
    def min_subnormal(self) -> float:
        return self.min_normal

    @property
    def eps(self) -> float:
        return self.min_normal / self.max

    def decode(self, code: int) -> float:
        return self.levels[require_integer("code", code, 0, len(self.levels) - 1)]

    def encode(self, value: float) -> int:
        if value not in self.levels:
            raise ValueError(f"{self} does not hold {value!r}. Round it with lab.cast first.")
        return self.levels.index(value)

    def __repr__(self) -> str:
        return f"get_format({self.name!r})"


class IntegerFormat(ListedFormat):
    """A signed integer format, in two's complement.

    >>> FORMATS["int4"].min, FORMATS["int4"].max, FORMATS["int4"].decode(0b1111)
    (-8.0, 7.0, -1.0)
    """

    def __init__(self, bits: int) -> None:
        half = 2 ** (bits - 1)
        super().__init__(tuple(map(float, (*range(half), *range(-half, 0)))), f"int{bits}")


NF4 = ListedFormat(NF4_LEVELS, "nf4")
# Only scales are stored in UE5M3. A scale has no sign, so it takes 8 bits.
UE5M3 = Format(5, 3, specials="fn", name="ue5m3")

FormatLike = Format | str | torch.dtype

FORMATS = {
    known.name: known
    for known in (
        Format(8, 23, name="fp32"),
        Format(8, 10, name="tf32"),
        Format(8, 7, name="bf16"),
        Format(5, 10, name="fp16"),
        Format(4, 3, specials="fn", name="e4m3"),
        Format(5, 2, name="e5m2"),
        Format(4, 3, specials="fnuz", name="e4m3fnuz"),
        Format(5, 2, specials="fnuz", name="e5m2fnuz"),
        Format(3, 2, specials="none", name="e3m2"),
        Format(2, 3, specials="none", name="e2m3"),
        Format(2, 1, specials="none", name="e2m1"),
        *map(IntegerFormat, range(2, 9)),
        NF4,
    )
}
FP32, TF32, BF16, FP16, E4M3, E5M2 = (FORMATS[n] for n in ("fp32", "tf32", "bf16", "fp16", "e4m3", "e5m2"))

_BY_DTYPE = {
    torch.float32: FP32,
    torch.bfloat16: BF16,
    torch.float16: FP16,
    torch.float8_e4m3fn: E4M3,
    torch.float8_e5m2: E5M2,
    torch.float8_e4m3fnuz: FORMATS["e4m3fnuz"],
    torch.float8_e5m2fnuz: FORMATS["e5m2fnuz"],
}


def get_format(format: FormatLike) -> Format:
    """Returns the `Format` that a name or a torch dtype stands for."""
    if isinstance(format, Format):
        return format
    if isinstance(format, torch.dtype) and format in _BY_DTYPE:
        return _BY_DTYPE[format]
    require_choice("format", format, FORMATS)
    return FORMATS[str(format)]


def format_code(format: Format) -> str:
    """Returns Python source that gives this format to a `precision_lab` call."""
    return next((repr(name) for name, known in FORMATS.items() if known == format), repr(format))
