"""Compiles the Triton kernels for an H100 with the arguments that real calls give them; prints their PTX."""

import json
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import precision_lab as lab
from precision_lab import kernels

triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
)
compiled = {}
real_run = triton.JITFunction.run


def compile_only(kernel, *arguments, **options):
    result = real_run(kernel, *arguments, **{**options, "warmup": True})
    compiled[result.hash] = kernel.__name__, result.asm["ptx"], len(result.asm["cubin"])


triton.JITFunction.run = compile_only
kernels._driver = lambda x, job: kernels._load("gpu." + job)

x = torch.randn(512, 1024)
for name in "e4m3", "bf16":
    for rounding in kernels.ROUNDINGS:
        lab.cast(x, name, rounding)
casts_compiled = len(compiled)
lab.cast(x.double(), "e4m3")
lab.cast(x.bfloat16().T, "e4m3", "stochastic")
for scheme in "fp8", "fp8_rowwise", "mxfp8", "nvfp4", "fp16", lab.Scheme("e4m3", (128, 128)):
    lab.quantize(x, scheme)
lab.quantize(x.bfloat16().T, "mxfp8")
lab.quantize(x[:1, :1], "nvfp4")
lab.gemm(x, x.T, inputs="fp16", accumulate="fp16")
lab.gemm(x, x.T, inputs="bf16", hardware="h100")
lab.gemm(x, x.T, inputs="nvfp4", hardware="b200")
lab.gemm(x, x.T, inputs="fp8_block", hardware="h100")
lab.gemm(x[:1, :1], x[:1, :1], inputs="mxfp8", hardware="b200")
kernels.measure(x, x, x, kernels.E4M3_GRID)
print(json.dumps({"casts": casts_compiled, "kernels": list(compiled.values())}))
