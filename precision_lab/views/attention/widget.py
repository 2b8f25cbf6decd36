"""The tab that runs one head of attention over longer and longer contexts."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import ipywidgets as widgets
import pandas as pd
import torch

from precision_lab.core import samples
from precision_lab.core.backends import device
from precision_lab.core.common.display import counted
from precision_lab.core.hardware import GPU
from precision_lab.core.ops.attention.settings import ATTENTIONS, INPUTS, get_attention, has_one_scale
from precision_lab.core.ops.casts.custom import Custom
from precision_lab.core.recipes import Recipe
from ..shared.controls import Buttons, Dropdown, checkbox
from ..shared.gpu_choice import GpuChoice, GpuControls, gpu_choice
from ..shared.panels import Panel
from ..shared.view import Code, Drawing, View, badge, keywords
from ..sources.own_schemes import Offered
from ..sources.picker import LISTED
from ..sources.sources import TensorSource, moved, off_cpu
from .figure import causes_panel, overview, probabilities_panel, shaded_where_repeated, totals_panel
from .numbers import IEEE_SUMS, AttentionStudy, attention_settings
from .sentences import describe

CONTEXTS = 8192, 32768, 131072
FIRST_CONTEXT = 32768  # the accumulator is the largest cause here already, at a quarter of the work
CASTS = "bf16", "fp16", "e4m3", "fp8", "fp8_rowwise", "mxfp8", "nvfp4", "int8", *ATTENTIONS
CLIPPING = (
    "P's clipping was seen on an H200, with Transformer Engine 2.21 and cuDNN 9.19. "
    "A causal mask prevents it."
)
SLOW_ABOVE = 1 << 16  # keys; a redraw then takes long enough to wonder about


class Head(NamedTuple):
    """One head of attention on offer. Calling `study` loads its tensors."""

    study: Callable[[], AttentionStudy]
    code: str  # it defines `study`
    origin: str  # "own", "sample" or "synthetic"


def _own_heads(sources: dict[str, TensorSource]) -> dict[str, Head]:
    if not sources.keys() >= set("qkv"):
        return {}
    q, k, v = (sources[name] for name in "qkv")

    def study(head: int) -> AttentionStudy:
        return AttentionStudy(q.load(), k.load(), v.load(), head)

    count = math.prod(q.shape[:-2]) or 1
    per_sequence = math.prod(q.shape[-3:-2]) or 1
    heads, operands = {}, f"q = {q.code}\nk = {k.code}\nv = {v.code}"
    for head in range(min(count, LISTED)):
        sequence, within = divmod(head, per_sequence)
        label = f"head {within}" if count == per_sequence else f"sequence {sequence}, head {within}"
        code = f"{operands}\nstudy = lab.studies.AttentionStudy(q, k, v, {head=})"
        heads[f"yours: {label}"] = Head(partial(study, head), code, "own")
    return heads


def _heads_on_offer(sources: dict[str, TensorSource], sample_device: torch.device) -> dict[str, Head]:
    """Returns the heads by label: those of the user's "q", "k" and "v", if given, and then the samples."""

    def head(load: Callable[[], dict[str, torch.Tensor]], code: str, origin: str) -> Head:
        if off_cpu(sample_device):
            code = f"{{name: {moved('x', sample_device)} for name, x in {code}.items()}}"

        def study() -> AttentionStudy:
            q, k, v = (x.to(sample_device) for x in load().values())
            return AttentionStudy(q, k, v)

        return Head(study, f"head = {code}\nstudy = lab.studies.AttentionStudy(**head)", origin)

    heads = _own_heads(sources)
    for name, tensors in samples.attention_heads().items():
        heads[f"SmolLM2: {name}"] = head(tensors.copy, f"lab.samples.attention_heads()[{name!r}]", "sample")
    synthetic = head(samples.synthetic_head, "lab.samples.synthetic_head()", "synthetic")
    return heads | {"synthetic: V has a mean": synthetic}


class Casts(NamedTuple):
    """A choice of casts: the settings that it stands for, and the code of each."""

    settings: dict[str, Any]
    code: dict[str, Code]
    note: str = ""


