"""Attention in exports, as far as no library is needed. `test_te_attention.py` has FP8 attention."""

import copy
from functools import partial

import pytest
import torch
from tools.export import export_checks
from tools.export.export_checks import errors, language_model, porter
from torch import nn
from torch.nn import functional as F

import precision_lab as lab
from precision_lab.tools.export.export import TARGETS
from precision_lab.tools.train.model import TinyTransformer

on_a_cpu = export_checks.on_a_cpu
FP8, BF16 = lab.recipe("mxfp8", attention="fp8"), lab.recipe("bf16", attention="bf16")


class SelfAttention(nn.Module):
    def __init__(self, spelling=F.scaled_dot_product_attention):
        super().__init__()
        self.spelling = spelling

    def forward(self, x):
        return self.spelling(x, x, x)


def by_hand(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


@pytest.mark.parametrize("target", ["torch", "torchao"])
@pytest.mark.parametrize("with_model", [True, False])
def test_a_site_runs_in_its_own_dtype(target, with_model):
    model, x = nn.Sequential(*(SelfAttention() for _ in range(3))), torch.randn(2, 2, 16, 8)
    plan = {"*.sdpa": BF16, "1.sdpa": "fp32", "2.sdpa": lab.recipe("fp32", attention="fp16")}
    expected = x
    for dtype in torch.bfloat16, torch.float32, torch.float16:
        expected = SelfAttention()(expected.to(dtype)).float()
    got = porter(target, with_model)(plan, copy.deepcopy(model))(x)
    assert torch.equal(got, expected)
    with lab.emulate(model, plan):
        assert errors([got], [model(x)])[0] < 2**-8


def test_one_recipe_whose_attention_has_another_dtype():
    x = torch.randn(2, 2, 16, 8)
    model = porter("torch")(lab.recipe("fp32", attention="fp16"), SelfAttention())
    assert torch.equal(model(x), SelfAttention()(x.half()).float())
    assert lab.export(BF16, "torch") == lab.export("bf16", "torch")


def test_a_module_that_attends_only_in_a_later_call():
    model, x = porter("torch")({"sdpa": BF16}, SelfAttention(lambda q, k, v: q)), torch.randn(2, 2, 16, 8)
    model(x)
    model.spelling = F.scaled_dot_product_attention
    assert torch.equal(model(x), SelfAttention()(x.bfloat16()).float())


def test_compiling_hides_no_attention():
    x, compiled = torch.randn(2, 2, 16, 8), partial(torch.compile, backend="eager")
    model = compiled(porter("torch")({"sdpa": BF16}, SelfAttention()))
    assert torch.equal(model(x), SelfAttention()(x.bfloat16()).float())
    with pytest.raises(ValueError, match="hand-written"):
        porter("torch")({"sdpa": BF16}, SelfAttention(compiled(by_hand)))(x)


def test_hand_written_attention_must_have_the_dtype_already():
    model, x = porter("torch")({"sdpa": BF16}, SelfAttention(by_hand)), torch.randn(2, 16, 8)
    assert torch.equal(model(x.bfloat16()), SelfAttention(by_hand)(x.bfloat16()))
    with pytest.raises(ValueError, match=r"'sdpa' .*its attention is hand-written, and not in .*16"):
        model(x)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"kv_cache": "e4m3"}, "kv_cache"),
        ({"attention": "fp8_flash"}, "attention"),
        ({"attention": "mxfp8"}, "attention"),
        ({"attention": "int8"}, "attention"),
        ({"attention": "tf32"}, "attention's q"),
        ({"attention": lab.Attention("bf16", smooth_k=True)}, "attention's smooth_k"),
        ({"attention": lab.Attention("bf16", v="fp16")}, "attention's v"),
    ],
)
def test_other_settings_are_refused_by_name(target, settings, named):
    with pytest.raises(lab.Unsupported, match=named):
        lab.export(lab.recipe("fp32", **settings), target)


@pytest.mark.parametrize(
    ("plan", "target", "message"),
    [
        (FP8, "torchao", 'only the target "te"'),
        (FP8, "megatron", "fp8_dot_product_attention has no flag"),
        (lab.recipe("mxfp8", attention=lab.Attention("fp8")), "te", "attention's p"),
        (lab.recipe("bf16", attention="fp16"), "te", "attention's q"),
        ({"*.sdpa": "mxfp8"}, "te", "only a recipe with attention="),
        ({"*": "fp16", "*.sdpa": BF16}, "megatron", "one dtype"),
        (lab.recipe("fp32", attention="bf16"), "megatron", "its attention is bf16"),
    ],
)
def test_refusals(plan, target, message):
    with pytest.raises(lab.Unsupported, match=message):
        lab.export(plan, target)


def test_the_model_says_where_attention_can_be():
    model = nn.Sequential(nn.Linear(32, 32))
    assert lab.export(FP8, "te", model) == lab.export("mxfp8", "te", model)
    with pytest.raises(lab.Unsupported, match="no module that can compute attention"):
        lab.export({"0.sdpa": FP8}, "te", model)


@pytest.mark.parametrize("with_model", [True, False])
def test_wide_attention_sets_megatrons_dtype(with_model):
    model = language_model("Mixtral") if with_model else None
    for wide in BF16, lab.recipe("fp32", attention="bf16"):
        text = lab.export({"*.self_attn": "mxfp8", "*.self_attn.sdpa": wide}, "megatron", model)
        assert "--bf16" in text and "--fp8-recipe mxfp8" in text


def test_plans_from_compare_and_search_export():
    model, batches = TinyTransformer(), [torch.randint(64, (4, 17)) for _ in range(4)]
    comparison = lab.compare(model, batches[:1], [FP8], gradients=False)
    assert "fp8_dpa=True" in lab.export(comparison.plan_keeping_wide("mxfp8", "head"), "te", model)
    searched = lab.search(model, batches, [FP8]).plan
    for plan in comparison.plan_keeping_wide("mxfp8", "block.sdpa"), searched:
        assert "'block.sdpa'" in lab.export(plan, "te", model)
