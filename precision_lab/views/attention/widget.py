"""The tab that runs one head of attention over longer and longer contexts."""

from functools import cached_property
from typing import Any, NamedTuple

import ipywidgets as widgets
import pandas as pd
import torch

from precision_lab.core.backends import device
from precision_lab.core.common.display import counted
from precision_lab.core.hardware import GPU, GPUS
from precision_lab.core.ops.attention.settings import ATTENTIONS, INPUTS, get_attention, has_one_scale
from precision_lab.core.ops.casts.custom import Custom
from precision_lab.core.recipes import Recipe
from ..shared.controls import buttons, checkbox, dropdown, offer, row
from ..shared.gpu_choice import FIRST_GPU, GpuChoice, gpu_buttons, gpu_choice, substitution_notice
from ..shared.style import Panel
from ..shared.view import Drawing, View, badge
from ..sources.own_schemes import Offered
from ..sources.sources import TensorSource
from .figure import causes_panel, gpus_panel, overview, probabilities_panel
from .heads import Head, heads_on_offer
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


class Casts(NamedTuple):
    """A choice of casts: the settings that it stands for, and the code of each."""

    settings: dict[str, Any]
    code: dict[str, str]
    note: str = ""


def _casts(inputs: Any, code: str) -> Casts:
    """Returns the choice for these inputs.

    As in a kernel, the output has 16 bits, unless a preset sets it.
    """
    settings = {"inputs": inputs}
    if code.strip("'") not in ATTENTIONS:
        settings["out"] = "fp16" if inputs == "fp16" else "bf16"
    return Casts(settings, {"inputs": code})


