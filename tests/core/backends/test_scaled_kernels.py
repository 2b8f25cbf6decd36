"""torch's FP8 and FP4 kernels, for one product, a layer and experts: on a stand-in, and on a GPU."""

import random
from unittest import mock

import pandas as pd
import pytest
import torch
from stand_ins.cuda_card import StandIn, aten, cuda_stand_in
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import checkpoint

import precision_lab as lab
from precision_lab.core import backends

ADA, HOPPER, BLACKWELL, RTX_50 = (8, 9), (9, 0), (10, 0), (12, 0)
SQUARE = lab.Scheme("e4m3", (128, 128))
PRODUCTS = [
    ("fp8", ADA, "TensorWise × TensorWise"),
    ((lab.Scheme("e5m2"), "e4m3"), RTX_50, "TensorWise × TensorWise"),
    ("fp8_rowwise", HOPPER, "RowWise × RowWise"),
    ((lab.Scheme("e4m3", (4, -1)), "fp8"), HOPPER, "RowWise × RowWise"),
    ("fp8_rowwise", RTX_50, "scales afterwards"),
    (("fp8_rowwise", lab.Scheme("e5m2", (1, -1))), HOPPER, "scales afterwards"),
    ("fp8_block", HOPPER, "BlockWise1x128 × BlockWise1x128"),
    (("fp8_block", SQUARE), HOPPER, "BlockWise1x128 × BlockWise"),
    ((SQUARE, "fp8_block"), HOPPER, "BlockWise1x128 × BlockWise1x128"),
    ("mxfp8", RTX_50, "BlockWise1x32"),
    (("mxfp8", lab.Scheme("e4m3", (32, 32), "e8m0_floor")), BLACKWELL, "BlockWise1x32"),
    ("mxfp4", BLACKWELL, "BlockWise1x32"),
    ("nvfp4", RTX_50, "BlockWise1x16"),
    (("nvfp4", lab.Scheme("e2m1", (16, 16), "e4m3")), BLACKWELL, "BlockWise1x16"),
    (lab.Scheme("e2m1", (1, 16), "e4m3", hadamard=True), BLACKWELL, "BlockWise1x16"),
]


@pytest.fixture
def card():
    with cuda_stand_in() as card:
        yield card


def uneven(*shape, device="cpu"):
    """Neighbouring rows and blocks differ in size, so a scale in the wrong place shows."""
    return torch.randn(shape, device=device) * torch.randn(shape, device=device).mul(1.5).exp2()


def ran(card, op):
    return sum(call.op.overloadpacket is op for call in card.calls)


def check_random_products(inputs, kernel, device, sum_error):
    draw = random.Random(0)
    for batches in [((), ())] * 5 + [((2,), ()), ((2, 1), (3,)), ((), (1,))]:
        m, n, k = (draw.choice([1, 7, 32, 128, 130, 300]) for _ in range(3))
        a, b = uneven(*batches[0], m, k, device=device), uneven(*batches[1], n, k, device=device).mT
        a, b = (x.mT.contiguous().mT if draw.random() < 0.3 else x for x in (a, b))
        out = "bf16" if inputs == "mxfp4" else draw.choice(["fp32", "fp32", "bf16"])
        real = lab.gemm(a, b, inputs=inputs, out=out, backend="torch")
        left, right = (q.values.double() for q in real.inputs)
        allowed = (sum_error + lab.get_format(out).eps / 2) * (left.abs() @ right.abs().mT)
        assert kernel in real.kernel and ((real.values - left @ right.mT).abs() <= allowed).all()
        assert real.stats.accumulation_error < 10 * sum_error


@pytest.mark.slow
@pytest.mark.parametrize(("inputs", "capability", "kernel"), PRODUCTS, ids=str)
def test_the_kernel_multiplies_the_quantised_values(inputs, capability, kernel, card):
    card.capability = capability
    check_random_products(inputs, kernel, "cpu", 2.0**-21)


