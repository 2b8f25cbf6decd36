"""The Python that the exports share. Names enter it through `repr` alone, so they stay data."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from .request import Request

IMPORTS = "from fnmatch import fnmatchcase\nfrom functools import partial\n\nimport torch"

_NUMBERED = """def numbered(before, after, choice, numbers):
    return {f"{before}{number}{after}": choice for number in numbers}"""

_CHOOSE = '''def choose(name):
    """A glob covers all inside it. The one with the most literal characters wins, and then the later one."""
    globs = [g for g in PLAN if name == g or fnmatchcase(name, g) or fnmatchcase(name, g + ".*")]
    return PLAN[max(reversed(globs), key=lambda g: len(g) - g.count("*"))] if globs else None


def is_linear(layer):
    return isinstance(layer, torch.nn.Linear) or type(layer).__name__ == "Conv1D"'''

_IN_DTYPE = """def in_dtype(layer, dtype, x):
    with torch.autocast(x.device.type, dtype):
        return type(layer).forward(layer, x).to(x.dtype)"""

_REQUIRE_DTYPE = """def require_dtype(dtype, layer, args):
    if layer.weight.dtype != dtype:  # autocast would quantise the weight without rounding it first
        raise TypeError(f"The recipe needs {dtype} weights: use model.to, or an FSDP policy's param_dtype.")
    return args[0].to(dtype)"""

_PREPARE_PLAIN = """def prepare(model):
    for name, layer in model.named_modules():
        if is_linear(layer) and (choice := choose(name)) in DTYPES:
            layer.forward = partial(in_dtype, layer, DTYPES[choice])
    return model"""

_PREPARE = """def prepare_layer(name, layer):
    choice = choose(name)
    if choice in RECIPES:
        if not isinstance(layer, torch.nn.Linear):  # GPT-2's Conv1D: its weight is transposed from here on
            old, layer = layer, torch.nn.Linear(*layer.weight.shape, device="meta")
            layer.weight = torch.nn.Parameter(old.weight.detach().T.contiguous(), old.weight.requires_grad)
            layer.bias = old.bias
        if type(layer).forward is not torch.nn.Linear.forward:
            raise TypeError(f"{name!r} has a forward of its own, which converting it would drop.")
        layer = convert(layer, RECIPES[choice])"""

_WALK = """    return layer


def prepare(model):
    prepared = {}  # a layer with two names is converted once
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if is_linear(layer):
            if layer not in prepared:
                prepared[layer] = prepare_layer(name, layer)
            if not name:
                return prepared[layer]
            model.set_submodule(name, prepared[layer])
    return model"""


class Code:
    """Source text with the attributes of the object that it makes, so that the importer can check it."""

    def __init__(self, text: str, /, **attributes: Any) -> None:
        vars(self).update(attributes, text=text)

    def __repr__(self) -> str:
        return str(vars(self)["text"])


def member(enum: str, name: str) -> Code:
    return Code(f"{enum}.{name}", name=name)


def _lines(rows: Iterable[str]) -> str:
    return "".join(f"\n{row}," for row in rows).replace("\n", "\n    ") + "\n"


def call(function: str, /, **keywords: Any) -> Code:
    rows = [f"{key}={value!r}" for key, value in keywords.items()]
    return Code(f"{function}({rows[0] if len(rows) == 1 else _lines(rows)})", **keywords)


def table(name: str, rows: Iterable[str]) -> str:
    return f"{name} = {{{_lines(rows)}}}"


def join(*parts: str) -> str:
    return "\n\n\n".join(filter(None, parts)) + "\n"


def _ranges(numbers: list[int]) -> Iterator[str]:
    for _, pairs in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        yield f"*range({run[0]}, {run[-1] + 1})" if len(run) > 4 else ", ".join(map(str, run))


def _plan_rows(request: Request) -> Iterator[str]:
    """Order breaks ties, but two plain names never tie on a layer, so a run of them can be regrouped."""
    for wild, globs in groupby(request.globs, lambda glob: bool(set(glob) & set("*?["))):
        groups: dict[tuple[str, str | None, str], list[int]] = {}
        for glob in globs:
            label = request.globs[glob].label
            if not wild and (parts := re.fullmatch(r"(.*?\.)(0|[1-9][0-9]{0,8})(\..*|)", glob)):
                groups.setdefault((parts[1], parts[3], label), []).append(int(parts[2]))
            else:
                groups[glob, None, label] = []
        for before, after, label in groups if wild else sorted(groups, key=str):
            if len(numbers := groups[before, after, label]) > 1:
                yield f"**numbered({before!r}, {after!r}, {label!r}, [{', '.join(_ranges(numbers))}])"
            else:
                yield f"{before + (f'{numbers[0]}{after}' if numbers else '')!r}: {label!r}"


def preparation(request: Request, convert: str = "") -> list[str]:
    """PLAN, and a `prepare(model)` that applies it. `convert` defines how a layer takes one of RECIPES."""
    rows = list(_plan_rows(request))
    narrow = [choice for choice in request.choices.values() if choice.dtype != "fp32"]
    plain, held = any(not c.scaled for c in narrow), any(c.scaled for c in narrow)
    layer = [
        _PREPARE,
        *["        if choice in DTYPES:"] * held,
        *["            layer.register_forward_pre_hook(partial(require_dtype, DTYPES[choice]))"] * held,
        *["    elif choice in DTYPES:\n        layer.forward = partial(in_dtype, layer, DTYPES[choice])"]
        * plain,
    ]
    dtypes = table("DTYPES", (f"{c.label!r}: {c.recipe.param_dtype.dtype}" for c in narrow))
    return [
        _NUMBERED * any(row.startswith("**") for row in rows),
        table("PLAN", rows) + f"\n{dtypes}" * bool(narrow or not convert),
        _CHOOSE,
        _IN_DTYPE * (plain or not convert),
        _REQUIRE_DTYPE * held,
        convert,
        "\n".join([*layer, _WALK]) if convert else _PREPARE_PLAIN,
    ]
