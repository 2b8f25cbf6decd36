"""A log as tables. It may still be growing, or have been cut short by a crash."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from precision_lab.core.common.display import Displayed
from precision_lab.core.common.errors import require_choice
from precision_lab.core.ops.casts.delayed import Delayed
from precision_lab.core.recipes import Recipe
from precision_lab.core.recipes.storage import Functions
from .log_format import AMAX, CAST, COUNTS, LOG_VERSION, MEASURES, balanced_errors, unpacked
from .replay import encode_scales
from .verdict import Verdict, judge
from .worst import load_worst, worst_path

if TYPE_CHECKING:
    import pandas

LONGEST_HEADER = 1 << 24
FIRST_VERSION = 1  # the built-in training's: a header, and then each step's scalars


class Log(Displayed):
    """What `watch` or `precision-lab train` wrote. Each table first reads the lines that have been added."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.header = _header_of(self.path)
        self.places: list[tuple[str, str]] = []  # each layer and tensor, in the order in which they first ran
        self.last_step: int | None = None
        self.unseen: list[str] = []  # the weights and tensors that were not measured
        self.notes: list[str] = []
        self.limits: dict[str, dict[str, float]] = {}  # by recipe and tensor: the error that counts as unsafe
        self.stacks: list[str] = []
        self._stored_recipes: dict[str, Any] = {}
        self._starts = 0  # the headers so far: each start of the run writes one
        self._read_to = self._amaxes_read_to = 0  # offsets in the file
        self._casts: list[np.ndarray] = [np.empty(0, CAST)]
        self._cast_lines: list[tuple[int, int, int]] = []  # for each line of casts: step, start and length
        self._scalars: list[dict[str, Any]] = []
        self._amaxes_by_step: dict[int, np.ndarray] = {}
        self.refresh()

    def _lines(self, offset: int) -> Iterator[tuple[dict[str, Any], int]]:
        """Yields the whole lines from this offset on, each with the offset of the next."""
        with self.path.open("rb", buffering=1 << 20) as file:
            file.seek(offset)
            for text in file:
                offset += len(text)
                if not text.rstrip().endswith(b"}"):
                    continue
                try:
                    line = json.loads(text)
                except ValueError:  # half a line, which is still being written or which a crash left
                    continue
                if isinstance(line, dict):
                    yield line, offset

    def refresh(self) -> bool:
        """Returns whether the file had new lines, after reading them."""
        before = self._read_to
        try:
            for line, end in self._lines(before):
                if "version" in line:
                    self._read_header(line)
                else:
                    self._read_step(line)
                self._read_to = end
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"{self.path} has a damaged line at byte {self._read_to:,}: {error!r}") from None
        return self._read_to > before

    def _read_header(self, line: dict[str, Any]) -> None:
        self._starts += 1
        self._stored_recipes |= line.get("recipes", {})
        self.limits |= line.get("limits", {})
        self.stacks = line.get("stacks", [])

    def _read_step(self, line: dict[str, Any]) -> None:
        step = int(line["step"])
        casts = unpacked(line.get("casts", ""), CAST)
        new_tensors = [(str(layer), str(tensor)) for layer, tensor in line.get("tensors", ())]
        if len(casts):
            tensor_count = len(self.places) + len(new_tensors)
            if casts["place"].max() >= tensor_count or casts["recipe"].max() >= len(self.limits):
                raise ValueError("it has a tensor or a recipe that no earlier line names")
            self._casts.append(casts)
            self._cast_lines.append((step, self._starts - 1, len(casts)))
        if self.header["version"] == FIRST_VERSION:
            self._scalars.append(line)
        elif "scalars" in line:
            self._scalars.append({"step": step, **line["scalars"]})
        self.places += new_tensors
        self.last_step = step
        self.unseen, self.notes = line.get("unseen", self.unseen), line.get("notes", self.notes)

    @property
    def recipe_names(self) -> list[str]:
        return list(self._stored_recipes)

    def stored_recipe(self, name: str) -> Any:
        return self._stored_recipes.get(name)

    def recipe(self, name: str, functions: Functions = ()) -> Recipe:
        """Returns a watched recipe. `functions` are those that it names, since a log holds no code."""
        require_choice("recipe", name, self._stored_recipes)
        return Recipe.from_stored(self._stored_recipes[name], functions)

    def records(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns every cast as a record of `CAST`, with its step and the start of the run it is from."""
        self.refresh()
        if len(self._casts) > 1:  # as bytes, since NumPy joins records one field at a time
            self._casts = [np.concatenate([casts.view(np.uint8) for casts in self._casts]).view(CAST)]
        steps, starts, lengths = np.array(self._cast_lines, np.int64).reshape(-1, 3).T
        return self._casts[0], steps.repeat(lengths), starts.repeat(lengths)

    def _table(self, is_sample: bool, layer: str | None, recipe: str | None) -> "pandas.DataFrame":
        import pandas

        casts, steps, starts = self.records()
        layers = np.array([name for name, _ in self.places], object)
        tensors = np.array([tensor for _, tensor in self.places], object)
        chosen = casts["is_sample"] == is_sample
        if layer is not None:
            require_choice("layer", layer, dict.fromkeys(layers))
            chosen &= (layers == layer)[casts["place"]]
        if recipe is not None:
            require_choice("recipe", recipe, self.recipe_names)
            chosen &= casts["recipe"] == self.recipe_names.index(recipe)
        casts = casts[chosen]
        columns = {
            "step": steps[chosen],
            "layer": layers[casts["place"]],
            "tensor": tensors[casts["place"]],
            "recipe": np.array(self.recipe_names, object)[casts["recipe"]],
            **{name: casts[name] for name in COUNTS},
            **{name: casts[name].astype(float) for name in MEASURES},
            "balanced_error": balanced_errors(casts).astype(float),
            "start": starts[chosen],
        }
        return pandas.DataFrame(columns)

    def table(self, layer: str | None = None, recipe: str | None = None) -> "pandas.DataFrame":
        """Returns the statistics of `quantize`, for each measured step, layer, tensor and recipe."""
        return self._table(True, layer, recipe)

    def spikes(self, layer: str | None = None, recipe: str | None = None) -> "pandas.DataFrame":
        """Returns rows like `table`'s, for tensors that overshot a delayed scale between measured steps."""
        return self._table(False, layer, recipe)

    def scalars(self) -> "pandas.DataFrame":
        """Returns the other precision choices and what was given to `note`, a row for each step with any."""
        import pandas

        self.refresh()
        table = pandas.DataFrame(self._scalars) if self._scalars else pandas.DataFrame(columns=["step"])
        table.attrs = self.header
        return table

    def amaxes(self, layer: str | None = None) -> "pandas.DataFrame":
        """Returns the amaxes by step, with a column for each layer and tensor.

        A step that ran again has its later values.
        """
        import pandas

        for line, end in self._lines(self._amaxes_read_to):
            if "amax" in line:
                self._amaxes_by_step[line["step"]] = unpacked(line["amax"], AMAX)
            self._amaxes_read_to = end
        self.refresh()
        if layer is not None:
            require_choice("layer", layer, dict.fromkeys(name for name, _ in self.places))
        wanted = np.array(
            [index for index, (name, _) in enumerate(self.places) if layer in (None, name)], int
        )
        steps = sorted(self._amaxes_by_step)
        values = np.full((len(steps), len(wanted)), np.nan, AMAX)
        for row, step in zip(values, steps, strict=True):
            logged = self._amaxes_by_step[step]
            columns = wanted if len(logged) == len(self.places) else wanted[wanted < len(logged)]
            row[: len(columns)] = logged[columns]
        names = pandas.MultiIndex.from_tuples(
            [self.places[index] for index in wanted], names=["layer", "tensor"]
        )
        return pandas.DataFrame(values, pandas.Index(steps, name="step"), names)

    def replay(self, delayed: Delayed, layer: str | None = None) -> "pandas.DataFrame":
        """Returns each amax over the largest value that this delayed scaling could hold at that step.

        The table has the shape of `amaxes`.

        Above 1 it clips. The first step, which has no history, is NaN.
        """
        if not isinstance(delayed, Delayed):
            raise TypeError(
                f"replay takes a lab.Delayed, such as lab.Delayed('e4m3', history=16), not {delayed!r}."
            )
        amaxes = self.amaxes(layer)
        return amaxes * encode_scales(amaxes.to_numpy(), delayed) / delayed.format.max

    @property
    def verdict(self) -> Verdict:
        return judge(self)

    @property
    def worst(self) -> dict[str, torch.Tensor]:
        """The tensors of the worst moments, the worst first, from the file beside the log."""
        return {name: x for name, (_, x) in load_worst(worst_path(self.path)).items()}

    def _title(self) -> str:
        return self.verdict._title()

    def _rows(self) -> Iterator[tuple[str, str]]:
        return self.verdict._rows()


def read_log(path: str | Path) -> "pandas.DataFrame":
    """Returns the scalars of a log, such as the losses that `precision-lab train` wrote.

    The table's `attrs` holds the log's header.
    """
    return Log(path).scalars()


def _header_of(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        first = file.readline(LONGEST_HEADER)
    try:
        header = json.loads(first)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a training log: {error}") from None
    version = header.get("version") if isinstance(header, dict) else None
    if version not in (FIRST_VERSION, LOG_VERSION) or not header.keys() & {"updates", "recipes"}:
        raise ValueError(f"{path} is not a training log of version {FIRST_VERSION} or {LOG_VERSION}.")
    return header
