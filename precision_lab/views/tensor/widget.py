"""The tab that quantises one tensor."""

from contextlib import suppress
from typing import Any

import ipywidgets as widgets
import pandas as pd
import torch

from precision_lab.core.backends.quantize import quantize
from precision_lab.core.common.display import listed
from precision_lab.core.formats import FORMATS, IntegerFormat, get_format
from precision_lab.core.kernels import ROUNDINGS
from precision_lab.core.ops.casts.custom import Custom
from precision_lab.core.ops.casts.hadamard import SIZES
from precision_lab.core.ops.casts.quantize import Quantized
from precision_lab.core.ops.casts.scheme import SCALE_RULES, SCHEMES, Scheme, scheme_name
from ..shared.controls import Buttons, Dropdown, checkbox, row
from ..shared.style import power_of_two
from ..shared.view import Drawing, badge
from ..sources.own_schemes import Offered, free_label, label_of, schemes_code
from ..sources.picker import Picker, TensorTab
from ..sources.sources import TensorSource
from .figure import MAP_TITLES, overview
from .numbers import worst_index
from .ranking import TRAINING_PRESETS, compare_schemes, scheme_row
from .sentences import SCALES, effect, standing, value_story, winners

PRESETS = {
    "bf16": "a plain cast to bfloat16",
    "fp16": "a plain cast to float16",
    "e4m3": "a plain cast to FP8 E4M3, with no scale",
    **{name: f"{SCHEMES[name].format.name.upper()} with {scale}" for name, scale in SCALES.items()},
    "nvfp4_4over6": "nvfp4, with each block's amax taken to 4 or to 6, whichever errs less",
    "int8": "8-bit integers with a scale for each row",
    "int4": "4-bit integers with a scale for each 128 values",
}
PARTS = "format", "block", "scale", "rounding", "hadamard", "zero_point"
BUILT = "custom"  # the label of a scheme that only the parts describe
WHOLE = (-1, -1)
BLOCK_NAMES = {WHOLE: "whole tensor", (1, -1): "each row", (-1, 1): "each column"}
BLOCKS = *BLOCK_NAMES, (1, 16), (1, 32), (1, 64), (1, 128), (32, 1), (16, 16), (32, 32), (128, 128)


def _block_name(block: tuple[int, int]) -> str:
    return BLOCK_NAMES.get(block, f"{block[0]} × {block[1]}")


def _parts_of(scheme: Scheme) -> dict[str, Any] | None:
    """Returns the settings of "Build your own" that give the scheme, if there are any."""
    if isinstance(scheme, Custom) or callable(scheme.scale):
        return None
    parts = {name: getattr(scheme, name) for name in PARTS} | {"block": scheme.block or WHOLE}
    if FORMATS.get(scheme.format.name) == scheme.format:
        parts["format"] = scheme.format.name
    return parts if _built_from(parts) == scheme else None


def _built_from(parts: dict[str, Any]) -> Scheme:
    if parts["scale"] == 1:  # with no scale there are no blocks
        parts = parts | {"block": None}
    return Scheme(**parts)


