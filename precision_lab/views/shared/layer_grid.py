"""Arranging a model's layers in a grid, with a row for each kind of layer and a column for each block."""

import re

_BLOCK_NUMBER = re.compile(r"(?<![^.])(0|[1-9]\d*)(?![^.])")  # a whole part of a dotted name


def kind_and_block(layer: str) -> tuple[str, int]:
    """Returns the name with a star for its block's number, and that number, which is 0 if it has none.

    "layers.3.mlp.up" gives ("layers.*.mlp.up", 3).
    """
    number = _BLOCK_NUMBER.search(layer)
    if number is None:
        return layer, 0
    return f"{layer[: number.start()]}*{layer[number.end() :]}", int(number[0])


def layer_grid(layers: list[str]) -> dict[tuple[str, int], str]:
    """Returns each layer under its kind and its block."""
    return {kind_and_block(layer): layer for layer in layers}


def row_kinds(grid: dict[tuple[str, int], str]) -> list[str]:
    """Returns the kind of layer in each row, from the top down."""
    return list(dict.fromkeys(kind for kind, _ in grid))
