"""Attention and the KV cache under a recipe."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import precision_lab as lab
from precision_lab.core.ops.attention import arguments

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
TOKENS = torch.randint(3, 64, (2, 24), generator=torch.Generator().manual_seed(0))


def hidden_by_position(q):
    return torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool, device=q.device).triu(1)


def fused(q, k, v, bias, dropout):
    mask = bias.masked_fill(hidden_by_position(q), -torch.inf)
    return functional.scaled_dot_product_attention(q, k, v, mask, dropout)


def with_matmul(q, k, v, bias, dropout):
    scores = (q @ k.mT / 4 + bias).masked_fill(hidden_by_position(q), -torch.inf)
    return functional.dropout(scores.softmax(-1), dropout) @ v


def in_place(q, k, v, bias, dropout):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).transpose(1, 2)).view(*q.shape[:3], -1)
    scores *= 0.25
    scores += bias
    scores[..., hidden_by_position(q)] = -torch.inf
    scores = scores - scores.max(-1, keepdim=True).values.detach()
    weights = functional.dropout(functional.softmax(scores, dim=-1, dtype=torch.float32).to(v), dropout)
    return torch.bmm(weights.flatten(0, 1), v.flatten(0, 1)).view(q.shape)


def with_einsum(q, k, v, bias, dropout):
    scores = torch.einsum("bhkd,bhqd->bhqk", k, q).contiguous() / 4 + bias
    weights = torch.softmax(scores.masked_fill(hidden_by_position(q), -torch.inf), 3)
    return torch.einsum("bhkd,bhqk->bhqd", v, functional.dropout(weights, dropout))


def with_baddbmm(q, k, v, bias, dropout):
    mask = bias.masked_fill(hidden_by_position(q), -torch.inf).repeat(len(q), 1, 1)
    scores = torch.baddbmm(mask, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.25)
    return (functional.dropout(scores.softmax(-1), dropout) @ v.flatten(0, 1)).view(q.shape)


SPELLINGS = [fused, with_matmul, in_place, with_einsum, with_baddbmm]


class Attend(nn.Module):
    def __init__(self, spelling=fused, dropout=0.0, length=150, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.gains, self.bias = nn.Parameter(torch.ones(3)), nn.Parameter(torch.randn(2 * length * length))
        self.spelling, self.dropout, self.reentrant = spelling, dropout, reentrant

    def attend(self, x):
        q, k, v = (part * gain for part, gain in zip(x, self.gains, strict=True))
        return self.spelling(q, k, v, self.bias.view(2, x.shape[-2], -1), self.dropout)

    def forward(self, x):
        return (
            self.attend(x)
            if self.reentrant is None
            else checkpoint(self.attend, x, use_reentrant=self.reentrant)
        )


X = torch.randn(3, 2, 2, 150, 16, generator=torch.Generator().manual_seed(1))
DY = torch.randn(2, 2, 150, 16, generator=torch.Generator().manual_seed(2))


def step(model, run=None):
    """The output, and the gradients of Q, K, V and the bias."""
    x = X.clone().requires_grad_()
    model.zero_grad()
    torch.manual_seed(3)
    with run or torch.enable_grad():
        y = model(x)
    y.backward(DY)
    return [y.detach(), *x.grad, model.bias.grad.clone()]


def assert_near(got, expected, tolerance):
    for a, b in zip(got, expected, strict=True):
        assert (a - b).norm() <= tolerance * b.norm()


def only_attention(attention=None, **settings):
    return lab.recipe("fp32", attention=attention, **settings)


@pytest.fixture(autouse=True)
def _small_bands(monkeypatch):
    monkeypatch.setattr(arguments, "CPU_BAND", 10_000)


@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_with_no_cast_every_spelling_is_torchs(spelling, dropout):
    model = Attend(spelling, dropout)
    run = lab.emulate(model, only_attention("fp32"))
    assert_near(step(model, run), step(model), 1e-5)
    assert run.coverage == 1 and run.flops().flops.sum() == 4 * 4 * 150 * 150 * 16


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"attention": "fp8"},
        {"attention": "fp8_flash", "hardware": "h100"},
        {"attention": "mxfp8"},
        {"attention": lab.Attention("fp8", k="int4", smooth_k=True)},
        {"kv_cache": ("int4", "e4m3")},
    ],
)
@pytest.mark.parametrize("spelling", SPELLINGS[1:])
def test_hand_written_attention_is_the_fused_one(spelling, settings):
    recipe = lab.recipe("bf16" if "hardware" in settings else "fp32", **settings)
    fused_model, model = Attend(), Attend(spelling)
    expected = step(fused_model, lab.emulate(fused_model, recipe))
    got, plain = step(model, lab.emulate(model, recipe)), step(model)
    for ours, theirs, exact in zip(got, expected, plain, strict=True):
        assert (ours - theirs).norm() < (
            exact - theirs
        ).norm() / 4  # only ties and dQ's share of K's mean differ


def test_the_forward_pass_is_the_ops():
    class Causal(nn.Module):
        def forward(self, q, k, v):
            return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    model, (q, k, v) = Causal(), (X[0], X[1, :, :1], X[2, :, :1])
    how = lab.Attention("fp8", promote_every=128)
    with lab.emulate(model, lab.recipe("fp8_current", attention=how, hardware="h100")) as run:
        y = model(q, k, v)
    assert torch.equal(y, lab.attention(q, k, v, how, True, "h100").values)
    assert run.table().set_index("tensor")["count"].to_dict() == {"q": 9600, "k": 4800, "v": 4800, "p": 90000}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("spelling", [fused, in_place])
@pytest.mark.parametrize(
    "recipe", [lab.recipe("fp8", attention="fp8"), only_attention(lab.Scheme("e4m3", rounding="stochastic"))]
)
def test_checkpointing_changes_nothing(recipe, spelling, reentrant):
    models = Attend(spelling, 0.2), Attend(spelling, 0.2, reentrant=reentrant)
    runs = [lab.emulate(model, recipe) for model in models]
    for _ in range(2):
        assert all(map(torch.equal, *map(step, models, runs)))
    assert runs[0].table().equals(runs[1].table()) and runs[0].state_dict() == runs[1].state_dict()


def test_delayed_scales_start_at_1_and_survive_a_resume():
    model, recipe = Attend(), lab.recipe("fp8", attention="fp8")
    run = lab.emulate(model, lab.Recipe.from_json(recipe.to_json()))
    step(model, run)
    assert set(run.table().scale) == {1}
    scalers = run.state_dict()["scalers"]["sdpa"]
    assert set(scalers) == {"qkv", "p", "out", "do", "ds", "dqkv"}
    assert scalers["qkv"]["encode_scale"] == pytest.approx(448 / X.abs().max().item())
    assert scalers["do"]["encode_scale"] == pytest.approx(57344 / DY.abs().max().item())
    resumed = lab.emulate(model, recipe)
    resumed.load_state_dict(run.state_dict())
    assert all(map(torch.equal, step(model, run), step(model, resumed)))


def test_a_product_with_no_softmax_is_left_out():
    model = Attend(lambda q, k, v, *rest: (q @ k.mT).relu() @ v + fused(q, k, v, *rest))
    with lab.emulate(model, only_attention("fp8")) as run:
        model(X)
    assert run.coverage == 0.5 and run.uncovered == [("", "matmul")]


def test_torchs_own_transformer_is_covered():
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True).eval()
    x = X[0, 0].repeat(1, 1, 2)
    with torch.no_grad(), lab.emulate(layer, only_attention("fp32")) as run:
        y, (_, weights) = layer(x), layer.self_attn(x, x, x)
    assert run.coverage == 1 and weights.shape == (2, 150, 150)
    torch.testing.assert_close(y, layer(x))


def tiny(architecture="Llama", implementation="sdpa", **settings):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = getattr(transformers, f"{architecture}Config")(**SIZES | settings, initializer_range=0.15)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation).eval()


@pytest.mark.parametrize(
    ("architecture", "implementation", "settings"),
    [
        ("Llama", "sdpa", {}),
        ("Llama", "eager", {}),
        ("Gemma2", "eager", {"head_dim": 16, "sliding_window": 8, "attn_logit_softcapping": 2.0}),
        ("GptOss", "eager", {"head_dim": 16, "num_local_experts": 4, "sliding_window": 8}),
        ("GPT2", "eager", {"reorder_and_upcast_attn": True}),
        ("Bloom", "eager", {}),
    ],
)
def test_a_transformer_is_covered_whole(architecture, implementation, settings):
    model = tiny(architecture, implementation, **settings)
    batch = {
        "input_ids": TOKENS,
        "labels": TOKENS,
        "attention_mask": (torch.arange(24) > torch.tensor([[-1], [4]])) * 1,
    }
    smooth = only_attention(lab.Attention("fp32", smooth_k=True), name="smooth")
    summary = lab.compare(model, [batch], [smooth, only_attention("fp8", name="fp8")]).summary
    assert set(summary.coverage) == {1}
    assert summary.grad_error["smooth"] < 1e-4 < 0.02 < summary.grad_error["fp8"] < 1


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("cache", ["e4m3", "fp8", "int4", "nvfp4", (lab.Scheme("e4m3", scale=0.03), "mxfp4")])
def test_decoding_agrees_with_one_pass(cache, implementation):
    model = tiny(implementation=implementation)
    with torch.no_grad():
        exact = model(TOKENS).logits
        with lab.emulate(model, only_attention(kv_cache=cache)):
            output = model(TOKENS[:, :8])
            logits = [output.logits]
            for token in TOKENS[:, 8:].split(1, 1):
                output = model(token, past_key_values=output.past_key_values)
                logits.append(output.logits)
            whole = model(TOKENS).logits
    assert (torch.cat(logits, 1) - whole).norm() < (exact - whole).norm() / 30


def test_a_caches_scale_is_1_or_grows_to_fit_its_tokens():
    def attended(recipe, *calls):
        model = Attend(lambda q, k, v, *_: functional.scaled_dot_product_attention(q * 0, k, v))
        with lab.emulate(model, recipe) as run:
            return [model(torch.full_like(X, value)).mean().item() for value in calls], run

    assert attended(only_attention(kv_cache="e4m3"), 1000, 1e-4)[0] == pytest.approx([448, 0], rel=1e-5)
    calibrated = lab.Recipe.from_json(only_attention(kv_cache="fp8").to_json())
    results, run = attended(calibrated, 1000, 1e4, 1e4)
    assert results == pytest.approx([1024, 10240, 10240], rel=1e-5)
    assert run.state_dict()["scalers"]["sdpa"]["cached_v"]["encode_scale"] == 2**-6


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_causes_name_the_attention_that_does_the_harm(implementation):
    model = tiny(implementation=implementation, num_hidden_layers=3)
    with torch.no_grad():
        model.model.layers[1].self_attn.v_proj.weight *= 3000  # beyond a cache with a scale of 1
        model.model.layers[1].self_attn.o_proj.weight /= 3000
    recipe = lab.recipe("mxfp8", kv_cache="e4m3")
    comparison = lab.compare(model, [{"input_ids": TOKENS, "labels": TOKENS}], [recipe])
    top = comparison.causes.query("recipe == 'mxfp8'").iloc[0]
    assert top.layer == "model.layers.1.self_attn.sdpa" and top.weight > 0.7 and top.x < 0.01
    kept = comparison.keep_wide("mxfp8", top.layer)
    assert 1 - kept.kl / comparison.summary.kl["mxfp8"] == pytest.approx(top.share, abs=0.15)
    assert kept.coverage == 1 and comparison.capture(top.layer)["v"].abs().max() > 448


def test_the_backward_casts_are_the_cause_of_their_own_gap():
    model = tiny()
    plan = {
        "*": only_attention("fp32"),
        "*.1.self_attn.sdpa": only_attention(lab.Attention("fp32", ds="mxfp4")),
    }
    causes = lab.compare(model, [{"input_ids": TOKENS, "labels": TOKENS}], [plan]).causes.query(
        "recipe == 'plan'"
    )
    assert causes.set_index("layer").gradient_dy["model.layers.1.self_attn.sdpa"] > 0.99


@pytest.mark.slow
def test_search_keeps_the_harmful_attention_wide():
    model = tiny(num_hidden_layers=3)
    with torch.no_grad():
        model.model.layers[1].self_attn.k_proj.weight *= 3000
        model.model.layers[1].self_attn.q_proj.weight /= 3000
    batches = [{"input_ids": ids, "labels": ids} for ids in TOKENS.split(1)]
    narrow = lab.recipe("bf16", name="narrow", attention="e4m3")
    result = lab.search(model, batches, ["bf16", narrow], 0.06)
    chosen = {layer: each for layer, each in result.plan.items() if layer.endswith("sdpa")}
    assert [each.name for each in chosen.values()] == ["narrow", "bf16", "narrow"] and result.coverage == 1
    assert result.points.time[0] == pytest.approx(1 - result.points.share[0] / 2)
    assert not lab.explore(result).error
    pinned = lab.search(
        model, batches, [lab.recipe("mxfp8", name="all", attention="fp8")], 0.3, pinned={"*.0": "mxfp8"}
    )
    assert sum(layer.endswith("sdpa") for layer in pinned.plan) == 2 and pinned.coverage < 1


def test_dropout_is_held_still_in_a_comparison():
    model = tiny(attention_dropout=0.5).train()
    summary = lab.compare(model, [{"input_ids": TOKENS, "labels": TOKENS}], [only_attention("fp32")]).summary
    assert summary.grad_error["fp32"] < 1e-4


def test_16_bit_models_and_autocast_keep_their_dtypes():
    model = tiny()
    for subject, context in (
        (copy.deepcopy(model).bfloat16(), torch.enable_grad()),
        (model, torch.autocast("cpu")),
    ):
        with context, lab.emulate(subject, {"*.sdpa": only_attention("fp8")}):
            logits = subject(TOKENS[:1, :8]).logits
        logits.sum().backward()
        assert (
            logits.dtype == torch.bfloat16
            and subject.model.layers[0].self_attn.k_proj.weight.grad.isfinite().all()
        )


@pytest.mark.parametrize(
    ("plan", "settings", "message"),
    [
        ({"*": "fp8", "*.sdpa": "fp8"}, {}, "follows only a recipe with attention="),
        ({"*": "fp8", "*.mlp.sdpa": only_attention("fp8")}, {}, "None ran there"),
        (only_attention("fp8"), {"backend": "torch"}, "cannot|needs"),
    ],
)
def test_a_plan_that_cannot_take_effect_is_refused(plan, settings, message):
    model = tiny()
    with pytest.raises(ValueError, match=message), lab.emulate(model, plan, **settings):
        model(TOKENS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_cache": lab.Scheme("e4m3", (16, 16))}, "stores each token once"),
        ({"kv_cache": lab.SCHEMES["nvfp4"]}, "stores each token once"),
        ({"kv_cache": lab.Delayed()}, "takes no Delayed"),
        ({"attention": True}, "Unknown scheme"),
        ({"attention": lab.Attention("fp8", promote_every=128)}, "Name the GPU"),
    ],
)
def test_refused_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        lab.recipe("mxfp8", **settings)


def test_attention_that_cannot_be_followed_is_refused():
    model = Attend(lambda q, k, v, *_: (q @ k.mT).exp() @ v)
    with (
        pytest.raises(ValueError, match="cannot follow this use of matmul"),
        lab.emulate(model, only_attention("fp8")),
    ):
        model(X)


@pytest.mark.parametrize("spelling", [fused, with_matmul])
def test_nothing_outlives_a_step(spelling):
    model, seen = Attend(spelling), []
    model.spelling = lambda q, *rest: seen.append(weakref.ref(q)) or spelling(q, *rest)
    gc.disable()
    try:
        with lab.emulate(model, only_attention("fp8")):
            model(X).sum().backward()
            with torch.inference_mode():
                model(X)
            assert [each() for each in seen] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("spelling", [fused, in_place])
def test_on_a_pretend_gpu(spelling):
    pytest.importorskip("ipywidgets")
    from stand_ins.pretend_gpu import pretend_gpu

    recipe = lab.recipe("fp8", attention="fp8", kv_cache="fp8", hardware="h100")
    model = Attend(spelling)
    expected = step(model, lab.emulate(model, recipe))[0]
    with pretend_gpu():
        model, x = model.cuda(), X.cuda().requires_grad_()
        with lab.emulate(model, recipe) as run:
            y = model(x)
        y.sum().backward()
        assert y.is_cuda and torch.equal(y.cpu(), expected) and len(run.table()) == 8
        assert lab.attention(*x, "mxfp8", True, "b200", window=40).stats.p_error > 0


def test_grouped_heads_have_the_gradients_of_repeated_ones():
    def by_groups(q, k, v):
        scores = q.unflatten(1, (2, -1)) @ k[:, :, None].mT / 4
        return (scores.softmax(-1) @ v[:, :, None]).flatten(1, 2)

    def gradients(spelling, copies):
        model, (q, k, v) = Attend(), (x.clone().requires_grad_() for x in (X[0].repeat(1, 2, 1, 1), *X[1:]))
        model.forward = lambda: spelling(q, *(x.repeat_interleave(copies, 1) for x in (k, v)))
        with lab.emulate(model, only_attention("fp8")):
            return torch.autograd.grad(model(), (q, k, v), DY.repeat(1, 2, 1, 1))

    expected = gradients(functional.scaled_dot_product_attention, 2)
    for spelling in by_groups, lambda *x: functional.scaled_dot_product_attention(*x, enable_gqa=True):
        assert_near(gradients(spelling, 1), expected, 1e-2)  # a cast after the sum is 7% off


def open_fused(q, k, v, bias, dropout):
    return functional.scaled_dot_product_attention(q, k, v + 1, bias / 8, dropout)


def open_by_hand(q, k, v, bias, dropout):
    return functional.dropout((q @ k.mT / 4 + bias / 8).softmax(-1), dropout) @ (v + 1)


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_cudnns_clipping_of_p_reaches_the_gradients_however_attention_is_written(dropout):
    models, recipe = (Attend(open_fused, dropout), Attend(open_by_hand, dropout)), only_attention("fp8_dpa")
    runs = [lab.emulate(model, recipe) for model in models]
    fused_step, by_hand = map(step, models, runs)
    for ours, theirs, exact in zip(by_hand, fused_step, step(models[0]), strict=True):
        assert 0.05 * exact.norm() < (exact - theirs).norm() > 20 * (ours - theirs).norm()
    assert all("P is clipped in 1 attention" in str(run) for run in runs)


def test_a_comparison_names_the_clipping_and_its_way_out_removes_it():
    recipes = [lab.recipe("fp32", name=name, attention=name) for name in ("fp8", "fp8_fixed_p")]
    comparison = lab.compare(Attend(open_fused), [X], recipes, gradients=False)
    errors = comparison.summary.output_error
    assert errors["fp8"] > 0.15 and errors["fp8_fixed_p"] < 0.01
    assert "Under fp8, P is clipped" in str(comparison) and "Under fp8_fixed_p" not in str(comparison)
