"""The tab that casts a module's inputs."""

import glob
from typing import Any

import ipywidgets as widgets

from .. import samples
from ..figures.inputs import leaves
from ..ops.inputs import CastInputs, cast_inputs
from .view import Drawing, View, badge, buttons, checkbox, row

POLICIES = [
    ("cast nothing", "none"),
    ("every float, as FSDP does", "all"),
    ("every float but those kept", "keep"),
]


def describe(result: CastInputs) -> str:
    cast = [leaf for leaf in result.leaves if leaf.action == "cast"]
    if not cast:
        return "Nothing is cast, so nothing is lost, but a module in another dtype may refuse these inputs."
    worst = max(cast, key=lambda leaf: leaf.max_error)
    count = f"{len(cast)} of {len(result.leaves)} tensors are cast"
    return (
        f"{count}; {worst.path} moves most, by up to {worst.max_error:.3g}."
        if worst.max_error
        else f"{count}, exactly."
    )


class InputsView(View):
    def __init__(self, tree: Any) -> None:
        super().__init__()
        self._tree, self._tree_code = tree, "inputs" if tree is not None else "lab.samples.model_inputs()"

    def build(self) -> list[widgets.Widget]:
        if self._tree is None:
            self._tree = samples.model_inputs()
        self._paths = [
            leaf.path for leaf in cast_inputs(self._tree, None).leaves if leaf.before.is_floating_point
        ]
        if not self._paths:
            raise ValueError("inputs holds no floating-point tensor.")
        keeps = {f"keep {path}": checkbox(path) for path in self._paths if path}
        c = self.controls = {
            "policy": buttons("Policy", POLICIES, "all"),
            "format": buttons("Cast to", ["bf16", "fp16", "e4m3"], "bf16"),
            **keeps,
        }
        return [row(c["policy"], c["format"]), row(widgets.Label("Keep"), *keeps.values())]

    def control_changed(self, name: str) -> None:
        if name.startswith("keep "):
            self.controls["policy"].value = "keep"
        elif name == "policy" and self["policy"] != "keep":
            self.set(**{name: False for name in self.controls if name.startswith("keep ")})

    def draw(self) -> Drawing:
        format = None if self["policy"] == "none" else self["format"]
        keep = [glob.escape(path) for path in self._paths if path and self[f"keep {path}"]]
        result = cast_inputs(self._tree, format, keep)
        code = (
            f"result = lab.cast_inputs({self._tree_code}, {format!r}, keep={keep!r})\n"
            "print(result)\n"
            "lab.figures.cast_inputs(result).show()"
        )
        return Drawing(leaves(result), describe(result), badge("emulated", result.leaves[0].device), code)
