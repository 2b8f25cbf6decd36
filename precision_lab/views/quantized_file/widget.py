"""The view that holds a quantised file against its original."""

import os
import threading
import time
from itertools import islice
from weakref import WeakValueDictionary

import ipywidgets as widgets
import torch

from precision_lab.core.common.display import counted, html_table
from precision_lab.core.ops.casts.scheme import SCHEMES
from precision_lab.tools.checkpoints.load import Checkpoint
from ..shared.controls import button, buttons, dropdown, offer, row, set_visible
from ..shared.style import blank
from ..shared.view import Drawing, Message, View, badge, running_cell
from ..sources.own_schemes import Offered, own_schemes
from ..sources.picker import LISTED
from ..tensor.ranking import GivenSchemes
from .figure import file_against_schemes, nearest_width
from .numbers import FileComparison
from .sentences import cautions, coverage, verdict

FIRST_VALUES = 1 << 24  # measured before the first figure
SECONDS_PER_REDRAW = 1.0
MOST_REASONS = 50
HINT = "Click a point to rank the schemes on it. These are errors of weights, not effects on the model."

_last_started: "WeakValueDictionary[str | None, QuantizedFileView]" = WeakValueDictionary()  # by cell


def _code(checkpoint: Checkpoint, name: str) -> str:
    return repr(os.fspath(checkpoint)) if isinstance(checkpoint, str | os.PathLike) else name


