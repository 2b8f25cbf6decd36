"""One pass of a user's model in float32, which leaves the model and every random generator as they were."""

import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.lazy import LazyModuleMixin
from torch.overrides import TorchFunctionMode

from precision_lab.core.common import torch_private
from precision_lab.core.common.errors import Unsupported
from precision_lab.core.kernels.mps import in_float64
from precision_lab.core.ops.matmul import FLAG_OWNERS, set_matmul_flags
from ..tracing.eager import running_eagerly
from ..tracing.lowering.table import FUSED_ATTENTION
from ..tracing.shards import is_fully_sharded, is_sharded
from ..tracing.widening import Widened, is_narrow, stored
from .saving import Remaker, saving

_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__"}


class Selection(NamedTuple):
    """What one call of `topk`, `argmax` or `max` chose."""

    options: int  # how many there were to choose from
    axis: int
    indices: torch.Tensor  # with as many axes as the scores


class IsolatedPass(TorchFunctionMode):
    """A mode that watches a pass for its top-k choices, its cross-entropy, and any write to a weight.

    Given the `choices` of an earlier pass, it makes those again, so that each token meets the same experts.
    As a mode, it also keeps torch's fused attention off, which would otherwise run in the baseline alone.
    """

    def __init__(self, weights: list[torch.Tensor], choices: list[Selection]) -> None:
        super().__init__()
        self.choices: list[Selection] = []
        # Scores, and the indices that were chosen despite them.
        self._imposed: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.surprise: torch.Tensor | float = 0.0  # the sum of −log p over the targets
        self.targets: torch.Tensor | int = 0
        self.had_gradients = False  # whether any op ran with gradients on
        self.remaker: Remaker | None = None
        self._earlier_choices = choices
        self._unwritten = {torch_private.storage_address(x): x for x in weights}
        self._overwritten: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__")):
            self._before_write(args[0] if args else kwargs.get("tensor"))
        elif kwargs.get("max_norm") is not None:  # an embedding then rescales the rows that it reads
            self._before_write(args[1])
        elif kwargs.get("out") is not None:
            self._before_write(kwargs["out"])
        self.had_gradients |= torch.is_grad_enabled()
        if name == FUSED_ATTENTION and kwargs.get("enable_gqa") and _would_save_scores(args):
            q, k, v, *rest = args
            args = q, *(x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v)), *rest
            kwargs = kwargs | {"enable_gqa": False}
        has_dropout = name == FUSED_ATTENTION and (args[4] if len(args) > 4 else kwargs.get("dropout_p"))
        # A fused kernel draws its own dropout, which attention under a recipe could not repeat.
        with sdpa_kernel(SDPBackend.MATH) if has_dropout else nullcontext():
            result = func(*args, **kwargs)
        if self.remaker:
            self.remaker.note(func, args, kwargs, result)
        if name in ("topk", "argmax", "max") and args:
            return self._chosen(name, result, *args, **kwargs)
        if func in (functional.cross_entropy, functional.nll_loss) and not args[1].is_floating_point():
            ignored = kwargs.get("ignore_index", -100)
            self.surprise += in_float64(
                func(args[0].detach(), args[1], ignore_index=ignored, reduction="sum")
            )
            self.targets += (args[1] != ignored).sum()
        return result

    def _chosen(self, name: str, result: Any, scores: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Returns the result of `topk`, `argmax` or `max`, with the earlier pass's choice if there is one."""
        rest = args[1:] if name == "topk" else args
        default_axis = -1 if name == "topk" else None
        axis = rest[0] if rest else kwargs.get("dim", default_axis)
        if not isinstance(axis, int) or not scores.dim():
            return result
        own_indices = result if name == "argmax" else result.indices
        indices = own_indices if own_indices.dim() == scores.dim() else own_indices.unsqueeze(axis)
        if torch_private.backward_pass() is not None:  # a checkpoint recomputes the same scores
            imposed = next((chosen for known, chosen in self._imposed if torch.equal(known, scores)), None)
        else:
            earlier = self._earlier_choices[len(self.choices) : len(self.choices) + 1]
            imposed = earlier[0].indices if earlier and earlier[0].indices.shape == indices.shape else None
            self.choices.append(Selection(scores.shape[axis], axis, indices))
            if imposed is not None:
                self._imposed.append((scores.detach().clone(), imposed))
        if imposed is None:
            return result
        if name == "argmax":
            return imposed.view_as(own_indices)
        return type(result)(
            (scores.gather(axis, imposed).view(own_indices.shape), imposed.view_as(own_indices))
        )

    def _before_write(self, target: Any) -> None:
        """Saves the memory of a weight that is about to be written to, for `undo_writes`."""
        for x in target if isinstance(target, list | tuple) else [target]:
            if not isinstance(x, torch.Tensor) or not torch_private.has_storage(stored(x)):
                continue
            if (weight := self._unwritten.pop(torch_private.storage_address(stored(x)), None)) is not None:
                memory = weight.new_empty(0).set_(weight.untyped_storage())
                self._overwritten.append((memory, memory.clone()))

    def undo_writes(self) -> None:
        for memory, saved in self._overwritten:
            memory.copy_(saved)


def _would_save_scores(args: tuple[Any, ...]) -> bool:
    """Returns whether attention with shared heads would hold all its scores, unless the heads are repeated.

    CUDA has no fused float32 kernel for shared heads. A checkpointed region holds nothing for long, and is
    left alone because its recomputation must save the same tensors.
    """
    if len(args) < 3 or not args[0].is_cuda or torch_private.backward_pass() is not None:
        return False
    return not any(torch_private.enclosing_checkpoints())


def _restore(container: Any, saved: Any) -> None:
    if isinstance(container, dict):  # it is never empty meanwhile, since another thread may read it
        for key in container.keys() - saved.keys():
            del container[key]
    else:
        container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(saved)


def _hold_state(model: nn.Module, undo: ExitStack) -> list[torch.Tensor]:
    """Makes `undo` restore the random generators, and the modules' attributes with what they contain.

    It returns the tensors among those, which are copied only if they are written to.
    """
    undo.enter_context(torch.random.fork_rng({p.device.index for p in model.parameters() if p.is_cuda}))
    if any(p.is_mps for p in model.parameters()):
        undo.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
    undo.callback(np.random.set_state, np.random.get_state())
    undo.callback(random.setstate, random.getstate())
    # torch's own attributes count too: a model may add a hook as it runs, and set a flag that says so.
    # A lazy module changes its class at its first call, so it cannot go back.
    waiting: list[Any] = [vars(each) for each in model.modules() if not isinstance(each, LazyModuleMixin)]
    seen, tensors = set[int](), []
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        if type(value) in (list, dict, set, deque, OrderedDict, defaultdict):
            undo.callback(_restore, value, value.copy())
            waiting += value.values() if isinstance(value, dict) else value
        elif isinstance(value, tuple):
            waiting += value
        elif isinstance(value, SimpleNamespace) or (
            is_dataclass(value) and type(getattr(value, "__dict__", 0)) is dict
        ):
            waiting.append(vars(value))
        elif (
            type(value) is torch.Tensor and value.layout == torch.strided and torch_private.has_storage(value)
        ):
            tensors.append(value.data)
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            undo.callback(np.copyto, value, value.copy())
        elif isinstance(value, np.random.Generator):
            undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif isinstance(value, np.random.RandomState | torch.Generator):
            undo.callback(value.set_state, value.get_state())  # type: ignore[arg-type]
        elif type(value) is random.Random:
            undo.callback(value.setstate, value.getstate())
    return tensors


def _stand_in(parameter: torch.Tensor, module: nn.Module) -> torch.Tensor:
    """Returns a float32 parameter to use in place of a 16-bit one."""
    values = parameter.detach()
    is_copied = values.dim() < 2 or isinstance(module, nn.RNNBase) or is_sharded(values)  # cuDNN needs memory
    return nn.Parameter(values.float() if is_copied else Widened(values), parameter.requires_grad)


def _replace_tensors(model: nn.Module, widen: bool, undo: ExitStack) -> None:
    """Replaces the buffers by copies, and with `widen` the 16-bit parameters by stand-ins. Ties are kept."""
    replacements: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules():
        buffers, parameters = torch_private.own_buffers(module), torch_private.own_parameters(module)
        for tensors in (buffers, parameters) if widen else (buffers,):
            for name, x in list(tensors.items()):
                undo.callback(tensors.__setitem__, name, x)
                if x is None or nn.parameter.is_lazy(x) or (tensors is parameters and not is_narrow(x)):
                    continue
                if x not in replacements:
                    if tensors is parameters:
                        replacements[x] = _stand_in(x, module)
                    else:
                        dtype = torch.float32 if widen and is_narrow(x) else x.dtype
                        replacements[x] = x.to(dtype, copy=True)
                tensors[name] = replacements[x]


def _require_float32(module: nn.Module, _: Any) -> None:
    if any(is_narrow(p) and not is_sharded(p) for p in module.parameters()):
        raise Unsupported(
            "The baseline runs in float32, and FSDP2 gathers this model's weights in 16 bits. Shard it with "
            "mp_policy=MixedPrecisionPolicy(param_dtype=torch.float32). The shards can stay 16-bit."
        )


@contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Runs the model eagerly in its own precision, and restores its state and all generators afterwards."""
    with ExitStack() as undo:
        undo.enter_context(running_eagerly())
        _hold_state(model, undo)
        _replace_tensors(model, False, undo)
        yield


@contextmanager
def isolated_pass(
    model: nn.Module,
    widen: bool,
    gradients: bool,
    choices: list[Selection] | None = None,
    remakes: bool = False,
) -> Iterator[IsolatedPass]:
    """Runs the model in float32, and restores it afterwards.

    Every pass starts from the same state, so each draws the same dropout. With `remakes`, autograd
    saves less: see `Remaker`.
    """
    with ExitStack() as undo:
        undo.enter_context(running_eagerly())
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.set_grad_enabled(gradients))
        for device_type in {"cpu", *(p.device.type for p in model.parameters())}:
            undo.enter_context(torch.autocast(device_type, enabled=False))
            if device_type in FLAG_OWNERS:  # TF32 is no full precision
                set_matmul_flags(device_type, undo, fp32_precision="ieee")
        sharded: list[Any] = [module for module in model.modules() if is_fully_sharded(module)]
        for module in sharded:
            module.reshard()
            undo.callback(module.reshard)
            undo.enter_context(module.register_forward_pre_hook(_require_float32))
        attributes = _hold_state(model, undo)
        plain = [p for p in model.parameters() if type(p) is nn.Parameter and p.layout == torch.strided]
        for parameter in plain:
            undo.callback(setattr, parameter, "data", parameter.data)  # the model may rebind it
        isolated = IsolatedPass([*attributes, *(parameter.data for parameter in plain)], choices or [])
        undo.callback(isolated.undo_writes)
        _replace_tensors(model, widen and not sharded, undo)
        if remakes:
            isolated.remaker = Remaker()
            undo.enter_context(saving(isolated.remaker.save))
        yield undo.enter_context(isolated)
