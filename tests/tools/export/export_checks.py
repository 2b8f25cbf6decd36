"""Models and checks that the Python targets share. `port(plan, model)` applies one target's export.

Each reference is written with plain Linear layers, one for each expert, and runs under `lab.emulate`.
"""

import copy
import math
from collections import OrderedDict
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from transformers.integrations import moe

import precision_lab as lab
from precision_lab.tools.export.export import export

WIDE = lab.Product("fp32", "fp32")
HOSTILE = ["a'b\"c", "x\nraise SystemExit", "{0}{name}", "back\\slash", '"""', "[ab]", "é\r#"]
FLAT_WEIGHTS = lab.recipe(
    "nvfp4", fprop=lab.Product("nvfp4", "nvfp4"), dgrad=replace(lab.recipe("nvfp4").dgrad, right="nvfp4")
)
_NAMESPACES = []


@pytest.fixture(autouse=True)
def on_a_cpu(monkeypatch):
    """Hides any GPU, and afterwards takes back the autocast rules that exports have registered."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    yield
    while _NAMESPACES:
        _NAMESPACES.pop().pop("RULES", None)


def run(text):
    assert "precision_lab" not in text
    exec(text, names := {})
    _NAMESPACES.append(names)
    return names


def porter(target, with_model=True):
    def port(plan, model):
        names = run(export(plan, target, model if with_model else None))
        if "prepare" in names:
            model = names["prepare"](model)
        if "autocast" in names:
            forward = model.forward

            def under_autocast(*args, **kwargs):
                with names["autocast"]():
                    return forward(*args, **kwargs)

            model.forward = under_autocast
        return model

    return port


def results(model, x, dy):
    y = model(x := x.clone().requires_grad_())
    return [y, *torch.autograd.grad(y, [x, *model.parameters()], dy.to(y.dtype))]


def errors(got, expected):
    """Returns each tensor's relative error. It is infinite for a NaN, which `max` would pass over."""
    relative_errors = []
    for a, b in zip(got, expected, strict=True):
        difference = (a.float() - b.float()).detach().norm()
        if difference == 0:
            relative_errors.append(0.0)
        elif difference.isnan():
            relative_errors.append(math.inf)
        else:
            relative_errors.append(float(difference / b.detach().float().norm()))
    return relative_errors


