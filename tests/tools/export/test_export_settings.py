"""Each target expresses a setting or refuses it by name, and `wide_heads` becomes entries of the plan."""

from dataclasses import replace

import pytest
import torch
from tools.export import export_checks
from tools.export.export_checks import WIDE, disagreement, language_model, network, run
from torch import nn

import precision_lab as lab
from precision_lab import Product, Scheme
from precision_lab.tools.export.export import TARGETS, export

on_a_cpu = export_checks.on_a_cpu
MX, FP4 = Product("mxfp8", "mxfp8"), Product("nvfp4", "nvfp4")
NVFP4 = Scheme("e2m1", (1, 16), "e4m3")
ROTATED, TILES = replace(NVFP4, hadamard=True), Scheme("e4m3", (128, 128))
FOUR, ROWS = replace(NVFP4, four_over_six="mae"), replace(NVFP4, row_scaled=True)
UE5M3 = replace(NVFP4, scale="ue5m3")


def forward_only(x, weight=None, **options):
    return lab.Recipe("own", Product(x, weight or x), WIDE, WIDE, **options)


def mxfp8(**parts):
    return lab.recipe("mxfp8", **parts)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (mxfp8(dgrad=Product("nvfp4", "mxfp8")), r"dgrad multiplies dy \(NVFP4\) by weight \(MXFP8\)"),
        (mxfp8(fprop=Product("fp32", "nvfp4")), r"fprop multiplies x \(unquantised\) by weight"),
        (mxfp8(dgrad=Product(ROTATED, ROTATED)), "dgrad dy is .*Hadamard"),
        (mxfp8(wgrad=Product("mxfp4", "mxfp4")), "wgrad dy is .e2m1, e8m0_floor"),
        (mxfp8(wgrad=Product("tf32", "tf32")), "wgrad dy is .tf32"),
        (mxfp8(wgrad=Product(Scheme("e5m2"), Scheme("e5m2"))), "both operands of wgrad are e5m2"),
        (mxfp8(dgrad=Product(TILES, TILES, "fp32", True)), "both operands of dgrad have 128×128"),
        (mxfp8(dgrad=Product("fp8_block", "fp8_block")), "dgrad split_accumulator"),
        (mxfp8(dgrad=Product(replace(NVFP4, block=(16, 16)), NVFP4)), "dgrad dy has 16×16 blocks"),
        (mxfp8(dgrad=replace(FP4, accumulate="fp16")), "dgrad accumulate"),
        (lab.recipe("nvfp4", param_dtype="fp16", output_dtype="fp16"), "Hadamard transform takes bf16"),
        (lab.recipe("fp8", dequantized_backward=True), "dequantized_backward"),
        (lab.recipe("fp8", wgrad=FP4), "wgrad dy is .e2m1"),
        (forward_only(NVFP4, ROWS), "fprop weight is row_scaled"),
        (forward_only(replace(ROWS, rounding="stochastic"), NVFP4), "row_scaled and stochastic"),
        (forward_only(replace(UE5M3, row_scaled=True), UE5M3), "row_scaled and ue5m3"),
        (forward_only(UE5M3, NVFP4), r"x \(NVFP4 with ue5m3 scales\) by weight \(NVFP4\)"),
        (mxfp8(wgrad=Product(NVFP4, ROWS)), "wgrad x has row_scaled, which needs the same scheme in fprop"),
        (mxfp8(dgrad=Product(NVFP4, replace(FOUR, block=(16, 16)))), "dgrad weight has four_over_six in 16"),
        (forward_only(replace(FOUR, scale_max=128)), "differ in scale_max"),
    ],
)
def test_what_transformer_engine_cannot_run(recipe, message):
    with pytest.raises(lab.Unsupported, match=f"^te cannot express .*{message}"):
        export(recipe, "te")


@pytest.mark.parametrize(
    ("recipe", "target", "message"),
    [
        (mxfp8(dequantized_backward=True), "torchao", "dequantized_backward"),
        (lab.recipe("fp8_rowwise", dequantized_backward=True), "torchao", "dequantized_backward"),
        (mxfp8(dequantized_backward=True), "megatron", "dequantized_backward"),
        (lab.recipe("tf32", dequantized_backward=True), "torch", "dequantized_backward"),
        (mxfp8(dgrad=FP4, wgrad=FP4), "torchao", "dgrad dy is .e2m1"),
        (mxfp8(dgrad=FP4, wgrad=FP4), "megatron", "dgrad dy is .e2m1"),
        (mxfp8(fprop=WIDE), "megatron", "fprop x is .fp32"),
        (lab.recipe("nvfp4", param_dtype="fp16", output_dtype="fp16"), "megatron", "fp16 needs NVFP4's"),
        (forward_only(NVFP4, wide_heads=True), "megatron", "fprop weight is .*1×16.*16×16"),
        (forward_only(NVFP4, wide_heads=True), "torchao", "NVFP4TrainingConfig is another recipe"),
        *((lab.recipe("bf16", wide_heads=True), target, "wide_heads needs the model") for target in TARGETS),
    ],
)
def test_what_the_other_targets_cannot_run(recipe, target, message):
    with pytest.raises(lab.Unsupported, match=f"^{target} cannot express .*{message}"):
        export(recipe, target)


