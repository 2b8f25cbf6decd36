"""A log as tables, replays of delayed scaling, and a verdict."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from precision_lab.core.common.display import Displayed
from precision_lab.core.common.errors import require_choice
from precision_lab.core.kernels.maths.arithmetic import FLOAT32_MAX, FLOAT32_MIN_NORMAL
from precision_lab.core.ops.casts.delayed import Delayed
from .log_format import COUNTS, MEASURES, LogReader, balanced_errors
from .verdict import Verdict, judge
from .worst import load_worst, worst_path

if TYPE_CHECKING:
    import pandas


class Log(LogReader, Displayed):
    """What `watch` or `precision-lab train` wrote. Each table first reads the lines that have been added."""

    def _table(self, is_sample: bool, layer: str | None, recipe: str | None) -> "pandas.DataFrame":
        import pandas

        casts, steps, starts = self.records()
        layers = np.array([name for name, _ in self.places], object)
        tensors = np.array([tensor for _, tensor in self.places], object)
        chosen = casts["is_sample"] == is_sample
        if layer is not None:
            require_choice("layer", layer, dict.fromkeys(layers))
            chosen &= (layers == layer)[casts["place"]]
        if recipe is not None:
            require_choice("recipe", recipe, self.recipe_names)
            chosen &= casts["recipe"] == self.recipe_names.index(recipe)
        casts = casts[chosen]
        columns = {
            "step": steps[chosen],
            "layer": layers[casts["place"]],
            "tensor": tensors[casts["place"]],
            "recipe": np.array(self.recipe_names, object)[casts["recipe"]],
            **{name: casts[name] for name in COUNTS},
            **{name: casts[name].astype(float) for name in MEASURES},
            "balanced_error": balanced_errors(casts).astype(float),
            "start": starts[chosen],
        }
        return pandas.DataFrame(columns)

    def table(self, layer: str | None = None, recipe: str | None = None) -> "pandas.DataFrame":
        """Returns the statistics of `quantize`, for each measured step, layer, tensor and recipe."""
        return self._table(True, layer, recipe)

    def spikes(self, layer: str | None = None, recipe: str | None = None) -> "pandas.DataFrame":
        """Returns rows like `table`'s, for tensors that overshot a delayed scale between measured steps."""
        return self._table(False, layer, recipe)

    def scalars(self) -> "pandas.DataFrame":
        """Returns the other precision choices and what was given to `note`, a row for each step with any."""
        import pandas

        self.refresh()
        table = pandas.DataFrame(self._scalars) if self._scalars else pandas.DataFrame(columns=["step"])
        table.attrs = self.header
        return table

    def replay(self, delayed: Delayed, layer: str | None = None) -> "pandas.DataFrame":
        """Returns each amax over the largest value that this delayed scaling could hold at that step.

        The table has the shape of `amaxes`. Above 1 it clips. The first step, which has no history, is NaN.
        """
        if not isinstance(delayed, Delayed):
            raise TypeError(
                f"replay takes a lab.Delayed, such as lab.Delayed('e4m3', history=16), not {delayed!r}."
            )
        amaxes = self.amaxes(layer)
        return amaxes * _encode_scales(amaxes.to_numpy(), delayed) / delayed.format.max

    @property
    def verdict(self) -> Verdict:
        return judge(self)

    @property
    def worst(self) -> dict[str, torch.Tensor]:
        """The tensors of the worst moments, the worst first, from the file beside the log."""
        return {name: x for name, (_, x) in load_worst(worst_path(self.path)).items()}

    def _title(self) -> str:
        return self.verdict._title()

    def _rows(self) -> Iterator[tuple[str, str]]:
        return self.verdict._rows()


def read_log(path: str | Path) -> "pandas.DataFrame":
    """Returns the scalars of a log, such as the losses that `precision-lab train` wrote.

    The table's `attrs` holds the log's header.
    """
    return Log(path).scalars()


def _encode_scales(amaxes: np.ndarray, delayed: Delayed) -> np.ndarray:
    """Returns the scale that a `DelayedScaler` would have for steps × tensors, or NaN before it has one.

    As there, a step with an amax of 0 is no part of the history. Nor is one that has no finite amax.
    """
    from scipy.ndimage import maximum_filter1d

    scales = np.full(amaxes.shape[::-1], np.nan, np.float32)
    length = delayed.history if delayed.algo == "max" else 1
    for trace, result in zip(np.ascontiguousarray(amaxes.T), scales, strict=True):
        is_counted = np.isfinite(trace) & (trace > 0)
        largest = maximum_filter1d(trace[is_counted], length, mode="constant", origin=(length - 1) // 2)
        after = delayed.format.max * 2.0**-delayed.margin / largest.astype(float)
        scale_after = np.concatenate([[np.nan], after.clip(FLOAT32_MIN_NORMAL, FLOAT32_MAX)])
        counted_before = is_counted.cumsum() - is_counted
        result[:] = scale_after[counted_before]
    return scales.T
