"""Tells attention from the other products of two activations, and hands it to a handler."""

from typing import Any, NamedTuple, Protocol

import torch

from precision_lab.core.common import torch_private
from precision_lab.core.common.trees import tensors_in
from ..coverage import Coverage
from ..layers import ATTENTION, joined
from ..lowering.table import FUSED_ATTENTION, ProductOp
from ..recomputation import Recomputations
from ..shards import holds_values, is_sharded
from .attending import Attending
from .fused import fused_attention
from .hand_written import hand_written_attention
from .tapes import Taped, Tapes


class AttentionHandler(Protocol):
    """The part of a tracer's handler that is given attention."""

    @property
    def follows_attention(self) -> bool:
        """Whether the handler takes any attention at all."""

    def takes_attention(self, site: str) -> bool: ...

    def prepare_attention(self, site: str, attending: Attending, training: bool, recomputed: bool) -> Any:
        """Returns whatever must be the same if this attention is computed again. `attend` is given it."""

    def attend(self, attending: Attending, prepared: Any) -> torch.Tensor: ...


class Moment(NamedTuple):
    """Where in a run a product is met."""

    module_name: str | None  # the module whose code is running
    training: bool
    recomputed: bool


def _is_plain(x: torch.Tensor) -> bool:
    return not x.is_nested and holds_values(x) and not is_sharded(x)


class AttentionFinder:
    """Recognises fused and hand-written attention among the products that a tracer sees."""

    def __init__(self, handler: AttentionHandler, coverage: Coverage, recomputations: Recomputations) -> None:
        self._handler, self._coverage, self._recomputations = handler, coverage, recomputations
        self.tapes = Tapes()

    def note_product(self, op: ProductOp, arguments: list[Any], module_name: str, result: Any) -> None:
        """Starts a tape for a product of two activations, which may turn out to be attention's scores."""
        if op.equation and isinstance(result, torch.Tensor) and result.is_floating_point():
            equation = op.equation(*arguments)
            if equation.flops and all(map(_is_plain, equation.operands)):
                self.tapes.start(equation, op.name, module_name, result)

    def _as_probabilities(self, x: torch.Tensor) -> Taped | None:
        """Returns x's entry on a tape, if x comes from a softmax of that tape's product."""
        taped = self.tapes.find(x)
        return taped if taped and taped.is_after_softmax else None

    def result_of(
        self, op: ProductOp, args: tuple[Any, ...], kwargs: dict[str, Any], moment: Moment
    ) -> torch.Tensor | None:
        """Returns the handler's result if this product completes an attention that it takes, or else None."""
        arguments, taped = op.arguments(args, kwargs), None
        if op.name != FUSED_ATTENTION:
            if not (op.equation and self.tapes) or "out" in kwargs or len(arguments) != len(op.parameters):
                return None
            equation = op.equation(*arguments)
            left, right = map(self._as_probabilities, equation.operands)
            taped = left or right
            if not taped or not equation.flops:
                return None
            if not left:
                equation = equation.swapped()
        tensors = tensors_in(arguments)
        if not all(map(_is_plain, tensors)) or torch_private.under_func_transform():
            return None

        site, prepared = joined(moment.module_name or "", ATTENTION), None
        if self._recomputations.thread.is_replaying:
            (prepared,) = self._recomputations.recall(ATTENTION, tensors) or (None,)
            is_taken = prepared is not None
        else:
            is_taken = moment.module_name is not None and self._handler.takes_attention(site)
        attending = None
        if is_taken:
            attending = hand_written_attention(taped, equation) if taped else fused_attention(*args, **kwargs)
        if attending and prepared is None:
            prepared = self._handler.prepare_attention(site, attending, moment.training, moment.recomputed)
        self._recomputations.record(ATTENTION, tensors, (prepared,))
        if attending is None:
            return None
        result = torch_private.as_no_view(attending.restore(self._handler.attend(attending, prepared)))
        if not moment.recomputed:
            flops = attending.flops
            if taped and taped.tape.is_covered:  # the same probabilities met other values before
                flops -= taped.tape.equation.flops
            elif taped:
                self._coverage.take_back(taped.tape.module_name, taped.tape.op, taped.tape.equation.flops)
                taped.tape.is_covered = True
            self._coverage.cover((site,), op.name, flops)
        return result
