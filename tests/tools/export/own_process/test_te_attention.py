"""Transformer Engine's real DotProductAttention, over a stand-in for cuDNN's kernels, is the reference for
attention="fp8", and is what the exports run on."""

import copy
from statistics import fmean

import pytest
import torch
import transformers.modeling_utils
from stand_ins import te_attention_kernels
from stand_ins.te_attention_kernels import fused_calls
from stand_ins.te_on_cpu import extension, quantization, set_capability, te
from tools.export.export_checks import HOSTILE, errors, language_model, porter, results, run
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformer_engine.common import recipe as recipes

import precision_lab as lab

STATE = quantization.FP8GlobalStateManager
E4M3 = recipes.Format.E4M3
TE = porter("te")
FP8 = lab.recipe("fp32", attention="fp8_fixed_p")
SOURCES = {
    "current": lambda: recipes.Float8CurrentScaling(fp8_dpa=True),
    "powers of two": lambda: recipes.Float8CurrentScaling(True, E4M3, fp8_dpa=True),
    "delayed": lambda: recipes.DelayedScaling(fp8_dpa=True),
    "most recent": lambda: recipes.DelayedScaling(1, E4M3, 2, "most_recent", fp8_dpa=True),
}
SIZES = 1, 3, 0.2, 0.5  # of each step's tensors, so that delayed scales both clip and lag


@pytest.fixture(autouse=True)
def card(monkeypatch):
    te_attention_kernels.install(monkeypatch)


class Attend(nn.Module):
    def __init__(self, spelling, **options):
        super().__init__()
        self.spelling, self.options = spelling, options

    def forward(self, q, k, v):
        return self.spelling(q, k, v, **self.options)


def fused(q, k, v, **options):
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)


def repeated(q, k, v, attn_mask):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~attn_mask, -torch.inf).softmax(-1) @ v


def by_einsum(q, k, v):
    return torch.einsum("bhqk,bhkd->bhqd", torch.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1), v)


def batches(key_heads=4, queries=24, keys=24, dtype=torch.bfloat16):
    """Q, K, V and the output's gradient."""
    shapes = (4, queries, 16), (key_heads, keys, 16), (key_heads, keys, 32), (4, queries, 32)
    return [[(torch.randn(2, *shape) * size).to(dtype) for shape in shapes] for size in SIZES]


def steps(model, data):
    """The output and the gradients of Q, K and V, of one step after another."""
    found = []
    for *inputs, do in data:
        inputs = [x.clone().requires_grad_() for x in inputs]
        y = model(*inputs)
        found += [y.detach(), *torch.autograd.grad(y, inputs, do)]
    return found


def require_agreement(got, expected):
    """Sums in another order can move a value across a tie. A wrong cast puts a tensor in four off by 3%."""
    assert fmean(errors(got, expected)) < 3e-3


def emulated(plan, model, data):
    with lab.emulate(model, plan):
        return steps(model, data)


def masks(queries, keys):
    """What each of the library's kinds of mask lets a query see, and how it is asked for."""
    everything = torch.ones(2, 1, queries, keys, dtype=torch.bool)
    kept = torch.arange(keys) < torch.tensor([keys, 7]).view(2, 1, 1, 1)
    padding = torch.zeros(2, 1, 1, queries, dtype=torch.bool), ~kept
    return {
        "no_mask": (everything, None),
        "causal": (everything.tril(), None),
        "causal_bottom_right": (everything.tril(keys - queries), None),
        "padding": (everything & kept, padding),
        "padding_causal": (everything.tril() & kept, padding),
    }


def by_the_library(source, data, kind, mask):
    options = {"qkv_format": "bshd", "attention_type": "cross", "attn_mask_type": kind}
    layer = te.DotProductAttention(4, (16, 32), data[0][1].shape[1], **options)

    def model(*inputs):
        STATE.reduce_and_update_fp8_tensors(forward=False)  # as a model's first Linear has done by now
        with te.autocast(recipe=source):
            y = layer(*(x.transpose(1, 2).contiguous() for x in inputs), mask)
        return y.unflatten(2, (4, -1)).transpose(1, 2)

    return steps(model, data)


