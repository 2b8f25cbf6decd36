"""The view of a watched run: its verdict, layer × step maps, and one layer over time."""

import threading
from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import ipywidgets as widgets
import numpy as np
import pandas as pd
from IPython import get_ipython

from precision_lab.core.formats import FORMATS
from precision_lab.core.ops.casts.delayed import ALGORITHMS, Delayed
from precision_lab.tools.watch.log import Log
from precision_lab.tools.watch.log_format import TENSORS
from precision_lab.tools.watch.verdict import Verdict
from precision_lab.tools.watch.watch import Watch
from precision_lab.tools.watch.worst import worst_path
from ..shared.controls import button, buttons, dropdown, offer, row, set_visible
from ..shared.plot import Plot
from ..shared.style import Spec, blank, forget_zoom_with
from ..shared.view import Drawing, Message, View, dispose, keywords, running_cell
from ..sources.own_schemes import Offered
from ..sources.picker import LISTED
from .figure import MOST_SCALARS, layer_panels, run_maps, scalar_panels
from .log_follower import LogFollower
from .numbers import WatchMaps, layer_history, scalar_curves, watch_maps, watched_cast, worst_schemes
from .sentences import choices_sentence, history_sentence, maps_hint, plan_sentence

REPLAY = "algo", "history", "margin"
CLICKED = ("error",), ("scale",), ("overshoot", "clipped")  # the measures of each map, from the top down

_last_shown: "WeakValueDictionary[tuple[str, Path], WatchView]" = WeakValueDictionary()  # by cell and log


