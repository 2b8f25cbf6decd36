"""The torch backend: on a GPU if there is one, and always on a stand-in that enforces CUDA's rules."""

import pytest
import torch
from stand_ins.cuda_card import aten, cuda_stand_in, read_flags

import precision_lab as lab
from precision_lab.core.ops import matmul


@pytest.fixture
def stand_in():
    with cuda_stand_in() as mode:
        yield mode


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    if request.param == "stand-in":
        request.getfixturevalue("stand_in")
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.mark.parametrize(
    "inputs", ["fp32", "tf32", "bf16", "fp16", "e4m3", "fp8", "fp8_rowwise", ("e5m2", "fp8_rowwise")]
)
@pytest.mark.parametrize(
    "shapes", [((33, 70), (70, 21)), ((2, 5, 32), (32, 16)), ((2, 1, 5, 40), (3, 40, 9)), ((40,), (40,))]
)
@pytest.mark.parametrize(("out", "with_c"), [("fp32", False), ("bf16", False), ("fp16", True)])
def test_real_kernels_agree_with_the_emulation(inputs, shapes, out, with_c, place):
    a, b = (torch.randn(shape, device=place) for shape in shapes)
    c, flags = torch.ones((), device=place) if with_c else None, read_flags()
    real = lab.gemm(a, b, c, inputs, out=out)
    if "compute capability" in real.kernel:
        pytest.skip(real.kernel)
    emulated = lab.gemm(a, b, c, inputs, out="fp32", backend="emulated")
    assert real.backend == "torch" and real.values.shape == emulated.values.shape
    # FP8 tensor cores keep 13 bits of a sum of magnitudes.
    eps = max(lab.get_format(out).eps, 2.0**-11 if "scaled" in real.kernel else 2.0**-19)
    assert ((real.values - emulated.values).abs() <= eps * (a.abs() @ b.abs() + 1)).all()
    assert real.stats.input_error == emulated.stats.input_error
    if real.values.numel() > 1:  # a single sum may happen to be on the grid
        assert (real.stats.output_error > 0) == (out != "fp32")
    assert read_flags() == flags


@pytest.mark.parametrize(
    ("settings", "op", "flags"),
    [
        ({"inputs": "bf16"}, aten.mm.dtype, {"allow_bf16_reduced_precision_reduction": False}),
        (
            {"inputs": "bf16", "out": "bf16"},
            aten.mm.default,
            {"allow_bf16_reduced_precision_reduction": False},
        ),
        ({"inputs": "fp16", "accumulate": "fp16"}, aten.mm.default, {"allow_fp16_accumulation": True}),
        ({"inputs": "tf32"}, aten.mm.default, {"fp32_precision": "tf32"}),
        ({"inputs": "fp8"}, aten._scaled_mm_v2.default, {}),
    ],
)
def test_one_kernel_runs_under_the_right_flags(settings, op, flags, stand_in):
    before = read_flags()
    lab.gemm(torch.randn(16, 16), torch.randn(16, 16), backend="torch", **settings)
    [(seen_op, _, seen_flags)] = stand_in.calls
    assert seen_op == op and flags.items() <= seen_flags.items()
    assert read_flags() == before


def test_flags_are_restored_after_an_error():
    before = read_flags()
    with pytest.raises(KeyError), matmul.matmul_flags(torch.device("cuda"), allow_fp16_accumulation=True):
        raise KeyError
    assert read_flags() == before


