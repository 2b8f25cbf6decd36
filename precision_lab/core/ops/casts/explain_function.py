"""What a user's function made of one value."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ...common.display import Displayed, percent
from ...kernels.maths.arithmetic import CLIP_MARGIN


@dataclass(repr=False)
class FunctionExplanation(Displayed):
    """One value before and after a user's function."""

    index: tuple[int, ...]
    name: str
    input: float
    value: float
    largest: float  # the largest magnitude in the whole result

    @property
    def outcome(self) -> str:
        if not math.isfinite(self.input):
            return "not finite"
        if not math.isfinite(self.value):
            return "overflowed"
        if self.value == self.input:
            return "exact"
        if self.value == 0:
            return "flushed"
        is_held = abs(self.value) == self.largest and abs(self.input) > self.largest * CLIP_MARGIN
        return "clipped" if is_held else "rounded"

    def _title(self) -> str:
        return f"The value at {list(self.index)}: {self.outcome}"

    def _rows(self) -> Iterator[tuple[str, str]]:
        yield "input", f"{self.input:.9g}"
        yield self.name, f"gives {self.value:.9g}"
        if self.input and math.isfinite(self.input):
            error = self.value - self.input
            yield "error", f"{error:.3g}, or {percent(abs(error / self.input))}"
