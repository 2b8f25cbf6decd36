import torch

import precision_lab as lab
from precision_lab.core.kernels.allocation import keep_recycling


def test_a_buffer_is_reused_only_when_no_view_of_it_is_left():
    recycler, x = keep_recycling(), torch.ones(1234, 4321)
    first = lab.cast(x, "bf16")
    address, row = first.data_ptr(), first[5].numpy()
    del first
    second = lab.cast(x * 2, "bf16")
    assert second.data_ptr() != address and (row == 1).all()
    del row
    assert lab.cast(x, "bf16").data_ptr() == address and recycler
