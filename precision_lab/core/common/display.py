"""Text and HTML for results, with no notebook library."""

import math
from collections.abc import Iterable, Sequence
from html import escape

_SUPERSCRIPT = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
NO_MATHJAX = "tex2jax_ignore", "mathjax_ignore"  # CSS classes under which "$" in a name starts no formula


def power(base: int, exponent: int) -> str:
    """Returns the power with its exponent as a superscript, as in "2⁻⁷"."""
    return f"{base}{str(exponent).translate(_SUPERSCRIPT)}"


def _scientific(value: float, digits: int) -> tuple[str, int]:
    """Returns the mantissa as text with no trailing zeros, and the power of ten."""
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    return f"{float(mantissa):.{digits}g}", int(exponent)


def number(value: float, digits: int = 3) -> str:
    """Returns the value as a person would write it, to `digits` significant digits or as a whole number.

    >>> number(70000.4), number(0.012345), number(7.11e-9), number(-math.inf)
    ('70,000', '0.0123', '7.11×10⁻⁹', '-∞')
    """
    if not math.isfinite(value):
        return {math.inf: "∞", -math.inf: "-∞"}.get(value, "NaN")
    mantissa, exponent = _scientific(value, digits)
    if not -4 <= exponent < 9:
        return f"{mantissa}×{power(10, exponent)}"
    return f"{value:,.0f}" if exponent >= digits else f"{value:,.{digits}g}"


def percent(fraction: float) -> str:
    """Returns the fraction as a percentage with three significant digits.

    A tiny fraction is never shown as 0%, and one just below 1 is never shown as 100%.

    >>> percent(0.0272), percent(7.11e-11), percent(0.99996), percent(math.inf)
    ('2.72%', '7.1 in 10¹¹', '99.99%', '∞')
    """
    if not math.isfinite(fraction):
        return number(fraction)
    if 0 < abs(fraction) < 1e-6:
        mantissa, exponent = _scientific(fraction, 2)
        return f"{mantissa} in {power(10, -exponent)}"
    if 0.9995 <= fraction < 1 - 1e-12:
        return f"{math.floor(fraction * 1e4) / 100}%"
    return f"{number(100 * fraction)}%"


def counted(count: int, noun: str, plural: str = "") -> str:
    """Returns the count with its noun, as in "1 scale" and "1,024 scales"."""
    if count == 1:
        return f"{count:,} {noun}"
    return f"{count:,} {plural or noun + 's'}"


def share_of(fraction: float, total: int) -> str:
    """Returns a count such as "3 values" below 100 values, and otherwise text such as "2% of the values"."""
    count = round(fraction * total)
    return counted(count, "value") if count < 100 else f"{percent(fraction)} of the values"


def listed(parts: Sequence[str]) -> str:
    """Returns the parts as a list in prose, as in "a, b and c"."""
    return parts[0] if len(parts) == 1 else f"{', '.join(parts[:-1])} and {parts[-1]}"


def shape_text(shape: Sequence[int]) -> str:
    return " × ".join(f"{size:,}" for size in shape) or "scalar"


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def aligned(rows: Iterable[Sequence[str]]) -> list[str]:
    """Returns the rows as indented lines, with their columns lined up."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def html_table(rows: Iterable[Sequence[str]]) -> str:
    html_rows = []
    for row in rows:
        cells = "".join(f'<td style="text-align:left">{escape(cell)}</td>' for cell in row)
        html_rows.append(f"<tr>{cells}</tr>")
    return f'<table style="margin-left:0">{"".join(html_rows)}</table>'


def html_block(inner_html: str, style: str = "") -> str:
    """Returns the HTML in a block whose text a notebook shows as it is."""
    return f'<div class="{" ".join(NO_MATHJAX)}" style="{style}">{inner_html}</div>'


class Displayed:
    """A result that shows as a title over a table, in a terminal and in a notebook."""

    def _title(self) -> str:
        raise NotImplementedError

    def _rows(self) -> Iterable[Sequence[str]]:
        raise NotImplementedError

    def _footnotes(self) -> Iterable[str]:
        return ()

    def __repr__(self) -> str:
        return "\n".join([self._title(), *aligned(self._rows()), *self._footnotes()])

    def _repr_html_(self) -> str:
        footnotes = "".join(
            f'<div style="line-height:1.4">{escape(note)}</div>' for note in self._footnotes()
        )
        return html_block(f"<b>{escape(self._title())}</b>{html_table(self._rows())}{footnotes}")