def _cell_span(position: float, cell_size: int) -> slice:
    """Returns the tensor's rows, or columns, that share the map's cell at this position."""
    start = int(position // cell_size) * cell_size
    return slice(start, start + cell_size)


class TensorView(TensorTab):
    def __init__(self, sources: dict[str, TensorSource], own: dict[str, Offered]) -> None:
        super().__init__(Picker("Tensor", sources))
        self.quantized: Quantized | None = None
        self._own = own
        self._offered = {name: Offered.spelled_out(name) for name in PRESETS} | own
        self._compared: tuple[Any, Any] = None, None
        self._casts: dict[str, Offered] = {}

    def show(self, tensor: str, casts: dict[str, Offered]) -> None:
        """Opens a tensor. `casts` gives, by a tensor's name, the scheme to select whenever it is chosen."""
        self.start()
        self._casts = casts
        with self._drawing_once():
            self.picker.choose(tensor)
            self._changed("tensor", None)

    def build(self) -> list[widgets.Widget]:
        recipe = Buttons("Recipe", list(self._offered), next(iter(self._own), "fp8"))
        recipe.tooltips = [
            PRESETS.get(name) or each.scheme.describe() for name, each in self._offered.items()
        ]
        parts = self.row_of(
            format=Dropdown("Format", list(FORMATS), "e4m3"),
            block=Dropdown("Block", BLOCKS, WHOLE, _block_name),
            scale=Dropdown("Scale", [*((rule, rule) for rule in SCALE_RULES), ("none", 1.0)]),
            rounding=Dropdown("Rounding", list(ROUNDINGS)),
            hadamard=Dropdown("Hadamard", [("none", False), ("16", True), *((str(n), n) for n in SIZES[1:])]),
            zero_point=checkbox("Zero point"),
        )
        gain = Dropdown("Multiply by", range(-24, 25, 2), 0, power_of_two)
        show = Dropdown("Map", MAP_TITLES, "error", MAP_TITLES.__getitem__)
        self.controls |= {"gain": gain, "map": show}
        recipes = self.row_of(widgets.Accordion([parts], titles=["Build your own"]), recipe=recipe)
        self.control_changed("recipe")
        return [row(self.picker, gain, show), recipes]

    def _chosen(self) -> Offered:
        if self["recipe"]:
            return self._offered[self["recipe"]]
        return Offered.spelled_out(_built_from({name: self[name] for name in PARTS}))

    def _choose(self, chosen: Offered) -> None:
        """Sets the parts and the buttons to the scheme, and adds a button if no parts can give it."""
        controls, parts = self.controls, _parts_of(chosen.scheme)
        for name, value in (parts or {}).items():
            self.select(name, value)
        labels = [label for label, offered in self._offered.items() if offered.scheme == chosen.scheme]
        if not labels and not parts:
            labels = [free_label(label_of(chosen.scheme), chosen.scheme, self._offered)]
            self._offered[labels[0]] = chosen
            self.select("recipe", labels[0])
        if controls["recipe"].value not in labels:
            controls["recipe"].value = labels[0] if labels else None
        for name in PARTS:
            controls[name].disabled = not parts
        if isinstance(chosen.scheme, Custom) and self["map"] == "scale":
            controls["map"].value = "error"

    def _can_have_zero_point(self) -> bool:
        return isinstance(get_format(self["format"]), IntegerFormat) and self["scale"] in ("fp32", "mse")

    def control_changed(self, name: str) -> None:
        """Keeps the recipe buttons and the parts of "Build your own" in step."""
        controls = self.controls
        if name == "tensor" and self["tensor"] in self._casts:
            self._choose(self._casts[self["tensor"]])
        elif name == "recipe":
            self._choose(self._chosen())
        elif name in PARTS:
            controls["recipe"].value = None
            if not self._can_have_zero_point():
                controls["zero_point"].value = False
            with suppress(ValueError):  # parts that do not go together are refused when they are drawn
                self._choose(self._chosen())
        has_parts = not controls["format"].disabled
        controls["block"].disabled = not has_parts or self["scale"] == 1
        controls["zero_point"].disabled = not has_parts or not self._can_have_zero_point()

    def _always_compared(self, x: torch.Tensor) -> tuple[pd.DataFrame, list[str]]:
        """Returns the rows of the presets and of the user's schemes, and the labels of those that raised.

        They are measured again only when the tensor changes. Its statistics reveal a change in place.
        """
        key = self["tensor"], self["gain"], repr(vars(quantize(x, "fp8").stats))
        if self._compared[0] != key:
            tables, failed = [compare_schemes(x)], []
            for label, offered in self._own.items():
                try:
                    if label not in TRAINING_PRESETS:
                        tables.append(compare_schemes(x, {label: offered.scheme}))
                except Exception:  # a user's function can raise anything, which choosing it then shows
                    failed.append(label)
            self._compared = key, (pd.concat(tables), failed)
        return self._compared[1]

    def draw(self) -> Drawing:
        source, chosen, gain = self.picker.source, self._chosen(), self["gain"]
        self.quantized = None  # frees a large tensor's values before the next are made
        x, x_code = self.load(), source.code
        if gain:
            x, x_code = x.float() * 2.0**gain, f"{x_code}.float() * 2.0**{gain}"
        table, failed = self._always_compared(x)
        seed = 0 if chosen.scheme.rounding == "stochastic" else None
        q = self.quantized = quantize(x, chosen.scheme, seed)
        label = (
            self["recipe"] or scheme_name(chosen.scheme) or free_label(BUILT, chosen.scheme, self._offered)
        )
        if label not in table.index:
            table = pd.concat([table, pd.DataFrame([scheme_row(q)], index=[label])])
        if failed:
            self.note.warn(f"{source.note}Not ranked, for an error that its button shows: {listed(failed)}.")
        else:
            self.note.tell(f"{source.note}Click the map to follow the worst value in a cell.")
        ranked = {name: chosen if name == label else self._offered[name] for name in table.index}
        schemes = "" if tuple(ranked) == TRAINING_PRESETS else f", {schemes_code(ranked)}"
        code = [
            f"x = {x_code}",
            f"q = lab.quantize(x, {chosen.code}{'' if seed is None else ', seed=0'})",
            "print(q)",
            "lab.figures.magnitudes(q).show()",
            f"lab.figures.block_map(q, {self['map']!r}).show()",
            f"lab.figures.compare_schemes(lab.studies.compare_schemes(x{schemes})).show()",
        ]
        presets, own_row = table.loc[list(TRAINING_PRESETS)], table.loc[label]
        is_plain_cast = chosen.scheme.scale == 1
        verdict = winners(presets) if label in presets.index or is_plain_cast else standing(own_row, presets)
        name = "This scheme" if label == BUILT else label
        sentence = f"{effect(q, own_row, name)} {verdict}".strip()
        spec = overview(q, table, self["map"], label)
        return Drawing(spec, sentence, badge(q.backend, x.device), code, self["tensor"])

    def heatmap_clicked(self, row: float, column: float) -> None:
        """Explains the worst value in the cell."""
        if self.quantized is not None:
            heatmap = next(trace for trace in self.spec["data"] if trace["type"] == "heatmap")
            rows, columns = _cell_span(row, heatmap["dy"]), _cell_span(column, heatmap["dx"])
            worst = worst_index(self.quantized, rows, columns)
            self.note.answer(value_story(self.quantized.explain(worst)))
