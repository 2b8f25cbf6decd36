"""torch's matmul at the precision that is asked for, whatever torch has been told elsewhere."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import starmap
from typing import Any

import torch

from ..common import torch_private

FLAG_OWNERS = {"cuda": torch.backends.cuda.matmul, "cpu": torch.backends.mkldnn.matmul}  # type: ignore[attr-defined]
_flags = threading.RLock()  # torch's matmul flags belong to the whole process


def _own_precision(owner: Any) -> str:
    """Returns the `fp32_precision` that was set for matmul itself, or "none".

    Reading the flag gives the value that it inherits, so the levels above it are cleared meanwhile.
    """
    backends: Any = torch.backends
    with ExitStack() as undo:
        if backends.fp32_precision != "none":
            undo.enter_context(backends.flags(fp32_precision="none"))
        if backends.mkldnn.fp32_precision != "none":  # assigning to this one would set the level above
            undo.enter_context(backends.mkldnn.flags(None, None, None, fp32_precision="none"))
        if (cuda_precision := backends.cudnn.fp32_precision) != "none":  # the level of all CUDA ops
            undo.callback(setattr, backends.cudnn, "fp32_precision", cuda_precision)
            backends.cudnn.fp32_precision = "none"
        return owner.fp32_precision


def set_matmul_flags(kind: str, undo: ExitStack, **flags: Any) -> None:
    """Sets the flags of this kind of device until `undo` is closed."""
    owner = FLAG_OWNERS[kind]
    with _flags:
        for name, value in flags.items():
            previous = getattr(owner, name)
            if previous == value or (previous, value) == ("none", "ieee"):
                continue
            if name == "fp32_precision":
                previous = _own_precision(owner)
            elif name.endswith("reduction"):  # each of these is a pair, of which reading gives the first
                previous = previous, getattr(owner, f"{name}_split_k")
            undo.callback(setattr, owner, name, previous)
            setattr(owner, name, value)


@contextmanager
def matmul_flags(device: torch.device, **flags: Any) -> Iterator[None]:
    """Sets the device's matmul flags and turns autocast off, then puts both back. Other threads wait."""
    with _flags, torch.autocast(device.type, enabled=False), ExitStack() as undo:
        set_matmul_flags(device.type, undo, **flags)
        yield


def fp32_matmul(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """Returns a @ b, with autocast off and with no flag that would narrow a float32 product."""
    kind = "cpu" if a.is_cpu else a.device.type
    if kind == "mps":  # it has no flag that narrows a float32 product
        with torch.autocast(kind, enabled=False):
            return torch.matmul(a, b, out=out)
    with _flags:  # setting the flags takes longer than a small product
        if FLAG_OWNERS[kind].fp32_precision in ("none", "ieee") and (
            out is not None or not torch.is_autocast_enabled(kind)  # autocast leaves `out=` alone
        ):
            return torch.matmul(a, b, out=out)
    with matmul_flags(a.device, fp32_precision="ieee"):
        return torch.matmul(a, b, out=out)


def fp32_matmuls(products: Iterable[tuple[torch.Tensor, ...]]) -> None:
    """Writes a @ b to `out` for each (out, a, b) of CPU matrices, in a loop that Python takes no part in."""
    with matmul_flags(torch.device("cpu"), fp32_precision="ieee"):
        deque(starmap(partial(torch.Tensor.addmm_, beta=0), products), maxlen=0)


def has_bfloat16_cores(device: torch.device) -> bool:
    """Returns whether this CUDA card has NVIDIA's tensor cores for bfloat16."""
    return not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


def bf16_matmul(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Returns a @ b from a CUDA card's tensor cores, for two bfloat16 matrices or two batches.

    It is summed in float32, and rounded once if `dtype` is bfloat16.
    """
    multiply, flags = torch.mm if a.ndim == 2 else torch.bmm, torch.backends.cuda.matmul
    options: dict[str, Any] = {"out_dtype": dtype} if dtype is torch.float32 else {}
    with _flags, torch_private.without_autocast():
        if not flags.allow_bf16_reduced_precision_reduction:
            return multiply(a, b, **options)
        # By default cuBLAS may add partial sums in bfloat16. torch allows that only along with split-K, which
        # a plain True or False turns on, so True restores the setting.
        flags.allow_bf16_reduced_precision_reduction = False
        try:
            return multiply(a, b, **options)
        finally:
            flags.allow_bf16_reduced_precision_reduction = True


def matmul_under(flags: dict[str, Any], out: torch.dtype, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Returns a @ b in the dtype `out`, under these flags of torch's."""
    with matmul_flags(a.device, **flags):
        if out == a.dtype:
            return a @ b
        if b.dim() == 2:  # only `mm` and `bmm` take an output dtype
            return torch.mm(a.flatten(0, -2), b, out_dtype=out).view(*a.shape[:-1], b.shape[-1])
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (x.expand(*batch, -1, -1).flatten(0, -3) for x in (a, b))
        return torch.bmm(a, b, out_dtype=out).unflatten(0, batch)
