"""How much an error in each product's result would matter, from a few passes of the model.

An error in a layer matters through everything after it. That is never run again for each layer. Random probes
are sent through the model once instead, and a layer's error is weighed against the probe that reaches it.
They go back one stretch of the model at a time, and its layers are scored before they go further.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn

from precision_lab.core.kernels.mps import in_float64
from precision_lab.core.ops.matmul import fp32_matmul
from ..tracing.shards import local_values
from .capture import WHOLE, Capture, Reach, Start, Use, Visit
from .metrics import row_chunks
from .model_runner import ModelRunner
from .outputs import PassOutput
from .stretches import stretches

PROBES = 6
NUDGE = 1e-2  # of the weights' rms: about what a narrow cast changes, so that kinks are crossed as often
STRETCHES = 5  # about how many a large batch is cut into. Each costs a forward pass.
BYTES_PER_VALUE = 24  # about what a stretch holds for each output of a use, as probes and as activations
SMALLEST_STRETCH = 1 << 22  # bytes


class _Directions:
    """Some directions for each token, in float16 with a scale for each, which moves a share by under 1e-4."""

    def __init__(self, like: torch.Tensor, count: int) -> None:
        tokens = like.shape[:-1].numel()
        self._values = like.new_empty(tokens, count, like.shape[-1], dtype=torch.float16)
        self._scales = like.new_empty(tokens, count, 1)

    def put(self, number: int, x: torch.Tensor) -> "_Directions":
        places = self._values[:, number], self._scales[:, number]
        for rows, values, scales in row_chunks(x.reshape(-1, x.shape[-1]), *places):
            scales.copy_(rows.abs().amax(-1, keepdim=True).clamp_(min=torch.finfo(x.dtype).tiny))
            values.copy_(rows / scales)
        return self

    def __call__(self, y: torch.Tensor) -> torch.Tensor:
        """Returns ⟨y, direction⟩ for each token and direction.

        Taking the tokens' errors as independent gives a sample from each token, where their sum would give
        only one.
        """
        chunks = row_chunks(y.reshape(-1, y.shape[-1]), self._values)
        products = [fp32_matmul(rows[:, None], values.to(y.dtype).mT) for rows, values in chunks]
        return in_float64(torch.cat(products)) * in_float64(self._scales.mT)


class Sensitivity(NamedTuple):
    """What an error in one use's results is weighed against."""

    effects: dict[str, _Directions]  # of an error in y: the probes, and how the nudge moves dy
    dy: torch.Tensor | None = None
    nudged_x: Any = None  # from a pass with a little noise in every weight. For attention, x is Q, K and V.


def slope(nudged: torch.Tensor, clean: torch.Tensor, nudge: float) -> _Directions:
    """Returns the direction in which a nudge of the weights moves a tensor, for each unit of the nudge."""
    return _Directions(clean, 1).put(0, (nudged - clean).div_(nudge))


def _probes(pass_output: PassOutput, seed: int) -> Iterator[Start]:
    """Yields a tensor and a random gradient to send back from it, for each probe.

    The gradients' covariance is the second derivative of the gap. For the mean KL, that is the softmax's
    Fisher information. Without logits, the gap is the output's squared relative error, or the loss's squared
    change.
    """
    output = pass_output.output
    if output is None:
        assert pass_output.loss is not None
        yield pass_output.loss, None
        return
    values, generator = output.detach(), torch.Generator(output.device).manual_seed(seed)
    kept = values.new_ones(()) if pass_output.mask is None else pass_output.mask[..., None].to(values)
    size = 2 * pass_output.positions if pass_output.is_logits else (values * kept).square().sum()
    weights = kept / (PROBES * size + 1e-30) ** 0.5

    def probe() -> torch.Tensor:
        noise = torch.randn(values.shape, generator=generator, device=values.device, dtype=values.dtype)
        if pass_output.is_logits:
            for rows, logits in row_chunks(noise.flatten(0, -2), values.flatten(0, -2)):
                p = logits.softmax(-1)
                rows.mul_(p.sqrt())
                rows.sub_(p.mul_(rows.sum(-1, keepdim=True)))
        return noise.mul_(weights)

    for _ in range(PROBES):
        yield output, probe()


def nudge_size(model: nn.Module) -> float:
    matrices = [local_values(p) for p in model.parameters() if p.dim() > 1]
    squares = [p[:8].float().square().mean().to(matrices[0].device) for p in matrices if p.numel()]
    rms = float(torch.stack(squares).median().sqrt()) if squares else 0
    return NUDGE * rms or NUDGE


