"""`explore`, which opens the view that suits what it is given."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import torch
from IPython import get_ipython
from IPython.display import HTML, display

from precision_lab.core.ops.default_device import require_device
from precision_lab.models.emulation.run import Run
from precision_lab.tools.checkpoints.load import Checkpoint
from precision_lab.tools.compare.result import Comparison
from precision_lab.tools.search.result import Search
from precision_lab.tools.watch.log import Log
from precision_lab.tools.watch.watch import Watch
from .comparison.widget import ComparisonView
from .explorer import STARTING, Explorer
from .quantized_file.widget import QuantizedFileView
from .search.widget import SearchView
from .shared.view import View
from .tensor.ranking import GivenSchemes
from .watch.log_follower import is_log
from .watch.widget import WatchView


def _explorer_of(tensors: dict[str, torch.Tensor], code: str) -> Explorer:
    return Explorer(tensors, code=code)


def explore(
    x: torch.Tensor
    | Mapping[str, Any]
    | str
    | os.PathLike[str]
    | Comparison
    | Search
    | Watch
    | Log
    | None = None,
    inputs: Any = None,
    device: torch.device | str | None = None,
    files: bool = True,
    function: Callable[..., Any] | None = None,
    schemes: GivenSchemes = (),
    quantized: Checkpoint | None = None,
) -> Explorer | View:
    """Returns a widget that shows what recipes do to a tensor, or to those of a mapping or a file.

    With no argument it opens on tensors from a real language model, on `default_device()`. Your own
    tensors stay on their device unless `device` is given. `inputs` is the tree for the input-casting tab,
    and `function` is the model or function that takes it, on whose results the casts are measured.
    `schemes` are your own schemes or functions, in a list or by name, to offer beside the presets.
    `files=False` leaves out the controls that open files.
    Given the result of `compare`, it shows the causes of each gap, and given that of `search`, its plans.
    Given a `watch`, a `Log` or the path of a log, it shows that run, and keeps up as the log grows.
    With `quantized`, a checkpoint made from x, it shows each layer's error beside each scheme's.
    """
    if isinstance(x, Run):
        raise TypeError(
            "explore does not show a run of emulate, whose statistics are in run.table(). To see a training "
            "over its steps, train inside `with lab.watch(model, recipes, optimizer) as w`, and explore w."
        )
    if isinstance(x, Watch | Log) or is_log(x):
        if schemes != () or any(argument is not None for argument in (inputs, device, function, quantized)):
            raise ValueError(
                "A watched run is explored with no other argument. Give recipes to watch instead."
            )
        return WatchView(x if isinstance(x, Watch | Log) else Path(cast(str, x)), _explorer_of).opened()
    if quantized is not None and not (isinstance(x, Mapping | str | os.PathLike) and inputs is None):
        raise ValueError("quantized goes with the original, as a path or a state dict, and with no inputs.")
    if isinstance(x, Comparison | Search):
        if schemes != ():
            raise ValueError("schemes go with tensors. Give them to compare or search as recipes instead.")
        view = SearchView(x) if isinstance(x, Search) else ComparisonView(x, _explorer_of)
        view.stand_alone()
        return view
    if function is not None and (inputs is None or not callable(function)):
        raise ValueError("function must be a model or a function, and come with the inputs to call it on.")
    if device is not None:
        require_device(device)
    notice = display(HTML(STARTING), display_id=True) if get_ipython() else None
    try:
        if quantized is not None:
            return QuantizedFileView(cast(Checkpoint, x), quantized, schemes, device).opened()
        return Explorer(x, inputs, function, device, files, schemes=schemes)
    finally:
        if notice:
            notice.update(HTML(""))
