"""What each recipe would cost each layer, from one capture of the model and a replay of each layer alone.

An error in a layer matters through everything after it. That is never run again for each layer. Random probes
are sent through the model once instead, and a layer's error is weighed against the probe that reaches it.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from ..models.emulate import emulate
from ..models.intercept import Interceptor, in_backward
from ..models.subject import Subject
from ..recipes import Recipe

PROBES = 6
NUDGE = 1e-3  # of the weights' rms, for a finite difference


class Use(NamedTuple):
    """One call of a linear layer."""

    layer: str
    x: torch.Tensor
    weight: torch.Tensor
    tap: torch.Tensor  # zeros added to the output, whose gradient is the output's


class Score(NamedTuple):
    layer: str
    recipe: str
    outputs: int
    inputs: int
    flops: int
    forward: float  # the KL that this layer alone would cause, or half the squared change of the loss
    gradient: float  # the squared relative error of the linear weights' gradient, from dgrad and wgrad


def _capture(
    subject: Subject, batch: Any, nudge: float = 0, generator: torch.Generator | None = None
) -> tuple[list[Use], torch.Tensor, torch.Tensor | None]:
    uses: list[Use] = []

    def linear(layer: str, x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor | None:
        if in_backward() or weight.dim() != 2:
            return None
        noise = torch.randn(weight.shape, generator=generator).to(weight) if nudge else None
        y = functional.linear(x, weight if noise is None else noise.mul_(nudge).add_(weight), bias)
        tap = y.new_zeros((), requires_grad=True).expand_as(y)
        uses.append(Use(layer, x.detach().reshape(-1, x.shape[-1]), weight.detach(), tap))
        return y + tap

    with ExitStack() as undo:
        Interceptor(subject.model, linear, lambda: None, lambda: None).install(undo)
        return uses, *subject.forward(batch)


def _backward(root: torch.Tensor, uses: list[Use], probe: torch.Tensor | None = None) -> list[torch.Tensor]:
    found = torch.autograd.grad(
        root, [use.tap for use in uses], probe, retain_graph=True, materialize_grads=True
    )
    return [dy.reshape(-1, dy.shape[-1]) for dy in found]


def _fisher_probes(
    logits: torch.Tensor, mask: torch.Tensor | None, generator: torch.Generator
) -> Iterator[torch.Tensor]:
    """Noise whose covariance is the second derivative of the mean KL with respect to the logits."""
    p = logits.detach().softmax(-1)
    weights = torch.ones_like(p[..., 0]) if mask is None else mask.to(p)
    root, weights = p.sqrt(), (weights / weights.sum()).sqrt()[..., None]
    for _ in range(PROBES):
        noise = torch.randn(p.shape, generator=generator).to(p).mul_(root)
        yield noise.sub_(p * noise.sum(-1, keepdim=True)).mul_(weights)


def _replay(use: Use, dy: torch.Tensor, recipe: Recipe) -> tuple[torch.Tensor, ...]:
    """y, dx and dW of this layer alone."""
    layer = nn.Linear(1, 1, bias=False, device="meta")
    layer.weight, x = nn.Parameter(use.weight), use.x.detach().requires_grad_()
    with emulate(layer, recipe) as run:
        for _ in range(1 + run.plan.has_delayed_scaling):
            y = layer(x)
            gradients = torch.autograd.grad(y, (x, layer.weight), dy)
    return y.detach(), *gradients


def _seen(error: torch.Tensor, probe: torch.Tensor) -> float:
    """Taking the tokens' errors as independent gives a sample from each, where their sum would give one."""
    return float(torch.linalg.vecdot(error, probe).double().square().sum())


def score_batch(subject: Subject, batch: Any, recipes: Mapping[str, Recipe], seed: int) -> list[Score]:
    generator = torch.Generator().manual_seed(seed)
    with subject.trial():
        uses, loss, logits = _capture(subject, batch)
        if not uses:
            raise ValueError("The model ran no linear layer, so there is nothing to choose.")
        if not loss.isfinite():
            raise ValueError(
                f"The model's own loss is {loss.item()} on batch {seed}, so nothing can be compared."
            )
        dys = _backward(loss, uses)
    nudge = (
        NUDGE * float(torch.stack([use.weight[0].square().mean() for use in uses]).median().sqrt()) or NUDGE
    )
    with subject.trial(gradients=False):  # how each input moves with the weights before it
        moved = _capture(subject, batch, nudge, generator)[0]
    same_path = [(use.layer, use.x.shape) for use in moved] == [(use.layer, use.x.shape) for use in uses]

    errors, gradient_errors, gradient_squares = {}, {}, 0.0
    with subject.trial():
        for at, (use, dy) in enumerate(zip(uses, dys, strict=True)):
            y, dx, dw = use.x @ use.weight.T, dy @ use.weight, dy.T @ use.x
            tangent = (
                (moved[at].x - use.x) / nudge if same_path else torch.zeros_like(dx)
            )  # routing can change
            gradient_squares += float(dw.norm()) ** 2
            for name, recipe in recipes.items():
                new_y, new_dx, new_dw = _replay(use, dy, recipe)
                errors[at, name] = new_y - y
                gradient_errors[at, name] = _seen(new_dx - dx, tangent) + float(new_dw.sub_(dw).norm()) ** 2
        forward = dict.fromkeys(errors, 0.0)
        probes = (
            [None] if logits is None else _fisher_probes(logits, subject.unpadded(logits, batch), generator)
        )
        for probe in probes:
            arrived = dys if logits is None else _backward(logits, uses, probe)
            for (at, name), error in errors.items():
                forward[at, name] += _seen(error, arrived[at]) / 2 / (1 if logits is None else PROBES)
    return [
        Score(
            uses[at].layer,
            name,
            len(uses[at].weight),
            uses[at].x.shape[1],
            6 * len(uses[at].x) * uses[at].weight.numel(),
            forward[at, name],
            gradient_errors[at, name] / (gradient_squares or 1),
        )
        for at, name in errors
    ]