class Passes:
    """The passes of one batch that find its uses' sensitivities. Each makes the first one's top-k choices."""

    def __init__(
        self, runner: ModelRunner, batch: Any, reach: Reach, seed: int, nudge: float, detailed: bool
    ) -> None:
        self._runner, self._batch, self._reach = runner, batch, reach
        self._seed, self._nudge, self._detailed = seed, nudge, detailed
        self.choices: Any = None
        self.positions = 0.0  # the batch's weight in a mean
        self.missed: set[str] = set()  # the layers whose effect no probe shows
        self.has_routers = False
        self.uses: list[Use] = []
        self._is_checkpointed = False
        self._carried: list[Any] = []
        self._carried_nudged: list[Any] = []

    def stretches(self) -> list[slice]:
        """Returns the stretches of uses to score, the last first."""
        runner, capture = self._runner, Capture(self._runner.layers, self._reach)
        if not runner.can_save_less:
            return [WHOLE]
        with runner.isolated_pass(gradients=True) as isolated:
            output = capture.run(runner, self._batch, isolated, saved=slice(0, 0))
        self.choices, self._is_checkpointed = isolated.choices, capture.is_checkpointed
        sizes = [BYTES_PER_VALUE * size for size in capture.sizes]
        model_size = sum(p.numel() * p.itemsize for p in runner.model.parameters())
        limit = max(sum(sizes) / STRETCHES, model_size / 2, SMALLEST_STRETCH)
        return stretches(sizes, capture.cuts(output), limit) if sum(sizes) > limit else [WHOLE]

    def _saved(self, stretch: slice) -> slice:
        # A checkpoint saves little, but it may do so long before the stretch that needs it.
        return WHOLE if self._is_checkpointed else stretch

    def sensitivities(self, stretch: slice, visit: Visit) -> dict[int, Sensitivity]:
        """Returns the sensitivity of each use in the stretch, from a pass that shows every use to `visit`."""
        found = self._clean(stretch, visit)
        if self._runner.gradients:
            found = self._with_nudge(stretch, found)
        return dict(enumerate(found, stretch.start))

    def _clean(self, stretch: slice, visit: Visit) -> list[Sensitivity]:
        runner, capture = self._runner, Capture(self._runner.layers, self._reach, visit)
        with runner.isolated_pass(True, self.choices) as isolated:
            output = capture.run(runner, self._batch, isolated, self._saved(stretch))
            self.choices, self.positions, self.uses = isolated.choices, output.positions, capture.uses
            if not capture.uses:
                raise ValueError("The model ran no product with a weight, so there is nothing to score.")
            if output.loss is not None and not output.loss.isfinite():
                raise ValueError(
                    f"The model's own loss is {output.loss.item()} on batch {self._seed}, "
                    "so nothing can be compared."
                )
            losses = [(output.loss, None)] if runner.gradients and output.loss is not None else []
            starts = chain(_probes(output, self._seed), losses)
            gradients = capture.gradients(output, starts, stretch, self._carried)
            count, probes = 1 if output.output is None else PROBES, list[_Directions]()
            silent: list[int] = []
            for number in range(count):
                arrived = next(gradients)
                silent = silent if number else self._note_missed(capture.uses[stretch], arrived)
                for place in silent:  # noise still shows how an error is shared between the operands
                    arrived[place] = torch.randn_like(arrived[place])
                probes = probes or [_Directions(x, count) for x in arrived]
                probes = [directions.put(number, x) for directions, x in zip(probes, arrived, strict=True)]
                del arrived
            dys = next(gradients, [None] * len(probes))
        return [Sensitivity({"forward": each}, dy) for each, dy in zip(probes, dys, strict=True)]

    def _note_missed(self, uses: list[Use], gradients: list[torch.Tensor]) -> list[int]:
        """Notes the layers that choose, and those that no gradient reaches, whose places it returns.

        A gradient does not show what a change of choice does, such as a token's going to another expert.
        """
        reached = torch.stack([x.any().to(gradients[0].device) for x in gradients]).tolist() if uses else []
        # One expert of a stack may have had nothing but padding.
        stacks = {
            use.layer
            for use, is_reached in zip(uses, reached, strict=True)
            if is_reached and use.site != use.layer
        }
        silent = [place for place, use in enumerate(uses) if not reached[place] and use.layer not in stacks]
        options = {choice.options for choice in self.choices}
        routers = {use.layer for use in uses if use.outputs in options}
        self.missed |= routers | {uses[place].layer for place in silent}
        self.has_routers |= bool(routers)
        return silent

    def _with_nudge(self, stretch: slice, found: list[Sensitivity]) -> list[Sensitivity]:
        runner, inputs, numbers = self._runner, list[Any](), range(len(self.uses))[stretch]

        def keep(number: int, use: Use, operands: Any) -> None:
            if number in numbers:
                inputs.append([x.detach() for x in operands.inputs] if use.is_attention else operands[0])

        capture = Capture(runner.layers, self._reach, keep, self._nudge, self._seed)
        with runner.isolated_pass(self._detailed, self.choices) as isolated:
            output = capture.run(runner, self._batch, isolated, self._saved(stretch))
            is_same_path, dys = capture.uses == self.uses, []
            # Under FSDP2, all the ranks must run the backward pass.
            if self._detailed and output.loss is not None and (is_same_path or stretch == WHOLE):
                (dys,) = capture.gradients(output, [(output.loss, None)], stretch, self._carried_nudged)
        del output
        if not is_same_path:  # the differences would mean nothing
            return found
        for (effects, dy, _), nudged_dy in zip(found, dys, strict=False):
            assert dy is not None
            effects["gradient_by_forward"] = slope(nudged_dy, dy, self._nudge)
        return [each._replace(nudged_x=x) for each, x in zip(found, inputs, strict=True)]