class AttentionView(View):
    def __init__(
        self, sources: dict[str, TensorSource], sample_device: torch.device, own: dict[str, Offered]
    ) -> None:
        super().__init__()
        self._sources, self._sample_device = sources, sample_device
        self._casts = {name: _casts(name, repr(name)) for name in CASTS}
        self._casts |= {label: _casts(*offered) for label, offered in own.items()}
        self._opening: dict[str, Any] = {}  # the controls' first values
        self._wanted_gpu: GpuChoice = FIRST_GPU  # the user's choice, which a cast can displace for a while
        self._gpu_code = ""  # of a recipe's GPU that has no name in the library
        self._studied: tuple[str, AttentionStudy] | None = None
        self._p_panels: dict[Any, Panel | None] = {}

    @cached_property
    def _heads(self) -> dict[str, Head]:
        return heads_on_offer(self._sources, self._sample_device)

    def show(self, recipe: Recipe, recipe_code: str, layer: str) -> None:
        """Makes the tab open with the settings that the recipe has for this layer."""
        given = attention_settings(recipe, layer)
        code = f"lab.studies.attention_settings({recipe_code}, {layer!r})"
        fixed = {name: given[name] for name in ("inputs", "kv_cache") if given[name]}
        is_delayed = recipe.attention and any(cast.has_state for _, cast in recipe.attention.casts())
        note = "The recipe's delayed scales are current ones here." if is_delayed else ""
        label = f"{recipe.name}'s attention"
        self._casts[label] = Casts(fixed, {name: f"{code}[{name!r}]" for name in fixed}, note)
        self._gpu_code = f"{recipe_code}.hardware"
        self._wanted_gpu = gpu_choice(given["hardware"])
        self._opening = {
            "inputs": label,
            "smooth_k": given["smooth_k"],
            "hardware": self._wanted_gpu,
            "promote_every": given["promote_every"] or 0,
        }

    def build(self) -> list[widgets.Widget]:
        contexts = [("as given", 0), *((f"{keys // 1024}k", keys) for keys in CONTEXTS)]
        scales = [("as the cast has them", ""), ("for each token", "token"), ("one for all three", "qkv")]
        p_scales = [("as the cast has it", 0), *((f"× {factor}", factor) for factor in (1, 16, 256, 448))]
        intervals = [("never", 0), *((f"every {keys:,} keys", keys) for keys in (128, 1024, 8192))]
        has_own = next(iter(self._heads.values())).origin == "own"
        controls = self.controls = {
            "head": dropdown("Head", list(self._heads)),
            "keys": buttons("Keys", contexts, 0 if has_own else FIRST_CONTEXT),
            "inputs": buttons("Casts", list(self._casts), "fp8"),
            "scales": dropdown("Scales of Q, K and V", scales),
            "p_scale": dropdown("P's scale", p_scales),
            "smooth_k": checkbox("Remove K's mean"),
            "hardware": gpu_buttons(),
            "promote_every": dropdown("Promote to fp32", intervals),
        }
        for name, value in self._opening.items():
            if name == "hardware":
                offer(controls[name], str(value), value)
            elif name == "promote_every":
                offer(controls[name], f"every {value:,} keys", value)
            controls[name].value = value
        self._disable_what_has_no_effect()
        rows = ("head", "keys"), ("inputs",), ("scales", "p_scale", "smooth_k"), ("hardware", "promote_every")
        return [row(*(controls[name] for name in names)) for names in rows]

    def _disable_what_has_no_effect(self) -> None:
        controls = self.controls
        attention = get_attention(self._casts[self["inputs"]].settings["inputs"])
        are_cast_alike = all(getattr(attention, name) == attention.q for name in INPUTS)
        controls["scales"].disabled = not (has_one_scale(attention.q) and are_cast_alike)
        controls["p_scale"].disabled = isinstance(attention.p, Custom)
        controls["promote_every"].disabled = not self["hardware"]
        for name in "scales", "p_scale":
            if controls[name].disabled:
                controls[name].index = 0

    def control_changed(self, name: str) -> None:
        """Moves to another GPU if the chosen one cannot run the new settings, and back once it can.

        A GPU that the user has just chosen stays, so that its refusal is shown.
        """
        self._disable_what_has_no_effect()
        if name == "hardware":
            self._wanted_gpu = self["hardware"]
        elif name in ("inputs", "scales", "p_scale"):
            study, choices = self._study(), (self._wanted_gpu, *reversed(GPUS), "")
            able = (gpu for gpu in choices if not gpu or study.can_run(**self._settings(gpu)))
            self.controls["hardware"].value = next(able)
            self._disable_what_has_no_effect()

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

    def _settings(self, gpu: Any) -> dict[str, Any]:
        """Returns the study's keyword arguments for this GPU, without those left at their defaults."""
        chosen = {name: self[name] for name in ("scales", "p_scale", "smooth_k")}
        if gpu:
            chosen |= {"hardware": gpu, "promote_every": self["promote_every"]}
        changed = {name: value for name, value in chosen.items() if value}
        return self._casts[self["inputs"]].settings | changed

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
        notes = [self._about_the_data(study, keys), self._casts[self["inputs"]].note]
        if get_attention(self._casts[self["inputs"]].settings["inputs"]).can_clip_p and not self["p_scale"]:
            notes.append(CLIPPING)
        if real is not None:
            notes += [f"No real {name} kernel: {why}." for name, why in real.attrs["refusals"].items()]
        note = " ".join(filter(None, notes))
        if self["hardware"] == self._wanted_gpu:
            self.note(note)
        else:
            self.warn(f"{substitution_notice(self._wanted_gpu, self['hardware'])} {note}")

    def _as_code(self, keys: int, settings: dict[str, Any], has_p: bool, real: pd.DataFrame | None) -> str:
        spelled = {name: self._gpu_code if isinstance(x, GPU) else repr(x) for name, x in settings.items()}
        spelled |= self._casts[self["inputs"]].code
        arguments = ", ".join(f"{name}={code}" for name, code in spelled.items())
        stars = "" if real is None else f", study.real_kernels({keys}, {real.attrs['format']!r})"
        code = (
            f"{self._heads[self['head']].code}\n"
            f"settings = dict({keys=}, {arguments})\n"
            "lab.figures.attention_errors(study.errors(**settings)).show()\n"
            f"lab.figures.attention_gpus(study.compare_gpus(**settings){stars}).show()"
        )
        return f"{code}\nlab.figures.magnitudes(study.probabilities(**settings)).show()" if has_p else code

    def draw(self) -> Drawing:
        study, settings = self._study(), self._settings(self["hardware"])
        own_keys = len(study.k)
        keys = self["keys"] or own_keys
        if keys > SLOW_ABOVE:
            self.show_progress(f"Attending over {keys:,} keys…")
        real, p = self._real_kernels(study, keys), self._p_panel(study, keys, settings)
        table, gpus = study.errors(keys, **settings), study.compare_gpus(keys, **settings)
        sentence = describe(study, table, settings)
        spec = overview(
            causes_panel(table, own_keys),
            gpus_panel(gpus, str(self["hardware"]) or "IEEE", real, own_keys),
            p,
        )
        self._explain(study, keys, real)
        label = badge("emulated", study.q.device)
        if real is not None and not real.empty:
            label += " · stars: torch"
        return Drawing(
            spec, sentence, label, self._as_code(keys, settings, p is not None, real), self["head"]
        )
