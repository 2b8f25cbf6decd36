"""Loads Transformer Engine, and asks it what this machine can run."""

from functools import cache
from importlib import import_module
from typing import Any

from ...common.errors import Unsupported

INSTALL = "In a clone, `python run.py --te` installs it. docs/reference/backends.md has other ways"
OLD_CUBLAS = (
    "It needs cuBLAS 13.2, and torch came with an older one. Run "
    "`pip install --no-deps 'nvidia-cublas==13.2.*'`, or `python run.py --te` in a clone, and restart Python"
)

# For each kind of scaling: the function that says whether it is available, and what a matrix's rows and
# columns must be multiples of.
KINDS = {
    "delayed": ("is_fp8_available", 8, 16),
    "current": ("is_fp8_available", 8, 16),
    "block": ("is_fp8_block_scaling_available", 8, 16),
    "mxfp8": ("is_mxfp8_available", 32, 32),
    "nvfp4": ("is_nvfp4_available", 16, 16),
}


@cache
def _import() -> Any:
    """Returns `transformer_engine.pytorch`, or the text of the error that importing it raised."""
    try:
        return import_module("transformer_engine.pytorch")
    except Exception as error:  # a partial install raises RuntimeError, AssertionError or OSError
        return f"{type(error).__name__}: {error}"


def load(kind: str) -> Any:
    """Returns `transformer_engine.pytorch`, or raises `Unsupported` if it cannot run this kind of scaling."""
    te = _import()
    if isinstance(te, str):
        way_out = OLD_CUBLAS if "undefined symbol: cublas" in te else INSTALL
        raise Unsupported(f"Transformer Engine does not import ({te}). {way_out}")
    if not all(hasattr(te, name) for name in (KINDS[kind][0], "autocast", "DType")):
        raise Unsupported(f"this Transformer Engine is too old. {INSTALL}")
    available, reason = getattr(te, KINDS[kind][0])(return_reason=True)
    if not available:
        raise Unsupported(f"Transformer Engine says: {reason.rstrip('.')}")
    return te


def require_shape(kind: str, rows: int, columns: int) -> None:
    _, row_step, column_step = KINDS[kind]
    if rows % row_step or columns % column_step:
        padded = rows + -rows % row_step, columns + -columns % column_step
        raise Unsupported(
            f"{kind} scaling cannot take a {rows} × {columns} matrix. Pad it to {padded[0]} × {padded[1]}"
        )
