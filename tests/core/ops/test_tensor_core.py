import itertools
import math

import pytest
import torch
from oracles.plain_ops import assert_same_bits

import precision_lab as lab

WIDE = [
    ("fp16", "fp16", "fp32"),
    ("fp16", "fp16", "fp16"),
    ("bf16", "bf16", "fp32"),
    ("tf32", "tf32", "fp32"),
]
FP8 = [("e4m3", "e4m3", "fp32"), ("e5m2", "e4m3", "fp32"), ("e5m2", "e5m2", "fp16")]
SMALL = [("e2m1", "e2m1", "fp32"), ("e3m2", "e4m3", "fp32"), ("e2m3", "e2m1", "fp16")]
SUPPORTED = {
    "v100": WIDE[:2],
    "t4": WIDE[:2],
    "a100": WIDE,
    "ada": WIDE + FP8,
    "h100": WIDE + FP8,
    "b200": WIDE + FP8 + SMALL,
}
CASES = [(gpu, *case) for gpu, cases in SUPPORTED.items() for case in cases]


@pytest.fixture(scope="module")
def mma_sim():
    """Importing it compiles a C++ extension, which collection must not wait for."""
    from oracles import mma_sim

    return mma_sim


@pytest.fixture
def interpreted(request):
    return "triton" in request.node.name


def test_all_120000_recorded_results(reference, device, interpreted):
    vectors, checked = reference("tensor_core_vectors.npz"), 0
    for key in (key for key in vectors if "/d_" in key):
        gpu, format, result = key.split("/")
        a, b, c = (torch.from_numpy(vectors[f"{gpu}/{format}/{name}"]).to(device) for name in "abc")
        settings = {"inputs": format, "accumulate": result[2:], "hardware": gpu}
        if interpreted:  # a program for each dot product would take hours, so take one tile's diagonal
            got = lab.gemm(a[:32], b[:32].T, c[:32], **settings).values.diagonal()
        else:
            got = lab.gemm(a[:, None], b[:, :, None], c[:, None, None], **settings).values.flatten()
        assert_same_bits(got, vectors[key][: len(got)])
        checked += len(got)
    assert checked == (24 * 32 if interpreted else 120_000)


