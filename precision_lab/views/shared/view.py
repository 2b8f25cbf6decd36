"""What every tab shares: controls above a sentence, a figure that updates in place, and its code."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from html import escape
from typing import Any, NamedTuple, Self

import ipywidgets as widgets
import torch

from precision_lab.core.common.display import NO_MATHJAX
from precision_lab.core.common.errors import error_text, require_choice
from precision_lab.core.kernels import driver_name
from .controls import Buttons, Dropdown, Message, row
from .marks import Spec
from .plot import Plot
from .scripted import assets
from .still import BoxWithStill


class Drawing(NamedTuple):
    """What a view shows for one setting of its controls."""

    spec: Spec
    sentence: str
    badge: str = ""
    code: Sequence[str] = ()  # its lines, of which empty ones are left out
    zoom_key: str = ""  # a zoom lasts until this changes


class Code(str):
    """Python source, which stays unquoted in the `repr` of a container and in `keywords`."""

    def __repr__(self) -> str:
        return str(self)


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


def dispose(widget: Any) -> None:
    """Closes a widget and all its parts. Until then, ipywidgets keeps each, and what its callbacks hold."""
    parts = [getattr(widget, name, None) for name in ("layout", "style")]
    if isinstance(widget, View):  # not all of its widgets are on show
        parts += [*widget.controls.values(), *vars(widget).values()]
    for part in [*getattr(widget, "children", ()), *parts]:
        if isinstance(part, widgets.Widget) and part is not assets():
            dispose(part)
    widget.close()


class View(BoxWithStill):
    """Controls above a sentence, a figure and the code that reproduces them.

    A subclass lays out its controls in `build`, and reads them in `draw` as `self[name]`. `note` is a line of
    text above the figure, and `explorer` is an explorer that was opened below it.
    """

    gives_code = True
    silent_controls: tuple[str, ...] = ()  # those whose change alone leaves the figure as it is

    def __init__(self) -> None:
        super().__init__()
        self.controls: dict[str, Any] = {}
        self.opening: dict[str, Any] = {}  # first values for the controls, in place of their usual ones
        self.code, self.sentence, self.error = "", "", ""
        self.spec: Spec = {}
        self.explorer: Any = None
        self._started = self._is_redraw_held = self._is_syncing_controls = False
        self._lock = threading.RLock()  # between the controls and a thread that redraws
        self._status, self._detail, self._code = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self.note, self._plot = Message(), Plot(self._clicked)
        self._results = widgets.VBox([self._plot, self._detail])

    def build(self) -> list[widgets.Widget]:
        """Returns the rows of controls, most of which come from `row_of`."""
        raise NotImplementedError

    def row_of(self, /, *after: widgets.Widget, **controls: Any) -> widgets.HBox:
        """Returns a row of controls, which the view keeps by these names. Other widgets go `after` them."""
        self.controls |= controls
        for name in controls.keys() & self.opening.keys():
            self.select(name, self.opening[name])
        return row(*controls.values(), *after)

    def select(self, name: str, value: Any) -> None:
        """Sets a control. One that offers choices gets the value as a new choice if it lacks it."""
        control = self.controls[name]
        if isinstance(control, Buttons | Dropdown):
            control.offer(value)
        control.value = value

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
                children = [*rows, self._status, self.note, self._results]
                if self.gives_code:
                    children.append(widgets.Accordion([self._code], titles=["Code for this view"]))
                self.children = children

    def stand_alone(self) -> Self:
        """Returns the view, started and styled to be shown outside the explorer's tabs."""
        self.start()
        self.children = [assets(), *self.children]
        styled(self)
        return self

    def show_below(self, explorer: Any) -> None:
        """Shows an explorer in place of the one before, or none for None."""
        earlier, self.explorer = self.explorer, explorer
        self.children = [child for child in (*self.children, explorer) if child not in (None, earlier)]
        if earlier:
            dispose(earlier)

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
        with self._lock:
            if not self._is_syncing_controls:
                with self.showing_errors(), self._drawing_once(), self._syncing_controls():
                    self.control_changed(name)

    @contextmanager
    def _syncing_controls(self) -> Iterator[None]:
        """Makes changes to the controls inside the block count as the view's own, and not as the user's."""
        was_syncing, self._is_syncing_controls = self._is_syncing_controls, True
        try:
            yield
        finally:
            self._is_syncing_controls = was_syncing

    @contextmanager
    def _drawing_once(self) -> Iterator[None]:
        """Holds back the redraws that changes inside the block would cause, and draws once at its end."""
        with self._lock, ExitStack() as held:  # the figure reaches the browser before the controls' changes
            was_held, self._is_redraw_held = self._is_redraw_held, True
            for control in self.controls.values():
                held.enter_context(control.hold_sync())
            try:
                yield
            finally:
                self._is_redraw_held = was_held
            if not was_held:
                self.refresh()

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
            self.note.clear()
            self.code = self.sentence = self._code.value = ""
            if self._status not in self.children:
                self.children = [self._status]

    def refresh(self) -> None:
        with self._lock, self.showing_errors():
            spec, self.sentence, label, code, zoom_key = self.draw()
            self.spec = self._plot.draw(spec, zoom_key)
            self.code, self.error = "\n".join(["import precision_lab as lab", "", *filter(None, code)]), ""
            self._results.remove_class("plab-stale")
            label = f'<span class="plab-badge">{escape(label)}</span>' if label else ""
            self._status.value = f'<div class="plab-status">{label}<span>{escape(self.sentence)}</span></div>'
            self._code.value = f'<pre class="plab-code">{escape(self.code)}</pre>'
