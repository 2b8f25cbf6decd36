"""Which layers are unsafe under which recipe, from which step, and a plan to start from."""

from collections.abc import Iterator
from dataclasses import dataclass
from glob import escape
from typing import TYPE_CHECKING, Any

import numpy as np

from precision_lab.core.common.display import Displayed, counted, listed, number, percent
from precision_lab.core.common.errors import require_choice
from precision_lab.core.recipes import Recipe, name_if_preset
from precision_lab.core.recipes.storage import Functions
from .log_format import LogReader, balanced_errors

if TYPE_CHECKING:
    import pandas

UNMEASURED_OVERSHOOT = 4  # where only the amax is known, one that is this far beyond the range is unsafe
# A delayed scale with a short history is overshot by ordinary batches, whatever the layer.
SETTLING_STEPS, SETTLING_OVERSHOOT = 20, 10


@dataclass(repr=False, eq=False)
class Verdict(Displayed):
    """Which layers a log shows to be unsafe under each recipe.

    `unsafe` has a row for each recipe, layer and tensor that passed its limit, the worst first.
    """

    log: LogReader
    unsafe: "pandas.DataFrame"
    measured_steps: int
    typical_errors: dict[str, float]  # by recipe, the median of its latest measurements
    settling: int  # the casts that passed their limit only while a delayed scale had little history

    def layers(self, recipe: str) -> list[str]:
        """Returns the layers that are unsafe under the recipe, the worst first."""
        require_choice("recipe", recipe, self.log.recipe_names)
        return list(self.unsafe.layer[self.unsafe.recipe == recipe].unique())

    def wide_layers(self, recipe: str) -> list[str]:
        """Returns the unsafe layers, with each expert's whole stack in its place."""
        wide = []
        for layer in self.layers(recipe):
            stack = layer.rpartition(".")[0]
            wide.append(stack if stack in self.log.stacks else layer)
        return list(dict.fromkeys(wide))

    def plan(self, recipe: str | None = None, functions: Functions = ()) -> dict[str, str | Recipe]:
        """Returns a plan of the recipe, or else of the first one, with its `wide_layers` in bf16."""
        if not self.measured_steps:
            raise ValueError("Nothing has been measured, so there is no plan yet.")
        recipe = recipe or self.log.recipe_names[0]
        wide = dict.fromkeys(map(escape, self.wide_layers(recipe)), "bf16")
        return {"*": name_if_preset(self.log.recipe(recipe, functions)), **wide}

    def sentence(self, recipe: str) -> str:
        layers, rows = self.layers(recipe), self.unsafe[self.unsafe.recipe == recipe]
        if recipe not in self.typical_errors:
            return "Nothing has been measured."
        if not layers:
            typical = percent(self.typical_errors[recipe])
            return f"No watched layer is unsafe. Ordinary rounding leaves a typical tensor {typical} off."
        worst = rows.iloc[0]
        where = f"{worst.tensor} of {worst.layer or 'the model'}"
        if np.isnan(worst.error):
            harm = f"is {number(worst.overshoot)} times too large for its delayed scale"
        elif np.isinf(worst.error):
            harm = "overflows"
        else:
            harm = f"is {percent(worst.error)} off from {worst.cause}"
        count = counted(len(layers), "layer is", "layers are")
        first = rows.first_step.min()
        return f"{count} unsafe, from step {first:,}. At worst, {where} {harm} at step {worst.worst_step:,}."

    def _title(self) -> str:
        log = self.log
        if log.last_step is None:
            return "A watched run, in which no step has ended yet"
        layers = counted(len({layer for layer, _ in log.places}), "layer")
        measured = counted(self.measured_steps, "measured step")
        return f"A watched run of {layers} up to step {log.last_step:,}, with {measured}"

    def _rows(self) -> Iterator[tuple[str, str]]:
        yield from ((recipe, self.sentence(recipe)) for recipe in self.log.recipe_names)
        if self.settling:
            casts = counted(self.settling, "cast")
            yield (
                "not counted",
                f"{casts} clipped in the first {SETTLING_STEPS} steps, while delayed scales settle",
            )
        if unseen := self.log.unseen:
            if len(unseen) > 3:
                yield "not seen", f"{', '.join(unseen[:3])} and {len(unseen) - 3} more"
            else:
                yield "not seen", listed(unseen)
        yield from (("note", note) for note in self.log.notes)