class Conv1D(nn.Module):
    """Laid out as GPT-2's is."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = (
            nn.Parameter(torch.randn(inputs, outputs) / 8),
            nn.Parameter(torch.randn(outputs)),
        )

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


def network(bias=True):
    block = nn.Sequential(nn.Linear(64, 96, bias), nn.ReLU(), nn.Linear(96, 64, bias))
    return nn.Sequential(OrderedDict(stem=nn.Linear(32, 64, bias), block=block, head=nn.Linear(64, 32, bias)))


def delayed(**settings):
    x, dy = lab.Delayed("e4m3", **settings), lab.Delayed("e5m2", **settings)
    pairs = (x, x, "fp32", False), (dy, x, "fp32", True), (dy, x, "fp32", True)
    return lab.Recipe("delayed", *(lab.Product(*pair) for pair in pairs))


def disagreement(plan, target, model, dtype=torch.float32):
    """The largest relative error of the export's output, dx and dW, against the emulation's."""
    x, dy = torch.randn(2, 64, 32, dtype=dtype)
    with lab.emulate(model.to(dtype), plan):
        expected = results(model, x, dy)
    names, ported = run(export(plan, target, model)), copy.deepcopy(model)
    if "prepare" in names:
        ported = names["prepare"](ported)
    else:
        ported.forward = names["autocast"]()(ported.forward)
    return max(errors(results(ported, x, dy), expected))


def linear_with(weight):
    layer = nn.Linear(weight.shape[1], len(weight), bias=False)
    layer.weight = nn.Parameter(weight.detach().contiguous().clone())
    return layer


class Bare(nn.Module):
    """A parameter, and a function that uses it."""

    def __init__(self, spelling, *shape):
        super().__init__()
        self.spelling, self.w = spelling, nn.Parameter(torch.randn(*shape) / 8)

    def forward(self, x):
        return self.spelling(x, self.w)


SIZES = [37, 0, 5, 54]  # tokens of each expert: none fills its blocks, and one has none
ENDS = torch.tensor(SIZES).cumsum(0, dtype=torch.int32)
MATRIX_SPELLINGS = {
    "linear": F.linear,
    "keywords": lambda x, w: F.linear(weight=w, input=x),
    "matmul": lambda x, w: x @ w.T,
    "left": lambda x, w: torch.mm(w, x.T).T,
    "addmm": lambda x, w: torch.addmm(x.new_zeros(len(w)), x, w.t()),
    "cast": lambda x, w: x @ w.double().type_as(x).T,
    "computed": lambda x, w: x @ (w / 2 + w / 2).T,
}
STACK_SPELLINGS = {
    "grouped_mm": lambda x, w: F.grouped_mm(x, w.mT, offs=ENDS),
    "fallback": lambda x, w: torch.ops.transformers.grouped_mm_fallback(x, w.mT, offs=ENDS),
    "slices": lambda x, w: torch.cat([F.linear(rows, w[i]) for i, rows in enumerate(x.split(SIZES))]),
    "unbind": lambda x, w: torch.cat([rows @ m.T for rows, m in zip(x.split(SIZES), w, strict=True)]),
    "bmm": lambda x, w: torch.bmm(x.view(4, 24, -1), w.mT).flatten(0, 1),
}


def bare_disagreement(port, recipe, name, dtype=torch.float32):
    """The largest error of y, dx and dW over two steps, since the first call decides what is followed."""
    if name in MATRIX_SPELLINGS:
        model, sizes = Bare(MATRIX_SPELLINGS[name], 24, 40), [96]
    else:
        model, sizes = Bare(STACK_SPELLINGS[name], 4, 24, 40), [24] * 4 if name == "bmm" else SIZES
    matrices = model.to(dtype).w.view(-1, 24, 40)
    x, dy = torch.randn(96, 40, dtype=dtype), torch.randn(96, 24, dtype=dtype)
    parts = []
    for matrix, rows, gradient in zip(matrices, x.split(sizes), dy.split(sizes), strict=True):
        with lab.emulate(layer := linear_with(matrix), recipe):
            parts.append(results(layer, rows, gradient) if len(rows) else [gradient, rows, 0 * matrix])
    y, dx, dw = (torch.cat(each) for each in zip(*parts, strict=True))
    ported = port(recipe, model)
    return max(max(errors(results(ported, x, dy), [y, dx, dw.view_as(model.w)])) for _ in range(2))


_COMMON = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
_COMMON |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
_ROUTED = {"moe_intermediate_size": 32, "num_experts": 4}
FAMILIES = {
    "Mixtral": {"num_local_experts": 4},
    "Qwen3Moe": _ROUTED,
    "DeepseekV3": {"moe_intermediate_size": 32, "n_routed_experts": 4, "first_k_dense_replace": 0}
    | {"n_group": 1, "topk_group": 1, "q_lora_rank": 32, "kv_lora_rank": 32},
    "GptOss": {"num_local_experts": 4},
}


def language_model(family, **settings):
    own = FAMILIES.get(family, _ROUTED)
    config = getattr(transformers, f"{family}Config")(**_COMMON | own | settings)
    return getattr(transformers, f"{family}ForCausalLM")(config)


def training_step(model, tokens):
    model.zero_grad()
    output = model(tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    return {"logits": output.logits} | {name: x.grad for name, x in model.named_parameters()}


def step_with_a_linear_for_each_expert(model, plan, tokens):
    model, linears = copy.deepcopy(model), {}
    experts = model.model.layers[0].mlp.experts
    for name in "gate_up_proj", "down_proj":
        stack = getattr(experts, name)
        layers = nn.ModuleList(map(linear_with, stack.mT if experts.is_transposed else stack))
        experts.add_module(f"{name}_linears", layers)
        linears[stack.data_ptr()] = layers

    def one_by_one(x, stack, offs):
        pairs = zip(linears[stack.data_ptr()], x.tensor_split(offs.tolist()), strict=False)
        return torch.cat([layer(rows) for layer, rows in pairs])

    with patch.object(moe, "_grouped_mm", one_by_one), lab.emulate(model, plan):
        found = training_step(model, tokens)
    for name in "gate_up_proj", "down_proj":
        stack = torch.stack([layer.weight.grad for layer in getattr(experts, f"{name}_linears")])
        found[f"model.layers.0.mlp.experts.{name}"] = stack.mT if experts.is_transposed else stack
    return found


def mixture_disagreement(port, family, plan, dtype=torch.float32):
    """The largest error of the logits and of any parameter's gradient."""
    model, tokens = language_model(family).to(dtype), torch.randint(64, (2, 32))
    expected, parameters = step_with_a_linear_for_each_expert(model, plan, tokens), list(model.parameters())
    got = training_step(port(plan, model), tokens)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    return max(errors(got.values(), [expected[name] for name in got]))


