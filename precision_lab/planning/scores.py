"""What each recipe would cost each layer, from one capture of the model and a replay of each layer alone.

An error in a layer matters through everything after it. That is never run again for each layer. Random probes
are sent through the model once instead, and a layer's error is weighed against the probe that reaches it.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ..models.coverage import Coverage
from ..models.layers import Layers
from ..models.product import Call
from ..models.run import Run
from ..models.subject import Subject
from ..models.tracer import Tracer
from ..recipes import Recipe
from .capture import Capture, SameRouting, Use

PROBES = 6
NUDGE = 1e-3  # of the weights' rms, for a finite difference


class Score(NamedTuple):
    layer: str
    recipe: str
    outputs: int
    inputs: int
    weight_values: int
    is_convolution: bool
    fused: tuple[str, ...]
    flops: int
    forward: float  # the KL that this layer alone would cause, or half the squared change of the loss
    gradient: float  # the squared relative error of the linear weights' gradient, from dgrad and wgrad


def _capture(
    subject: Subject, batch: Any, capture: Capture
) -> tuple[list[Use], torch.Tensor, torch.Tensor | None]:
    with Tracer(capture.layers, capture, Coverage()).active():
        return capture.uses, *subject.forward(batch)


def _backward(root: torch.Tensor, uses: list[Use], probe: torch.Tensor | None = None) -> list[torch.Tensor]:
    """The gradient at each use's output."""
    taps = {id(use.tap): use.tap for use in uses if use.tap.requires_grad}  # the others ran without gradients
    found = torch.autograd.grad(root, list(taps.values()), probe, retain_graph=True, materialize_grads=True)
    by_tap = dict(zip(taps, found, strict=True))
    return [by_tap.get(id(use.tap), use.tap)[use.rows] for use in uses]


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


def _settled_run(recipe: Recipe) -> Run:
    """For replays. It never ends a step, so each delayed scale comes from the tensor at hand."""
    run = Run(Layers(nn.Identity()), recipe, table_mb=1)
    run.starts_unscaled = False
    return run


def _replay(use: Use, dy: torch.Tensor, recipe: Recipe, run: Run) -> tuple[torch.Tensor, ...]:
    """y, dx and dW of this use alone."""
    call = Call(
        run, "", recipe, 0, 0, use.x.shape[-2], training=True, stream=0, overlapping=use.is_convolution
    )
    dx, dw = use.x.new_empty(use.x.shape), use.weight.new_empty(use.weight.shape)
    y = call.forward(use.x, use.weight, None, None, recomputed=False)
    call.backward(use.x, use.weight, dy, dx, dw)
    return y, dx, dw


def _seen(error: torch.Tensor, probe: torch.Tensor) -> float:
    """Taking the tokens' errors as independent gives a sample from each, where their sum would give one."""
    return float(torch.linalg.vecdot(error, probe).double().square().sum())


def score_batch(subject: Subject, batch: Any, recipes: Mapping[str, Recipe], seed: int) -> list[Score]:
    generator = torch.Generator().manual_seed(seed)
    layers, routing = Layers(subject.model), SameRouting()
    convolutions = any(recipe.convolutions for recipe in recipes.values())
    runs = {name: _settled_run(recipe) for name, recipe in recipes.items()}
    with subject.trial():
        with routing:
            uses, loss, logits = _capture(subject, batch, Capture(layers, convolutions))
        if not uses:
            raise ValueError("The model ran no product with a weight, so there is nothing to choose.")
        if not loss.isfinite():
            raise ValueError(
                f"The model's own loss is {loss.item()} on batch {seed}, so nothing can be compared."
            )
        dys = _backward(loss, uses)
    nudge = (
        NUDGE * float(torch.stack([use.weight[0].square().mean() for use in uses]).median().sqrt()) or NUDGE
    )
    with subject.trial(gradients=False), routing.repeat():  # how each input moves with the weights before it
        moved = _capture(subject, batch, Capture(layers, convolutions, nudge, generator))[0]
    same_path = [(use.layer, use.x.shape) for use in moved] == [(use.layer, use.x.shape) for use in uses]

    errors, gradient_errors, gradient_squares = {}, {}, 0.0
    with subject.trial():
        for at, (use, dy) in enumerate(zip(uses, dys, strict=True)):
            y, dx, dw = use.x @ use.weight.mT, dy @ use.weight, dy.mT @ use.x
            tangent = (moved[at].x - use.x) / nudge if same_path else torch.zeros_like(dx)
            gradient_squares += float(dw.norm()) ** 2
            for name, recipe in recipes.items():
                new_y, new_dx, new_dw = _replay(use, dy, recipe, runs[name])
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
            uses[at].weight.shape[-2],
            uses[at].weight.shape[-1],
            uses[at].weight_values,
            uses[at].is_convolution,
            uses[at].fused,
            6 * uses[at].x.shape[-2] * uses[at].weight.numel(),
            forward[at, name],
            gradient_errors[at, name] / (gradient_squares or 1),
        )
        for at, name in errors
    ]
