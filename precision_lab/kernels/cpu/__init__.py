"""The CPU driver: Numba loops around the arithmetic."""

from ..bind import bind
from . import simd
from .threads import inline

arithmetic = bind(simd, inline)
