"""Casting a module's inputs, as FSDP does or selectively, with what each one lost."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ...common.display import Displayed, dtype_name, number, percent
from ...common.globs import matches
from ...common.trees import TreePath, map_tensors
from ...formats import Format, FormatLike, get_format
from .cast import cast, is_causal_bias
from .stats import amax, norm, relative

if TYPE_CHECKING:
    import pandas


class Leaf(NamedTuple):
    """What `cast_inputs` did to one tensor, and what that lost."""

    path: str
    shape: tuple[int, ...]
    device: torch.device
    before: torch.dtype
    after: torch.dtype
    action: str  # "cast", "kept", "unchanged" or "not a float"
    rel_error: float = 0.0  # infinite if a value overflowed, or an infinity did not survive
    max_error: float = 0.0  # the largest absolute change

    @property
    def dtypes(self) -> str:
        return " → ".join(dtype_name(dtype) for dtype in dict.fromkeys((self.before, self.after)))


@dataclasses.dataclass(repr=False, eq=False)
class CastInputs(Displayed):
    """The cast tree and a report on each tensor in it. It unpacks as `tree, leaves`."""

    tree: Any
    leaves: list[Leaf]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.tree, self.leaves))

    def table(self) -> "pandas.DataFrame":
        """Returns a DataFrame with a row for each tensor."""
        import pandas

        columns = ["path", "shape", "before", "after", "action", "rel_error", "max_error"]
        return pandas.DataFrame(
            [[getattr(leaf, name) for name in columns] for leaf in self.leaves], columns=columns
        )

    def _title(self) -> str:
        return f"{sum(leaf.action == 'cast' for leaf in self.leaves)} of {len(self.leaves)} tensors cast"

    def _rows(self) -> Iterator[tuple[str, ...]]:
        yield "path", "shape", "dtype", "action", "relative error", "largest error"
        for leaf in self.leaves:
            loss = (percent(leaf.rel_error), number(leaf.max_error)) if leaf.action == "cast" else ("", "")
            yield leaf.path, str(leaf.shape), leaf.dtypes, leaf.action, *loss


def _is_kept_by(pattern: str, path: TreePath) -> bool:
    """Returns whether the pattern names this tensor or a container above it."""
    names = [".".join(path[: depth + 1]) for depth in range(len(path))]
    if pattern.startswith("."):
        names = [f".{name}" for name in names]
    elif not pattern.isdigit():
        names += path
    return any(matches(pattern, name) for name in names)


def _cast_leaf(x: torch.Tensor, format: Format) -> tuple[torch.Tensor, float, float]:
    """Returns x in the format, its relative error and its largest absolute change."""
    rounded = cast(x, format)
    exact = x.detach().to(rounded.dtype)
    change = rounded.detach() - exact
    if not math.isfinite(change.sum()):
        intact = exact.isnan() | (rounded == exact)
        change = change.where(~intact, 0).nan_to_num_(math.inf, math.inf, math.inf)
        exact = exact.nan_to_num(0, 0, 0)
    # The values are already on the grid, so this conversion is exact.
    has_dtype = format.dtype is not None and not (x.is_mps and format.bits <= 8)
    result = rounded.to(format.dtype if has_dtype else torch.float32)
    return result, relative(norm(change), norm(exact)), amax(change)


def cast_inputs(tree: Any, format: FormatLike | None, keep: Iterable[str] | str | None = ()) -> CastInputs:
    """Returns the tree with its floating-point tensors cast, and what each one lost.

    With `format=None` nothing is cast. Otherwise every float is, as in FSDP, except under the paths in
    `keep`. A path joins keys, field names and positions with dots ("kwargs.rope.0") and may use `*`; a bare
    name matches at any depth, and ".name" only at the top. Integers and booleans are never touched.

    Tuples, namedtuples, lists, sets, dataclasses and mappings, Hugging Face batches among them, keep their
    types. A format with no dtype on the device is held in float32. Gradients flow through the casts.

    >>> batch = {"x": torch.ones(2), "rope": (torch.ones(2), torch.ones(2)), "ids": torch.arange(2)}
    >>> [leaf.action for leaf in cast_inputs(batch, "bf16", keep=["rope"]).leaves]
    ['cast', 'kept', 'kept', 'not a float']
    """
    target = None if format is None else get_format(format)
    patterns = [keep] if isinstance(keep, str) else list(map(str, keep or ()))
    leaves: list[Leaf] = []
    used: set[str] = set()

    def visit(x: torch.Tensor, path: TreePath) -> torch.Tensor:
        matching = [pattern for pattern in patterns if _is_kept_by(pattern, path)]
        used.update(matching)
        leaf = Leaf(".".join(path), tuple(x.shape), x.device, x.dtype, x.dtype, "unchanged")
        if not x.is_floating_point() or is_causal_bias(type(x)):
            leaf = leaf._replace(action="not a float")
        elif matching:
            leaf = leaf._replace(action="kept")
        elif target is not None and target.dtype != x.dtype:
            x, rel_error, max_error = _cast_leaf(x, target)
            leaf = leaf._replace(after=x.dtype, action="cast", rel_error=rel_error, max_error=max_error)
        leaves.append(leaf)
        return x

    result = map_tensors(tree, visit)
    if unused := [pattern for pattern in patterns if pattern not in used]:
        paths = ", ".join(leaf.path for leaf in leaves)
        raise ValueError(f"keep={unused} matches no tensor. The paths are: {paths}.")
    return CastInputs(result, leaves)
