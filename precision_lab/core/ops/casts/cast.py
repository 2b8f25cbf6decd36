"""Rounding a tensor to a format, with no scale."""

import secrets
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ... import kernels
from ...common import torch_private
from ...common.errors import require_choice, require_integer
from ...formats import FP32, Format, FormatLike, get_format

Returned = TypeVar("Returned")


def is_causal_bias(kind: type) -> bool:
    """Returns whether this is the class of `causal_upper_left`'s masks, which hold no values."""
    module = sys.modules.get("torch.nn.attention.bias")  # importing it takes a second
    return module is not None and issubclass(kind, module.CausalBias)


def require_float_tensor(x: Any, name: str = "x") -> torch.Tensor:
    """Returns x as a plain dense tensor whose memory the kernels can read, or raises with the reason."""
    if not isinstance(x, torch.Tensor):
        raise TypeError(
            f"{name} must be a torch.Tensor, not {type(x).__name__}. Use torch.as_tensor({name})."
        )
    if not x.dtype.is_floating_point or x.dtype == torch.float4_e2m1fn_x2:
        raise TypeError(f"{name} must hold one real floating-point number per element, not {x.dtype}.")
    if not (x.is_cpu or x.is_cuda or x.is_mps):
        raise ValueError(f"{name} is on {x.device}, and must be on the CPU, CUDA or MPS. Use {name}.cpu().")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} is sparse or nested. Make it dense first.")
    if (kind := type(x)) is not torch.Tensor and kind is not torch.nn.Parameter:
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or is_causal_bias(kind):
            raise TypeError(
                f"{name} is a {kind.__name__}, which does not hold its values directly. "
                "Pass a plain tensor, such as its full_tensor() or dequantize()."
            )
        x = (x * 1).as_subclass(torch.Tensor)  # its own arithmetic says what its values are
    try:
        storage_address = x.data_ptr() - x.storage_offset() * x.itemsize
    except RuntimeError:
        raise TypeError(f"{name} has no memory of its own, as under torch.func's vmap and grad.") from None
    if storage_address <= 0 and x.numel():
        raise ValueError(f"{name} has a shape but no memory, as a parameter has while FSDP keeps it sharded.")
    return x.resolve_neg() if x.is_neg() else x


def require_one_device(*operands: torch.Tensor | None) -> None:
    if len(devices := {str(x.device) for x in operands if x is not None}) > 1:
        raise ValueError(f"The operands are on different devices: {', '.join(sorted(devices))}.")


def resolve_saturate(format: Format, saturate: bool | None) -> bool:
    """Returns the checked `saturate`, or the format's default if it is None."""
    if saturate is None:
        return format.bits <= 8 or format.specials == "none"
    if not isinstance(saturate, bool):
        raise TypeError(f"saturate must be True, False or None, not {saturate!r}.")
    if not saturate and format.specials == "none":
        raise ValueError(f"{format} has neither infinity nor NaN to overflow to. Use saturate=True.")
    return saturate


def resolve_seed(rounding: str, seed: int | None) -> int | None:
    """Returns the seed of a stochastic rounding, drawing one if none is given. Other roundings get None."""
    if rounding == "stochastic":
        return secrets.randbits(63) if seed is None else require_integer("seed", seed, 0)
    if seed is not None:
        raise ValueError(f"A seed has no effect with rounding={rounding!r}. Use rounding='stochastic'.")
    return None


def is_audited() -> bool:
    """Returns whether an audit is running, which has to be told of each cast."""
    return hasattr(torch_private.dispatch_mode(), "run_kernel")


def announced(
    name: str, kernel: Callable[[torch.Tensor], Returned], x: torch.Tensor, format: Format, rounding: str
) -> Returned:
    """Returns `kernel(x)`, and tells a running audit that its first tensor is x rounded to the format.

    An audit cannot see a kernel by itself, since kernels work on raw memory.
    """
    if run := getattr(torch_private.dispatch_mode(), "run_kernel", None):
        return run(name, kernel, x, format, rounding)
    return kernel(x)


class _StraightThrough(torch.autograd.Function):
    """A rounding whose gradient passes through unchanged."""

    @staticmethod
    def forward(_: Any, x: torch.Tensor, run: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        return run(x)

    @staticmethod
    def backward(_: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0], None


def cast(
    x: torch.Tensor,
    format: FormatLike,
    rounding: str = "nearest_even",
    saturate: bool | None = None,
    seed: int | None = None,
) -> torch.Tensor:
    """Returns x rounded once to the format's grid, as float32 (float64 stays float64).

    NaN stays NaN, even in a format without one, and −0 keeps its sign unless the format is "fnuz".
    With `saturate`, overflow and infinity become the largest value. Without it they become infinity, or NaN
    if the format has none; as in IEEE 754, rounding toward zero never overflows. By default formats of up
    to 8 bits saturate and wider ones do not.

    `rounding` is "nearest_even", "nearest_away", "toward_zero", "up", "down" or "stochastic". Stochastic
    rounding depends only on `seed` and each element's position; with no seed, every call draws a new one.
    Gradients pass through unchanged, as they do through `Tensor.to`.

    >>> cast(torch.tensor([0.3, 1000.0]), "e4m3").tolist()
    [0.3125, 448.0]
    """
    x, format = require_float_tensor(x), get_format(format)
    require_choice("rounding", rounding, kernels.ROUNDINGS)
    grid = kernels.make_grid(format, rounding, resolve_saturate(format, saturate))
    seed = resolve_seed(rounding, seed)

    def run(x: torch.Tensor) -> torch.Tensor:
        return announced("cast", lambda x: kernels.cast(x, grid, seed), x, format, rounding)

    return _StraightThrough.apply(x, run) if x.requires_grad else run(x)


def rounded(x: torch.Tensor, format: Format) -> torch.Tensor:
    """Returns x as a model that is held in this format has it. That may be x itself."""
    return x if format is FP32 or x.dtype == format.dtype else cast(x, format)
