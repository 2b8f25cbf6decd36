"""What `prepare` keeps of a model, and what it does with products outside a Linear."""

import copy
import inspect
from functools import partial

import pytest
import torch
import transformers
from conftest import torchscript
from tools.export import export_checks
from tools.export.export_checks import (
    MATRIX_SPELLINGS,
    Bare,
    bare_disagreement,
    encoder_disagreement,
    errors,
    hooks_disagreement,
    language_model,
    linear_with,
    porter,
    results,
    run,
)
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import CheckpointError, checkpoint

import precision_lab as lab
from precision_lab.tools.export.export import export

on_a_cpu = export_checks.on_a_cpu
TORCHAO = porter("torchao")
BF16_PLAN = {"*": "bf16", "*.unused": "fp32"}  # two recipes, so that the torch target writes prepare
# In bf16, a sum near a tie can round either way. Leaving a product in fp32 would be an error of 2^-9.
TARGETS = [("torchao", "mxfp8", 1e-6), ("torchao", "fp8_rowwise", 1e-6), ("torchao", "bf16", 2**-11)]


def torch_plan(_, model):
    return porter("torch", with_model=False)(BF16_PLAN, model)


@pytest.mark.parametrize(("target", "recipe", "tolerance"), TARGETS)
def test_hooks_pruning_parametrizations_and_eval_survive(target, recipe, tolerance):
    assert hooks_disagreement(porter(target), recipe) < tolerance


def test_they_survive_the_torch_target():
    assert hooks_disagreement(torch_plan, "bf16") < 2**-11


@pytest.mark.parametrize("whole_encoder", [False, True])
@pytest.mark.parametrize("with_model", [False, True])
def test_an_encoder_in_eval_is_quantised(whole_encoder, with_model):
    for target, recipe, tolerance in TARGETS:
        assert encoder_disagreement(porter(target, with_model), recipe, whole_encoder) < tolerance
    assert encoder_disagreement(torch_plan, "bf16", whole_encoder) < 2**-11


def test_autocast_gives_an_encoder_the_same_values_without_gradients():
    layer, x = nn.TransformerEncoderLayer(32, 2, 64, 0, batch_first=True).eval(), torch.randn(2, 8, 32)
    with torch.autocast("cpu", torch.bfloat16):
        expected = layer(x)
    with torch.no_grad():
        assert max(errors([porter("torch")("bf16", layer)(x)], [expected])) < 2**-11
    assert torch.backends.mha.get_fastpath_enabled()


def test_cross_attention_quantises_each_part_of_in_proj():
    attention, (x, memory) = nn.MultiheadAttention(32, 1, bias=False), torch.randn(2, 32, 32)
    weights = *attention.in_proj_weight.split([32, 64]), attention.out_proj.weight
    q, kv, out = reference = nn.ModuleList(map(linear_with, weights))
    with lab.emulate(reference, "mxfp8"):
        k, v = kv(memory).chunk(2, -1)
        expected = out((q(x) @ k.T / 32**0.5).softmax(-1) @ v)
    assert max(errors([TORCHAO("mxfp8", attention)(x, memory, memory)[0]], [expected])) < 1e-6


@pytest.mark.parametrize("spelling", MATRIX_SPELLINGS)
def test_a_bare_weight_is_converted_in_any_spelling(spelling):
    for target, recipe, tolerance in [*TARGETS, ("torchao", "fp8_current", 1e-6)]:
        assert bare_disagreement(porter(target), recipe, spelling) < tolerance
    assert bare_disagreement(torch_plan, "bf16", spelling) < 2**-11


def test_a_product_that_cannot_be_converted_is_refused_with_a_way_out():
    model = nn.Sequential(Bare(partial(torch.einsum, "tk,nk->tn"), 32, 32), nn.Linear(32, 32))
    with pytest.raises(ValueError, match=r"'0.w' as mxfp8: .*einsum.*\{'0.w': 'bf16'\}"):
        TORCHAO("mxfp8", copy.deepcopy(model))(torch.ones(32, 32))
    x, weight = torch.randn(32, 32), model[0].w
    y = TORCHAO({"*": "mxfp8", "0.w": "bf16"}, model)[0](x)
    assert torch.equal(y, (x.bfloat16() @ weight.bfloat16().T).float())


