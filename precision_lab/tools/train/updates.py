"""torch's Adam, with a choice of precision for what is stored between its steps."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from precision_lab.core.backends.quantize import quantize
from precision_lab.core.formats import BF16, FP32, Format
from precision_lab.core.ops.casts.cast import cast
from precision_lab.core.ops.casts.scheme import Scheme, SchemeLike, get_scheme

BETAS, GROWTH_INTERVAL = (0.9, 0.99), 200
LEARNING_RATE = 1e-2


@dataclass(frozen=True)
class Updates:
    """How a training updates its weights.

    Without `master_weights`, weights are stored in the recipe's `param_dtype`, or in bf16 if that is fp32.
    """

    master_weights: bool = True
    state_format: SchemeLike = "fp32"  # of Adam's two moments
    stochastic_rounding: bool = False  # of the stored weights
    loss_scaling: bool = False  # from 2^16, halved on overflow and doubled after 200 clean steps
    learning_rate: float = LEARNING_RATE  # at its peak

    def __post_init__(self) -> None:
        get_scheme(self.state_format)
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


class Updater:
    """Adam under a choice of `Updates`.

    `optimizer` sees all the parameters as one vector, so that a step takes a few calls and not dozens.
    """

    def __init__(
        self, parameters: Iterable[torch.Tensor], updates: Updates, param_dtype: Format, seed: int
    ) -> None:
        self._parameters, self._updates, self._seed = list(parameters), updates, seed
        narrow = BF16 if param_dtype == FP32 else param_dtype
        self._format = FP32 if updates.master_weights else narrow
        self._weights = cast(torch.nn.utils.parameters_to_vector(self._parameters).detach(), self._format)
        torch.nn.utils.vector_to_parameters(self._weights, self._parameters)  # they become views of it
        self.optimizer = torch.optim.Adam([self._weights], betas=BETAS)
        self.optimizer.register_step_post_hook(lambda *_: self._store())
        self._before = self._weights.clone()
        self._steps = 0
        self.scaler = torch.amp.GradScaler(
            self._weights.device.type, growth_interval=GROWTH_INTERVAL, enabled=updates.loss_scaling
        )
        self.lost = Lost(0.0, 0.0)

    def step(self, learning_rate: float) -> Lost:
        """Returns what rounding the new weights lost, after applying and clearing the scaled gradients."""
        self._weights.grad = torch.cat([p.grad.flatten() for p in self._parameters if p.grad is not None])
        for parameter in self._parameters:
            parameter.grad = None
        self.optimizer.param_groups[0]["lr"] = learning_rate
        steps_before = self._steps
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self._steps == steps_before:  # an overflow. A step with no gradient still ends the step for a log.
            self._weights.grad, self.lost = None, Lost(updates=1.0, movement=0.0)
            self.optimizer.step()
        return self.lost

    def _store(self) -> None:
        """Rounds Adam's moments and the new weights to the formats that they are stored in."""
        if self._weights.grad is None:
            return
        self._steps += 1
        self.lost, seed = Lost(0.0, 0.0), (self._seed << 32) + self._steps
        scheme, state = get_scheme(self._updates.state_format), self.optimizer.state[self._weights]
        if scheme.format != FP32:
            for name in "exp_avg", "exp_avg_sq":
                state[name] = _stored(state[name], scheme, seed)
        if self._format != FP32:
            update = self._weights - self._before
            rounding = "stochastic" if self._updates.stochastic_rounding else "nearest_even"
            self._weights.copy_(_stored(self._weights, Scheme(self._format, None, 1.0, rounding), seed))
            self.lost = _lost(update, self._weights - self._before)
            self._before.copy_(self._weights)


def _stored(x: torch.Tensor, scheme: Scheme, seed: int) -> torch.Tensor:
    return quantize(x, scheme, seed if scheme.rounding == "stochastic" else None).restored
