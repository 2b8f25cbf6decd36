import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def compiled():
    pytest.importorskip("triton")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    # A GPU machine may have no install.
    environment["PYTHONPATH"] = os.pathsep.join(map(str, Path(__file__).parents[2:4]))
    script = Path(__file__).with_name("compile_for_sm90.py")
    run = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def needed_by(use, compiled):
    return [compiled["kernels"][key] for key in compiled["uses"][use]]


def test_every_kernel_compiles_for_sm90(compiled):
    kernels = compiled["kernels"].values()
    names = {
        "_cast",
        "_amax",
        "_quantize",
        "_narrow",
        "_product",
        "_measure",
        "_clipping_errors",
        "_nvfp4_scales",
        "measure_operands",
        "cast_operands",
        "_multiply",
    }
    assert {kernel["name"] for kernel in kernels} == names
    assert all(".target sm_90" in kernel["ptx"] and kernel["registers"] for kernel in kernels)


@pytest.mark.parametrize(
    ("use", "most"),
    [
        ("first_figure", 3),  # the ranking measures each row with a kernel of its own
        ("toggles", 12),  # 4 of them only for integers, NF4, "mse" and four-over-six
        ("layers", 15),  # for three recipes, whatever the layers' shapes
        ("experts", 9),
        ("casts", 1),
        ("aligned_blocks", 3),
        ("integers_and_chosen_scales", 5),
    ],
)
def test_first_use_compiles_a_handful_of_kernels(use, most, compiled):
    assert 0 < len(compiled["uses"][use]) <= most


def test_one_kernel_serves_every_product_of_its_kind(compiled):
    names = [kernel["name"] for kernel in needed_by("products", compiled)]
    assert names.count("_narrow") == names.count("_product") == 1


def test_attention_has_one_kernel_for_many_sums_and_one_for_each_width_of_few(compiled):
    of_gemm = set(compiled["uses"]["products"])
    own = [compiled["kernels"][key] for key in set(compiled["uses"]["long_attention"]) - of_gemm]
    assert [kernel["name"] for kernel in own].count("_product") == 3


def test_aligned_tensors_move_in_vectors(compiled):
    """Each thread's whole share: 16 bytes at a time in float32, and 8 in bfloat16."""
    # By kernel: the float32 vectors that a thread reads, and those that it writes.
    vectors = {"_cast": (2, 2), "_amax": (4, 0), "_quantize": (4, 8)}
    for kernel in needed_by("aligned_blocks", compiled) + needed_by("casts", compiled):
        moves = Counter(re.findall(r"\b(?:ld|st)\.global\S*", kernel["ptx"]))
        reads, writes = vectors[kernel["name"]]
        assert min(moves["ld.global.v4.b32"], moves["ld.global.v2.b32"]) >= reads
        assert moves["st.global.v4.b32"] >= writes and moves["st.global.b32"] <= 1  # the scales
        assert not moves["ld.global.b16"] + moves["st.global.b16"]


def test_kernels_fit_in_registers(compiled):
    for kernel in needed_by("aligned_blocks", compiled):
        assert kernel["spilled_bytes"] == 0 and kernel["registers"] <= 128, kernel["name"]
    # Rows of odd lengths, and the tally of a tile that is not finite, may take a few words of the stack.
    assert max(kernel["spilled_bytes"] for kernel in compiled["kernels"].values()) <= 256


def test_programs_move_in_vectors_and_multiply_on_the_tensor_cores(compiled):
    for kernel in needed_by("layers", compiled) + needed_by("experts", compiled):
        assert (
            not re.search(r"\b(?:ld|st)\.global\.b(?:8|16)", kernel["ptx"]) or kernel["name"] == "_multiply"
        )
        assert kernel["registers"] <= 128 or kernel["name"] == "_multiply"
        if kernel["name"] == "_multiply":
            assert (
                "wgmma.mma_async" in kernel["ptx"]
                and "cp.async" in kernel["ptx"]
                and not kernel["spilled_bytes"]
            )


def test_no_instruction_rounds_differently_from_the_cpu(compiled):
    for kernel in compiled["kernels"].values():
        inexact = set(re.findall(r"\b(?:fma\.\S+|div\.full\S*|\S+\.approx\S*|\S+\.ftz\S*)", kernel["ptx"]))
        if kernel["name"] in ("_multiply", "measure_operands"):
            # A product's IEEE sums may be fused, as cuBLAS's are. A Hadamard transform's products are exact.
            inexact -= {"fma.rn.f32"}
        # floor sees only magnitudes, and the floor of a positive subnormal is 0 either way.
        assert inexact <= {"cvt.rmi.ftz.f32.f32"}, kernel["name"]
