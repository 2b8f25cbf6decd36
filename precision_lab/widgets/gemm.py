"""The tab that multiplies two matrices."""

import math
import re
from typing import Any

import ipywidgets as widgets
import pandas as pd
import torch

from .. import studies
from ..backends import device, gemm
from ..common.display import percent
from ..common.errors import Unsupported
from ..figures.gemm import overview
from ..formats import FORMATS, get_format
from ..hardware import GPUS
from ..ops.scheme import SCHEMES, get_scheme, scheme_name
from ..ops.tensor_core import can_run
from ..recipes import Recipe
from .options import offer
from .sources import Source, synthetic_sources
from .view import Drawing, View, badge, buttons, dropdown, keywords, row

ROWS, LONGEST = 16, 8192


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
    own = (
        ""
        if cause == "the accumulator"
        else f"; the accumulator's own error is {percent(last.accumulation_error)}"
    )
    return f"{start} is off by {percent(last.rel_error)}, mostly because of {cause}{own}."


class GemmView(View):
    def __init__(self, sources: dict[str, Source], place: torch.device) -> None:
        super().__init__()
        self._left, self._right = (
            sources | synthetic_sources(place, (ROWS, LONGEST), seed) for seed in (0, 1)
        )
        self._opening: tuple[str, str, Recipe] | None = None

    def show(self, a: str, b: str, recipe: Recipe) -> None:
        """Makes the tab open on a times the transpose of b, as the recipe's fprop."""
        self._opening = a, b, recipe

    def _open_on(self, a: str, b: str, recipe: Recipe) -> None:
        c, product, gpu = self.controls, recipe.fprop, recipe.hardware
        left, right = product.schemes
        inputs = scheme_name(left) if left == right and scheme_name(left) else product.schemes
        accumulate = product.accumulate.name if product.accumulate in FORMATS.values() else product.accumulate
        hardware = "" if gpu is None else gpu.name if GPUS.get(gpu.name) == gpu else gpu
        c["a"].value, c["b"].value = a, b
        for name, label, value in (
            ("inputs", f"{recipe.name}'s fprop", inputs),
            ("accumulate", str(accumulate), accumulate),
            ("hardware", str(hardware), hardware),
            ("promote_every", "", product.promote_every(gpu) or 0),
            ("out", "", recipe.output_dtype.name),
        ):
            offer(c[name], label, value)
            c[name].value = value
        c["promote_every"].disabled = not hardware

    def build(self) -> list[widgets.Widget]:
        weight = "mlp_weight" if "mlp_weight" in self._right else None
        outputs = [("keep the accumulator", "fp32"), ("round to bf16", "bf16"), ("round to fp16", "fp16")]
        intervals = [("never", 0), *((f"every {n}", n) for n in (32, 128, 512))]
        c = self.controls = {
            "a": dropdown("A", list(self._left)),
            "b": dropdown("× transpose of B", list(self._right), weight),
            "inputs": buttons("Inputs", ["fp32", "tf32", "bf16", "fp16", *SCHEMES], "fp8"),
            "hardware": buttons("GPU", [("none: IEEE sums", ""), *((name, name) for name in GPUS)], "h100"),
            "promote_every": dropdown("Promote to fp32", intervals),
            "accumulate": buttons("Accumulate in", ["fp32", "fp16", "bf16"], "fp32"),
            "out": buttons("Output", outputs, "bf16"),
        }
        if self._opening:
            self._open_on(*self._opening)
        gemm(torch.ones(1), torch.ones(1), accumulate="bf16")  # compiles now rather than at a later click
        rows = ("a", "b"), ("inputs",), ("hardware", "promote_every"), ("accumulate", "out")
        return [row(*(c[name] for name in names)) for names in rows]

    def _shared_settings(self) -> dict[str, Any]:
        """Those that apply to every GPU."""
        promotion = (
            {"promote_every": self["promote_every"]} if self["hardware"] and self["promote_every"] else {}
        )
        return {"inputs": self["inputs"], "accumulate": self["accumulate"], **promotion}

    def _able_gpus(self) -> list[str]:
        left, right = self["inputs"] if isinstance(self["inputs"], tuple) else (self["inputs"],) * 2
        interval = self._shared_settings().get("promote_every")
        settings = (get_scheme(left), get_scheme(right)), get_format(self["accumulate"]), interval
        return [name for name, gpu in GPUS.items() if can_run(gpu, *settings)]

    def control_changed(self, name: str) -> None:
        """A recipe that the chosen GPU lacks moves to one that has it. Choosing a GPU shows its refusal."""
        if name in ("inputs", "accumulate") and self["hardware"] not in (able := ["", *self._able_gpus()]):
            self.controls["hardware"].value = able[-1]
        self.controls["promote_every"].disabled = not self["hardware"]

    def draw(self) -> Drawing:
        left, right = self._left[self["a"]], self._right[self["b"]]
        a, b = studies.as_matrix(left.load()), studies.as_matrix(right.load())
        k, gpu, shared = (
            min(a.shape[1], b.shape[1], LONGEST),
            self["hardware"] or None,
            self._shared_settings(),
        )
        # Opposite ends, so that a tensor times itself does not multiply each row by itself.
        a, b = a[-ROWS:, :k], b[:ROWS, :k].T
        settings: dict[str, Any] = shared | {"out": self["out"], "hardware": gpu, "backend": "emulated"}

        real, why_not = _real_kernel(a, b, settings) if device.on_cuda(a) else (None, "")
        table = studies.error_against_k(a, b, timed=real is not None, **settings)
        step = gemm(a, b, **settings).explain((0, 0)) if gpu and a.numel() and b.numel() else None
        gpus = studies.compare_gpus(a, b, **shared) if self._able_gpus() else pd.DataFrame()
        spec = overview(table, gpus, gpu, step, real)
        self.note(
            f"{left.note or right.note}A's last {len(a)} rows × B's first "
            f"{b.shape[1]}: {table.kernel.iloc[-1]}. {why_not}"
        )
        code = (
            f"a = lab.studies.as_matrix({left.code})[-{ROWS}:, :{k}]\n"
            f"b = lab.studies.as_matrix({right.code})[:{ROWS}, :{k}].T\n"
            f"settings = dict({_as_code(settings)})\n"
            "g = lab.gemm(a, b, **settings)\n"
            "print(g)\n"
            "lab.figures.error_against_k(lab.studies.error_against_k(a, b, **settings)).show()"
        )
        if not gpus.empty:
            code += f"\nlab.figures.compare_gpus(lab.studies.compare_gpus(a, b, {_as_code(shared)})).show()"
        if step:
            code += "\nlab.figures.accumulation_step(g.explain((0, 0))).show()"
        label = badge("emulated", a.device) + ("" if real is None else " · stars: torch")
        return Drawing(spec, describe(table), label, code)


def _as_code(settings: dict[str, Any]) -> str:
    return re.sub(r"\b(Scheme|Format|GPU|TensorCore)\(", r"lab.\1(", keywords(settings))


def _real_kernel(
    a: torch.Tensor, b: torch.Tensor, settings: dict[str, Any]
) -> tuple[pd.DataFrame | None, str]:
    """The same study on the attached card, whichever GPU is emulated, or why there is none."""
    card = device.attached_gpu(a.device)
    changes = {"backend": "torch", "hardware": card, "promote_every": card and settings.get("promote_every")}
    try:
        return studies.error_against_k(a, b, timed=True, **settings | changes), ""
    except Unsupported as reason:
        return None, f"No real kernel is drawn: {reason}"
