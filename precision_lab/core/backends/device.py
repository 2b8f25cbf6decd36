"""What a real card can do, and how a request's `hardware` and `promote_every` apply to it."""

import torch

from ..common.errors import Unsupported
from ..formats import FP32
from ..hardware import GPU, GPUS
from ..ops.casts.scheme import Scheme
from ..ops.matmul import has_bfloat16_cores
from ..ops.products.contraction import Contraction

SPLIT_INTERVAL = 128  # how often the emulation promotes to stand for cuBLAS's split accumulator


def on_cuda(x: torch.Tensor) -> bool:
    return x.is_cuda


def require_cuda(x: torch.Tensor) -> None:
    if not on_cuda(x):
        raise Unsupported("its kernels need CUDA tensors")
    if torch.version.hip:
        raise Unsupported("it knows only NVIDIA's kernels")
    if not x.numel():
        raise Unsupported("an empty tensor runs no kernel")


def require_capability(device: torch.device, lowest: tuple[int, int], what: str) -> None:
    capability = torch.cuda.get_device_capability(device)
    if capability < lowest:
        raise Unsupported(
            f"{what} needs compute capability {lowest[0]}.{lowest[1]}, not {capability[0]}.{capability[1]}"
        )


def cuda_version() -> tuple[int, ...]:
    return tuple(map(int, (torch.version.cuda or "0").split(".")))


def is_unquantised(schemes: tuple[Scheme, Scheme]) -> bool:
    """Returns whether both are plain casts to more than 8 bits, which Transformer Engine leaves to torch."""
    return all(scheme.format.bits > 8 and scheme.scale == 1 and not scheme.hadamard for scheme in schemes)


def result_dtype(contraction: Contraction) -> torch.dtype:
    """Returns the 16-bit dtype that the sum ends up in after one rounding, or else float32.

    A float32 result that the caller will store in 16 bits may as well be rounded by the kernel.
    """
    dtype = contraction.stored_as if contraction.out == FP32 else contraction.out.dtype
    return dtype if dtype in (torch.bfloat16, torch.float16) else torch.float32


def multiplies_in_bfloat16(contraction: Contraction) -> bool:
    """Returns whether the card's bf16 tensor cores can stand in for a kernel that it lacks."""
    if contraction.gpu or contraction.accumulate != FP32 or not on_cuda(contraction.left.tensor):
        return False
    return has_bfloat16_cores(contraction.device) and all(x.fits_bfloat16 for x in contraction.schemes)


def attached_gpu(device: torch.device) -> GPU | None:
    """Returns the `GPU` that describes this card, or None if none does."""
    capability = torch.cuda.get_device_capability(device)
    return next((gpu for gpu in GPUS.values() if capability in gpu.capabilities), None)


def split_accumulator(contraction: Contraction, choices: tuple[bool, ...]) -> bool:
    """Returns whether the real kernel should use its split accumulator.

    `choices` are the settings that the kernel has, with its default first. Raises `Unsupported` if the
    contraction's `gpu` is not this card, or its `promote_every` fits none of them.
    """
    if contraction.gpu is None:  # a kernel with one choice sums in one way under either setting
        wanted = contraction.split_accumulator
        return wanted if wanted is not None and wanted in choices else choices[0]
    capability = torch.cuda.get_device_capability(contraction.device)
    if capability not in contraction.gpu.capabilities:
        raise Unsupported(
            f"the card has compute capability {capability[0]}.{capability[1]}, and is no {contraction.gpu}"
        )
    if capability >= (10, 0):  # its accumulator needs no promotion, and the switch does nothing
        if contraction.promote_every is None:
            return choices[0]
        choices = (False,)
    intervals = {SPLIT_INTERVAL if split else None: split for split in choices}
    if choices == (True,):  # with no `promote_every`, the emulation also promotes at each block
        intervals[None] = True
    if contraction.promote_every not in intervals:
        raise Unsupported(f"this kernel takes only promote_every={' or '.join(map(str, intervals))}")
    return intervals[contraction.promote_every]
