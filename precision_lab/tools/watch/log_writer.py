"""Appending to a log, a whole line at a time."""

import json
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from .log import Log
from .log_format import AMAX, CAST, LOG_VERSION, packed

LayerTensor = tuple[str, str]  # a layer and a tensor
_AFTER_NUMBERS = itemgetter(*(CAST.names or ())[2:])


class LogWriter:
    """Writes a log. It goes on from the `earlier` log at that path, if there is one."""

    def __init__(self, path: Path, header: dict[str, Any], earlier: Log | None) -> None:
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
