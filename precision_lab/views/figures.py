"""`lab.figures`: data in, plotly figure out. The explorer draws the same panels."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure

from precision_lab.core.ops.casts.inputs import CastInputs
from precision_lab.core.ops.casts.quantize import Quantized
from precision_lab.core.ops.products.explain_step import StepExplanation
from precision_lab.tools.compare.result import Comparison
from precision_lab.tools.search.result import Search
from precision_lab.tools.watch.log import Log
from .attention import figure as attention
from .audit_figure import errors_panel
from .comparison.figure import cause_map, layer_heatmap, layer_matrix
from .delayed import figure as delayed
from .gemm import figure as gemm
from .gemm.step_figure import step_panel
from .inputs import figure as inputs
from .quantized_file.figure import file_against_schemes
from .quantized_file.numbers import FileComparison
from .search.figure import frontier_panel
from .shared.basic import bars_panel, curves_panel
from .shared.style import alone
from .tensor import figure as tensor
from .tensor import ranking_figure as schemes
from .training.figure import training_curves
from .watch import figure as watch
from .watch.numbers import WatchMaps


def bars(
    values: Mapping[Any, float] | pd.Series,
    title: str = "",
    unit: str = "",
    percent: bool = False,
    limit: float | None = None,
) -> Figure:
    """Returns a labelled bar for each value. Those past `limit` are marked."""
    series = pd.Series(values, dtype=float)
    spec = alone(bars_panel(series, title, unit, percent, limit), 110 + 38 * len(series))
    spec["layout"]["margin"]["l"] = 20 + 8 * max((len(str(name)) for name in series.index), default=0)
    return Figure(spec)


def curves(
    table: pd.DataFrame, title: str = "", unit: str = "", percent: bool = False, log: str = ""
) -> Figure:
    """Returns a line for each column, against the index.

    `log` names the logarithmic axes: "x", "y" or "xy".
    """
    return Figure(alone(curves_panel(table, title, unit, percent, log), 320, left=0.02))


def magnitudes(q: Quantized) -> Figure:
    """Returns a histogram of the scaled magnitudes against the format's range.

    The zones in which values are flushed or clipped are marked.
    """
    return Figure(alone(tensor.magnitudes_panel(q)))


def block_map(q: Quantized, show: str = "error") -> Figure:
    """Returns a map of the tensor's "error", "scale", "flushed" share or "magnitude"."""
    return Figure(alone(tensor.map_panel(q, show, {"x": 1}))).update_layout(margin_r=80)


def compare_schemes(table: pd.DataFrame) -> Figure:
    """Returns a bar for each scheme in the table of `studies.compare_schemes`, with the least error first."""
    return Figure(alone(schemes.schemes_panel(table), left=schemes.labels_width(table)))


def compare_quantized(result: FileComparison, of: str | None = None, bits: int | None = None) -> Figure:
    """Returns the figure of `studies.compare_quantized`: each layer's error, beside `result.summary(of)`.

    The schemes whose elements have `bits` bits are drawn as lines.
    """
    return Figure(file_against_schemes(result, of, bits))


def error_against_k(table: pd.DataFrame) -> Figure:
    """Returns the figure of `studies.error_against_k`: the error from each cause, as the sums grow longer."""
    return Figure(alone(gemm.stages_panel(table), 420))


def compare_gpus(table: pd.DataFrame) -> Figure:
    """Returns the figure of `studies.compare_gpus`: each GPU's accumulation error as the sums grow."""
    return Figure(alone(gemm.gpus_panel(table), 420))


def accumulation_step(step: StepExplanation) -> Figure:
    """Returns the figure of `Gemm.explain`: the bits of each term, and those that fall off."""
    return Figure(alone(step_panel(step), 420))


def attention_errors(table: pd.DataFrame) -> Figure:
    """Returns the figure of `studies.AttentionStudy.errors`: each cause's error as the context grows."""
    return Figure(alone(attention.causes_panel(table), 420))


def attention_gpus(table: pd.DataFrame, real: pd.DataFrame | None = None) -> Figure:
    """Returns the figure of `studies.AttentionStudy.compare_gpus`, with stars for its `real_kernels`."""
    return Figure(alone(attention.gpus_panel(table, real=real), 420))


def delayed_scaling(table: pd.DataFrame) -> Figure:
    """Returns the figure of `studies.delayed_scaling`: the amax, the scale and the errors at each step."""
    return Figure(delayed.steps(table))


def cast_inputs(result: CastInputs, effects: pd.DataFrame | None = None) -> Figure:
    """Returns a bar for each input in the result of `lab.cast_inputs`.

    With `effects`, from `studies.InputEffects.table`, a bar shows the input's effect and not its own error.
    """
    return Figure(inputs.leaves(result, effects))


def layers(comparison: Comparison, recipe: str, metric: str = "rel_error") -> Figure:
    """Returns a layer × tensor map of "rel_error", "scale", "flushed_fraction" or "clipped_fraction"."""
    return Figure(layer_heatmap(layer_matrix(comparison, recipe, metric), recipe, metric))


def causes(
    comparison: Comparison, recipe: str, gradients: bool = False, selected: Collection[str] = ()
) -> Figure:
    """Returns a block × projection map of each layer's share of the gap. `selected` layers are framed."""
    if gradients and not comparison.has_gradients:
        raise ValueError("This comparison was made with gradients=False.")
    return Figure(cause_map(comparison, recipe, "gradient_share" if gradients else "share", selected))


def frontier(search: Search) -> Figure:
    """Returns a plot of the plans that `search` measured, as quality against estimated cost."""
    return Figure(alone(frontier_panel(search), 420))


def training(log: pd.DataFrame) -> Figure:
    """Returns the curves of a log from `train` or `read_log`.

    Logs of several recipes can be joined with `pandas.concat`.
    """
    return Figure(training_curves(log))


def watch_maps(maps: WatchMaps, layer: str | None = None) -> Figure:
    """Returns the layer × step maps of `studies.watch_maps`, with a mark beside the row of `layer`."""
    return Figure(watch.run_maps(maps, layer))


def layer_history(history: pd.DataFrame, log: Log | None = None) -> Figure:
    """Returns the figure of `studies.layer_history`, beside the `loss` of the log if it has one."""
    return Figure(watch.layer_panels(history, log.scalars() if log else None))


def scalars(log: Log) -> Figure:
    """Returns a small panel for each of the first nine numbers of `log.scalars()`."""
    return Figure(watch.scalar_panels(log.scalars()))


def error_after_each_op(table: pd.DataFrame, marks: Sequence[tuple[int, str]] = ()) -> Figure:
    """Returns the figure of an audit's `table()`, with a line at each (position, label) of `marks`."""
    return Figure(alone(errors_panel(table, marks), 260))
