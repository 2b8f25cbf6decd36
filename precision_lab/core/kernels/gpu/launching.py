"""Launching a kernel, with arguments that do not make Triton compile it again.

Triton compiles a kernel again for each pointer type, and for each integer that is 1, is a multiple of 16 or
needs 64 bits. `memory` and `hidden` make those facts run-time values, so that a few kernels serve every call.
"""

from collections.abc import Hashable
from itertools import chain, repeat
from operator import attrgetter, methodcaller, mod
from typing import Any

import torch
import triton
import triton.language as tl

from ..maths.arithmetic import Grid
from .bound import arithmetic
from .primitives import Lanes, bits, from_bits

VECTOR = 4  # float32 elements in the widest load
_DTYPE, _ADDRESS = attrgetter("dtype"), methodcaller("data_ptr")


def launch(kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    """Runs the kernel on its first argument's device.

    Fused multiply-adds are turned off, since they would round differently from the CPU.
    """
    with torch.cuda.device_of(arguments[0]):
        kernel[(programs,)](*arguments, enable_fp_fusion=False, **options)


class Launch:
    """A kernel with its programs and its last arguments, which leaves only tensors and keys to each call.

    Triton would look through all the arguments at each call, to choose among its compiled forms. Only the
    tensors can change that choice here, so the compiled kernel is kept for their dtypes and alignments.
    """

    def __init__(self, kernel: Any, programs: int, *settings: Any, **options: Any) -> None:
        self._kernel, self._grid, self._settings = kernel, (programs, 1, 1), settings
        self._options = {"enable_fp_fusion": False, **options}
        self._compiled: dict[Hashable, Any] = {}

    def __call__(self, *arguments: tuple[Any, ...]) -> None:
        """Runs it on its first tensor's device, given tuples of tensors, None and integers.

        Triton must treat all the values of an integer alike, as it does those from `hidden` and `memory`.
        """
        kinds = tuple(map(type, flat := tuple(chain.from_iterable(arguments))))
        tensors = [x for x, kind in zip(flat, kinds, strict=True) if kind is not int and x is not None]
        misalignments = map(mod, map(_ADDRESS, tensors), repeat(16))
        key = tensors[0].device, kinds, *map(_DTYPE, tensors), *misalignments
        with torch.cuda.device_of(tensors[0]):
            if run := self._compiled.get(key):
                run(*arguments, *self._settings)
            elif compiled := self._kernel[self._grid](*arguments, *self._settings, **self._options):
                self._compiled[key] = compiled[self._grid]  # the interpreter compiles nothing


def hidden(numbers: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns the tuple with each integer encoded as a large odd one, which Triton treats all alike.

    `do_not_specialize` does not reach the members of a tuple. A kernel decodes them with `revealed`.
    """
    return tuple(2 * n + 1 + (1 << 62) if isinstance(n, int) else n for n in numbers)


@triton.jit
def revealed(numbers: Lanes) -> Lanes:
    """Returns what `hidden` was given, with its integers in int64.

    The interpreter leaves floats as Python's.
    """
    return [(n - (1 << 62)) >> 1 if isinstance(n, tl.tensor) and n.dtype == tl.int64 else n for n in numbers]


@triton.jit
def narrowed(grid: Grid, is_float: tl.constexpr) -> Lanes:
    """Returns the grid. With `is_float` its kind and scaling are constants, so no other kind is compiled."""
    if is_float:
        return Grid(*grid[:-2], arithmetic.FLOAT, arithmetic.MULTIPLY)
    else:
        return grid


def is_plain_float(grid: Grid) -> bool:
    return (grid.kind, grid.scaling) == (arithmetic.FLOAT.value, arithmetic.MULTIPLY.value)


def vector_width(*lengths: int) -> int:
    """Returns how many neighbours a thread can move at once, if runs of these lengths must not be crossed."""
    return 1 if any(length % VECTOR for length in lengths) else VECTOR


@triton.jit
def in_vectors(n: Lanes, vector: tl.constexpr) -> Lanes:
    """Returns n rounded down to whole vectors. Where n is whole already, this tells the compiler so."""
    return n // vector * vector


def memory(x: torch.Tensor) -> tuple[Any, int]:
    """Returns a float32 or bfloat16 tensor as `read` and `write` take it: a pointer and an element's size."""
    return triton.reinterpret(x, tl.float32), x.itemsize


@triton.jit
def read(x: Lanes, offsets: Lanes, inside: Lanes) -> Lanes:
    if x[1] == 2:
        halves = tl.load(x[0].to(tl.pointer_type(tl.int16)) + offsets, inside, 0)
        values = from_bits(halves.to(tl.int32) << 16)
    else:
        values = tl.load(x[0] + offsets, inside, 0.0)
    return values


@triton.jit
def write(x: Lanes, offsets: Lanes, values: Lanes, inside: Lanes) -> None:
    """Stores float32 values, which must be exact in x's dtype."""
    if x[1] == 2:
        tl.store(x[0].to(tl.pointer_type(tl.int16)) + offsets, bits(values) >> 16, inside)
    else:
        tl.store(x[0] + offsets, values, inside)
