"""Refusing work that cannot fit. Linux would promise the memory, and kill the process on using it."""

from importlib.util import find_spec

import torch

ALWAYS_FITS = 1 << 28  # asking costs more than a small op


def require_memory(what: str, size: int, device: torch.device | None = None) -> None:
    """CUDA refuses at once by itself. A bare machine without psutil is not checked."""
    if size > ALWAYS_FITS and (device is None or device.type == "cpu") and find_spec("psutil"):
        import psutil

        if size > (free := psutil.virtual_memory().available + psutil.swap_memory().free):
            raise MemoryError(f"{what} needs about {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free.")
