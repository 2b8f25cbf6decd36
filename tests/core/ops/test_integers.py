"""Integers and NF4, against a plain oracle, torchao and compressed-tensors."""

import math
import random

import numpy as np
import pytest
import torch
from oracles import plain_ops
from oracles.plain_ops import assert_same_bits, numpy

import precision_lab as lab

BLOCKS = [None, (1, -1), (-1, 1), (1, 16), (1, 128), (32, 1), (16, 16), (3, 5), (7, -1)]


def lopsided(*shape):
    """Heavy tails, with a row of zeros, a row above zero and a row below it."""
    x = torch.randn(shape) * torch.randn(shape).exp()
    x[0], x[1], x[2] = 0, x[1].abs() + 1, -x[2].abs()
    return x


@pytest.mark.parametrize("seed", range(18))
def test_random_problems_equal_the_oracle(seed, device):
    pick, block, zero_point = random.Random(seed).choice, BLOCKS[seed % 9], seed % 2 == 1
    bits, x = 2 + seed % 7, lopsided(pick([3, 17, 40]), pick([1, 33, 150])) * pick([1, 1e-20, 1e20])
    x = pick([x, x.T, x[:, ::2]]).to(device, pick([torch.float32, torch.bfloat16]))
    q = lab.quantize(x, lab.Scheme(f"int{bits}", block, zero_point=zero_point))
    exact, zeros = numpy(x), q.zero_points if zero_point else torch.zeros_like(q.scales)
    for place, tile in plain_ops.tiles(x.shape, block):
        expected = plain_ops.integer_block(exact[tile], bits, zero_point)
        for got, wanted in zip(
            (q.values[tile], q.elements[tile], q.scales[place], zeros[place]), expected, strict=True
        ):
            np.testing.assert_array_equal(numpy(got), wanted)
    error = (q.values.double() - x.double()).norm() / x.double().norm()
    assert q.stats.rel_error == pytest.approx(float(error), rel=1e-5)
    assert q.stats.flushed_fraction == int(((q.values == 0) & (x != 0)).sum()) / x.numel()
    assert q.stats.subnormal_fraction == 0 and (zero_point or q.stats.clipped_fraction == 0)