def _casts(inputs: Any, code: str) -> Casts:
    """Returns the choice for these inputs. As in a kernel, the output has 16 bits unless a preset sets it."""
    settings = {"inputs": inputs}
    if code.strip("'") not in ATTENTIONS:
        settings["out"] = "fp16" if inputs == "fp16" else "bf16"
    return Casts(settings, {"inputs": Code(code)})


class AttentionView(View):
    def __init__(
        self, sources: dict[str, TensorSource], sample_device: torch.device, own: dict[str, Offered]
    ) -> None:
        super().__init__()
        self._sources, self._sample_device = sources, sample_device
        self._casts = {name: _casts(name, repr(name)) for name in CASTS}
        self._casts |= {label: _casts(*offered) for label, offered in own.items()}
        self._gpu_code = Code()  # of a recipe's GPU that has no name in the library
        self._studied: tuple[str, AttentionStudy] | None = None
        self._p_panels: dict[Any, Panel | None] = {}

    @cached_property
    def _heads(self) -> dict[str, Head]:
        return _heads_on_offer(self._sources, self._sample_device)

    def show(self, recipe: Recipe, recipe_code: str, layer: str) -> None:
        """Makes the tab open with the settings that the recipe has for this layer."""
        given = attention_settings(recipe, layer)
        code = f"lab.studies.attention_settings({recipe_code}, {layer!r})"
        fixed = {name: given[name] for name in ("inputs", "kv_cache") if given[name]}
        is_delayed = recipe.attention and any(cast.has_state for _, cast in recipe.attention.casts())
        note = "The recipe's delayed scales are current ones here." if is_delayed else ""
        label = f"{recipe.name}'s attention"
        self._casts[label] = Casts(fixed, {name: Code(f"{code}[{name!r}]") for name in fixed}, note)
        self._gpu_code = Code(f"{recipe_code}.hardware")
        self.opening = {
            "inputs": label,
            "smooth_k": given["smooth_k"],
            "hardware": gpu_choice(given["hardware"]),
            "promote_every": given["promote_every"] or 0,
        }

    def build(self) -> list[widgets.Widget]:
        contexts = [("as given", 0), *((f"{keys // 1024}k", keys) for keys in CONTEXTS)]
        scales = [("as the cast has them", ""), ("for each token", "token"), ("one for all three", "qkv")]
        p_scales = [("as the cast has it", 0), *((f"× {factor}", factor) for factor in (1, 16, 256, 448))]
        has_own = next(iter(self._heads.values())).origin == "own"
        keys = Buttons("Keys", contexts, 0 if has_own else FIRST_CONTEXT)
        self._gpus = GpuControls([128, 1024, 8192], " keys")
        rows = [
            self.row_of(head=Dropdown("Head", list(self._heads)), keys=keys),
            self.row_of(inputs=Buttons("Casts", list(self._casts), "fp8")),
            self.row_of(
                scales=Dropdown("Scales of Q, K and V", scales),
                p_scale=Dropdown("P's scale", p_scales),
                smooth_k=checkbox("Remove K's mean"),
            ),
            self.row_of(**self._gpus.controls),
        ]
        self.control_changed("hardware")
        return rows

    @property
    def _chosen(self) -> Casts:
        return self._casts[self["inputs"]]

    def control_changed(self, name: str) -> None:
        """Disables the controls that have no effect, and finds a GPU that can run the new settings."""
        controls, attention = self.controls, get_attention(self._chosen.settings["inputs"])
        are_cast_alike = all(getattr(attention, name) == attention.q for name in INPUTS)
        controls["scales"].disabled = not (has_one_scale(attention.q) and are_cast_alike)
        controls["p_scale"].disabled = isinstance(attention.p, Custom)
        for control in controls["scales"], controls["p_scale"]:
            if control.disabled:
                control.index = 0
        if name == "hardware":
            self._gpus.keep_choice()
        elif name in ("inputs", "scales", "p_scale"):
            study = self._study()
            self._gpus.move_to_able(lambda gpu: study.can_run(**self._settings(gpu)))

    def _study(self) -> AttentionStudy:
        """Returns the chosen head's study.

        The study is kept, with all that it has measured, until another head is chosen or the user's tensors
        are changed in place.
        """
        name, head = self["head"], self._heads[self["head"]]
        kept = self._studied[1] if self._studied and self._studied[0] == name else None
        if kept and head.origin != "own":
            return kept
        study = head.study()
        if kept and kept.has_same_head(study):
            return kept
        self._studied, self._p_panels = (name, study), {}
        return study

    def _settings(self, gpu: GpuChoice) -> dict[str, Any]:
        """Returns the study's keyword arguments for this GPU, without those left at their defaults."""
        chosen = {name: self[name] for name in ("scales", "p_scale", "smooth_k")} | {"hardware": gpu}
        changed = {name: value for name, value in chosen.items() if value}
        return self._chosen.settings | changed | self._gpus.promotion(gpu)

    def _p_panel(self, study: AttentionStudy, keys: int, settings: dict[str, Any]) -> Panel | None:
        key = keys, *(settings | IEEE_SUMS).items()
        if key not in self._p_panels:
            p = study.probabilities(keys, **settings)
            self._p_panels[key] = probabilities_panel(p) if p else None
        return self._p_panels[key]

    def _real_kernels(self, study: AttentionStudy, keys: int) -> pd.DataFrame | None:
        """Returns the errors of torch's own attention kernels, or None if the head is not on a GPU.

        torch has them only in 16 bits, so beside a narrower cast they show what that cast replaces.
        """
        if not device.on_cuda(study.q):
            return None
        has_bf16 = torch.cuda.get_device_capability(study.q.device) >= (8, 0)
        return study.real_kernels(keys, "bf16" if has_bf16 and self["inputs"] != "fp16" else "fp16")

    def _about_the_data(self, study: AttentionStudy, keys: int) -> str:
        own_keys, origin = len(study.k), self._heads[self["head"]].origin
        if origin == "synthetic":
            return "Normal Q, K and V, where V has a mean of 0.5. No key is repeated."
        text = f"16 real queries over up to {own_keys:,} real keys."
        if origin == "own":
            queries = counted(len(study.q), "query", "queries")
            text = (
                f"The head's last {queries} over up to {counted(own_keys, 'key')}, "
                f"with scales of their own, no mask, and scores divided by √{study.q.shape[1]}."
            )
        if keys > own_keys:
            text += " Longer contexts repeat the keys: a longer sum, not a longer text."
        return text

    def _explain(self, study: AttentionStudy, keys: int, real: pd.DataFrame | None) -> None:
        notes = [self._about_the_data(study, keys), self._chosen.note]
        if get_attention(self._chosen.settings["inputs"]).can_clip_p and not self["p_scale"]:
            notes.append(CLIPPING)
        if real is not None:
            notes += [f"No real {name} kernel: {why}." for name, why in real.attrs["refusals"].items()]
        self.note.tell(" ".join(filter(None, notes)), warning=self._gpus.notice)

    def _as_code(
        self, keys: int, settings: dict[str, Any], has_p: bool, real: pd.DataFrame | None
    ) -> list[str]:
        spelled = {name: self._gpu_code if isinstance(x, GPU) else x for name, x in settings.items()}
        stars = "" if real is None else f", study.real_kernels({keys}, {real.attrs['format']!r})"
        return [
            self._heads[self["head"]].code,
            f"settings = dict({keys=}, {keywords(spelled | self._chosen.code)})",
            "lab.figures.attention_errors(study.errors(**settings)).show()",
            f"lab.figures.attention_gpus(study.compare_gpus(**settings){stars}).show()",
            "lab.figures.magnitudes(study.probabilities(**settings)).show()" if has_p else "",
        ]

    def draw(self) -> Drawing:
        study, settings = self._study(), self._settings(self["hardware"])
        own_keys = len(study.k)
        keys = self["keys"] or own_keys
        if keys > SLOW_ABOVE:
            self.show_progress(f"Attending over {keys:,} keys…")
        real, p = self._real_kernels(study, keys), self._p_panel(study, keys, settings)
        table, gpus = study.errors(keys, **settings), study.compare_gpus(keys, **settings)
        panels = causes_panel(table), totals_panel(gpus, real, str(self["hardware"]) or "IEEE")
        by_cause, by_gpu = (shaded_where_repeated(panel, own_keys, keys) for panel in panels)
        sentence, code = describe(study, table, settings), self._as_code(keys, settings, p is not None, real)
        self._explain(study, keys, real)
        label = badge("emulated", study.q.device) + ("" if real is None or real.empty else " · stars: torch")
        return Drawing(overview(by_cause, by_gpu, p), sentence, label, code, self["head"])
