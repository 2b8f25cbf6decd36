"""The Transformer Engine backend: on a GPU if it is installed, and on the CPU against its real classes."""

import sys
from pathlib import Path

import pytest
import torch
from core.backends.te_checks import (
    PRODUCTS,
    SCHEMES,
    check_delayed,
    check_emulate,
    check_product,
    check_quantize,
)
from harness.processes import require_sources, run_pytest
from stand_ins.cuda_card import cuda_stand_in

import precision_lab as lab
from precision_lab.core.backends.te import library


@pytest.mark.slow
def test_against_the_real_classes():
    require_sources("te")
    run_pytest(Path(__file__).parent / "own_process" / "test_te_real_classes.py")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "check",
    [
        *(lambda scheme=scheme: check_quantize(scheme, "cuda") for scheme in SCHEMES),
        *(lambda inputs=inputs: check_product(inputs, "cuda", 2**-8) for inputs in PRODUCTS),
        lambda: check_delayed("cuda", 2**-8),
        *(
            lambda name=name: check_emulate(name, "cuda", 2**-8)
            for name in ("fp8", "fp8_block", "mxfp8", "nvfp4")
        ),
    ],
)
def test_on_a_gpu(check):
    try:
        check()
    except lab.Unsupported as reason:
        pytest.skip(str(reason))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("RuntimeError('Found empty meta package')", "empty meta package.*run.py --te"),
        (
            "OSError('libtransformer_engine.so: undefined symbol: cublasLtGroupedMatrixLayoutInit_internal')",
            "needs cuBLAS 13.2.*nvidia-cublas==13.2",
        ),
    ],
)
def test_a_failed_import_gives_its_cause_and_the_way_out(error, message, tmp_path, monkeypatch):
    (tmp_path / "transformer_engine.py").write_text(f"raise {error}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(library, "_import", library._import.__wrapped__)
    for name in [name for name in sys.modules if name.startswith("transformer_engine")]:
        monkeypatch.delitem(sys.modules, name)
    with cuda_stand_in(), pytest.raises(lab.Unsupported, match=message):
        lab.quantize(torch.ones(32, 32), "fp8", backend="te")


def test_cpu_tensors_are_refused():
    with pytest.raises(lab.Unsupported, match="need CUDA tensors"):
        lab.quantize(torch.ones(32, 32), "fp8", backend="te")
