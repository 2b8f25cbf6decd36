"""`quantize` through Transformer Engine's quantizers."""

from collections.abc import Callable
from typing import Any

import torch

from ... import kernels
from ...common.errors import Unsupported
from ...formats import BF16, E4M3, E5M2, FORMATS, UE5M3
from ...kernels.choosing import on_tensors
from ...kernels.layout import BlockScales
from ...ops.casts.cast import cast, require_float_tensor
from ...ops.casts.hadamard import rotate
from ...ops.casts.quantize import Quantized, WriteDetector
from ...ops.casts.scheme import Scheme
from ..device import require_cuda
from .library import load, require_shape

_E2M1_CODES = [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]
_SCALE_MAXES = (None, 256, 448)


def kind_of(scheme: Scheme) -> str:
    """Returns which of Transformer Engine's kinds of scaling this scheme is, or raises `Unsupported`."""
    block, scale = scheme.block, scheme.scale
    if scheme.format == FORMATS["e2m1"] and scheme.scale_format and block in ((1, 16), (16, 16)):
        can_rotate = scheme.hadamard is True and block[0] == 1 and not scheme.row_scaled
        can_round = scheme.rounding in ("nearest_even", "stochastic")
        has_its_scales = scheme.scale_max in _SCALE_MAXES and not scheme.tensor_scale
        if can_round and has_its_scales and (can_rotate or not scheme.hadamard):
            return "nvfp4"
    elif (
        scheme.format in (E4M3, E5M2)
        and scheme.rounding == "nearest_even"
        and scheme.saturate
        and not scheme.hadamard
    ):
        if isinstance(scale, float):
            return "delayed"
        if scale in ("fp32", "pow2") and block in (None, (1, 128), (128, 128)):
            return "block" if block else "current"
        if scale == "e8m0_up" and block in ((1, 32), (32, 32)):
            return "mxfp8"
    raise Unsupported(
        f"Transformer Engine has no quantizer for {scheme}. It has FP8 per tensor, in 1×128 or 128×128 "
        "blocks, mxfp8 and nvfp4, with blocks along the rows, "
        "a Hadamard size of 16, a scale_max of 256 or 448 and no fixed tensor_scale"
    )


def _nvfp4_options(te: Any, scheme: Scheme) -> dict[str, Any]:
    """Returns the NVFP4 options that are on. Leaving out the rest lets a version that lacks them run."""
    options: dict[str, Any] = {}
    if scheme.scale_format == UE5M3:
        options["scale_dtype"] = te.DType.kFloat8UE5M3
    if scheme.four_over_six:
        options |= {"nvfp4_use_4over6": True, "nvfp4_4over6_err_mode": scheme.four_over_six.upper()}
    if scheme.scale_max:
        options["nvfp4_e4m3_max"] = scheme.scale_max
    if scheme.row_scaled:
        options["row_scaled_nvfp4"] = True
    return options


def _quantizer(te: Any, kind: str, scheme: Scheme, rule: kernels.ScaleRule, x: torch.Tensor) -> Any:
    square, power_of_two = bool(scheme.block and scheme.block[0] > 1), scheme.scale == "pow2"
    # The Hadamard transform exists only for the columnwise copy, which is stored transposed.
    usage = {"rowwise": not scheme.hadamard, "columnwise": bool(scheme.hadamard)}
    if kind == "nvfp4":
        rotation = {"with_rht": scheme.hadamard, "with_post_rht_amax": scheme.hadamard}
        stochastic = scheme.rounding == "stochastic"
        return te.NVFP4Quantizer(
            **usage,
            **rotation,
            **_nvfp4_options(te, scheme),
            with_2d_quantization=square,
            stochastic_rounding=stochastic,
        )
    dtype = te.DType.kFloat8E4M3 if scheme.format == E4M3 else te.DType.kFloat8E5M2
    if kind == "mxfp8":
        return te.MXFP8Quantizer(dtype, **usage, with_2d_quantization=square)
    scaling = {"force_pow_2_scales": power_of_two, "amax_epsilon": scheme.amax_epsilon}
    if kind == "block":
        return te.Float8BlockQuantizer(dtype, **usage, **scaling, block_scaling_dim=2 if square else 1)
    if kind == "current":
        return te.Float8CurrentScalingQuantizer(dtype, x.device, **usage, **scaling)
    scale, amax = (x.new_full((1,), value, dtype=torch.float32) for value in (rule.encode_limit, 0))
    return te.Float8Quantizer(scale, amax, dtype, **usage)


