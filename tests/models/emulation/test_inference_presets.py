"""The presets of deployed models, and the head and routers that they leave wide."""

import pytest
import torch
from torch import nn

import precision_lab as lab

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def integers(matrix, largest, group):
    groups = matrix.unflatten(1, (-1, group))
    steps = groups.abs().amax(-1, keepdim=True) / largest
    return ((groups / steps).round() * steps).flatten(1)


@pytest.mark.parametrize(
    ("name", "stored_x", "stored_weight"),
    [
        ("w8a8", lambda x: integers(x, 127, 256), lambda weight: integers(weight, 127, 256)),
        ("w4a16", lambda x: x.bfloat16().float(), lambda weight: integers(weight, 7, 128)),
    ],
)
def test_the_forward_pass_is_quantised_and_the_backward_pass_is_not(name, stored_x, stored_weight):
    torch.manual_seed(0)
    layer, x, dy = nn.Linear(256, 48, bias=False), torch.randn(8, 256, requires_grad=True), torch.randn(8, 48)
    with lab.emulate(layer, name):
        y = layer(x)
    y.backward(dy)
    torch.testing.assert_close(y, stored_x(x) @ stored_weight(layer.weight).T)
    torch.testing.assert_close((x.grad, layer.weight.grad), (dy @ layer.weight, dy.T @ x))


def test_nvfp4_is_deployed_with_one_dimensional_weight_blocks():
    layer, x = nn.Linear(64, 32, bias=False), torch.eye(64)
    with torch.no_grad():
        layer.weight[0] *= 100  # a 16×16 block would flush the next 15 rows
        errors = {}
        for name in "nvfp4", "nvfp4_inference":
            with lab.emulate(layer, name):
                errors[name] = (layer(x).T - layer.weight)[1:16].norm() / layer.weight[1:16].norm()
    assert errors["nvfp4"] > 0.9 and errors["nvfp4_inference"] < 0.15


def lossless_layers(model, plan):
    def quantised(plan):
        with lab.emulate(model, plan) as run, torch.no_grad():
            model(torch.arange(16)[None])
        return set(run.table().query("rel_error > 0").layer)

    return quantised("mxfp8") - quantised(plan)


@pytest.mark.parametrize(
    ("architecture", "settings", "routers"),
    [
        ("Llama", {"tie_word_embeddings": True}, []),
        ("Mixtral", {"num_local_experts": 4}, ["gate"]),
        ("GraniteMoe", {"num_local_experts": 4}, ["router"]),
        (
            "Qwen2Moe",
            {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
            ["gate", "shared_expert_gate"],
        ),
    ],
)
def test_only_the_head_and_the_routers_stay_wide(architecture, settings, routers):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{architecture}Config")(**SIZES, **settings)
    model = getattr(transformers, f"{architecture}ForCausalLM")(config).eval()
    wide = lossless_layers(model, "w8a8")
    assert "lm_head" in wide and len(wide) == 1 + len(routers)
    assert all(any(router in layer.split(".") for layer in wide) for router in routers)
    assert lossless_layers(model, {"*": "w8a8", "lm_head": "w8a8"}) == wide - {"lm_head"}
    assert not lossless_layers(model, lab.recipe("w8a8", wide_heads=False))


def test_a_gate_or_an_output_inside_a_block_is_no_head():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.output = nn.Linear(32, 32), nn.Linear(32, 32)

        def forward(self, x):
            return self.output(self.gate(x))

    model = nn.Sequential(nn.Embedding(16, 32), Block())
    model.add_module("classifier", nn.Linear(32, 4))
    assert lossless_layers(model, "nvfp4_inference") == {"classifier"}


def test_a_wide_head_is_left_out_however_the_plan_says_so():
    model, coverages = nn.Sequential(nn.Linear(32, 32)), []
    model.add_module("lm_head", nn.Linear(32, 96))
    for plan in "w8a8", {"0": "w8a8"}:
        with lab.emulate(model, plan) as run:
            model(torch.randn(4, 32))
        coverages.append(run.coverage)
    assert coverages == [0.25, 0.25]


def test_hardware_applies_to_the_forward_pass_alone():
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 32, bias=False), torch.randn(8, 64, requires_grad=True)
    with lab.emulate(layer, lab.recipe("nvfp4_inference", hardware="b200")):
        y = layer(x)
    y.sum().backward()
    assert torch.equal(y, lab.gemm(x, layer.weight.T, inputs="nvfp4", hardware="b200").values)
    torch.testing.assert_close(x.grad, layer.weight.sum(0).expand(8, -1))


@pytest.mark.parametrize("wide", ["bf16", "w8a8"])
def test_a_search_narrows_weights_and_leaves_the_head_wide(wide):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)))
    model.add_module("classifier", nn.Linear(32, 32))
    batches = [(torch.randn(16, 32), torch.randint(32, (16,))) for _ in range(2)]

    def loss_fn(output, batch):
        return nn.functional.cross_entropy(output, batch[1])

    plan = lab.search(model, batches, [wide, "w4a16"], 0.55, loss_fn=loss_fn).plan
    assert "classifier" not in plan and sorted(plan.values()) == sorted([wide, *["w4a16"] * 3])
