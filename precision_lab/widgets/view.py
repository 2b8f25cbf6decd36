"""What every tab shares: controls above a sentence, a figure that updates in place, and its code."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from html import escape
from typing import Any, NamedTuple

import ipywidgets as widgets
import torch
from plotly.basedatatypes import Undefined
from plotly.graph_objects import FigureWidget

from ..errors import require_choice
from ..figures.style import Spec
from ..kernels import driver_name


class Drawing(NamedTuple):
    spec: Spec  # always with the same kinds of trace, in the same order
    sentence: str
    badge: str
    code: str


def badge(backend: str, device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return f"{backend} · {driver_name(device)} · {name}" if backend == "emulated" else f"{backend} · {name}"


def dropdown(description: str, options: Any, value: Any = None) -> widgets.Dropdown:
    chosen = {} if value is None else {"value": value}
    return widgets.Dropdown(description=description, options=options, **chosen, **_compact())


def buttons(description: str, options: Any, value: Any, tooltips: Sequence[str] = ()) -> widgets.ToggleButtons:
    control = widgets.ToggleButtons(description=description, options=options, value=value, tooltips=tooltips, **_compact())
    control.style.button_width = "auto"
    return control


def checkbox(description: str, value: bool = False) -> widgets.Checkbox:
    return widgets.Checkbox(description=description, value=value, indent=False, **_compact())


def slider(description: str, options: Any, value: Any) -> widgets.SelectionSlider:
    return widgets.SelectionSlider(
        description=description, options=options, value=value, style={"description_width": "initial"}
    )


def keywords(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in settings.items())


def _compact() -> dict[str, Any]:
    return {"layout": {"width": "auto"}, "style": {"description_width": "initial"}}


def row(*children: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(children).add_class("plab-row")


def _changes(old: Spec, new: Spec) -> Spec:
    """Only what differs is sent, which is faster and leaves the zoom alone."""
    return {key: copy.deepcopy(new.get(key)) for key in old | new if old.get(key) != new.get(key)}


class View(widgets.VBox):
    """A subclass lays out its controls in `build` and reads them in `draw`."""

    def __init__(self) -> None:
        super().__init__()
        self.controls: dict[str, Any] = {}
        self.figure: Any = None
        self.code, self.sentence, self.error = "", "", ""
        self._spec: Spec = {}
        self._holding = self._following = False
        self._status, self._detail, self._code = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._figure_box = widgets.VBox()

    def build(self) -> list[widgets.Widget]:
        raise NotImplementedError

    def draw(self) -> Drawing:
        raise NotImplementedError

    def control_changed(self, name: str) -> None:
        """A place to keep other controls in step with this one."""

    def figure_created(self) -> None:
        """A place to listen for clicks."""

    def start(self) -> None:
        """Does the first drawing. Each figure sends its own copy of plotly.js, so unopened tabs send none."""
        if not self.controls:
            with self.showing_errors():
                rows = self.build()
                for name, control in self.controls.items():
                    control.observe(partial(self._changed, name), "value")
                self.refresh()
                code = widgets.Accordion([self._code], titles=["Code for this view"])
                self.children = [*rows, self._status, self._figure_box, self._detail, code]

    def __getitem__(self, control: str) -> Any:
        return self.controls[control].value

    def set(self, **values: Any) -> None:
        """Changes several controls, and draws once."""
        self.start()
        with self._drawing_once():
            for name, value in values.items():
                require_choice("control", name, self.controls)
                self.controls[name].value = value

    def _changed(self, name: str, _: Any) -> None:
        if not self._following:
            with self.showing_errors(), self._drawing_once():
                self._following = True
                try:
                    self.control_changed(name)
                finally:
                    self._following = False

    @contextmanager
    def _drawing_once(self) -> Iterator[None]:
        holding, self._holding = self._holding, True
        try:
            yield
        finally:
            self._holding = holding
        if not holding:
            self.refresh()

    def note(self, text: str) -> None:
        self._detail.value = f'<div class="plab-hint">{escape(text)}</div>'

    @contextmanager
    def showing_errors(self) -> Iterator[None]:
        """An exception in a callback would otherwise appear nowhere."""
        try:
            yield
        except Exception as error:
            self.error = f"{type(error).__name__}: {error}"
            self._status.value = f'<div class="plab-status plab-error" role="alert">{escape(self.error)}</div>'
            self._figure_box.add_class("plab-stale")
            if self._status not in self.children:
                self.children = [self._status]

    def refresh(self) -> None:
        with self.showing_errors():
            drawing = self.draw()
            self._show(drawing.spec)
            self.code = f"import precision_lab as lab\n\n{drawing.code}"
            self.sentence, self.error = drawing.sentence, ""
            self._figure_box.remove_class("plab-stale")
            self._status.value = (
                f'<div class="plab-status"><span>{escape(drawing.sentence)}</span>'
                f'<span class="plab-badge">{escape(drawing.badge)}</span></div>'
            )
            self._code.value = f'<pre class="plab-code">{escape(self.code)}</pre>'

    def _show(self, spec: Spec) -> None:
        if self.figure is None:
            self.figure = FigureWidget(spec)
            # plotly has no public way to let a FigureWidget fill its container.
            self.figure._config = {**self.figure._config, "responsive": True, "displaylogo": False}
            self.figure_created()
            self._figure_box.children = [self.figure]
        else:
            traces = [_changes(old, new) for old, new in zip(self._spec["data"], spec["data"], strict=True)]
            restyle = {key: [trace.get(key, Undefined) for trace in traces] for changed in traces for key in changed}
            self.figure.plotly_update(restyle, _changes(self._spec["layout"], spec["layout"]))
        self._spec = spec
