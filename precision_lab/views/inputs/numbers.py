"""What casting an input does further on, measured by running a function of the inputs."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from precision_lab.core.common.trees import TreePath, map_tensors
from precision_lab.core.formats import Format, FormatLike, get_format
from precision_lab.core.kernels.mps import in_float64
from precision_lab.core.ops.casts.cast import cast
from precision_lab.core.ops.casts.inputs import cast_inputs
from precision_lab.core.ops.casts.stats import norm, relative

Results = dict[str, torch.Tensor]


class Effect(NamedTuple):
    """How far a cast moves a function's results."""

    error: float  # the relative error of the result that moves most
    result: str  # that result's path, which is empty for a bare tensor


def _call(function: Callable[..., Any], inputs: Any) -> Any:
    """Returns the function's result, given a mapping as keywords and a tuple or a list as arguments.

    A function of one parameter that does not take them in that way is given `inputs` whole.
    """
    args = inputs if isinstance(inputs, tuple | list) else ()
    kwargs = inputs if isinstance(inputs, Mapping) else {}
    if not args and not kwargs:
        return function(inputs)
    try:
        signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except ValueError:  # a built-in has none
        return function(*args, **kwargs)
    if len(signature.parameters) == 1:
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            return function(inputs)
    return function(*args, **kwargs)


def _relative_change(got: torch.Tensor | None, exact: torch.Tensor) -> float:
    if got is None or got.shape != exact.shape:
        return math.inf
    same = (got == exact) | (got.isnan() & exact.isnan())  # a mask's infinity that stays is no error
    error = (got - exact).where(~same, 0).nan_to_num_(math.inf, math.inf, math.inf)
    return relative(norm(error), norm(exact.nan_to_num(0, 0, 0)))


class InputEffects:
    """A measurement of how far a function's results move when its inputs are rounded to a format.

    A rounded input keeps its dtype, so the function computes as before, and only the cast's loss is measured.
    Each call gets its own copy of the inputs and the same random numbers from torch. There is about one
    call for each input and format, without gradients. Its results are its tensors, arrays and floats.
    """

    def __init__(self, function: Callable[..., Any], inputs: Any) -> None:
        self._function, self._inputs = function, inputs
        leaves = cast_inputs(inputs, None).leaves
        self.paths = list(dict.fromkeys(leaf.path for leaf in leaves if leaf.before.is_floating_point))
        self._gpus = list({leaf.device for leaf in leaves if leaf.device.type == "cuda"})
        self._effects: dict[tuple[Format, frozenset[str]], Effect] = {}
        self._exact = self._run(None, ())
        if not self._exact:
            raise ValueError("The function returns no tensor, so the effect of a cast cannot be measured.")
        if self._effect(self._run(None, ())).error:
            raise ValueError(
                "The function gives another result on the same inputs, so the effect of a cast cannot be "
                "told apart. Call model.eval(), or fix its source of randomness."
            )

    def _run(self, format: Format | None, paths: Collection[str]) -> Results:
        """Returns the function's results in float64 by path, with the inputs at `paths` rounded."""

        def rounded(x: torch.Tensor, path: TreePath) -> torch.Tensor:
            if format and x.is_floating_point() and ".".join(path) in paths:
                x = cast(x.detach(), format).to(x.dtype)
            return x.detach().clone()

        results: Results = {}

        def collect(x: Any, path: TreePath) -> Any:
            result = torch.as_tensor(x).detach()
            if result.is_complex():
                result = torch.view_as_real(result)
            results[".".join(path)] = in_float64(result)
            return x

        with torch.no_grad(), torch.random.fork_rng(self._gpus):
            torch.default_generator.manual_seed(0)
            for gpu in self._gpus:
                torch.cuda.default_generators[gpu.index].manual_seed(0)
            returned = _call(self._function, map_tensors(self._inputs, rounded))
        map_tensors(returned, collect, also=(float, np.ndarray, np.number))
        return results

    def _effect(self, results: Results) -> Effect:
        return max(
            Effect(_relative_change(results.get(name), exact), name) for name, exact in self._exact.items()
        )

    def together(self, format: FormatLike, paths: Collection[str]) -> Effect:
        """Returns the effect of casting the inputs at these paths, and no others."""
        if unknown := set(paths) - set(self.paths):
            raise ValueError(f"{min(unknown)!r} is not a floating-point input. Those are: {self.paths}.")
        key = get_format(format), frozenset(paths)
        if key not in self._effects:
            self._effects[key] = self._effect(self._run(*key))
        return self._effects[key]

    def table(self, format: FormatLike) -> pd.DataFrame:
        """Returns the `error` and the `result` that moves most, when each input alone is cast."""
        effects = [self.together(format, [path]) for path in self.paths]
        return pd.DataFrame(effects, index=pd.Index(self.paths, name="path"), columns=list(Effect._fields))
