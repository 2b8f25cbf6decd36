"""Where a watch starts: the log that it adds to, its first step, and the histories of its delayed scales."""

from pathlib import Path
from typing import Any

from precision_lab.core.recipes import Recipe
from .log import Log
from .log_format import LOG_VERSION
from .log_writer import LayerTensor


def has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def earlier_log(path: Path, stored_recipes: dict[str, Any]) -> Log | None:
    """Returns the log that is already at the path, or None. It refuses one that cannot be continued."""
    if not has_content(path):
        return None
    log = Log(path)
    if log.header["version"] != LOG_VERSION:
        raise ValueError(f"{path} is a log of an earlier version, which cannot be added to. Name a new file.")
    for name, stored in stored_recipes.items():
        if log.stored_recipe(name) not in (None, stored):
            raise ValueError(f"{path} has another recipe named {name}. Rename this one, or name a new file.")
    return log


def starting_step(optimizers: list[Any], earlier: Log | None) -> int:
    """Returns the optimisers' own count of steps, or else the step after the earlier log's last."""
    counts = [
        state["step"] for optimizer in optimizers for state in optimizer.state.values() if "step" in state
    ]
    if counts and (done := int(max(counts))):
        return done
    return 0 if earlier is None or earlier.last_step is None else earlier.last_step + 1


def history_before(
    step: int, earlier: Log | None, recipes: dict[str, Recipe]
) -> list[dict[LayerTensor, float]]:
    """Returns the amaxes of each earlier step, as far back as a delayed scale remembers."""
    if earlier is None:
        return []
    casts = [cast for recipe in recipes.values() for cast in recipe.stateful.values()]
    amaxes = earlier.amaxes().loc[: step - 1].tail(max((cast.history for cast in casts), default=0))
    layer_tensors = list(amaxes.columns)
    return [
        {layer_tensor: amax for layer_tensor, amax in zip(layer_tensors, row, strict=True) if amax > 0}
        for row in amaxes.to_numpy().tolist()
    ]
