"""One matrix product, as the emulation and every backend take it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch

from ...common.errors import Unsupported
from ...formats import FP32, Format
from ...hardware import GPU
from ...kernels import ScaleRule
from ...kernels.allocation import copy_of
from ..casts.cast import cast
from ..casts.custom import Custom
from ..casts.quantize import Quantized, quantize_by_rule
from ..casts.scheme import Scheme
from ..casts.user_function import OUTSIDE_A_RUN, Context

# The `kernel` of an emulated product, unless its accumulator is narrow or a tensor core's.
IN_FLOAT32 = "float32 matmul of the quantised values"
IN_BFLOAT16 = "bf16 matmul of the quantised values, which are exact in bf16, into float32"


@dataclass(frozen=True, eq=False)
class Factor:
    """One side of a product, with the reduction along its last axis. It is quantised when first needed."""

    tensor: torch.Tensor
    scheme: Scheme
    rule: ScaleRule
    seed: int | None = None
    read_back: Callable[[], Quantized] | None = None  # fetches the result, if it is quantised already
    context: Context = field(default=OUTSIDE_A_RUN, kw_only=True)  # for a user's function

    @cached_property
    def quantized(self) -> Quantized:
        if self.read_back:
            return self.read_back()
        if isinstance(self.scheme, Custom):
            return self.scheme.apply(self.tensor, self.context)
        return quantize_by_rule(self.tensor, self.scheme, self.rule, self.seed)

    def transposed(self) -> "Factor":
        """Returns the factor of the transposed matrix, which reuses this one's quantisation."""
        return Factor(self.tensor.mT, self.scheme, self.rule, read_back=self.quantized._transposed)


@dataclass(frozen=True, eq=False)
class Contraction:
    """One product, left @ rightᵀ + addend. Leading axes are batches, and broadcast."""

    left: Factor
    right: Factor
    addend: torch.Tensor | None = None  # broadcasts to `shape`
    accumulate: Format = FP32
    out: Format = FP32
    gpu: GPU | None = None
    promote_every: int | None = None
    stored_as: torch.dtype = torch.float32  # what the caller converts the result to, so a kernel may round it
    split_accumulator: bool | None = None  # without `gpu`, how a real FP8 kernel should add
    split_k: int | None = None  # this many terms are summed apart, and the parts are added in float32

    @property
    def factors(self) -> tuple[Factor, Factor]:
        return self.left, self.right

    @property
    def schemes(self) -> tuple[Scheme, Scheme]:
        return self.left.scheme, self.right.scheme

    @property
    def quantized(self) -> tuple[Quantized, Quantized]:
        return self.left.quantized, self.right.quantized

    @property
    def shape(self) -> tuple[int, ...]:
        left, right = self.left.tensor.shape, self.right.tensor.shape
        batch = left[:-2] if left[:-2] == right[:-2] else torch.broadcast_shapes(left[:-2], right[:-2])
        return *batch, left[-2], right[-2]

    @property
    def length(self) -> int:
        """K, the length of the reduction."""
        return self.left.tensor.shape[-1]

    @property
    def device(self) -> torch.device:
        return self.left.tensor.device

    @property
    def is_plain(self) -> bool:
        """Whether both factors are cast with no scale or rotation."""
        return all(scheme.scale == 1 and not scheme.hadamard for scheme in self.schemes)

    def copied(self) -> "Contraction":
        """Returns the same product of copied tensors, so that statistics read later ignore the originals."""
        left = replace(self.left, tensor=copy_of(self.left.tensor))
        right = replace(self.right, tensor=copy_of(self.right.tensor.mT).mT)
        return replace(self, left=left, right=right)

    def elements(self, factor: Factor) -> torch.Tensor:
        """Returns the stored numbers of one factor, dense, in float32 or bfloat16."""
        x, scheme = factor.tensor, factor.scheme
        if not self.is_plain or scheme.rounding == "stochastic":
            return factor.quantized.compact_elements
        if x.dtype == scheme.format.dtype == torch.bfloat16 and not scheme.saturate:
            return x if x.mT.is_contiguous() else x.contiguous()
        if x.mT.is_contiguous():  # casting the transpose keeps the memory order, also for a batch
            return cast(x.mT, scheme.format, scheme.rounding, scheme.saturate).float().mT
        return cast(x, scheme.format, scheme.rounding, scheme.saturate).float()


class Computed(NamedTuple):
    """A contraction's result, and what computed it."""

    backend: str
    kernel: str
    contraction: Contraction  # with its factors as this backend quantised them
    output: torch.Tensor
    accumulator: Callable[[], torch.Tensor]  # a real kernel with a narrow output has to run again to show it
    rerun: Callable[[], object]  # the matrix kernel alone
    why_emulated: str = ""  # set where "auto" looked for a real kernel and found none


def round_output(accumulator: torch.Tensor, format: Format) -> torch.Tensor:
    return accumulator if format == FP32 else cast(accumulator, format)


def require_no_function(schemes: tuple[Scheme, Scheme], multiplier: object) -> None:
    """Raises `Unsupported` if a scheme is a user's function. `multiplier` names the kernel or the GPU."""
    for scheme in schemes:
        if isinstance(scheme, Custom):
            raise Unsupported(
                f"{multiplier} multiplies stored elements, and the function {scheme} shows only their values"
            )


def check_rotation(left: Scheme, right: Scheme) -> None:
    if left.hadamard != right.hadamard or left.rotates_columns or right.rotates_columns:
        raise ValueError("A Hadamard transform cancels in a product only if both operands have it along K.")


def check_promotion(gpu: GPU | None, promote_every: int | None) -> None:
    if promote_every and gpu is None:
        raise ValueError("promote_every describes a tensor core's accumulator. Name the GPU with hardware=.")