@pytest.mark.parametrize(
    ("settings", "capability", "reason"),
    [
        ({"inputs": "fp8"}, (8, 0), "compute capability 8.9, not 8.0"),
        ({"inputs": "bf16"}, (7, 0), "compute capability 8.0"),
        ({"inputs": "e5m2"}, (9, 0), "E5M2 × E5M2"),
        ({"inputs": "mxfp8"}, (9, 0), "compute capability 10.0, not 9.0"),
        ({"inputs": "nvfp4"}, (8, 9), "compute capability 10.0, not 8.9"),
        ({"inputs": "fp8_block"}, (10, 0), "compute capability 9.0, not 10.0"),
        ({"inputs": "mxfp4", "out": "bf16"}, (12, 0), "compute capability 10.x, not 12.0"),
        ({"inputs": "mxfp4"}, (10, 0), "only a bf16 result"),
        ({"inputs": "mxfp4", "out": "bf16", "c": torch.ones(16)}, (10, 0), "adds no c"),
        ({"inputs": ("mxfp8", "mxfp4")}, (10, 0), "no kernel for mxfp8 × mxfp4"),
        ({"inputs": lab.Scheme("e5m2", (1, 32), "e8m0_up")}, (10, 0), "no kernel for"),
        ({"inputs": lab.Scheme("e4m3", (1, 32))}, (10, 0), "no kernel for"),
        ({"inputs": lab.Scheme("e4m3", (-1, 1))}, (9, 0), "no kernel for"),
        ({"inputs": ("bf16", "fp8")}, (9, 0), "no kernel for bf16 × fp8"),
        ({"inputs": ("bf16", "fp16")}, (9, 0), "no kernel for bf16 × fp16"),
        ({"accumulate": "bf16"}, (9, 0), "only narrow accumulator"),
    ],
)
def test_auto_says_why_it_emulates_and_a_name_never_falls_back(settings, capability, reason, stand_in):
    stand_in.capability, x = capability, torch.randn(16, 16)
    g = lab.gemm(x, x, **settings)
    assert g.backend == "emulated" and reason in g.kernel
    with pytest.raises(lab.Unsupported, match=reason):
        lab.gemm(x, x, backend="torch", **settings)


@pytest.mark.parametrize("operand", [True, False])
def test_statistics_refuse_tensors_changed_since(operand, stand_in):
    x = torch.randn(16, 16)
    g = lab.gemm(x, x, backend="torch")
    (x if operand else g.values).add_(1)
    with pytest.raises(RuntimeError, match="changed in place"):
        _ = g.stats


@pytest.mark.parametrize(
    ("settings", "fast"),
    [({}, False), ({"hardware": "h100"}, True), ({"hardware": "h100", "promote_every": 128}, False)],
)
def test_promotion_chooses_fast_accumulation(settings, fast, stand_in):
    lab.gemm(torch.randn(16, 16), torch.randn(16, 16), inputs="fp8", backend="torch", **settings)
    [(_, arguments, _)] = stand_in.calls
    assert arguments.get("use_fast_accum", False) == fast


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"hardware": "a100"}, "is no a100"),
        ({"hardware": "h100", "promote_every": 128}, "only promote_every=None"),
        ({"hardware": "h100", "inputs": "fp8", "promote_every": 64}, "only promote_every=128 or None"),
    ],
)
def test_a_real_kernel_refuses_hardware_that_it_is_not(settings, reason, stand_in):
    x = torch.randn(16, 16)
    assert lab.gemm(x, x, **settings).backend == "emulated"
    with pytest.raises(lab.Unsupported, match=reason):
        lab.gemm(x, x, backend="torch", **settings)


@pytest.mark.parametrize(("capability", "yardstick"), [((7, 5), "emulated"), ((9, 0), "torch")])
def test_compare_runs_on_torch_and_finds_the_same_causes(capability, yardstick, stand_in):
    stand_in.capability, model = capability, torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(2)))
    arguments = (
        model,
        [torch.randn(8, 16) for _ in range(2)],
        [{"0": "fp16", "1": "fp32"}],
        lambda y, _: y.sum(),
    )
    real, emulated = (lab.compare(*arguments, backend=name) for name in ("torch", "emulated"))
    assert [set(run.table().backend) for run in real.runs.values()] == [{yardstick}, {"torch"}]
    assert real.summary.output_error.tolist() == pytest.approx(
        emulated.summary.output_error.tolist(), rel=0.05
    )
    assert real.causes.query("recipe == 'plan'").layer.iloc[0] == "0"
    if yardstick == "emulated":
        with pytest.raises(lab.Unsupported, match="bf16 needs compute capability"):
            lab.compare(*arguments[:2], ["bf16"], arguments[3], backend="torch")
