"""The tab that multiplies two matrices."""

import math

import ipywidgets as widgets
import pandas as pd
import torch

from .. import studies
from ..backends import gemm
from ..figures.gemm import stages_panel
from ..figures.style import alone
from ..ops.display import percent
from ..ops.scheme import SCHEMES
from .sources import Source, synthetic_sources
from .view import Drawing, View, badge, buttons, dropdown, keywords, row

ROWS, LONGEST = 32, 16384


def describe(table: pd.DataFrame) -> str:
    last = table.iloc[-1]
    causes = {
        "quantising the inputs": last.input_error,
        "the accumulator": last.accumulation_error,
        "rounding the output": last.output_error,
    }
    cause, start = max(causes, key=causes.__getitem__), f"At K = {table.index[-1]:,} the product"
    if last.rel_error == 0:
        return f"{start} is exact."
    if math.isinf(last.rel_error):
        return f"{start} has {last.nonfinite_count:,} infinite or NaN entries, because of {cause}."
    return f"{start} is off by {percent(last.rel_error)}, mostly because of {cause}."


class GemmView(View):
    def __init__(self, sources: dict[str, Source], device: torch.device) -> None:
        super().__init__()
        self._left, self._right = (
            sources | synthetic_sources(device, (ROWS, LONGEST), seed) for seed in (0, 1)
        )

    def build(self) -> list[widgets.Widget]:
        c = self.controls = {
            "a": dropdown("A", list(self._left)),
            "b": dropdown(
                "× transpose of B", list(self._right), "mlp_weight" if "mlp_weight" in self._right else None
            ),
            "inputs": buttons("Inputs", ["fp32", "tf32", "bf16", "fp16", *SCHEMES], "bf16"),
            "accumulate": buttons("Accumulate in", ["fp32", "fp16", "bf16"], "fp32"),
            "out": buttons(
                "Output",
                [("keep the accumulator", "fp32"), ("round to bf16", "bf16"), ("round to fp16", "fp16")],
                "bf16",
            ),
        }
        gemm(torch.ones(1), torch.ones(1), accumulate="bf16")  # compiles now rather than at a later click
        return [row(c["a"], c["b"]), row(c["inputs"]), row(c["accumulate"], c["out"])]

    def draw(self) -> Drawing:
        left, right = self._left[self["a"]], self._right[self["b"]]
        a, b = studies.as_matrix(left.load()), studies.as_matrix(right.load())
        k = min(a.shape[1], b.shape[1], LONGEST)
        # Opposite ends, so that a tensor times itself does not multiply each row by itself.
        a, b = a[-ROWS:, :k], b[:ROWS, :k].T
        settings = {name: self[name] for name in ("inputs", "accumulate", "out")}
        table = studies.error_against_k(a, b, **settings)
        self.note(f"A's last {len(a)} rows × B's first {b.shape[1]}. Kernel: {table.kernel.iloc[-1]}.")
        arguments = keywords(settings)
        code = (
            f"a = lab.studies.as_matrix({left.code})[-{ROWS}:, :{k}]\n"
            f"b = lab.studies.as_matrix({right.code})[:{ROWS}, :{k}].T\n"
            f"print(lab.gemm(a, b, {arguments}))\n"
            f"table = lab.studies.error_against_k(a, b, {arguments})\n"
            "lab.figures.error_against_k(table).show()"
        )
        return Drawing(
            alone(stages_panel(table), 420), describe(table), badge(table.backend.iloc[-1], a.device), code
        )
