"""MMA-Sim's instructions behind one call, for the tests and the benchmark."""

import os
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from torch.nn.functional import pad

os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # it builds an extension with ninja
from mmasim.nv_ptx import MMA, WGMMA, MMABlockScale, TCGen05MMA, TCGen05MMABlockScale

PTX = {"fp16": "f16", "fp32": "f32"}
DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
SMALL = {"e3m2": ml_dtypes.float6_e3m2fn, "e2m3": ml_dtypes.float6_e2m3fn, "e2m1": ml_dtypes.float4_e2m1fn}


def instruction(gpu, formats, accumulate="fp32"):
    a, b, d = (PTX.get(name, name) for name in (*formats, accumulate))
    k = {"tf32": 8, "bf16": 16, "f16": 16}.get(a, 32)
    if gpu == "b200":
        return TCGen05MMA(
            "Blackwell", f"m64n8k{k}.kind::{({8: 'tf32', 16: 'f16', 32: 'f8f6f4'})[k]}.{d}.{a}.{b}"
        )
    if gpu == "h100":
        return WGMMA("Hopper", f"m64n8k{k}.{d}.{a}.{b}")
    if gpu == "rtx":
        kind = ".kind::f8f6f4" if k == 32 else ""
        return MMA("RTX Blackwell", f"m16n8k{k}{kind}.{d}.{a}.{b}.{d}")
    if gpu == "t4":
        return MMA("Turing", f"m16n8k8.{d}.{a}.{b}.{d}")
    arch = {"v100": "Volta", "a100": "Ampere", "ada": "Ada Lovelace"}[gpu]
    return MMA(arch, f"{'m8n8k4' if gpu == 'v100' else f'm16n8k{k}'}.{d}.{a}.{b}.{d}")


def encode(x, format):
    if format in DTYPES:
        return x.to(DTYPES[format])
    return torch.from_numpy(x.numpy().astype(SMALL[format]).view(np.uint8) << 2 * (format == "e2m1"))


def product(gpu, a, b, c, formats, accumulate="fp32"):
    """a @ b + c for operands that are on their formats' grids."""
    op = instruction(gpu, formats, accumulate)
    return op(encode(a, formats[0]), encode(b, formats[1]), encode(c, accumulate)).float()


def block_scaled_product(a, b, c, formats, a_scales, b_scales, length, kind, is_rtx=False):
    """Blackwell's product of elements a and b (both rows × K) with their rows × blocks scales."""
    fp4 = formats == ("e2m1", "e2m1")
    name = f"m128n8k64.kind::mxf4nvf4.block{length}" if fp4 else "m128n8k32.kind::mxf8f6f4.block32"
    types = f"f32.{formats[0]}.{formats[1]}"
    if is_rtx:
        op = MMABlockScale("RTX Blackwell", f"{name.replace('m128', 'm16')}.{types}.f32.u{kind}")
    else:
        op = TCGen05MMABlockScale("Blackwell", f"{name}.{types}.u{kind}")
    short = -a.shape[1] % op.k
    a, b = (encode(pad(x, (0, short)), format) for x, format in zip((a, b), formats, strict=True))
    if fp4:
        a, b = ((x[:, 0::2] << 2) | (x[:, 1::2] >> 2) for x in (a, b))
    a_scales, b_scales = (pad(x, (0, 4), value=1).to(op.s_type) for x in (a_scales, b_scales))
    per_step = op.k // length
    for step, (left, right) in enumerate(zip(a.split(32, 1), b.split(32, 1), strict=True)):
        blocks = slice(step * per_step, (step + 1) * per_step)
        c = op(left, right.T, c, a_scales[:, blocks], b_scales[:, blocks].T)
    return c
