"""A user's model under trial: how to call it, and how far its outputs have moved."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..common.memory import require_memory
from ..ops.inputs import cast_inputs, map_tensors
from .emulate import Emulation
from .layers import is_matrix, joined, layer_name, uncompiled

LossFunction = Callable[[Any, Any], torch.Tensor]


@dataclass
class Subject:
    """A model and the way to get its loss."""

    model: nn.Module
    loss_fn: LossFunction | None
    widen: bool

    @classmethod
    def of(cls, model: nn.Module, loss_fn: LossFunction | None) -> "Subject":
        """A model in a narrower dtype is copied to float32."""
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
        if not any(p.requires_grad for p in model.parameters()):
            raise ValueError("No parameter of the model requires a gradient. Call model.requires_grad_().")
        widen = any(p.is_floating_point() and p.itemsize < 4 for p in model.parameters())
        on_cpu = [p for p in model.parameters() if p.is_cpu]
        what, values = (
            "Two sets of this model's gradients",
            2 * sum(p.numel() for p in on_cpu if p.requires_grad),
        )
        if widen:
            what, values = f"{what} and a copy in float32", values + sum(p.numel() for p in on_cpu)
        require_memory(what, 4 * values)
        return cls(copy.deepcopy(model).float() if widen else model, loss_fn, widen)

    @contextmanager
    def trial(self, gradients: bool = True) -> Iterator[None]:
        """Buffers and the random state are as they were afterwards, so each trial draws the same dropout."""
        buffers = [
            (m, name, b, b.clone())
            for m in self.model.modules()
            for name, b in m.named_buffers(recurse=False)
        ]
        devices = {p.device.index for p in self.model.parameters() if p.is_cuda}
        no_autocast = torch.autocast("cuda" if devices else "cpu", enabled=False)
        # torch's fused attention zeroes padded positions, and would run in the baseline alone.
        fused_attention = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with (
                torch.random.fork_rng(devices),
                torch.inference_mode(False),
                torch.set_grad_enabled(gradients),
                no_autocast,
            ):
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fused_attention)
            for module, name, buffer, saved in buffers:
                buffer.data.copy_(saved)
                setattr(module, name, buffer)

    def forward(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The loss, and the logits if there are any."""
        batch = cast_inputs(batch, "fp32").tree if self.widen else batch
        batch = map_tensors(batch, lambda x, _: x.clone())  # the model may write to its input
        output = self._call(batch)
        logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
        has_logits = isinstance(logits, torch.Tensor) and logits.dim() > 1 and logits.shape[-1] > 1
        return self._loss(output, batch), logits if has_logits else None

    def step(
        self, batch: Any, run: Emulation | None
    ) -> tuple[float, torch.Tensor | None, dict[str, torch.Tensor]]:
        """The loss, the logits and the gradients. `.grad` stays as it was."""
        parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        with self.trial(), run or nullcontext():
            loss, logits = self.forward(batch)
            gradients = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
        named = {name: g for name, g in zip(parameters, gradients, strict=True) if g is not None}
        return float(loss.detach()), None if logits is None else logits.detach(), named

    def unpadded(self, logits: torch.Tensor | None, batch: Any) -> torch.Tensor | None:
        """A mask of the logits' real positions. An encoder's own mask says nothing of its decoder's."""
        if logits is None or not isinstance(batch, Mapping):
            return None
        mask = batch.get("attention_mask")
        if getattr(getattr(self.model, "config", None), "is_encoder_decoder", False):
            mask = batch["labels"] != -100 if "labels" in batch else batch.get("decoder_attention_mask")
        return mask.bool() if mask is not None and mask.shape == logits.shape[:-1] else None

    def by_layer(self, sums: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Sums by parameter, added up for each module, each bare weight and each expert with a gradient.

        A stack's sums have a row for each expert. A tied parameter counts in each module that has it.
        """
        first_names = {parameter: name for name, parameter in self.model.named_parameters()}
        layers: dict[str, torch.Tensor] = {}
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            if (rows := sums.get(first_names[parameter])) is None:
                continue
            module, layer = uncompiled(name).rpartition(".")[0], layer_name(uncompiled(name))
            for holder in dict.fromkeys([module, layer] if is_matrix(parameter) else [module]):
                layers[holder] = layers.get(holder, 0) + rows.sum(0)
            if len(rows) > 1:
                layers |= {joined(layer, str(number)): row for number, row in enumerate(rows) if row[0] != 0}
        return layers

    def _call(self, batch: Any) -> Any:
        if isinstance(batch, Mapping):
            return self.model(**batch)
        if isinstance(batch, tuple | list):
            return self.model(batch[0]) if self.loss_fn else self.model(*batch)
        return self.model(batch)

    def _loss(self, output: Any, batch: Any) -> torch.Tensor:
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
        loss = self.loss_fn(output, batch) if self.loss_fn else loss
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise ValueError(
                "The model gave no loss. Put labels in the batches, or pass loss_fn(output, batch)."
            )
        return loss


def as_batches(batches: Iterable[Any]) -> list[Any]:
    batches = [batches] if isinstance(batches, Mapping | torch.Tensor) else list(batches)
    if not batches:
        raise ValueError("Give at least one batch.")
    return batches


def kl_divergence(exact: torch.Tensor | None, got: torch.Tensor | None, mask: torch.Tensor | None) -> float:
    """KL(baseline ‖ recipe) of the softmax over the last axis, in nats, averaged over unpadded positions."""
    if exact is None or got is None:
        return math.nan
    if mask is not None:
        exact, got = exact[mask], got[mask]
    total, pairs = 0.0, [x.flatten(0, -2).split(32) for x in (exact, got)]
    for p, q in zip(*pairs, strict=True):
        log_p, log_q = p.double().log_softmax(-1), q.double().log_softmax(-1)
        total += float((log_p.exp() * (log_p - log_q)).where(log_p > -math.inf, 0).sum())
    return total / (exact.shape[:-1].numel() or math.nan)
