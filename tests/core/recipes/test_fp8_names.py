"""The scheme "fp8" is current scaling, and the recipe "fp8" is delayed. Each also has a name that says so.

The expected values come from torch's own FP8 dtype.
"""

import pytest
import torch
from torch import nn

import precision_lab as lab


def in_e4m3(x, amax):
    """Returns x rounded to E4M3, under the scale that takes `amax` to the format's largest value."""
    scale = 448 / amax
    return (x * scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() / scale


def currently_scaled(x):
    return in_e4m3(x, x.abs().max())


def assert_near(got, expected):
    """The tolerance is for the order of float32 sums. Rounding to E4M3 costs about 3%."""
    assert (got - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("name", ["fp8", "fp8_current"])
def test_the_scheme_scales_each_tensor_by_its_own_amax(name):
    for size in 1e-6, 1e6:  # both are outside E4M3's range
        a, b = size * torch.randn(16, 32), torch.randn(32, 16)
        assert_near(lab.quantize(a, name).values, currently_scaled(a))
        assert_near(lab.gemm(a, b, inputs=name).values, currently_scaled(a) @ currently_scaled(b))


def test_a_product_takes_fp8_current_for_its_operands():
    product = lab.Product("fp8_current", "fp8_current")
    assert product == lab.Product(lab.Scheme("e4m3"), lab.Scheme("e4m3"))
    layer, x = nn.Linear(32, 16, bias=False), 1e6 * torch.randn(8, 32)
    with lab.emulate(layer, lab.recipe("fp32", fprop=product)):
        y = layer(x)
    assert_near(y, currently_scaled(x) @ currently_scaled(layer.weight.detach()).T)


def test_fp8_delayed_is_the_recipe_fp8():
    recipe = lab.recipe("fp8_delayed")
    assert recipe == lab.recipe("fp8") != lab.recipe("fp8_current")
    assert (recipe.fprop.left, recipe.dgrad.left) == (lab.Delayed("e4m3"), lab.Delayed("e5m2"))
    assert lab.recipe("fp8_delayed", hardware="h100") == lab.recipe("fp8", hardware="h100")


@pytest.mark.parametrize("plan", ["fp8", "fp8_delayed", {"0": "fp8_delayed"}], ids=str)
def test_the_recipe_scales_each_step_by_the_amax_of_the_one_before(plan):
    model, x = nn.Sequential(nn.Linear(32, 16, bias=False)), torch.randn(8, 32)
    weight = model[0].weight.detach()
    with lab.emulate(model, plan):
        first, second = model(x), model(4 * x)
    assert_near(first, in_e4m3(x, 448) @ in_e4m3(weight, 448).T)  # the first step is unscaled
    assert_near(second, in_e4m3(4 * x, x.abs().max()) @ currently_scaled(weight).T)  # and this one clips


def test_a_plan_with_fp8_delayed_is_saved_as_one_with_fp8(tmp_path):
    path = lab.save_plan({"*": "fp8_delayed", "head": "fp8_current"}, tmp_path / "long.json")
    assert lab.load_plan(path) == {"*": lab.RECIPES["fp8"], "head": lab.RECIPES["fp8_current"]}
    short = lab.save_plan({"*": "fp8", "head": "fp8_current"}, tmp_path / "short.json")
    assert path.read_text() == short.read_text()


@pytest.mark.parametrize(
    ("target", "words"), [("te", "DelayedScaling("), ("megatron", "--fp8-recipe delayed")]
)
def test_fp8_delayed_exports_as_delayed_scaling(target, words):
    assert words in lab.export("fp8_delayed", target) and words not in lab.export("fp8_current", target)
    assert lab.export("fp8_delayed", target) == lab.export("fp8", target)


def test_fp8_delayed_is_refused_where_no_history_is_kept():
    with pytest.raises(lab.Unsupported, match="delayed"):
        lab.export("fp8_delayed", "torchao")
    with pytest.raises(ValueError, match="fp8_delayed"):
        lab.quantize(torch.ones(2), "fp8_delayed")
