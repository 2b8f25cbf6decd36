"""The "te" backend on Transformer Engine's real classes. `test_te.py` runs this in a process of its own."""

from types import SimpleNamespace

import pytest
import torch
from core.backends.te_checks import (
    PRODUCTS,
    SCHEMES,
    check_delayed,
    check_emulate,
    check_product,
    check_quantize,
)
from stand_ins import adders, te_on_cpu
from stand_ins.cuda_card import cuda_stand_in
from stand_ins.te_on_cpu import current_reference, nvfp4_reference, reference_nvfp4

import precision_lab as lab
from precision_lab.tools.verify import verify


@pytest.fixture(autouse=True)
def card(monkeypatch):
    with cuda_stand_in() as card:
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=card.capability[0])
        )
        monkeypatch.setattr(te_on_cpu, "adder", card.adder)
        become(card, (10, 0))
        yield card


def become(card, capability):
    card.capability = capability
    te_on_cpu.set_capability(capability)


def has_fp32_blocks(inputs):
    return isinstance(inputs, lab.Scheme) and inputs.block is not None and inputs.scale == "fp32"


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


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("rule", ["fp32", "pow2"])
def test_emulation_equals_the_reference_with_an_amax_epsilon(rule, seed):
    x = data(seed, 48, 80) * (seed > 0)  # zeros, then amaxes on both sides of the floor
    q = lab.quantize(x, lab.Scheme("e4m3", scale=rule, amax_epsilon=0.7))
    expected = current_reference(x, torch.float8_e4m3fn, rule == "pow2", 0.7)
    assert torch.equal(q.elements, expected.data.float()) and q.scales.item() == expected.scale.item()


UE5M3 = {"scale_dtype": te_on_cpu.te.DType.kFloat8UE5M3}
FOUR_OVER_SIX, BY_ROW = {"nvfp4_use_4over6": True}, {"row_scaled_nvfp4": True}
SQUARED = FOUR_OVER_SIX | {"nvfp4_4over6_err_mode": "MSE"}
NVFP4_VARIANTS = [
    (lab.SCHEMES["nvfp4_4over6"], FOUR_OVER_SIX | {"nvfp4_e4m3_max": 256}),
    (lab.Scheme("e2m1", (1, 16), "e4m3", four_over_six="mse"), SQUARED),
    (lab.Scheme("e2m1", (16, 16), "e4m3", four_over_six="mae"), FOUR_OVER_SIX),
    (lab.Scheme("e2m1", (16, 16), "e4m3", four_over_six="mse"), SQUARED),
    (lab.Scheme("e2m1", (1, 16), "e4m3", four_over_six="mae", row_scaled=True), FOUR_OVER_SIX | BY_ROW),
    (lab.Scheme("e2m1", (1, 16), "e4m3", row_scaled=True), BY_ROW),
    (lab.Scheme("e2m1", (1, 16), "e4m3", scale_max=256), {"nvfp4_e4m3_max": 256}),
    (lab.Scheme("e2m1", (1, 16), "ue5m3"), UE5M3),
    (lab.Scheme("e2m1", (16, 16), "ue5m3"), UE5M3),
    (lab.Scheme("e2m1", (1, 16), "ue5m3", row_scaled=True), UE5M3 | BY_ROW),
]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("scheme", "options"), NVFP4_VARIANTS, ids=str)
def test_emulation_equals_the_reference_in_each_variant_of_nvfp4(scheme, options, seed):
    x = data(seed, 96, 256) * 2.0 ** torch.linspace(-36, 0, 256).round()  # down to subnormal scales
    x[5], x[16:32, -16:] = 0, 0
    x[32:48] = x[32:48].abs().amax() / 24 * torch.randint(-24, 25, (16, 256))  # a grid, for ties
    x = x.bfloat16() if seed % 2 else x
    q, height = lab.quantize(x, scheme), scheme.block[0]
    r = nvfp4_reference(x, height > 1, **options)
    scales = (
        reference_nvfp4._nvfp4_scale_to_float32(r.scale, UE5M3["scale_dtype"])
        if "scale_dtype" in options
        else r.scale.float()
    )
    assert torch.equal(q.elements, reference_nvfp4.cast_from_fp4x2(r.data, torch.float32))
    assert torch.equal(q.scales, scales[::height])
    largest = options.get("nvfp4_e4m3_max", 114688 if "scale_dtype" in options else 448)
    second_level = r.global_amax_row.view(-1, 1) / torch.tensor([6.0 * largest])
    assert torch.equal(q.values, q.elements * scales.repeat_interleave(16, 1) * second_level)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_quantize(scheme, card):
    become(card, (9, 0) if has_fp32_blocks(scheme) else (10, 0))
    check_quantize(scheme, "cpu")


@pytest.mark.parametrize("inputs", PRODUCTS, ids=str)
def test_gemm(inputs, card):
    become(card, (9, 0) if has_fp32_blocks(inputs) else (10, 0))
    check_product(inputs, "cpu", 1e-6)


def test_a_product_does_not_depend_on_the_one_before():
    for inputs in "nvfp4", ("nvfp4", lab.Scheme("e2m1", (16, 16), "e4m3")):
        check_product(inputs, "cpu", 1e-6)


def test_delayed():
    check_delayed("cpu", 1e-6)


@pytest.mark.parametrize(("every", "split"), [(None, False), (128, True)])
def test_promotion_chooses_the_split_accumulator(every, split, card):
    become(card, (9, 0))
    x = torch.randn(32, 32)
    lab.gemm(x, x, inputs="fp8", hardware="h100", promote_every=every, backend="te")
    assert te_on_cpu.splits_seen[-1] is split


