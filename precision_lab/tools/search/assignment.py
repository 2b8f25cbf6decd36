"""Choosing a recipe for each layer, as an integer program."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from precision_lab.core.common.globs import covers
from precision_lab.core.recipes import Recipe

RecipeByLayer = dict[str, str]  # a candidate's name for each layer
FUSED = (("q_proj", "k_proj", "v_proj"), ("query", "key", "value"), ("gate_proj", "up_proj"))


def units_of(layers: Iterable[str], groups: Iterable[Iterable[str]]) -> list[list[str]]:
    """Returns the sets of layers that get one recipe.

    A plain name ties siblings, and a glob all it matches.
    """
    units = {layer: [layer] for layer in layers}
    for group in groups:
        members = [group] if isinstance(group, str) else list(group)
        tied: dict[str, list[str]] = {}
        unused = set(members)
        for layer in units:
            parent, _, last_name = layer.rpartition(".")
            if matching := {glob for glob in members if glob == last_name or covers(glob, layer)}:
                tied.setdefault(parent if last_name in matching else "", []).append(layer)
                unused -= matching
        if group not in FUSED and unused:
            raise ValueError(f"{min(unused)!r}, in the group {members}, matches no linear layer.")
        if group not in FUSED and all(len(names) < 2 for names in tied.values()):
            raise ValueError(f"The group {members} ties no two layers. Plain names tie only siblings.")
        for names in tied.values():
            merged = list(dict.fromkeys(layer for name in names for layer in units[name]))
            units |= dict.fromkeys(merged, merged)
    return list({id(unit): unit for unit in units.values()}.values())


@dataclass
class Assignment:
    """The choice of one candidate for each unit, which is a set of layers that must agree.

    Arrays have a row for each unit and a column for each candidate, widest first. A solution, called
    `columns`, holds each unit's column.
    """

    units: list[list[str]]
    names: list[str]
    allowed: np.ndarray
    harm: np.ndarray  # what is minimised
    forward: np.ndarray  # the effect on the outputs alone
    cost: np.ndarray  # the unit's part of the model's cost, against bf16
    share: np.ndarray  # of the work, in the columns of the narrowest candidates

    @classmethod
    def of(
        cls,
        scores: pd.DataFrame,
        recipes: Mapping[str, Recipe],
        units: list[list[str]],
        allowed: pd.DataFrame,
        gradient_weight: float,
    ) -> "Assignment":
        def by_unit(table: pd.DataFrame, reduction: str = "sum") -> np.ndarray:
            unit_of = {layer: row for row, unit in enumerate(units) for layer in unit}
            return np.array(table[list(recipes)].groupby(unit_of).agg(reduction))

        forward, gradient, sizes = (by_unit(scores[key].unstack()) for key in ("forward", "gradient", "size"))
        usable = by_unit(allowed, "all") & np.isfinite(forward + gradient)
        if not usable.any(1).all():
            unit = units[int(usable.any(1).argmin())]
            raise ValueError(
                f"No one recipe suits {', '.join(unit)}, given the pins, groups, shapes and ranges."
            )
        total = sizes[:, 0].sum()
        forward, gradient = forward.clip(max=1e30), gradient.clip(max=1e30)
        forward, gradient = np.where(usable, forward, 0), np.where(usable, gradient, 0)
        parts = [part / (part.max(1).sum() or 1) for part in (forward, gradient)]
        harm = (1 - gradient_weight) * parts[0] + gradient_weight * parts[1]
        cost, share = (
            by_unit((scores["size"] * scores[key]).unstack()) / total for key in ("cost", "is_narrowest")
        )
        return cls(units, list(recipes), usable, harm, forward, cost, share)

    def choice(self, columns: np.ndarray) -> RecipeByLayer:
        """Returns the name of each layer's recipe in a solution."""
        return {
            layer: self.names[column]
            for unit, column in zip(self.units, columns, strict=True)
            for layer in unit
        }

    def total(self, values: np.ndarray, columns: np.ndarray) -> float:
        """Returns the sum of the values that a solution picks."""
        return float(values[np.arange(len(columns)), columns].sum())

    def best(self, values: np.ndarray) -> np.ndarray:
        """Returns each unit's allowed candidate with the least value. Ties go to the least harm."""
        return np.lexsort((self.harm, np.where(self.allowed, values, np.inf)))[:, 0]

    def solve(self, objective: np.ndarray, limited: np.ndarray, limit: float) -> np.ndarray:
        """Returns the solution with the least `objective` whose total of `limited` stays within the limit.

        The caller has checked that the limit can be met.
        """
        count, options = self.allowed.shape
        one_each = LinearConstraint(sparse.kron(sparse.eye(count), np.ones((1, options))), 1, 1)
        # The solver's tolerances are absolute, so both totals are made large.
        scale = 1e4 / (abs(limit) or 1)
        within = LinearConstraint((limited * scale).reshape(1, -1), ub=limit * scale + 1e-6)
        result = milp(
            objective.ravel() * 1e4 / (objective.max(1).sum() or 1),
            integrality=1,
            bounds=Bounds(0, self.allowed.ravel().astype(float)),
            constraints=[one_each, within],
            options={"mip_rel_gap": 1e-3, "time_limit": 20, "presolve": False},
        )
        return self.best(limited) if result.x is None else result.x.reshape(count, options).argmax(1)

    def _narrow_until(self, order: Iterable[int], cost: float) -> np.ndarray:
        """Returns the least harmful solution, with units made narrow in this order down to this cost."""
        columns, narrow = self.best(self.harm), self.best(self.cost)
        spent = self.total(self.cost, columns)
        for row in order:
            if spent <= cost + 1e-9:
                break
            spent += self.cost[row, narrow[row]] - self.cost[row, columns[row]]
            columns[row] = narrow[row]
        return columns

    def first_and_last(self, cost: float) -> np.ndarray:
        """Returns the best solution this cheap whose wide layers are the first and the last few."""
        count = len(self.units)
        plans = [
            self._narrow_until([*range(start, count), *range(start)[::-1]], cost)
            for start in range(0, count, 1 + count // 256)
        ]
        return min(plans, key=lambda columns: self.total(self.forward, columns))

    def at_random(self, cost: float, generator: np.random.Generator) -> np.ndarray:
        return self._narrow_until(generator.permutation(len(self.units)), cost)
