"""What each recipe would cost each layer: estimates from probes and replays, corrected by measurements."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from .alone import Alone, Key
from .capture import Capture, Choose, Reach, Use, Visit
from .model_runner import ModelRunner
from .replays import COLUMNS, EFFECTS, TENSORS, Replays
from .sensitivities import Passes, nudge_size


def survey(
    runner: ModelRunner, batch: Any, reach: Reach, visit: Visit | None = None, choices: Any = None
) -> list[Use]:
    """Returns the uses of one plain pass, and shows each of them to `visit`."""
    capture = Capture(runner.layers, reach, visit)
    with runner.isolated_pass(False, choices) as isolated:
        capture.run(runner, batch, isolated)
    return capture.uses


def score(
    runner: ModelRunner,
    batches: list[Any],
    candidates: Mapping[str, Choose],
    reach: Reach,
    advance: Callable[[], object],
    detailed: bool = False,
) -> pd.DataFrame:
    """Returns the mean over the batches of each of `COLUMNS`, by layer and recipe.

    `forward` is the gap that the layer alone would cause: see `sensitivities`. The others are squared
    relative errors of the weights' gradient. Only with `detailed` is `gradient_by_forward` found, and each
    effect split among the tensors; otherwise only an effect's sum has a meaning.
    """
    nudge, tables, uses, missed, has_routers = nudge_size(runner.model), [], [], set[str](), False
    for seed, batch in enumerate(batches):
        passes = Passes(runner, batch, reach, seed, nudge, detailed)
        replays = Replays(candidates, nudge, detailed)
        for stretch in passes.stretches():  # each is replayed in the next pass, which has its weights at hand
            replays.waiting = passes.sensitivities(stretch, replays)
        survey(runner, batch, reach, replays, passes.choices)
        if replays.sums:
            tables.append((passes.positions, replays.table()))
        uses.append(passes.uses)
        missed, has_routers = missed | passes.missed, has_routers or passes.has_routers
        advance()
    tables = [
        (positions, table) for rank in runner.gathered(tables) for positions, table in rank if positions
    ]
    if not tables:
        return pd.DataFrame(
            index=pd.MultiIndex.from_tuples([], names=["layer", "recipe"]), columns=COLUMNS, dtype=float
        )
    total = sum(positions for positions, _ in tables)
    weighted = pd.concat([table * (positions / total) for positions, table in tables])
    scores = weighted.groupby(["layer", "recipe"], sort=False).sum()
    alone = Alone(runner, batches, uses, candidates)

    def correct(found: dict[Key, np.ndarray]) -> None:
        for key, gaps in found.items():
            scores.loc[key] = _scaled_to(scores.loc[key].to_numpy().reshape(len(EFFECTS), -1), *gaps)

    is_missed = scores.index.isin(missed.union(*runner.gathered(missed)), "layer")
    correct(alone.measure(scores.index[is_missed], detailed))
    if any(runner.gathered(has_routers)):
        gradient = effect(scores, "gradient") + effect(scores, "gradient_by_forward")
        estimates = pd.DataFrame({"forward": effect(scores, "forward"), "gradient": gradient})
        correct(alone.with_flips(estimates[~is_missed], detailed))
    by_forward = [column for column in COLUMNS if "forward" in column]
    scores[by_forward] = scores[by_forward].mul(alone.shortfalls(effect(scores, "forward")), axis=0)
    return scores


def _scaled_to(estimates: np.ndarray, forward: float, gradient: float) -> np.ndarray:
    """Returns a layer's scores with measured totals, which its tensors share as they do the estimate."""
    parts = estimates[0] if 0 < estimates[0].sum() < np.inf else np.array([1.0, 1.0, 0.0])
    scores = estimates.copy()
    with np.errstate(invalid="ignore"):
        scores[0] = np.where(parts, parts / parts.sum() * forward, 0)
        if not np.isnan(gradient):  # the backward casts are a part of what was measured
            scores[1] = np.where(parts, parts / parts.sum() * np.fmax(gradient - scores[2].sum(), 0), 0)
    return scores.ravel()


def effect(scores: pd.DataFrame, name: str) -> pd.Series:
    """Returns one effect, summed over the tensors."""
    return scores[[f"{name} {tensor}" for tensor in TENSORS]].sum(axis=1)