def hooked_layers():
    """Layers whose results depend on every kind of hook, and the handle of one hook."""
    layers = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(6)))
    handle = layers[0].register_forward_hook(lambda _, args, y: y + 1)
    layers[0].register_forward_pre_hook(lambda _, args: args[0] * 3)
    layers[1].register_forward_pre_hook(lambda _, a, k: ((), {"input": -a[0]}), with_kwargs=True)
    layers[1].register_forward_hook(lambda _, a, k, y: y + k["input"], with_kwargs=True)
    layers[2].register_full_backward_hook(lambda _, dx, dy: (dx[0] * 2,))
    layers[2].register_full_backward_pre_hook(lambda _, dy: (-dy[0],))
    layers[2].register_forward_hook(lambda layer, args, y: y * 2 if layer.training else y)
    prune.l1_unstructured(layers[3], "weight", 0.5)
    parametrizations.weight_norm(layers[4])
    layers[5].register_load_state_dict_pre_hook(lambda layer, *_: setattr(layer, "loaded", True))
    return layers.eval(), handle


def hooks_disagreement(port, recipe):
    (model, handle), (x, dy) = hooked_layers(), torch.randn(2, 64, 32)
    with lab.emulate(model, recipe):
        expected = results(model, x, dy)
    ported = port(recipe, model)
    got = results(ported, x, dy)
    ported.load_state_dict(ported.state_dict())
    handle.remove()
    assert ported[5].loaded and not torch.equal(ported(x), got[0])
    return max(errors(got, expected))


class SpeltOutLayer(nn.Module):
    """A TransformerEncoderLayer with two heads, whose every weight is in a Linear that gets called."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.out = layer, linear_with(layer.self_attn.out_proj.weight)
        self.qkv = linear_with(layer.self_attn.in_proj_weight)  # attention's biases start at zero

    def forward(self, x, padding):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, ~padding[:, None, None])
        x = self.layer.norm1(x + self.out(mixed.transpose(1, 2).flatten(2)))
        return self.layer.norm2(x + self.layer.linear2(self.layer.linear1(x).relu()))


def encoder_disagreement(port, recipe, whole_encoder):
    """In eval and without gradients, where torch would choose fused kernels and nested tensors."""
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True).eval()
    layer.bfloat16().float()  # Transformer Engine rounds the bias of an FP8 product to bf16
    x, padding = torch.randn(2, 16, 32), torch.arange(16) >= torch.tensor([[16], [11]])
    with torch.no_grad():
        with lab.emulate(reference := SpeltOutLayer(copy.deepcopy(layer)), recipe):
            expected = reference(x, padding)
        ported = port(recipe, nn.TransformerEncoder(layer, 1).eval() if whole_encoder else layer)
        return max(errors([ported(x, src_key_padding_mask=padding) for _ in range(2)], [expected] * 2))
