import inspect
import itertools

import pytest
import torch
from stand_ins.aten_kernels import registered
from torch.nn import functional as F
from torch.nn.functional import ScalingType, SwizzleType
from torch.testing import assert_close

import precision_lab as lab
from precision_lab.tools.audit.replaying import wide_ops
from precision_lab.tools.audit.replaying.wide_ops import call_wide

aten = torch.ops.aten
F64, BF16, E4M3 = torch.float64, torch.bfloat16, torch.float8_e4m3fn
M, N, K = 256, 128, 384
BLOCKS = {
    "TensorWise": (M, K),
    "RowWise": (1, K),
    "BlockWise1x16": (1, 16),
    "BlockWise1x32": (1, 32),
    "BlockWise1x128": (1, 128),
    "BlockWise128x128": (128, 128),
}


def randn(*shape):
    return torch.randn(shape, dtype=F64)


def operand(rows, recipe):
    """Values, a scale for each block, and the scaled values."""
    height, width = BLOCKS[recipe]
    x, scale = randn(rows, K), randn(-(-rows // height), K // width).exp()
    return x, scale, x * scale[torch.arange(rows) // height][:, torch.arange(K) // width]


def swizzled(scale):
    """By the formula for offsets in cuBLAS's manual."""
    row, block = torch.meshgrid(*map(torch.arange, scale.shape), indexing="ij")
    across = -(-scale.shape[1] // 4)
    offset = (row // 128 * across + block // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
    flat = scale.new_full((-(-len(scale) // 128) * across * 512,), torch.nan)
    flat[offset] = scale
    return flat


PAIRS = [(name, name) for name in list(BLOCKS)[:-1]] + list(itertools.permutations(list(BLOCKS)[-2:]))


@pytest.mark.parametrize(("left", "right"), PAIRS)
def test_scaled_products_of_every_recipe(left, right):
    narrow_blocks = left in ("BlockWise1x16", "BlockWise1x32")
    a, scale_a, true_a = operand(M - 56 if narrow_blocks else M, left)
    b, scale_b, true_b = operand(N, right)
    bias = randn(N)

    def newer(scale, recipe):
        if narrow_blocks:
            return [swizzled(scale)], [getattr(ScalingType, recipe).value], [SwizzleType.SWIZZLE_32_4_4.value]
        scale = F.pad(scale, (0, 1), value=torch.nan).T if recipe == "BlockWise128x128" else scale
        return [scale], [getattr(ScalingType, recipe).value], []

    expected = true_a @ true_b.T + bias
    args = [a, b.T, *newer(scale_a, left), *newer(scale_b, right), bias, BF16]
    assert_close(call_wide(aten._scaled_mm_v2.default, args, {}, F64), expected)
    if left != "BlockWise1x16":  # only packed FP4 has those
        scales = (swizzled(scale_a), swizzled(scale_b)) if narrow_blocks else (scale_a, scale_b.T)
        out = torch.empty_like(expected)
        assert call_wide(aten._scaled_mm.out, [a, b.T, *scales, bias], {"out": out}, F64) is out
        assert_close(out, expected)


def fp8_product(a, b, scale, newer):
    narrow_a = (a / scale).clamp(-448, 448).to(E4M3)
    narrow_b = (b / scale).to(E4M3).T
    if newer:
        return F.scaled_mm(narrow_a, narrow_b, scale, ScalingType.TensorWise, scale, ScalingType.TensorWise)
    return torch._scaled_mm(narrow_a, narrow_b, scale, scale, out_dtype=BF16)


@pytest.fixture
def cpu_scaled_mm():
    """The newer op has no CPU kernel in torch 2.11."""

    def kernel(a):
        return ((a.self.float() * a.scale_a[0]) @ (a.mat2.float() * a.scale_b[0])).to(a.out_dtype)

    present = torch._C._dispatch_has_kernel_for_dispatch_key("aten::_scaled_mm_v2", "CPU")
    with registered({} if present else {aten._scaled_mm_v2.default: kernel}):
        yield


@pytest.mark.parametrize("newer", [False, True])
def test_a_scaled_product_is_audited(newer, cpu_scaled_mm):
    a, b, scale = torch.randn(32, 64), torch.randn(48, 64), torch.tensor(0.01)
    healthy = lab.audit(fp8_product, a, b, scale, newer)
    exact = a.double() @ b.double().T
    wrong = healthy.result - exact
    error = max(wrong.norm() / exact.norm(), wrong.abs().max() / exact.abs().max())
    assert not healthy.findings and not healthy.unshadowed
    assert list(healthy.errors.values()) == [pytest.approx(float(error), rel=1e-3)]
    finding = lab.audit(fp8_product, a * 20, b, scale, newer).findings[0]
    line = inspect.getsourcelines(fp8_product)[1] + 1
    assert (finding.kind, finding.source) == ("bad_scale", f"{__file__}:{line}")


@pytest.mark.parametrize("error", [ValueError, TypeError, NotImplementedError])
def test_an_op_that_refuses_float64_with_any_error_is_listed(error, monkeypatch):
    def refusing(function, *rest):
        if function is aten.tanh.default:
            raise error("no float64")
        return wide_ops.call_wide(function, *rest)

    monkeypatch.setattr("precision_lab.tools.audit.replaying.replay.call_wide", refusing)
    assert [op for op, _ in lab.audit(torch.tanh, torch.randn(4)).unshadowed] == ["aten.tanh"]


@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
def test_packed_fp4_is_listed():
    def product(codes, scale):
        packed = codes.view(torch.float4_e2m1fn_x2).clone()
        recipe = ScalingType.BlockWise1x32
        return F.scaled_mm(packed, packed.T, scale, recipe, scale, recipe) * 2

    codes, scale = torch.ones(128, 64, dtype=torch.uint8), torch.ones(128, 4).to(torch.float8_e8m0fnu)
    with registered({aten._scaled_mm_v2.default: lambda a: torch.ones(128, 128, dtype=BF16)}):
        report = lab.audit(product, codes, scale)
    assert "aten._scaled_mm_v2" in [op for op, _ in report.unshadowed] and not report.findings


@pytest.mark.parametrize(("left", "right"), [(2, 2), (2, 3), (3, 2), (3, 3)])
def test_grouped_products_match_torch_in_float32(left, right):
    a, b = torch.randn((3, 16, 24)[-left:]), torch.randn((3, 24, 16)[-right:])
    offs = None if left == right == 3 else torch.tensor([4, 4, 16], dtype=torch.int32)
    got = call_wide(aten._grouped_mm.default, [a.double(), b.double(), offs], {}, F64)
    assert_close(got.float(), torch._grouped_mm(a, b, offs))

    if left == right == 2:
        scale_a, scale_b = randn(48), randn(48)
        factor = torch.einsum("gm,gn->gmn", scale_a.view(3, 16), scale_b.view(3, 16))
    else:  # the product of the scales alone, as matrices with one nonzero term
        scale_a, scale_b = randn(*a.shape[:-1]), randn(*b.mT.shape[:-1])
        padded = F.pad(scale_a.float()[..., None], (0, 3)), F.pad(scale_b.float()[..., None], (0, 3)).mT
        factor = torch._grouped_mm(*padded, offs)
    rows = [ScalingType.RowWise.value]
    for op, scales in (
        (aten._scaled_grouped_mm, [scale_a, scale_b]),
        (aten._scaled_grouped_mm_v2, [[scale_a], rows, [], [scale_b], rows, []]),
    ):
        scaled = call_wide(op.default, [a.double(), b.double(), *scales, offs], {}, F64)
        assert_close(scaled, got * factor, rtol=1e-6, atol=0)


def test_grouped_block_scales_are_refused():
    args = [randn(128, 128), randn(2, 128, 128), randn(256, 4), randn(2, 512), torch.tensor([64, 128])]
    with pytest.raises(NotImplementedError, match="block_scales"):
        call_wide(aten._scaled_grouped_mm.default, args, {}, F64)


def test_experts_are_followed_forward_and_backward():
    x, w = (torch.randn(shape).to(BF16).requires_grad_() for shape in [(32, 16), (4, 16, 24)])
    ends = torch.tensor([8, 8, 24, 32], dtype=torch.int32)
    experts = torch.bucketize(torch.arange(32), ends, right=True)
    checked = lab.assert_accurate(
        lambda x, w: torch.einsum("tk,tkn->tn", x.float(), w.float()[experts]).to(BF16),
        x,
        w,
        reference=lambda x, w: F.grouped_mm(x, w, offs=ends),
    )
    assert len(checked) == 3 and all(0 < each.error < 2**-8 for each in checked)


def test_products_of_mixed_dtypes():
    a, b, c = randn(2, 5, 8), randn(2, 8, 8), randn(2, 5, 8)
    factors = {"beta": 2, "alpha": 3}
    for op, args, kwargs, expected in [
        (aten.mm, [a[0], b[0]], {}, (a @ b)[0]),
        (aten.bmm, [a, b], {}, a @ b),
        (aten.addmm, [c[0], a[0], b[0]], factors, (2 * c + 3 * a @ b)[0]),
        (aten.baddbmm, [c, a, b], factors, 2 * c + 3 * a @ b),
    ]:
        assert_close(call_wide(op.dtype, [*args, torch.float32], kwargs, F64), expected)
        out = {"out": torch.empty_like(expected)}
        assert_close(call_wide(op.dtype_out, [*args, torch.float32], kwargs | out, F64), expected)
    fused = call_wide(aten._addmm_activation.default, [c[0, 0], a[0], b[0]], {}, F64)
    assert_close(fused, (a[0] @ b[0] + c[0, 0]).relu())


def test_products_of_bytes():
    x, scales = torch.randn(32, 64), torch.rand(32)
    codes = torch.randint(-128, 128, (32, 64), dtype=torch.int8)
    got = call_wide(aten._weight_int8pack_mm.default, [x.double(), codes, scales.double()], {}, F64)
    assert_close(got, x.double() @ (codes * scales.double()[:, None]).T)
    assert_close(
        got.float(), torch._weight_int8pack_mm(x, codes, scales), rtol=0, atol=1e-5 * got.abs().max()
    )
    sums = call_wide(aten._int_mm.default, [codes, codes.T], {}, None)
    assert_close(sums, codes.int() @ codes.int().T)
    assert_close(
        call_wide(aten._int_mm.default, [x.double(), codes.T], {}, F64), x.double() @ codes.double().T
    )
