"""Random relative changes of a tensor, which stand in for rounding errors in a replay."""

from functools import cache

import numpy as np
import torch

NOISE_LENGTH = 65_521  # a prime, so that it falls in step with no row


@cache
def _noise(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Returns uniform noise in ±1, twice over, so that a whole period can be sliced from any start."""
    once = np.random.default_rng(0).uniform(-1, 1, NOISE_LENGTH)
    return torch.from_numpy(np.tile(once, 2)).to(device, dtype)


def perturbed(x: torch.Tensor, roundoff: float, seed: int) -> torch.Tensor:
    """Returns a copy of a wide x, with each value moved by a random share of itself, up to `roundoff`."""
    if x.is_complex():
        return torch.view_as_complex(perturbed(torch.view_as_real(x.resolve_conj()), roundoff, seed))
    result = x.clone(memory_format=torch.contiguous_format)
    flat, start = result.view(-1), seed * 7919 % NOISE_LENGTH
    factors = 1 + roundoff * _noise(x.device, x.dtype)[start : start + min(len(flat), NOISE_LENGTH)]
    whole = len(flat) // NOISE_LENGTH * NOISE_LENGTH
    if whole:
        flat[:whole].view(-1, NOISE_LENGTH).mul_(factors)
    flat[whole:].mul_(factors[: len(flat) - whole])
    return result


def unrounded(x: torch.Tensor, roundoff: float, seed: int = 0) -> torch.Tensor:
    """Returns a tensor that x could have been rounded from. Short numbers and small integers stay exact."""
    moved = perturbed(x, roundoff, seed)
    if x.numel() > 1 << 16:  # data and weights, in which the search would take longer than it is worth
        return moved
    is_exact = (x.frexp().mantissa * 16 % 1 == 0) | ((x % 1 == 0) & (x.abs() <= 1 / roundoff))
    return x.where(is_exact, moved)
