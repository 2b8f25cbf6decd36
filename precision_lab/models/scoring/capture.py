"""A plain forward pass that exposes each product, for scoring."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge

from precision_lab.core.common import torch_private
from precision_lab.core.recipes import RECIPES, Recipe
from ..emulation.attention_call import AttentionCall
from ..tracing.attention.attending import Attending
from ..tracing.coverage import Coverage
from ..tracing.layers import Layers
from ..tracing.lowering.lowered import Lowered
from ..tracing.origins import Origin
from ..tracing.shards import is_sharded, whole
from ..tracing.tracer import Tracer
from .isolated_pass import IsolatedPass
from .model_runner import ModelRunner
from .outputs import PassOutput
from .saving import Saved, held, saving
from .stretches import find_cuts

NUDGE_RANK = 16
WHOLE = slice(0, None)


class Use(NamedTuple):
    """One site's share of one product."""

    layer: str  # the experts of a stack count as one layer, since trainers run them in one kernel
    site: str
    outputs: int
    inputs: int
    weight_values: int  # of the whole layer
    is_convolution: bool
    fused: tuple[str, ...]  # the layers whose weights were concatenated into this one
    flops: int  # of all three products
    cached_values: int = 0  # of attention's K and V

    @property
    def is_attention(self) -> bool:
        return not self.weight_values


class Reach(NamedTuple):
    """The kinds of product that are followed, besides those of linear layers."""

    convolutions: bool = False
    attention: bool = False

    @staticmethod
    def of(recipes: Iterable[Recipe]) -> "Reach":
        """Returns the kinds of product that any of the recipes covers."""
        recipes = list(recipes)
        return Reach(
            convolutions=any(recipe.convolutions for recipe in recipes),
            attention=any(recipe.covers_attention for recipe in recipes),
        )

    def settings(self, preset: str) -> dict[str, Any]:
        """Returns the keywords of `lab.recipe` that make a wide preset cover the same kinds of product."""
        return {"convolutions": self.convolutions, "attention": preset if self.attention else None}


Visit = Callable[[int, Use, Any], object]  # with x and the weight as a pair, or with an `Attending`
Choose = Callable[[Use], Recipe | None]  # the recipe that a candidate gives a use
Start = tuple[torch.Tensor, torch.Tensor | None]  # a root, and its gradient unless it is a scalar


def _not_saved() -> torch.Tensor:
    raise RuntimeError("The model takes gradients in its own forward pass, so its layers cannot be scored.")


