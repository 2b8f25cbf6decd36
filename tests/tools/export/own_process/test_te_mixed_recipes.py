"""Recipes beyond the presets run on Transformer Engine's real layers, quantizers and GEMM dispatch, with only
the kernels replaced."""

import copy
import random
import sys
from dataclasses import replace
from types import ModuleType

import pytest
import torch
import transformers.modeling_utils  # noqa: F401  (it looks for a GPU, so it comes before one is pretended)
from stand_ins import te_linear_kernels
from tools.export import export_checks
from tools.export.export_checks import (
    HOSTILE,
    WIDE,
    bare_disagreement,
    errors,
    language_model,
    porter,
    results,
    run,
    training_step,
)
from torch import nn
from transformer_engine.common import recipe as recipes

import precision_lab as lab
from precision_lab import Product, Scheme

TE = porter("te")
NVFP4, E5M2 = Scheme("e2m1", (1, 16), "e4m3"), Scheme("e5m2")
SQUARE, ROTATED = replace(NVFP4, block=(16, 16)), replace(NVFP4, hadamard=True)
MX, FP4 = Product("mxfp8", "mxfp8"), Product(NVFP4, NVFP4)
BLOCKS = Product("fp8_block", Scheme("e4m3", (128, 128), "pow2"), split_accumulator=True)
FOUR, ROWS = replace(NVFP4, four_over_six="mae", scale_max=256), replace(NVFP4, row_scaled=True)
FOUR_MSE, UE5M3 = replace(NVFP4, four_over_six="mse"), replace(NVFP4, scale="ue5m3")
# These floors are above the amaxes of the tests' tensors.
FLOORED, FLOORED_BLOCKS = (
    Scheme("e4m3", amax_epsilon=1000),
    Scheme("e4m3", (1, 128), "pow2", amax_epsilon=1e5),
)


@pytest.fixture(autouse=True)
def card(monkeypatch):
    te_linear_kernels.install(monkeypatch)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (10, 7))  # which has UE5M3 scales


def made_of(fprop, dgrad=WIDE, wgrad=None, **options):
    return lab.Recipe("own", fprop, dgrad, wgrad or dgrad, **options)


def dequantized(*products, **options):
    return made_of(*products, dequantized_backward=True, **options)


def by_tensor(x, weight, dy, split=False):
    return made_of(*(Product(*pair, "fp32", split) for pair in ((x, weight), (dy, weight), (dy, x))))


def exported(recipe):
    (found,) = run(lab.export(recipe, "te", nn.Linear(32, 32)))["RECIPES"].values()
    return found


def layer_and_data(dtype=torch.float32):
    """Rows and columns differ in size, so that it matters which of them share a scale."""
    layer = nn.Linear(160, 64).bfloat16().to(dtype)  # Transformer Engine rounds the bias to bf16
    x, dy = (torch.randn(2, 48, n) * torch.randn(48, 1).exp() * torch.randn(n).exp() for n in (160, 64))
    return layer, x.to(dtype), dy.to(dtype)


def disagreement(recipe, dtype=torch.float32, exporting=None):
    """The largest error of y, dx, dW and the bias's gradient."""
    layer, x, dy = layer_and_data(dtype)
    with lab.emulate(layer, recipe):
        expected = results(layer, x, dy)
    return max(errors(results(TE(exporting or recipe, layer), x, dy), expected))


BUILT_IN = {
    "MXFP8, dequantised": dequantized(MX),
    "FP8, dequantised": dequantized(Product("fp8", "fp8")),
    "FP8 blocks, dequantised": dequantized(BLOCKS),
    "NVFP4, dequantised": dequantized(Product(NVFP4, SQUARE)),
    "NVFP4, wide backward": made_of(FP4),
    "four over six": by_tensor(FOUR, FOUR, NVFP4),
    "four over six for square weights": by_tensor(NVFP4, replace(FOUR_MSE, block=(16, 16)), NVFP4),
    "four over six for x": by_tensor(FOUR_MSE, NVFP4, NVFP4),
    "four over six with two bounds": by_tensor(FOUR, replace(FOUR, scale_max=448), NVFP4),
    "row-scaled, dequantised": dequantized(Product(ROWS, NVFP4)),
    "row-scaled four over six": made_of(Product(replace(FOUR, row_scaled=True), FOUR)),
    "UE5M3": by_tensor(UE5M3, replace(UE5M3, block=(16, 16)), UE5M3),
    "amax_epsilon": by_tensor(FLOORED, "fp8", replace(E5M2, amax_epsilon=500)),
    "amax_epsilon in blocks": by_tensor("fp8_block", FLOORED_BLOCKS, "fp8_block", split=True),
}
CUSTOM = {
    "MXFP8, then NVFP4": made_of(MX, FP4),
    "MXFP8, then NVFP4 of that": dequantized(MX, FP4),
    "NVFP4, then MXFP8 of that": dequantized(Product(NVFP4, SQUARE), MX),
    "square for dgrad alone": made_of(FP4, Product(NVFP4, SQUARE), FP4),
    "wide forward": made_of(WIDE, MX),
    "wide wgrad": made_of(MX, MX, WIDE),
    "wide dgrad, dequantised": dequantized(MX, WIDE, MX),
    "bf16 backward": made_of(MX, Product("bf16", "bf16")),
    "three kinds": made_of(BLOCKS, Product(E5M2, Scheme("e4m3", scale="pow2")), FP4),
    "E5M2 activations": made_of(Product(Scheme("e5m2", (1, 32), "e8m0_up"), "mxfp8"), BLOCKS),
    "four over six by two errors": by_tensor(FOUR, FOUR_MSE, FOUR),
    "MXFP8, then four over six": made_of(MX, Product(FOUR, FOUR_MSE)),
    "row-scaled, then MXFP8": dequantized(Product(ROWS, NVFP4), MX),
    "MXFP8, then UE5M3": made_of(MX, Product(UE5M3, UE5M3)),
    "amax_epsilon, mixed": made_of(Product(FLOORED, "fp8"), replace(BLOCKS, left=FLOORED_BLOCKS)),
}
RECIPES = BUILT_IN | CUSTOM