def own_scales(blocks):
    return blocks.abs().amax(-1) / 448


def in_each_operand(recipe, **settings):
    """The recipe, with these settings changed in all of its casts."""
    products = recipe.fprop, recipe.dgrad, recipe.wgrad
    changed = [
        replace(each, left=replace(each.left, **settings), right=replace(each.right, **settings))
        for each in products
    ]
    return lab.Recipe("own", *changed)


CURRENT = lab.recipe("fp8_current")
EVERYWHERE_REFUSED = [
    (in_each_operand(CURRENT, scale="mse"), "mse scale"),
    (in_each_operand(CURRENT, scale=own_scales), "your function own_scales"),
    (in_each_operand(mxfp8(), hadamard=32), "Hadamard 32"),
    (forward_only(Scheme("int8", (1, -1), zero_point=True)), "zero_point=True"),
    (forward_only(Scheme("int4", (1, 32), convention="torchao")), "convention='torchao'"),
    (forward_only("bf16", "int4", wide_heads=True), "fprop weight is .*int4.*no integer"),
    (forward_only("nf4"), "nf4.*look-up format"),
]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("recipe", "message"), EVERYWHERE_REFUSED)
def test_what_no_target_has(recipe, message, target):
    with pytest.raises(lab.Unsupported, match=f"^{target} cannot express .*{message}"):
        export(recipe, target)


@pytest.mark.parametrize("target", ["torchao", "torch", "megatron"])
@pytest.mark.parametrize(
    ("recipe", "setting"),
    [
        (in_each_operand(CURRENT, amax_epsilon=1e-4), "amax_epsilon"),
        (forward_only(FOUR, NVFP4), "four.over.six"),
        (forward_only(ROWS, NVFP4), "row_scaled|second level per row"),
        (in_each_operand(lab.recipe("nvfp4"), scale="ue5m3"), "ue5m3"),
    ],
)
def test_what_only_transformer_engine_has(recipe, setting, target):
    assert "def prepare" in export(recipe, "te")
    with pytest.raises(lab.Unsupported, match=f"^{target} cannot express .*({setting})"):
        export(recipe, target)


@pytest.mark.parametrize("target", ["te", "megatron"])
@pytest.mark.parametrize(
    ("recipe", "setting"),
    [
        (lab.recipe("nvfp4", wgrad=Product(*[replace(NVFP4, hadamard=64)] * 2)), "hadamard"),
        (in_each_operand(lab.recipe("nvfp4"), scale_max=256), "scale_max"),
    ],
)
def test_nvfp4_settings_that_no_kernel_has(recipe, setting, target):
    with pytest.raises(lab.Unsupported, match=f"^{target} cannot express .*differ in .*{setting}"):
        export(recipe, target)


def test_dequantising_what_was_never_quantised_changes_nothing():
    assert export(lab.recipe("bf16", dequantized_backward=True), "torch") == export("bf16", "torch")


def test_wide_heads_compute_what_emulate_does():
    recipe = mxfp8(wide_heads=True)
    for plan in recipe, {"*": recipe, "head": recipe}, {"h*": recipe}:
        assert disagreement(plan, "torchao", network()) < 1e-6


def test_wide_heads_are_named_in_the_plan():
    recipe, wide = mxfp8(wide_heads=True), "wide under mxfp8"
    found = run(export(recipe, "torchao", language_model("Mixtral")))["PLAN"]
    assert found == {"*": "mxfp8", "lm_head": wide, "model.layers.0.mlp.gate": wide}


def test_wide_heads_excuse_an_odd_vocabulary():
    model = nn.ModuleDict({"body": nn.Linear(32, 32), "lm_head": nn.Linear(32, 50)})
    prepared = run(export(mxfp8(wide_heads=True), "torchao", model))["prepare"](model)
    assert [type(layer) is torch.nn.Linear for layer in prepared.values()] == [False, True]


def test_a_glob_that_outranks_a_wide_head_is_refused():
    with pytest.raises(lab.Unsupported, match=r"wide_heads for 'head': the glob 'head\*'"):
        export({"head": "bf16", "head*": mxfp8(wide_heads=True)}, "torchao", network())
