"""Ops that the tape cannot take at face value: bit tricks, eigenvectors, and products that a flag narrows."""

from collections.abc import Callable
from typing import Any

import torch

from precision_lab.core.common.trees import swap
from precision_lab.core.formats import Format, get_format
from ..thresholds import EIGENVALUE_GAP
from . import aten
from .precision import of_format
from .tape import Op, Ref, Storage, upstream


def as_rounding(
    integers: Storage, target: Ref, values: torch.Tensor, bits_of: dict[Storage, Ref]
) -> tuple[Op, Storage] | None:
    """Returns a rounding op that stands for the bit operations, and the bits that they started from.

    `integers` are being viewed as the floats `target`, which hold `values`. They are a rounding if the values
    end in zero bits, and each is within one such step of the float before. Otherwise this returns None.
    """
    steps = upstream(filter(None, [integers.writer]), 8)
    sources = {ref.storage for op in steps for ref in op.reads if ref.storage in bits_of}
    if len(sources) != 1 or values.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return None
    (bits,) = sources
    source = bits_of[bits]
    is_alike = (source.dtype, source.shape) == (target.dtype, target.shape)
    if bits.initial is None or not is_alike or not len(values):
        return None
    before = bits.initial.view(source.dtype).double()
    format, new_bits = get_format(values.dtype), values.view(bits.dtype)
    zero_bits = 0
    while zero_bits < format.mantissa_bits and not (new_bits & (1 << zero_bits)).any():
        zero_bits += 1
    ratios = (values.double() / before).where(before.isfinite() & (before.abs() >= format.min_normal), 1)
    kept = Format(format.exponent_bits, format.mantissa_bits - zero_bits)
    if not 0 < zero_bits < format.mantissa_bits or not (ratios - 1).abs().max() <= kept.eps:
        return None
    # A replay repeats the real run's relative errors, and so their bias, whatever the trick was.
    last = next((op for op in steps if op.base in aten.BITWISE), next(iter(steps)))
    op = Op(last.name, ratios.mul, [source], {}, [source], [], [target], last.location)
    op.precision, op.only_rounds = of_format(kept), True
    op.stochastic = any(step.base in aten.RANDOM_BITS for step in steps)
    return op, bits


def with_the_same_signs(name: str, function: Callable[..., Any], actual: Any) -> Callable[..., Any] | None:
    """Returns the op, changed so that each vector faces the same way as it did in the call.

    Returns None if the vectors are not unique even up to their signs.
    """
    if name not in ("_linalg_eigh", "_linalg_svd"):
        return None
    values, vectors = actual if name == "_linalg_eigh" else (actual[1], actual[0])
    if not vectors.numel():
        return function
    gaps = values.diff().abs() <= EIGENVALUE_GAP * values.abs().amax(-1, keepdim=True)
    has_spare_vectors = name == "_linalg_svd" and actual[0].shape[-1] != actual[2].shape[-2]
    if vectors.is_complex() or has_spare_vectors or gaps.any():
        return None
    vectors = vectors.detach().clone()

    def aligned(*args: Any, **kwargs: Any) -> Any:
        results = function(*args, **kwargs)
        columns = results[1] if name == "_linalg_eigh" else results[0]
        is_opposite = (columns * vectors).sum(-2, keepdim=True) < 0
        signs = torch.where(is_opposite, -1, 1).to(columns.dtype)
        columns.mul_(signs)
        if name == "_linalg_svd":
            results[2].mul_(signs.mT)
        return results

    return aligned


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
