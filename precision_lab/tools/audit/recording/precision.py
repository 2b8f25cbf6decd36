"""What an op rounds to: a float format, an integer dtype or a quantiser's levels."""

import math
from functools import cache
from typing import NamedTuple

import torch

from precision_lab.core.common.display import dtype_name
from precision_lab.core.formats import Format, get_format
from .tensors import plain


class Precision(NamedTuple):
    """The digits and the range that an op's result has."""

    name: str
    bits: int
    roundoff: float  # the largest relative error of one rounding
    lowest: float
    highest: float
    min_normal: float  # smaller magnitudes lose digits
    smallest: float  # half of this becomes zero
    wraps: bool = False  # an integer dtype, which is exact until it leaves its range

    def __str__(self) -> str:
        return self.name

    @property
    def quantises(self) -> bool:
        """Whether it has 8 bits or fewer, where rounding is expected and only the range is judged."""
        return self.bits <= 8 and not self.wraps

    @property
    def has_short_range(self) -> bool:
        """Whether it ends far below float32's largest value, as fp16 does and bf16 does not."""
        return self.highest < 1e30

    def holds(self, x: torch.Tensor) -> bool:
        """Returns whether all of x is within the range."""
        low, high = map(float, plain(x).aminmax())
        return self.lowest - 1 < low <= high < self.highest + 1


def of_format(format: Format) -> Precision:
    top = format.max
    return Precision(
        str(format), format.bits, format.eps / 2, -top, top, format.min_normal, format.min_subnormal
    )


@cache
def of_dtype(dtype: torch.dtype) -> Precision | None:
    """Returns the dtype's precision, or None for the shadow's own dtypes, bool and E8M0 (only scales)."""
    if dtype in (torch.int8, torch.uint8, torch.int16, torch.int32):
        limits = torch.iinfo(dtype)
        return Precision(dtype_name(dtype), limits.bits, 0.0, limits.min, limits.max, 0.0, 0.0, wraps=True)
    try:
        return of_format(get_format(dtype)) if dtype.is_floating_point and dtype.itemsize < 8 else None
    except ValueError:
        return None


INT64 = Precision("int64", 64, 0.0, -(2**63), 2**63 - 1, 0.0, 0.0, wraps=True)


def of_levels(lowest: float, highest: float) -> Precision:
    """Returns the precision of a quantiser that rounds to the whole numbers in this range."""
    bits = min(max(math.ceil(math.log2(max(highest - lowest, 1) + 1)), 1), 8)
    return Precision(f"levels {lowest:g} to {highest:g}", bits, 2.0**-bits, lowest, highest, 1.0, 1.0)
