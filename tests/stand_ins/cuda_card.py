"""A CUDA card's rules and missing kernels, on the CPU.

torch's Python wrappers and meta checks run. The other rules are those of its ScaledBlas.cpp.
Operands are read from memory by the offsets that cuBLAS documents.
"""

from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from stand_ins.adders import Adder
from stand_ins.attention_kernels import AttentionKernels, attention_stand_in
from stand_ins.operand_kernels import Driver
from torch.nn.functional import ScalingType, SwizzleType
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from precision_lab.core.backends import device
from precision_lab.core.kernels import drivers
from precision_lab.core.ops import matmul

aten, FLAGS = torch.ops.aten, torch.backends.cuda.matmul
E4M3, E5M2, FP4, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
TENSOR, ROW, BY_16, BY_32, BY_128, SQUARE = (
    getattr(ScalingType, name).value
    for name in [
        "TensorWise",
        "RowWise",
        "BlockWise1x16",
        "BlockWise1x32",
        "BlockWise1x128",
        "BlockWise128x128",
    ]
)
LOWEST_EXPONENTS = {E4M3: -6, E5M2: -14, torch.float16: -14}


class Call(NamedTuple):
    op: object
    arguments: dict
    flags: dict


def read_flags():
    names = "allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction"
    return {name: getattr(FLAGS, name) for name in (*names, "allow_fp16_accumulation", "fp32_precision")}


