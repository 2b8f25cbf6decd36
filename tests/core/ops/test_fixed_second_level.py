"""NVFP4 with a `tensor_scale`, as servers run it."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import precision_lab as lab


def fixed(scale, **settings):
    return lab.Scheme("e2m1", (1, 16), "e4m3", tensor_scale=scale, **settings)


def served(x, scale):
    blocks = x.numpy().astype(np.float64).reshape(-1, 16)
    wanted = np.minimum(abs(blocks).max(1, keepdims=True) / 6 / scale, 448)
    steps = wanted.astype(ml_dtypes.float8_e4m3fn).astype(np.float64) * scale
    elements = np.divide(blocks, steps, out=np.zeros_like(blocks), where=steps > 0).clip(-6, 6)
    return torch.tensor(elements.astype(ml_dtypes.float4_e2m1fn) * steps).view(x.shape).float()


@pytest.mark.parametrize("scale", [2.0**-14, 2.0**-8, 1.0, 64.0])
def test_blocks_are_scaled_under_the_given_second_level(scale, device):
    x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)) * torch.logspace(-2, 1, 64)[:, None]
    q, expected = lab.quantize(x.to(device), fixed(scale)), served(x, scale)
    assert torch.equal(q.restored.cpu(), expected)
    assert q.stats.rel_error == pytest.approx(float((expected - x).norm() / x.norm()), rel=1e-4)


@pytest.mark.parametrize("hardware", [None, "b200"])
def test_a_product_uses_both_second_levels(hardware):
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 32, bias=False), torch.randn(16, 64)
    expected = served(x, 2**-6) @ served(layer.weight.detach(), 2**-10).T
    product, wide = lab.Product(fixed(2**-6), fixed(2**-10)), lab.Product("fp32", "fp32")
    recipe = lab.recipe("nvfp4_inference", fprop=product, dgrad=wide, wgrad=wide, hardware=hardware)
    with lab.emulate(layer, lab.Recipe.from_json(recipe.to_json())), torch.no_grad():
        torch.testing.assert_close(layer(x), expected, atol=1e-5, rtol=0)
        torch.testing.assert_close(layer(torch.cat([x, 100 * x]))[:16], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("target", ["te", "torchao", "megatron"])
def test_an_export_does_not_drop_it(target):
    recipe = lab.recipe("nvfp4", fprop=lab.Product(fixed(1.0), fixed(1.0)))
    with pytest.raises(lab.Unsupported):
        lab.export(recipe, target)


@pytest.mark.parametrize("settings", [{"scale": 0}, {"scale": True}, {"scale": 1, "row_scaled": True}])
def test_a_scale_that_could_not_take_effect_is_refused(settings):
    with pytest.raises(ValueError, match="tensor_scale"):
        fixed(**settings)
