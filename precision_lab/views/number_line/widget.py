"""`number_line`: one number in one format, bit by bit."""

import math
from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets
import torch

from precision_lab.core.common.display import number
from precision_lab.core.common.errors import require_choice
from precision_lab.core.formats import FORMATS, Format, format_code
from precision_lab.core.ops.casts.cast import cast
from ..shared.controls import FULL_DESCRIPTION, Buttons, Dropdown, checkbox, row
from ..shared.style import power_of_two
from ..shared.view import Drawing, View
from .figure import PRESETS, value_figure

MOST_BITS = 1 + 8 + 10  # the sign, and the longest exponent and mantissa on offer


class NumberLine(View):
    def __init__(self, value: float, format: str) -> None:
        super().__init__()
        self._start = value, format
        self.add_class("plab-large")

    def build(self) -> list[widgets.Widget]:
        value, format = self._start
        self._bits = [
            widgets.ToggleButton(layout={"width": "30px", "padding": "0"}) for _ in range(MOST_BITS)
        ]
        self._fields = [widgets.HBox() for _ in range(3)]
        labels = map(widgets.Label, ("Click a bit: sign", "exponent", "mantissa"))
        box = widgets.FloatText(value, description="Store", style=FULL_DESCRIPTION, layout={"width": "280px"})
        rows = [
            self.row_of(value=box, format=Buttons("in", PRESETS, format), saturate=checkbox("Saturate")),
            self.row_of(
                exponent_bits=Dropdown("Or build a format: exponent bits", range(2, 9)),
                mantissa_bits=Dropdown("mantissa bits", range(1, 11)),
            ),
            row(*(part for pair in zip(labels, self._fields, strict=True) for part in pair)),
        ]
        self.controls |= {f"bit {at}": bit for at, bit in enumerate(self._bits)}
        self.control_changed("format")
        return rows

    @property
    def format(self) -> Format:
        if self["format"]:
            return FORMATS[self["format"]]
        return Format(self["exponent_bits"], self["mantissa_bits"])

    @property
    def choices(self) -> dict[str, Sequence[Any]]:
        """The settings to offer where nothing can be typed."""
        return {"value": list(dict.fromkeys([self._start[0], 0.1, 70000, 1e-8])), "format": PRESETS}

    def as_html(self) -> str:
        """Returns the bits as text, for a static page, which has no buttons."""
        sign, exponent, mantissa = (
            f"<code>{''.join(bit.description for bit in field.children)}</code>" for field in self._fields
        )
        return f"Its bits: sign {sign}, exponent {exponent}, mantissa {mantissa}"

    @property
    def _code_point(self) -> int:
        return sum(1 << at for at, bit in enumerate(self._bits[: self.format.bits]) if bit.value)

    def _stored(self) -> float:
        saturate = self["saturate"] or self.format.specials == "none"
        return float(cast(torch.tensor(self["value"], dtype=torch.float64), self.format, saturate=saturate))

    def control_changed(self, name: str) -> None:
        controls = self.controls
        if name.endswith("_bits"):
            controls["format"].value = None
        format = self.format
        controls["exponent_bits"].value = format.exponent_bits
        controls["mantissa_bits"].value = format.mantissa_bits
        controls["saturate"].disabled = format.specials == "none"  # it has nothing to overflow to
        if not name.startswith("bit "):
            code = format.encode(self._stored())
            for at, bit in enumerate(self._bits):
                bit.value = bool(code >> at & 1)
        elif math.isfinite(value := format.decode(self._code_point)):  # the box takes only finite numbers
            controls["value"].value = value
        for bit in self._bits:
            bit.description = str(int(bit.value))
        shown = self._bits[: format.bits][::-1]
        parts = shown[:1], shown[1 : 1 + format.exponent_bits], shown[1 + format.exponent_bits :]
        for field, bits in zip(self._fields, parts, strict=True):
            field.children = bits

    def _wanted(self) -> float:
        """Returns the number in the box, or NaN once clicks have made bits that it does not round to."""
        return self["value"] if self._code_point == self.format.encode(self._stored()) else math.nan

    def _sentence(self) -> str:
        format, wanted, stored = self.format, self._wanted(), self.format.decode(self._code_point)
        asked, got = number(wanted, 9), number(stored, 9)
        largest = f"The largest value of {format} is {number(format.max, 6)}"
        if math.isnan(wanted):
            return f"These bits mean {got}. {largest}."
        if math.isnan(stored):
            return f"{asked} becomes NaN. {largest}, and it has no infinity."
        if math.isinf(stored):
            return f"{asked} overflows to {got}. {largest}."
        if abs(wanted) > format.max:
            return f"{asked} becomes {got}. {largest}."
        if wanted and not stored:
            return (
                f"{asked} is flushed to 0. The smallest value of {format} is {number(format.min_subnormal)}."
            )
        least_power = 1 - format.bias  # that of the subnormals, and of zero
        power = max(math.frexp(stored)[1] - 1, least_power) if stored else least_power
        fate = "is stored exactly" if stored == wanted else f"becomes {got}"
        return (
            f"{asked} {fate}, as {number(stored / 2.0**power, 11)} × {power_of_two(power)}. "
            f"At this size, {format} moves in steps of {number(2.0**power * format.eps, 6)}."
        )

    def draw(self) -> Drawing:
        format, code = self.format, self._code_point
        spelled = format_code(format).replace("Format", "lab.Format")
        call = f"lab.get_format({spelled}).decode({code:#0{format.bits + 2}b})"
        spec = value_figure(format, code, self._wanted())
        return Drawing(spec, self._sentence(), f"{format.bits} bits", [call])


def number_line(value: float = 257, format: str = "bf16") -> NumberLine:
    """Returns a widget that stores one number in a format, with bits to flip and a format to build."""
    require_choice("format", format, PRESETS)
    if not math.isfinite(value := float(value)):
        raise ValueError(f"Start from a finite number, not {value}. Set the exponent bits to see the others.")
    return NumberLine(value, format).stand_alone()