def _read_back(
    stored: dict[str, Any], kind: str, scheme: Scheme, rows: int, columns: int
) -> tuple[Any, Any, Any]:
    """Returns elements, decode scales without their padding, and NVFP4's second-level amaxes as a column."""
    if scheme.block is None:
        return stored["data"].view(scheme.format.dtype).float(), stored["fp8_scale_inv"].reshape(1, 1), None
    side = "columnwise" if scheme.hadamard else "rowwise"
    height, width = scheme.block
    data, scales, amaxes = stored[f"{side}_data"], stored[f"{side}_scale_inv"], None
    if kind == "nvfp4":  # two to a byte, the first in the low half
        codes = torch.stack([data & 15, data >> 4], dim=-1).flatten(-2).int()
        elements = scales.new_tensor(_E2M1_CODES, dtype=torch.float32)[codes]
        amaxes = stored[f"amax_{side}"].reshape(-1, 1)
    else:
        elements = data.view(scheme.format.dtype).float()
    if kind == "block":
        scales = scales if height > 1 else scales.T
    elif scheme.scale_format == UE5M3:  # torch has no such dtype
        numbers = scales.new_tensor([UE5M3.decode(code) for code in range(256)], dtype=torch.float32)
        scales = numbers[scales.view(torch.uint8)[::height].int()]
    else:  # a square block repeats its scale for each row
        scale_dtype = torch.float8_e4m3fn if kind == "nvfp4" else torch.float8_e8m0fnu
        scales = scales.view(scale_dtype).float()[::height]
    return elements, scales[: -(-rows // height), : -(-columns // width)], amaxes


def store(
    x: torch.Tensor, scheme: Scheme, rule: kernels.ScaleRule, seed: int | None
) -> tuple[Any, Callable[[], Quantized]]:
    """Returns Transformer Engine's own tensor, and a function that reads back and measures what it holds."""
    x, kind = require_float_tensor(x).detach(), kind_of(scheme)
    require_cuda(x)
    if seed is not None:
        raise Unsupported(
            "Transformer Engine draws from torch's CUDA generator. Use torch.manual_seed, not seed="
        )
    dtypes = (torch.bfloat16,) if scheme.hadamard else (torch.float32, torch.bfloat16, torch.float16)
    if x.dtype not in dtypes:
        raise Unsupported(f"this quantizer does not take {x.dtype}. Use x.bfloat16()")
    matrix = x.reshape(-1, x.shape[-1:].numel())
    with torch.cuda.device_of(x), torch.no_grad():
        te = load(kind)
        if kind == "block" and scheme.scale == "fp32" and torch.cuda.get_device_capability(x.device)[0] >= 10:
            raise Unsupported(
                "on Blackwell, Transformer Engine runs FP8 blocks as MXFP8, whose scales are powers of two. "
                "Use scale='pow2'"
            )
        if scheme.block:
            require_shape(kind, *matrix.shape)
        quantizer = _quantizer(te, kind, scheme, rule, x)
        result = quantizer((matrix.T if scheme.hadamard else matrix).contiguous())

    def measured() -> Quantized:
        elements, scales, amaxes = _read_back(result.get_metadata(), kind, scheme, *matrix.shape)
        outer: Any = 1.0 if amaxes is None else on_tensors.outer_scale(amaxes, rule, scheme.grid)
        element_scales = scales
        for axis, side in enumerate(scheme.block or ()):
            element_scales = element_scales.repeat_interleave(side, axis).narrow(axis, 0, matrix.shape[axis])
        values = (elements.reshape(matrix.shape) * element_scales * outer).reshape(x.shape)
        elements = elements.reshape(x.shape)
        source = cast(rotate(x, False), BF16) if scheme.hadamard else x
        totals = kernels.measure(source, elements, values, scheme.grid)
        chosen = None
        if scheme.chooses_scales_first:
            encodes = on_tensors.two_level_encode(scales, amaxes, rule, scheme.grid)
            chosen = BlockScales(scales, encodes, outers=outer)
        return Quantized(
            scheme, WriteDetector(source), values, scales, None, rule, elements, totals, "te", chosen
        )

    return result, measured
