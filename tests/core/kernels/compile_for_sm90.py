"""Compiles the Triton kernels for an H100 with the arguments that real calls give them.

It prints, as JSON, each kernel's PTX and resources, and the kernels that each use needs from a cold start.
The CPU driver computes the results, so that every use takes the turns that it would on a GPU.
"""

import json
import re
import subprocess
import sys
from contextlib import redirect_stdout
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
import triton
from stand_ins import operand_kernels
from stand_ins.cuda_card import cuda_stand_in
from torch import nn
from triton.backends.compiler import GPUTarget

import precision_lab as lab
from precision_lab.core import kernels
from precision_lab.core.kernels.gpu import operands, product

triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
)
compiled, needed = {}, set()
real_run = triton.JITFunction.run


def compile_only(kernel, *arguments, **options):
    result = real_run(kernel, *arguments, **{**options, "warmup": True})
    compiled[result.hash] = result
    needed.add(result.hash)


class BothDrivers:
    def __init__(self, _, job):
        self.job = job

    def __getattr__(self, name):
        def run(*arguments, **options):
            getattr(kernels.drivers.load("gpu." + self.job), name)(*arguments, **options)
            return getattr(kernels.drivers.load("cpu." + self.job), name)(*arguments, **options)

        return run


def described(kernel):
    with NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {"name": kernel.name, "ptx": kernel.asm["ptx"], "registers": registers, "spilled_bytes": stack}


def first_figure():
    assert not lab.explore().tensor.error


def toggles():
    """Each choice of each list and row of buttons, in the tabs that compute on the device."""
    explorer = lab.explore({"x": torch.randn(128, 576).bfloat16(), "weight": torch.randn(64, 576)})
    for view in explorer.tensor, explorer.gemm, explorer.delayed:
        view.start()
        assert not view.error
        for control in view.controls.values():
            start = control.value
            for value in getattr(control, "_options_values", ()):
                if not str(value).startswith("synthetic"):  # more float32 matrices, and large ones
                    control.value = value
            control.value = start


class Experts(nn.Module):
    def __init__(self, experts, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(experts, outputs, inputs))

    def forward(self, x):
        ends = torch.linspace(0, len(x), len(self.weight)).int()
        return nn.functional.grouped_mm(x, self.weight.mT, offs=ends)


class Programs:
    """Compiles a program's kernels, whose stand-ins then compute the results."""

    def cast(self, *arguments):
        operands.cast(*arguments)
        operand_kernels.cast(*arguments)

    def multiply(self, *arguments):
        product.multiply(*arguments)
        operand_kernels.multiply(*arguments)


def steps(recipe, make, tokens=(64, 80), dtype=torch.bfloat16):
    """Steps of layers of several shapes, as they run on an H100."""
    with cuda_stand_in() as card:
        card.triton = Programs()
        for sides, count in zip([(576, 192), (128, 1536)], tokens, strict=True):
            with lab.emulate(model := make(*sides).to(dtype), recipe):
                y = model(torch.randn(count, sides[0], dtype=dtype, requires_grad=True))
                y.backward(torch.ones_like(y))


def layers():
    for recipe in "fp8", "fp8_block", "nvfp4":
        steps(recipe, nn.Linear)


def experts():
    steps("fp8_rowwise", lambda *sides: Experts(3 if sides[0] == 576 else 4, *sides), (67, 80))


def odd_programs():
    steps("w4a16", lambda *sides: Experts(3, *sides), (1, 5), torch.float32)
    with cuda_stand_in() as card:
        card.triton = Programs()
        lab.gemm(torch.randn(1, 7), torch.randn(7, 3), inputs=("nvfp4", "fp8"))


def casts():
    for x in torch.randn(64, 48), torch.randn(20, 12).bfloat16().T:
        for name in "e4m3", "bf16":
            for rounding in kernels.ROUNDINGS:
                lab.cast(x, name, rounding)


def products():
    for m, n, k in (32, 32, 128), (1, 1, 1), (17, 40, 100):
        a, b = torch.randn(m, k), torch.randn(k, n)
        lab.gemm(a, b, inputs="fp16", accumulate="fp16")
        lab.gemm(a.bfloat16(), b, inputs="bf16", hardware="h100")
        for inputs, gpu in ("fp8", "ada"), ("fp8_block", "h100"), ("mxfp8", "b200"), ("nvfp4", "b200"):
            lab.gemm(a, b, inputs=inputs, hardware=gpu)


def long_attention():
    for queries, keys in (3, 300), (600, 140):  # few sums, and enough for full tiles
        q, k = torch.randn(queries, 64), torch.randn(keys, 64)
        for inputs, gpu in ("fp8", "h100"), ("fp8_dpa", "h100"), ("mxfp8", "b200"), ("nvfp4", "b200"):
            lab.attention(q, k, k, inputs, hardware=gpu)


def aligned_blocks():
    x = torch.randn(256, 1024)
    for block in None, (1, -1), (-1, 1), (1, 32), (32, 1), (16, 16), (128, 128), (128, 1):
        lab.quantize(x, lab.Scheme("e4m3", block))


def integers_and_chosen_scales():
    x = torch.randn(256, 1024)
    schemes = [
        *("int8", "int4", "nf4", "nvfp4_4over6"),
        lab.Scheme("e2m1", (16, 16), "e4m3", four_over_six="mse"),
        lab.Scheme("e2m1", (1, 16), "ue5m3", row_scaled=True),
        lab.Scheme("int3", (1, 32), "mse", zero_point=True, convention="torchao"),
        lab.Scheme("nf4", (1, 64), "mse"),
        lab.Scheme("e4m3", (1, 32), lambda blocks: blocks.abs().amax(-1) / 448),
    ]
    for scheme in schemes:
        lab.quantize(x, scheme)
        lab.quantize(x.bfloat16(), scheme)
    for name in "int4", "nf4":
        lab.cast(x, name)


def the_rest():
    x = torch.randn(5, 7)
    lab.cast(x.double(), "e4m3")
    lab.quantize(x.T, "mxfp8")
    kernels.measure(x, x, x, kernels.E4M3_GRID)


triton.JITFunction.run = compile_only
kernels.drivers.driver_for = BothDrivers
uses = {}
for use in (
    first_figure,
    toggles,
    layers,
    experts,
    odd_programs,
    casts,
    products,
    long_attention,
    aligned_blocks,
    integers_and_chosen_scales,
    the_rest,
):
    needed.clear()
    with redirect_stdout(sys.stderr):
        use()
    uses[use.__name__] = sorted(needed)
print(json.dumps({"uses": uses, "kernels": {key: described(kernel) for key, kernel in compiled.items()}}))
