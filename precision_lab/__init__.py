"""What does this precision recipe do to my numbers, and why?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .backends import gemm, quantize
from .errors import Unsupported
from .formats import FORMATS, Format, get_format
from .hardware import GPU, GPUS, TensorCore
from .ops.cast import cast
from .ops.delayed import DelayedScaler
from .ops.gemm import Gemm
from .ops.inputs import cast_inputs
from .ops.quantize import Quantized
from .ops.scheme import SCHEMES, Scheme, get_scheme

if TYPE_CHECKING:
    from . import figures, samples, studies
    from .widgets import explore

__all__ = [
    "FORMATS",
    "GPU",
    "GPUS",
    "SCHEMES",
    "DelayedScaler",
    "Format",
    "Gemm",
    "Quantized",
    "Scheme",
    "TensorCore",
    "Unsupported",
    "cast",
    "cast_inputs",
    "explore",
    "figures",
    "gemm",
    "get_format",
    "get_scheme",
    "quantize",
    "samples",
    "studies",
]


def __getattr__(name: str) -> Any:
    """The upper layers load on first use, so that the ops work where plotly and Jupyter are absent."""
    if name == "explore":
        return import_module(".widgets", __name__).explore
    if name in ("figures", "samples", "studies"):
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
