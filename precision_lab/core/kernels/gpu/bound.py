"""The arithmetic, compiled by Triton over its blocks."""

import triton
import triton.language as tl

from ..maths.bind import bind
from . import primitives

arithmetic = bind(primitives, triton.jit, tl.constexpr)
