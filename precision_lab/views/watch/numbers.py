"""A watched run, pooled to the size of a figure. Pooling keeps extremes, so no spike is averaged away."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from precision_lab.core.common.errors import require_choice, require_integer
from precision_lab.core.ops.casts.delayed import Delayed, Quantizer
from precision_lab.core.ops.casts.scheme import Scheme
from precision_lab.tools.watch.log import Log
from precision_lab.tools.watch.log_format import TENSORS, LogReader, balanced_errors
from precision_lab.tools.watch.measurer import first_cast


class WatchMaps(NamedTuple):
    """Layer × step maps of one tensor under one recipe.

    `cells` has a line for each measure, row and column, with the layer, step and value that the cell shows.

    The measures are the balanced "error", the "scale" over that tensor's first one, the share "clipped", and
    the "overshoot" of spikes that are known only by their amax. Row r holds `layers_per_row` of `layers`,
    and column c the steps from `edges[c]` to before `edges[c + 1]`. An error above `limit` is unsafe.
    """

    cells: pd.DataFrame
    layers: list[str]
    layers_per_row: int
    edges: np.ndarray
    recipe: str
    tensor: str
    limit: float


def _largest_in_cells(cells: np.ndarray, sizes: np.ndarray, chosen: np.ndarray, count: int) -> np.ndarray:
    """Returns for each of `count` cells the index of its largest size among the chosen, or -1 for none."""
    indices = np.flatnonzero(chosen & ~np.isnan(sizes))
    largest, winners = np.full(count, -np.inf, sizes.dtype), np.full(count, -1)
    np.maximum.at(largest, cells[indices], sizes[indices])
    largest_ones = indices[sizes[indices] == largest[cells[indices]]][::-1]
    winners[cells[largest_ones]] = largest_ones  # of equals, the earliest is written last
    return winners


def _scales_over_first(casts: np.ndarray) -> np.ndarray:
    """Returns each cast's scale, divided by the first scale of the same tensor."""
    scales = np.where(casts["scale"] > 0, casts["scale"], np.nan).astype(float)
    return scales / pd.Series(scales).groupby(casts["place"]).transform("first").to_numpy()


