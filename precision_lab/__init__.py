"""What does this precision recipe do to my numbers, and why?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .core import samples
from .core.backends.gemm import gemm
from .core.backends.quantize import quantize
from .core.common.errors import Unsupported
from .core.common.files import save_csv
from .core.formats import FORMATS, Format, get_format
from .core.hardware import GPU, GPUS, TensorCore
from .core.ops.attention.attention import attention
from .core.ops.attention.settings import ATTENTIONS, Attention
from .core.ops.casts.cast import cast
from .core.ops.casts.custom import Custom
from .core.ops.casts.delayed import Delayed, DelayedScaler
from .core.ops.casts.inputs import cast_inputs
from .core.ops.casts.quantize import Quantized
from .core.ops.casts.scheme import SCHEMES, Scheme, get_scheme
from .core.ops.default_device import default_device
from .core.ops.products.result import Gemm
from .core.recipes import RECIPES, Notice, Product, Recipe, recipe
from .models.emulation.emulate import Emulation, emulate
from .models.emulation.plan import load_plan, save_plan
from .tools.checkpoints.check import check_checkpoint
from .tools.checkpoints.load import load
from .tools.train.train import train
from .tools.watch.log import Log, read_log
from .tools.watch.start import watch

if TYPE_CHECKING:
    from .tools.audit.accuracy import assert_accurate
    from .tools.audit.audit import audit
    from .tools.compare.compare import compare
    from .tools.export.export import export
    from .tools.export.importing import import_recipe
    from .tools.search.search import search
    from .tools.watch.callback import WatchCallback as WatchCallback
    from .views import figures, studies
    from .views.explore import explore
    from .views.interact.widget import interact
    from .views.number_line.widget import number_line
    from .views.training.widget import training

__all__ = [
    "ATTENTIONS",
    "FORMATS",
    "GPU",
    "GPUS",
    "RECIPES",
    "SCHEMES",
    "Attention",
    "Custom",
    "Delayed",
    "DelayedScaler",
    "Emulation",
    "Format",
    "Gemm",
    "Log",
    "Notice",
    "Product",
    "Quantized",
    "Recipe",
    "Scheme",
    "TensorCore",
    "Unsupported",
    "assert_accurate",
    "attention",
    "audit",
    "cast",
    "cast_inputs",
    "check_checkpoint",
    "compare",
    "default_device",
    "emulate",
    "explore",
    "export",
    "figures",
    "gemm",
    "get_format",
    "get_scheme",
    "import_recipe",
    "interact",
    "load",
    "load_plan",
    "number_line",
    "quantize",
    "read_log",
    "recipe",
    "samples",
    "save_csv",
    "save_plan",
    "search",
    "studies",
    "train",
    "training",
    "watch",
]


_LAZY = {
    "WatchCallback": ".tools.watch.callback",  # not in __all__, since it needs transformers
    "assert_accurate": ".tools.audit.accuracy",
    "audit": ".tools.audit.audit",
    "compare": ".tools.compare.compare",
    "explore": ".views.explore",
    "export": ".tools.export.export",
    "import_recipe": ".tools.export.importing",
    "interact": ".views.interact.widget",
    "number_line": ".views.number_line.widget",
    "search": ".tools.search.search",
    "training": ".views.training.widget",
}


def __getattr__(name: str) -> Any:
    """Returns a name of an upper layer, imported only now so that the ops need no plotly or Jupyter."""
    if home := _LAZY.get(name):
        return getattr(import_module(home, __name__), name)
    if name in ("figures", "studies"):
        return import_module(f".views.{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
