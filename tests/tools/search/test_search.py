import itertools
import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import precision_lab as lab


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        return x + self.down_proj(self.gate_proj(x).relu_() * self.up_proj(x))


def network():
    """Block 1 is loud, so its errors matter most, though every tensor is quantised equally well."""
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block(), Block(), nn.Dropout(0.1), nn.Linear(32, 10))
    model[1].down_proj.weight.data *= 12
    return model, [(torch.randn(256, 32), torch.randint(10, (256,))) for _ in range(4)]


def loss_fn(output, batch):
    return F.cross_entropy(output, batch[1])


def search(*args, model=None, **settings):
    made, batches = network()
    return lab.search(model or made, batches, *args, **{"loss_fn": loss_fn, "progress": None} | settings)


@pytest.fixture(scope="module")
def result():
    return search(["bf16", "nvfp4"], 0.6, groups=())


def true_kl(plan, among=slice(3, 4)):
    model, batches = network()
    return lab.compare(model, batches[among], {"it": plan}, loss_fn).summary.kl["it"]


def test_a_score_predicts_the_layers_own_kl(result):
    assert len(result.plan) > 1
    for layer in result.plan:
        assert result.scores.forward[layer, "nvfp4"] == pytest.approx(
            true_kl({layer: "nvfp4"}, slice(3)), rel=0.4
        )


@pytest.mark.slow
def test_a_score_predicts_the_layers_own_gradient_error():
    backward_only = lab.recipe("mxfp4", fprop=lab.Product("fp32", "fp32"), name="backward")
    (model, batches), result = network(), search(["fp32", backward_only], 0.5)
    for layer in "0.up_proj", "1.down_proj", "4":
        measured = lab.compare(
            model, batches[:3], {"it": {layer: backward_only}}, loss_fn
        ).summary.grad_error["it"]
        assert result.scores.gradient[layer, "backward"] ** 0.5 == pytest.approx(measured, rel=0.5)


def test_the_plan_is_the_best_of_all_that_meet_the_share():
    result = search(["bf16", "nvfp4"], 0.6, groups=(), gradient_weight=0)
    scores, layers = result.scores, list(result.plan)
    harm, flops = scores.forward.to_dict(), scores.flops.xs("bf16", level="recipe").to_dict()
    feasible = [
        sum(map(harm.get, zip(layers, names, strict=True)))
        for names in itertools.product(["bf16", "nvfp4"], repeat=len(layers))
        if sum(flops[k] for k, name in zip(layers, names, strict=True) if name == "nvfp4")
        >= 0.6 * sum(flops.values())
    ]
    assert sum(map(harm.get, result.plan.items())) == pytest.approx(min(feasible), rel=2e-3)


def test_the_plan_is_verified_on_held_out_data_and_beats_its_rivals(result):
    points = result.points
    assert points.kl[0] == pytest.approx(true_kl(result.plan)) == result.verified["kl"]
    assert points.share[0] >= 0.6 and points.time[1] <= points.time[0] and points.kl[0] < points.kl[1]
    assert set(points.family) == {"chosen", "searched", "first and last", "uniform", "random"}


@pytest.mark.slow
def test_pins_groups_and_hardware():
    with pytest.warns(lab.Notice, match="nvfp4 is left out"):
        result = search(
            ["bf16", "fp8", "nvfp4"],
            0.5,
            pinned={"0": "fp32"},
            groups=[("gate_proj", "up_proj"), ["[12].down_proj"]],
            hardware="h100",
        )
    plan = result.plan
    assert {plan[f"0.{name}_proj"] for name in ("gate", "up", "down")} == {"fp32"}
    assert plan["1.gate_proj"] == plan["1.up_proj"] and plan["1.down_proj"] == plan["2.down_proj"]
    assert plan["4"] == "bf16" and set(plan.values()) == {"fp32", "bf16", "fp8"}  # 10 is no multiple of 16
    assert len(result.units) == 6


