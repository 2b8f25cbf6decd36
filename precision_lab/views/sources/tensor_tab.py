"""A tab of the explorer that works on a chosen tensor."""

import ipywidgets as widgets
import torch

from ..shared.view import View
from .picker import Picker

SLOW_ABOVE = 1 << 23  # values; a redraw then takes long enough to wonder about


class TensorTab(View):
    silent_controls = ("find",)

    def __init__(self, picker: Picker) -> None:
        super().__init__()
        self.picker = picker

    @property
    def parts(self) -> list[widgets.Widget]:
        return [*super().parts, self.picker]

    def load(self) -> torch.Tensor:
        source = self.picker.source
        if source.size > SLOW_ABOVE:
            self.show_progress(f"Measuring all {source.size:,} values…")
        return source.load()