def _measures(casts: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the value of each measure of `WatchMaps` for each cast."""
    errors = balanced_errors(casts)
    return {
        "error": errors,
        "scale": _scales_over_first(casts),
        "clipped": casts["clipped_fraction"],
        "overshoot": np.where(np.isnan(errors), casts["overshoot"], np.nan),
    }


def watch_maps(log: Log, recipe: str, tensor: str = "x", rows: int = 40, columns: int = 64) -> WatchMaps:
    """Returns layer × step maps of at most this size, in which each cell has its worst layer and step.

    A column without a measured step repeats the last one that has one, under any spikes of its own.
    """
    casts, steps, _ = log.records()
    require_choice("recipe", recipe, log.recipe_names)
    require_choice("tensor", tensor, TENSORS)
    rows, columns = require_integer("rows", rows, 1), require_integer("columns", columns, 1)

    # The layers of each row, and the steps of each column.
    layers = list(dict.fromkeys(layer for layer, _ in log.places))
    per_row = max(math.ceil(len(layers) / rows), 1)
    first, last = 0, 0
    if len(steps):
        first, last = steps.min(), max(steps.max(), log.last_step or 0)
    per_column = math.ceil((last + 1 - first) / columns)
    edges = np.append(np.arange(first, last + 1, per_column), last + 1)
    height, width = math.ceil(len(layers) / per_row), len(edges) - 1

    # The casts of this recipe and tensor, and the cell that each falls in.
    is_wanted = np.array([name == tensor for _, name in log.places], bool)
    wanted = np.flatnonzero((casts["recipe"] == log.recipe_names.index(recipe)) & is_wanted[casts["place"]])
    casts, steps = casts.take(wanted), steps[wanted]
    number_of_layer = {layer: number for number, layer in enumerate(layers)}
    layer_numbers = np.array([number_of_layer[layer] for layer, _ in log.places], int)[casts["place"]]
    column_numbers = (steps - first) // per_column
    cells = layer_numbers // per_row * width + column_numbers
    is_sample = casts["is_sample"] == 1
    has_sample = np.bincount(column_numbers[is_sample], minlength=width) > 0
    last_sampled = np.maximum.accumulate(np.where(has_sample, np.arange(width), 0))

    names, tables = np.array(layers, object), []
    for measure, values in _measures(casts).items():
        sizes = np.abs(np.log(values)) if measure == "scale" else values  # a scale can drift either way
        samples = _largest_in_cells(cells, sizes, is_sample, height * width)
        samples = samples.reshape(height, width)[:, last_sampled].ravel()
        spikes = _largest_in_cells(cells, sizes, ~is_sample, height * width)
        padded = np.append(sizes, -np.inf)  # for the index -1
        winners = np.where(padded[spikes] > padded[samples], spikes, samples)
        filled = np.flatnonzero(winners >= 0)
        shown = winners[filled]
        position = {"measure": measure, "row": filled // width, "column": filled % width}
        source = {"layer": names[layer_numbers[shown]], "step": steps[shown]}
        tables.append(pd.DataFrame(position | source | {"value": values[shown].astype(float)}))
    table = pd.concat(tables, ignore_index=True)
    return WatchMaps(table, layers, per_row, edges, recipe, tensor, log.limits[recipe][tensor])


def watched_cast(log: LogReader, recipe: str, tensor: str) -> Quantizer | None:
    """Returns the recipe's cast of the tensor, or None if it needs a user's function, which no log holds."""
    require_choice("recipe", recipe, log.recipe_names)
    try:
        return first_cast(log.recipe(recipe), tensor)
    except ValueError:
        return None


def _places_and_steps(log: Log, names: Iterable[str]) -> dict[str, tuple[int, int]]:
    """Returns the index in `log.places` and the step that each name of `Log.worst` refers to."""
    indices = {f"{tensor} of {layer or 'the model'}": i for i, (layer, tensor) in enumerate(log.places)}
    result = {}
    for name in names:
        parts = re.fullmatch(r"(.*) at step (\d+)(, rows .*)?", name, re.DOTALL)
        if parts and parts[1] in indices:
            result[name] = indices[parts[1]], int(parts[2])
    return result


def worst_schemes(log: Log, recipe: str, names: Iterable[str]) -> dict[str, Scheme]:
    """Returns how the recipe cast these tensors of `Log.worst`, with any delayed scale that the log has."""
    casts, steps, _ = log.records()
    wanted = _places_and_steps(log, names)
    rows = np.flatnonzero(np.isin(steps, [step for _, step in wanted.values()]))
    rows = rows[casts["recipe"][rows] == log.recipe_names.index(recipe)]
    keys = zip(casts["place"][rows].tolist(), steps[rows].tolist(), strict=True)
    scales = dict(zip(keys, casts["scale"][rows].tolist(), strict=True))
    quantizers = {tensor: watched_cast(log, recipe, tensor) for tensor in TENSORS}
    schemes = {}
    for name, (place, step) in wanted.items():
        _, tensor = log.places[place]
        cast, scale = quantizers[tensor], scales.get((place, step), 0)
        if isinstance(cast, Delayed) and 0 < scale < np.inf:
            schemes[name] = Scheme(cast.format, scale=scale, saturate=True)
        elif cast:
            schemes[name] = cast.scheme
    return schemes


def layer_history(
    log: Log, recipe: str, layer: str, tensor: str = "x", delayed: Delayed | None = None
) -> pd.DataFrame:
    """Returns a row for each step, with one tensor's `amax` and its largest measured `scale`.

    With `delayed`, it also has what `Log.replay` finds: `overshoot`, `clips_above` and `replayed_scale`.
    """
    require_choice("recipe", recipe, log.recipe_names)
    require_choice("tensor", tensor, TENSORS)
    amaxes = log.amaxes(layer)[layer]
    if tensor not in amaxes:
        raise ValueError(f"The log has no {tensor} of {layer or 'the model'}.")
    casts, steps, _ = log.records()
    rows = np.flatnonzero(casts["place"] == log.places.index((layer, tensor)))
    rows = rows[casts["recipe"][rows] == log.recipe_names.index(recipe)]
    table = amaxes[tensor].astype(float).to_frame("amax")
    table["scale"] = pd.Series(casts["scale"][rows], steps[rows], float).groupby(level=0).last()
    if delayed is not None:
        table["overshoot"] = log.replay(delayed, layer)[layer][tensor].astype(float)
        table["clips_above"] = table.amax / table.overshoot
        table["replayed_scale"] = table.clips_above / delayed.format.max
    return table


def extremes(values: pd.Series, parts: int = 300) -> pd.Series:
    """Returns the finite values. Of a long series it keeps the ends, and the extremes of each of `parts`."""
    values = values[np.isfinite(values)]
    if len(values) <= 2 * parts:
        return values
    grouped = values.reset_index(drop=True).groupby(np.arange(len(values)) * parts // len(values))
    return values.iloc[np.unique([*grouped.idxmin(), *grouped.idxmax(), 0, len(values) - 1])]


def scalar_curves(scalars: pd.DataFrame) -> dict[str, pd.Series]:
    """Returns each numeric column of `Log.scalars` by step, with the loss first.

    A step that ran twice has its later values.
    """
    table = scalars.drop_duplicates("step", keep="last").set_index("step").sort_index()
    numbers = table.drop(columns="seed", errors="ignore").select_dtypes("number").astype(float)
    return {name: numbers[name] for name in sorted(numbers, key=lambda name: name != "loss")}