@pytest.mark.slow
def test_a_limit_on_quality_is_kept_and_used(result):
    limit = result.points.kl.max() / 4
    chosen = search(["bf16", "mxfp8", "nvfp4"], {"kl": limit}).points.iloc[0]
    assert limit / 3 < chosen.kl <= limit and chosen.time < 0.5


def test_a_model_without_logits_is_judged_by_its_loss_and_left_alone():
    model, calls = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Linear(32, 1)), []
    batches = network()[1]
    before, state = {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state()
    result = lab.search(
        model,
        batches,
        ["mxfp4"],
        {"time": 0.5},
        loss_fn=lambda y, _: y.square().mean(),
        progress=lambda *n: calls.append(n),
    )
    assert result.metric == "loss_gap" and result.plan == {"0": "mxfp4", "2": "bf16"}
    assert all(torch.equal(before[k], v) for k, v in model.state_dict().items())
    assert torch.equal(state, torch.get_rng_state()) and model[0].weight.grad is None
    assert calls == [(n + 1, len(calls)) for n in range(len(calls))]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"budget": 75}, "from 0 to 1"),
        ({"budget": 0.9, "pinned": {"1": "bf16"}}, "out of reach.*67.8%"),
        ({"budget": {"kl": 1e-12}}, "out of reach"),
        ({"candidates": ["bf16"]}, "narrower"),
        ({"groups": [("up_proj", "missing")]}, "'missing'.*matches no linear layer"),
        ({"groups": [("down_proj",)]}, "ties no two"),
        ({"pinned": {"0.gate_proj": "bf16", "0.up_proj": "nvfp4"}}, "No one recipe suits"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(ValueError, match=message):
        search(**settings)


def test_a_budget_out_of_reach_is_refused_before_any_scoring():
    calls = []
    with pytest.raises(ValueError, match="out of reach"):
        search(budget=0.9, pinned={"1": "bf16"}, progress=lambda *done: calls.append(done))
    assert not calls


@pytest.mark.slow
def test_the_view_edits_and_measures_a_plan():
    result = search(["bf16", "nvfp4"], 0.6)
    view = lab.explore(result)
    view.point_clicked(int(result.points.time.idxmin()))
    assert set(view.plan.values()) == {"nvfp4"}
    view.heatmap_clicked(0, 1)
    view.set(layer="4", recipe="bf16")
    assert [k for k, v in view.plan.items() if v == "bf16"] == ["1.gate_proj", "1.up_proj", "4"]
    assert "Press Measure" in view.sentence
    view.measure()
    assert result.points.kl.iloc[-1] == pytest.approx(true_kl(view.plan)) and not view.error
    exec(view.code, names := {})
    assert names["plan"] == view.plan and len(lab.figures.frontier(result).data) == 6


def test_plan_files(tmp_path):
    plan, path = {"*": lab.recipe("fp8", hardware="h100"), "héad": lab.recipe("bf16")}, tmp_path / "plan.json"
    text = lab.save_plan(plan, path).read_text()
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        path.write_bytes(text.replace("\n", "\r\n").replace('"bf16"', '"BF16"').encode(encoding))
        assert lab.load_plan(path) == plan
    path.write_text(plan["*"].to_json())
    assert lab.load_plan(path) == {"*": plan["*"]}
    for bad, message in [
        ('{"version": 1, "plan": {"a": "fp8", "a": "bf16"}}', "twice"),
        (json.dumps({"a": "fp8"}), "version"),
    ]:
        path.write_text(bad)
        with pytest.raises(ValueError, match=message):
            lab.load_plan(path)


def test_a_layer_that_overflows_is_never_chosen():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)))
    model[0].weight.data *= 1e6
    model[1].weight.data /= 1e6
    assert search(["fp32", "fp16"], 0.5, model=model).plan == {
        "0": "fp32",
        "1": "fp32",
        "2": "fp16",
        "3": "fp16",
    }


