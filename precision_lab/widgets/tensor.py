"""The tab that quantises one tensor."""

from typing import Any

import ipywidgets as widgets
import pandas as pd

from .. import studies
from ..backends import quantize
from ..common.display import percent
from ..figures.style import power_of_two
from ..figures.tensor import MAP_TITLES, overview
from ..formats import FORMATS
from ..kernels import ROUNDINGS
from ..ops.quantize import Quantized
from ..ops.scheme import SCALE_RULES, SCHEMES, Scheme, get_scheme, scheme_code, scheme_name
from .options import offer
from .sources import Source
from .view import Drawing, View, badge, buttons, checkbox, dropdown, row, slider

RECIPES = {
    "bf16": "a plain cast to bfloat16",
    "fp16": "a plain cast to float16",
    "e4m3": "a plain cast to FP8 E4M3, with no scale",
    "fp8": "E4M3 with one scale for the tensor",
    "fp8_rowwise": "E4M3 with a power-of-two scale for each row",
    "fp8_block": "E4M3 with a power-of-two scale for each 128 values",
    "mxfp8": "E4M3 with an E8M0 scale for each 32 values",
    "mxfp4": "E2M1 with an E8M0 scale for each 32 values",
    "nvfp4": "E2M1 with an E4M3 scale for each 16 values",
}
LISTED = 500
WHOLE = (-1, -1)
BLOCKS = {"whole tensor": WHOLE, "each row": (1, -1), "each column": (-1, 1)} | {
    f"{rows} × {columns}": (rows, columns)
    for rows, columns in ((1, 16), (1, 32), (1, 128), (32, 1), (16, 16), (32, 32), (128, 128))
}


def describe(q: Quantized, typical: float) -> str:
    """One sentence on what the quantisation did. `typical` is the median row's error."""
    stats, name = q.stats, scheme_name(q.scheme) or "This scheme"
    if not stats.count:
        return "This tensor is empty."
    ignored = f" ({stats.nonfinite_count:,} NaN or infinite inputs aside)" if stats.nonfinite_count else ""
    if stats.overflow_fraction:
        return f"{name} turns {percent(stats.overflow_fraction)} of the values into infinity or NaN{ignored}."
    if stats.rel_error == 0:
        return f"{name} holds every value of this tensor exactly{ignored}."
    causes = {
        "rounding": stats.rounded_error,
        f"clipping {percent(stats.clipped_fraction)} of the values": stats.clipped_error,
        f"flushing {percent(stats.flushed_fraction)} of the values to zero": stats.flushed_error,
    }
    cause = max(causes, key=causes.__getitem__)
    text = f"{name} changes this tensor by {percent(stats.rel_error)}{ignored}, mostly by {cause}"
    if stats.flushed_fraction > 0.01 and not cause.startswith("flushing"):
        text += f", and flushes {percent(stats.flushed_fraction)} of its values to zero"
    if typical > 2 * stats.rel_error:
        text += f"; outliers dominate that figure, and the median row changes by {percent(typical)}"
    return text + "."


def _settings(scheme: Scheme) -> dict[str, Any]:
    return {
        "format": scheme.format.name if FORMATS.get(scheme.format.name) == scheme.format else scheme.format,
        "block": scheme.block or WHOLE,
        "scale": scheme.scale,
        "rounding": scheme.rounding,
        "hadamard": scheme.hadamard,
    }


