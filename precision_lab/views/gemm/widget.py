"""The tab that multiplies two matrices."""

import math
import re
from typing import Any

import ipywidgets as widgets
import pandas as pd
import torch

from precision_lab.core.backends import device
from precision_lab.core.backends.gemm import gemm
from precision_lab.core.common.display import counted, percent
from precision_lab.core.common.errors import Unsupported
from precision_lab.core.formats import FORMATS, get_format
from precision_lab.core.hardware import GPUS
from precision_lab.core.ops.casts.custom import Custom
from precision_lab.core.ops.casts.scheme import Scheme
from precision_lab.core.ops.products.tensor_core import can_run
from precision_lab.core.recipes import Recipe
from ..shared.controls import buttons, dropdown, offer, row
from ..shared.gpu_choice import FIRST_GPU, GpuChoice, gpu_buttons, gpu_choice, substitution_notice
from ..shared.view import Drawing, badge, keywords
from ..sources.own_schemes import Offered
from ..sources.picker import Picker
from ..sources.sources import TensorSource, synthetic_sources
from ..sources.tensor_tab import TensorTab
from ..tensor.numbers import as_matrix
from ..tensor.ranking import TRAINING_PRESETS
from .figure import overview
from .numbers import compare_gpus, error_against_k

ROWS, LONGEST = 16, 8192
INPUTS = "fp32", "tf32", "bf16", "fp16", *TRAINING_PRESETS, "int8"


def describe(table: pd.DataFrame) -> str:
    """Returns the tab's sentence: the error of the longest sum, and its largest cause."""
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
        entries = counted(last.nonfinite_count, "infinite or NaN entry", "infinite or NaN entries")
        if last.nonfinite_count:
            return f"{start} has {entries}, because of {cause}."
        return f"{start} should be zero, and is not because of {cause}."
    text = f"{start} is off by {percent(last.rel_error)}, mostly because of {cause}"
    if cause != "the accumulator":
        text += f"; the accumulator's own error is {percent(last.accumulation_error)}"
    return f"{text}."


