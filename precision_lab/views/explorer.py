"""The explorer: five tabs over one choice of tensors."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import torch

from precision_lab.core.ops.default_device import default_device
from precision_lab.tools.checkpoints.load import load
from .attention.widget import AttentionView
from .delayed.widget import DelayedView
from .gemm.widget import GemmView
from .inputs.widget import InputsView
from .shared.scripted import assets
from .shared.still import BoxWithStill
from .shared.view import View, dispose, styled
from .sources.opener import Opener
from .sources.own_schemes import own_schemes
from .sources.sources import TensorSource, sample_sources, synthetic_sources, user_sources
from .sources.tensor_tab import TensorTab
from .tensor.ranking import GivenSchemes
from .tensor.widget import TensorView
from .watch.widget import WatchView

STARTING = "Starting. The first run on a machine is compiling the kernels, which takes about ten seconds."


class Explorer(BoxWithStill):
    """Five tabs, which are also the attributes `tensor`, `gemm`, `delayed`, `inputs` and `attention`."""

    def __init__(
        self,
        x: Any,
        inputs: Any = None,
        function: Callable[..., Any] | None = None,
        device: torch.device | str | None = None,
        files: bool = False,
        code: str = "tensors",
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
        """Shows the tensors x.

        If x is None, it shows the log at `path`, or the samples if there is no path.
        """
        run = None
        if x is None and path:
            run = WatchView(Path(path), lambda kept, code: Explorer(kept, code=code)).opened()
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
