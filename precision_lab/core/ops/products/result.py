"""The result of `gemm`, with its error split by stage. `backends.gemm` has the call."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from ...common.display import Displayed, percent
from ...common.memory import require_memory
from ...kernels.mps import in_float64
from ..casts.quantize import Quantized, WriteDetector
from ..casts.stats import StagedStats, added_error, amax, norm, relative
from ..timing import milliseconds
from .contraction import Computed
from .explain_step import StepExplanation, explain_step


@dataclass(repr=False)
class GemmStats(StagedStats):
    """A product's error, split into three stages as `StagedStats` describes."""

    rel_error: float
    input_error: float  # from quantising a and b
    accumulation_error: float  # from adding up the products
    output_error: float  # from rounding the accumulator
    max_error: float
    nonfinite_count: int

    def _stage_rows(self) -> Iterator[tuple[str, str]]:
        yield "from the inputs", percent(self.input_error)
        yield "from accumulation", percent(self.accumulation_error)
        yield "from the output", percent(self.output_error)


class Gemm(Displayed):
    """The result of `gemm`. `backend` and `kernel` say what really computed it."""

    def __init__(
        self, computed: Computed, shape: tuple[int, ...], find_split_k: Callable[[], int | None]
    ) -> None:
        self.backend, self.kernel = computed.backend, computed.kernel
        self._computed, self._shape, self._find_split_k = computed, shape, find_split_k
        self._contraction, self._output = computed.contraction, computed.output
        self._a, self._b = self._contraction.left.tensor, self._contraction.right.tensor.mT
        self._write_detectors = [WriteDetector(x) for x in (self._a, self._b, self._output)]

    def _require_unchanged(self) -> None:
        if any(detector.changed for detector in self._write_detectors):
            raise RuntimeError("An operand or the result has been changed in place. Read .stats before that.")

    @cached_property
    def values(self) -> torch.Tensor:
        """The result on the output format's grid, in float32."""
        # The statistics need the output as it was. A copy would slow a real kernel, so its output is shared
        # and checked for writes instead.
        copy = self.backend == "emulated" or self._output.is_inference()
        return self._output.to(torch.float32, copy=copy).reshape(self._shape)

    @property
    def inputs(self) -> tuple[Quantized, Quantized]:
        """The quantised a and the quantised transpose of b."""
        self._require_unchanged()
        return self._contraction.quantized

    @cached_property
    def exact(self) -> torch.Tensor:
        """a @ b + c in float64. It is computed when first read, and for MPS operands it is on the CPU."""
        self._require_unchanged()
        return self._in_float64(self._a, self._b)

    @cached_property
    def split_k(self) -> int | None:
        """The number of terms in each separate sum, or None for one sum.

        For a real kernel it is what the bits show, beside the card's model. They may show nothing.
        """
        self._require_unchanged()
        return self._find_split_k()

    def explain(self, index: int | tuple[int, ...], step: int = -1) -> StepExplanation:
        """Returns one step of the tensor core that computes this entry, with what each term loses."""
        self._require_unchanged()
        return explain_step(self._contraction, self._shape, index, step)

    def milliseconds(self) -> float:
        """Returns the time of the matrix kernel, found by running it again."""
        return milliseconds(self._computed.rerun, self._output.device)

    def _in_float64(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """Returns a @ b + c in float64, in the shape of the result."""
        wide_b, c = in_float64(b), self._contraction.addend
        band_rows = max((1 << 20) // (a.shape[-1] or 1), 256)  # so that a band of a stays in cache
        bands = [in_float64(band) @ wide_b for band in a.split(band_rows, -2)]
        product = torch.cat(bands, -2) if len(bands) > 1 else bands[0]
        return (product if c is None else product + in_float64(c)).reshape(self._shape)

    @cached_property
    def stats(self) -> GemmStats:
        size = 8 * (self._a.numel() + self._b.numel()) + 48 * self._output.numel()
        require_memory("This product's statistics", size, self._output.device)
        left, right = self.inputs
        stages = [
            self.exact,
            self._in_float64(left.values, right.values.mT),
            self._computed.accumulator(),
            self._output,
        ]
        stages = [in_float64(stage).flatten() for stage in stages]
        if not math.isfinite(stages[0].sum()):
            stages = [stage[stages[0].isfinite()] for stage in stages]
        exact, quantized, accumulated, got = stages
        exact_norm = norm(exact)
        return GemmStats(
            rel_error=relative(norm(got - exact), exact_norm),
            input_error=relative(norm(quantized - exact), exact_norm),
            accumulation_error=relative(added_error(quantized, accumulated), exact_norm),
            output_error=relative(added_error(accumulated, got), exact_norm),
            max_error=relative(amax(got - exact), amax(exact)),
            nonfinite_count=self._output.numel() - int(got.isfinite().sum()),
        )

    def _title(self) -> str:
        inputs = " × ".join(map(str, self._contraction.schemes))
        accumulate, out = self._contraction.accumulate, self._contraction.out
        return f"{self._shape} from {inputs}, accumulated in {accumulate}, stored in {out}"

    def _rows(self) -> Iterator[tuple[str, str]]:
        yield "backend", f"{self.backend} on {self._output.device}: {self.kernel}"
        if self.backend != "emulated" and (terms := self.split_k):
            yield "split K", f"the library added separate sums of {terms:,} terms (split_k={terms})"
        yield from self.stats._rows()
