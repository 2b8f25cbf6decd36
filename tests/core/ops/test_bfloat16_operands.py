"""Quantised values that a card's bf16 tensor cores can multiply exactly."""

import pytest
import torch
from stand_ins.cuda_card import cuda_stand_in
from stand_ins.pretend_gpu import pretend_gpu

import precision_lab as lab
from precision_lab import Scheme
from precision_lab.core.ops.casts.custom import as_scheme
from precision_lab.core.ops.matmul import bf16_matmul

FITTING = [
    *("mxfp8", "mxfp4", "fp8_block", "fp8_rowwise", "fp8", "nvfp4", "nvfp4_4over6", "bf16", "e5m2"),
    Scheme("e2m1", (16, 16), "e4m3"),
    Scheme("e2m1", (16, 1), "ue5m3", hadamard=True),
    Scheme("e4m3", (1, 16), "e4m3"),
    Scheme("e4m3", scale=0.3),
    Scheme("int8"),
    Scheme("int8", (1, 32), "e8m0_up"),
]
OTHERS = [
    *("fp32", "tf32", "fp16", "int8", "int4", "nf4", torch.round),
    Scheme("e4m3", (1, 128)),
    Scheme("nf4"),
    Scheme("int8", (1, 16), "e4m3"),
    Scheme("int4", zero_point=True),
    Scheme("e2m1", (1, 16), "e4m3", row_scaled=True),
    Scheme("e4m3", scale=lambda blocks: blocks.amax(1)),
]


@pytest.mark.parametrize("scheme", FITTING, ids=str)
@pytest.mark.parametrize("shape", [(48, 72), (2, 16, 40), (0, 32)])
def test_bfloat16_numbers_times_their_scale_are_the_values_and_nothing_waits(scheme, shape):
    with pretend_gpu() as gpu:
        q = lab.quantize((torch.randn(shape) * torch.randn(shape).mul(3).exp()).cuda(), scheme)
        waits = gpu.waits
        numbers, scale = q.in_bfloat16()
        assert gpu.waits == waits and q.scheme.fits_bfloat16 and numbers.dtype == torch.bfloat16
        assert scale is None or (scale.is_cuda and scale.shape == () and scale.dtype == torch.float32)
        assert torch.equal(numbers.float() * (1 if scale is None else scale), q.values)


@pytest.mark.parametrize("scheme", OTHERS, ids=str)
def test_other_schemes_do_not_fit(scheme):
    assert not as_scheme(scheme).fits_bfloat16


@pytest.mark.parametrize("setting", [(True, True), (False, True), (False, False)])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_a_bf16_product_adds_in_float32_and_leaves_the_flags_as_they_were(setting, batch):
    flags, name = torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"
    a, b = torch.full((*batch, 8, 16), 17.0).bfloat16(), torch.full((*batch, 16, 8), 19.0).bfloat16()
    setattr(flags, name, setting)
    try:
        with cuda_stand_in() as card:
            product = bf16_matmul(a, b)
        assert (getattr(flags, name), getattr(flags, f"{name}_split_k")) == setting
    finally:
        setattr(flags, name, True)
    assert product.dtype == torch.float32 and (product == 16 * 17 * 19).all()
    assert [call.flags[name] for call in card.calls] == [False]
