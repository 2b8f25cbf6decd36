"""Recipes as JSON. A user's function is stored as its name, and never as code."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from ..formats import FORMATS, Format
from ..hardware import GPU, GPUS
from ..ops.casts.custom import Custom
from ..ops.casts.user_function import function_name

UserFunction = Callable[..., Any]
Functions = Mapping[str, UserFunction | Custom] | Iterable[UserFunction | Custom]

TOO_DEEP = "it is nested far too deeply"


class MissingFunction(ValueError):
    """The file is sound, but names a function that was not supplied."""


class Encoder:
    """A converter from recipes to data for JSON. `functions` collects the user's functions that it meets."""

    def __init__(self) -> None:
        self.functions: dict[str, UserFunction] = {}
        self._ambiguous: list[str] = []

    def encode(self, value: Any) -> Any:
        if isinstance(value, Format | GPU) and value == (FORMATS | GPUS).get(value.name):
            return value.name
        if isinstance(value, Custom):
            function = self._named(value.name, value.function)
            return {"type": "Custom", "function": function, "name": value.name, "bits": value.bits}
        if callable(value):
            return self._named(function_name(value), value)
        if is_dataclass(value):
            encoded = {"type": type(value).__name__}
            for field in fields(value):
                setting = getattr(value, field.name)
                # Keyword-only settings are opt-in, and are written only where they are on.
                if not field.kw_only or setting != field.default:
                    encoded[field.name] = self.encode(setting)
            return encoded
        return list(map(self.encode, value)) if isinstance(value, tuple) else value

    def _named(self, name: str, function: UserFunction) -> dict[str, str]:
        first_of_this_name = self.functions.setdefault(name, function)
        if first_of_this_name != function:
            self._ambiguous.append(name)
        return {"type": "function", "name": name}

    def require_names(self) -> None:
        """Raises `ValueError` unless every function that was met has a name of its own."""
        way_out = "Define each with def, under a name of its own, or use lab.Custom(function, name=...)."
        if "<lambda>" in self.functions:
            raise ValueError(f"A function is saved by its name, and a <lambda> has none. {way_out}")
        if self._ambiguous:
            raise ValueError(f"Two different functions are named {self._ambiguous[0]}. {way_out}")


def _name_of(function: UserFunction | Custom) -> str:
    return str(function) if isinstance(function, Custom) else function_name(function)


def functions_by_name(functions: Functions) -> dict[str, UserFunction]:
    """Returns the user's functions by name, whether they came alone, in a list or in a mapping."""
    if callable(functions) or isinstance(functions, Custom):
        functions = [functions]
    if not isinstance(functions, Mapping):
        functions = {_name_of(function): function for function in functions}
    named = {}
    for name, given in functions.items():
        function = given.function if isinstance(given, Custom) else given
        if not callable(function):
            raise ValueError(f"functions must hold functions, and {name!r} is {function!r}.")
        named[name] = function
    return named


def decode(data: Any, classes: Mapping[str, type], functions: Mapping[str, UserFunction]) -> Any:
    """Returns the value that `Encoder.encode` turned into `data`. Only `classes` can be instantiated."""
    if isinstance(data, list):
        return tuple(decode(item, classes, functions) for item in data)
    if not isinstance(data, dict):
        return data
    if data["type"] == "function":
        if data["name"] not in functions:
            raise MissingFunction(
                f"It uses the function {data['name']!r}, and a file holds no code. "
                f"Pass functions={{{data['name']!r}: your_function}}."
            )
        return functions[data["name"]]
    settings = {key: decode(value, classes, functions) for key, value in data.items() if key != "type"}
    return classes[data["type"]](**settings)


def parse_json(text: str | bytes, **options: Any) -> Any:
    """Returns the parsed JSON. Text that is nested too deeply raises `ValueError`, like other bad JSON."""
    try:
        return json.loads(text.encode() if isinstance(text, str) else text, **options)  # bytes may have a BOM
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
