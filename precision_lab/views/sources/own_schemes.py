"""The schemes that a user brings to the explorer, each with a label and the code that produces it."""

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from precision_lab.core.formats import FORMATS
from precision_lab.core.ops.casts.custom import Custom, SchemeOrFunction, as_scheme
from precision_lab.core.ops.casts.scheme import SCHEMES, Scheme, scheme_code, scheme_name
from precision_lab.core.ops.casts.user_function import function_name
from ..shared.view import Code
from ..tensor.ranking import GivenSchemes


class Offered(NamedTuple):
    """A scheme that a tab offers, with the code that produces it."""

    scheme: Scheme
    code: str

    @staticmethod
    def spelled_out(given: SchemeOrFunction) -> "Offered":
        scheme = as_scheme(given)
        return Offered(scheme, scheme_code(scheme))


def label_of(scheme: Scheme) -> str:
    if isinstance(scheme, Custom):
        return scheme.name.strip("<>")
    if callable(scheme.scale):
        return function_name(scheme.scale).strip("<>")
    return scheme_name(scheme) or f"your {scheme.format.name}"


def free_label(label: str, scheme: Scheme, taken: Mapping[str, Offered]) -> str:
    """Returns the label, with a number after it if it already names another scheme, such as a preset."""

    def is_taken(candidate: str) -> bool:
        if candidate in taken:
            return taken[candidate].scheme != scheme
        return candidate in {*SCHEMES, *FORMATS} and as_scheme(candidate) != scheme

    candidates = (label if count == 1 else f"{label} ({count})" for count in itertools.count(1))
    return next(candidate for candidate in candidates if not is_taken(candidate))


def own_schemes(given: GivenSchemes) -> dict[str, Offered]:
    """Returns the user's schemes by label. Their code refers to `given` by the name `schemes`."""
    if isinstance(given, Mapping):
        entries = [(str(key), value, f"schemes[{key!r}]") for key, value in given.items()]
    elif isinstance(given, Iterable) and not (isinstance(given, str) or callable(given)):
        entries = [("", value, f"schemes[{at}]") for at, value in enumerate(given)]
    else:
        entries = [("", given, "schemes")]
    offered: dict[str, Offered] = {}
    for label, value, code in entries:
        scheme = as_scheme(value)
        offered[free_label(label or label_of(scheme), scheme, offered)] = Offered(scheme, code)
    return offered


def schemes_code(offered: Mapping[str, Offered]) -> str:
    """Returns the code of these schemes by label. That is a list if each label is a preset's name."""
    if all(each.code == repr(label) for label, each in offered.items()):
        return repr(list(offered))
    return repr({label: Code(each.code) for label, each in offered.items()})
