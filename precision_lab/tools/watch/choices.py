"""The precision choices of a run besides its products: weights, optimiser state and the sum of gradients.

They are measured on a sample of each parameter, so that no copy of the model is made. The samples of a
parameter group are joined on their device, and only their sums are read, at the end of the step.
The error of a narrow state is that of one update, without what builds up over steps. For weights that are
16-bit already, the lost updates are those that did not change them.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from precision_lab.core.backends.quantize import quantize
from precision_lab.core.formats import BF16
from precision_lab.core.kernels.mps import in_float64
from precision_lab.core.ops.casts.cast import cast
from precision_lab.core.ops.casts.scheme import Scheme
from .values import fetched, values_of

BLOCK, BLOCKS = 256, 16
EIGHT_BIT_STATE = Scheme("e4m3", (1, BLOCK))  # as torchao's AdamWFp8 keeps it
Sums = Counter[str]  # a numerator under each name, and its denominator under "of " and that name


def sample_of(x: torch.Tensor) -> tuple[torch.Tensor, float]:
    """Returns a view of whole blocks from all over x as rows, and how many values each value stands for."""
    flat = values_of(x).reshape(-1)  # type: ignore[union-attr]
    width = min(BLOCK, max(len(flat), 1))
    blocks = flat[: len(flat) // width * width].view(-1, width)
    sample = blocks[:: max(len(blocks) // BLOCKS, 1)][:BLOCKS]
    return sample, len(flat) / max(sample.numel(), 1)


def _joined(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """Returns a copy of the tensors' samples in float32. Zeros pad the short rows, and add to no sum."""
    samples = [sample_of(x)[0] for x in tensors]
    padded = [functional.pad(x, (0, BLOCK - x.shape[1])) if x.shape[1] < BLOCK else x for x in samples]
    return torch.cat(padded).float()


def _is_plain(x: Any) -> bool:
    """Returns whether x has plain values, which another library's quantised state does not."""
    return values_of(x) is not None


def _moments(optimizer: Any, parameter: torch.Tensor) -> list[torch.Tensor]:
    """Returns Adam's two moments, or of the one that an optimiser with momentum has."""
    state = optimizer.state.get(parameter, {})
    mean, momentum, variance = (state.get(name) for name in ("exp_avg", "momentum_buffer", "exp_avg_sq"))
    if mean is None and momentum is None:
        return []
    moments = [x for x in (mean, momentum, variance) if x is not None]
    return moments if all(_is_plain(x) and x.shape == parameter.shape for x in moments) else []


def _direction(moments: list[torch.Tensor], group: dict[str, Any]) -> torch.Tensor:
    """Returns the direction of the update that these moments give."""
    if len(moments) == 1:
        return moments[0]
    return moments[0] / (moments[1].clamp(min=0).sqrt() + (group.get("eps", 1e-8) or 1e-300))  # pads are 0


class _BeforeUpdate(NamedTuple):
    """Parameters that are alike, with joined samples of them and of their state from before the update."""

    optimizer: Any
    group: dict[str, Any]
    parameters: list[torch.Tensor]
    values: torch.Tensor
    has_gradient: torch.Tensor
    moments: list[torch.Tensor]
    found_inf: torch.Tensor | None  # with this, `GradScaler` tells a fused optimiser to skip the step


class ChoiceSummary(NamedTuple):
    """One rank's part of a step, on the host."""

    sums: Sums
    # By name: a sample summed exactly and the same summed in bf16, and the values that each stands for.
    gradients: dict[str, tuple[np.ndarray, float]]


def _add(sums: Sums, name: str, part: float, whole: float) -> None:
    if math.isfinite(part + whole):
        sums.update({name: part, f"of {name}": whole})


