"""The quick tier's one check of the Triton kernels. With `--all`, each test that takes `device` runs them."""

import pytest
import torch
from oracles import plain_ops

import precision_lab as lab


@pytest.mark.parametrize("device", ["triton"], indirect=True)
def test_the_triton_kernels_equal_the_oracle(device):
    x = torch.randn(8, 64)
    rounded = plain_ops.round_to(plain_ops.INFO["e4m3"], x.numpy())
    plain_ops.assert_same_bits(lab.cast(x, "e4m3"), rounded)
    quantised = plain_ops.quantize(x.numpy(), "e4m3", (1, 32), "e8m0_up")[0]
    plain_ops.assert_same_bits(lab.quantize(x, "mxfp8").values, quantised)