@pytest.mark.parametrize(
    ("capability", "settings", "message"),
    [
        ((8, 0), {"inputs": "fp8"}, "Transformer Engine says: Device compute capability 8.9"),
        ((9, 0), {"inputs": "nvfp4"}, "Transformer Engine says: .*10.0"),
        ((10, 0), {"inputs": "mxfp8", "a": torch.ones(20, 32)}, "Pad it to 32 × 32"),
        ((10, 0), {"inputs": "fp8_rowwise"}, "no quantizer for fp8_rowwise"),
        ((10, 0), {"inputs": "int8"}, "no quantizer for int8"),
        ((10, 0), {"inputs": lab.Scheme("e2m1", (1, 16), "ue5m3")}, "UE5M3 scales in a cuDNN kernel"),
        ((10, 0), {"inputs": "bf16"}, "no quantizer for bf16"),
        ((10, 0), {"inputs": lab.Scheme("e4m3", (1, 128))}, "on Blackwell.*Use scale='pow2'"),
        ((10, 0), {"inputs": ("fp8", "mxfp8")}, "has no GEMM for"),
        ((10, 0), {"inputs": lab.Scheme("e5m2")}, "has no GEMM for"),
        ((10, 0), {"inputs": "fp8", "accumulate": "fp16"}, "accumulates in fp32"),
    ],
)
def test_refusals_give_the_way_out(capability, settings, message, card):
    become(card, capability)
    with pytest.raises(lab.Unsupported, match=f"{message}.*backend='emulated'"):
        lab.gemm(**{"a": torch.ones(32, 32), "b": torch.ones(32, 32), "backend": "te"} | settings)


def test_fp32_block_scales_are_refused_on_blackwell():
    with pytest.raises(lab.Unsupported, match="Use scale='pow2'"):
        lab.quantize(torch.ones(128, 128), lab.Scheme("e4m3", (128, 128)), backend="te")


def test_verify_reaches_transformer_engine(card, monkeypatch):
    def only_te(trials, report, run=verify.run_trials):  # the stand-in quantises FP8 blocks slowly
        run((each for each in trials if each[0].real == "te" and "under fp8_b" not in each[0].op), report)

    monkeypatch.setattr(verify, "run_trials", only_te)
    card.adder.cores = {kind: adders.B200[kind] for kind in ("fp8", "mxfp8")}
    report = verify.verify(torch.device("cpu"), real_kernels=True, size=32)
    assert report.passed, [check for check in report.checks if not check.passed]
    assert [line.partition(":")[0] for line in report.unchecked if " on te" in line] == [
        "long sum, fp8_block on te"
    ]
    ran = {check.op for check in report.checks if check.real == "te"}
    assert {"quantize nvfp4", "gemm mxfp8", "one instruction, fp8", "experts under nvfp4"} <= ran


@pytest.mark.parametrize(("always_fast", "failed"), [(None, []), (True, ["dgrad", "wgrad", "fp8_block"])])
def test_verify_sees_how_transformer_engine_adds(always_fast, failed, card):
    become(card, (9, 0))
    card.adder.cores, card.adder.always_fast = adders.H100, always_fast
    report = verify.VerifyReport({}, {})
    verify.run_trials(verify.Card(torch.device("cpu"), 32, []).trials("te"), report)
    assert [
        check.op.removesuffix(", split").split()[-1] for check in report.checks if not check.passed
    ] == failed


def two_layers():
    return torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 8))


def test_unquantised_layers_and_products_run_on_torch():
    model, wide = two_layers(), lab.Scheme("bf16", scale=1, rounding="stochastic")
    plan = {"0": lab.recipe("fp8_current", wgrad=lab.Product(wide, wide)), "1": "bf16"}
    x, gradients = torch.randn(32, 32, requires_grad=True), []
    for backend in "emulated", "te":
        with lab.emulate(model, plan, backend) as run:
            gradients.append(torch.autograd.grad(model(x).sum(), model[0].weight)[0])
    ran = {(row.layer, row.product): row.backend for row in run.table().itertuples()}
    assert {place for place, backend in ran.items() if backend == "te"} == {("0", "fprop"), ("0", "dgrad")}
    assert set(ran.values()) == {"te", "torch"}
    assert (gradients[0] - gradients[1]).norm() < 1e-6 * gradients[0].norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_compare(dtype):
    model, batches = two_layers().to(dtype), [torch.randn(32, 32, dtype=dtype) for _ in range(2)]
    recipes = {"mx": {"0": "mxfp8", "1": "fp32"}}
    real, emulated = (
        lab.compare(model, batches, recipes, lambda y, _: y.square().mean(), backend)
        for backend in ("te", "emulated")
    )
    assert real.summary.grad_error.tolist() == pytest.approx(emulated.summary.grad_error.tolist(), rel=1e-2)
    assert [set(run.table().backend) for run in real.runs.values()] == [{"torch"}, {"te", "torch"}]
    assert real.causes.layer.tolist() == emulated.causes.layer.tolist()


@pytest.mark.parametrize("name", ["fp8", "fp8_current", "fp8_block", "mxfp8", "nvfp4"])
def test_emulate(name, card):
    become(card, (10, 0) if "fp4" in name or "mx" in name else (9, 0))
    check_emulate(name, "cpu", 1e-5)
