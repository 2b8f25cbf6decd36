"""Float32 products whose kernel rounds the operands, because one of torch's flags allows TF32 or bf16."""

from typing import Any

import torch

from precision_lab.core.common.trees import swap
from precision_lab.core.formats import Format, get_format
from . import aten

BEYOND_FLOAT32 = 2.0**-17  # between the errors of a float32 product and of a TF32 one


def flag_of(base: str, device: torch.device) -> tuple[str, str]:
    """Returns the path, under `torch.backends`, of the settings that this product follows."""
    if base.startswith("convolution"):
        return "cudnn" if device.type == "cuda" else "mkldnn", "conv"
    return "cuda" if device.type == "cuda" else "mkldnn", "matmul"


def narrowed_to(base: str, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Format | None:
    """Returns the format that the kernel rounded a product's operands to, or None.

    A flag only allows that, so the result is compared with float64's.
    """
    is_product = base in aten.PRODUCTS and "scaled" not in base and "grouped" not in base
    if not (is_product or base == "convolution_backward") or args[0].dtype != torch.float32:
        return None
    library, kind = flag_of(base, args[0].device)
    allowed = getattr(getattr(torch.backends, library), kind).fp32_precision
    if allowed in ("none", "ieee"):
        return None
    exact = function(*swap(args, torch.Tensor, torch.Tensor.double), **kwargs)
    got, exact = (next(x for x in y if x is not None) if isinstance(y, tuple) else y for y in (result, exact))
    return get_format(allowed) if (got - exact).norm() > BEYOND_FLOAT32 * exact.norm() else None
