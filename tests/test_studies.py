import numpy as np
import pytest
import torch

import precision_lab as lab


@pytest.mark.parametrize("name", [*lab.SCHEMES, "e4m3"])
def test_the_histogram_agrees_with_the_statistics(name):
    x = lab.samples.synthetic("log_uniform", (50, 300))
    x[0, :7] = 0
    q = lab.quantize(x, name)
    counts, top = lab.studies.magnitude_histogram(q), np.log2(q.scheme.format.max)
    assert counts.sum() == x.numel() - 7
    assert counts[counts.index > top].sum() == round(q.stats.clipped_fraction * x.numel())


def test_maps_cover_ragged_edges_and_keep_outliers():
    x = torch.randn(7, 11)
    x[6, 10] = 1024
    q = lab.quantize(x, "fp8")
    errors, cell = lab.studies.block_map(q, "error", cells=(3, 3))
    assert cell == (3, 4)
    assert errors[1, 2] == pytest.approx(float((q.values - x)[3:6, 8:].norm() / x[3:6, 8:].norm()))
    assert lab.studies.block_map(q, "magnitude", cells=(3, 3))[0][2, 2] == 10


def test_the_median_row_sees_what_one_outlier_hides():
    x = torch.randn(101, 64)
    x[0, 0] = 1e7
    row = lab.studies.compare_schemes(x).loc["fp8"]
    assert row.rel_error < 1e-4 and row.median_row_error == 1


def test_thinning_keeps_the_amax():
    x = torch.randn(1000, 100)
    assert lab.studies.thin(x, 50).abs().max() == x.abs().max()


def test_the_samples_have_their_outliers():
    x = lab.samples.llm()["mlp_activation"].float().abs()
    assert x.max() > 10_000 * x.median()


def test_a_product_that_no_gpu_runs_is_refused():
    with pytest.raises(lab.Unsupported, match="no tensor core for fp32"):
        lab.studies.compare_gpus(torch.ones(2, 2), torch.ones(2, 2), inputs="fp32")


def test_a_changed_input_is_refused():
    x = torch.randn(4, 4)
    q = lab.quantize(x, "fp8")
    x.mul_(2)
    with pytest.raises(RuntimeError, match="changed in place"):
        lab.studies.median_row_error(q)