class TensorView(View):
    def __init__(self, sources: dict[str, Source]) -> None:
        super().__init__()
        self._sources = sources
        self._compared: tuple[Any, Any] = None, None
        self._casts: dict[str, Scheme] = {}

    def show(self, tensor: str, casts: dict[str, Scheme]) -> None:
        """Opens a tensor. Whenever one of `casts` is chosen, it opens under its own scheme."""
        self.start()
        self._casts = casts
        for scheme in casts.values():
            for name, value in _settings(scheme).items():
                if isinstance(control := self.controls[name], widgets.Dropdown):
                    offer(control, str(value), value)
        self.set(tensor=tensor, **_settings(casts[tensor]))

    def build(self) -> list[widgets.Widget]:
        c = self.controls = {
            "find": widgets.Text(
                placeholder=f"Search {len(self._sources):,} tensors", layout={"width": "170px"}
            ),
            "tensor": dropdown("Tensor", list(self._sources)[:LISTED]),
            "gain": slider("Multiply by", [(power_of_two(e), e) for e in range(-24, 25, 2)], 0),
            "map": dropdown("Map", [(title, key) for key, title in MAP_TITLES.items()]),
            "recipe": buttons("Recipe", list(RECIPES), "fp8", list(RECIPES.values())),
            "format": dropdown("Format", list(FORMATS), "e4m3"),
            "block": dropdown("Block", list(BLOCKS.items())),
            "scale": dropdown("Scale", [*((rule, rule) for rule in SCALE_RULES), ("none", 1.0)]),
            "rounding": dropdown("Rounding", list(ROUNDINGS)),
            "hadamard": checkbox("Hadamard"),
        }
        parts = row(*(c[name] for name in _settings(SCHEMES["fp8"])))
        custom = widgets.Accordion([parts], titles=["Build your own recipe"])
        return [
            row(*[c["find"]] * (len(self._sources) > 12), c["tensor"], c["map"], c["gain"]),
            row(c["recipe"]),
            custom,
        ]

    def _scheme(self) -> Scheme:
        block = None if self["scale"] == 1 else self["block"]
        return Scheme(self["format"], block, self["scale"], self["rounding"], self["hadamard"])

    def _found(self) -> list[str]:
        words = self["find"].lower().split()
        return [name for name in self._sources if all(word in name.lower() for word in words)]

    def _list(self, names: list[str]) -> None:
        chosen, control = self["tensor"], self.controls["tensor"]
        control.options = names[:LISTED]
        control.value = chosen if chosen in control.options else names[0]

    def control_changed(self, name: str) -> None:
        """The recipe buttons and the parts below them follow each other."""
        if name == "find":
            self._list(self._found() or [self["tensor"]])
        elif name == "tensor" and self["tensor"] in self._casts:
            self.set(**_settings(self._casts[self["tensor"]]))
            self.control_changed("format")
        elif name == "recipe" and self["recipe"]:
            self.set(**_settings(get_scheme(self["recipe"])))
        elif name in _settings(SCHEMES["fp8"]):
            preset = scheme_name(self._scheme())
            self.controls["recipe"].value = preset if preset in RECIPES else None
        self.controls["block"].disabled = self["scale"] == 1

    def draw(self) -> Drawing:
        source, scheme, gain = self._sources[self["tensor"]], self._scheme(), self["gain"]
        x, x_code = source.load(), source.code
        if gain:
            x, x_code = x.float() * 2.0**gain, f"{x_code}.float() * 2.0**{gain}"
        seed = 0 if scheme.rounding == "stochastic" else None
        q = self.quantized = quantize(x, scheme, seed)
        # The other recipes are measured again only when the tensor changes; its statistics show that too.
        key = self["tensor"], gain, repr(vars(quantize(x, "fp8").stats))
        if self._compared[0] != key:
            self._compared = key, studies.compare_schemes(x)
        table = self._compared[1]
        if str(scheme) not in table.index:
            table = pd.concat([table, pd.DataFrame([studies.scheme_row(q)], index=[str(scheme)])])
        found = len(self._found())
        listing = f"{found:,} tensors match the search" + f", and {LISTED} are listed" * (found > LISTED)
        self.note(
            f"{listing}. " * (not 0 < found <= LISTED) + f"{source.note}Click the map to follow one value."
        )
        code = (
            f"x = {x_code}\n"
            f"q = lab.quantize(x, {scheme_code(scheme)}{', seed=0' * (seed == 0)})\n"
            "print(q)\n"
            "lab.figures.magnitudes(q).show()\n"
            f"lab.figures.block_map(q, {self['map']!r}).show()\n"
            "lab.figures.compare_schemes(lab.studies.compare_schemes(x)).show()"
        )
        sentence = describe(q, table.median_row_error[str(scheme)])
        return Drawing(overview(q, table, self["map"]), sentence, badge(q.backend, x.device), code)

    def heatmap_clicked(self, row: float, column: float) -> None:
        """Explains the worst value in the cell."""
        with self.showing_errors():
            heatmap = self.spec["data"][1]
            sides = (row, heatmap["dy"]), (column, heatmap["dx"])
            spans = (slice(int(at // side) * side, int(at // side + 1) * side) for at, side in sides)
            self._detail.value = self.quantized.explain(
                studies.worst_index(self.quantized, *spans)
            )._repr_html_()