@pytest.mark.parametrize("key_heads", [4, 2])
@pytest.mark.parametrize(
    ("scaling", "kind"),
    [*(("current", kind) for kind in masks(1, 1)), *((name, "causal") for name in list(SOURCES)[1:])],
)
def test_fp8_attention_is_what_the_library_runs(scaling, kind, key_heads):
    data, (seen, mask) = batches(key_heads, 24, 40), masks(24, 40)[kind]
    expected = by_the_library(SOURCES[scaling](), data, kind, mask)
    recipe = lab.import_recipe(SOURCES[scaling]())
    require_agreement(emulated(recipe, Attend(fused, attn_mask=seen), data), expected)


def test_fp8_dpa_imports_as_fp8_attention():
    assert lab.import_recipe(SOURCES["current"]()) == lab.recipe("fp8_current", attention="fp8")
    assert lab.import_recipe(SOURCES["delayed"]()) == lab.recipe("fp8", attention="fp8")


@pytest.mark.parametrize("kind", [recipes.MXFP8BlockScaling, recipes.NVFP4BlockScaling])
def test_import_refuses_attention_in_blocks(kind):
    with pytest.raises(lab.Unsupported, match=f"fp8_dpa=True under {kind.__name__}"):
        lab.import_recipe(kind(fp8_dpa=True))


@pytest.mark.parametrize(("variable", "value"), [("NVTE_DPA_FP8_RECIPE", "F16"), ("NVTE_FP8_DPA_BWD", "0")])
def test_an_environment_that_overrides_the_recipe_is_refused(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(lab.Unsupported, match=variable):
        lab.import_recipe(SOURCES["current"]())
    with pytest.raises(ValueError, match=variable):
        run(lab.export(FP8, "te"))


def require_same_as_exported(plan, model, data):
    require_agreement(steps(TE(plan, copy.deepcopy(model)), data), emulated(plan, model, data))


@pytest.mark.parametrize("scaling", SOURCES)
def test_an_export_updates_its_scales_without_any_linear(scaling):
    recipe = lab.import_recipe(SOURCES[scaling]())
    require_same_as_exported({"sdpa": recipe}, Attend(fused, is_causal=True, scale=0.3), batches(2))
    assert lab.import_recipe(run(lab.export(recipe, "te"))["RECIPES"][recipe.name]) == recipe


@pytest.mark.parametrize("kind", masks(1, 1))
@pytest.mark.parametrize("hidden", [None, -torch.inf, torch.finfo(torch.float32).min])
def test_an_export_recognises_masks(kind, hidden):
    seen = masks(24, 40)[kind][0]
    mask = seen if hidden is None else torch.zeros(seen.shape).masked_fill(~seen, hidden)
    require_same_as_exported(FP8, Attend(fused, attn_mask=mask), batches(1, 24, 40)[:1])


def in_a_checkpoint(*inputs):
    return checkpoint(fused, *inputs, use_reentrant=True)


CAUSAL = torch.ones(24, 24, dtype=torch.bool).tril()
MASKED = "'sdpa' as the plan asks: its FP8 kernels take only causal masks"
UNCONVERTED = {
    "window": (Attend(fused, attn_mask=CAUSAL.triu(-5)), MASKED),
    "left padding": (Attend(fused, attn_mask=(torch.arange(24) > 3)[None]), MASKED),
    "nothing seen": (Attend(fused, attn_mask=CAUSAL & False), MASKED),
    "by head": (Attend(fused, attn_mask=torch.stack([CAUSAL, CAUSAL, CAUSAL, CAUSAL | True])), MASKED),
    "bias": (Attend(fused, attn_mask=(~CAUSAL) * -1.0), MASKED),
    "learnt bias": (Attend(fused, attn_mask=torch.zeros(24, 24, requires_grad=True)), MASKED),
    "three axes": (Attend(lambda *inputs: fused(*(x[0] for x in inputs))), "need the axes"),
    "matmul": (Attend(repeated, attn_mask=CAUSAL), r"hand-written.*\{'sdpa': 'fp32'\}"),
    "einsum": (Attend(by_einsum), "hand-written"),
    "another kernel": (Attend(torch._scaled_dot_product_flash_attention_for_cpu), "uses _scaled_dot"),
    "unseen": (Attend(lambda q, k, v: v), "called no scaled_dot_product_attention"),
    "float32": (Attend(lambda *inputs: fused(*(x.float() for x in inputs))), "bf16 or fp16"),
    "odd heads": (Attend(lambda *inputs: fused(*(x[..., :8] for x in inputs))), "multiple of 16 channels"),
    "checkpointed": (Attend(in_a_checkpoint), "Checkpoint whole modules"),
}


@pytest.mark.parametrize("case", UNCONVERTED)
def test_what_cannot_be_converted_raises(case):
    model, message = UNCONVERTED[case]
    with pytest.raises(ValueError, match=message):
        steps(TE(FP8, model), batches())


class Block(nn.Module):
    def __init__(self, spelling=fused, **options):
        super().__init__()
        self.qkv, self.attend = nn.Linear(32, 96, bias=False), Attend(spelling, **options)

    def forward(self, x):
        y = self.attend(*self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4).bfloat16())
        return x + y.transpose(1, 2).flatten(2)