class Head(nn.Module):
    def forward(self, x, matrix):
        return x @ matrix


class Tied(nn.Module):
    """Its head is the embedding's weight, and its table of positions is in no product."""

    def __init__(self, head):
        super().__init__()
        self.embedding, self.head = nn.Embedding(64, 32), head
        self.positions = nn.Parameter(torch.randn(32, 32))

    def forward(self, tokens):
        x = self.embedding(tokens) + self.positions[: len(tokens)]
        return self.head(x, self.embedding.weight.T) if isinstance(self.head, Head) else self.head(x)


@pytest.mark.parametrize("plan", ["mxfp8", {"embedding": "mxfp8"}])
def test_a_head_that_borrows_the_embedding_is_converted(plan):
    model, tokens = Tied(Head()), torch.arange(32)
    with lab.emulate(head := linear_with(model.embedding.weight), "mxfp8"):
        expected = head(model.embedding(tokens) + model.positions)
    ported = TORCHAO(plan, model)
    assert max(errors([ported(tokens), ported(tokens)], [expected] * 2)) < 1e-6


def test_a_tied_linear_keeps_its_own_recipe_and_following_ends():
    model, tokens = Tied(nn.Linear(32, 64, bias=False)), torch.arange(32)
    model.head.weight = model.embedding.weight
    expected, ported = model(tokens), TORCHAO({"*": "mxfp8", "head": "fp32"}, model)
    assert list(inspect.signature(ported.forward).parameters) == ["tokens"]
    assert torch.equal(ported(tokens), expected) and "forward" not in vars(ported)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 32))

    def forward(self, x):
        return F.linear(x, self.weight)


@pytest.mark.parametrize(
    "change", [parametrizations.weight_norm, partial(prune.random_unstructured, amount=9)]
)
def test_a_routers_computed_weight_goes_by_the_routers_name(change):
    model, x = nn.Sequential(Router(), Bare(lambda x, w: x, 2, 2)), torch.randn(32, 32)
    change(model[0], "weight")
    with lab.emulate(layer := linear_with(model[0].weight), "mxfp8"):
        expected = layer(x)
    ported = TORCHAO({"0": "mxfp8"}, model)
    assert max(errors([ported(x), ported(x)], [expected] * 2)) < 1e-6


def test_a_weight_that_the_first_call_leaves_out_is_still_converted():
    model, x = Router(), torch.randn(32, 32)
    model.forward = lambda x: F.linear(x, model.weight) if model.training else x
    with lab.emulate(layer := linear_with(model.weight), "mxfp8"):
        expected = layer(x)
    TORCHAO("mxfp8", model).eval()(x)
    assert max(errors([model.train()(x)], [expected])) < 1e-6


def test_weights_in_one_product_need_one_recipe():
    model = nn.Module()
    model.a, model.b = nn.Linear(32, 32), nn.Linear(32, 32)
    model.__class__ = type("Fused", (nn.Module,), {})
    type(model).forward = lambda self, x: F.linear(x, torch.cat([self.a.weight, self.b.weight]))
    with pytest.raises(ValueError, match=r"\['a', 'b'\] are in one product"):
        TORCHAO({"a": "mxfp8"}, model)(torch.ones(32, 32))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["copied", "reentrant", "checkpointed", "compiled"])
def test_bare_weights_stay_converted(how):
    model, x, dy = nn.Sequential(nn.Linear(32, 32), Router()), torch.randn(32, 32), torch.randn(32, 4)
    with lab.emulate(model, "fp8_rowwise"):
        expected = results(model, x, dy)
    model = call = TORCHAO("fp8_rowwise", model)
    if how == "copied":
        model = call = copy.deepcopy(model)
    elif how == "compiled":
        call = torch.compile(model, backend="aot_eager")
    else:
        call = partial(checkpoint, model, use_reentrant=how == "reentrant")
    (y := call(x.requires_grad_())).backward(dy)
    assert max(errors([y, x.grad, *(p.grad for p in model.parameters())], expected)) < 1e-6


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_function_fails_rather_than_recompute_unquantised(reentrant):
    model = TORCHAO("mxfp8", Bare(partial(checkpoint, F.linear, use_reentrant=reentrant), 32, 32))
    with pytest.raises((ValueError, CheckpointError), match=r"'w' is multiplied|checkpoint"):
        model(torch.randn(32, 32, requires_grad=True)).sum().backward()


