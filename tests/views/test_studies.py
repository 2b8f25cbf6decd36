import numpy as np
import pytest
import torch

import precision_lab as lab
from precision_lab.views.tensor.ranking import leaders, scheme_row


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


@pytest.mark.parametrize("scheme", ["fp8", "e4m3", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("shape", [(700, 1000), (3, 40, 130), (300_000,)])
def test_the_balanced_error_follows_its_definition(scheme, shape):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(shape, generator=generator) * (4 * torch.randn(*shape[:-1], 1, generator=generator)).exp()
    x.view(-1)[7], x.view(-1)[-130:] = 5000, 0
    q = lab.quantize(x, scheme)
    exact, got = (y.double().numpy().reshape(-1, shape[-1]) for y in (x, q.values))
    sizes, errors = np.linalg.norm(exact, axis=1), np.linalg.norm(got - exact, axis=1)
    rows, whole = errors[sizes > 0] / sizes[sizes > 0], np.linalg.norm(errors) / np.linalg.norm(sizes)
    row = scheme_row(q)
    assert row["row_error"] == pytest.approx(np.mean(rows**2) ** 0.5, rel=1e-4)
    assert row["median_row_error"] == pytest.approx(np.sort(rows)[(len(rows) - 1) // 2], rel=1e-4)
    assert row["balanced_error"] == pytest.approx(((np.mean(rows**2) + whole**2) / 2) ** 0.5, rel=1e-4)


def test_the_balanced_error_sees_both_an_outlier_and_the_rest():
    x = lab.samples.llm()["mlp_activation"]
    table = lab.studies.compare_schemes(x, ["mxfp8", "nvfp4", "mxfp4", "e4m3"])
    assert table.balanced_error.is_monotonic_increasing and leaders(table) == ["mxfp8"]
    assert table.rel_error.idxmin() == "nvfp4" and table.median_row_error["e4m3"] < 0.03  # each misses one


@pytest.mark.parametrize("record_amax", [False, True])
def test_the_delayed_study_equals_casting_every_step(record_amax):
    x, scaler = lab.samples.synthetic("heavy_tailed", (40, 50)), lab.DelayedScaler(history=4)
    settings = {"spike_at": 8, "load_at": 3, "record_amax": record_amax}
    table = lab.studies.delayed_scaling(x, lab.DelayedScaler(history=4), 16, **settings)
    for step, row in table.iterrows():
        values = (
            0.02 * lab.samples.synthetic("normal", (40, 50)) if step < 2.5 else x * (32 if step == 8 else 1)
        )
        stats = scaler.copy_in(values, record_amax or step != 2.5).stats
        scaler.update()
        assert row.rel_error == stats.rel_error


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