class QuantizedFileView(View):
    """The errors of a quantised file's layers, beside those of the schemes.

    It opens on the first few layers, and measures the others on a thread of its own.
    """

    def __init__(
        self,
        original: Checkpoint,
        quantized: Checkpoint,
        schemes: GivenSchemes,
        device: torch.device | str | None,
    ) -> None:
        self._stop, self._thread, self._lock = threading.Event(), threading.Thread(), threading.RLock()
        super().__init__()
        own = own_schemes(schemes)
        offered = {name: Offered.spelled_out(name) for name in SCHEMES} | own
        named = {label: offering.scheme for label, offering in offered.items()}
        self.comparison = FileComparison(original, quantized, named, device)
        self._arguments = [_code(original, "original"), _code(quantized, "quantized")]
        if own:
            entries = ", ".join(f"{label!r}: {offering.code}" for label, offering in offered.items())
            self._arguments.append(f"{{{entries}}}")
        if device is not None:
            self._arguments.append(f"device={str(device)!r}")
        self._cell, self.cautions = running_cell(), Message()
        self._drawn_layers: list[str] = []
        values = 0
        while self.comparison.waiting and (values < FIRST_VALUES or self.comparison.layers.empty):
            values += self.comparison.measure_next()

    def build(self) -> list[widgets.Widget]:
        comparison = self.comparison
        self._reasons = widgets.HTML().add_class("plab-scrolling")
        self._left_out = widgets.Accordion([self._reasons])
        self._results.children = [*self._results.children, self._left_out]
        if comparison.layers.empty:
            return []
        widths = sorted(set(comparison.scheme_bits.element_bits.dropna().astype(int)))
        self.controls = {
            "of": dropdown("Rank on", self._choices()),
            "bits": buttons(
                "Lines",
                [(f"{w}-bit schemes", w) for w in widths],
                nearest_width(comparison, None),
            ),
        }
        self._stop_button = button("Stop", self.stop)
        self._go_on_button = button("Measure the rest", self.go_on)
        self._progress = widgets.IntProgress(layout={"width": "120px"})
        self._measuring = row(self._progress, self._stop_button, self._go_on_button)
        return [row(*self.controls.values(), self._measuring)]

    def opened(self) -> "QuantizedFileView":
        """Returns the view, once it is drawn and has begun to measure the layers that are left."""
        self.stand_alone()
        # A caution belongs directly under the sentence that it qualifies.
        at = self.children.index(self._status) + 1
        self.children = [*self.children[:at], self.cautions, *self.children[at:]]
        self.add_class("plab-compact")
        if not self.error:
            self.go_on()
        return self

    def _choices(self) -> list[tuple[str, str]]:
        layers = self.comparison.layers
        formats = [(f"all {format} layers", format) for format in layers.format.value_counts().index]
        return [*formats, *((name, name) for name in layers.index[:LISTED])]

    def point_clicked(self, point: int) -> None:
        name = self._drawn_layers[point]
        with self._drawing_once():
            offer(self.controls["of"], name, name)
            self.set(of=name)

    def control_changed(self, name: str) -> None:
        if name == "of":
            self.controls["bits"].value = nearest_width(self.comparison, self["of"])

    def go_on(self) -> None:
        """Measures the layers that are left, and returns at once."""
        if self.comparison.waiting and not self._thread.is_alive():
            # Running a cell again removes its earlier view from the page, and that view's Stop button too.
            if self._cell and (earlier := _last_started.get(self._cell)):
                earlier.stop()
            _last_started[self._cell] = self
            self._stop.clear()
            self._thread = threading.Thread(target=self._measure, daemon=True)
            self._thread.start()

    def _measure(self) -> None:
        self._show_buttons(is_measuring=True)
        next_redraw = time.monotonic() + SECONDS_PER_REDRAW
        with self.showing_errors():
            while self.comparison.waiting and not self._stop.is_set():
                self.comparison.measure_next()
                if (start := time.monotonic()) > next_redraw:
                    self.refresh()
                    # A figure of thousands of experts must not take the time that measuring needs.
                    next_redraw = start + max(SECONDS_PER_REDRAW, 10 * (time.monotonic() - start))
            self._list_layers()
        self._show_buttons(is_measuring=False)

    def _list_layers(self) -> None:
        """Offers the layers measured so far.

        It runs only when the measuring ends, since a change would close the list under the pointer.
        """
        chosen, bits, choices = self["of"], self["bits"], self._choices()
        with self._lock, self._drawing_once():
            is_listed = any(value == chosen for _, value in choices)
            self.controls["of"].options = choices if is_listed else [*choices, (chosen, chosen)]
            self.set(of=chosen, bits=bits)

    def _show_buttons(self, is_measuring: bool) -> None:
        set_visible(self._stop_button, is_measuring)
        set_visible(self._go_on_button, not is_measuring)

    def stop(self) -> None:
        """Ends the measuring after the tensor that is under way, and returns at once."""
        self._stop.set()

    def wait(self) -> None:
        """Blocks until the measuring has ended."""
        if self._thread.is_alive():
            self._thread.join()

    def close(self) -> None:
        self._stop.set()
        super().close()

    def refresh(self) -> None:
        with self._lock:
            super().refresh()

    def _show_reasons(self, reasons: dict[str, str]) -> None:
        rows = list(islice(reasons.items(), MOST_REASONS))
        if len(reasons) > len(rows):
            rows.append((f"and {len(reasons) - len(rows):,} more", "See not_compared in the code's result."))
        self._reasons.value = html_table(rows)
        self._left_out.titles = [f"Not compared: {counted(len(reasons), 'tensor')}"]
        set_visible(self._left_out, bool(reasons))

    def draw(self) -> Drawing:
        comparison = self.comparison.snapshot()
        self._show_reasons(comparison.not_compared)
        limit = [f"limit={comparison.tensors_done}"] if comparison.waiting else []
        code = f"result = lab.studies.compare_quantized({', '.join(self._arguments + limit)})\nprint(result)"
        label = badge("emulated", torch.device(comparison.device or "cpu"))
        if not self.controls:
            sentence = f"No quantised matrix was found among those compared. {coverage(comparison)}"
            return Drawing(blank(10), sentence, label, code)
        set_visible(self._measuring, bool(comparison.waiting))
        self._progress.max = comparison.tensors_done + len(comparison.waiting)
        self._progress.value = comparison.tensors_done
        if warning := cautions(comparison):
            self.cautions.warn(warning)
        self.note(HINT)
        of, bits, self._drawn_layers = self["of"], self["bits"], comparison.layers.index.tolist()
        code += f"\nlab.figures.compare_quantized(result, {of!r}, bits={bits}).show()"
        sentence = f"{verdict(comparison, of)} {coverage(comparison)}"
        return Drawing(file_against_schemes(comparison, of, bits), sentence, label, code)