def _causes(casts: Any) -> np.ndarray:
    """Returns the main cause of each cast's error.

    A row that loses much more than the whole tensor is too small for the scale that it shares.
    """
    parts = np.stack([casts[f"{cause}_error"] for cause in ("rounded", "flushed", "clipped")])
    causes = np.array(["rounding", "flushing to zero", "clipping"], object)[parts.argmax(0)]
    causes[casts["row_error"] > 2 * casts["rel_error"]] = "small rows that share a scale with large ones"
    causes[np.isnan(casts["rel_error"])] = "clipping"
    return causes


def _severities(log: LogReader, casts: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Returns each cast's error over its limit, so that an unsafe cast is above 1."""
    limits = np.array(
        [[log.limits[name][tensor] for _, tensor in log.places] for name in log.recipe_names], np.float32
    ).reshape(len(log.recipe_names), len(log.places))
    severities = errors / limits[casts["recipe"], casts["place"]]
    return np.where(np.isnan(errors), casts["overshoot"] / UNMEASURED_OVERSHOOT, severities)


def _typical_errors(log: LogReader, casts: np.ndarray, errors: np.ndarray) -> dict[str, float]:
    typical = {}
    is_measured = (casts["is_sample"] == 1) & ~np.isnan(errors)
    for index, name in enumerate(log.recipe_names):
        latest = errors[is_measured & (casts["recipe"] == index)][-len(log.places) :]
        if len(latest):
            typical[name] = float(np.median(latest))
    return typical


def judge(log: LogReader) -> Verdict:
    import pandas

    casts, steps, _ = log.records()
    errors = balanced_errors(casts)
    severities = _severities(log, casts, errors)

    unsafe_rows = np.flatnonzero(severities > 1)
    first_step = steps[0] if len(steps) else 0
    is_early = steps[unsafe_rows] < first_step + SETTLING_STEPS
    overshoots = casts["overshoot"][unsafe_rows]
    is_settling = is_early & (overshoots > 1) & (overshoots < SETTLING_OVERSHOOT)
    unsafe_rows = unsafe_rows[~is_settling]

    by_tensor = pandas.DataFrame(
        {
            "recipe": casts["recipe"][unsafe_rows],
            "place": casts["place"][unsafe_rows],
            "step": steps[unsafe_rows],
            "severity": severities[unsafe_rows],
        },
        unsafe_rows,
    ).groupby(["recipe", "place"])
    summary = by_tensor.agg(row=("severity", "idxmax"), first_step=("step", "min"), steps=("step", "nunique"))
    summary = summary.iloc[np.argsort(-severities[summary.row.to_numpy(int)], kind="stable")]
    worst_rows = summary.row.to_numpy(int)
    worst = casts[worst_rows]
    worst_tensors = [log.places[index] for index in worst["place"]]
    unsafe = pandas.DataFrame(
        {
            "recipe": [log.recipe_names[index] for index in worst["recipe"]],
            "layer": [layer for layer, _ in worst_tensors],
            "tensor": [tensor for _, tensor in worst_tensors],
            "first_step": summary.first_step.to_numpy(),
            "worst_step": steps[worst_rows],
            "steps": summary.steps.to_numpy(),
            "error": errors[worst_rows].astype(float),
            "overshoot": worst["overshoot"].astype(float),
            "cause": _causes(worst),
        }
    )
    measured_steps = len(pandas.unique(steps[casts["is_sample"] == 1]))
    return Verdict(log, unsafe, measured_steps, _typical_errors(log, casts, errors), int(is_settling.sum()))
