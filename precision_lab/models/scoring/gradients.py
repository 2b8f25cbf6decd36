"""A recipe's gradients against the baseline's, taken one parameter at a time so that only one set is held."""

from typing import Any

import numpy as np
import torch

from ..tracing.layers import is_matrix, joined, layer_name, uncompiled
from ..tracing.shards import is_sharded
from .metrics import PassOutput, inner_products
from .model_runner import ModelRunner


class Baseline:
    """The outputs and gradients of one batch in full precision."""

    def __init__(self, runner: ModelRunner, batch: Any) -> None:
        self._runner, self._batch = runner, batch
        self._gradients: dict[str, torch.Tensor] = {}
        keep = self._gradients.__setitem__ if runner.gradients else None
        self.output = runner.step(batch, on_gradient=keep)

    def against(self, run: Any) -> tuple[PassOutput, dict[str, np.ndarray]]:
        """Returns the batch's outputs under a run, and the `inner_products` of each parameter's gradient.

        A stack has a row of those for each expert.
        """
        sums: dict[str, torch.Tensor] = {}

        def add(name: str, got: torch.Tensor) -> None:
            exact = self._gradients[name] if name in self._gradients else torch.zeros_like(got)
            sums[name] = self._products(name, exact, got)

        output = self._runner.step(self._batch, run, add if self._runner.gradients else None)
        for name in self._gradients.keys() - sums.keys():  # an expert that has lost its tokens
            add(name, torch.zeros_like(self._gradients[name]))
        if not sums:
            return output, {}
        device = next(iter(sums.values())).device
        together = torch.cat([rows.to(device) for rows in sums.values()]).cpu().numpy()  # in one transfer
        ends = np.cumsum([len(rows) for rows in sums.values()])
        on_host = np.split(together, ends[:-1])
        ranks = self._runner.gathered(dict(zip(sums, on_host, strict=True)))
        return output, {name: np.sum([rank[name] for rank in ranks], 0) for name in sums}

    def _products(self, name: str, exact: Any, got: Any) -> torch.Tensor:
        rows = self._runner.layers.stacks.get(layer_name(uncompiled(name)), 1)
        if not is_sharded(exact):
            ranks = 1 if self._runner.group is None else self._runner.group.size()  # each has all of it
            return inner_products(exact, got, rows) / ranks
        return self._products(name, exact.full_tensor(), got.full_tensor())


def by_layer(runner: ModelRunner, sums: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the parameters' sums, added up for each module, bare weight and expert with a gradient.

    A tied parameter counts in each module that has it.
    """
    first_names = {parameter: name for name, parameter in runner.model.named_parameters()}
    layers: dict[str, np.ndarray] = {}
    for name, parameter in runner.model.named_parameters(remove_duplicate=False):
        if (rows := sums.get(first_names[parameter])) is None:
            continue
        module, layer = uncompiled(name).rpartition(".")[0], layer_name(uncompiled(name))
        for holder in dict.fromkeys([module, layer] if is_matrix(parameter) else [module]):
            layers[holder] = layers.get(holder, 0) + rows.sum(0)
        if len(rows) > 1:
            layers |= {joined(layer, str(number)): row for number, row in enumerate(rows) if row[0] != 0}
    return layers
