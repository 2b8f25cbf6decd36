import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def compiled():
    pytest.importorskip("triton")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = str(Path(__file__).parents[2])  # a GPU machine may have no install
    script = Path(__file__).with_name("compile_for_sm90.py")
    run = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def test_every_kernel_compiles_for_sm90(compiled):
    assert {name for name, _, _ in compiled["kernels"]} == {
        "_cast",
        "_amax",
        "_quantize",
        "_narrow",
        "_product",
        "_measure",
    }
    assert all(".target sm_90" in ptx and cubin_bytes > 0 for _, ptx, cubin_bytes in compiled["kernels"])


def test_one_cast_kernel_serves_every_format_and_rounding(compiled):
    assert compiled["casts"] == 1


def test_no_instruction_rounds_differently_from_the_cpu(compiled):
    for name, ptx, _ in compiled["kernels"]:
        inexact = set(re.findall(r"\b(?:fma\.\S+|div\.full\S*|\S+\.approx\S*|\S+\.ftz\S*)", ptx))
        # floor sees only magnitudes, and the floor of a positive subnormal is 0 either way.
        assert inexact <= {"cvt.rmi.ftz.f32.f32"}, name
