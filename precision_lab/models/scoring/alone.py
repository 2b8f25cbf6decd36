"""The effect of a layer that no probe shows, measured by running the model with only that layer quantised."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from glob import escape
from typing import Any

import numpy as np
import pandas as pd

from precision_lab.core.common.progress import Progress, counting
from precision_lab.core.recipes import RECIPES, Recipe
from ..tracing.layers import prefixes
from .capture import Choose, Use
from .measuring import measure, settled_run
from .model_runner import ModelRunner

PASSES = 128  # beyond about this many, fewer batches are used
SAMPLE = 16  # layers that are measured to see how much the flips of choices add
GROUPS = 0.05, 0.2, 0.4, 0.6, 0.8  # where groups part, as shares of the estimates' sum, from the least up
UNEXPLAINED = 2  # a group's gap of this many times its estimates shows that they miss something
SLIGHT = 0.03  # of a candidate's whole gap
REFINING_BATCHES = 4
NOISE = 1e-6  # a gap that float32's own sums can give

Key = tuple[str, str]  # a layer and a candidate


def _gaps(runner: ModelRunner, batches: list[Any], plans: list[dict[str, Recipe]], gradients: bool) -> Any:
    """Returns each plan's effects on the outputs and on the gradients. The latter is NaN if not taken."""
    runner = copy.copy(runner)
    runner.gradients &= gradients
    runs = {str(number): settled_run(runner, plan) for number, plan in enumerate(plans)}
    for run in runs.values():
        run.reached_all = True  # a batch need not use the layer
    summary = measure(runner, batches, runs, counting(len(batches) * len(runs), Progress("layers"))).summary
    if runner.has_logits:
        forward = summary.kl
    else:
        forward = (summary.output_error if summary.output_error.notna().any() else summary.loss_change) ** 2
    gaps = np.stack([forward, summary.grad_error**2], 1)
    return np.where(np.isnan(gaps), [np.inf, np.inf if runner.gradients else np.nan], gaps.clip(min=0))


class Alone:
    """Measures layers one at a time. `uses` has each batch's uses on this rank."""

    def __init__(
        self, runner: ModelRunner, batches: list[Any], uses: list[list[Use]], candidates: Mapping[str, Choose]
    ) -> None:
        self._runner, self._batches, self._candidates = runner, batches, candidates
        self._uses: dict[str, dict[Use, None]] = {}
        self._first_batch: dict[str, int] = {}
        self._measured: set[Key] = set()
        for rank in runner.gathered(uses):
            for number, batch_uses in enumerate(rank):
                for use in batch_uses:
                    self._uses.setdefault(use.layer, {})[use] = None
                    self._first_batch.setdefault(use.layer, number)

    def _plan(self, layers: Collection[str], candidate: str) -> dict[str, Recipe]:
        """Returns the plan that quantises these layers, and not the other layers inside them."""
        plan = {
            name: chosen
            for layer in layers
            for use in self._uses[layer]
            if (chosen := self._candidates[candidate](use))
            and (chosen.convolutions or not use.is_convolution)
            for name in use.fused or [use.site]
        }
        inside = [other for other in self._uses if not plan.keys().isdisjoint(prefixes(other))]
        wide = dict.fromkeys(inside, RECIPES["fp32"])
        return {escape(name) or "*": chosen for name, chosen in (wide | plan).items()}

    def _together(self, groups: Iterable[Collection[Key]], batches: list[Any]) -> np.ndarray:
        """Returns each group's effect on the outputs, with all its layers under its one candidate."""
        plans = [self._plan([layer for layer, _ in keys], next(iter(keys))[1]) for keys in groups]
        gaps, is_run = np.zeros(len(plans)), [bool(plan) for plan in plans]
        if any(is_run):
            gaps[is_run] = _gaps(self._runner, batches, list(filter(None, plans)), False)[:, 0]
        return gaps

    def shortfalls(self, estimates: pd.Series) -> pd.Series:
        """Returns the factor by which each estimate falls short of a measurement, or 1.

        That happens where a gradient is scaled down or partly detached, or the tokens' errors are alike.
        Layers are grouped by their estimates, so that a large one cannot hide what a small one lacks.
        """
        factors, finite = pd.Series(1.0, estimates.index), estimates[estimates.between(0, np.inf, "neither")]
        for _, own in finite.groupby("recipe"):
            total, rising = own.sum(), own[~own.index.isin(self._measured)].sort_values()
            places = np.searchsorted(np.multiply(GROUPS, total), rising.cumsum())
            groups = [group for _, group in rising.groupby(places)]
            gaps = self._together([group.index for group in groups], self._batches[:1])
            slight = SLIGHT * max(total, gaps[gaps < np.inf].sum()) + NOISE
            measured = zip(groups, gaps, strict=True)
            short = [group for group, gap in measured if UNEXPLAINED * group.sum() + slight < gap < np.inf]
            for group, gap in self._halving(short, slight):  # a half's factor replaces its group's
                factors[group.index] = max(gap / group.sum(), 1)
        return factors

    def _halving(self, groups: list[pd.Series], slight: float) -> Iterator[tuple[pd.Series, float]]:
        """Yields each group of estimates with its gap, and its halves if over `slight` is unexplained."""
        while groups:
            gaps = self._together([group.index for group in groups], self._batches[:REFINING_BATCHES])
            halves = []
            for group, gap in zip(groups, gaps, strict=True):
                yield group, gap
                if len(group) > 1 and gap > group.sum() + slight:
                    halves += [group.iloc[: len(group) // 2], group.iloc[len(group) // 2 :]]
            groups = halves

    def measure(self, keys: Collection[Key], gradients: bool) -> dict[Key, np.ndarray]:
        """Returns `_gaps` for each of these layers under its candidate."""
        plans = {key: plan for key in keys if (plan := self._plan([key[0]], key[1]))}
        if not plans:
            return {}
        needed = {*range(PASSES // len(plans)), *(self._first_batch[layer] for layer, _ in plans)}
        batches = [batch for number, batch in enumerate(self._batches) if number in needed]
        # Unused outputs and adapters that start at zero get no gradient either, and one pass clears them all.
        by_candidate = [[key for key in plans if key[1] == name] for name in self._candidates]
        self._measured |= plans.keys()
        if not self._together(filter(None, by_candidate), batches).any():
            return dict.fromkeys(plans, np.array([0, np.nan]))
        return dict(zip(plans, _gaps(self._runner, batches, list(plans.values()), gradients), strict=True))

    def with_flips(self, estimates: pd.DataFrame, gradients: bool) -> dict[Key, np.ndarray]:
        """Returns `_gaps` for layers whose errors also change later choices, from their two estimates.

        The largest are measured. A choice flips in proportion to an error's size, which is the root of an
        estimate, so the measured layers show what to add to the others.
        """
        found: dict[Key, np.ndarray] = {}
        for _, own in estimates[estimates.forward.between(0, np.inf, "neither")].groupby("recipe"):
            measured = self.measure(own.forward.nlargest(SAMPLE).index, gradients)
            sample = own.loc[list(measured)]
            flips = ((np.array([*measured.values()]) - sample) / sample**0.5).median().clip(lower=0)
            found |= dict(zip(own.index, (own + flips * own**0.5).to_numpy(), strict=True)) | measured
        return found