def numbers(x):
    """A row-major matrix in float64. An FP4 byte holds two numbers, the first in its low half."""
    assert x.stride(-1) == 1 and x.stride(-2) * x.itemsize % 16 == 0 and x.data_ptr() % 16 == 0
    if x.dtype != FP4:
        return x.double().numpy()
    pairs = x.view(torch.uint8).numpy().astype(int)
    codes = np.stack([pairs % 16, pairs // 16], -1).reshape(*pairs.shape[:-1], -1)
    exponent, mantissa = codes // 2 % 4, codes % 2
    size = np.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * 2.0 ** (exponent - 1))
    return np.where(codes >= 8, -size, size)


def memory(scale):
    """A kernel gets only a pointer."""
    assert scale.is_contiguous() or scale.T.is_contiguous()
    return scale.as_strided([scale.numel()], [1]).double().numpy()


def rounded_up(n, multiple):
    return -(-n // multiple) * multiple


def swizzled_size(scaling, rows, length):
    return rounded_up(rows, 128) * rounded_up(-(-length // (16 if scaling == BY_16 else 32)), 4)


def block_scales(stored, scaling, rows, length):
    """The scale of each element."""
    row, k = np.ogrid[:rows, :length]
    if scaling == BY_128:
        assert rows % 4 == 0
        return stored[k // 128 * rows + row]
    if scaling == SQUARE:
        return stored[row // 128 * rounded_up(-(-length // 128), 4) + k // 128]
    assert len(stored) == swizzled_size(scaling, rows, length)
    block, tiles_across = k // (16 if scaling == BY_16 else 32), swizzled_size(scaling, 1, length) // 512
    tile = row // 128 * tiles_across + block // 4
    return stored[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4]


def on_meta(op, *args, **kwargs):
    args, kwargs = tree_map_only(
        torch.Tensor,
        lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"),
        (args, kwargs),
    )
    return op(*args, **kwargs)


class StandIn(TorchDispatchMode):
    """Records each matrix kernel with the flags it saw, and supplies those that the CPU lacks."""

    def __init__(self):
        super().__init__()
        self.calls, self.capability, self.adder = [], (9, 0), Adder()
        self.attention, self.triton = AttentionKernels(), Driver()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, kernel = kwargs or {}, getattr(self, op.overloadpacket.__name__.strip("_") + "_kernel", None)
        if kernel is None:
            return op(*args, **kwargs)
        names = [argument.name for argument in op._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        self.calls.append(Call(op, given, read_flags()))
        return kernel(op, given, *args[:2])

    def bmm_kernel(self, op, given, a, b):
        if "out_dtype" not in given:
            return op(a, b, out=given["out"]) if "out" in given else op(a, b)
        assert a.dtype == b.dtype and given["out_dtype"] == torch.float32
        return a.float() @ b.float()

    def mm_kernel(self, op, given, a, b):
        kind = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(a.dtype, FLAGS.fp32_precision)
        if kind not in self.adder.cores or a.dtype == torch.float64:
            return self.bmm_kernel(op, given, a, b)
        lowest = [LOWEST_EXPONENTS.get(a.dtype, -126)] * 2
        total = self.adder(kind, a.double().numpy(), b.T.double().numpy(), lowest=lowest)
        return torch.tensor(total).to(given.get("out_dtype", a.dtype))

    def _scaled(self, given, a, b, scales_a, scales_b, dtypes):
        """a @ bᵀ for float64 arrays, with each level of scales as it lies in memory."""
        scalings, fast = (given["recipe_a"][0], given["recipe_b"][0]), given.get("use_fast_accum", False)
        lowest = [LOWEST_EXPONENTS.get(dtype) for dtype in dtypes]
        if scalings[0] in (TENSOR, ROW):
            return self.adder("fp8", a, b, fast, lowest) * scales_a[0][:, None] * scales_b[0]
        assert not fast
        wide_a, wide_b = (
            block_scales(scales_a[0], scalings[0], *a.shape),
            block_scales(scales_b[0], scalings[1], *b.shape),
        )
        if scalings[0] in (BY_128, SQUARE):
            blocks = [np.s_[:, k : k + 128] for k in range(0, a.shape[1], 128)]
            return sum(
                self.adder("fp8", a[k], b[k], True, lowest) * wide_a[k][:, :1] * wide_b[k][:, 0]
                for k in blocks
            )
        total = self.adder("fp4" if dtypes[0] == FP4 else "mxfp8", a * wide_a, b * wide_b)
        return total * scales_a[1] * scales_b[1] if scalings[0] == BY_16 else total

    def _check_recipe(self, given, a, b):
        scalings, (major, _) = given["recipe_a"], self.capability
        assert self.capability >= (8, 9) and given.get("bias") is None and (a.dtype, b.dtype) != (E5M2, E5M2)
        dtypes = [[scale.dtype for scale in given[side]] for side in ("scale_a", "scale_b")]
        if scalings[0] in (BY_16, BY_32):
            assert major >= 10 and a.dtype == b.dtype and given["recipe_b"] == scalings
            assert (a.dtype, scalings, dtypes[0]) in [
                (E4M3, [BY_32], [E8M0]),
                (FP4, [BY_32], [E8M0]),
                (FP4, [BY_16, TENSOR], [E4M3, torch.float32]),
            ]
            swizzles = [SwizzleType.SWIZZLE_32_4_4.value, SwizzleType.NO_SWIZZLE.value][: len(scalings)]
            assert given["swizzle_a"] == given["swizzle_b"] == swizzles and dtypes[0] == dtypes[1]
            assert given["scale_a"][0].is_contiguous() and given["scale_b"][0].is_contiguous()
        else:
            assert dtypes == [[torch.float32]] * 2
        if scalings[0] in (BY_128, SQUARE):
            assert major == 9 and self.has_cublas_12_9 and a.dtype == b.dtype == E4M3

    @property
    def has_cublas_12_9(self):
        return [int(part) for part in torch.version.cuda.split(".")] >= [12, 9]

    def scaled_mm_v2_kernel(self, op, given, a, b):
        self._check_recipe(given, a, b)
        out, checked = given["out_dtype"], dict(given)
        if given["recipe_a"] == [ROW] and not (self.capability == (9, 0) and self.has_cublas_12_9):
            assert out != torch.float32 and b.dtype == E4M3
        if given["recipe_a"] == [BY_32] and a.dtype == FP4:
            assert self.capability[0] == 10 and out == torch.bfloat16
            # The meta check counts MXFP4's scales by the bytes along K, where the kernel counts values.
            checked["self"] = torch.empty(len(a), 2 * a.shape[1], dtype=E4M3)
            checked["mat2"] = torch.empty(b.shape[1], 2 * len(b), dtype=E4M3).T
        on_meta(op, *checked.values())
        scales = ([memory(scale) for scale in given[side]] for side in ("scale_a", "scale_b"))
        return torch.tensor(self._scaled(given, numbers(a), numbers(b.T), *scales, (a.dtype, b.dtype))).to(
            out
        )


@contextmanager
def cuda_stand_in():
    mode, load = StandIn(), drivers.load
    with (
        mock.patch.object(device, "on_cuda", lambda x: True),
        mock.patch.object(torch.cuda, "get_device_capability", lambda device=None: mode.capability),
        mock.patch.object(torch.version, "cuda", "13.0"),
        mock.patch.object(drivers, "load", lambda name: mode.triton if name in Driver.NAMES else load(name)),
        mock.patch.dict(matmul.FLAG_OWNERS, cpu=FLAGS),
        attention_stand_in(mode.attention),
        mode,
    ):
        yield mode