class Choices:
    """Samples of the parameters, gradients and optimiser state of one measured step."""

    def __init__(self) -> None:
        self._before: list[_BeforeUpdate] = []
        self._gradients: dict[str, tuple[torch.Tensor, float]] = {}
        # The measures' names, their two sums for each row, each row's parameter, and each parameter's weight.
        self._unread: list[tuple[list[str], torch.Tensor, np.ndarray, tuple[float, ...]]] = []

    def see_gradient(self, name: str, gradient: torch.Tensor, parameter: torch.Tensor | None) -> None:
        """Adds one micro-batch's gradient to the sums, before autograd adds it to the others.

        `parameter` is given if its `.grad` keeps their sum.
        """
        # That sum may have been cleared, after a skipped step or by a closure.
        if parameter is not None and not _is_plain(parameter.grad):
            self._gradients.pop(name, None)
        if _is_plain(gradient):
            sample, weight = sample_of(gradient)
            sums = in_float64(torch.stack([sample, sample.bfloat16()]).float())
            if name in self._gradients:
                earlier = self._gradients[name][0]
                if parameter is not None:
                    earlier = earlier.where(sample_of(parameter.grad)[0].any().to(sums.device), 0)  # type: ignore[arg-type]
                sums += earlier
                sums[1] = sums[1].float().bfloat16()
            self._gradients[name] = sums, weight

    def before_update(self, optimizer: Any) -> None:
        found_inf = getattr(optimizer, "found_inf", None)
        for group in optimizer.param_groups:
            alike: dict[Any, list[Any]] = {}
            for x in group["params"]:
                if _is_plain(x) and _is_plain(x.grad):
                    state = _moments(optimizer, x)
                    alike.setdefault((x.device, x.dtype, len(state)), []).append((x, x.grad, *state))
            for members in alike.values():
                values, gradients, *moments = map(_joined, zip(*members, strict=True))
                parameters = [x for x, *_ in members]
                before = values, gradients != 0, moments, found_inf
                self._before.append(_BeforeUpdate(optimizer, group, parameters, *before))

    def after_update(self) -> None:
        for before in self._before:
            if not before.values.numel():
                continue
            names, terms = zip(*_terms(before), strict=True)
            sums = torch.stack([in_float64(x).sum(1) for pair in terms for x in pair])
            if before.found_inf is not None:
                sums *= torch.as_tensor(before.found_inf).to(sums.device) == 0
            samples, weights = zip(*map(sample_of, before.parameters), strict=True)
            owners = np.repeat(range(len(samples)), [x.shape[0] for x in samples])
            self._unread.append((list(names), sums, owners, weights))
        self._before.clear()

    @np.errstate(all="ignore")
    def summary(self) -> ChoiceSummary:
        """Returns this rank's part of the step. On a measured step, it waits for the GPU."""
        summary = ChoiceSummary(Counter(), {})
        arrays = iter(fetched([*(x[1] for x in self._unread), *(x for x, _ in self._gradients.values())]))
        for names, _, owners, weights in self._unread:
            sums = np.array([np.bincount(owners, row, len(weights)) for row in next(arrays)]) * weights
            for name, pair in zip(names, sums.reshape(len(names), 2, -1), strict=True):
                _add(summary.sums, name, *pair[:, np.isfinite(pair.sum(0))].sum(1).tolist())
        for name, (_, weight) in self._gradients.items():
            summary.gradients[name] = next(arrays), weight
        return summary


def _lost(before: torch.Tensor, after: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns which changes from `before` to `after` bf16 storage would lose, and all the changes."""
    stored, has_moved = cast(before, BF16), after != before
    return has_moved & (cast(stored + (after - before), BF16) == stored), has_moved


def _terms(before: _BeforeUpdate) -> Iterator[tuple[str, tuple[torch.Tensor, torch.Tensor]]]:
    """Yields each measure's name, and the terms of its numerator and its denominator."""
    optimizer, group, parameters, values, has_gradient, earlier, _ = before
    after = _joined(parameters)
    if parameters[0].itemsize < 4:  # the update has been rounded already
        yield "bf16_updates_lost", (has_gradient & (after == values), has_gradient)
    else:
        yield "bf16_updates_lost", _lost(values, after)
    states = [_moments(optimizer, x) for x in parameters]
    if not earlier or any(len(state) != len(earlier) for state in states):
        return
    moments = list(map(_joined, zip(*states, strict=True)))
    if len(moments) == 2:
        yield "bf16_variance_updates_lost", _lost(earlier[1], moments[1])
    moments, decays = list(map(in_float64, moments)), group.get("betas") or [group.get("momentum", 1)]
    exact = _direction(moments, group)
    for name, scheme in ("bf16_state_error", "bf16"), ("fp8_state_error", EIGHT_BIT_STATE):
        # The state is stored between steps, so its error reaches this update by way of its decay.
        errors = [in_float64(quantize(x, scheme).values) - in_float64(x) for x in earlier]
        parts = zip(moments, decays, errors, strict=False)
        got = _direction([x + float(decay) * error for x, decay, error in parts], group)
        yield name, ((got - exact).square(), exact.square())


@np.errstate(all="ignore")
def scalars_of(ranks: Iterable[ChoiceSummary]) -> dict[str, float]:
    """Returns each measure over all the ranks.

    Their gradients are added in order, as a ring would add them.
    """
    sums, gradients = ChoiceSummary(Counter(), {})
    for rank in ranks:
        sums.update(rank.sums)
        for name, (both, weight) in rank.gradients.items():
            if (known := gradients.get(name)) and known[0].shape == both.shape:
                both = known[0] + both
                both[1] = cast(torch.from_numpy(both[1]).float(), BF16).numpy()
            gradients[name] = both, weight
    for (exact, narrow), weight in gradients.values():
        squares = (float(np.square(x).sum()) * weight for x in (narrow - exact, exact))
        _add(sums, "bf16_gradient_sum_error", *squares)
    shares = {name: part / whole for name, part in sums.items() if (whole := sums[f"of {name}"])}
    return {name: math.sqrt(share) if name.endswith("error") else share for name, share in shares.items()}
