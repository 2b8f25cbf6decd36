"""A matrix product with a chosen precision at each stage, and its error split by stage."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import torch

from .. import kernels
from ..common.display import Displayed, percent
from ..common.memory import require_memory
from ..formats import FP32, Format
from .cast import cast, resolve_saturate
from .explain_step import StepExplanation, explain_step
from .fp32 import fp32_matmul
from .problem import Problem
from .quantize import Quantized
from .stats import amax, decibels, norm, relative
from .tensor_core import make_plan, tensor_core_product
from .timing import milliseconds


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
    nonfinite_count: int  # entries that are NaN or infinite, in the result or in exact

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
            yield "not finite", f"{self.nonfinite_count:,} entries are NaN or infinite, or should be"


@dataclass(repr=False, eq=False)
class Gemm(Displayed):
    """A product. `backend` and `kernel` say what really computed it."""

    backend: str
    kernel: str
    _problem: Problem
    _output: torch.Tensor
    _accumulator: Callable[[], torch.Tensor]  # a real kernel with a narrow output has to run again to show it
    _run: Callable[[], object]

    def __post_init__(self) -> None:
        self._problem.watch(self._output)

    @cached_property
    def values(self) -> torch.Tensor:
        """The result on the output format's grid, in float32."""
        # The statistics need the output as it was. Copying it would slow a real kernel, so that is watched.
        copy = self.backend == "emulated" or self._output.is_inference()
        return self._output.to(torch.float32, copy=copy).reshape(self._problem.shape)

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

    def explain(self, index: int | tuple[int, ...], step: int = -1) -> StepExplanation:
        """One step of the tensor core that computes this entry, with what each term loses."""
        self._problem.require_unchanged()
        return explain_step(self._problem, index, step)

    def milliseconds(self) -> float:
        """The time of the matrix kernel, found by running it again."""
        return milliseconds(self._run, self._output.device)

    def _in_float64(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        wide, c = b.double(), self._problem.c
        bands = [band.double() @ wide for band in a.split(max((1 << 20) // (a.shape[-1] or 1), 256), -2)]
        product = torch.cat(bands, -2) if len(bands) > 1 else bands[0]  # a band of a stays in cache
        return (product if c is None else product + c.double()).reshape(self._problem.shape)

    @cached_property
    def stats(self) -> GemmStats:
        size = 8 * (self._problem.a.numel() + self._problem.b.numel()) + 48 * self._output.numel()
        require_memory("This product's statistics", size, self._output.device)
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
            nonfinite_count=self._output.numel() - int(got.isfinite().sum()),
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


def _dequantised_product(problem: Problem) -> torch.Tensor:
    left, right = problem.quantized
    a, b, c, format = left.values, right.values.mT, problem.c, problem.accumulate
    if format == FP32:
        return fp32_matmul(a, b) if c is None else fp32_matmul(a, b).add_(c.float())
    total = a.new_zeros(problem.matrix_shape) if c is None else cast(c, format).float().contiguous()
    kernels.narrow_matmul(
        a, b, total, kernels.make_grid(format, "nearest_even", resolve_saturate(format, None))
    )
    return total


def emulate_gemm(problem: Problem) -> Gemm:
    """The product as a GPU's tensor cores would compute it, or else that of the dequantised operands."""
    run, kernel = partial(_dequantised_product, problem), "float32 matmul of the quantised values"
    if problem.gpu:
        plan = make_plan(problem.gpu, problem.schemes, problem.accumulate, problem.promote_every)
        run, kernel = partial(tensor_core_product, problem, plan), plan.description
    elif problem.accumulate != FP32:
        kernel = f"a sum that is rounded to {problem.accumulate} after every product"
    operands, results = problem.a.numel() + problem.b.numel(), math.prod(problem.shape)
    require_memory("This product", 10 * operands + 8 * results, problem.a.device)
    problem.snapshot()
    total = run()
    return Gemm("emulated", kernel, problem, round_output(total, problem.out), total.detach, run)
