"""A matrix product with a chosen precision at each stage, and its error split by stage."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from .. import kernels
from ..formats import FP32, Format, FormatLike, get_format
from .cast import cast, require_float_tensor, resolve_saturate
from .display import Displayed, percent
from .fp32 import fp32_matmul
from .quantize import Quantized, quantize
from .scheme import Scheme, SchemeLike, get_scheme
from .stats import amax, decibels, norm, relative

Inputs = SchemeLike | tuple[SchemeLike, SchemeLike]


@dataclass(repr=False)
class GemmStats(Displayed):
    """Each error is a norm over ‖exact‖, where exact is the float64 product of the operands as given.

    The three stages are differences that add up to the whole error as vectors, not as norms. They cover the
    entries where exact is finite.
    """

    rel_error: float
    input_error: float  # from quantising a and b
    accumulation_error: float  # from adding up the products
    output_error: float  # from rounding the accumulator
    max_error: float  # max |got − exact| / max |exact|
    nonfinite_count: int  # NaN and infinite entries of the result

    @property
    def sqnr_db(self) -> float:
        return decibels(self.rel_error)

    def _title(self) -> str:
        return "Error against float64"

    def _rows(self) -> Iterator[tuple[str, str]]:
        yield "relative error", f"{percent(self.rel_error)} (SQNR {self.sqnr_db:.1f} dB)"
        yield "from the inputs", percent(self.input_error)
        yield "from accumulation", percent(self.accumulation_error)
        yield "from the output", percent(self.output_error)
        yield "largest error", f"{percent(self.max_error)} of the largest entry"
        if self.nonfinite_count:
            yield "not finite", f"{self.nonfinite_count:,} entries are NaN or infinite"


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
        seed: int | None,
    ) -> None:
        a, b = require_float_tensor(a, "a").detach(), require_float_tensor(b, "b").detach()
        self.schemes = _scheme_pair(inputs)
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
        self._versions = self._current_versions()

    def snapshot(self) -> None:
        """Copies the operands, so that statistics read later do not depend on what becomes of them."""
        self.a, self.b = self.a.clone(), self.b.clone()
        self._versions = self._current_versions()

    def _current_versions(self) -> list[int]:
        return [0 if x.is_inference() else x._version for x in (self.a, self.b)]

    def require_unchanged(self) -> None:
        if self._versions != self._current_versions():
            raise RuntimeError(
                "An operand was changed in place after the product. Read .stats before changing it."
            )

    @cached_property
    def quantized(self) -> tuple[Quantized, Quantized]:
        """a and the transpose of b, so that blocks run along K in both."""
        return quantize(self.a, self.schemes[0], self.seeds[0]), quantize(
            self.b.mT, self.schemes[1], self.seeds[1]
        )


def _broadcast(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...] | None:
    try:
        return tuple(first if first == second else torch.broadcast_shapes(first, second))
    except RuntimeError:
        return None


def _scheme_pair(inputs: Inputs) -> tuple[Scheme, Scheme]:
    pair = inputs if isinstance(inputs, tuple | list) else (inputs, inputs)
    if len(pair) != 2:
        raise ValueError(f"inputs must be one format or scheme, or a pair, not {len(pair)} of them.")
    left, right = map(get_scheme, pair)
    if left.hadamard != right.hadamard or left.rotates_columns or right.rotates_columns:
        raise ValueError("A Hadamard transform cancels in a product only if both operands have it along K.")
    return left, right


def _seed_pair(schemes: tuple[Scheme, Scheme], seed: int | None) -> list[int | None]:
    if seed is None:
        return [None, None]
    if all(scheme.rounding != "stochastic" for scheme in schemes):
        raise ValueError("A seed has no effect unless an input's scheme has rounding='stochastic'.")
    return [2 * seed + i if scheme.rounding == "stochastic" else None for i, scheme in enumerate(schemes)]


@dataclass(repr=False, eq=False)
class Gemm(Displayed):
    """A product. `backend` and `kernel` say what really computed it."""

    backend: str
    kernel: str
    _problem: Problem
    _output: torch.Tensor
    _accumulator: Callable[[], torch.Tensor]  # a real kernel with a narrow output has to run again to show it

    @cached_property
    def values(self) -> torch.Tensor:
        """The result on the output format's grid, in float32."""
        return self._output.float().reshape(self._problem.shape)

    @property
    def inputs(self) -> tuple[Quantized, Quantized]:
        """The quantised a and the quantised transpose of b."""
        self._problem.require_unchanged()
        return self._problem.quantized

    @cached_property
    def exact(self) -> torch.Tensor:
        """a @ b + c in float64. It is computed when first read."""
        self._problem.require_unchanged()
        return self._in_float64(self._problem.a, self._problem.b)

    def _in_float64(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        product, c = a.double() @ b.double(), self._problem.c
        return (product if c is None else product + c.double()).reshape(self._problem.shape)

    @cached_property
    def stats(self) -> GemmStats:
        left, right = self.inputs
        stages = [
            self.exact,
            self._in_float64(left.values, right.values.mT),
            self._accumulator(),
            self._output,
        ]
        stages = [stage.double().flatten() for stage in stages]
        if not math.isfinite(stages[0].sum()):
            stages = [stage[stages[0].isfinite()] for stage in stages]
        exact, quantized, accumulated, got = stages
        whole = norm(exact)
        return GemmStats(
            rel_error=relative(norm(got - exact), whole),
            input_error=relative(norm(quantized - exact), whole),
            accumulation_error=relative(_added_error(quantized, accumulated), whole),
            output_error=relative(_added_error(accumulated, got), whole),
            max_error=relative(amax(got - exact), amax(exact)),
            nonfinite_count=self.values.numel() - int(self.values.isfinite().sum()),
        )

    def _title(self) -> str:
        problem = self._problem
        inputs = " × ".join(map(str, problem.schemes))
        return f"{problem.shape} from {inputs}, accumulated in {problem.accumulate}, stored in {problem.out}"

    def _rows(self) -> Iterator[tuple[str, str]]:
        yield "backend", f"{self.backend} on {self._output.device}: {self.kernel}"
        yield from self.stats._rows()


def _added_error(before: torch.Tensor, after: torch.Tensor) -> float:
    """A stage is not blamed for entries that had already overflowed."""
    error = norm(after - before)
    return error if math.isfinite(error) else norm((after - before)[before.isfinite()])


def round_output(accumulator: torch.Tensor, format: Format) -> torch.Tensor:
    return accumulator if format == FP32 else cast(accumulator, format)


def emulate_gemm(problem: Problem) -> Gemm:
    """The product of the dequantised operands."""
    problem.snapshot()
    left, right = problem.quantized
    a, b, format = left.values, right.values.mT, problem.accumulate
    if format == FP32:
        total, kernel = fp32_matmul(a, b), "float32 matmul of the quantised values"
        if problem.c is not None:
            total += problem.c.float()
    else:
        total = (
            a.new_zeros(problem.matrix_shape)
            if problem.c is None
            else cast(problem.c, format).float().contiguous()
        )
        kernels.narrow_matmul(
            a, b, total, kernels.make_grid(format, "nearest_even", resolve_saturate(format, None))
        )
        kernel = f"{kernels.driver_name(a.device)} loop that rounds to {format} after every product"
    return Gemm("emulated", kernel, problem, round_output(total, problem.out), lambda: total)
