"""`explore`, which opens the view that suits what it is given, and the explorer of tensors."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import ipywidgets as widgets
import torch
from IPython import get_ipython
from IPython.display import HTML, display

from precision_lab.core.ops.default_device import default_device, require_device
from precision_lab.models.emulation.run import Run
from precision_lab.tools.checkpoints.load import Checkpoint, load
from precision_lab.tools.compare.result import Comparison
from precision_lab.tools.search.result import Search
from precision_lab.tools.watch.log import Log
from precision_lab.tools.watch.watch import Watch
from .attention.widget import AttentionView
from .comparison.widget import ComparisonView
from .delayed.widget import DelayedView
from .gemm.widget import GemmView
from .inputs.widget import InputsView
from .quantized_file.widget import QuantizedFileView
from .search.widget import SearchView
from .shared.scripted import assets
from .shared.still import BoxWithStill
from .shared.view import View, dispose, styled
from .sources.opener import Opener
from .sources.own_schemes import own_schemes
from .sources.picker import TensorTab
from .sources.sources import TensorSource, sample_sources, synthetic_sources, user_sources
from .tensor.ranking import GivenSchemes
from .tensor.widget import TensorView
from .watch.log_follower import is_log
from .watch.widget import WatchView

Explorable = torch.Tensor | Mapping[str, Any] | str | os.PathLike[str] | Comparison | Search | Watch | Log
STARTING = "Starting. The first run on a machine is compiling the kernels, which takes about ten seconds."


class Explorer(BoxWithStill):
    """Five tabs, which are also the attributes `tensor`, `gemm`, `delayed`, `inputs` and `attention`."""

    def __init__(
        self,
        x: Any,
        code: str = "tensors",
        inputs: Any = None,
        function: Callable[..., Any] | None = None,
        device: torch.device | str | None = None,
        files: bool = False,
        schemes: GivenSchemes = (),
    ) -> None:
        """`code` is the Python that gives the mapping x."""
        self._mapping_code, self._device, self._own_schemes = code, device, own_schemes(schemes)
        self._chosen_tensor: str | None = None  # the tensor that the user chose last, in any tab
        self.inputs, self.tabs = InputsView(inputs, function), widgets.Tab()
        self.run: WatchView | None = None  # a log that was opened in the place of the tabs
        path = os.fspath(x) if isinstance(x, str | os.PathLike) else None
        was_given_tensors = x is not None and not path
        ways_back = {"Your tensors": x, "Samples": None} if was_given_tensors else {"Samples": None}
        self.opener = Opener(self._show, path or "", ways_back) if files else None
        super().__init__()
        styled(self)
        self.add_class("plab-compact")
        self._show(x if path is None else load(path), path)
        self.tabs.observe(self._open_tab, "selected_index")

    def _show(self, x: Any, path: str | None) -> None:
        """Shows the tensors x. For None it shows the log at `path`, or the samples if there is no path."""
        run = None
        if x is None and path:
            run = WatchView(Path(path), Explorer).stand_alone()
        else:
            self._show_tensors(x, path)
        earlier, self.run = self.run, run
        self.children = [part for part in (assets(), self.opener, run or self.tabs) if part]
        if earlier:
            dispose(earlier)

    def _sample_device(self, given: dict[str, TensorSource], path: str | None) -> torch.device:
        """Returns the device for the sample and synthetic tensors, which must be beside the user's."""
        if path:
            return torch.device(self._device or "cpu")
        if given:
            return next(iter(given.values())).load().device
        return torch.device(self._device or default_device())

    def _show_tensors(self, x: Any, path: str | None) -> None:
        code = f"lab.load({path!r})" if path else self._mapping_code
        given = {} if x is None else user_sources(x, self._device, code, path)
        device = self._sample_device(given, path)
        sources = given or sample_sources(device)
        with_synthetic = sources | synthetic_sources(device)
        replaced = [view for view in self.tabs.children if view is not self.inputs]
        self._chosen_tensor = None
        self.tensor = TensorView(with_synthetic, self._own_schemes)
        self.gemm = GemmView(sources, device, self._own_schemes)
        self.delayed = DelayedView(with_synthetic)
        self.attention = AttentionView(given, device, self._own_schemes)
        for view in self.tensor, self.gemm, self.delayed:
            view.picker.choice.observe(self._remember, "value")
        self.tabs.children = [self.tensor, self.gemm, self.delayed, self.inputs, self.attention]
        self.tabs.titles = ["Tensor", "GEMM", "Delayed scaling", "Input casting", "Attention"]
        if self.tabs.children[self.tabs.selected_index] is self.inputs:  # it does not show the new tensors
            self.tabs.selected_index = 0
        self.tabs.children[self.tabs.selected_index].start()
        for replaced_view in replaced:
            dispose(replaced_view)

    @property
    def view(self) -> View:
        """The open tab, or the view of a log."""
        return self.run or self.tabs.children[self.tabs.selected_index]

    @property
    def code(self) -> str:
        """Code that reproduces the open tab."""
        return self.view.code

    def _remember(self, change: Any) -> None:
        self._chosen_tensor = change.new

    def _open_tab(self, _: Any) -> None:
        view, chosen = self.view, self._chosen_tensor
        if isinstance(view, TensorTab) and chosen is not None:
            view.picker.choose(chosen)
        if not view.children:
            view.children = [widgets.Label(STARTING)]
        view.start()
        self._chosen_tensor = chosen  # what a tab opens on by itself is not the user's choice


def explore(
    x: Explorable | None = None,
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
            raise ValueError("A watched run is explored with no other argument. Give recipes to watch.")
        return WatchView(x if isinstance(x, Watch | Log) else Path(cast(str, x)), Explorer).stand_alone()
    if quantized is not None and not (isinstance(x, Mapping | str | os.PathLike) and inputs is None):
        raise ValueError("quantized goes with the original, as a path or a state dict, and with no inputs.")
    if isinstance(x, Comparison | Search):
        if schemes != ():
            raise ValueError("schemes go with tensors. Give them to compare or search as recipes instead.")
        return (SearchView(x) if isinstance(x, Search) else ComparisonView(x, Explorer)).stand_alone()
    if function is not None and (inputs is None or not callable(function)):
        raise ValueError("function must be a model or a function, and come with the inputs to call it on.")
    if device is not None:
        require_device(device)
    notice = display(HTML(STARTING), display_id=True) if get_ipython() else None
    try:
        if quantized is not None:
            return QuantizedFileView(cast(Checkpoint, x), quantized, schemes, device).stand_alone()
        return Explorer(x, "tensors", inputs, function, device, files, schemes)
    finally:
        if notice:
            notice.update(HTML(""))