def rows_of_every_kind(format, rows, k):
    """Rows that are normal, positive, near a limit, spread over the whole range, sparse, or special."""
    info = lab.get_format(format)
    low, high = math.log2(info.min_subnormal), math.log2(info.max)
    x = torch.randn(rows, k, dtype=torch.float64)
    x[1::8].abs_()
    x[2::8] *= 4 * info.min_subnormal
    x[3::8] = info.max / 2 ** (x[3::8] > 2).double()
    x[4::8] *= torch.rand_like(x[4::8]).mul(high - low).add(low).exp2()
    x[5::8] *= torch.rand_like(x[5::8]) < 0.1
    x[6::8] *= torch.rand(len(x[6::8]), 1).mul(low / 2).add(low / 4).exp2()
    x = lab.cast(x, info, saturate=True).float()
    x[7] = -0.0
    if info.specials != "none":
        x[8, k // 2] = math.nan
    if info.specials == "ieee":
        x[9, 1], x[10, 1], x[10, -1] = math.inf, math.inf, -math.inf
    return x


@pytest.mark.parametrize(("gpu", "left", "right", "accumulate"), CASES)
def test_extreme_products_equal_mma_sim(gpu, left, right, accumulate, device, interpreted, mma_sim):
    k = 37 if interpreted else 203
    a, b = rows_of_every_kind(left, 27, k), rows_of_every_kind(right, 29, k).T
    c = rows_of_every_kind(accumulate, 27, 29).roll(3, 0) * (torch.arange(29) % 2)
    inputs = [lab.Scheme(f, scale=1, saturate=lab.get_format(f).specials != "ieee") for f in (left, right)]
    got = lab.gemm(a.to(device), b.to(device), c.to(device), inputs, accumulate, hardware=gpu).values
    for card in (gpu, "rtx") if gpu == "b200" else (gpu,):
        assert_same_bits(got, mma_sim.product(card, a, b, c, (left, right), accumulate))


@pytest.mark.parametrize(("gpu", "left", "right", "accumulate"), CASES)
def test_ordinary_and_long_products_equal_mma_sim(gpu, left, right, accumulate, mma_sim):
    """These take the CPU's float32 path, which the extreme ones leave."""
    for m, k, n in (70, 130, 131), (9, 1500, 3):
        a, b = lab.cast(torch.randn(m, k).pow(3), left), lab.cast(torch.randn(k, n), right)
        a[0], b[:, 0], a[1, :64] = (
            lab.cast(torch.tensor(1.999), left, "down"),
            lab.cast(torch.tensor(1.999), right, "down"),
            0,
        )
        c = lab.cast(torch.randn(m, n) * torch.randint(-140, 30, (m, n)).exp2(), accumulate)
        expected = mma_sim.product(gpu, a, b, c, (left, right), accumulate)
        for x, y in (a, b), (a.T.contiguous().T, b.T.contiguous().T):
            assert_same_bits(lab.gemm(x, y, c, (left, right), accumulate, hardware=gpu).values, expected)


@pytest.mark.parametrize(("gpu", "format"), [("a100", "tf32"), ("h100", "bf16")])
@pytest.mark.parametrize("exponent", [-52, -49, 48, 52])
def test_products_near_the_limits_of_aligning_in_float32(gpu, format, exponent, mma_sim):
    a, b = (lab.cast((1 + torch.rand(n, 150)) * 2.0**exponent, format) for n in (19, 21))
    a[::2, 16:] = 0  # what is left after these rows cancel must outlast steps with no product
    a[::2, 8:16], b[:, 9:16] = -a[::2, :8], b[:, 1:8]
    c = torch.randn(19, 21).sign() * 2.0 ** (2 * exponent)
    got = lab.gemm(a, b.T, c, format, hardware=gpu).values
    assert_same_bits(got, mma_sim.product(gpu, a, b.T, c, (format, format), "fp32"))


def test_an_operand_stored_in_e5m2_keeps_its_infinity():
    x = torch.tensor([math.inf])
    assert lab.gemm(x, x, inputs="e5m2", hardware="h100").values == 57344**2
    assert lab.gemm(x.to(torch.float8_e5m2), x, inputs="e5m2", hardware="h100").values == math.inf


MX = [lab.Scheme(format, (1, 32), "e8m0_floor") for format in ("e5m2", "e2m3", "e2m1")]


@pytest.mark.parametrize(
    "inputs",
    [
        ("mxfp8", "mxfp8"),
        ("mxfp8", lab.Scheme("e4m3", (32, 32), "e8m0_up")),
        (MX[0], MX[1]),
        ("mxfp8", MX[2]),
        ("mxfp4", "mxfp4"),
        ("nvfp4", "nvfp4"),
        ("nvfp4", lab.Scheme("e2m1", (16, 16), "e4m3")),
    ],
    ids=str,
)
@pytest.mark.parametrize("spread", [0, 12, 120])
def test_block_scaled_instructions_equal_mma_sim(inputs, spread, device, interpreted, mma_sim):
    k, nvfp4 = 70 if interpreted else 330, inputs[0] == "nvfp4"
    spread = min(spread, 20) if nvfp4 else spread
    a, b = (torch.randn(n, k) * (torch.rand(n, k) < 0.8) for n in (21, 19))
    a, b = (
        x * torch.randint(-spread - 9, spread + 1, (len(x), 11)).exp2().repeat_interleave(32, 1)[:, :k]
        for x in (a, b)
    )
    a[0, :32] = 0
    c = torch.zeros(21, 19) if nvfp4 else torch.randn(21, 19) * (torch.arange(19) % 2)
    got = lab.gemm(a.to(device), b.T.to(device), c.to(device), inputs, hardware="b200").values

    left, right = map(lab.quantize, (a, b), inputs)
    scales = (q.scales.repeat_interleave(q.scheme.block[0], 0)[: len(q.values)] for q in (left, right))
    formats, block = (
        (left.scheme.format.name, right.scheme.format.name),
        (16, "e4m3") if nvfp4 else (32, "e8m0"),
    )
    operands = left.elements, right.elements, c, formats, *scales, *block
    expected = mma_sim.block_scaled_product(*operands)
    assert_same_bits(mma_sim.block_scaled_product(*operands, is_rtx=True), expected)
    if nvfp4:
        expected = expected * (a.abs().max() * b.abs().max() * torch.tensor(1 / 2688**2)) + c
    assert_same_bits(got, expected)


@pytest.mark.parametrize(
    ("inputs", "every"),
    [
        (("e4m3", "e4m3"), 64),
        (("fp8", "fp8_rowwise"), None),
        (("fp8_rowwise", "fp8"), 128),
        (("fp8_block", lab.Scheme("e4m3", (128, 128))), None),
        ((lab.Scheme("e4m3", (1, 64)), "fp8_block"), 32),
        (("fp8_block", "fp8"), None),
        (("mxfp8", "mxfp8"), 32),
    ],
    ids=str,
)
def test_promotion_and_scales_outside_the_instruction(inputs, every, device, interpreted, mma_sim):
    k = 140 if interpreted else 700
    a, b, c = torch.randn(9, k).pow(3), torch.randn(20, k), torch.randn(9, 20)
    got = lab.gemm(
        a.to(device), b.T.to(device), c.to(device), inputs, hardware="h100", promote_every=every
    ).values

    operands = list(map(lab.quantize, (a, b), inputs))
    scales = [q.scales.repeat_interleave(q.block_shape[0], 0)[: len(q.values)] for q in operands]
    blocked = [q.block_shape[1] < k for q in operands]
    final = [torch.ones(1, 1) if inside else scale for scale, inside in zip(scales, blocked, strict=True)]
    late_c, every = bool((final[0] * final[1].T != 1).any()), every or (128 if any(blocked) else k)
    total = torch.zeros_like(c) if late_c else c
    for start in range(0, k, every):
        x, y = (q.elements[:, start : start + every] for q in operands)
        partial = mma_sim.product("h100", x, y.T, torch.zeros_like(c), ("e4m3", "e4m3"))
        now = [
            scale[:, start // q.block_shape[1], None] if inside else torch.ones(1, 1)
            for q, scale, inside in zip(operands, scales, blocked, strict=True)
        ]
        total = (total.double() + partial.double() * (now[0] * now[1].T).double()).float()
    assert_same_bits(got, total * (final[0] * final[1].T) + c if late_c else total)


def test_promotion_repairs_hoppers_fp8_accumulator():
    a, b = torch.rand(16, 8192), torch.rand(8192, 16)
    fast, split, blackwell = (
        lab.gemm(a, b, inputs="fp8", hardware=gpu, promote_every=every).stats.accumulation_error
        for gpu, every in (("h100", None), ("h100", 128), ("b200", None))
    )
    assert fast > 30 * split and split > 30 * blackwell


@pytest.mark.parametrize("inputs", ["bf16", "fp8_rowwise", "fp8_block", "mxfp4"])
@pytest.mark.parametrize("n", [3, 17])
def test_a_batch_equals_its_matrices(inputs, n, device, interpreted):
    k = 33 if interpreted else 150
    a, b = torch.randn(2, 1, 5, k, device=device), torch.randn(1 if interpreted else 3, k, n, device=device)
    got = lab.gemm(a, b, inputs=inputs, hardware="b200").values
    assert_same_bits(got[1, -1], lab.gemm(a[1, 0], b[-1], inputs=inputs, hardware="b200").values)


@pytest.mark.parametrize(
    "shapes", [((0, 4), (4, 2)), ((3, 0), (0, 2)), ((4,), (4,)), ((2, 1), (1, 1)), ((1, 1), (1, 20))]
)
@pytest.mark.parametrize("inputs", ["fp16", "fp8", "mxfp8"])
def test_degenerate_shapes(shapes, inputs):
    a, b = (torch.full(shape, 7.0) for shape in shapes)
    assert torch.equal(lab.gemm(a, b, torch.ones(()), inputs, hardware="b200").values, a @ b + 1)


def test_a_gpu_of_ones_own(device):
    def on(**core):
        gpu = lab.GPU("mine", [lab.TensorCore(["fp16"], **core)])
        x = torch.tensor([1.0, 2**-5, 2**-5, 2**-15], device=device)
        return lab.gemm(x, x, inputs="fp16", hardware=gpu).values.item()

    assert on(terms=3, fraction_bits=9) == 1
    assert on(terms=3, fraction_bits=10) == on(terms=200, fraction_bits=40) == 1 + 2**-9
    assert on(terms=3, fraction_bits=10, sum_bits=8) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hardware": "a100", "inputs": "fp8"}, "a100 has no tensor core for e4m3 × e4m3.*fp16; bf16; tf32"),
        ({"hardware": "v100"}, "no tensor core for bf16"),
        ({"hardware": "h100", "inputs": "nvfp4"}, "no tensor core for e2m1"),
        ({"hardware": "h100", "inputs": ("bf16", "fp16")}, "bf16 × fp16"),
        ({"hardware": "h100", "inputs": "mxfp8"}, "no instruction.*promote_every=32"),
        ({"hardware": "h100", "accumulate": "fp16"}, "cannot accumulate bf16 × bf16 in fp16"),
        ({"hardware": "b200", "inputs": "mxfp8", "accumulate": "fp16"}, "cannot accumulate"),
        ({"hardware": "h100", "inputs": "fp8", "promote_every": 48}, "multiple of 32"),
        (
            {"hardware": "h100", "inputs": "fp8_block", "promote_every": 256},
            "divide the scales' blocks of 128",
        ),
        ({"hardware": "h100", "inputs": lab.Scheme("e4m3", (32, 1))}, "change every 1 along K"),
        ({"hardware": "b200", "inputs": ("mxfp8", "nvfp4")}, "change every 16 along K"),
        ({"hardware": "tpu"}, "v100, t4, a100, ada, h100, b200"),
        ({"promote_every": 128}, "hardware="),
    ],
)
def test_what_a_gpu_cannot_do_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        lab.gemm(torch.ones(2, 2), torch.ones(2, 2), **settings)


@pytest.mark.parametrize(
    ("gpu", "inputs", "every"),
    [
        ("h100", "e4m3", None),
        ("h100", "fp8_block", 64),
        ("v100", "fp16", None),
        ("b200", "mxfp8", None),
        ("b200", "nvfp4", None),
    ],
)
def test_each_explained_step_hands_its_result_to_the_next(gpu, inputs, every):
    g = lab.gemm(
        torch.randn(3, 200), torch.randn(200, 4), torch.ones(()), inputs, hardware=gpu, promote_every=every
    )
    last = g.explain((2, 1))
    steps = [g.explain((2, 1), n) for n in range(last.first // g.explain((0, 0), 1).first + 1)]
    assert len(steps) > 1
    for before, step in itertools.pairwise(steps):
        assert step.terms[0] == (0 if every and step.first % every == 0 else before.result)
        assert all(
            0 <= abs(exact) - abs(kept) < step.unit for exact, kept in zip(step.terms, step.kept, strict=True)
        )
    if inputs in ("e4m3", "fp16", "mxfp8"):  # no scale follows
        assert last.result == g.values[2, 1]
