"""What a quantisation did to a tensor, or a product to its result, in numbers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ...common.display import Displayed, counted, number, percent
from ...kernels import Totals
from ...kernels.mps import in_float64


def amax(x: torch.Tensor) -> float:
    """Returns the largest magnitude in x, or 0 if x is empty."""
    return max(abs(float(end)) for end in x.aminmax()) if x.numel() else 0.0


def norm(x: torch.Tensor) -> float:
    """Returns the Euclidean norm, also where the squares would overflow or underflow."""
    if 1e-20 < (squares := float(x.square().sum())) < math.inf:
        return math.sqrt(squares)
    largest = amax(x)
    return largest * float((in_float64(x) / largest).norm()) if 0 < largest < math.inf else largest


def relative(error_norm: float, exact_norm: float) -> float:
    """Returns error_norm / exact_norm. No error gives 0, and an error that is not finite gives infinity."""
    if error_norm == 0:
        return 0.0
    return error_norm / exact_norm if exact_norm and math.isfinite(error_norm) else math.inf


def error_with_decibels(rel_error: float) -> str:
    if not 0 < rel_error < math.inf:
        return percent(rel_error)
    return f"{percent(rel_error)} (SQNR {decibels(rel_error):.1f} dB)"


def decibels(rel_error: float) -> float:
    """Returns the signal-to-noise ratio, in dB, that a relative error amounts to."""
    return -20 * math.log10(rel_error) if rel_error else math.inf


@dataclass(repr=False)
class QuantizeStats(Displayed):
    """What a quantisation did to a tensor.

    Fractions are of all elements. Errors cover the finite inputs; the others are `nonfinite_count`.
    """

    count: int
    nonfinite_count: int  # NaN and infinite inputs
    amax: float  # skips NaN, keeps infinity
    clipped_fraction: float  # scaled beyond the largest value, and held there
    flushed_fraction: float  # not zero, and became zero
    subnormal_fraction: float  # stored below the smallest normal value, with fewer bits
    overflow_fraction: float  # finite, and became infinite or NaN
    rel_error: float  # ‖got − exact‖ / ‖exact‖
    clipped_error: float  # this and the next two split rel_error; their squares add up to its square
    flushed_error: float
    rounded_error: float
    bias: float  # mean of got − exact

    @classmethod
    def from_totals(cls, totals: Totals, count: int) -> "QuantizeStats":
        input_norm, size = math.sqrt(totals.input_squares), count or 1
        clipped = math.inf if totals.overflowed else relative(math.sqrt(totals.clipped_squares), input_norm)
        flushed = relative(math.sqrt(totals.flushed_squares), input_norm)
        rounded = relative(math.sqrt(totals.rounded_squares), input_norm)
        return cls(
            count,
            int(totals.nonfinite),
            totals.amax,
            totals.clipped / size,
            totals.flushed / size,
            totals.subnormal / size,
            totals.overflowed / size,
            math.hypot(clipped, flushed, rounded),
            clipped,
            flushed,
            rounded,
            math.nan if totals.overflowed else totals.errors / (count - totals.nonfinite or 1),
        )

    @property
    def sqnr_db(self) -> float:
        return decibels(self.rel_error)

    def _title(self) -> str:
        return f"Statistics of {counted(self.count, 'value')}"

    def _rows(self) -> Iterator[tuple[str, str]]:
        yield "relative error", error_with_decibels(self.rel_error)
        yield "clipped", f"{percent(self.clipped_fraction)} of values, error {percent(self.clipped_error)}"
        yield "flushed", f"{percent(self.flushed_fraction)} of values, error {percent(self.flushed_error)}"
        yield "rounded", f"the rest, error {percent(self.rounded_error)}"
        yield "subnormal", f"{percent(self.subnormal_fraction)} of values"
        yield "amax", number(self.amax, 6)
        yield "bias", number(self.bias)
        if self.overflow_fraction:
            yield "overflowed", f"{percent(self.overflow_fraction)} of values became infinite or NaN"
        if self.nonfinite_count:
            inputs = counted(self.nonfinite_count, "NaN or infinite input")
            yield "not finite", f"{inputs}, left out of the errors"


def added_error(before: torch.Tensor, after: torch.Tensor) -> float:
    """Returns the norm of what one stage changed, without the entries that had already overflowed."""
    error = norm(after - before)
    return error if math.isfinite(error) else norm((after - before)[before.isfinite()])


class StagedStats(Displayed):
    """An error against float64, split by the stages that it comes from.

    Each error is a norm over ‖exact‖, where exact is the float64 result for the tensors as given. The stages
    are differences that add up to the whole error as vectors, not as norms. They cover the entries where
    exact is finite.
    """

    rel_error: float
    max_error: float  # max |got − exact| / max |exact|
    nonfinite_count: int  # entries that are NaN or infinite, in the result or in exact

    @property
    def sqnr_db(self) -> float:
        return decibels(self.rel_error)

    def _stage_rows(self) -> Iterator[tuple[str, str]]:
        raise NotImplementedError

    def _title(self) -> str:
        return "Error against float64"

    def _rows(self) -> Iterator[tuple[str, str]]:
        yield "relative error", error_with_decibels(self.rel_error)
        yield from self._stage_rows()
        yield "largest error", f"{percent(self.max_error)} of the largest entry"
        if self.nonfinite_count:
            entries = counted(self.nonfinite_count, "entry is", "entries are")
            yield "not finite", f"{entries} NaN or infinite, or should be"
