"""GPUs as data: how each one's tensor cores add."""

from dataclasses import dataclass, replace
from typing import Any

from .common.errors import require_choice, require_integer
from .formats import FP16, FP32, Format, FormatLike, get_format


def _as_tuple(items: Any) -> tuple[Any, ...]:
    return tuple(items) if isinstance(items, tuple | list) else (items,)


@dataclass(frozen=True)
class TensorCore:
    """One kind of matrix instruction.

    A step adds `terms` exact products and the running sum at once. It finds the largest exponent e among
    them, truncates each to a multiple of 2^(e − `fraction_bits`), and adds them exactly. An fp32 accumulator
    then truncates the sum to `sum_bits` fraction bits, and an fp16 one rounds it to nearest even.
    """

    formats: tuple[FormatLike, ...]  # a and b may each be any of these
    terms: int
    fraction_bits: int
    sum_bits: int = 23
    accumulators: tuple[str, ...] = ("fp32", "fp16")
    # The lowest that e can be, with an fp32 and with an fp16 accumulator.
    lowest_exponents: tuple[int, int] = (-133, -21)
    # The block scales that the instruction applies itself, each as ("e8m0" or "e4m3", block length).
    block_scales: tuple[tuple[str, int], ...] = ()
    exact_group: int = 1  # this many products are added exactly first, and aligned by their scales alone

    def __post_init__(self) -> None:
        vars(self).update(
            formats=tuple(map(get_format, _as_tuple(self.formats))),
            accumulators=_as_tuple(self.accumulators),
            lowest_exponents=_as_tuple(self.lowest_exponents),
            block_scales=tuple(map(tuple, self.block_scales)),
        )
        if len(self.lowest_exponents) != 2:
            raise ValueError("lowest_exponents needs two numbers: for an fp32 and an fp16 accumulator.")
        if any(get_format(format).mantissa_bits > 11 for format in self.formats):
            raise ValueError("A tensor core's formats can have at most 11 mantissa bits.")
        require_integer("terms", self.terms, 1, 256)
        require_integer("fraction_bits", self.fraction_bits, 1, 40)
        require_integer("sum_bits", self.sum_bits, 1, 23)
        for exponent in self.lowest_exponents:
            require_integer("A lowest exponent", exponent, -200, 0)
        for accumulator in self.accumulators:
            require_choice("accumulator", accumulator, ("fp32", "fp16"))
        if self.terms % require_integer("exact_group", self.exact_group, 1):
            raise ValueError(f"exact_group={self.exact_group} does not divide terms={self.terms}.")
        for kind, length in self.block_scales:
            require_choice("block scale", kind, ("e8m0", "e4m3"))
            if length % self.group or (kind == "e4m3" and self.exact_group == 1):
                raise ValueError(
                    f"Blocks of {length} with {kind} scales need an exact_group that divides them."
                )

    @property
    def group(self) -> int:
        """How many products of a step share their scales."""
        return self.exact_group if self.exact_group > 1 else self.terms

    def lowest_exponent(self, accumulator: Format) -> int:
        return self.lowest_exponents[(FP32, FP16).index(accumulator)]


@dataclass(frozen=True)
class GPU:
    """A named set of tensor cores. The first one that fits a product runs it."""

    name: str
    cores: tuple[TensorCore, ...]
    capabilities: tuple[tuple[int, int], ...] = ()  # the CUDA compute capabilities of the real cards

    def __post_init__(self) -> None:
        vars(self).update(cores=_as_tuple(self.cores), capabilities=tuple(map(tuple, self.capabilities)))
        if not all(isinstance(core, TensorCore) for core in self.cores):
            raise TypeError("A GPU's cores must be TensorCore values.")

    def __str__(self) -> str:
        return self.name


def _wide_cores(terms: int, fraction_bits: int, lowest_exponents: tuple[int, int]) -> tuple[TensorCore, ...]:
    """Returns one generation's tensor cores for fp16, bf16 and tf32."""
    fp16 = TensorCore(("fp16",), terms, fraction_bits, lowest_exponents=lowest_exponents)
    bf16 = replace(fp16, formats=("bf16",), accumulators=("fp32",))
    return fp16, bf16, replace(bf16, formats=("tf32",), terms=terms // 2)


_FP8, _NARROW = ("e4m3", "e5m2"), ("e4m3", "e5m2", "e3m2", "e2m3", "e2m1")
_AMPERE, _HOPPER = _wide_cores(8, 24, (-132, -20)), _wide_cores(16, 25, (-133, -21))
_FP4_SCALES = (("e8m0", 32), ("e8m0", 16), ("e4m3", 16))
_BLACKWELL = (
    TensorCore(_NARROW, 32, 25),
    TensorCore(("e2m1",), 64, 35, 23, ("fp32",), (-139, -21), _FP4_SCALES, exact_group=16),
    TensorCore(_NARROW, 32, 25, accumulators=("fp32",), block_scales=(("e8m0", 32),)),
)

GPUS = {
    gpu.name: gpu
    for gpu in (
        GPU("v100", (TensorCore(("fp16",), 4, 23, lowest_exponents=(-131, -19)),), ((7, 0),)),
        GPU("t4", _AMPERE[:1], ((7, 5),)),
        GPU("a100", _AMPERE, ((8, 0), (8, 6))),  # 8.6 was measured on an A2
        GPU("ada", (*_AMPERE, TensorCore(_FP8, 16, 13, 13, lowest_exponents=(-132, -20))), ((8, 9),)),
        GPU("h100", (*_HOPPER, TensorCore(_FP8, 32, 13, 13)), ((9, 0),)),
        GPU("b200", (*_HOPPER, *_BLACKWELL), ((10, 0), (12, 0))),  # 12.0 is the RTX 50 and RTX PRO 6000
    )
}


def get_gpu(hardware: GPU | str) -> GPU:
    """Returns the `GPU` that a name of `GPUS` stands for."""
    if isinstance(hardware, GPU):
        return hardware
    require_choice("hardware", hardware, GPUS)
    return GPUS[hardware]