@pytest.mark.gpu
@pytest.mark.parametrize("inputs", [inputs for inputs, *_ in PRODUCTS], ids=str)
def test_the_kernel_multiplies_the_quantised_values_on_a_gpu(inputs):
    try:
        check_random_products(inputs, "scaled_mm", "cuda", 2.0**-8)
    except lab.Unsupported as reason:
        pytest.skip(str(reason))


def test_square_blocks_of_b_reach_the_kernel_as_they_are(card):
    g = lab.gemm(uneven(5, 640), uneven(640, 300), inputs=("fp8_block", SQUARE))
    assert "BlockWise128x128" in g.kernel and card.calls[0].arguments["scale_b"][0].shape == (8, 3)


def test_operands_are_packed_as_torchao_packs_them(card):
    """So the library's packing and the stand-in's reading do not share a mistake."""
    pytest.importorskip("torchao")
    from torchao.prototype.mx_formats.kernels import f32_to_f4_unpacked, pack_uint4
    from torchao.prototype.mx_formats.utils import to_blocked

    card.capability = BLACKWELL
    g = lab.gemm(uneven(256, 384), uneven(384, 128), inputs="nvfp4")
    given, q = card.calls[0].arguments, g.inputs[0]
    assert torch.equal(given["self"].view(torch.uint8), pack_uint4(f32_to_f4_unpacked(q.elements)))
    assert torch.equal(given["scale_a"][0].float(), to_blocked(q.scales).flatten())


@pytest.mark.parametrize("inputs", ["mxfp8", "mxfp4", "nvfp4", "fp8"])
def test_a_nan_reaches_its_row_and_zeros_stay_zero(inputs, card):
    card.capability, a = BLACKWELL, uneven(4, 70)
    a[1, 69], a[2] = torch.nan, 0
    got = lab.gemm(a, uneven(70, 5), inputs=inputs, out="bf16", backend="torch").values
    assert got.isnan().tolist() == [[row == 1] * 5 for row in range(4)] and not got[2].any()


@pytest.mark.parametrize("size", [2.0**-120, 2.0**120])
def test_extreme_mx_scales_survive(size, card):
    card.capability, a, b = BLACKWELL, torch.randn(4, 64) * size, torch.randn(64, 4) / size**0.5
    real, emulated = (lab.gemm(a, b, inputs="mxfp8", backend=name).values for name in ("torch", "emulated"))
    assert (real - emulated).abs().max() < 1e-6 * emulated.abs().max()


def test_operands_that_are_already_fp8_are_not_copied(card):
    a, b = torch.randn(2, 32, 64).to(torch.float8_e4m3fn)
    lab.gemm(a, b.T, inputs="e4m3", out="bf16")
    [given] = [call.arguments for call in card.calls]
    assert (given["self"].data_ptr(), given["mat2"].data_ptr()) == (a.data_ptr(), b.data_ptr())


def test_an_older_cuda_has_no_blocks_and_no_float32_rows(card):
    torch.version.cuda, x = "12.8", torch.randn(16, 16)
    assert "need CUDA 12.9, not 12.8" in lab.gemm(x, x, inputs="fp8_block").kernel
    assert "afterwards" in lab.gemm(x, x, inputs="fp8_rowwise").kernel
    assert "RowWise" in lab.gemm(x, x, inputs="fp8_rowwise", out="bf16").kernel