@pytest.mark.slow
def test_bare_weights_and_stacks_are_planned_and_the_rest_is_shown():
    class Bare(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix, self.experts = nn.Parameter(torch.randn(32, 32)), nn.Parameter(torch.randn(4, 32, 32))
            self.conv, self.head = nn.Conv1d(32, 32, 1), nn.Linear(32, 10)

        def forward(self, x):
            return self.head(self.conv((x @ self.mix + (x @ self.experts).mean(0)).T).T)

    result = search(["mxfp8"], 1, model=(model := nn.Sequential(Bare())))
    assert list(result.plan) == ["0.mix", "0.experts", "0.head"] and "the shape of 0.head" in result.notes[0]
    assert result.coverage == (5 * 32 + 10) / (6 * 32 + 10) and "conv1d (in 0.conv)" in repr(result)
    assert result.scores.weight_values["0.experts", "mxfp8"] == 4 * 32 * 32
    with_convolutions = search(
        [lab.recipe("mxfp8", convolutions=True)], 0.5, model=model, pinned={"0.conv": "bf16"}
    )
    assert with_convolutions.coverage == 1 and with_convolutions.plan["0.conv"].name == "bf16"
    with pytest.raises(ValueError, match=r"cannot single out '0\.experts\.2'"):
        search(["mxfp8"], 0.5, model=model, pinned={"0.experts.2": "bf16"})


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["grouped_mm", "eager"])
def test_the_scores_of_experts_predict_their_effect(implementation):
    from builders import moe

    model, batches = moe.small("mixtral", implementation), [moe.batch(64, seed) for seed in range(4)]
    model.model.layers[1].mlp.experts.down_proj.data *= 4
    result = lab.search(model, batches, ["bf16", "mxfp8"], 0.3, held_out=batches[:1])
    stacks = [f"model.layers.1.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")]
    measured = lab.compare(model, batches, [{stack: "mxfp8"} for stack in stacks]).summary.kl[1:]
    scores = result.scores.xs("mxfp8", level="recipe")
    assert scores.forward[stacks].tolist() == pytest.approx(measured.tolist(), rel=0.3)
    assert scores.gradient.max() < 0.01  # a token that changed its expert would make this huge
    # The first block's errors send tokens to other experts, which does more harm than the loud stack.
    assert result.plan["model.layers.0.self_attn.v_proj"] == "bf16" and 0.8 < result.coverage < 1


def test_an_encoders_padding_does_not_mask_its_decoder():
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=64, d_model=32, d_ff=32, num_layers=1, num_heads=1, decoder_start_token_id=0)
    model, ids = T5ForConditionalGeneration(config).eval(), torch.randint(1, 64, (1, 16))
    padded = {"input_ids": ids, "attention_mask": (torch.arange(16) < 2)[None], "labels": ids}
    kl = [
        lab.compare(model, batch, "mxfp8").summary.kl["mxfp8"]
        for batch in (padded, {"input_ids": ids[:, :2], "labels": ids})
    ]
    assert kl[0] == pytest.approx(kl[1], rel=0.02)


def test_a_cache_search_trades_the_caches_memory_and_leaves_linear_layers_alone():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=4)).eval()
    model.model.layers[2].self_attn.v_proj.weight.data *= 30  # which is not enough to make it the worst
    batches = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (4, 2, 32))]
    cache = lab.recipe("fp32", kv_cache="mxfp4", name="small")
    found = lab.search(model, batches, ["bf16", cache], {"cache_memory": 0.5}, progress=None)
    sites = [f"model.layers.{i}.self_attn.sdpa" for i in range(4)]
    worst = lab.compare(model, batches, {site: {site: cache} for site in sites}).summary.kl.idxmax()
    assert {layer: lab.recipe(chosen).name for layer, chosen in found.plan.items()} == {
        site: "bf16" if site == worst else "small" for site in sites
    }
    assert found.points.cache_memory[0] == pytest.approx((3 * 4.25 + 16) / 64) and "matmul" not in str(found)
    assert "cache's memory" in lab.explore(found).sentence
    with pytest.raises(ValueError, match="time cannot be a budget"):
        lab.search(model, batches, ["bf16", cache], {"time": 0.5})
