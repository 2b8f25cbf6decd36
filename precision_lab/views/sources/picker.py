"""The controls that choose a tensor: a search box and a list, and the tabs that have them."""

from typing import Any

import ipywidgets as widgets
import torch

from precision_lab.core.common.display import counted
from ..shared.controls import Dropdown, Message, set_visible
from ..shared.view import View
from .sources import TensorSource

SEARCH_ABOVE = 12
LISTED = 500  # a longer list makes the browser slow
SLOW_ABOVE = 1 << 23  # values; a redraw then takes long enough to wonder about


class Picker(widgets.HBox):
    """The controls that choose one of `sources`. A view observes `choice`, and `find` narrows its list."""

    def __init__(self, label: str, sources: dict[str, TensorSource]) -> None:
        self.sources = sources
        real_count = sum(not source.is_synthetic for source in sources.values())
        hint = f"Search {counted(real_count, 'tensor')}"
        self.find = widgets.Text(placeholder=hint, layout={"width": "150px"})
        self.choice = Dropdown(label, list(sources)[:LISTED])
        self.facts = Message()
        set_visible(self.find, len(sources) > SEARCH_ABOVE)
        super().__init__([self.choice, self.find, self.facts])
        self.add_class("plab-picker")
        self._describe()
        self.find.observe(self._search, "value")
        self.choice.observe(self._describe, "value")

    @property
    def source(self) -> TensorSource:
        return self.sources[self.choice.value]

    def choose(self, name: str) -> None:
        """Selects a tensor, also one that the list does not show."""
        if name in self.choice.options:
            self.choice.value = name
        else:
            self._list(name, self._matching())

    def _matching(self) -> list[str]:
        words = self.find.value.lower().split()
        return [name for name in self.sources if all(word in name.lower() for word in words)]

    def _list(self, chosen: str, others: list[str]) -> None:
        """Fills the list. The chosen name goes first, since a dropdown selects the first new option."""
        self.choice.options = list(dict.fromkeys([chosen, *others]))[:LISTED]

    def _search(self, _: Any) -> None:
        matching, chosen = self._matching(), self.choice.value
        if matching and chosen not in matching:
            chosen = matching[0]
        self._list(chosen, matching)
        self._describe()

    def _describe(self, _: Any = None) -> None:
        matching, parts = self._matching(), [str(self.source)]
        real_count = sum(not self.sources[name].is_synthetic for name in matching)
        if self.find.value.strip() and (real_count or not matching):
            parts.append("1 tensor matches" if real_count == 1 else f"{real_count:,} tensors match")
        if len(matching) > LISTED:
            parts.append(f"the first {LISTED} are listed")
        if matching:
            self.facts.tell(" · ".join(parts))
        else:
            self.facts.warn(" · ".join(parts))


class TensorTab(View):
    """A tab of the explorer that works on the tensor of its `picker`."""

    silent_controls = ("find",)

    def __init__(self, picker: Picker, control: str = "tensor") -> None:
        super().__init__()
        self.picker, self.controls = picker, {"find": picker.find, control: picker.choice}

    def load(self) -> torch.Tensor:
        source = self.picker.source
        if source.size > SLOW_ABOVE:
            self.show_progress(f"Measuring all {source.size:,} values…")
        return source.load()
