"""A quantiser that a user wrote as a function."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch

from ... import kernels
from ...common.display import number
from ...formats import FP32
from ...kernels.layout import as_matrix
from .cast import require_float_tensor
from .explain import explain_function
from .quantize import Quantized, WriteDetector
from .scheme import Scheme, SchemeLike, get_scheme
from .stats import amax
from .user_function import OUTSIDE_A_RUN, Context, as_result, asks_for, call_on_copies, function_name

PLAIN = get_scheme(FP32)


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Custom(Scheme):
    """A user's function as a scheme. A bare function works too: wrapping it adds a `name` and its `bits`.

    `function(matrix)` returns the dequantised matrix. It gets float32, with the leading axes as rows and a
    product's reduction along the last axis. A parameter named `layer` gets the layer's name, and one named
    `state` a dict that a run keeps for each operand of each layer. `bits` is the storage for one value,
    scales included.

    >>> whole_numbers = Custom(torch.round, bits=8)
    >>> whole_numbers.apply(torch.tensor([0.2, 2.7])).values.tolist()
    [0.0, 3.0]
    """

    function: Callable[..., torch.Tensor] = torch.clone
    name: str = ""
    bits: float | None = None

    def __init__(
        self, function: Callable[..., torch.Tensor], name: str | None = None, bits: float | None = None
    ) -> None:
        if not callable(function):
            raise TypeError(f"function must be callable, not {function!r}.")
        if name is not None and not (isinstance(name, str) and name):
            raise ValueError(f"name must be a string that is not empty, not {name!r}.")
        if bits is not None and (not isinstance(bits, Real) or not 0 < float(bits) <= 32):
            raise ValueError(f"bits must be above 0 and at most 32, not {bits!r}.")
        # Its values are any float32, under a scale that no kernel knows.
        plain_settings = {field.name: getattr(PLAIN, field.name) for field in fields(PLAIN)}
        vars(self).update(plain_settings, scale="function")
        vars(self).update(function=function, name=name or function_name(function), bits=bits)

    @property
    def rule(self) -> kernels.ScaleRule:
        return PLAIN.rule

    @property
    def commutes_with_transpose(self) -> bool:
        return False

    @property
    def bits_per_value(self) -> float:
        """The `bits` that were given, or NaN if none were."""
        return math.nan if self.bits is None else self.bits

    def describe(self) -> str:
        return f"the function {self.name}" + ("" if self.bits is None else f", {number(self.bits)} bits")

    def in_layer(self, layer: str) -> "Custom":
        """Returns the scheme with this name bound to the function's `layer`, for use outside a model."""
        if not asks_for(self.function, "layer"):
            return self
        return Custom(partial(self.function, layer=layer), self.name, self.bits)

    def apply(self, x: torch.Tensor, context: Context = OUTSIDE_A_RUN) -> "CustomQuantized":
        """Returns x quantised by the function, with its statistics."""
        x = require_float_tensor(x).detach()
        matrix = as_matrix(x)
        if x.numel():
            values = as_result(call_on_copies(self.function, self.name, context, matrix), self.name, x.device)
        else:
            values = matrix.float()
        if values.shape != matrix.shape:
            raise ValueError(
                f"{self.name} was given a matrix of shape {tuple(matrix.shape)}, and returned "
                f"{tuple(values.shape)}. Return the dequantised matrix, in the same shape."
            )
        clipping_scheme, values = self._clipping_at_the_top_of(values), values.reshape(x.shape)
        totals = kernels.measure(x, values, values, clipping_scheme.grid) if x.numel() else _NO_TOTALS
        return CustomQuantized(
            clipping_scheme, WriteDetector(x), values, values.new_ones(1, 1), None, self.rule, values, totals
        )

    def _clipping_at_the_top_of(self, values: torch.Tensor) -> "Custom":
        """Returns an equal scheme that counts a value as clipped if it is held at the amax of `values`."""
        largest = amax(values)
        if not math.isfinite(largest):
            largest = amax(values.nan_to_num(0, 0, 0))
        scheme = copy.copy(self)
        vars(scheme)["grid"] = (
            PLAIN.grid._replace(largest=largest, clips_at=largest) if largest else PLAIN.grid
        )
        return scheme

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Custom):
            return False
        return (self.function, self.name, self.bits) == (other.function, other.name, other.bits)

    def __hash__(self) -> int:
        return hash((self.name, self.bits))

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Custom({function_name(self.function)}, name={self.name!r}, bits={self.bits!r})"


_NO_TOTALS = np.zeros(len(kernels.Totals._fields))


class CustomQuantized(Quantized):
    """A tensor quantised by a user's function.

    A function shows only its result, so `elements` are the values and the one scale is 1.
    """

    def explain(self, index: int | tuple[int, ...]) -> Any:
        return explain_function(self, index)

    def _rows(self) -> Iterator[tuple[str, str]]:
        for name, text in self.stats._rows():
            if name == "clipped":
                yield name, f"{text}, counting only those held at the result's largest magnitude"
            elif name != "subnormal":
                yield name, text


SchemeOrFunction = SchemeLike | Callable[..., torch.Tensor]


def as_scheme(given: SchemeOrFunction) -> Scheme:
    """Returns what `get_scheme` does, or a `Custom` for a function."""
    return Custom(given) if callable(given) else get_scheme(given)


def element_bits(scheme: Scheme) -> int | None:
    """Returns the width that a kernel would multiply, or None for a function with no `bits`."""
    if isinstance(scheme, Custom):
        return None if scheme.bits is None else max(math.floor(scheme.bits), 1)
    return scheme.format.bits
