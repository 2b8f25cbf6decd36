"""The tensors of a run's worst moments, within a budget of memory."""

import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

Kept = dict[str, tuple[float, torch.Tensor]]  # by name: how bad the moment was, and the tensor
WORST_VERSION = 1
LARGEST_SHARE = 4  # no tensor takes more than one of this many parts of the budget
HELD_BUDGETS = 4  # what a GPU holds of a batch's tensors, until the step's end shows which are unsafe


def worst_path(log: Path) -> Path:
    return log.with_name(f"{log.name}.worst.safetensors")


def load_worst(path: Path) -> Kept:
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        return {}
    try:
        with safe_open(path, "pt") as file:
            severities = file.metadata()
            kept = {name: (float(severities[name]), file.get_tensor(name).clone()) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} does not hold the tensors of a watched run: {error}") from None
    return dict(sorted(kept.items(), key=lambda item: -item[1][0]))


class Excerpt(NamedTuple):
    """Rows of a tensor, from the row `first` on. The matrices of a stack count as one after another."""

    values: torch.Tensor
    first: Any  # a number, which may still be on the GPU
    shape: torch.Size  # of the whole tensor
    ends: torch.Tensor | None

    def of_layer(self, index: int) -> tuple[torch.Tensor, int, int]:
        """Returns this layer's rows, the number of the first, and how many the layer has in all."""
        first, start, stop = int(self.first), 0, self.shape[-2]
        if len(self.shape) == 3:
            start, stop = index * stop, (index + 1) * stop
        elif self.ends is not None:
            start, stop = [0, *self.ends.tolist()][index : index + 2]
        return self.values[max(start - first, 0) : max(stop - first, 0)], max(first - start, 0), stop - start


def _around_amax(matrix: torch.Tensor, size: float) -> tuple[torch.Tensor, Any]:
    """Returns a copy of the rows around the largest value that fit in `size` bytes, and their start."""
    rows = min(int(size // (matrix.shape[1] * matrix.itemsize)), len(matrix))
    if rows in (0, len(matrix)):
        return matrix[:rows].clone(), 0
    peak = torch.linalg.vector_norm(matrix, math.inf, 1).argmax()
    first = (peak - rows // 2).clamp_(0, len(matrix) - rows)
    return matrix.index_select(0, first + torch.arange(rows, device=matrix.device)), first


class Worst:
    """The worst moment of each tensor. When the budget is full, the mildest moments are dropped."""

    def __init__(self, path: Path, megabytes: float) -> None:
        self._path, self._budget = path, megabytes * 1e6
        self._kept, self._is_saved = load_worst(path), True

    def excerpt(self, x: torch.Tensor, ends: torch.Tensor | None, share: float) -> Excerpt:
        """Returns what to offer of x: on a CPU x itself, or else a copy within this share of the room.

        A stack of experts gets one range of rows, so an expert outside that range is not kept.
        """
        if x.is_cpu:
            return Excerpt(x, 0, x.shape, ends)
        return Excerpt(*_around_amax(x.flatten(0, -2), HELD_BUDGETS * self._budget * share), x.shape, ends)

    def offer(self, step: int, label: str, severity: float, excerpt: Excerpt, index: int) -> None:
        """Keeps a layer's rows, or some of them, if this is its worst moment so far and the budget allows."""
        earlier = next((name for name in self._kept if name.rpartition(" at step ")[0] == label), None)
        if earlier and self._kept[earlier][0] >= severity:
            return
        matrix, first, all_rows = excerpt.of_layer(index)
        row_bytes = matrix.shape[1] * matrix.itemsize
        size = min(int(self._budget / LARGEST_SHARE) // row_bytes, len(matrix)) * row_bytes
        worse = sum(x.nbytes for other, x in self._kept.values() if other >= severity)
        if not size or worse + size > self._budget:
            return
        matrix, skipped = _around_amax(matrix, size)
        name, first = f"{label} at step {step}", first + int(skipped)
        if len(matrix) < all_rows:
            name += f", rows {first} to {first + len(matrix) - 1}"
        self._kept.pop(earlier or "", None)
        self._kept[name] = severity, matrix.cpu().contiguous()
        while sum(x.nbytes for _, x in self._kept.values()) > self._budget:
            del self._kept[min(self._kept, key=lambda key: self._kept[key][0])]
        self._is_saved = False

    def save(self) -> None:
        """Writes the whole file, or leaves what was there."""
        if self._is_saved:
            return
        from safetensors.torch import save_file

        draft = self._path.with_name(f".{self._path.name}.tmp")
        severities = {name: repr(severity) for name, (severity, _) in self._kept.items()}
        try:
            tensors = {name: x for name, (_, x) in self._kept.items()}
            save_file(tensors, draft, {"version": str(WORST_VERSION), **severities})
            os.replace(draft, self._path)
        finally:
            draft.unlink(missing_ok=True)
        self._is_saved = True
