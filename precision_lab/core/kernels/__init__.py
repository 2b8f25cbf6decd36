"""The arithmetic, and its CPU and GPU drivers."""

from .calls import cast, measure, narrow_matmul, quantize, tensor_core_product, tiled_product
from .drivers import driver_name
from .grids import E4M3_GRID, ROUNDINGS, make_grid, scale_grid
from .jobs import Totals, seed_key
from .maths.arithmetic import Grid, ScaleRule

__all__ = [
    "E4M3_GRID",
    "ROUNDINGS",
    "Grid",
    "ScaleRule",
    "Totals",
    "cast",
    "driver_name",
    "make_grid",
    "measure",
    "narrow_matmul",
    "quantize",
    "scale_grid",
    "seed_key",
    "tensor_core_product",
    "tiled_product",
]
