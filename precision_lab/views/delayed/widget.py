"""The tab that runs delayed scaling over steps."""

import ipywidgets as widgets
import pandas as pd

from precision_lab.core.common.display import counted, number, percent
from precision_lab.core.ops.casts.delayed import ALGORITHMS, DelayedScaler
from ..shared.controls import Buttons, Dropdown, checkbox, row
from ..shared.view import Drawing, badge, keywords
from ..sources.picker import Picker, TensorTab
from ..sources.sources import TensorSource
from ..tensor.ranking import TIE
from ..tensor.sentences import main_cause
from .figure import steps_figure
from .numbers import delayed_scaling

LOAD_AT, SPIKE_AT = 12, 24


def _loss(step: pd.Series) -> str:
    """Returns a clause that gives the step's error, and the cause that has the largest part of it."""
    if not step.rel_error:
        return "loses nothing"
    error = percent(step.rel_error)
    if step.row_error > 2 * step.rel_error:
        error = f"{percent(step.row_error)} in its rows"
    return f"is off by {error}, mostly from {main_cause(step)}"


def _load_story(table: pd.DataFrame, record_amax: bool) -> str:
    load, after = table.loc[LOAD_AT - 0.5], table.loc[LOAD_AT]
    scale = "the random initialisation's scale"
    if main_cause(load).startswith("clipping"):
        scale += f", which reaches only {number(load.clips_above)}"
    story = f"The load itself is cast with {scale}: it {_loss(load)}."
    if record_amax:
        return f"{story} Recording its amax only rescales the next step, which {_loss(after)}."
    if after.rel_error == load.rel_error:
        return f"{story} Its amax is not recorded, so the next step repeats that."
    return f"{story} Its amax is not recorded, and the next step {_loss(after)}."


def _spike_story(table: pd.DataFrame) -> str:
    spike = table.loc[SPIKE_AT]
    after = table.loc[SPIKE_AT + 1 :]
    held = after[after.encode_scale < spike.encode_scale]
    story = f"The spike {_loss(spike)}"
    if held.empty:
        return f"{story}."
    span = "all later steps" if len(held) == len(after) else counted(len(held), "step")
    if not held.balanced_error.iloc[0] > TIE * table.balanced_error[SPIKE_AT - 1]:
        return f"{story}, and lowers the scale for {span}, at little cost."
    return f"{story}, and lowers the scale for {span}: the tensor then {_loss(held.iloc[0])}."


def describe(table: pd.DataFrame, record_amax: bool) -> str:
    """Returns the tab's sentence: what the load and the spike cost, or else what any step does."""
    if not (table["count"] - table.nonfinite_count).iloc[-1]:
        return "This tensor has no finite value, so there is no error to measure."
    events, sentences = set(table.event), []
    if "load" in events:
        sentences.append(_load_story(table, record_amax))
    if "spike" in events:
        sentences.append(_spike_story(table))
    return " ".join(sentences) or (
        f"Step 0 has no amax to scale by, and {_loss(table.iloc[0])}. "
        f"Once there is one, each step {_loss(table.iloc[-1])}."
    )


class DelayedView(TensorTab):
    def __init__(self, sources: dict[str, TensorSource]) -> None:
        super().__init__(Picker("Tensor", sources))

    def build(self) -> list[widgets.Widget]:
        return [
            row(self.picker),
            self.row_of(
                format=Buttons("Format", ["e4m3", "e5m2"]),
                algo=Buttons("amax from", list(ALGORITHMS), "max"),
                history=Dropdown("History", [1, 2, 4, 8, 16, 1024], 8),
                margin=Dropdown("Margin", range(9)),
            ),
            self.row_of(
                load=checkbox(f"Load it at step {LOAD_AT}", True),
                record_amax=checkbox("Record the amax on copy"),
                initial_std=Dropdown("Initial std", [2e-4, 2e-3, 0.02, 0.2, 2.0, 20.0], 0.02),
                spike=checkbox(f"Spike at step {SPIKE_AT}", True),
                spike_size=Dropdown("by", [4.0**e for e in range(1, 9)], 64.0, "× {:,.0f}".format),
            ),
        ]

    def control_changed(self, name: str) -> None:
        for control, switch in ("record_amax", "load"), ("initial_std", "load"), ("spike_size", "spike"):
            self.controls[control].disabled = not self[switch]

    def draw(self) -> Drawing:
        source, x = self.picker.source, self.load()
        self.note.tell(source.note)
        scaler = {name: self[name] for name in ("format", "history", "algo", "margin")}
        events = {"spike_at": SPIKE_AT, "spike": self["spike_size"]} if self["spike"] else {}
        if self["load"]:
            events |= {"load_at": LOAD_AT} | {name: self[name] for name in ("initial_std", "record_amax")}
        table = delayed_scaling(x, DelayedScaler(**scaler), **events)
        arguments = f"x, scaler, {keywords(events)}" if events else "x, scaler"
        code = [
            f"x = {source.code}",
            f"scaler = lab.DelayedScaler({keywords(scaler)})",
            f"table = lab.studies.delayed_scaling({arguments})",
            "lab.figures.delayed_scaling(table).show()",
        ]
        sentence = describe(table, self["record_amax"])
        return Drawing(steps_figure(table), sentence, badge("emulated", x.device), code, self["tensor"])
