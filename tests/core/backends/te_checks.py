"""Comparisons of the "te" backend with the emulation, which run both on a GPU and on a stand-in."""

import pytest
import torch

import precision_lab as lab

SQUARE = [
    lab.Scheme("e4m3", (128, 128), "pow2"),
    lab.Scheme("e4m3", (32, 32), "e8m0_up"),
    lab.Scheme("e2m1", (16, 16), "e4m3"),
]
VARIANTS = [
    "nvfp4_4over6",
    lab.Scheme("e2m1", (1, 16), "e4m3", row_scaled=True),
    lab.Scheme("e4m3", amax_epsilon=1e4),
]
SCHEMES = [
    *("fp8", "fp8_block", "mxfp8", "nvfp4", *SQUARE, *VARIANTS),
    lab.Scheme("e4m3", (1, 128), "pow2", amax_epsilon=4.0),
    lab.Scheme("e2m1", (1, 16), "ue5m3"),
    lab.Scheme("e5m2", scale="pow2"),
    lab.Scheme("e5m2", (1, 128)),
    lab.Scheme("e4m3", scale=0.01),
    lab.Scheme("e2m1", (1, 16), "e4m3", hadamard=True),
]
PRODUCTS = [
    *("fp8", "fp8_block", "mxfp8", "nvfp4", lab.Scheme("e4m3", scale="pow2"), lab.Scheme("e4m3", (1, 128))),
    *zip(("fp8_block", "mxfp8", "nvfp4"), SQUARE, strict=True),
    *VARIANTS,
    lab.Scheme("e2m1", (1, 16), "e4m3", hadamard=64),
]


def check_quantize(scheme, device):
    x = lab.samples.synthetic("heavy_tailed", (2, 80, 160)).to(device, torch.bfloat16)
    real, emulated = lab.quantize(x, scheme, backend="te"), lab.quantize(x, scheme)
    assert (real.backend, real.explain(5).value) == ("te", emulated.explain(5).value)
    for field in "scales", "elements", "values":
        assert torch.equal(getattr(real, field), getattr(emulated, field))
    assert vars(real.stats) == pytest.approx(vars(emulated.stats), rel=1e-4, abs=1e-8)


def assert_close(real, emulated, tolerance):
    assert (
        real.backend == "te" and (real.values - emulated.values).norm() < tolerance * emulated.values.norm()
    )
    assert real.stats.input_error == pytest.approx(emulated.stats.input_error)


def check_product(inputs, device, tolerance):
    a, b, c = (torch.randn(shape, device=device) for shape in ((2, 32, 256), (256, 160), (160,)))
    assert_close(*(lab.gemm(a, b, c, inputs, backend=name) for name in ("te", "emulated")), tolerance)


def check_delayed(device, tolerance):
    scalers = {
        name: (lab.DelayedScaler(history=2), lab.DelayedScaler(margin=1)) for name in ("te", "emulated")
    }
    for size in 1, 50, 1, 1, 1:
        a, b = torch.randn(32, 64, device=device) * size, torch.randn(64, 32, device=device) / 50
        assert_close(
            *(lab.gemm(a, b, inputs=pair, backend=name) for name, pair in scalers.items()), tolerance
        )
        for real, emulated in zip(*scalers.values(), strict=True):
            real.update()
            emulated.update()
            assert real.state_dict() == emulated.state_dict() and real.encode_scale != 1


def check_emulate(name, device, tolerance):
    layer, (x, dy) = torch.nn.Linear(128, 128, device=device), torch.randn(2, 64, 128, device=device)
    chosen, results = lab.recipe(name), []
    if name == "nvfp4":  # the two backends draw different random numbers
        rotated = lab.Product(chosen.wgrad.right, chosen.wgrad.right)
        chosen = lab.recipe(name, dgrad=chosen.fprop, wgrad=rotated)
    for backend in "te", "emulated":
        with lab.emulate(layer, chosen, backend) as run:
            for _ in range(2):
                y = layer(x.requires_grad_())
                gradients = torch.autograd.grad(y, (x, layer.weight), dy)
        assert set(run.table().backend) == {backend}
        results.append((y, *gradients))
    assert all(
        (real - emulated).norm() < tolerance * emulated.norm()
        for real, emulated in zip(*results, strict=True)
    )
