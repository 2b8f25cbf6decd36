"""Which of a model's modules are running, and where its steps begin and end."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn

from precision_lab.core.common import torch_private
from precision_lab.core.common.trees import tensors_in
from .coverage import Coverage
from .layers import Layers
from .lowering.table import estimated_flops
from .module_stack import Leave, ModuleStack
from .origins import Origins
from .recomputation import Recomputations

_FUSED = nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder


class StepCounter(Protocol):
    """What is told when a step begins and ends."""

    def begin_step(self) -> None: ...

    def end_step(self, training: bool) -> None: ...


class _StepState(threading.local):
    def __init__(self) -> None:
        self.training = False
        self.expected_flops: Counter[str] = Counter()  # of the weights whose modules ran in this step


class Steps:
    """Follows a model's running modules. Each outermost call of the model, or of a module in it, is a step.

    `DataParallel`'s replicas share a step while they overlap. `tracing(on)` shows or hides the calling
    thread's products, and an error of Steps' own is raised inside `guard()`. Without a `coverage`, nothing is
    counted, and torch's modules keep their fused paths.
    """

    def __init__(
        self,
        layers: Layers,
        clock: StepCounter,
        coverage: Coverage | None,
        recomputations: Recomputations,
        tracing: Callable[[bool], AbstractContextManager[Any]],
        guard: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self._clock, self._coverage, self._guard = clock, coverage, guard
        self._recomputations, self._tracing = recomputations, tracing
        self._modules = layers.modules
        self._own_names = {id(module): name for module, name in layers.name_of.items()}
        self._accounted_for: set[str] = set()  # modules that have run, and whose weights have all been used
        self._names = {  # which also finds replicas
            id(torch_private.shared_with_replicas(module)): name for module, name in layers.name_of.items()
        }
        self.stack = ModuleStack(self._entering)
        self.origins = Origins(layers, self.running)
        self._thread, self._lock = _StepState(), threading.RLock()
        self._replicas: set[threading.Thread] = set()  # those that are running a replica of the model

    def running(self) -> list[tuple[str, nn.Module]]:
        """Returns the model's modules that this thread is in, outermost first."""
        return [(call.name, call.module) for call in self.stack.last_known() if call.name is not None]

    def module_of_method(self) -> str | None:
        """Returns the name of the module whose method has been called directly and is running, or None."""
        frame: FrameType | None = sys._getframe(1)
        while frame:
            owner = _receiver(frame)
            if isinstance(owner, torch.optim.Optimizer):
                break
            if isinstance(owner, nn.Module) and (name := self._name_of(owner)) is not None:
                return name
            frame = frame.f_back
        return None

    @property
    def training(self) -> bool:
        """Whether the running step has gradients."""
        return is_training() if self.stack.thread.name is None else self._thread.training

    def _name_of(self, module: nn.Module) -> str | None:
        return self._names.get(id(torch_private.shared_with_replicas(module)))

    def _entering(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[str | None, Leave | None]:
        """Returns the name of a module that is about to run, and a function to call when it has finished."""
        name = self._own_names[key] if (key := id(module)) in self._own_names else self._name_of(module)
        if name is None:
            return None, None
        try:
            self.origins.adopt(name, module)
        except Exception:
            with self._guard():
                raise
        outermost = self.stack.thread.name is None
        is_fused = self._coverage is None and _may_run_fused(module, args)
        if not (outermost or is_fused) and (name in self._accounted_for or self._coverage is None):
            return name, None
        recomputing = self._recomputations.thread.is_replaying or torch_private.backward_pass() is not None
        with ExitStack() as undo:
            if outermost and not recomputing:
                is_replica = module is not self._modules[name]
                self._begin(is_replica)
                undo.callback(self._end, is_replica)
            if is_fused or (outermost and (not recomputing or self._recomputations.has_unknown_regions)):
                undo.enter_context(self._tracing(not is_fused))
            if self._coverage and not recomputing:
                self._coverage.modules_run.add(name)
                if isinstance(module, torch.jit.ScriptModule):
                    undo.enter_context(_counting_script(name, self._coverage))
                else:
                    self._expect_weights(name, module, args)
            return name, undo.pop_all().close

    def _expect_weights(self, name: str, module: nn.Module, args: tuple[Any, ...]) -> None:
        """Notes the FLOPs of the module's unused weights, in case no torch function is seen to use them."""
        if self.origins.used >= self.origins.layers_of(name):
            self._accounted_for.add(name)
        elif args and isinstance(args[0], torch.Tensor):
            with torch_private.without_function_modes():
                for weight, origin in self.origins.unused_weights_of(name, module):
                    self._thread.expected_flops[origin.layer] += estimated_flops(args[0], weight)

    def _begin(self, is_replica: bool) -> None:
        self._thread.training = is_training()
        with self._lock:
            self._replicas = {thread for thread in self._replicas if thread.is_alive()}
            if not (is_replica and self._replicas):
                self._clock.begin_step()
            if is_replica:
                self._replicas.add(threading.current_thread())

    def _end(self, is_replica: bool) -> None:
        # A weight that fits its module's input and met no torch function went into a kernel of its own.
        expected, self._thread.expected_flops = self._thread.expected_flops, Counter()
        for layer, flops in expected.items():
            if self._coverage and layer not in self.origins.used:
                self._coverage.leave_out(layer, "unseen code", flops)
        with self._lock:
            self._replicas.discard(threading.current_thread())
            if not (is_replica and self._replicas):
                self._clock.end_step(self._thread.training)


@contextmanager
def _counting_script(name: str, coverage: Coverage) -> Iterator[None]:
    """Counts a scripted module's FLOPs as left out.

    Its ops can be seen only below autograd, which is too late to replace them.
    """
    from torch.utils.flop_counter import FlopCounterMode  # it imports Triton

    with torch_private.without_function_modes(), FlopCounterMode(display=False) as counter:
        yield
    coverage.leave_out(name, "TorchScript", counter.get_total_flops())


def _may_run_fused(module: nn.Module, args: tuple[Any, ...]) -> bool:
    """Returns whether torch may run the module as one kernel, which it does not do under a function mode."""
    if module.training or not isinstance(module, _FUSED):
        return False
    tensors = *tensors_in(args), *module.parameters()
    return not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))


def _receiver(frame: FrameType) -> object:
    """Returns the `self` of a method's frame, or None for any other frame."""
    code = frame.f_code
    holder = code.co_qualname.rpartition(".")[0]
    is_method = holder and not holder.endswith("<locals>") and code.co_argcount
    return frame.f_locals.get(code.co_varnames[0]) if is_method else None


def is_training() -> bool:
    """Returns whether gradients are on, or off only until a reentrant checkpoint turns them on."""
    return torch.is_grad_enabled() or any(
        context is not None and context.next_functions for context in torch_private.enclosing_functions()
    )
