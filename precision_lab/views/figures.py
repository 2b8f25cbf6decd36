"""`lab.figures`: data in, plotly figure out. The widgets draw the same panels."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

from plotly.graph_objects import Figure

from .attention.figure import causes_panel, totals_panel
from .audit.figure import errors_figure
from .comparison.figure import causes_map, layers_map
from .delayed.figure import steps_figure
from .gemm.figure import gpus_panel, stages_panel, step_panel
from .inputs.figure import inputs_figure
from .interact.figure import bars_figure, curves_figure
from .quantized_file.figure import file_against_schemes
from .search.figure import frontier_panel
from .shared.marks import Spec
from .shared.panels import Panel, compose
from .tensor.figure import magnitudes_panel, map_panel, schemes_panel
from .training.figure import training_curves
from .watch.figure import history_figure, run_maps, scalars_figure

Arguments = ParamSpec("Arguments")


def _public(draw: Callable[Arguments, Panel | Spec], **layout: Any) -> Callable[Arguments, Figure]:
    """Returns `draw` as a function that gives a plotly `Figure`. `layout` is for a lone panel."""

    @wraps(draw)
    def figure(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Figure:
        drawn = draw(*args, **kwargs)
        return Figure(compose(drawn, **layout) if isinstance(drawn, Panel) else drawn)

    return figure


# Numbers of your own
bars = _public(bars_figure)
curves = _public(curves_figure)

# Tensors and ops
magnitudes = _public(magnitudes_panel)
block_map = _public(map_panel, r=80)
compare_schemes = _public(schemes_panel)
error_against_k = _public(stages_panel, height=420)
compare_gpus = _public(gpus_panel, height=420)
accumulation_step = _public(step_panel, height=420)
attention_errors = _public(causes_panel, height=420)
attention_gpus = _public(totals_panel, height=420)
delayed_scaling = _public(steps_figure)
cast_inputs = _public(inputs_figure)

# The tools' results
compare_quantized = _public(file_against_schemes)
layers = _public(layers_map)
causes = _public(causes_map)
frontier = _public(frontier_panel, height=420)
training = _public(training_curves)
watch_maps = _public(run_maps)
layer_history = _public(history_figure)
scalars = _public(scalars_figure)
error_after_each_op = _public(errors_figure)
