"""The view that holds a quantised file against its original."""

import os
from itertools import islice
from typing import Self

import ipywidgets as widgets
import torch

from precision_lab.core.common.display import counted, html_table
from precision_lab.core.ops.casts.scheme import SCHEMES
from precision_lab.tools.checkpoints.load import Checkpoint
from ..shared.background import BackgroundView
from ..shared.controls import Buttons, Dropdown, Message, button, row, set_visible
from ..shared.panels import compose
from ..shared.view import Drawing, badge
from ..sources.own_schemes import Offered, own_schemes, schemes_code
from ..sources.picker import LISTED
from ..sources.sources import DeviceChoice
from ..tensor.ranking import GivenSchemes
from .figure import file_against_schemes, nearest_width
from .numbers import FileComparison
from .sentences import cautions, coverage, verdict

FIRST_VALUES = 1 << 24  # measured before the first figure
MOST_REASONS = 50
HINT = "Click a point to rank the schemes on it. These are errors of weights, not effects on the model."


def _code(checkpoint: Checkpoint, name: str) -> str:
    return repr(os.fspath(checkpoint)) if isinstance(checkpoint, str | os.PathLike) else name


class QuantizedFileView(BackgroundView):
    """The errors of a quantised file's layers, beside those of the schemes.

    It opens on the first few layers, and measures the others on a thread of its own.
    """

    def __init__(
        self, original: Checkpoint, quantized: Checkpoint, schemes: GivenSchemes, device: DeviceChoice
    ) -> None:
        super().__init__()
        own = own_schemes(schemes)
        offered = {name: Offered.spelled_out(name) for name in SCHEMES} | own
        named = {label: offering.scheme for label, offering in offered.items()}
        self.comparison = FileComparison(original, quantized, named, device)
        self._arguments = [_code(original, "original"), _code(quantized, "quantized")]
        if own:
            self._arguments.append(schemes_code(offered))
        if device is not None:
            self._arguments.append(f"device={str(device)!r}")
        self.cautions = Message()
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
        bits = Buttons("Lines", widths, nearest_width(comparison, None), "{}-bit schemes".format)
        self._stop_button = button("Stop", self.stop)
        self._go_on_button = button("Measure the rest", self.go_on)
        self._progress = widgets.IntProgress(layout={"width": "120px"})
        self._measuring = row(self._progress, self._stop_button, self._go_on_button)
        return [self.row_of(self._measuring, of=Dropdown("Rank on", self._choices()), bits=bits)]

    def stand_alone(self) -> Self:
        """Returns the view, once it is drawn and has begun to measure the layers that are left."""
        super().stand_alone()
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
            self.select("of", name)

    def control_changed(self, name: str) -> None:
        if name == "of":
            self.controls["bits"].value = nearest_width(self.comparison, self["of"])

    def go_on(self) -> None:
        """Measures the layers that are left, and returns at once."""
        if self.comparison.waiting and not self.is_running:
            if self.cell:
                self.take_over_cell()
            self.run(self._measure)

    def _measure(self) -> None:
        self.step_through(self.comparison.measure_next() for _ in range(len(self.comparison.waiting)))
        # The new layers are offered only now, since a change would close the list under the pointer.
        with self._drawing_once(), self._syncing_controls():
            chosen = self["of"]
            self.controls["of"].options = self._choices()
            self.select("of", chosen)

    def show_running(self, is_running: bool) -> None:
        set_visible(self._stop_button, is_running)
        set_visible(self._go_on_button, not is_running)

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
        arguments = ", ".join(self._arguments + limit)
        code = [f"result = lab.studies.compare_quantized({arguments})", "print(result)"]
        label = badge("emulated", torch.device(comparison.device or "cpu"))
        if not self.controls:
            sentence = f"No quantised matrix was found among those compared. {coverage(comparison)}"
            return Drawing(compose(height=10), sentence, label, code)
        set_visible(self._measuring, bool(comparison.waiting))
        self._progress.max = comparison.tensors_done + len(comparison.waiting)
        self._progress.value = comparison.tensors_done
        if warning := cautions(comparison):
            self.cautions.warn(warning)
        self.note.tell(HINT)
        of, bits, self._drawn_layers = self["of"], self["bits"], comparison.layers.index.tolist()
        code.append(f"lab.figures.compare_quantized(result, {of!r}, bits={bits}).show()")
        sentence = f"{verdict(comparison, of)} {coverage(comparison)}"
        return Drawing(file_against_schemes(comparison, of, bits), sentence, label, code)
