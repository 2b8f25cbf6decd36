"""A model's layers in a grid, with a row for each kind of layer and a column for each block."""

import math
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

from .marks import Spec
from .panels import axis, row_axis
from .style import shortened

_BLOCK_NUMBER = re.compile(r"(?<![^.])(0|[1-9]\d*)(?![^.])")  # a whole part of a dotted name
GAPS = {"xgap": 2, "ygap": 2}  # between the cells of a heatmap


def _kind_and_block(layer: str) -> tuple[str, int]:
    """Returns ("layers.*.mlp.up", 3) for "layers.3.mlp.up". A layer with no number is in block 0."""
    number = _BLOCK_NUMBER.search(layer)
    if number is None:
        return layer, 0
    return f"{layer[: number.start()]}*{layer[number.end() :]}", int(number[0])


class LayerGrid:
    """`cells` has the row and the block of each layer. The rows are in the order of the layers given."""

    def __init__(self, layers: Iterable[str]) -> None:
        places = {layer: _kind_and_block(layer) for layer in layers}
        self._kinds = list(dict.fromkeys(kind for kind, _ in places.values()))
        self.cells = {layer: (self._kinds.index(kind), block) for layer, (kind, block) in places.items()}
        self._layers = {cell: layer for layer, cell in self.cells.items()}
        self.height = max(len(self._kinds), 1)
        self.width = max((block for _, block in self._layers), default=0) + 1

    def layer_at(self, row: float, block: float) -> str | None:
        return self._layers.get((round(row), round(block)))

    def rows_of(self, value: Callable[[str], Any], missing: Any = math.nan) -> list[list[Any]]:
        """Returns the value of the layer in each cell."""
        rows = [[missing] * self.width for _ in range(self.height)]
        for layer, (row, block) in self.cells.items():
            rows[row][block] = value(layer)
        return rows

    def _row_name(self, kind: str, longest: int) -> str:
        """Returns the kind's name within its block, after its stack's if several stacks have that name."""
        path, _, name = kind.rpartition("*.")
        namesakes = [other.split(".") for other in self._kinds if other.rpartition("*.")[2] == name]
        stacks = [part for part in path.split(".") if part and any(part not in other for other in namesakes)]
        if not stacks:
            return shortened(name, longest)
        stack = stacks[0][: longest // 3]
        return f"{stack}…{name[len(stack) + 1 - longest :]}"

    def axes(self, longest_name: int, most_ticks: int) -> tuple[Spec, Spec]:
        x = axis("block", (-0.6, self.width - 0.4), showgrid=False, tickformat="d")
        names = [self._row_name(kind, longest_name) for kind in self._kinds] or [""]
        if len(set(names)) < len(names):
            names = [shortened(kind, longest_name) for kind in self._kinds]
        return x | {"dtick": math.ceil(self.width / most_ticks)}, row_axis(names)

    def frames(self, layers: Collection[str], color: str, width: int) -> list[Spec]:
        """Returns shapes that frame these layers' cells."""
        style = {"type": "rect", "yref": "y", "layer": "above", "line": {"color": color, "width": width}}
        return [
            style | {"x0": block - 0.5, "x1": block + 0.5, "y0": row - 0.5, "y1": row + 0.5}
            for layer, (row, block) in self.cells.items()
            if layer in layers
        ]