class Capture:
    """A tracer's handler, which shows each use and its number to `visit` while its weight is at hand.

    With a `nudge`, every weight is as if noise of that size had been added to it.
    """

    def __init__(
        self, layers: Layers, reach: Reach, visit: Visit | None = None, nudge: float = 0, seed: int = 0
    ) -> None:
        self._layers, self._reach, self._visit = layers, reach, visit
        self._nudge, self._seed = nudge, seed
        self._isolated: AbstractContextManager[Any] = nullcontext()
        self.uses: list[Use] = []
        self.sizes: list[int] = []  # of their outputs
        self.is_checkpointed = False
        # For each use, the zeros that are added to its product to receive the gradient there, and its rows.
        self._added_zeros: list[tuple[torch.Tensor, slice]] = []

    def run(
        self, runner: ModelRunner, batch: Any, isolated: IsolatedPass, saved: slice = WHOLE
    ) -> PassOutput:
        """Returns the outputs of a pass, whose graph can be run backward only through the `saved` uses."""
        # The tensor at a cut may be made by the next use itself, as attention's result is.
        last = math.inf if saved.stop is None else saved.stop + 1

        def save(x: torch.Tensor) -> Saved:
            return held(x) if saved.start <= len(self.uses) <= last else _not_saved

        self._isolated = isolated
        hooks = nullcontext() if saved == WHOLE else saving(save)
        with hooks, Tracer(self._layers, self, Coverage()).active():
            output = runner.forward(batch, isolated)
        self._visit = None  # the tracer's reference cycles would keep what it has collected
        if runner.gradients or output.output is None:
            return output
        return output._replace(loss=output.detached().loss)  # its graph has saved as much as the logits

    def cuts(self, output: PassOutput) -> dict[int, GradientEdge]:
        """Returns the places where a backward pass can stop, and go on in the graph of another pass."""
        uses: dict[Any, slice] = {}
        with torch_private.without_function_modes():
            for number, (zeros, _) in enumerate(self._added_zeros):
                uses[zeros.grad_fn] = slice(uses.get(zeros.grad_fn, slice(number, None)).start, number + 1)
            return find_cuts([x for x in (output.output, output.loss) if x is not None], uses)

    def gradients(
        self, output: PassOutput, starts: Iterable[Start], stretch: slice, carried: list[Any]
    ) -> Iterator[list[torch.Tensor]]:
        """Yields each start's gradient at the stretch's uses, or zeros where it does not depend on a use.

        Only the last stretch reads `starts`. Any other goes on from the gradients that the stretch after it
        has left in `carried`.
        """
        cuts = {} if stretch == WHOLE else self.cuts(output)
        if not {stretch.start, stretch.stop} <= {0, None, *cuts}:
            raise RuntimeError("The model ran other ops in another pass of the same batch. Try model.eval().")
        sent: Any = starts if stretch.stop is None else [(cuts[stretch.stop], x) for x in carried]
        carried.clear()
        added = self._added_zeros[stretch]
        inputs: dict[int | None, Any] = {id(zeros): zeros for zeros, _ in added if zeros.requires_grad}
        if stretch.start:
            inputs[None] = cuts[stretch.start]
        for root, probe in sent:
            found = {}
            if inputs and (root.requires_grad if isinstance(root, torch.Tensor) else probe is not None):
                gradients = torch.autograd.grad(
                    [root], list(inputs.values()), [probe], retain_graph=True, allow_unused=True
                )
                found = {key: x for key, x in zip(inputs, gradients, strict=True) if x is not None}
                del gradients
            carried.append(found.get(None))
            yield [found.get(id(zeros), zeros.detach())[rows] for zeros, rows in added]
            del found, probe  # or they would be held while the next probe is made

    def _add(self, use: Use, operands: Any, zeros: torch.Tensor, rows: slice = slice(None)) -> None:
        self.uses.append(use)
        self.sizes.append(zeros[rows].numel())
        self._added_zeros.append((zeros, rows))
        self.is_checkpointed |= any(torch_private.enclosing_checkpoints())
        if self._visit:
            self._visit(len(self.uses) - 1, use, operands)

    def install(self, undo: ExitStack) -> None:
        pass

    def begin_step(self) -> None:
        pass

    def end_step(self, training: bool) -> None:
        pass

    def during_backward(self) -> AbstractContextManager[Any]:
        return self._isolated  # so that a recomputation makes the same choices of experts

    def takes(self, site: str, convolution: bool) -> bool:
        return self._reach.convolutions or not convolution

    def prepare(self, product: Lowered, origin: Origin, training: bool, recomputed: bool) -> torch.Tensor:
        if is_sharded(product.weight):
            raise ValueError(
                f"The weight of {origin.layer!r} is tensor-parallel, and layers are scored whole. "
                "Use the model before it is split, or shard it with FSDP2."
            )
        shape = *product.x.shape[:-1], product.weight.shape[-2]
        zeros = product.x.new_zeros((), requires_grad=True).expand(shape)
        if recomputed:
            return zeros
        for part in product.parts:
            x, weight = map(whole, product.operands(part))
            layer = self._layers.stack_of(part.site)
            experts = self._layers.stacks[layer] if layer != part.site else 1
            use = Use(
                layer,
                part.site,
                outputs=weight.shape[-2],
                inputs=weight.shape[-1],
                weight_values=weight.numel() * experts,
                is_convolution=product.unfolded_from is not None,
                fused=origin.fused if origin.axis is None else (),
                flops=6 * x.shape[-2] * weight.numel(),
            )
            self._add(use, (x, weight), zeros, part.rows or slice(None))
        return zeros

    def multiply(self, product: Lowered, zeros: torch.Tensor, recomputed: bool) -> torch.Tensor:
        detached, results = replace(product, weight=product.weight.detach()), []
        for part in product.parts:
            x, weight = detached.operands(part)
            y = x @ weight.mT
            if self._nudge:
                y = y + self._noise(part.site, x, weight)
            results.append(y)
        if product.parts[0].rows is not None:
            unrouted = len(product.x) - sum(map(len, results))
            results = [torch.cat([*results, product.x.new_zeros(unrouted, product.weight.shape[1])])]
        return results[0] + zeros if product.bias is None else results[0] + product.bias + zeros

    @property
    def follows_attention(self) -> bool:
        return self._reach.attention

    def takes_attention(self, site: str) -> bool:
        return True

    def prepare_attention(self, site: str, attending: Attending, training: bool, recomputed: bool) -> Any:
        zeros = attending.v.new_zeros((), requires_grad=True).expand(attending.shape)
        if not recomputed:
            use = Use(
                site,
                site,
                outputs=0,
                inputs=0,
                weight_values=0,
                is_convolution=False,
                fused=(),
                flops=3 * attending.flops,
                cached_values=attending.k.numel() + attending.v.numel(),
            )
            self._add(use, attending, zeros)
        return AttentionCall(site, RECIPES["fp32"]), zeros

    def attend(self, attending: Attending, prepared: Any) -> torch.Tensor:
        call, zeros = prepared
        return attending.compute(call, *attending.inputs) + zeros

    def _noise(self, site: str, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Returns x times a random matrix, whose entries are uncorrelated.

        The matrix has a low rank, so that it takes far less memory than a weight.
        """
        generator = torch.Generator(x.device).manual_seed(zlib.crc32(f"{site} {self._seed}".encode()))
        left, right = (
            torch.randn(
                *weight.shape[:-2], side, NUDGE_RANK, generator=generator, device=x.device, dtype=x.dtype
            )
            for side in (weight.shape[-1], weight.shape[-2])
        )
        return x @ left @ right.mT * (self._nudge / math.sqrt(NUDGE_RANK))
