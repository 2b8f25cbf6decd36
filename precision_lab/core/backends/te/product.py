"""A contraction through the quantizers and the GEMM that Transformer Engine's layers call."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import torch

from ...common.errors import Unsupported
from ...formats import BF16, E5M2, FP32, UE5M3
from ...ops.casts.cast import cast
from ...ops.casts.hadamard import rotate
from ...ops.casts.scheme import Scheme
from ...ops.products.contraction import Computed, Contraction, Factor, round_output
from ..device import require_cuda, split_accumulator
from .library import require_shape
from .quantizers import kind_of, store


def _common_kind(left: Scheme, right: Scheme) -> str:
    """Returns the kind of scaling of both schemes, or raises `Unsupported` if no GEMM takes the pair."""
    # The rotation is applied here, so it may have any size.
    kinds = {kind_of(replace(scheme, hadamard=bool(scheme.hadamard))) for scheme in (left, right)}
    if UE5M3 in (left.scale_format, right.scale_format):
        raise Unsupported("it multiplies UE5M3 scales in a cuDNN kernel, which this backend does not call")
    mixed = len(kinds) > 1 and kinds != {"delayed", "current"}
    both_square = left.block == right.block == (128, 128)
    if mixed or both_square or left.format == right.format == E5M2:
        raise Unsupported(
            f"Transformer Engine has no GEMM for {left} × {right}. Use one kind of scaling for both, "
            "with E5M2 or 128×128 blocks for at most one"
        )
    return min(kinds)


def _stored(factor: Factor) -> tuple[Any, Factor]:
    """Returns Transformer Engine's own tensor, and a factor that reads it back.

    Both factors are stored along K, so the Hadamard transform is applied here.
    """
    x, scheme = factor.tensor, factor.scheme
    if scheme.hadamard:
        x, scheme = cast(rotate(x, False, size=scheme.hadamard_size), BF16), replace(scheme, hadamard=False)
    elif x.dtype not in (torch.bfloat16, torch.float16):
        x = x.float()
    stored, read_back = store(x, scheme, factor.rule, factor.seed)
    return stored, replace(factor, read_back=read_back)


def te_product(contraction: Contraction) -> Computed:
    """Returns the product from Transformer Engine's GEMM, or raises `Unsupported`."""
    a, weight = (factor.tensor for factor in contraction.factors)
    kind = _common_kind(*contraction.schemes)
    for x in a, weight:
        require_cuda(x)
    if contraction.accumulate != FP32 or weight.dim() != 2:
        raise Unsupported("its GEMM accumulates in fp32, and takes a single matrix for b")
    split = split_accumulator(contraction, (True,) if kind == "block" else (False, True))
    require_shape(kind, a.shape[:-1].numel(), a.shape[-1])
    require_shape(kind, *weight.shape[::-1])  # cuBLAS also wants N to be a multiple of 16
    require_shape(kind, *weight.shape)
    (stored_left, left), (stored_right, right) = map(_stored, contraction.factors)
    general_gemm = import_module("transformer_engine.pytorch.cpp_extensions").general_gemm
    run = partial(
        general_gemm, stored_right, stored_left, out_dtype=torch.float32, use_split_accumulator=split
    )
    with torch.cuda.device_of(a):
        total = run()[0].view(contraction.shape)
    if contraction.addend is not None:
        total = total + contraction.addend.float()
    kernel = f"general_gemm under {kind} scaling, {'with' if split else 'without'} the split accumulator"
    measured = replace(contraction, left=left, right=right)
    return Computed("te", kernel, measured, round_output(total, contraction.out), total.detach, run)