@pytest.mark.parametrize(
    "error",
    [NotImplementedError("not in this build"), RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED when calling")],
)
def test_a_kernel_that_the_build_lacks_is_emulated(error, card, monkeypatch):
    def missing(*_):
        raise error

    monkeypatch.setattr(StandIn, "scaled_mm_v2_kernel", missing)
    g = lab.gemm(torch.ones(4, 4), torch.ones(4, 4), inputs="fp8")
    assert g.backend == "emulated" and f"because torch says: {error}" in g.kernel


class Experts(nn.Module):
    def __init__(self, counts, inputs=80, outputs=48):
        super().__init__()
        self.weight = nn.Parameter(uneven(len(counts), outputs, inputs))
        self.ends = torch.tensor(counts).cumsum(0).int()

    def forward(self, x):
        return functional.grouped_mm(x, self.weight.mT, offs=self.ends)


def step(model, recipe, backend, x, call=None):
    x = x.clone().requires_grad_()
    with lab.emulate(model, recipe, backend) as run:
        for _ in range(2):  # delayed scales act from the second
            y = (call or model)(x)
            dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
            results = [y, *torch.autograd.grad(y, [x, *model.parameters()], dy)]
    return results, run.table().sort_values(["step", "layer", "product", "tensor"], ignore_index=True)


def check_step(model, recipe, x, backend="torch", call=None):
    with mock.patch.object(backends.device, "on_cuda", lambda x: False), _disable_current_modes():
        expected, emulated = step(model, recipe, "emulated", x)  # by the CPU's own path
    got, table = step(model, recipe, backend, x, call)
    for real, wanted in zip(got, expected, strict=True):
        # A sum that differs in its last bits can cross a rounding boundary of a bf16 result.
        allowed = 1e-6 * wanted.abs().max() + (wanted.abs() * 2.0**-7 if x.itemsize == 2 else 0)
        assert ((real - wanted).abs() <= allowed).all() and real.dtype == wanted.dtype
    # Sums of float32 depend on the order of the tiles.
    columns = emulated.columns.drop(["backend", "bias"])
    pd.testing.assert_frame_equal(table[columns], emulated[columns], rtol=1e-5, atol=0)
    return table


RECIPES = [
    *((name, HOPPER) for name in ("bf16", "fp8", "fp8_current", "fp8_rowwise", "fp8_block")),
    *((name, BLACKWELL) for name in ("fp8_rowwise", "mxfp8", "mxfp4", "nvfp4")),
]


@pytest.mark.parametrize(("recipe", "capability"), RECIPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_runs_on_torch_unless_that_would_round_its_result(recipe, capability, dtype, card):
    card.capability, layer = capability, nn.Linear(80, 48, bias=recipe != "mxfp4", dtype=dtype)
    if recipe == "bf16":
        layer, dtype = layer.bfloat16(), torch.bfloat16
    table = check_step(layer, recipe, uneven(3, 50, 80).to(dtype), "auto")
    assert set(table.backend) == {"emulated" if (recipe, dtype) == ("mxfp4", torch.float32) else "torch"}


@pytest.mark.parametrize(("recipe", "capability"), RECIPES)
@pytest.mark.parametrize("counts", [(37, 0, 150, 1), (32, 32)])
def test_experts_are_one_product_on_the_bf16_tensor_cores(recipe, capability, counts, card):
    card.capability = capability
    table = check_step(Experts(counts).bfloat16(), recipe, uneven(sum(counts) + 3, 80).bfloat16(), "auto")
    assert card.triton.launches[-12:] == 6 * ["cast", "multiply torch.bfloat16"] and not card.calls
    assert set(table.backend) == {"emulated"}


@pytest.mark.parametrize(("recipe", "capability"), [("fp8_rowwise", HOPPER), ("nvfp4", BLACKWELL)])
def test_on_torchs_own_kernels_experts_take_turns(recipe, capability, card):
    card.capability = capability
    check_step(Experts((5, 40)), recipe, uneven(45, 80))
    assert ran(card, aten._scaled_mm_v2) == 12


@pytest.mark.parametrize(
    ("inputs", "capability"),
    [
        *((name, HOPPER) for name in ("mxfp8", "mxfp4", "nvfp4", "nvfp4_4over6")),
        *((name, (8, 0)) for name in ("fp8", "fp8_block", "fp8_rowwise")),
        (("bf16", "nvfp4"), BLACKWELL),
    ],
    ids=str,
)
@pytest.mark.parametrize("batch", [(), (2,)])
def test_formats_that_the_card_lacks_are_multiplied_in_bf16(inputs, capability, batch, card):
    card.capability, a, b, c = capability, uneven(*batch, 37, 200), uneven(200, 50), uneven(50)
    g, ieee = (lab.gemm(a, b, c, inputs, backend=name) for name in ("auto", "emulated"))
    dtypes = {call.arguments["self"].dtype for call in card.calls[:-1]}
    assert dtypes == {torch.bfloat16} or card.triton.launches == ["cast", "multiply torch.bfloat16"]
    assert g.backend == "emulated" and "bf16 matmul" in g.kernel and "float32 matmul" in ieee.kernel
    left, right = (q.values.double() for q in ieee.inputs)
    a.zero_()  # the emulation has its own copy
    assert (
        (g.values - left @ right.mT - c).abs() <= 2.0**-21 * (left.abs() @ right.abs().mT + c.abs())
    ).all()
    assert g.stats.input_error == ieee.stats.input_error


@pytest.mark.parametrize(
    ("inputs", "capability"),
    [("int4", HOPPER), ("nf4", HOPPER), (lab.Scheme("bf16"), HOPPER), ("mxfp8", (7, 5))],
    ids=str,
)
def test_other_values_and_cards_keep_ieee_sums(inputs, capability, card):
    card.capability, x = capability, uneven(40, 200)
    g, ieee = (lab.gemm(x, x.T, inputs=inputs, backend=name) for name in ("auto", "emulated"))
    assert "float32 matmul" in g.kernel and torch.equal(g.values, ieee.values)


def test_a_stochastic_operand_is_measured_as_it_was_multiplied(card):
    x = uneven(32, 64)
    g = lab.gemm(x, x.T, inputs=lab.Scheme("e4m3", rounding="stochastic"))
    assert g.backend == "torch" and g.stats.accumulation_error < 1e-6 < g.stats.input_error


@pytest.mark.parametrize("others", ["mxfp4", "nvfp4", "bf16", lab.recipe("mxfp8", hardware="b200")], ids=str)
def test_experts_may_follow_different_recipes(others, card):
    card.capability, model = BLACKWELL, nn.Sequential(Experts((5, 40, 9))).bfloat16()
    check_step(model, {"0.1": others, "*": "mxfp8"}, uneven(54, 80).bfloat16(), "auto")


@pytest.mark.slow
def test_many_experts_under_checkpointing(card):
    card.capability, model = BLACKWELL, Experts([3, 1, 0, 2] * 9, 32, 32).bfloat16()
    x = uneven(54, 32).bfloat16()
    check_step(model, "mxfp8", x, "auto", call=lambda x: checkpoint(model, x, use_reentrant=False))
    assert "multiply torch.bfloat16" in card.triton.launches and not ran(card, aten._scaled_mm_v2)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("capability", [ADA, HOPPER, RTX_50])
@pytest.mark.parametrize("splits", [(False, True, True), (True, False, True)])
def test_each_product_accumulates_as_the_recipe_says(backend, capability, splits, card):
    card.capability = capability
    recipe = lab.Recipe("mine", *(lab.Product("fp8", "fp8", split_accumulator=split) for split in splits))
    step(nn.Linear(16, 16), recipe, backend, torch.randn(4, 16))
    assert [not call.arguments.get("use_fast_accum") for call in card.calls] == 2 * list(splits)


@pytest.mark.parametrize(("recipe", "capability"), RECIPES)
def test_no_product_waits_for_the_card(recipe, capability, card, monkeypatch):
    """The stand-in's own kernels read memory, with the mode off, so only the library's reads are seen."""
    dispatch, seen = StandIn.__torch_dispatch__, set()
    monkeypatch.setattr(
        StandIn, "__torch_dispatch__", lambda self, op, *rest: seen.add(op) or dispatch(self, op, *rest)
    )
    card.capability, a, b = capability, uneven(20, 40), uneven(40, 20)
    lab.gemm(a, b, inputs=lab.recipe(recipe).fprop.schemes, out="bf16", backend="torch")
    assert seen and not seen & {aten._local_scalar_dense.default, aten.nonzero.default}
