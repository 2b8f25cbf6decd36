"""The colours of every figure, and names made fit to show."""

from html import escape

from precision_lab.core.common.display import listed, power

# Okabe and Ito's palette, which colour-blind readers can tell apart. Each colour has one meaning.
CLIPPED, FLUSHED, ROUNDED, SUBNORMAL = "#D55E00", "#CC79A7", "#2A85C2", "#8CCBF0"
INPUT, ACCUMULATION, OUTPUT, SCALE = ROUNDED, "#E69F00", "#009E73", "#009E73"
TEXT, GRID, CLEAR = "#7F7F7F", "rgba(127,127,127,0.2)", "rgba(0,0,0,0)"  # these read on white and on black
CALM, WARM, HOT = "rgba(127,127,127,0.14)", "#F0B35B", "#C23B00"  # from harmless to harmful
# For lines that differ only in their name.
SERIES = [
    ("#2A85C2", "solid"),
    ("#E69F00", "dash"),
    ("#009E73", "dot"),
    ("#CC79A7", "dashdot"),
    ("#D55E00", "longdash"),
]
SMALL = {"size": 12}  # a font


def plain_text(text: object) -> str:
    """Returns a user's text, escaped so that plotly reads it neither as markup nor as a formula."""
    return escape(str(text), quote=False).replace("$", "&#36;")


def shortened(name: str, longest: int) -> str:
    """Returns at most `longest` letters of a name. A longer one is cut from the left, at a dot if any."""
    if len(name) <= longest:
        return name
    end = name[-longest:]
    return f"…{end.partition('.')[2] or end[1:]}"


def some_of(names: list[str], most: int) -> str:
    """Returns the names as a list in prose of at most this many parts, as in "a, b and 3 more"."""
    return listed(names if len(names) <= most else [*names[: most - 1], f"{len(names) - most + 1:,} more"])


def power_of_two(exponent: int) -> str:
    return "1" if exponent == 0 else power(2, exponent)
