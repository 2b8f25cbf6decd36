"""A CUDA card's rules and missing kernels, on the CPU."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from precision_lab.backends import device
from precision_lab.ops import fp32

aten, FLAGS = torch.ops.aten, torch.backends.cuda.matmul


def read_flags():
    names = "allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction"
    return {name: getattr(FLAGS, name) for name in (*names, "allow_fp16_accumulation", "fp32_precision")}


class StandIn(TorchDispatchMode):
    """Records each matrix kernel with the flags it saw, and supplies the two that the CPU lacks."""

    def __init__(self):
        super().__init__()
        self.calls, self.capability = [], (9, 0)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in (aten.mm, aten.bmm, aten._scaled_mm):
            self.calls.append((op, args, read_flags()))
        if op in (aten.mm.dtype, aten.bmm.dtype):
            assert args[0].dtype == args[1].dtype and args[2] == torch.float32
            return args[0].float() @ args[1].float()
        if op == aten._scaled_mm.default:
            a, b = args[:2]
            assert a.is_contiguous() and b.T.is_contiguous() and b.shape[0] % 16 == b.shape[1] % 16 == 0
        return op(*args, **(kwargs or {}))


@contextmanager
def cuda_stand_in():
    mode = StandIn()
    with (
        mock.patch.object(device, "on_cuda", lambda x: True),
        mock.patch.object(torch.cuda, "get_device_capability", lambda device=None: mode.capability),
        mock.patch.dict(fp32.FLAG_OWNERS, cpu=FLAGS),
        mode,
    ):
        yield mode