@pytest.mark.parametrize("name", RECIPES)
def test_a_layer_computes_what_emulate_does(name):
    assert exported(RECIPES[name]).custom() == (name in CUSTOM)
    assert disagreement(RECIPES[name]) < 1e-6


@pytest.mark.parametrize("name", RECIPES)
def test_experts_compute_what_emulate_does(name):
    assert bare_disagreement(TE, RECIPES[name], "grouped_mm") < 1e-6


@pytest.mark.parametrize("name", BUILT_IN)
def test_an_export_imports_as_the_same_recipe(name):
    recipe, again = BUILT_IN[name], lab.import_recipe(exported(BUILT_IN[name]))
    assert list(again.casts()) == list(recipe.casts())
    assert again.dequantized_backward == recipe.dequantized_backward


@pytest.mark.parametrize(
    "scheme", [FOUR, FOUR_MSE, ROWS, FLOORED, FLOORED_BLOCKS], ids=lambda scheme: scheme.describe()
)
def test_the_comparison_notices_each_setting(scheme):
    plain = NVFP4 if scheme.scale_format else replace(scheme, amax_epsilon=0)
    weight, split = replace(scheme, row_scaled=False), scheme == FLOORED_BLOCKS
    recipe, without = (made_of(Product(*pair, "fp32", split)) for pair in ((scheme, weight), (plain, plain)))
    assert disagreement(recipe) < 1e-6 and disagreement(recipe, exporting=without) > 1e-3


@pytest.mark.parametrize("backward", [WIDE, MX])
def test_ue5m3_scales_keep_a_row_that_e4m3_scales_flush(backward):
    layer, x = nn.Linear(64, 32, bias=False), torch.randn(32, 64)
    x[0] *= 2**-22
    recipe = made_of(Product(UE5M3, UE5M3), backward)
    with lab.emulate(layer, recipe):
        expected = layer(x)[0]
    assert not TE(made_of(FP4, backward), copy.deepcopy(layer))(x)[0].any()
    assert errors([TE(recipe, layer)(x)[0]], [expected])[0] < 1e-6


KINDS = [
    ["fp32"],
    ["fp8", E5M2, FLOORED, Scheme("e4m3", scale="pow2")],
    ["fp8_block", FLOORED_BLOCKS, BLOCKS.right],
    ["mxfp8", Scheme("e5m2", (1, 32), "e8m0_up"), Scheme("e4m3", (32, 32), "e8m0_up")],
    [
        NVFP4,
        SQUARE,
        ROWS,
        FOUR,
        FOUR_MSE,
        replace(FOUR, block=(16, 16)),
        replace(FOUR, row_scaled=True),
        UE5M3,
    ],
    [UE5M3, replace(UE5M3, block=(16, 16)), replace(UE5M3, row_scaled=True), replace(UE5M3, scale_max=256)],
    [ROTATED, replace(ROTATED, row_scaled=True), replace(ROTATED, scale="ue5m3")],
]


def random_recipe(rng):
    kinds = [rng.choice(KINDS[:-1]), rng.choice(KINDS[:-1]), rng.choice(KINDS)]
    products = [Product(*rng.choices(kind, k=2), split_accumulator=rng.random() < 0.8) for kind in kinds]
    return made_of(*products, dequantized_backward=rng.random() < 0.3)


def test_a_random_recipe_is_refused_or_computes_what_emulate_does():
    rng, accepted = random.Random(0), 0
    for _ in range(10_000):
        recipe = random_recipe(rng)
        try:
            lab.export(recipe, "te", nn.Linear(32, 32))
        except lab.Unsupported:
            continue
        accepted += 1
        # Under UE5M3 scales, the bias is added to a product that has been rounded.
        assert disagreement(recipe, torch.bfloat16) < 2**-8, recipe
        if accepted == 30:
            break
    assert accepted == 30


@pytest.mark.parametrize("name", ["MXFP8, dequantised", "MXFP8, then NVFP4 of that"])
def test_the_comparison_notices_where_the_backward_pass_starts(name):
    assert disagreement(RECIPES[name], exporting=replace(RECIPES[name], dequantized_backward=False)) > 0.01


