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
from ..shared.controls import Buttons, row
from ..shared.gpu_choice import GpuChoice, GpuControls, gpu_choice
from ..shared.view import Code, Drawing, badge, keywords
from ..sources.own_schemes import Offered
from ..sources.picker import Picker, TensorTab
from ..sources.sources import TensorSource, synthetic_sources
from ..tensor.numbers import as_matrix
from ..tensor.ranking import TRAINING_PRESETS
from .figure import overview
from .numbers import compare_gpus, error_against_k

ROWS, LONGEST = 16, 8192
INPUTS = "fp32", "tf32", "bf16", "fp16", *TRAINING_PRESETS, "int8"
OUTPUTS = [("keep the accumulator", "fp32"), ("round to bf16", "bf16"), ("round to fp16", "fp16")]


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
        super().__init__(Picker("A", left), "a")
        self._right = Picker("× Bᵀ", right)
        offered = {name: Offered.spelled_out(name) for name in INPUTS} | own
        self._inputs = {label: (cast, cast) for label, cast in offered.items()}
        self.controls["b"] = self._right.choice

    def show(self, a: str, b: str, recipe: Recipe, casts: tuple[Offered, Offered]) -> None:
        """Makes the tab open on a times the transpose of b, as the recipe's fprop, which has these casts."""
        known = (label for label, pair in self._inputs.items() if pair == casts)
        inputs, accumulate = next(known, f"{recipe.name}'s fprop"), recipe.fprop.accumulate
        self._inputs[inputs] = casts
        self.picker.choose(a)
        self._right.choose(b)
        self.opening = {
            "inputs": inputs,
            "accumulate": accumulate.name if accumulate in FORMATS.values() else accumulate,
            "hardware": gpu_choice(recipe.hardware),
            "promote_every": recipe.fprop.promote_every(recipe.hardware) or 0,
            "out": recipe.output_dtype.name,
        }

    def build(self) -> list[widgets.Widget]:
        self._gpus = GpuControls([32, 128, 512])
        accumulate = Buttons("Accumulate in", ["fp32", "fp16", "bf16"])
        rows = [
            row(self.picker, self._right),
            self.row_of(inputs=Buttons("Inputs", list(self._inputs), "fp8")),
            self.row_of(**self._gpus.controls),
            self.row_of(accumulate=accumulate, out=Buttons("Output", OUTPUTS, "bf16")),
        ]
        self._gpus.keep_choice()
        if not self.opening:
            self._pair_with_a()
        gemm(torch.ones(1), torch.ones(1), accumulate="bf16")  # compiles now rather than at a later click
        return rows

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
        left, right = (Code(cast.code) for cast in self._inputs[self["inputs"]])
        others = keywords({name: value for name, value in settings.items() if name != "inputs"})
        others = re.sub(r"\b(Format|GPU|TensorCore)\(", r"lab.\1(", others)
        return f"inputs={left if left == right else (left, right)}, {others}"

    def _can_run(self, gpu: GpuChoice) -> bool:
        schemes, interval = self._schemes(), self._gpus.promotion(self["hardware"]).get("promote_every")
        if any(isinstance(scheme, Custom) for scheme in schemes):
            return False
        card = GPUS[gpu] if isinstance(gpu, str) else gpu
        return can_run(card, schemes, get_format(self["accumulate"]), interval)

    def control_changed(self, name: str) -> None:
        if name == "a" and self.picker.source.width != self._right.source.width:
            self._pair_with_a()
        elif name == "hardware":
            self._gpus.keep_choice()
        elif name in ("inputs", "accumulate"):
            self._gpus.move_to_able(self._can_run)

    def _cut_notice(self, k: int) -> str:
        """Returns the sentence that says that the rows were cut short, or ""."""
        a, b = self.picker.source.width, self._right.source.width
        if a != b:
            misfit = f"A's rows have {counted(a, 'value')} and B's {b:,}, so they do not fit"
            return f"{misfit}: both are cut to the first {k:,}."
        return f"The rows have {a:,} values, and are cut to the first {k:,}." if k < a else ""

    def draw(self) -> Drawing:
        left, right = self.picker.source, self._right.source
        a, b = as_matrix(left.load()), as_matrix(right.load())
        k = min(left.width, right.width, LONGEST)
        gpu = self["hardware"] or None
        shared = {
            "inputs": self._schemes(),
            "accumulate": self["accumulate"],
        }  # by every GPU that is compared
        shared |= self._gpus.promotion(self["hardware"])
        # Opposite ends, so that a tensor times itself does not multiply each row by itself.
        a, b = a[-ROWS:, :k], b[:ROWS, :k].T
        settings: dict[str, Any] = shared | {"out": self["out"], "hardware": gpu, "backend": "emulated"}

        real, about_real = _real_kernel(a, b, settings) if device.on_cuda(a) else (None, "")
        table = error_against_k(a, b, timed=real is not None, **settings)
        step = gemm(a, b, **settings).explain((0, 0)) if gpu and a.numel() and b.numel() else None
        gpus = compare_gpus(a, b, **shared) if any(map(self._can_run, GPUS)) else table[[]]
        spec = overview(table, gpus, str(self["hardware"]) or None, step, real)
        note = (
            f"{left.note or right.note}A's last {counted(len(a), 'row')} × B's first {b.shape[1]}, "
            f"with scales of their own, summed as in a large product: {table.kernel.iloc[-1]}. {about_real}"
        )
        self.note.tell(note, warning=f"{self._cut_notice(k)} {self._gpus.notice}".strip())
        code = [
            f"a = lab.studies.as_matrix({left.code})[-{ROWS}:, :{k}]",
            f"b = lab.studies.as_matrix({right.code})[:{ROWS}, :{k}].T",
            f"settings = dict({self._as_code(settings)})",
            "g = lab.gemm(a, b, **settings)",
            "print(g)",
            "lab.figures.error_against_k(lab.studies.error_against_k(a, b, **settings)).show()",
        ]
        if not gpus.empty:
            study = f"lab.studies.compare_gpus(a, b, {self._as_code(shared)})"
            code.append(f"lab.figures.compare_gpus({study}).show()")
        if step:
            code.append("lab.figures.accumulation_step(g.explain((0, 0))).show()")
        label = badge("emulated", a.device) + ("" if real is None else " · stars: torch")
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