def training(model, data):
    return [each.detach() for x, dy in data for each in results(model, x, dy)]


def sequences(dtype=torch.float32):
    return [(torch.randn(2, 2, 32, 32) * size).to(dtype) for size in SIZES]


@pytest.mark.parametrize("preset", ["fp8", "fp8_current", "mxfp8"])
def test_a_plan_with_layers_and_a_wide_site(preset):
    model, data = (
        nn.Sequential(Block(is_causal=True), Block(repeated, attn_mask=torch.eye(32) < 1)),
        sequences(),
    )
    plan = {"*": lab.recipe(preset, attention="fp8", name=HOSTILE[1]), "1.attend.sdpa": "fp32", "1": "fp32"}
    got = training(TE(plan, copy.deepcopy(model)), data)
    with lab.emulate(model, plan):
        require_agreement(got, training(model, data))


@pytest.mark.parametrize("training_mode", [True, False])
def test_torchs_own_encoder(training_mode):
    model = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True).train(training_mode)
    model, x, plan = model.bfloat16(), torch.randn(2, 32, 32).bfloat16(), {"*.sdpa": FP8}
    padding = {"src_key_padding_mask": torch.arange(32) >= torch.tensor([[32], [9]])}
    with torch.set_grad_enabled(training_mode):
        got, plain = TE(plan, copy.deepcopy(model))(x, **padding), model(x, **padding)
        with lab.emulate(model, plan):
            expected = model(x, **padding)
    assert errors([got], [expected])[0] < errors([plain], [expected])[0] / 10


def test_a_model_from_transformers():
    model, plan = language_model("Mixtral").bfloat16(), {"*.self_attn": lab.recipe("mxfp8", attention="fp8")}
    batch = {"input_ids": torch.randint(32, (2, 32)), "attention_mask": torch.ones(2, 32, dtype=torch.long)}
    batch["attention_mask"][1, 20:] = 0
    ported = TE(plan, copy.deepcopy(model))
    with lab.emulate(model, {"*.self_attn": "mxfp8"}):
        without = model(**batch).logits
    with lab.emulate(model, plan):
        expected = model(**batch).logits
    assert errors([ported(**batch).logits], [expected])[0] < errors([without], [expected])[0] / 10
    ported.set_attn_implementation("eager")
    with pytest.raises(ValueError, match=r"'model.layers.0.self_attn.sdpa' .*hand-written"):
        ported(**batch)


