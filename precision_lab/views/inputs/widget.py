"""The tab that casts a module's inputs, and shows what that does further on."""

import glob
import math
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from precision_lab.core import samples
from precision_lab.core.common.display import counted, percent
from precision_lab.core.formats import get_format
from precision_lab.core.ops.casts.inputs import CastInputs, cast_inputs
from ..shared.controls import Buttons, checkbox, row
from ..shared.style import some_of
from ..shared.view import Drawing, View, badge
from .figure import inputs_figure
from .numbers import InputEffects

POLICIES = [
    ("cast nothing", "none"),
    ("every float, as FSDP does", "all"),
    ("every float but those kept", "keep"),
]
MAGNIFIED_ABOVE = 4  # times the most that rounding changes one value by
NAMED = 4  # inputs in a sentence


def _names(paths: list[str]) -> str:
    return some_of([path or "the input" for path in paths], NAMED)


def _own_losses(result: CastInputs) -> str:
    cast = [leaf for leaf in result.leaves if leaf.action == "cast"]
    verb = "is" if len(cast) == 1 else "are"
    count = f"{len(cast)} of {counted(len(result.leaves), 'tensor')} {verb} cast"
    if not any(leaf.max_error for leaf in cast):
        return f"{count}, exactly."
    if overflowing := [leaf.path for leaf in cast if math.isinf(leaf.max_error)]:
        count += f", and the format's range is too small for {_names(overflowing)}"
    return f"{count}. The effect on your model is not measured: pass it to explore as function= to see that."


def _effects(effects: InputEffects, format: str, cast: list[str]) -> str:
    """Returns what casting these inputs does to the results, and which of them to keep uncast.

    Every number in the sentence is measured, including the error that is left once those are kept.
    """
    error, result = effects.together(format, cast)
    if not error:
        return f"These casts to {format} change no result."
    target = f"the result “{result}”" if result else "the result"
    change = f"breaks {target}" if math.isinf(error) else f"moves {target} by {percent(error)}"
    story = f"Casting to {format} {change}."
    alone = effects.table(format).error[cast].sort_values(ascending=False)
    magnified = alone.index[alone > MAGNIFIED_ABOVE * get_format(format).eps / 2].tolist()
    if not magnified:
        return f"{story} No single input's rounding is magnified."
    left = effects.together(format, [path for path in cast if path not in magnified]).error
    if not left < error / 2:
        return f"{story} Keeping {_names(magnified)}, where the loss is magnified most, does not repair that."
    outcome = f"no result moves by more than {percent(left)}" if left else "no result moves"
    return f"{story} Keep {_names(magnified)}, whose loss is magnified, and {outcome}."


class InputsView(View):
    """The Input casting tab. With no tree it shows the sample inputs, with `first_layers` as the function."""

    def __init__(self, tree: Any, function: Callable[..., Any] | None) -> None:
        super().__init__()
        self._tree, self._function = tree, function
        self._tree_code, self._function_code = "inputs", "function"

    def build(self) -> list[widgets.Widget]:
        if self._tree is None:
            self._tree, self._tree_code = samples.model_inputs(), "lab.samples.model_inputs()"
            self._function, self._function_code = samples.first_layers, "lab.samples.first_layers"
        floats = [leaf.path for leaf in cast_inputs(self._tree, None).leaves if leaf.before.is_floating_point]
        if not floats:
            raise ValueError("inputs holds no floating-point tensor.")
        self._paths = [path for path in dict.fromkeys(floats) if path]
        self._effects = InputEffects(self._function, self._tree) if self._function else None
        keeps = {f"keep {path}": checkbox(path) for path in self._paths}
        self.controls |= keeps
        policy, format = Buttons("Policy", POLICIES, "all"), Buttons("Cast to", ["bf16", "fp16", "e4m3"])
        return [
            self.row_of(policy=policy, format=format),
            row(widgets.Label("Keep"), *keeps.values()).add_class("plab-scrolling"),
        ]

    def control_changed(self, name: str) -> None:
        if name.startswith("keep "):
            self.controls["policy"].value = "keep"
        elif name == "policy" and self["policy"] != "keep":
            self.set(**{name: False for name in self.controls if name.startswith("keep ")})

    def _pattern(self, path: str) -> str:
        """Returns the entry of `keep` for this input alone. A bare name also matches deeper in the tree."""
        pattern = glob.escape(path)
        kept = [leaf for leaf in cast_inputs(self._tree, None, [pattern]).leaves if leaf.action == "kept"]
        return pattern if len(kept) == 1 else f".{pattern}"

    def draw(self) -> Drawing:
        format = None if self["policy"] == "none" else self["format"]
        keep = [self._pattern(path) for path in self._paths if self[f"keep {path}"]]
        result = cast_inputs(self._tree, format, keep)
        cast = list(dict.fromkeys(leaf.path for leaf in result.leaves if leaf.action == "cast"))
        code = [f"inputs = {self._tree_code}"] if self._tree_code != "inputs" else []
        code += [f"result = lab.cast_inputs(inputs, {format!r}, keep={keep!r})", "print(result)"]
        effects = None
        if format is None or not cast:
            sentence = (
                "Nothing is cast, so nothing is lost, but a module in another dtype may refuse these inputs."
            )
        elif self._effects:
            effects, sentence = self._effects.table(format), _effects(self._effects, format, cast)
            code.append(f"effects = lab.studies.InputEffects({self._function_code}, inputs)")
        else:
            sentence = _own_losses(result)
        arguments = "result" if effects is None else f"result, effects.table({format!r})"
        code.append(f"lab.figures.cast_inputs({arguments}).show()")
        label = badge("emulated", result.leaves[0].device)
        return Drawing(inputs_figure(result, effects), sentence, label, code)
