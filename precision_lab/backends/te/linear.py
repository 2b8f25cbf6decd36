"""`gemm` through the forward pass of Transformer Engine's linear layer: a is its input and bᵀ its weight."""

from functools import lru_cache
from importlib import import_module
from typing import Any

import torch

from ...common.errors import Unsupported
from ...formats import E4M3, FP32
from ...ops.gemm import Gemm, round_output
from ...ops.problem import Problem
from ...ops.scheme import Scheme
from ..device import require_cuda, split_accumulator
from .library import load, require_shape
from .quantizers import kind_of, te_quantize


def _common_kind(left: Scheme, right: Scheme) -> str:
    kind, rows = kind_of(left), [scheme.block[0] if scheme.block else 1 for scheme in (left, right)]
    fits = kind == kind_of(right) and (kind == "delayed" or left.scale == right.scale)
    fits &= min(rows) == 1 if kind == "block" else rows[0] == 1
    for scheme in left, right:
        fits &= (
            (kind == "nvfp4" or scheme.format == E4M3)
            and scheme.rounding == "nearest_even"
            and not scheme.hadamard
        )
    if not fits:
        raise Unsupported(
            f"no recipe's forward pass multiplies {left} × {right}. Use the same one of fp8, fp8_block, "
            "mxfp8, nvfp4 or E4M3 delayed scaling for both; b may have square blocks"
        )
    return kind


def _recipe(kind: str, left: Scheme, right: Scheme, split: bool) -> Any:
    recipes = import_module("transformer_engine.common.recipe")
    x_dim, w_dim = (1 + bool(scheme.block and scheme.block[0] > 1) for scheme in (left, right))
    if kind == "delayed":  # the history stays with the caller's scalers
        return recipes.DelayedScaling(amax_history_len=1, reduce_amax=False)
    if kind == "mxfp8":
        return recipes.MXFP8BlockScaling(enable_2d_quantization=w_dim == 2)
    if kind == "nvfp4":
        # The transform belongs to the backward pass, and the environment could set the others.
        plain = {"row_scaled_activation": False, "nvfp4_4over6": "none"}
        return recipes.NVFP4BlockScaling(disable_rht=True, disable_2d_quantization=w_dim == 1, **plain)
    power_of_two = left.scale == "pow2"
    if kind == "block":
        dims = {"x_block_scaling_dim": x_dim, "w_block_scaling_dim": w_dim}
        recipe = recipes.Float8BlockScaling(use_f32_scales=not power_of_two, **dims)
    else:
        fprop = recipes.MMParams(use_split_accumulator=split)
        recipe = recipes.Float8CurrentScaling(use_power_2_scales=power_of_two, fp8_gemm_fprop=fprop)
    if recipe.fp8_quant_fwd_inp.power_2_scale != power_of_two:
        raise Unsupported(f"this Transformer Engine ignores a request for scale={left.scale!r}. Install 2.21")
    return recipe


@lru_cache(maxsize=2)
@torch.inference_mode(False)
def _layer(te: Any, kind: str, k: int, n: int, device: torch.device) -> Any:
    """Layers are reused, because Transformer Engine keeps each one's delayed-scaling buffers for good.

    A float32 layer returns the accumulator unrounded.
    """
    return te.Linear(k, n, bias=False, params_dtype=torch.float32, device=device, init_method=lambda _: None)


def te_gemm(problem: Problem) -> Gemm:
    a, weight, kind = problem.a, problem.b.mT, _common_kind(*problem.schemes)
    for x in a, weight:
        require_cuda(x)
    if problem.accumulate != FP32 or weight.dim() != 2:
        raise Unsupported("its linear layer accumulates in fp32, and takes a single matrix for b")
    split = split_accumulator(problem, {"current": (False, True), "block": (True,)}.get(kind, (False,)))
    with torch.cuda.device_of(a):
        te = load(kind)
    require_shape(kind, a.shape[:-1].numel(), a.shape[-1])
    require_shape(kind, *weight.shape[::-1])  # cuBLAS also wants N to be a multiple of 16
    require_shape(kind, *weight.shape)
    recipe, x = _recipe(kind, *problem.schemes, split), a.float().contiguous()
    layer = _layer(te, kind, *problem.b.shape, a.device)

    def product() -> torch.Tensor:
        # Without gradients, leaving `te.autocast` updates no scale, here or in the caller's own layers.
        with (
            torch.cuda.device_of(a),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cuda", enabled=False),
            te.autocast(recipe=recipe),
        ):
            layer.weight.copy_(weight)
            if kind == "delayed":
                layer.init_fp8_metadata()
                state = layer.fp8_meta["scaling_fwd"]  # its columns are the input, the weight and the output
                state.scale[:2] = torch.tensor([rule.encode_limit for rule in problem.rules])
                state.amax_history.zero_()
            return layer(x)

    total = product()
    if kind == "delayed":
        problem.amaxes = layer.fp8_meta["scaling_fwd"].amax_history[0, :2].tolist()
    if problem.c is not None:
        total = total + problem.c.float()
    problem.quantizer = te_quantize
    kernel = f"te.Linear under {type(recipe).__name__}, with{'' if split else 'out'} the split accumulator"
    return Gemm("te", kernel, problem, round_output(total, problem.out), total.detach, product)
