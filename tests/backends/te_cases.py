"""Run by `test_te.py` in a process of its own."""

import pytest
import te_on_cpu
import torch
from stand_ins import cuda_stand_in
from te_on_cpu import current_reference, nvfp4_reference, reference_nvfp4
from test_te import PRODUCTS, SCHEMES, check_delayed, check_emulate, check_product, check_quantize

import precision_lab as lab
from precision_lab import verify


@pytest.fixture(autouse=True)
def card():
    te_on_cpu.set_capability((10, 0))
    with cuda_stand_in() as card:
        yield card


def data(seed, *shape):
    return lab.samples.synthetic("heavy_tailed", shape, seed) * 10.0 ** (3 * seed - 6)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
@pytest.mark.parametrize("rule", ["fp32", "pow2"])
def test_emulation_equals_the_current_scaling_reference(format, rule, seed):
    x = data(seed, 48, 80)
    q, expected = (
        lab.quantize(x, lab.Scheme(format, scale=rule)),
        current_reference(x, lab.get_format(format).dtype, rule == "pow2"),
    )
    assert torch.equal(q.elements, expected.data.float()) and q.scales.item() == expected.scale.item()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("height", "rotated"), [(1, False), (16, False), (1, True)])
def test_emulation_equals_the_nvfp4_reference(height, rotated, seed):
    x = data(seed, 128, 256).bfloat16()
    q = lab.quantize(x.T if rotated else x, lab.Scheme("e2m1", (height, 16), "e4m3", hadamard=rotated))
    r = nvfp4_reference(x, height > 1, rotated)
    codes, scales, amax = (
        (r.data_t, r.scale_t, r.global_amax_col) if rotated else (r.data, r.scale, r.global_amax_row)
    )
    assert torch.equal(q.elements, reference_nvfp4.cast_from_fp4x2(codes, torch.float32))
    assert torch.equal(q.scales, scales.float()[::height]) and q.stats.amax == amax.item()


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_quantize(scheme):
    check_quantize(scheme, "cpu")


@pytest.mark.parametrize("inputs", PRODUCTS, ids=str)
def test_gemm(inputs):
    check_product(inputs, "cpu", 1e-6)


def test_a_product_does_not_depend_on_the_one_before():
    for inputs in "nvfp4", ("nvfp4", lab.Scheme("e2m1", (16, 16), "e4m3")):
        check_product(inputs, "cpu", 1e-6)


def test_delayed():
    check_delayed("cpu", 1e-6)


@pytest.mark.parametrize(("every", "split"), [(None, False), (128, True)])
def test_promotion_chooses_the_split_accumulator(every, split):
    x = torch.randn(32, 32)
    lab.gemm(x, x, inputs="fp8", hardware="h100", promote_every=every, backend="te")
    assert te_on_cpu.gemms_seen[-1]["use_split_accumulator"] is split


@pytest.mark.parametrize(
    ("capability", "settings", "message"),
    [
        ((8, 0), {"inputs": "fp8"}, "Transformer Engine says: Device compute capability 8.9"),
        ((9, 0), {"inputs": "nvfp4"}, "Transformer Engine says: .*10.0"),
        ((10, 0), {"inputs": "mxfp8", "a": torch.ones(20, 32)}, "Pad it to 32 × 32"),
        ((10, 0), {"inputs": "fp8_rowwise"}, "no quantizer for fp8_rowwise"),
        ((10, 0), {"inputs": ("fp8", "mxfp8")}, "has no GEMM for"),
        ((10, 0), {"inputs": lab.Scheme("e5m2")}, "has no GEMM for"),
        ((10, 0), {"inputs": "fp8", "accumulate": "fp16"}, "accumulates in fp32"),
    ],
)
def test_refusals_give_the_way_out(capability, settings, message):
    te_on_cpu.set_capability(capability)
    with pytest.raises(lab.Unsupported, match=f"{message}.*backend='emulated'"):
        lab.gemm(**{"a": torch.ones(32, 32), "b": torch.ones(32, 32), "backend": "te"} | settings)


def test_verify_reaches_transformer_engine(card):
    card.capability = (10, 0)
    report = verify.verify(torch.device("cpu"), real_kernels=True, size=64)
    assert report.passed and not report.unchecked
    assert sum(check.real == "te" for check in report.checks) == 12


@pytest.mark.parametrize("name", ["fp8", "fp8_current", "fp8_block", "mxfp8", "nvfp4"])
def test_emulate(name, card):
    card.capability = (10, 0) if "fp4" in name or "mx" in name else (9, 0)
    check_emulate(name, "cpu", 1e-5)
