"""Adam, with a choice of precision for everything that it stores."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..formats import BF16, FP32, Format, FormatLike, get_format
from ..ops.cast import cast

BETAS, EPSILON, GROWTH_INTERVAL = (0.9, 0.99), 1e-8, 200
LEARNING_RATE = 1e-2


@dataclass(frozen=True)
class Updates:
    """Without `master_weights`, weights are stored in the recipe's `param_dtype`, or bf16 if that is fp32."""

    master_weights: bool = True
    state_format: FormatLike = "fp32"  # of Adam's two moments
    stochastic_rounding: bool = False  # of the stored weights
    loss_scaling: bool = False  # from 2^16, halved on overflow and doubled after 200 clean steps
    learning_rate: float = LEARNING_RATE  # at its peak

    def __post_init__(self) -> None:
        get_format(self.state_format)
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"The learning rate must be a positive number, not {self.learning_rate!r}.")
        if self.stochastic_rounding and self.master_weights:
            raise ValueError(
                "Stochastic rounding of updates has no effect with master weights. Turn those off."
            )


class Lost(NamedTuple):
    """What storing the weights took from one step.

    Stochastic rounding leaves many weights unchanged too, but moves the others further. So it loses many
    updates, and on average no movement.
    """

    updates: float  # the share of non-zero updates that left their weight unchanged
    movement: float  # 1 − the distance moved along the updates ÷ the distance that they asked for


def _lost(update: torch.Tensor, moved: torch.Tensor) -> Lost:
    if not update.any():
        return Lost(0.0, 0.0)
    unchanged = ((moved == 0) & (update != 0)).count_nonzero() / update.count_nonzero()
    shortfall = ((update - moved) * update.sign()).sum() / update.abs().sum()
    return Lost(float(unchanged), float(shortfall))


class Adam:
    def __init__(
        self, parameters: Iterable[torch.Tensor], updates: Updates, param_dtype: Format, seed: int
    ) -> None:
        self._parameters, self._updates, self._seed = list(parameters), updates, seed
        self._format = FP32 if updates.master_weights else BF16 if param_dtype == FP32 else param_dtype
        self._weights = cast(torch.nn.utils.parameters_to_vector(self._parameters).detach(), self._format)
        torch.nn.utils.vector_to_parameters(self._weights, self._parameters)  # they become views of it
        self._moments = self._weights.new_zeros(2, len(self._weights))
        self._steps = self._clean_steps = 0
        self.loss_scale = 2.0**16 if updates.loss_scaling else 1.0

    def step(self, learning_rate: float) -> Lost:
        """Applies and clears the gradients. Returns what rounding the new weights lost."""
        gradient = (
            torch.cat([p.grad.flatten() for p in self._parameters if p.grad is not None]) / self.loss_scale
        )
        for parameter in self._parameters:
            parameter.grad = None
        if self._updates.loss_scaling:
            overflowed = not math.isfinite(gradient.sum())
            self._clean_steps = 0 if overflowed else self._clean_steps + 1
            self.loss_scale *= 0.5 if overflowed else 2 if self._clean_steps % GROWTH_INTERVAL == 0 else 1
            if overflowed:
                return Lost(updates=1.0, movement=0.0)  # the step is skipped, so nothing is rounded
        self._steps += 1
        self._moments[0].lerp_(gradient, 1 - BETAS[0])
        self._moments[1].lerp_(gradient.square(), 1 - BETAS[1])
        self._moments = cast(self._moments, self._updates.state_format)
        mean, square = (
            moment / (1 - beta**self._steps) for moment, beta in zip(self._moments, BETAS, strict=True)
        )
        update = mean.mul_(-learning_rate).div_(square.sqrt_().add_(EPSILON))
        if self._updates.stochastic_rounding:
            weights = cast(
                self._weights + update, self._format, "stochastic", seed=(self._seed << 32) + self._steps
            )
        else:
            weights = cast(self._weights + update, self._format)
        lost = _lost(update, weights - self._weights)
        self._weights.copy_(weights)
        return lost
