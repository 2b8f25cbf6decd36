"""Float32 products that a flag lets round to TF32 or bf16. A stand-in kernel does the rounding."""

import pytest
import torch
from torch.nn.functional import conv1d
from torch.utils._python_dispatch import TorchDispatchMode

import precision_lab as lab

FLAGS = {"mm": torch.backends.mkldnn.matmul, "convolution": torch.backends.mkldnn.conv}


class NarrowKernels(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        flags = FLAGS.get(op.overloadpacket.__name__)
        dropped = {"tf32": 13, "bf16": 16}.get(flags and flags.fp32_precision)
        if not dropped or args[0].dtype != torch.float32:
            return op(*args, **(kwargs or {}))
        a, b = ((x.contiguous().view(torch.int32) + (1 << dropped - 1) & -(1 << dropped)) for x in args[:2])
        return op(a.view(torch.float32).double(), b.view(torch.float32).double(), *args[2:]).float()


def distances(points):
    squares = (points * points).sum(1)
    return squares[:, None] + squares - 2 * points @ points.T


def distances_by_convolution(points):
    squares = (points * points).sum(1)
    return squares[:, None] + squares - 2 * conv1d(points[:, :, None], points[:, :, None])[..., 0]


def audited(function, op, format, points, only_inside=False):
    flags, before = FLAGS[op], FLAGS[op].fp32_precision

    def call(x):
        flags.fp32_precision = format
        result = function(x)
        flags.fp32_precision = before if only_inside else format
        return result

    try:
        with NarrowKernels():
            return lab.audit(call, points)
    finally:
        flags.fp32_precision = before


@pytest.mark.parametrize("only_inside", [False, True])
@pytest.mark.parametrize(
    ("function", "op", "format", "flag"),
    [
        (distances, "mm", "tf32", "mkldnn.matmul"),
        (distances, "mm", "bf16", "mkldnn.matmul"),
        (distances_by_convolution, "convolution", "tf32", "mkldnn.conv"),
    ],
)
def test_the_flag_is_blamed_and_not_float32(function, op, format, flag, only_inside):
    points = torch.randn(256, 64) * 0.3 + 10
    [finding] = audited(function, op, format, points, only_inside).findings
    assert f"to {format}" in finding.explanation and f"{flag}.fp32_precision = 'ieee'" in finding.fix
    assert audited(function, op, "ieee", points).verdict == "clean"


def test_float64_is_advised_where_turning_the_flag_off_is_not_enough():
    report = audited(distances, "mm", "tf32", torch.randn(256, 64) * 0.01 + 200)
    assert any("float64" in finding.fix for finding in report.findings)


def test_ordinary_tf32_rounding_is_no_fault():
    weight = torch.randn(64, 64)
    assert (
        audited(lambda x: (x @ weight).relu() @ weight, "mm", "tf32", torch.randn(32, 64)).verdict == "clean"
    )