@pytest.mark.parametrize("zero_point", [False, True])
@pytest.mark.parametrize(("bits", "width"), [(2, 32), (4, 128), (5, 16), (8, 256)])
def test_equals_torchao(bits, width, zero_point, device):
    ao = pytest.importorskip("torchao.quantization.quant_primitives")
    x, block, ends = lopsided(12, 256), (1, width), (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    x[3] *= 1e-9  # under the floor of its scales
    mapping = ao.MappingType.ASYMMETRIC if zero_point else ao.MappingType.SYMMETRIC
    scales, zeros = ao.choose_qparams_affine(x, mapping, block, torch.int8, *ends, eps=torch.finfo().eps)
    codes = ao.quantize_affine(x, block, scales, zeros, torch.int8, *ends)
    q = lab.quantize(
        x.to(device), lab.Scheme(f"int{bits}", block, zero_point=zero_point, convention="torchao")
    )
    assert_same_bits(q.scales, scales.view(12, -1))
    assert_same_bits(q.elements, codes)
    assert_same_bits(q.values, ao.dequantize_affine(codes, block, scales, zeros, torch.int8, *ends))


def test_int8_by_rows_equals_torchaos_tensor():
    ao = pytest.importorskip("torchao.quantization")
    x = lopsided(64, 200)
    q = lab.quantize(x, lab.Scheme("int8", (1, -1), convention="torchao"))
    assert_same_bits(q.values, ao.Int8Tensor.from_hp(x, ao.PerRow()).dequantize())


@pytest.mark.parametrize("zero_point", [False, True])
@pytest.mark.parametrize(("bits", "width"), [(2, 32), (4, 128), (5, 16), (8, 256)])
def test_equals_compressed_tensors(bits, width, zero_point, device):
    library = pytest.importorskip("compressed_tensors.quantization")
    x = lopsided(12, 256)[int(zero_point) :]  # its zero point for a block of zeros is 0 / 0
    settings = library.QuantizationArgs(num_bits=bits, symmetric=not zero_point, group_size=width)
    scales, zeros = library.utils.calculate_qparams(*x.unflatten(1, (-1, width)).aminmax(dim=2), settings)
    scheme = lab.Scheme(f"int{bits}", (1, width), zero_point=zero_point, convention="compressed_tensors")
    q = lab.quantize(x.to(device), scheme)
    assert_same_bits(q.scales, scales)
    assert_same_bits(q.elements, library.quantize(x, scales, zeros, settings, torch.int8))
    assert torch.equal(q.values.cpu(), library.fake_quantize(x, scales, zeros, settings))


def test_nf4_has_the_levels_of_its_definition():
    np.testing.assert_allclose(lab.FORMATS["nf4"].levels, plain_ops.nf4_levels(), rtol=0, atol=3e-7)


def test_nf4_takes_the_nearest_level(device):
    x = lopsided(9, 128)[1:]
    q, levels = lab.quantize(x.to(device), "nf4"), torch.tensor(lab.FORMATS["nf4"].levels)
    scales = x.view(-1, 64).abs().amax(1, keepdim=True)
    nearest = levels[((x.view(-1, 64) / scales)[..., None] - levels).abs().argmin(-1)]
    assert_same_bits(q.values, (nearest * scales).view(x.shape))


def test_nf4_elements_equal_torchaos(device):
    """Its scales are quantised again, which a scheme does not do."""
    ao = pytest.importorskip("torchao.quantization.quantize_.workflows.nf4.nf4_tensor")
    x = lopsided(17, 256)[1:].contiguous()
    theirs = ao.to_nf4(x, 64, 16)
    codes = torch.stack([theirs.quantized_data >> 4, theirs.quantized_data & 15], -1).view(x.shape)
    q = lab.quantize(x.to(device), lab.Scheme("nf4", (1, 64), convention="torchao"))
    assert_same_bits(q.elements, theirs.nf4[codes.long()])


@pytest.mark.parametrize("name", ["int2", "int5", "int8", "nf4"])
def test_a_cast_rounds_to_the_right_level_in_every_mode(name, device):
    levels = np.sort(np.float32(lab.FORMATS[name].levels))
    step = np.diff(levels)
    x = np.concatenate(
        [levels, levels[:-1] + step / 4, levels[1:] - step / 4, [-1e30, 1e30, np.inf]], dtype="f"
    )
    held = np.clip(x, levels[0], levels[-1])
    below, above = levels[np.searchsorted(levels, held, "right") - 1], levels[np.searchsorted(levels, held)]
    nearest = np.where(above - held < held - below, above, below)
    expected = {"nearest_even": nearest, "nearest_away": nearest, "up": above, "down": below}
    for rounding, wanted in (expected | {"toward_zero": np.where(x < 0, above, below)}).items():
        assert_same_bits(lab.cast(torch.from_numpy(x).to(device), name, rounding), wanted)


def test_ties_between_integers(device):
    x = torch.tensor([-2.5, -0.5, 0.5, 1.5, 2.5, math.nan], device=device)
    assert_same_bits(lab.cast(x, "int4"), np.float32([-2, 0, 0, 2, 2, math.nan]))
    assert_same_bits(lab.cast(x, "int4", "nearest_away"), np.float32([-3, -1, 1, 2, 3, math.nan]))


@pytest.mark.parametrize(("name", "value", "step"), [("int4", -2.3, 1), ("nf4", 0.8, 0.28)])
def test_stochastic_rounding_has_no_bias(name, value, step):
    rounded = lab.cast(torch.full((40_000,), value), name, "stochastic", seed=0)
    assert len(rounded.unique()) == 2 and abs(rounded.mean() - value) < 4 * step / 2 / 200


def test_explain_shows_the_zero_point():
    q = lab.quantize(torch.tensor([-1.0, 0.0, 3.2, 14.0]), lab.Scheme("int4", zero_point=True))
    step = q.explain(2)
    assert (step.zero_point, step.below, step.above, step.element, step.value) == (-7, -4, -3, -4, 3)
    assert "the zero point" in repr(step)


def test_a_sweep_over_the_names_gains_with_every_bit():
    x = torch.randn(8, 128) / 100
    errors = np.array([lab.quantize(x, f"int{bits}").stats.rel_error for bits in range(2, 9)])
    assert (errors[1:] < 0.55 * errors[:-1]).all()


def test_bits_count_the_scales_and_the_zero_points():
    schemes = lab.SCHEMES["int8"], lab.SCHEMES["int4"], lab.Scheme("int4", (1, 32), zero_point=True)
    assert [scheme.bits_per_value for scheme in schemes] == [8, 4.25, 4 + 36 / 32]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lab.Scheme("e4m3", zero_point=True), "int2 to int8"),
        (lambda: lab.Scheme("int4", (1, 32), "e8m0_up", zero_point=True), "needs scale='fp32' or 'mse'"),
        (lambda: lab.Scheme("int4", convention="gptq"), "torchao, compressed_tensors"),
        (lambda: lab.Scheme("e4m3", convention="torchao"), "no meaning for e4m3"),
        (lambda: lab.cast(torch.ones(1), "int8", saturate=False), "saturate"),
        (lambda: lab.gemm(torch.ones(4, 4), torch.ones(4, 4), accumulate="int8"), "floating-point"),
        (lambda: lab.gemm(torch.ones(4, 4), torch.ones(4, 4), inputs="int8", hardware="h100"), "hardware="),
    ],
)
def test_bad_settings_name_the_cause(call, message):
    with pytest.raises((TypeError, ValueError, lab.Unsupported), match=message):
        call()