# Casting NVFP4 values to NVFP4 again meets many exact ties, which float32's last bit would decide.
@pytest.mark.parametrize(
    "recipe",
    [made_of(MX, FP4, Product(ROTATED, ROTATED)), by_tensor(ROWS, NVFP4, NVFP4), dequantized(FP4, FP4)],
)
def test_kernels_that_need_bf16_and_casting_twice(recipe):
    assert disagreement(recipe, torch.bfloat16) < 2**-11


def test_experts_with_whole_runs_of_the_hadamard_transform(monkeypatch):
    monkeypatch.setattr(export_checks, "SIZES", [32, 0, 16, 48])
    monkeypatch.setattr(export_checks, "ENDS", torch.tensor(export_checks.SIZES).cumsum(0, dtype=torch.int32))
    recipe = made_of(MX, FP4, Product(ROTATED, ROTATED))
    assert bare_disagreement(TE, recipe, "grouped_mm", torch.bfloat16) < 2**-11


def test_mxfp8_forward_with_the_nvfp4_presets_backward():
    layer, x, dy = layer_and_data(torch.bfloat16)
    results(layer := TE(lab.recipe("nvfp4", fprop=MX), layer), x, dy)
    (input, weight, _), (gradient, _) = layer.quantizers["scaling_fwd"], layer.quantizers["scaling_bwd"]
    backward = input.columnwise_quantizer, weight.columnwise_quantizer, gradient
    found = [(q.with_rht, q.stochastic_rounding, q.with_2d_quantization) for q in backward]
    assert found == [(True, False, False), (False, False, True), (True, True, False)]


@pytest.mark.parametrize("splits", [[True, False, True], [False, True, False]])
def test_a_custom_recipe_keeps_its_accumulators(splits):
    pairs = ("fp8", "fp8"), ("fp8", "fp8"), (E5M2, "fp8")
    recipe = made_of(*(Product(*pair, "fp32", split) for pair, split in zip(pairs, splits, strict=True)))
    assert exported(recipe).custom() and disagreement(recipe) < 1e-6
    assert te_linear_kernels.splits_seen[-3:] == splits


def test_custom_recipes_in_a_plan_with_hostile_names_save_and_load(monkeypatch):
    model = nn.Sequential()
    for name in HOSTILE:
        model.add_module(name, nn.Linear(32, 32, bias=False))
    plan = {name: replace(each, name=name) for name, each in zip(HOSTILE, CUSTOM.values(), strict=False)}
    monkeypatch.setitem(sys.modules, "trainer", trainer := ModuleType("trainer"))
    exec(lab.export(plan, "te", model), vars(trainer))
    ported, (x, dy) = trainer.prepare(copy.deepcopy(model)), torch.randn(2, 32, 32)
    with lab.emulate(model, plan):
        assert max(errors(results(ported, x, dy), results(model, x, dy))) < 1e-6
    ported.load_state_dict(ported.state_dict())  # which pickles each qfactory by its name


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_wide_heads(family):
    recipe = dequantized(MX, wide_heads=True)
    model, tokens = language_model(family), torch.randint(64, (2, 32))
    with lab.emulate(model, recipe):
        expected = training_step(model, tokens)
    got = training_step(TE(recipe, model), tokens)
    assert type(model.lm_head) is nn.Linear and max(errors(got.values(), expected.values())) < 1e-5


def test_nvfp4_for_inference():
    recipe, model = made_of(FP4, wide_heads=True), language_model("Mixtral", tie_word_embeddings=True)
    tokens = torch.randint(64, (4, 32))
    with torch.no_grad():
        with lab.emulate(model, recipe):
            expected = model(tokens).logits
        got = TE(recipe, model)(tokens).logits
    # A last bit can tip a tie in a later cast, which moves a few tokens. A wrong layer would move them all.
    assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 1e-5


PLAIN = {"disable_rht": True, "disable_stochastic_rounding": True}


def under(source, layer):
    """The layer under a recipe that no export wrote."""
    names = run(lab.export("mxfp8", "te", layer))
    names["RECIPES"]["mxfp8"] = source
    return names["prepare"](layer)


@pytest.mark.parametrize(
    "source",
    [
        recipes.MXFP8BlockScaling(backward_override="dequantized"),
        recipes.Float8CurrentScaling(backward_override="dequantized"),
        recipes.NVFP4BlockScaling(**PLAIN, nvfp4_4over6="all"),
        recipes.NVFP4BlockScaling(**PLAIN, fp8_format=recipes.Format.UE5M3),
        recipes.NVFP4BlockScaling(**PLAIN, row_scaled_activation=True, backward_override="dequantized"),
    ],
    ids=lambda source: type(source).__name__,
)
def test_an_import_computes_what_the_library_does(source):
    layer, x, dy = layer_and_data()
    with lab.emulate(layer, lab.import_recipe(source)):
        expected = results(layer, x, dy)
    assert max(errors(results(under(source, layer), x, dy), expected)) < 1e-6
