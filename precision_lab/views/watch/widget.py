"""The view of a watched run: its verdict, layer × step maps, and one layer over time."""

import time
from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import Any, Self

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
from ..shared.background import BackgroundView
from ..shared.controls import Buttons, Dropdown, Message, button, row, set_visible
from ..shared.marks import Spec
from ..shared.panels import compose
from ..shared.plot import Plot
from ..shared.view import Drawing, keywords
from ..sources.own_schemes import Offered
from ..sources.picker import LISTED
from .figure import MOST_SCALARS, layer_panels, run_maps, scalars_figure
from .log_follower import LogFollower
from .numbers import WatchMaps, layer_history, scalar_curves, watch_maps, watched_cast, worst_schemes
from .sentences import choices_sentence, history_sentence, maps_hint, plan_sentence

REPLAY = "algo", "history", "margin"
CLICKED = ("error",), ("scale",), ("overshoot", "clipped")  # the measures of each map, from the top down
POLL_SECONDS = 1.0
REST = 30  # it waits this many times as long as a redraw took, so that a training beside it keeps its speed


class WatchView(BackgroundView):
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
        self._verdict: Verdict | None = None
        self._maps: WatchMaps | None = None
        self._scalars, self._stopped = pd.DataFrame(), ""
        self._is_steered = False  # whether the user has touched a control
        self._replayed: Delayed | None = None  # the recipe's own scaling, on which the replay starts
        self.layer_spec: Spec = {}
        self.headline, self.layer_message, self.choices = widgets.HTML(), Message(), Message()
        self.worst_message, self._layer_plot = Message(), Plot(lambda _: None)
        self.add_class("plab-compact").add_class("plab-watch")

    def stand_alone(self) -> Self:
        super().stand_alone()
        if self.cell:
            self.take_over_cell(self._follower.path)
        if get_ipython():
            self.run(self._follow)
        return self

    def build(self) -> list[widgets.Widget]:
        self._toggles = self.row_of(recipe=Buttons("Recipe", []), tensor=Buttons("Tensor", TENSORS, "x"))
        self._replay = self.row_of(
            algo=Buttons("Replay with amax from", ALGORITHMS, "max"),
            history=Dropdown("History", (1, 4, 16, 64, 256, 1024, 4096), 1024, "{:,}".format),
            margin=Dropdown("Margin", range(13)),
        )
        layers = Dropdown("Layer", [], None, lambda name: name or "the model")
        layer = [self.row_of(self._replay, layer=layers), self.layer_message, self._layer_plot]
        self._worst_button = button("Open the worst tensors", self.open_worst)
        self._layer_box = widgets.VBox([*layer, row(self._worst_button, self.worst_message)])
        self._results.children = [self._plot, self._layer_box, self.choices]
        return [self.headline, self._toggles]

    # Keeping up

    def _follow(self) -> None:
        work = 0.0
        while not self._stop.wait(max(POLL_SECONDS, REST * work)):
            started = time.thread_time()
            self.catch_up()
            work = time.thread_time() - started

    def catch_up(self) -> None:
        """Draws what has been logged since the last time, if anything has."""
        with self._lock, self.showing_errors():
            if self._follower.read() or (self._watch and self._watch.stopped != self._stopped):
                self._verdict = None
                self.refresh()

    def control_changed(self, name: str) -> None:
        self._is_steered = True

    def _set_controls(self, verdict: Verdict) -> None:
        """Offers what the log has by now, and starts the replay on the recipe's own delayed scaling."""
        log, recipe, tensor, layer = verdict.log, self["recipe"], self["tensor"], self["layer"]
        recipe = recipe if recipe in log.recipe_names else log.recipe_names[0]
        unsafe = verdict.unsafe[verdict.unsafe.recipe == recipe]
        if len(unsafe) and not self._is_steered:
            layer, tensor = unsafe.layer.iloc[0], unsafe.tensor.iloc[0]
        layers = list(dict.fromkeys(name for name, _ in log.places))
        settings = {"recipe": recipe, "tensor": tensor, "layer": layer if layer in layers else layers[0]}
        if len(layers) > LISTED:
            layers = list(dict.fromkeys([*unsafe.layer[:LISTED], *layers[:LISTED], settings["layer"]]))
        cast = watched_cast(log, recipe, tensor)
        delayed = cast if isinstance(cast, Delayed) else None
        if delayed and delayed != self._replayed:
            settings |= {name: getattr(delayed, name) for name in REPLAY}
        self._replayed = delayed
        with self._syncing_controls():
            self.controls["recipe"].options = tuple(log.recipe_names)
            self.controls["layer"].options = tuple((name or "the model", name) for name in layers)
            for name, value in settings.items():
                self.select(name, value)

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
            reason = escape(self._stopped)
            self.headline.value += f'<div class="plab-warning">Watching stopped: {reason}</div>'
        for part in self._toggles, self._layer_box:
            set_visible(part, verdict is not None)
        self.note.clear()
        self.choices.clear()
        if log is None or log.last_step is None:
            return Drawing(compose(height=10), "Waiting for the first step of the training.")
        self.choices.tell(choices_sentence(self._scalars))
        code = f"log = lab.Log({str(log.path)!r})"
        return self._draw_run(log, verdict, code) if verdict else self._draw_scalars(log, code)

    def _draw_scalars(self, log: Log, code: str) -> Drawing:
        curves = scalar_curves(self._scalars)
        sentence = f"This log goes up to step {log.last_step:,}, and has no layer's measurements."
        if not curves:
            return Drawing(compose(height=10), sentence, "", [code, "print(log)"])
        shown = "its scalars" if len(curves) <= MOST_SCALARS else f"the first {MOST_SCALARS} of its scalars"
        sentence += f" These are {shown}."
        return Drawing(scalars_figure(log), sentence, "", [code, "lab.figures.scalars(log).show()"])

    def _draw_run(self, log: Log, verdict: Verdict, log_code: str) -> Drawing:
        self._set_controls(verdict)
        recipe, tensor, layer = self["recipe"], self["tensor"], self["layer"]
        if self._maps is None or (self._maps.recipe, self._maps.tensor) != (recipe, tensor):
            self._maps = watch_maps(log, recipe, tensor)
        self.note.tell(maps_hint(self._maps))
        code = [log_code, "print(log.verdict)"]
        if watched_cast(log, recipe, tensor) is None:
            code.append(f"# With the recipe's functions: plan = log.verdict.plan({recipe!r}, functions)")
        elif verdict.measured_steps:
            code.append(f"plan = log.verdict.plan({recipe!r})")
        code.append(f"maps = lab.studies.watch_maps(log, {recipe!r}, {tensor!r})")
        code.append(f"lab.figures.watch_maps(maps, {layer!r}).show()")
        code += self._draw_layer(log, recipe, layer, tensor)
        set_visible(self._worst_button, worst_path(log.path).is_file())
        return Drawing(run_maps(self._maps, layer), plan_sentence(verdict, recipe), "", code)

    def _draw_layer(self, log: Log, recipe: str, layer: str, tensor: str) -> list[str]:
        """Returns the code of the chosen layer's figure, after drawing that figure and its sentence."""
        is_seen = (layer, tensor) in log.places
        set_visible(self._replay, is_seen and self._replayed is not None)
        if not is_seen:
            self.layer_message.warn(f"The log has no {tensor} of this layer.")
            self.layer_spec = self._layer_plot.draw(compose(height=160))
            return []
        delayed, arguments = None, f"log, {recipe!r}, {layer!r}, {tensor!r}"
        if self._replayed:
            settings = {name: self[name] for name in REPLAY}
            delayed = Delayed(self._replayed.format, **settings)
            own = f"lab.studies.watched_cast(log, {recipe!r}, {tensor!r}).format"
            format = repr(delayed.format.name) if FORMATS.get(delayed.format.name) == delayed.format else own
            arguments += f", lab.Delayed({format}, {keywords(settings)})"
        history = layer_history(log, recipe, layer, tensor, delayed)
        self.layer_message.answer(history_sentence(history, recipe, delayed))
        zoom_key = str(log.places.index((layer, tensor)))
        self.layer_spec = self._layer_plot.draw(layer_panels(history, self._scalars), zoom_key)
        return [
            f"history = lab.studies.layer_history({arguments})",
            "lab.figures.layer_history(history, log).show()",
        ]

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
                        self._is_steered = True
                        self.select("layer", layers[measure])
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
            schemes = worst_schemes(log, self["recipe"], tensors)
            explorer = self._open_tensors(tensors, f"lab.Log({str(log.path)!r}).worst")
            casts = {kept: Offered.spelled_out(scheme) for kept, scheme in schemes.items()}
            explorer.tensor.show(name, casts)
            self.show_below(explorer)
            opening = f"Each opens below as {self['recipe']} cast it then. " if schemes else ""
            self.worst_message.tell(f"{opening}The explorer's own recipes have no delayed scale.")
