"""Work that cannot fit in memory is refused before it starts."""

import types

import psutil
import pytest
import torch

import precision_lab as lab


@pytest.mark.parametrize(
    "call",
    [
        lambda x: lab.cast(x, "bf16"),
        lambda x: lab.quantize(x, "nvfp4"),
        lambda x: lab.quantize(x, lab.Scheme("e4m3", hadamard=True)),
        lambda x: lab.cast_inputs([x], "bf16"),
        lambda x: lab.gemm(x[:, :1], x[:1]),
    ],
)
def test_work_too_large_is_refused_with_its_size(call):
    with pytest.raises(MemoryError, match=r"needs about [\d,]{5,}\.\d GB"):
        call(torch.ones(1).expand(10**6, 10**6))


def test_a_model_or_a_shadow_too_large_is_refused(monkeypatch):
    monkeypatch.setattr("precision_lab.core.common.memory.ALWAYS_FITS", 0)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=1000))
    monkeypatch.setattr(psutil, "swap_memory", lambda: types.SimpleNamespace(free=0))
    model, x = torch.nn.Linear(32, 32), torch.ones(32, 32)
    for call in lambda: lab.compare(model, x, "fp8"), lambda: lab.audit(model, x):
        with pytest.raises(MemoryError):
            call()
