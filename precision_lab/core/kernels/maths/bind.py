"""Rebuilds the arithmetic over another set of primitives."""

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from . import accumulation, arithmetic, candidates, elements

MODULES = accumulation, candidates, elements, arithmetic


def bind(
    primitives: ModuleType, jit: Callable[[Any], Any], constant: Callable[[Any], Any] = lambda c: c
) -> Any:
    """Returns a module of the arithmetic's functions, each compiled by `jit` over these primitives."""
    bound = ModuleType(arithmetic.__name__)
    names = vars(bound)
    sources = {module.__name__ for module in MODULES}
    for module in MODULES:
        for name, value in vars(module).items():
            if isinstance(value, FunctionType) and value.__module__ in sources:
                names[name] = jit(FunctionType(value.__code__, names))
            else:
                names[name] = constant(value) if name.isupper() else value
    names.update({name: value for name, value in vars(primitives).items() if not name.startswith("_")})
    return bound