def test_delayed_histories_are_saved_and_load_before_the_first_call(monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE", "1")  # the state is this test's own
    plan, data = {"sdpa": lab.recipe("fp8", attention="fp8")}, batches()
    first, resumed = (TE(plan, Attend(fused, is_causal=True)) for _ in range(2))
    steps(first, data[:2])
    resumed.load_state_dict(first.state_dict())
    assert max(errors(steps(resumed, data[2:]), steps(first, data[2:]))) == 0


def test_on_a_gpu_the_fp8_kernels_get_each_call_and_their_two_scales_are_updated():
    model = nn.Sequential(Block(is_causal=True), Block(dropout_p=0.25)).bfloat16().eval()
    plan = {"0": lab.recipe("mxfp8", attention="fp8"), "1": lab.recipe("mxfp8", attention="fp8_fixed_p")}
    data, ported = sequences(torch.bfloat16), TE(plan, model)
    training(ported, data[:2])
    assert [(call.mask, call.dropout) for call in fused_calls] == [("causal", 0), ("no_mask", 0.25)] * 2
    assert [call.s_scale for call in fused_calls] == [1, 256, 448, 256]
    assert fused_calls[1].dp_scale == 1 and fused_calls[3].dp_scale > 1000
    assert not any("sdpa" in key for key in ported.state_dict())


@pytest.mark.parametrize("preset", ["fp8", "fp8_current"])
def test_an_export_refuses_to_clip_p_and_its_way_out_does_not_clip(preset):
    q, k, v, do = torch.randn(4, 1, 2, 512, 16).bfloat16()
    data, exact = [[q, k, v + 1, do]] * 4, fused(q, k, v + 1)
    clipping, fixed = ({"sdpa": lab.recipe(preset, attention=name)} for name in ("fp8", "fp8_fixed_p"))
    assert errors(emulated(clipping, Attend(fused), data)[-4:-3], [exact])[0] > 0.1
    with pytest.raises(ValueError, match=r"clips P\. Export attention='fp8_fixed_p'"):
        steps(TE(clipping, Attend(fused)), data)
    assert errors(steps(TE(fixed, Attend(fused)), data)[-4:-3], [exact])[0] < 0.04
    require_same_as_exported(fixed, Attend(fused), data)


def llama(head_dim):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 32}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, head_dim=head_dim)
    return transformers.LlamaForCausalLM(config).bfloat16()


def bert():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 32}
    return transformers.BertModel(transformers.BertConfig(**sizes, num_attention_heads=2))


@pytest.mark.parametrize(
    ("capability", "preset", "make_model", "message"),
    [
        ((9, 0), "fp8", lambda: llama(64), r"'model.layers.0.self_attn.sdpa' .* need 128 channels.* has 64"),
        ((9, 0), "fp8_current", lambda: llama(128), r"capability 9.0.* lab.recipe\('fp8', attention='fp8'\)"),
        ((8, 9), "fp8", lambda: llama(128), "capability 8.9.* without attention="),
        ((12, 0), "fp8", lambda: llama(128), "capability 12.0.* less than 12.0"),
        ((10, 0), "fp8", bert, "clips P"),
    ],
)
def test_attention_that_cannot_run_is_refused_before_anything_is_converted(
    monkeypatch, capability, preset, make_model, message
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    model = make_model()
    with pytest.raises(ValueError, match=message):
        TE(lab.recipe(preset, attention="fp8"), model)
    assert not any(isinstance(module, te.Linear) or "forward" in vars(module) for module in model.modules())


def test_hopper_runs_heads_of_128_channels(monkeypatch):
    monkeypatch.undo()
    te_attention_kernels.install(monkeypatch, capability=(9, 0))
    TE(lab.recipe("fp8", attention="fp8"), llama(128))(torch.randint(32, (1, 32)))
    assert [call.mask for call in fused_calls] == ["causal"]


def test_a_call_that_cudnn_refuses_is_named(monkeypatch):
    none = extension.NVTE_Fused_Attn_Backend.NVTE_No_Backend
    monkeypatch.setitem(vars(extension), "get_fused_attn_backend", lambda problem: (none, ""))
    with pytest.raises(ValueError, match=r"'sdpa' .* no FP8 kernel for the mask no_mask over 24 × 24 tokens"):
        steps(TE(FP8, Attend(fused)), batches())


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0), (12, 1)])
def test_an_export_refuses_the_cards_that_the_library_does(monkeypatch, capability):
    set_capability(capability)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    for preset, kind in (
        ("fp8", "fp8"),
        ("fp8_current", "fp8"),
        ("fp8_block", "fp8_block_scaling"),
        ("mxfp8", "mxfp8"),
        ("nvfp4", "nvfp4"),
    ):
        monkeypatch.setitem(vars(extension), "get_cublasLt_version", lambda: 130200)
        model, prepare = nn.Sequential(nn.Linear(32, 32)), run(lab.export(preset, "te"))["prepare"]
        if getattr(te, f"is_{kind}_available")():
            assert isinstance(prepare(model)[0], te.Linear)
        else:
            with pytest.raises(
                ValueError, match=f"capability {capability[0]}.*{preset}.* Export fp8_current"
            ):
                prepare(model)
            assert type(model[0]) is nn.Linear
