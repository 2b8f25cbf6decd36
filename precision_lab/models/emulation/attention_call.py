"""One call of attention under a recipe."""

import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from precision_lab.core.common import torch_private
from precision_lab.core.ops.attention.products import Products
from precision_lab.core.ops.attention.settings import BACKWARD, NO_CAST, Attention
from precision_lab.core.ops.casts.delayed import Delayed, Scaling
from precision_lab.core.ops.casts.stats import amax
from precision_lab.core.ops.casts.user_function import Context
from precision_lab.core.ops.products.contraction import Factor
from precision_lab.core.recipes import Recipe
from precision_lab.core.recipes.attention import fitted_scale
from ..tracing.attention.attending import CallCaster
from .product import require_first_derivative
from .records import CastSize
from .run import Run
from .scalers import CPU

UNQUANTISED = Attention("fp32")


class AttentionCall(CallCaster):
    """One call of attention.

    It keeps no history or statistics, so each scale comes from the tensor at hand.
    """

    in_bfloat16 = False  # whether the card's tensor cores multiply what is exact in bfloat16

    def __init__(self, site: str, recipe: Recipe, seed: int = 0) -> None:
        super().__init__(recipe.attention or UNQUANTISED, seed, recipe.output_dtype)
        self.site, self.recipe, self.context = site, recipe, Context(site)
        self._programs = recipe.attention_programs

    @property
    def products(self) -> Products:
        return Products(self, self._programs, self.in_bfloat16)

    @property
    def drops_unseen_keys(self) -> bool:
        return (
            self.settings.drops_unseen_keys
            or "cached_k" in self.recipe.stateful
            or "cached_v" in self.recipe.stateful
        )

    def _in_backward_pass(self) -> AbstractContextManager[Any]:
        return nullcontext()

    @contextmanager
    def during_backward(self) -> Iterator[None]:
        require_first_derivative()
        with torch_private.without_function_modes(), self._in_backward_pass():
            yield

    def calibrated_scaling(self, name: str, delayed: Delayed, x: torch.Tensor) -> Scaling:
        return delayed.scaling_at(fitted_scale(delayed, 0, amax(x)), x)

    def cached(self, name: str, x: torch.Tensor) -> torch.Tensor:
        """Returns K or V as the recipe's KV cache would give it back.

        No token's cast depends on another's, so casting it again gives what was stored the first time.
        """
        quantizer = self.recipe.kv_cache["kv".index(name)] if self.recipe.kv_cache else NO_CAST
        if quantizer == NO_CAST:
            return x
        name = f"cached_{name}"
        if isinstance(quantizer, Delayed):
            scaling = self.calibrated_scaling(name, quantizer, x)
        else:
            scaling = quantizer.scheme, quantizer.rule
        factor = Factor(x, *scaling, context=self.context)
        self.record(name, factor, x.numel())
        return factor.quantized.restored


class RecordedCall(AttentionCall):
    """One call of attention that takes its scales from a run, and leaves its statistics there."""

    def __init__(self, run: Run, site: str, recipe: Recipe, number: int, training: bool) -> None:
        self._run, self._step, self._training = run, max(run.steps - 1, 0), training
        seed = zlib.crc32(site.encode()) + (self._step << 32) + (number << 64) + (run.seed << 96)
        super().__init__(site, recipe, seed)

    def _in_backward_pass(self) -> AbstractContextManager[Any]:
        return self._run.during_backward()

    def delayed_scaling(self, name: str, delayed: Delayed, x: torch.Tensor) -> Scaling:
        scales, slots = self._run.scales((self.site,), (name,), CPU, self._training)[name]
        return delayed.scaling_at(scales.on_host(slots, self._training and self._run.starts_unscaled), x)

    def calibrated_scaling(self, name: str, delayed: Delayed, x: torch.Tensor) -> Scaling:
        scalers = self._run.scalers
        slots = scalers.slots((self.site,), name, CPU)
        before, largest = slots.bank.scales.on_host(slots, False), amax(x)
        if (encode_scale := fitted_scale(delayed, before, largest)) != before:
            scalers.put(slots, delayed.scaler(np.array([0, largest], np.float32), encode_scale))
        return delayed.scaling_at(encode_scale, x)

    def record(self, name: str, factor: Factor, count: int, amax: torch.Tensor | None = None) -> None:
        run, is_gradient, sites = self._run, name in BACKWARD, (self.site,)
        if not is_gradient and torch_private.backward_pass() is not None:  # it is being recomputed
            return
        labels = run.entries.labels(sites, "backward" if is_gradient else "forward", name, "emulated")
        totals = factor.quantized._summary()
        run.entries.add(
            self._step, labels, CastSize.of(factor.scheme, factor.tensor.shape[:-1].numel(), count), totals
        )
        if name in self.recipe.stateful and not name.startswith("cached"):
            totals = totals if amax is None else amax.double().expand(totals.shape)
            run.scalers.record(run.scalers.slots(sites, name, factor.tensor.device), totals, self._training)
