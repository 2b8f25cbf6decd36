"""A long product is cut into pieces, so that it can show progress."""

import pytest
import torch

import precision_lab as lab
from precision_lab.core.kernels import calls


@pytest.mark.parametrize(
    "settings", [{"accumulate": "fp16"}, {"inputs": "mxfp8", "hardware": "b200"}, {"hardware": "a100"}]
)
@pytest.mark.parametrize(
    "shapes", [((300, 64), (64, 40)), ((2, 1, 130, 64), (3, 64, 20)), ((300, 64), (64, 3))]
)
def test_a_long_product_runs_in_pieces_with_the_same_bits(settings, shapes, monkeypatch, capsys):
    a, b = map(torch.randn, shapes)
    whole = lab.gemm(a, b, **settings).values
    monkeypatch.setattr(calls, "PIECE", 1000)
    monkeypatch.setattr("precision_lab.core.common.progress.QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert torch.equal(lab.gemm(a, b, **settings).values, whole)
    runs_whole = b.shape[-1] == 3 and "hardware" in settings
    assert ("gemm" in "".join(capsys.readouterr())) != runs_whole
