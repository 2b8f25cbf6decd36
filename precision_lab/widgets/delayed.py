"""The tab that runs delayed scaling over steps."""

import ipywidgets as widgets
import pandas as pd

from .. import studies
from ..common.display import percent
from ..figures.delayed import steps
from ..ops.delayed import ALGORITHMS, DelayedScaler
from .sources import Source
from .view import Drawing, View, badge, buttons, checkbox, dropdown, keywords, row, slider

LOAD_AT, SPIKE_AT, SAMPLE = 12, 24, 1 << 17


def describe(table: pd.DataFrame, record_amax: bool) -> str:
    def loss(step: float) -> str:
        at = table.loc[step]
        share, verb = max((at.clipped_fraction, "clips"), (at.flushed_fraction, "flushes"))
        return f"{verb} {percent(share)} of the values (error {percent(at.rel_error)})"

    events, parts = set(table.event), []
    if "load" in events:
        scale = "the amax recorded on copy" if record_amax else "the random initialisation's stale amax"
        parts.append(f"the first step after the load is scaled by {scale} and {loss(LOAD_AT)}")
    if "spike" in events:
        held = int((table.encode_scale.loc[SPIKE_AT + 1 :] < table.encode_scale[SPIKE_AT]).sum())
        parts.append(f"the spike {loss(SPIKE_AT)}, then lowers the scale for {held} of the steps shown")
    text = (
        "; ".join(parts)
        or f"step 0 is unscaled and {loss(0)}, then the error settles at {percent(table.rel_error.iloc[-1])}"
    )
    return f"{text[0].upper()}{text[1:]}."


class DelayedView(View):
    def __init__(self, sources: dict[str, Source]) -> None:
        super().__init__()
        self._sources = sources

    def build(self) -> list[widgets.Widget]:
        c = self.controls = {
            "tensor": dropdown(
                "Tensor", list(self._sources), "mlp_weight" if "mlp_weight" in self._sources else None
            ),
            "format": buttons("Format", ["e4m3", "e5m2"], "e4m3"),
            "algo": buttons("amax from", list(ALGORITHMS), "max"),
            "history": dropdown("History", [1, 2, 4, 8, 16, 1024], 8),
            "margin": dropdown("Margin", range(9)),
            "load": checkbox(f"Load a checkpoint at step {LOAD_AT}", True),
            "record_amax": checkbox("Record the amax on copy"),
            "initial_std": slider("Initial std", [2e-4, 2e-3, 0.02, 0.2, 2.0, 20.0], 0.02),
            "spike": checkbox(f"Spike at step {SPIKE_AT}", True),
            "spike_size": slider("Spike size", [(f"× {4**e:,}", 4.0**e) for e in range(1, 9)], 64.0),
        }
        settings = row(c["tensor"], c["format"], c["algo"], c["history"], c["margin"])
        return [
            settings,
            row(c["load"], c["record_amax"], c["initial_std"]),
            row(c["spike"], c["spike_size"]),
        ]

    def control_changed(self, name: str) -> None:
        for control, switch in ("record_amax", "load"), ("initial_std", "load"), ("spike_size", "spike"):
            self.controls[control].disabled = not self[switch]

    def draw(self) -> Drawing:
        source = self._sources[self["tensor"]]
        whole = source.load()
        x = studies.thin(whole, SAMPLE)
        thinned = f"Each step uses {x.numel():,} of the {whole.numel():,} values, the largest among them."
        self.note(source.note + thinned * (x.numel() < whole.numel()))
        scaler = {name: self[name] for name in ("format", "history", "algo", "margin")}
        events = {"spike_at": SPIKE_AT, "spike": self["spike_size"]} if self["spike"] else {}
        if self["load"]:
            events |= {
                "load_at": LOAD_AT,
                "initial_std": self["initial_std"],
                "record_amax": self["record_amax"],
            }
        table = studies.delayed_scaling(x, DelayedScaler(**scaler), **events)
        code = (
            f"x = lab.studies.thin({source.code}, {SAMPLE})\n"
            f"scaler = lab.DelayedScaler({keywords(scaler)})\n"
            f"table = lab.studies.delayed_scaling(x, scaler, {keywords(events)})\n".replace(", )", ")")
            + "lab.figures.delayed_scaling(table).show()"
        )
        return Drawing(steps(table), describe(table, self["record_amax"]), badge("emulated", x.device), code)
