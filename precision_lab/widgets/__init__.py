"""The explorer: controls wired to ops and figures."""

from collections.abc import Mapping, Sequence
from typing import Any

import ipywidgets as widgets
import torch
from IPython import get_ipython
from IPython.display import HTML, display

from ..models.compare import Comparison
from ..models.train import DEFAULT_RECIPES, STEPS
from ..planning.result import Search
from ..recipes import RecipeLike
from .comparison import ComparisonView
from .delayed import DelayedView
from .gemm import GemmView
from .inputs import InputsView
from .live_training import TrainingView
from .plans import SearchView
from .plot import assets
from .sources import sample_sources, synthetic_sources, user_sources
from .tensor import TensorView
from .view import View, styled

STARTING = "Starting. The first run on a machine is compiling the kernels, which takes about ten seconds."


class Explorer(widgets.VBox):
    """Four tabs, also reachable as `tensor`, `gemm`, `delayed` and `inputs`."""

    def __init__(self, x: Any, inputs: Any, device: torch.device | str | None) -> None:
        given = {} if x is None else user_sources(x, device)
        if given:
            device = next(iter(given.values())).load().device
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        sources = given or sample_sources(device)
        with_synthetic = sources | synthetic_sources(device)
        self.tensor, self.gemm = TensorView(with_synthetic), GemmView(sources, device)
        self.delayed, self.inputs = DelayedView(with_synthetic), InputsView(inputs)
        self.tabs = widgets.Tab(
            [self.tensor, self.gemm, self.delayed, self.inputs],
            titles=["Tensor", "GEMM", "Delayed scaling", "Input casting"],
        )
        self.tabs.observe(self._open_tab, "selected_index")
        super().__init__([assets(), self.tabs])
        styled(self)
        self.tensor.start()

    @property
    def view(self) -> View:
        """The open tab."""
        return self.tabs.children[self.tabs.selected_index]

    @property
    def code(self) -> str:
        """Code that reproduces the open tab."""
        return self.view.code

    def _open_tab(self, _: Any) -> None:
        self.view.children = self.view.children or [widgets.Label(STARTING)]
        self.view.start()


def explore(
    x: torch.Tensor | Mapping[str, Any] | Comparison | Search | None = None,
    inputs: Any = None,
    device: torch.device | str | None = None,
) -> Explorer | View:
    """A widget that shows what recipes do to a tensor, or to each floating-point tensor of a mapping.

    With no argument it opens on tensors from a real language model, on the GPU if there is one. Your own
    tensors stay on their device unless `device` is given. `inputs` is the tree for the input-casting tab.
    Given the result of `compare`, it shows that model's layers, and given that of `search`, its plans.
    """
    if isinstance(x, Comparison | Search):
        view = SearchView(x) if isinstance(x, Search) else ComparisonView(x, explore)
        view.stand_alone()
        return view
    notice = display(HTML(STARTING), display_id=True) if get_ipython() else None
    try:
        return Explorer(x, inputs, device)
    finally:
        if notice:
            notice.update(HTML(""))


def training(
    recipes: Sequence[RecipeLike] = DEFAULT_RECIPES, steps: int = STEPS, device: str = "cpu"
) -> TrainingView:
    """A widget that trains the built-in transformer under these recipes, with live curves."""
    view = TrainingView(recipes, steps, device)
    view.stand_alone()
    view.train()
    return view