class WatchView(View):
    """The view of a log, which keeps up as it grows. It follows the worst layer until a control is touched.

    "Open the worst tensors" calls `open_tensors(tensors, code)`, whose result is shown as `explorer`.
    """

    def __init__(
        self, source: Watch | Log | Path, open_tensors: Callable[[dict[str, Any], str], Any]
    ) -> None:
        super().__init__()
        path = (source if isinstance(source, Path) else source.path).expanduser().absolute()
        self._follower, self._open_tensors = LogFollower(path), open_tensors
        self._watch = source if isinstance(source, Watch) else None
        if not self._watch and not path.is_file():
            raise FileNotFoundError(f"There is no log at {path}.")
        self._follower.read()  # a mistake raises in the cell
        self._lock = threading.RLock()  # between the controls and the follower's thread
        self._verdict: Verdict | None = None
        self._maps: WatchMaps | None = None
        self._scalars, self._stopped = pd.DataFrame(), ""
        self._is_steered = False  # whether the user has touched a control
        self._replayed: Delayed | None = None  # the recipe's own scaling, on which the replay starts
        self.explorer: Any = None
        self.layer_spec: Spec = {}
        self.headline, self.layer_message, self.choices = widgets.HTML(), Message(), Message()
        self.worst_message, self._layer_plot = Message(), Plot(lambda _: None)
        self.add_class("plab-compact").add_class("plab-watch")

    def opened(self) -> "WatchView":
        self.stand_alone()
        if cell := running_cell():  # running a cell again removes its earlier view from the page
            if earlier := _last_shown.get((cell, self._follower.path)):
                earlier._follower.stop()
            _last_shown[cell, self._follower.path] = self
        if get_ipython():
            self._follower.start(self.catch_up)
        return self

    def close(self) -> None:
        if hasattr(self, "_follower"):
            self._follower.stop()
        super().close()

    def build(self) -> list[widgets.Widget]:
        controls = self.controls = {
            "recipe": buttons("Recipe", [], None),
            "tensor": buttons("Tensor", TENSORS, "x"),
            "layer": dropdown("Layer", []),
            "algo": buttons("Replay with amax from", ALGORITHMS, "max"),
            "history": dropdown("History", [(f"{n:,}", n) for n in (1, 4, 16, 64, 256, 1024, 4096)], 1024),
            "margin": dropdown("Margin", [(str(n), n) for n in range(13)]),
        }
        self._worst_button = button("Open the worst tensors", self.open_worst)
        self._toggles = row(controls["recipe"], controls["tensor"])
        self._replay = row(*(controls[name] for name in REPLAY))
        layer = [row(controls["layer"], self._replay), self.layer_message, self._layer_plot]
        self._layer_box = widgets.VBox([*layer, row(self._worst_button, self.worst_message)])
        self._results.children = [self._plot, self._layer_box, self.choices]
        return [self.headline, self._toggles]

    # Keeping up

    def catch_up(self) -> None:
        """Draws what has been logged since the last time, if anything has."""
        with self._lock, self.showing_errors():
            if self._follower.read() or (self._watch and self._watch.stopped != self._stopped):
                self._verdict = None
                self.refresh()

    def refresh(self) -> None:
        with self._lock:
            super().refresh()

    def _changed(self, name: str, change: Any) -> None:
        with self._lock:
            super()._changed(name, change)

    def control_changed(self, name: str) -> None:
        self._is_steered = True

    def _set_controls(self, verdict: Verdict) -> None:
        """Offers what the log has by now, without counting that as the user's choice."""
        log, controls = verdict.log, self.controls
        was_syncing, self._is_syncing_controls = self._is_syncing_controls, True
        try:
            recipe, tensor, layer = self["recipe"], self["tensor"], self["layer"]
            recipe = recipe if recipe in log.recipe_names else log.recipe_names[0]
            unsafe = verdict.unsafe[verdict.unsafe.recipe == recipe]
            if len(unsafe) and not self._is_steered:
                layer, tensor = unsafe.layer.iloc[0], unsafe.tensor.iloc[0]
            layers = list(dict.fromkeys(name for name, _ in log.places))
            layer = layer if layer in layers else layers[0]
            listed = layers if len(layers) <= LISTED else [*unsafe.layer[:LISTED], *layers[:LISTED], layer]
            controls["recipe"].options = tuple(log.recipe_names)
            controls["layer"].options = tuple((name or "the model", name) for name in dict.fromkeys(listed))
            controls["recipe"].value = recipe
            controls["tensor"].value = tensor
            controls["layer"].value = layer
            self._start_replay_on(watched_cast(log, recipe, tensor))
        finally:
            self._is_syncing_controls = was_syncing

    def _start_replay_on(self, cast: object) -> None:
        """Sets the replay's controls to the recipe's own delayed scaling, whenever that changes."""
        delayed = cast if isinstance(cast, Delayed) else None
        if delayed and delayed != self._replayed:
            for name in REPLAY:
                value = getattr(delayed, name)
                if name != "algo":
                    offer(self.controls[name], f"{value:,}", value)
                self.controls[name].value = value
        self._replayed = delayed

    # Drawing

    def draw(self) -> Drawing:
        log = self._follower.log
        if log and self._verdict is None:
            self._verdict, self._scalars, self._maps = log.verdict, log.scalars(), None
        verdict = self._verdict if log and log.places and log.recipe_names else None
        self._stopped = self._watch.stopped if self._watch else ""
        has_verdict = log and log.recipe_names and log.last_step is not None  # it also says what was not seen
        self.headline.value = self._verdict._repr_html_() if self._verdict and has_verdict else ""
        if self._stopped:
            self.headline.value += (
                f'<div class="plab-warning">Watching stopped: {escape(self._stopped)}</div>'
            )
        for part in self._toggles, self._layer_box:
            set_visible(part, verdict is not None)
        self._note.clear()
        self.choices.clear()
        if log is None or log.last_step is None:
            return Drawing(blank(10), "Waiting for the first step of the training.", "", "")
        self.choices.tell(choices_sentence(self._scalars))
        code = f"log = lab.Log({str(log.path)!r})\n"
        return self._draw_run(verdict, code) if verdict else self._draw_scalars(log, code)

    def _draw_scalars(self, log: Log, code: str) -> Drawing:
        curves = scalar_curves(self._scalars)
        sentence = f"This log goes up to step {log.last_step:,}, and has no layer's measurements."
        if not curves:
            return Drawing(blank(10), sentence, "", f"{code}print(log)")
        shown = "its scalars" if len(curves) <= MOST_SCALARS else f"the first {MOST_SCALARS} of its scalars"
        sentence += f" These are {shown}."
        return Drawing(scalar_panels(self._scalars), sentence, "", f"{code}lab.figures.scalars(log).show()")

    def _draw_run(self, verdict: Verdict, code: str) -> Drawing:
        self._set_controls(verdict)
        log, recipe, tensor, layer = verdict.log, self["recipe"], self["tensor"], self["layer"]
        if self._maps is None or (self._maps.recipe, self._maps.tensor) != (recipe, tensor):
            self._maps = watch_maps(log, recipe, tensor)
        self.note(maps_hint(self._maps))
        code += "print(log.verdict)\n"
        if watched_cast(log, recipe, tensor) is None:
            code += f"# With the recipe's functions: plan = log.verdict.plan({recipe!r}, functions)\n"
        elif verdict.measured_steps:
            code += f"plan = log.verdict.plan({recipe!r})\n"
        code += f"maps = lab.studies.watch_maps(log, {recipe!r}, {tensor!r})\n"
        code += f"lab.figures.watch_maps(maps, {layer!r}).show()"
        code += self._draw_layer(log, recipe, layer, tensor)
        set_visible(self._worst_button, worst_path(log.path).is_file())
        return Drawing(run_maps(self._maps, layer), plan_sentence(verdict, recipe), "", code)

    def _draw_layer(self, log: Log, recipe: str, layer: str, tensor: str) -> str:
        """Returns the code of the chosen layer's figure, after drawing that figure and its sentence."""
        is_seen = (layer, tensor) in log.places
        set_visible(self._replay, is_seen and self._replayed is not None)
        if not is_seen:
            self.layer_message.warn(f"The log has no {tensor} of this layer.")
            self.layer_spec = blank(160)
            self._layer_plot.draw(self.layer_spec)
            return ""
        delayed, arguments = None, f"log, {recipe!r}, {layer!r}, {tensor!r}"
        if self._replayed:
            settings = {name: self[name] for name in REPLAY}
            delayed = Delayed(self._replayed.format, **settings)
            own = f"lab.studies.watched_cast(log, {recipe!r}, {tensor!r}).format"
            format = repr(delayed.format.name) if FORMATS.get(delayed.format.name) == delayed.format else own
            arguments += f", lab.Delayed({format}, {keywords(settings)})"
        history = layer_history(log, recipe, layer, tensor, delayed)
        self.layer_message.answer(history_sentence(history, recipe, delayed))
        self.layer_spec = forget_zoom_with(
            str(log.places.index((layer, tensor))), layer_panels(history, self._scalars)
        )
        self._layer_plot.draw(self.layer_spec)
        return (
            f"\nhistory = lab.studies.layer_history({arguments})"
            "\nlab.figures.layer_history(history, log).show()"
        )

    # Clicks

    def heatmap_clicked(self, row: float, column: float, panel: int = 0) -> None:
        """Chooses, among the layers that share the cell, the one whose value the cell shows."""
        with self._lock:
            if (maps := self._maps) is None:
                return
            cell_column = np.searchsorted(maps.edges - 0.5, column, "right") - 1
            cells = maps.cells[(maps.cells.row == round(row)) & (maps.cells.column == cell_column)]
            layers = cells.set_index("measure").layer
            for measure in CLICKED[panel]:
                if measure in layers:
                    with self._drawing_once():
                        offer(self.controls["layer"], layers[measure] or "the model", layers[measure])
                        self.controls["layer"].value, self._is_steered = layers[measure], True
                    return

    def _clicked(self, click: dict[str, Any]) -> None:
        with self.showing_errors():
            self.heatmap_clicked(click["y"], click["x"], click["trace"])

    def open_worst(self) -> None:
        """Opens the kept tensors in the explorer, on the chosen layer's if that was kept."""
        with self._lock, self.showing_errors():
            log = self._follower.log
            if log is None or not (tensors := log.worst):
                self.worst_message.tell("No tensor has been kept.")
                return
            chosen = f"{self['tensor']} of {self['layer'] or 'the model'} at step "
            name = next((name for name in tensors if name.startswith(chosen)), next(iter(tensors)))
            schemes, earlier = worst_schemes(log, self["recipe"], tensors), self.explorer
            self.explorer = self._open_tensors(tensors, f"lab.Log({str(log.path)!r}).worst")
            casts = {kept: Offered.spelled_out(scheme) for kept, scheme in schemes.items()}
            self.explorer.tensor.show(name, casts)
            self.children = [*(child for child in self.children if child is not earlier), self.explorer]
            if earlier:
                dispose(earlier)
            opening = f"Each opens below as {self['recipe']} cast it then. " if schemes else ""
            self.worst_message.tell(f"{opening}The explorer's own recipes have no delayed scale.")
