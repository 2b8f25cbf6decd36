"""Running a user's model on a batch, forward and backward, without changing it."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from precision_lab.core.common import torch_private
from precision_lab.core.common.memory import require_memory
from precision_lab.core.common.trees import map_tensors
from precision_lab.core.ops.casts.cast import is_causal_bias
from precision_lab.core.ops.casts.inputs import cast_inputs
from ..emulation.unreached import require_no_te_layers
from ..tracing.layers import Layers
from ..tracing.shards import gathered, group_of, holds_values, is_sharded, local_values
from ..tracing.widening import is_narrow
from .isolated_pass import IsolatedPass, isolated_pass
from .metrics import output_metrics
from .outputs import (
    LossFunction,
    PassOutput,
    class_axis,
    example_count,
    main_output,
    named_part,
    unpadded_mask,
)

OnGradient = Callable[[str, torch.Tensor], object]

REPEATS_WITHIN = 1e-4  # sums that a GPU takes in another order stay below this, and bf16 is far above it


class ModelRunner:
    """A model and the way to get its loss. It runs in float32 whatever its dtype, and is never changed.

    Making one runs `batch` twice, to see that the model repeats and where its classes lie.
    """

    def __init__(
        self, model: nn.Module, loss_fn: LossFunction | None, batch: Any, gradients: bool = True
    ) -> None:
        self.layers, self.loss_fn, self.gradients = Layers(model), loss_fn, gradients
        require_no_te_layers(self.layers)
        self.model, self.group = self.layers.model, group_of(self.layers.model)
        if any(map(nn.parameter.is_lazy, self.model.parameters())):
            raise ValueError("The model has lazy modules with no weights yet. Call it once first.")
        self.widen = any(map(is_narrow, self.model.parameters()))
        if gradients:
            trained = [p for p in self.model.parameters() if p.requires_grad]
            if not trained:
                raise ValueError(
                    "No parameter of the model requires a gradient. Call model.requires_grad_(), "
                    "or pass gradients=False to compare."
                )
            values = sum(p.numel() for p in trained if p.is_cpu and not is_sharded(p))
            require_memory("This model's gradients in float32", 4 * values)
        expert_lists = [
            module
            for name, module in self.layers.modules.items()
            if isinstance(module, nn.ModuleList | nn.ModuleDict) and "expert" in name
        ]
        self._expert_counts = {*self.layers.stacks.values(), *map(len, expert_lists)}
        self._differentiates = False  # whether the model takes gradients in its own forward pass
        self._class_axis = self._find_class_axis(batch)
        self._require_repeats(batch)
        self._fingerprint = self._model_fingerprint()

    @property
    def has_logits(self) -> bool:
        return self._class_axis is not None

    @property
    def can_save_less(self) -> bool:
        """Whether a pass may choose what autograd saves.

        FSDP2 has a weight at hand only during its own block's backward pass, and a caller's hooks, such as
        `save_on_cpu`, must stay in force.
        """
        has_hooks = bool(list(torch_private.enclosing_checkpoints()))
        return self.group is None and not self._differentiates and not has_hooks

    def _model_fingerprint(self) -> list[Any]:
        """Returns checksums of the values, since fused optimisers and `.data` skip torch's write counter."""
        group_of(self.model)  # which leaves the weights sharded
        names = self.model.state_dict(keep_vars=True).keys()  # a buffer that is not saved is only a cache
        saved = [*self.model.parameters(), *(x for name, x in self.model.named_buffers() if name in names)]
        sums = [_checksum(x).to(self.layers.device) for x in map(local_values, saved) if holds_values(x)]
        return [sums and torch.stack(sums).tolist(), [module.training for module in self.model.modules()]]

    def require_unchanged(self) -> None:
        if any(self.gathered(self._model_fingerprint() != self._fingerprint)):
            raise RuntimeError(
                "The model has been trained or changed since it was measured. Measure it again."
            )

    def gathered(self, value: Any) -> list[Any]:
        """Returns the value of each rank that shares the model."""
        return gathered(value, self.group, self.layers.device)

    def isolated_pass(self, gradients: bool, choices: Any = None) -> AbstractContextManager[IsolatedPass]:
        return isolated_pass(self.model, self.widen, gradients, choices)

    def forward(self, batch: Any, isolated: IsolatedPass) -> PassOutput:
        """Returns the outputs of one forward pass. It must be called inside `isolated_pass`."""
        batch = self._own_copy(batch)
        result = self._call(batch)
        loss, output = self._loss(result, batch), main_output(result)
        is_logits = output is not None and self._class_axis is not None
        if output is not None and self._class_axis is not None:
            output = output.movedim(self._class_axis, -1)
        mask = unpadded_mask(self.model, output, batch)
        if mask is not None:
            positions = float(mask.sum())
        elif output is not None and is_logits:
            positions = output.shape[:-1].numel()
        else:
            positions = example_count(batch)
        routing = [
            choice.indices.movedim(choice.axis, -1).reshape(-1, choice.indices.shape[choice.axis])
            for choice in isolated.choices
            if choice.options in self._expert_counts and choice.indices.numel()
        ]
        targets, surprise = float(isolated.targets), float(isolated.surprise)
        return PassOutput(loss, output, is_logits, mask, positions, targets, surprise, routing)

    def step(
        self,
        batch: Any,
        run: AbstractContextManager[Any] | None = None,
        on_gradient: OnGradient | None = None,
        training: bool = False,
    ) -> PassOutput:
        """Returns the outputs of one isolated pass, under `run` if that is given.

        With `on_gradient` a backward pass follows. Each gradient goes to it when ready, and `.grad` stays as
        it was.
        """
        originals = list(self.model.parameters())
        has_gradients = training or on_gradient is not None
        remakes = has_gradients and self.can_save_less
        with (
            isolated_pass(self.model, self.widen, has_gradients, remakes=remakes) as isolated,
            run or nullcontext(),
        ):
            parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
            output = self.forward(batch, isolated)
            if on_gradient is not None:
                assert output.loss is not None
                if self.group is not None:
                    _sharded_backward(output.loss, parameters, on_gradient)
                else:
                    _backward(output.loss, parameters, originals, on_gradient)
        self._differentiates |= isolated.had_gradients and not has_gradients
        return output.detached()

    def _own_copy(self, batch: Any) -> Any:
        batch = cast_inputs(batch, "fp32").tree if self.widen else batch
        # The model may write to its input.
        return map_tensors(batch, lambda x, _: x if is_causal_bias(type(x)) else x.clone())

    def _call(self, batch: Any) -> Any:
        if isinstance(batch, Mapping):
            return self.model(**batch)
        if isinstance(batch, tuple | list):
            return self.model(batch[0]) if self.loss_fn else self.model(*batch)
        return self.model(batch)

    def _loss(self, result: Any, batch: Any) -> torch.Tensor | None:
        loss = self.loss_fn(result, batch) if self.loss_fn else named_part(result, "loss")
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            return loss
        if self.gradients or self.loss_fn or main_output(result) is None:
            raise ValueError(
                "The model gave no loss. Put labels in the batches, or pass loss_fn(output, batch)."
            )
        return None

    def _find_class_axis(self, batch: Any) -> int | None:
        with self.isolated_pass(gradients=False):
            batch = self._own_copy(batch)
            return class_axis(self._call(batch), batch, self.loss_fn)

    def _require_repeats(self, batch: Any) -> None:
        first, second = self.step(batch), self.step(batch)
        change = output_metrics(first, second)
        loss = 0.0 if first.loss is None else abs(float(first.loss))
        differs = (
            change["output_error"] > REPEATS_WITHIN or abs(change["loss_change"]) > REPEATS_WITHIN * loss
        )
        if any(self.gathered(differs)):
            raise ValueError(
                "Two passes of the model in float32 give different results, which would be reported as the "
                "recipes' error. It has randomness or state that cannot be held still. Try model.eval()."
            )


