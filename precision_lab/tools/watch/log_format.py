"""Reading and writing a log's file.

Each line is one JSON object: a header for each start, and then one for each step.
A header has `version`, `recipes`, `limits` and `stacks`. A step has `step`, and any of these:

- `tensors`: the [layer, tensor] pairs that are new. All are numbered in the order of the log.
- `amax`: a float32 for each of those, or NaN, in base64
- `casts`: records of `CAST`, in base64. Recipes are numbered in the order of the headers.
- `scalars`: numbers by name
- `unseen`: the weights whose products were not measured, and `notes`: what else was not

It takes about 6 bytes for each tensor and step, and 100 bytes for each cast.
"""

import base64
import json
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from precision_lab.core.common.errors import require_choice
from precision_lab.core.recipes import Recipe
from precision_lab.core.recipes.storage import Functions

if TYPE_CHECKING:
    import pandas

LOG_VERSION = 2
LONGEST_HEADER = 1 << 24
FIRST_VERSION = 1  # the built-in training's: a header, and then each step's scalars
LayerTensor = tuple[str, str]
TENSORS = "x", "weight", "dy"
COUNTS = "count", "nonfinite_count"
MEASURES = (
    "amax",
    "clipped_fraction",
    "flushed_fraction",
    "subnormal_fraction",
    "overflow_fraction",
    "rel_error",
    "clipped_error",
    "flushed_error",
    "rounded_error",
    "bias",
    "scale",
    "row_error",
    "overshoot",
)
CAST = np.dtype(
    [
        ("place", "<u4"),
        ("recipe", "<u2"),
        ("is_sample", "u1"),  # if not, it is there because a delayed scale was overshot
        *((name, "<i8") for name in COUNTS),
        *((name, "<f4") for name in MEASURES),
    ]
)
_AFTER_NUMBERS = itemgetter("is_sample", *COUNTS, *MEASURES)
AMAX = np.dtype("<f4")


def packed(array: np.ndarray) -> str:
    return base64.b64encode(array.tobytes()).decode()


def unpacked(text: str, dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype)


def balanced_errors(casts: Any) -> np.ndarray:
    """Returns each cast's error with the whole tensor and its rows counting alike, as in the explorer.

    A weight's rows are not measured, so its error is the whole tensor's.
    """
    whole, rows = casts["rel_error"], casts["row_error"]
    return np.where(np.isnan(rows), whole, np.hypot(whole, rows) * np.float32(0.5**0.5))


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


class LogReader:
    """What a log holds so far. It may still be growing, or have been cut short by a crash."""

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


class LogWriter:
    """Writes a log. It goes on from the `earlier` log at that path, if there is one."""

    def __init__(self, path: Path, header: dict[str, Any], earlier: LogReader | None) -> None:
        self._file = path.open("ab", buffering=0)
        try:
            if earlier:
                self._write(b"\n")  # a crash may have left half a line
                earlier.refresh()
            self._write(json.dumps({"version": LOG_VERSION, **header}).encode() + b"\n")
        except OSError:
            self.close()
            raise
        self._tensor_numbers = {key: number for number, key in enumerate(earlier.places if earlier else ())}
        names = dict.fromkeys([*(earlier.recipe_names if earlier else ()), *header["recipes"]])
        self._recipe_numbers = {name: number for number, name in enumerate(names)}

    def _write(self, data: bytes) -> None:
        while data:
            data = data[self._file.write(data) :]

    def write_step(
        self, step: int, amaxes: dict[LayerTensor, float], casts: list[dict[str, Any]], **fields: Any
    ) -> None:
        line: dict[str, Any] = {"step": step, **fields}
        keys = [*amaxes, *((cast["layer"], cast["tensor"]) for cast in casts)]
        new = list(dict.fromkeys(key for key in keys if key not in self._tensor_numbers))
        if new:
            self._tensor_numbers |= {key: number for number, key in enumerate(new, len(self._tensor_numbers))}
            line["tensors"] = new
        if amaxes:
            line["amax"] = packed(np.array([amaxes.get(key, np.nan) for key in self._tensor_numbers], AMAX))
        if casts:
            with np.errstate(over="ignore"):
                line["casts"] = packed(np.array(list(map(self._record, casts)), CAST))
        self._write(json.dumps(line).encode() + b"\n")

    def _record(self, cast: dict[str, Any]) -> tuple[Any, ...]:
        numbers = self._tensor_numbers[cast["layer"], cast["tensor"]], self._recipe_numbers[cast["recipe"]]
        return *numbers, *_AFTER_NUMBERS(cast)

    def close(self) -> None:
        self._file.close()


def has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def earlier_log(path: Path, stored_recipes: dict[str, Any]) -> LogReader | None:
    """Returns the log that is already at the path, or None. It refuses one that cannot be continued."""
    if not has_content(path):
        return None
    log = LogReader(path)
    if log.header["version"] != LOG_VERSION:
        raise ValueError(f"{path} is a log of an earlier version, which cannot be added to. Name a new file.")
    for name, stored in stored_recipes.items():
        if log.stored_recipe(name) not in (None, stored):
            raise ValueError(f"{path} has another recipe named {name}. Rename this one, or name a new file.")
    return log