def test_lazy_and_scripted_modules_run_inside_a_followed_one():
    model = Tied(nn.Sequential(nn.LazyLinear(32, bias=False), torchscript("script")(nn.ReLU())))
    y = TORCHAO("bf16", model)(torch.arange(32))
    x = model.embedding.weight[:32] + model.positions
    assert torch.equal(y, F.linear(x.bfloat16(), model.head[0].weight.bfloat16()).relu().float())


def dense_model(family):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 64}
    if family == "Llama":
        return language_model(family), torch.randint(64, (2, 16))
    if family == "GPT2":
        config = transformers.GPT2Config(
            vocab_size=64, n_positions=16, bos_token_id=0, eos_token_id=0, **sizes
        )
        return transformers.GPT2LMHeadModel(config), torch.randint(64, (2, 16))
    config = transformers.ViTConfig(intermediate_size=64, image_size=32, num_labels=32, **sizes)
    return transformers.ViTForImageClassification(config), torch.randn(2, 3, 32, 32)


@pytest.mark.parametrize("family", ["Llama", "GPT2", "ViT"])
def test_dense_models_need_no_expert_code_and_no_following(family):
    model, x = dense_model(family)
    with lab.emulate(model.eval(), "mxfp8"):
        expected = model(x).logits
    assert "tensor_split" not in export("mxfp8", "te", model) and "tensor_split" in export("mxfp8", "te")
    assert max(errors([TORCHAO("mxfp8", model)(x).logits], [expected])) < 1e-6
    assert not any(type(module.forward).__name__ == "FollowedForward" for module in model.modules())


@pytest.mark.slow
def test_a_dense_model_compiles_to_one_graph_before_its_first_call():
    model, x = dense_model("Llama")
    with lab.emulate(model, "fp8_rowwise"):
        expected = model(x).logits
    compiled = torch.compile(TORCHAO("fp8_rowwise", model), fullgraph=True, backend="eager")
    assert max(errors([compiled(x, use_cache=False).logits], [expected])) < 1e-6


@pytest.mark.parametrize("with_model", [False, True])
def test_a_shared_module_answers_to_its_second_name(with_model):
    layer, x = nn.Linear(32, 32), torch.randn(32, 32)
    model, port = nn.Sequential(layer, layer), porter("torchao", with_model)
    with lab.emulate(model, "mxfp8"):
        expected = model(x)
    with pytest.raises(ValueError, match="one layer"):
        port({"0": "bf16", "1": "mxfp8"}, model)
    assert max(errors([port({"*": "bf16", "1": "mxfp8"}, model)(x)], [expected])) < 1e-6


@pytest.mark.parametrize("target", ["te", "torchao", "megatron"])
def test_quantised_convolutions_are_refused(target):
    recipe, (model, _) = lab.recipe("mxfp8", convolutions=True), dense_model("ViT")
    with pytest.raises(lab.Unsupported, match=r"'\*': .*convolutions=True"):
        export(recipe, target)
    with pytest.raises(lab.Unsupported, match=r"'vit.embeddings.patch_embeddings.projection': .*convolution"):
        export(recipe, target, model)
    assert export(recipe, target, language_model("Llama")) == export("mxfp8", target, language_model("Llama"))


@pytest.mark.parametrize(
    "model", [nn.Conv1d(4, 4, 3, bias=False), Bare(F.conv1d, 4, 4, 3)], ids=["module", "bare"]
)
@pytest.mark.parametrize("convolutions", [False, True])
def test_a_convolution_takes_a_dtype_only_when_asked(model, convolutions):
    x, weight = torch.randn(2, 4, 16), next(model.parameters())
    dtype = torch.bfloat16 if convolutions else torch.float32
    prepare = run(export(lab.recipe("bf16", convolutions=convolutions), "torchao", model))["prepare"]
    assert torch.equal(prepare(copy.deepcopy(model))(x), F.conv1d(x.to(dtype), weight.to(dtype)).float())
