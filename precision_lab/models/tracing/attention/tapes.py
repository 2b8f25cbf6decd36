"""What a model does to a product of two activations, kept so that it can be done again to another result.

Only when a softmax of that product meets the values is it known to be attention's scores.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from precision_lab.core.common import torch_private
from precision_lab.core.common.trees import swap, tensors_in
from precision_lab.core.ops.casts.quantize import WriteDetector
from ..lowering.equation import Equation
from ..origins import READS_ONLY_FIRST

MAX_STEPS = 48  # whatever goes on for longer is no attention, and is not kept in memory for it.
_RANDOM = "dropout", "bernoulli", "gumbel", "multinomial"
Softmax = Callable[[torch.Tensor], torch.Tensor]
# It gets the model's own softmax, its input and its axis.
AroundSoftmax = Callable[[Softmax, torch.Tensor, int], torch.Tensor]


@dataclass(frozen=True)
class _Placeholder:
    """Stands for one of the tape's own tensors among a step's arguments."""

    number: int


class _TapedCall(NamedTuple):
    function: Any
    args: Any
    kwargs: dict[str, Any]
    softmax_axis: int | None  # counted from the end
    random_state: torch.Tensor | None


@dataclass(eq=False)
class Tape:
    """A product of two activations, and the calls that have been made on its result."""

    equation: Equation
    op: str
    module_name: str
    order: int  # in which the tapes were started
    dtype: torch.dtype  # of the product
    has_gradients: bool = field(default_factory=torch.is_grad_enabled)
    steps: list[_TapedCall] = field(default_factory=list)
    slots: int = 1  # the number of tensors on the tape, of which the product's result is the first
    constants: list[WriteDetector] = field(default_factory=list)  # the other tensors that it has read
    is_broken: bool = False
    is_covered: bool = False  # whether the product has been counted as a part of attention

    @property
    def softmax_axis(self) -> int:
        return next(step.softmax_axis for step in self.steps if step.softmax_axis is not None)

    @property
    def can_be_replayed(self) -> bool:
        return not self.is_broken and not any(constant.changed for constant in self.constants)

    def replay(self, scores: torch.Tensor, slot: int, around_softmax: AroundSoftmax) -> torch.Tensor:
        """Returns what the slot would hold if the product had given these scores."""
        tensors = [scores]

        def filled(placeholder: _Placeholder) -> torch.Tensor:
            return tensors[placeholder.number]

        for step in self.steps:
            args, kwargs = swap((step.args, step.kwargs), _Placeholder, filled)
            if step.softmax_axis is not None:
                tensors.append(
                    around_softmax(_of_first(step.function, args, kwargs), args[0], step.softmax_axis)
                )
                continue
            with ExitStack() as undo:
                if step.random_state is not None:
                    undo.callback(_set_random_state, scores, _random_state(scores))
                    _set_random_state(scores, step.random_state)
                tensors += tensors_in(step.function(*args, **kwargs))
        return tensors[slot]


class Taped(NamedTuple):
    """Where a tensor is on a tape."""

    tape: Tape
    slot: int
    is_after_softmax: bool


def _of_first(function: Any, args: Any, kwargs: dict[str, Any]) -> Softmax:
    return lambda x: function(x, *args[1:], **kwargs)


def _random_state(x: torch.Tensor) -> torch.Tensor:
    return torch.get_rng_state() if x.is_cpu else torch.get_device_module(x.device).get_rng_state(x.device)


def _set_random_state(x: torch.Tensor, state: torch.Tensor) -> None:
    if x.is_cpu:
        torch.set_rng_state(state)
    else:
        torch.get_device_module(x.device).set_rng_state(state, x.device)


class Tapes:
    """The tapes whose tensors are alive."""

    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()  # each tensor's `Taped`
        self._orders = count()

    def __bool__(self) -> bool:
        return bool(self._known)

    def clear(self) -> None:
        self._known.clear()

    def find(self, x: torch.Tensor) -> Taped | None:
        taped = self._known.get(x)
        return taped if taped and not taped.tape.is_broken else None

    def start(self, equation: Equation, op: str, module_name: str, result: torch.Tensor) -> None:
        tape = Tape(equation, op, module_name, next(self._orders), result.dtype)
        tape.constants += map(WriteDetector, equation.operands)
        self._known[result] = Taped(tape, 0, False)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns a torch function's result, and notes the call on the tape that its arguments are from."""
        inputs = tensors_in([*args, *kwargs.values()])
        tapes = [taped.tape for x in inputs if (taped := self.find(x))]
        if not tapes:
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "").partition(".")[0]
        random_state = _random_state(inputs[0]) if any(word in name for word in _RANDOM) else None
        result = function(*args, **kwargs)
        with torch_private.without_function_modes():
            # Where two products meet, as content and position scores do, the first is the one with the keys.
            tape = min(tapes, key=lambda tape: tape.order)
            self._note(tape, name, _TapedCall(function, args, kwargs, None, random_state), inputs, result)
        return result

    def _note(self, tape: Tape, name: str, step: _TapedCall, inputs: list[torch.Tensor], result: Any) -> None:
        def on_tape(x: Any) -> Taped | None:
            return taped if (taped := self.find(x)) and taped.tape is tape else None

        outputs, target = tensors_in(result), (tensors_in(step.kwargs.get("out")) or inputs)[0]
        writes = name == "__setitem__" or any(x is target for x in outputs)
        reads_no_values = name.endswith("_like") or name.startswith("new_")
        if (
            reads_no_values
            or (name in READS_ONLY_FIRST and not on_tape(inputs[0]))
            or not (outputs or writes)
        ):
            return
        if writes and not on_tape(target):  # doing that again would change the model's tensor
            return
        if torch.is_grad_enabled() != tape.has_gradients or len(tape.steps) == MAX_STEPS:
            if writes or len(tape.steps) == MAX_STEPS:
                tape.is_broken = True
            return
        plain_name = name.strip("_").removeprefix("special_").removeprefix("safe_")
        is_softmax = plain_name == "softmax" and bool(step.args)
        is_after = is_softmax or any(taped.is_after_softmax for x in inputs if (taped := on_tape(x)))
        if is_softmax:
            axis = step.args[1] if len(step.args) > 1 else step.kwargs.get("dim")
            step = step._replace(
                softmax_axis=-1 if axis is None else axis % inputs[0].dim() - inputs[0].dim()
            )
        tape.constants += [WriteDetector(x) for x in inputs if not on_tape(x)]
        args, kwargs = swap(
            (step.args, step.kwargs),
            torch.Tensor,
            lambda x: _Placeholder(taped.slot) if (taped := on_tape(x)) else x,
        )
        tape.steps.append(step._replace(args=args, kwargs=kwargs))
        for x in outputs:
            self._known[x] = Taped(tape, tape.slots, is_after)
            tape.slots += 1
