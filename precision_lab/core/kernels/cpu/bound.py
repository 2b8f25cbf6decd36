"""The arithmetic, compiled by Numba over SIMD vectors."""

from ..maths.bind import bind
from . import simd
from .threads import inline

arithmetic = bind(simd, inline)
