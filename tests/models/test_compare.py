import pytest
import torch
from conftest import missing
from plotly.graph_objects import Figure
from torch import nn
from torch.nn import functional

import precision_lab as lab


def cross_entropy(output, batch):
    return functional.cross_entropy(output, batch[1])


@pytest.fixture
def classifier():
    model = nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 10))
    return model, [(torch.randn(16, 32), torch.randint(10, (16,))) for _ in range(3)]


def test_the_metrics_equal_a_plain_calculation(classifier):
    model, batches = classifier
    model.eval()
    rows = []
    for x, labels in batches:
        exact = model(x)
        with lab.emulate(model, "mxfp4"):
            got = model(x)
        losses = [functional.cross_entropy(y, labels) for y in (exact, got)]
        g, h = (
            torch.cat([part.flatten() for part in torch.autograd.grad(loss, model.parameters())])
            for loss in losses
        )
        kl = functional.kl_div(got.log_softmax(1), exact.softmax(1), reduction="batchmean")
        rows.append([losses[1] - losses[0], kl, torch.cosine_similarity(g, h, 0), g @ h / (g @ g) - 1])
    expected, names = (
        torch.stack([torch.stack(row) for row in rows]).detach(),
        ["loss_change", "kl", "grad_cosine", "grad_bias"],
    )
    summary = lab.compare(model, batches, ["mxfp4"], cross_entropy).summary
    assert summary.loc["mxfp4", names].tolist() == pytest.approx(expected.mean(0).tolist(), rel=1e-3)
    assert summary.loc["mxfp4", "kl_sem"] == pytest.approx(float(expected[:, 1].std() / 3**0.5), rel=1e-3)
    assert summary.kl_vs_bf16["bf16"] == 1 < summary.kl_vs_bf16["mxfp4"]


def test_dropout_is_shared_and_nothing_is_disturbed(classifier):
    model, batches = classifier
    state, random = {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state()
    summary = lab.compare(model, iter(batches), ["fp32", "fp8"], cross_entropy).summary
    assert summary.grad_error["fp32"] < 1e-5 and summary.grad_cosine["fp8"] > 0.99
    assert all(torch.equal(state[k], v) for k, v in model.state_dict().items())
    assert torch.equal(random, torch.get_rng_state()) and all(p.grad is None for p in model.parameters())


def test_a_missing_loss_is_named(classifier):
    with pytest.raises(ValueError, match="loss_fn"):
        lab.compare(classifier[0], [torch.ones(2, 32)], ["fp8"])


def test_the_view_finds_a_planted_outlier_and_opens_it(classifier):
    model, batches = classifier
    model[3].weight.data[0, 0] = 1e5
    view = lab.explore(lab.compare(model.bfloat16(), batches, ["fp8_current"], cross_entropy))
    view.set(metric="flushed_fraction")
    assert "weight of 3" in view.sentence and Figure(view.spec).data[0].type == "heatmap"
    view.heatmap_clicked(1, 1)
    assert torch.equal(view.explorer.tensor.quantized.source, model[3].weight.float()) and not view.error


@pytest.mark.parametrize(
    ("name", "layers", "uncovered"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 211, set()),
        ("distilbert/distilgpt2", 25, set()),
        ("google/vit-base-patch16-224", 73, {"conv2d"}),
    ],
)
def test_real_models(name, layers, uncovered):
    import transformers

    vision = "vit" in name
    auto = transformers.AutoModelForImageClassification if vision else transformers.AutoModelForCausalLM
    try:
        model = auto.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        missing(f"{name} cannot be downloaded: {error}")
    if vision:
        batch = {"pixel_values": torch.rand(1, 3, 224, 224), "labels": torch.tensor([1])}
    else:
        ids = transformers.AutoTokenizer.from_pretrained(name)(
            lab.samples.text(), return_tensors="pt"
        ).input_ids
        batch = {"input_ids": ids[:, :32], "labels": ids[:, :32]}
    comparison = lab.compare(model, [batch], ["fp32", "mxfp8", "nvfp4"])
    errors, run = comparison.summary.grad_error, comparison.runs["mxfp8"]
    assert errors["fp32"] < 1e-3 < errors["bf16"] < errors["mxfp8"] < errors["nvfp4"]
    assert run.table().layer.nunique() == layers
    assert {op for _, op in run.uncovered} - {"matmul"} == {"scaled_dot_product_attention", *uncovered}


def test_every_pass_starts_from_the_same_batch_buffers_and_precision():
    class Restless(nn.Linear):
        def forward(self, x):
            self.calls = self.calls + 1
            return (super().forward(x.mul_(2)) * self.calls).square().mean()

    model = Restless(32, 8)
    model.register_buffer("calls", torch.ones(()))
    with torch.autocast("cpu"):
        errors = lab.compare(model, [torch.randn(4, 32)], ["fp32"]).summary.grad_error
    assert errors["fp32"] < 1e-6 < errors["bf16"] and model.calls == 1
    with pytest.raises(ValueError, match="one plan"):
        lab.compare(model, [torch.randn(4, 32)], {"*": "fp8"})
