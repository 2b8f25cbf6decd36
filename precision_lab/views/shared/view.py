"""What every tab shares: controls above a sentence, a figure that updates in place, and its code."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from html import escape
from typing import Any, NamedTuple

import ipywidgets as widgets
import torch
from IPython import get_ipython

from precision_lab.core.common.display import NO_MATHJAX
from precision_lab.core.common.errors import error_text, require_choice
from precision_lab.core.kernels import driver_name
from .plot import Plot
from .scripted import assets
from .still import BoxWithStill
from .style import Spec, forget_zoom_with


class Drawing(NamedTuple):
    """What a view shows for one setting of its controls."""

    spec: Spec
    sentence: str
    badge: str
    code: str
    zoom_key: str = ""  # a zoom lasts until this changes


def badge(backend: str, device: torch.device) -> str:
    """Returns the label that says where a view's numbers were computed."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return f"{backend} · {driver_name(device)} · {name}" if backend == "emulated" else f"{backend} · {name}"


def keywords(settings: dict[str, Any]) -> str:
    """Returns the settings as the keyword arguments of a call."""
    return ", ".join(f"{name}={value!r}" for name, value in settings.items())


def styled(box: widgets.Box) -> None:
    for name in "plab", *NO_MATHJAX:
        box.add_class(name)


def running_cell() -> str | None:
    """Returns the id of the notebook cell that is running, where the front end tells it."""
    request = getattr(get_ipython(), "parent_header", None) or {}
    return request.get("metadata", {}).get("cellId")


def dispose(widget: Any) -> None:
    """Closes a widget and all its parts.

    Until then, ipywidgets keeps each, and all that its callbacks hold.
    """
    parts = [getattr(widget, name, None) for name in ("layout", "style")]
    if isinstance(widget, View):
        parts += widget.parts
    for part in [*getattr(widget, "children", ()), *parts]:
        if part is not None and part is not assets():
            dispose(part)
    widget.close()


class Message(widgets.HTML):
    """A line of text that answers the controls above it. `text` is what it says."""

    text = ""

    def tell(self, text: str) -> None:
        self._show(text, "plab-hint")

    def answer(self, text: str) -> None:
        self._show(text, "plab-answer")

    def warn(self, text: str) -> None:
        self._show(text, "plab-warning")

    def refuse(self, text: str) -> None:
        self.text, self.value = text, f'<div class="plab-error" role="alert">{escape(text)}</div>'

    def clear(self) -> None:
        self.text = self.value = ""

    def _show(self, text: str, css_class: str) -> None:
        self.text, self.value = text, f'<div class="{css_class}">{escape(text)}</div>'


class View(BoxWithStill):
    """Controls above a sentence, a figure and the code that reproduces them.

    A subclass lays out its controls in `build`, and reads them in `draw` as `self[name]`.
    """

    gives_code = True
    silent_controls: tuple[str, ...] = ()  # those whose change alone leaves the figure as it is

    def __init__(self) -> None:
        super().__init__()
        self.controls: dict[str, Any] = {}
        self.code, self.sentence, self.error = "", "", ""
        self.spec: Spec = {}
        self._started = self._is_redraw_held = self._is_syncing_controls = False
        self._status, self._detail, self._code = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._note, self._plot = Message(), Plot(self._clicked)
        self._results = widgets.VBox([self._plot, self._detail])

    @property
    def parts(self) -> list[widgets.Widget]:
        """Its widgets, whether or not they are on show."""
        return [*self.controls.values(), self._status, self._note, self._results, self._code]

    def build(self) -> list[widgets.Widget]:
        """Returns the rows of controls, after filling `self.controls`."""
        raise NotImplementedError

    def draw(self) -> Drawing:
        raise NotImplementedError

    def control_changed(self, name: str) -> None:
        """Keeps the other controls in step with the one that changed. Their changes do not call it again."""

    def heatmap_clicked(self, row: float, column: float) -> None:
        """Answers a click on a heatmap, at this position on its axes."""

    def point_clicked(self, point: int) -> None:
        """Answers a click on the point whose `customdata` is `point`."""

    def _clicked(self, click: dict[str, Any]) -> None:
        with self.showing_errors():
            if "point" in click:
                self.point_clicked(click["point"])
            else:
                self.heatmap_clicked(click["y"], click["x"])

    def start(self) -> None:
        """Builds the controls and does the first drawing, so that a tab costs nothing until it is opened."""
        if not self._started:
            self._started = True
            with self.showing_errors():
                rows = self.build()
                for name, control in self.controls.items():
                    if name not in self.silent_controls:
                        control.observe(partial(self._changed, name), "value")
                self.refresh()
                # Whatever answers the user stands above the figure, where it is always in sight.
                children = [*rows, self._status, self._note, self._results]
                if self.gives_code:
                    children.append(widgets.Accordion([self._code], titles=["Code for this view"]))
                self.children = children

    def stand_alone(self) -> None:
        """Starts a view that is shown outside the explorer's tabs."""
        self.start()
        self.children = [assets(), *self.children]
        styled(self)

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
        if not self._is_syncing_controls:
            with self.showing_errors(), self._drawing_once():
                self._is_syncing_controls = True
                try:
                    self.control_changed(name)
                finally:
                    self._is_syncing_controls = False

    @contextmanager
    def _drawing_once(self) -> Iterator[None]:
        """Holds back the redraws that changes inside the block would cause, and draws once at its end."""
        was_held, self._is_redraw_held = self._is_redraw_held, True
        with ExitStack() as held:  # the figure reaches the browser before the other controls' changes
            for control in self.controls.values():
                held.enter_context(control.hold_sync())
            try:
                yield
            finally:
                self._is_redraw_held = was_held
            if not was_held:
                self.refresh()

    def note(self, text: str) -> None:
        self._note.tell(text)

    def answer(self, text: str) -> None:
        self._note.answer(text)

    def warn(self, text: str) -> None:
        self._note.warn(text)

    def show_progress(self, text: str) -> None:
        """Dims the figure until the next one is drawn."""
        self._results.add_class("plab-stale")
        self._status.value = f'<div class="plab-status">{escape(text)}</div>'
        if not self.children:
            self.children = [self._status]

    @contextmanager
    def showing_errors(self) -> Iterator[None]:
        """Shows an exception from the block in the view. In a callback, it would otherwise appear nowhere."""
        try:
            yield
        except Exception as error:
            self.error = error_text(error)
            self._status.value = (
                f'<div class="plab-status plab-error" role="alert">{escape(self.error)}</div>'
            )
            # What is left describes other settings than the controls show.
            self._results.add_class("plab-stale")
            self._note.clear()
            self.code = self.sentence = self._code.value = ""
            if self._status not in self.children:
                self.children = [self._status]

    def refresh(self) -> None:
        with self.showing_errors():
            drawing = self.draw()
            self.spec = forget_zoom_with(drawing.zoom_key, drawing.spec)
            self._plot.draw(self.spec)
            self.code = f"import precision_lab as lab\n\n{drawing.code}"
            self.sentence, self.error = drawing.sentence, ""
            self._results.remove_class("plab-stale")
            label = f'<span class="plab-badge">{escape(drawing.badge)}</span>' if drawing.badge else ""
            self._status.value = (
                f'<div class="plab-status">{label}<span>{escape(drawing.sentence)}</span></div>'
            )
            self._code.value = f'<pre class="plab-code">{escape(self.code)}</pre>'