class GemmView(TensorTab):
    def __init__(
        self, sources: dict[str, TensorSource], sample_device: torch.device, own: dict[str, Offered]
    ) -> None:
        left, right = (sources | synthetic_sources(sample_device, (ROWS, LONGEST), seed) for seed in (0, 1))
        super().__init__(Picker("A", left))
        self._right = Picker("× Bᵀ", right)
        offered = {name: Offered.spelled_out(name) for name in INPUTS} | own
        self._inputs = {label: (cast, cast) for label, cast in offered.items()}
        self._opening: tuple[str, str, Recipe, str] | None = None
        self._wanted_gpu: GpuChoice = FIRST_GPU  # the user's choice, which a recipe can displace for a while

    @property
    def parts(self) -> list[widgets.Widget]:
        return [*super().parts, self._right]

    def show(self, a: str, b: str, recipe: Recipe, casts: tuple[Offered, Offered]) -> None:
        """Makes the tab open on a times the transpose of b, as the recipe's fprop, which has these casts."""
        known = (label for label, pair in self._inputs.items() if pair == casts)
        inputs = next(known, f"{recipe.name}'s fprop")
        self._inputs[inputs] = casts
        self._opening = a, b, recipe, inputs

    def _open_on(self, a: str, b: str, recipe: Recipe, inputs: str) -> None:
        controls, product, gpu = self.controls, recipe.fprop, recipe.hardware
        accumulate = product.accumulate.name if product.accumulate in FORMATS.values() else product.accumulate
        hardware = gpu_choice(gpu)
        self.picker.choose(a)
        self._right.choose(b)
        self._wanted_gpu = hardware
        for name, label, value in (
            ("inputs", inputs, inputs),
            ("accumulate", str(accumulate), accumulate),
            ("hardware", str(hardware), hardware),
            ("promote_every", "", product.promote_every(gpu) or 0),
            ("out", "", recipe.output_dtype.name),
        ):
            offer(controls[name], label, value)
            controls[name].value = value
        controls["promote_every"].disabled = not hardware

    def build(self) -> list[widgets.Widget]:
        outputs = [("keep the accumulator", "fp32"), ("round to bf16", "bf16"), ("round to fp16", "fp16")]
        intervals = [("never", 0), *((f"every {n}", n) for n in (32, 128, 512))]
        controls = self.controls = {
            "a": self.picker.choice,
            "b": self._right.choice,
            "inputs": buttons("Inputs", list(self._inputs), "fp8"),
            "hardware": gpu_buttons(),
            "promote_every": dropdown("Promote to fp32", intervals),
            "accumulate": buttons("Accumulate in", ["fp32", "fp16", "bf16"], "fp32"),
            "out": buttons("Output", outputs, "bf16"),
        }
        if self._opening:
            self._open_on(*self._opening)
        else:
            self._pair_with_a()
        gemm(torch.ones(1), torch.ones(1), accumulate="bf16")  # compiles now rather than at a later click
        rows = ("inputs",), ("hardware", "promote_every"), ("accumulate", "out")
        return [row(self.picker, self._right), *(row(*(controls[name] for name in names)) for names in rows)]

    def _pair_with_a(self) -> None:
        """Moves B to the next tensor that is as wide as A, and to a matrix if there is one."""
        sources, names = self._right.sources, list(self._right.sources)
        after_a = names.index(self["a"]) + 1
        width = self.picker.source.width
        fitting = [name for name in names[after_a:] + names[:after_a] if sources[name].width == width]
        # Real tensors come before synthetic ones, and matrices before single rows.
        best = min(fitting, key=lambda name: (sources[name].is_synthetic, sources[name].size == width))
        self._right.choose(best)

    def _schemes(self) -> tuple[Scheme, Scheme]:
        left, right = self._inputs[self["inputs"]]
        return left.scheme, right.scheme

    def _as_code(self, settings: dict[str, Any]) -> str:
        left, right = (cast.code for cast in self._inputs[self["inputs"]])
        others = keywords({name: value for name, value in settings.items() if name != "inputs"})
        others = re.sub(r"\b(Format|GPU|TensorCore)\(", r"lab.\1(", others)
        inputs = left if left == right else f"({left}, {right})"
        return f"inputs={inputs}, {others}"

    def _shared_settings(self) -> dict[str, Any]:
        """Returns the keyword arguments of `gemm` that apply to every GPU in the comparison."""
        settings = {"inputs": self._schemes(), "accumulate": self["accumulate"]}
        if self["hardware"] and self["promote_every"]:
            settings["promote_every"] = self["promote_every"]
        return settings

    def _able_gpus(self) -> list[str]:
        if any(isinstance(scheme, Custom) for scheme in self._schemes()):
            return []
        interval = self._shared_settings().get("promote_every")
        settings = self._schemes(), get_format(self["accumulate"]), interval
        return [name for name, gpu in GPUS.items() if can_run(gpu, *settings)]

    def control_changed(self, name: str) -> None:
        """Moves to another GPU if the chosen one cannot run the new settings, and back once it can.

        A GPU that the user has just chosen stays, so that its refusal is shown.
        """
        if name == "a" and self.picker.source.width != self._right.source.width:
            self._pair_with_a()
        elif name == "hardware":
            self._wanted_gpu = self["hardware"]
        elif name in ("inputs", "accumulate"):
            able = ["", *self._able_gpus()]
            self.controls["hardware"].value = self._wanted_gpu if self._wanted_gpu in able else able[-1]
        self.controls["promote_every"].disabled = not self["hardware"]

    def _notices(self, k: int) -> list[str]:
        """Returns a sentence for each way in which the product drawn differs from the one asked for."""
        notices, widths = [], (self.picker.source.width, self._right.source.width)
        if widths[0] != widths[1]:
            notices.append(
                f"A's rows have {counted(widths[0], 'value')} and B's {widths[1]:,}, so they do not fit: "
                f"both are cut to the first {k:,}."
            )
        elif k < widths[0]:
            notices.append(f"The rows have {widths[0]:,} values, and are cut to the first {k:,}.")
        if self["hardware"] != self._wanted_gpu:
            notices.append(substitution_notice(self._wanted_gpu, self["hardware"]))
        return notices

    def draw(self) -> Drawing:
        left, right = self.picker.source, self._right.source
        a, b = as_matrix(left.load()), as_matrix(right.load())
        k = min(left.width, right.width, LONGEST)
        gpu, shared = self["hardware"] or None, self._shared_settings()
        # Opposite ends, so that a tensor times itself does not multiply each row by itself.
        a, b = a[-ROWS:, :k], b[:ROWS, :k].T
        settings: dict[str, Any] = shared | {"out": self["out"], "hardware": gpu, "backend": "emulated"}

        real, about_real = _real_kernel(a, b, settings) if device.on_cuda(a) else (None, "")
        table = error_against_k(a, b, timed=real is not None, **settings)
        step = gemm(a, b, **settings).explain((0, 0)) if gpu and a.numel() and b.numel() else None
        gpus = compare_gpus(a, b, **shared) if self._able_gpus() else pd.DataFrame()
        spec = overview(table, gpus, gpu, step, real)
        note = (
            f"{left.note or right.note}A's last {counted(len(a), 'row')} × B's first {b.shape[1]}, "
            f"with scales of their own, summed as in a large product: {table.kernel.iloc[-1]}. {about_real}"
        )
        if notices := self._notices(k):
            self.warn(" ".join([*notices, note]))
        else:
            self.note(note)
        code = (
            f"a = lab.studies.as_matrix({left.code})[-{ROWS}:, :{k}]\n"
            f"b = lab.studies.as_matrix({right.code})[:{ROWS}, :{k}].T\n"
            f"settings = dict({self._as_code(settings)})\n"
            "g = lab.gemm(a, b, **settings)\n"
            "print(g)\n"
            "lab.figures.error_against_k(lab.studies.error_against_k(a, b, **settings)).show()"
        )
        if not gpus.empty:
            code += (
                f"\nlab.figures.compare_gpus(lab.studies.compare_gpus(a, b, {self._as_code(shared)})).show()"
            )
        if step:
            code += "\nlab.figures.accumulation_step(g.explain((0, 0))).show()"
        label = badge("emulated", a.device)
        if real is not None:
            label += " · stars: torch"
        return Drawing(spec, describe(table), label, code, f"{self['a']} {self['b']}")


def _real_kernel(
    a: torch.Tensor, b: torch.Tensor, settings: dict[str, Any]
) -> tuple[pd.DataFrame | None, str]:
    """Returns the same study on the attached card, or else None, and a sentence on a split or a refusal.

    The card that runs is the attached one, whichever GPU is emulated.
    """
    card = device.attached_gpu(a.device)
    promote_every = settings.get("promote_every") if card else None
    settings = settings | {"backend": "torch", "hardware": card, "promote_every": promote_every}
    try:
        table = error_against_k(a, b, timed=True, **settings)
    except Unsupported as reason:
        return None, f"No real kernel is drawn: {reason}"
    if split_k := gemm(a, b, **settings).split_k:
        return table, f"For so small a result the real kernel splits K, into sums of {split_k:,} terms."
    return table, ""