def _checksum(x: torch.Tensor) -> torch.Tensor:
    """Returns the sum of a tensor's bits."""
    words = {1: torch.uint8, 2: torch.int16}.get(x.itemsize, torch.int32)
    return torch.stack([part.view(words).sum() for part in x.flatten().split(1 << 24)]).sum()


def _backward(
    loss: torch.Tensor, parameters: dict[str, Any], originals: list[nn.Parameter], on_gradient: OnGradient
) -> None:
    """Runs the backward pass, and hands each parameter's gradient to `on_gradient`.

    `originals` are the model's parameters outside the isolated pass, for which `parameters` may stand in.
    """

    def hand_over(name: str, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None:
            return None
        on_gradient(name, gradient)
        # Autograd keeps what a hook returns until the pass ends, so it gets zeros that take no memory.
        is_plain = gradient.layout == torch.strided and not is_sharded(gradient)
        return gradient.new_zeros(()).expand_as(gradient) if is_plain else None

    in_use = set(parameters.values())
    replaced = [p for p in originals if p.requires_grad and p not in in_use]
    with ExitStack() as undo:
        for name, parameter in parameters.items():
            undo.enter_context(parameter.register_hook(partial(hand_over, name)))
        gradients = torch.autograd.grad(loss, [*replaced, *parameters.values()], allow_unused=True)
    if any(gradient is not None for gradient in gradients[: len(replaced)]):
        raise ValueError(
            "The loss uses a 16-bit parameter that was taken from the model beforehand, which cannot run in "
            "float32. Read it from the model inside loss_fn, or convert the model with model.float()."
        )


def _sharded_backward(loss: torch.Tensor, parameters: dict[str, Any], on_gradient: OnGradient) -> None:
    """Does the same for FSDP2, which averages the ranks' gradients only into `.grad`."""
    with ExitStack() as undo:
        for parameter in parameters.values():
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        loss.backward()
        for name, parameter in parameters.items():
            if parameter.grad is not None:
                on_gradient(name, parameter.grad)


def as_batches(batches: Iterable[Any]) -> list[Any]:
    batches = [batches] if isinstance(batches, Mapping | torch.Tensor) else list(batches)
    if not batches:
        raise ValueError("Give at least one batch.")
    return batches
