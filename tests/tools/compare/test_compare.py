import copy
import math
import random

import numpy as np
import pandas as pd
import pytest
import torch
from builders import moe
from conftest import missing
from stand_ins.pretend_gpu import pretend_gpu
from torch import nn
from torch.nn import functional

import precision_lab as lab
from precision_lab.models.scoring.outputs import class_axis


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


@pytest.mark.slow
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


def test_forward_only_on_a_frozen_model_with_perplexity_and_agreement():
    model = moe.small("mixtral").eval().requires_grad_(False)
    batches = [moe.batch(24), moe.batch(8, 1)]
    batches[0]["labels"] = batches[0]["labels"].where(torch.arange(24) > 9, -100)
    with lab.emulate(model, "mxfp4"):
        got = [model(**batch, output_router_logits=True) for batch in batches]
    exact = [model(**batch, output_router_logits=True) for batch in batches]
    targets = torch.cat([batch["labels"][0, 1:] for batch in batches])
    perplexities = [
        float(functional.cross_entropy(torch.cat([y.logits[0, :-1] for y in outputs]), targets).exp())
        for outputs in (got, exact)
    ]
    ours, theirs = (torch.cat([y.logits[0] for y in outputs]).argmax(1) for outputs in (got, exact))
    chosen = [
        torch.cat([r.topk(2).indices for y in outputs for r in y.router_logits]).tolist()
        for outputs in (got, exact)
    ]
    changed = sum(len(set(a) - set(b)) for a, b in zip(*chosen, strict=True)) / (2 * len(chosen[0]))
    comparison = lab.compare(model, batches, ["mxfp4"], gradients=False)
    row = comparison.summary.loc["mxfp4"]
    assert [row.perplexity, row.baseline_perplexity] == pytest.approx(perplexities, rel=1e-5)
    assert (
        row.top1_agreement == pytest.approx(float((ours == theirs).double().mean()))
        and row.top1_agreement < 1
    )
    assert row.routing_change == pytest.approx(changed) and changed > 0 and math.isnan(row.grad_error)
    assert comparison.causes.share.sum() == pytest.approx(2) and "gradient" not in repr(comparison)
    unlabelled = lab.compare(
        model, [{"input_ids": b["input_ids"]} for b in batches], "mxfp4", gradients=False
    )
    assert unlabelled.summary.kl.equals(comparison.summary.kl)


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x * self.draw(self))


@pytest.mark.parametrize(
    "draw",
    [
        lambda _: np.random.rand(),
        lambda _: random.random(),
        lambda layer: layer.numpy_generator.random(),
        lambda layer: torch.rand((), generator=layer.torch_generator),
    ],
)
def test_other_generators_are_held_still(draw, classifier):
    model = Noisy(32, 10)
    model.draw, model.numpy_generator, model.torch_generator = (
        draw,
        np.random.default_rng(),
        torch.Generator(),
    )
    states = random.getstate(), np.random.get_state()[1].tolist()
    assert lab.compare(model, classifier[1], ["fp32"], cross_entropy).summary.grad_error["fp32"] < 1e-6
    assert states == (random.getstate(), np.random.get_state()[1].tolist())


def test_a_model_that_does_not_repeat_is_refused(classifier):
    model, unseen = Noisy(32, 10), np.random.default_rng(0)
    model.draw = lambda _: unseen.random()
    with pytest.raises(ValueError, match="cannot be held still"):
        lab.compare(model, classifier[1], ["fp8"], cross_entropy)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_equals_its_float32_copy_also_where_the_loss_calls_it(dtype):
    def preference(model):
        def loss_fn(output, batch):
            rejected = model(input_ids=batch["input_ids"].flip(1), output_hidden_states=True)
            again = model.lm_head(rejected.hidden_states[-1])
            return -functional.logsigmoid(
                output.logits.log_softmax(-1)[..., 0] - again.log_softmax(-1)[..., 0]
            ).mean()

        return loss_fn

    narrow = moe.small("gpt_oss").to(dtype).eval()
    narrow.lm_head.weight = narrow.model.embed_tokens.weight
    wide, before = copy.deepcopy(narrow).float(), list(narrow.parameters())
    got, expected = (lab.compare(m, [moe.batch()], ["mxfp8", "nvfp4"], preference(m)) for m in (narrow, wide))
    for name in "summary", "layers", "causes":
        pd.testing.assert_frame_equal(getattr(got, name), getattr(expected, name), rtol=1e-3, atol=1e-6)
    assert all(a is b and a.grad is None for a, b in zip(narrow.parameters(), before, strict=True))
    weight = narrow.lm_head.weight
    with pytest.raises(ValueError, match="inside loss_fn"):
        lab.compare(narrow, [moe.batch()], "fp8", lambda y, _: (y.logits @ weight.float()).sum())


