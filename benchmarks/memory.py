"""Peak extra memory of large ops on the CPU. It reads Linux's counters."""

import re
from pathlib import Path

import torch
from timing import table

import precision_lab as lab


def megabytes(key: str) -> float:
    return int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def main() -> None:
    x, rotated = torch.randn(10_000, 10_000), lab.Scheme("e2m1", (1, 16), "e4m3", hadamard=True)
    half, a = x.half(), x[:2048, :2048].clone()
    cases = {
        "quantize fp8, 100M": (x.nbytes, lambda: lab.quantize(x, "fp8").stats),
        "quantize nvfp4, 100M": (x.nbytes, lambda: lab.quantize(x, "nvfp4").stats),
        "quantize mxfp8 from fp16, 100M": (x.nbytes, lambda: lab.quantize(half, "mxfp8").stats),
        "quantize with Hadamard, 100M": (x.nbytes, lambda: lab.quantize(x.T, rotated).stats),
        "gemm fp8 as h100, 2048³": (
            3 * a.nbytes,
            lambda: lab.gemm(a, a, inputs="fp8", hardware="h100").values,
        ),
    }
    lab.gemm(a[:9], a, inputs=rotated, hardware="b200")  # loads the kernels
    rows = []
    for name, (size, call) in cases.items():
        Path("/proc/self/clear_refs").write_text("5")
        before = megabytes("VmRSS")
        call()
        extra = megabytes("VmHWM") - before
        rows.append([name, f"{extra:,.0f}", f"{extra * 1e6 / size:.2f}×"])
    table("Peak extra memory", ["Op", "MB", "÷ the float32 input (gemm: operands and result)"], rows)


if __name__ == "__main__":
    main()