@pytest.mark.slow
def test_a_16_bit_model_holds_one_set_of_gradients_and_no_float32_weights():
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(24))).bfloat16()
    size, batches = sum(p.nbytes for p in model.parameters()), [(torch.randn(2, 256), torch.arange(2))] * 2
    for gradients, limit in (True, 3), (False, 0.5):
        with torch.profiler.profile(profile_memory=True) as profile:
            assert (
                len(lab.compare(model, batches, ["mxfp8"], cross_entropy, gradients=gradients).causes) == 48
            )
        events = sorted(
            (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"),
            key=lambda e: e.start_ns(),
        )
        assert 0.05 * size < np.cumsum([e.nbytes() for e in events]).max() < limit * size


def test_a_short_batch_counts_by_its_examples():
    model, x, labels = nn.Linear(32, 10), torch.randn(100, 32), torch.randint(10, (100,))
    x[96:] *= 30
    whole, split = (
        lab.compare(
            model, zip(x.split(size), labels.split(size), strict=True), "mxfp4", cross_entropy
        ).summary
        for size in (100, 32)
    )
    for column in "kl", "loss_change", "top1_agreement", "perplexity":
        assert split[column]["mxfp4"] == pytest.approx(whole[column]["mxfp4"], rel=1e-4)


@pytest.mark.parametrize("own_loss", [False, True])
def test_the_kl_runs_over_the_classes(own_loss):
    class Tagger(nn.Linear):
        def forward(self, x, labels=None):
            logits = super().forward(x).mT  # N, C, T, with as many positions as classes but one
            return (
                logits
                if labels is None
                else {"logits": logits, "loss": functional.cross_entropy(logits, labels)}
            )

    model, x, labels = Tagger(32, 5), torch.randn(4, 6, 32), torch.randint(5, (4, 6))
    with lab.emulate(model, "mxfp4"):
        got = model(x)
    expected = functional.kl_div(got.log_softmax(1), model(x).softmax(1), reduction="sum").item() / 24
    batch, loss_fn = ({"x": x, "labels": labels}, None) if own_loss else ((x, labels), cross_entropy)
    assert lab.compare(model, [batch], "mxfp4", loss_fn).summary.kl["mxfp4"] == pytest.approx(
        expected, rel=1e-3
    )


@pytest.mark.parametrize(
    ("logits", "labels", "axis"),
    [
        ((2, 5, 4, 4), torch.zeros(2, 16, 16, dtype=torch.long), 1),
        ((2, 9, 5), torch.zeros(2, 3, dtype=torch.long), 2),
        ((2, 5), torch.zeros(2), None),
    ],
    ids=["a segmentation", "a transcription", "a regression"],
)
def test_labels_of_another_shape_or_type(logits, labels, axis):
    assert class_axis({"logits": torch.randn(logits)}, {"labels": labels}, None) == axis


def test_a_regression_has_no_kl():
    model, batch = nn.Linear(32, 5), (torch.randn(8, 32), torch.randn(8, 5))
    comparison = lab.compare(model, [batch], "mxfp4", lambda y, batch: functional.mse_loss(y, batch[1]))
    with lab.emulate(model, "mxfp4"):
        got = model(batch[0]).detach()
    exact, row = model(batch[0]).detach(), comparison.summary.loc["mxfp4"]
    assert row[["kl", "top1_agreement", "perplexity"]].isna().all() and "KL" not in repr(comparison)
    assert row.output_error == pytest.approx(float((got - exact).norm() / exact.norm()))
    assert "outputs' error" in comparison.headline("mxfp4")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_that_the_model_writes_to_are_put_back(dtype):
    class Restless(nn.Linear):
        def forward(self, x):
            self.weight.data.mul_(0.5)
            self.bias.data = self.bias.data + 1
            return super().forward(x)

    model = nn.Sequential(nn.Embedding(9, 32, max_norm=1), Restless(32, 10)).to(dtype)
    before, batch = copy.deepcopy(model.state_dict()), (torch.arange(8), torch.arange(8))
    comparison = lab.compare(model, [batch], ["fp32"], cross_entropy)
    assert comparison.summary.grad_error["fp32"] < 1e-6 and len(comparison.causes) == 2
    assert all(torch.equal(before[name], x) for name, x in model.state_dict().items())


def test_the_host_waits_no_more_often_for_a_deeper_model():
    def waits(depth):
        model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(depth))).cuda()
        batches, gpu.waits = [(torch.randn(8, 32).cuda(), torch.arange(8).cuda())], 0
        assert len(lab.compare(model, batches, ["fp8", "nvfp4"], cross_entropy).causes)
        return gpu.waits

    with pretend_gpu() as gpu:
        assert 0 < waits(48) < 1.2 * waits(12)  # a group that checks the estimates may be empty


def test_a_router_that_takes_the_largest_score():
    class Switch(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.experts = nn.Linear(32, 3), nn.ModuleList(nn.Linear(32, 32) for _ in range(3))

        def forward(self, x):
            chosen = self.router(x).max(-1).indices
            return sum(expert(x) * (chosen == i)[..., None] for i, expert in enumerate(self.experts))

    model, x = Switch(), torch.randn(4, 50, 32)
    with lab.emulate(model, "mxfp4"):
        got = model.router(x).argmax(-1)
    changed = float((got != model.router(x).argmax(-1)).double().mean())
    assert 0 < changed == lab.compare(model, [x], "mxfp4", gradients=False).summary.routing_change["mxfp4"]


def test_a_models_plain_attributes_are_left_as_they_were():
    class Counting(nn.Linear):
        def forward(self, x):
            self.calls += 1
            self.seen.append(len(x))
            self.total += x.sum(0)
            self.last = x
            return super().forward(x)

    model = Counting(32, 10)
    model.calls, model.seen, model.total = 0, [], torch.zeros(32)
    comparison = lab.compare(model, [(torch.randn(8, 32), torch.arange(8))], ["fp8"], cross_entropy)
    assert len(comparison.causes)
    assert (model.calls, model.seen, model.total.any(), hasattr(model, "last")) == (0, [], False, False)


def test_a_hook_that_the_model_adds_once_is_not_left_or_added_twice():
    class Hooking(nn.Sequential):
        def forward(self, x):
            if not hasattr(self, "is_hooked"):  # as transformers does to collect hidden states
                self.is_hooked = self[0].register_forward_hook(lambda module, x, y: 2 * y)
            return super().forward(x)

    model, x = Hooking(nn.Linear(32, 10)), torch.randn(8, 32)
    expected = 2 * model[0](x)
    assert lab.compare(model, [(x, torch.arange(8))], ["fp32"], cross_entropy).summary.kl["fp32"] < 1e-9
    assert torch.equal(model(x), expected)
