"""A recipe applied to a model's linear layers, forward and backward, for the length of a `with` block."""

import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import nn

from ..backends import BACKENDS
from ..common.display import Displayed, percent
from ..common.errors import require_choice, require_integer
from ..kernels.recycling import keep_recycling
from ..ops.inputs import cast_inputs, map_tensors
from ..ops.quantize import Quantized
from ..recipes import OPERANDS, Delayed
from . import records
from .intercept import Interceptor, in_backward
from .linear import Call, RecipeLinear
from .plan import Plan, PlanLike, matches, require_matches
from .scalers import REMEMBERED_STEPS, Scalers

if TYPE_CHECKING:
    import pandas

STATE_VERSION = 1
_emulated: WeakSet[nn.Module] = WeakSet()


class Emulation(Displayed):
    """What `emulate` returns. It can be entered again, and keeps its scales and statistics."""

    def __init__(
        self,
        model: nn.Module,
        plan: PlanLike,
        backend: str,
        group: Any,
        seed: int,
        capture: Iterable[str],
        capture_mb: float,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
        require_choice("backend", backend, BACKENDS)
        self._model = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        self._names = [name for name, _ in self._model.named_modules()]
        self.plan, self.backend, self.group = Plan(plan, self._names), backend, group
        self.seed, self.steps, self.scalers = require_integer("seed", seed, 0), 0, Scalers(group)
        self._capture, self._capture_bytes = (
            [capture] if isinstance(capture, str) else list(capture),
            capture_mb * 1e6,
        )
        require_matches(self._capture, self._names + [name for name, _ in self._model.named_parameters()])
        self.captured: dict[tuple[str, str], torch.Tensor] = {}
        self.entries: list[records.Entry] = []
        self._starts: list[
            tuple[int, int]
        ] = []  # for recent steps: autograd's first sequence number, the step
        self.device, self._backward_task = torch.device("cpu"), -1
        self._interceptor = Interceptor(self._model, self._linear, self._begin_step, self._end_forward)
        self._undo, self._recycler = ExitStack(), keep_recycling()

    def __enter__(self) -> "Emulation":
        modules = set(self._model.modules())
        if not modules.isdisjoint(_emulated):
            raise RuntimeError("This model is already being emulated. Give one emulate a plan instead.")
        with ExitStack() as undo:
            _emulated.update(modules)
            undo.callback(_emulated.difference_update, modules)
            if (root := self.plan[""]) and root.cast_inputs:
                undo.callback(
                    self._model.register_forward_pre_hook(self._cast_inputs, with_kwargs=True).remove
                )
            self._interceptor.install(undo)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _cast_inputs(self, _: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Rounds the values and keeps the dtypes, because the model itself is not converted."""
        root = self.plan[""]
        assert root
        tree, leaves = cast_inputs({"args": args, "kwargs": kwargs}, root.param_dtype, root.keep)
        dtypes = iter(leaf.before for leaf in leaves)
        tree = map_tensors(tree, lambda x, _: x.to(next(dtypes)))
        return tree["args"], tree["kwargs"]

    def _begin_step(self) -> None:
        self._starts = [*self._starts[-REMEMBERED_STEPS:], (torch.autograd._get_sequence_nr(), self.steps)]
        self.steps += 1

    def _end_forward(self) -> None:
        if torch.is_grad_enabled():  # as on leaving Transformer Engine's autocast
            self.scalers.update(backward=False, device=self.device)

    def _linear(
        self, layer: str, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor | None:
        recipe, kind = self.plan[layer], x.device.type
        if torch.is_autocast_enabled(kind) and x.dtype != torch.float64:
            dtype = torch.get_autocast_dtype(kind)
            x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        # What torch would refuse is left for torch to refuse.
        mismatched = x.dtype != weight.dtype or (
            bias is not None and (bias.dtype != x.dtype or bias.dim() != 1)
        )
        if (
            recipe is None
            or mismatched
            or weight.dim() != 2
            or x.shape[-1:] != weight.shape[1:]
            or not x.is_floating_point()
        ):
            return None
        step, replay, self.device = max(self.steps - 1, 0), in_backward(), x.device
        if replay and self._starts:  # the node that asks for the recomputation was made during its step
            made = torch._C._current_autograd_node()._sequence_nr()
            step = self._starts[bisect_right(self._starts, (made, self.steps)) - 1][1]
        matrix = x.reshape(x.shape[:-1].numel(), x.shape[-1])
        return RecipeLinear.apply(matrix, weight, bias, Call(self, layer, recipe, step, replay)).view(
            *x.shape[:-1], len(weight)
        )

    def seed_for(self, call: Call, product: str, tensor: str) -> int | None:
        """A function of the place and the step, so that a resumed or recomputed run draws the same."""
        if self.backend == "te":
            return None
        rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
        return (
            zlib.crc32(f"{call.layer} {product} {tensor} {rank}".encode())
            + (call.step << 32)
            + (self.seed << 96)
        )

    def record(
        self, call: Call, product: str, tensor: str, q: Quantized, source: torch.Tensor, backend: str
    ) -> None:
        self.entries.append(records.entry((call.step, call.layer, product, tensor, backend), q))
        fresh = product == "fprop" or tensor == "dy"  # the others are the forward pass's tensors again
        casts = getattr(call.recipe, product)
        if isinstance(casts.left if tensor == OPERANDS[product][0] else casts.right, Delayed):
            if fresh or not isinstance(
                call.recipe.fprop.left if tensor == "x" else call.recipe.fprop.right, Delayed
            ):
                self.scalers.record(call.layer, tensor, q.stats.amax)
            if tensor == "dy" and self._backward_task != (task := torch._C._current_graph_task_id()):
                self._backward_task = task
                torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)
        if fresh and self._capture and any(matches(glob, call.layer) for glob in self._capture):
            self._keep((call.layer, tensor), source.T if product == "wgrad" else source)

    def _end_backward(self) -> None:
        self.scalers.update(backward=True, device=self.device)

    def _keep(self, key: tuple[str, str], x: torch.Tensor) -> None:
        self.captured.pop(key, None)
        if sum(kept.nbytes for kept in self.captured.values()) + x.nbytes > self._capture_bytes:
            raise MemoryError(
                f"Capturing {key} would pass capture_mb={self._capture_bytes / 1e6:g}. Capture fewer layers."
            )
        self.captured[key] = x.clone()

    @property
    def uncovered(self) -> list[tuple[str, str]]:
        """The (module, op) of each matrix product that ran in the model's own precision."""
        return list(self._interceptor.uncovered)

    def table(self, group: Any = None) -> "pandas.DataFrame":
        """Statistics for each step, layer, product and tensor. A group merges those of all its ranks."""
        return records.table(self.entries, group)

    def state_dict(self) -> dict[str, Any]:
        """Plain Python data: the delayed scales, and the step and seed of stochastic rounding."""
        return {
            "version": STATE_VERSION,
            "steps": self.steps,
            "seed": self.seed,
            "scalers": self.scalers.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != STATE_VERSION or not {"steps", "seed", "scalers"} <= set(state):
            raise ValueError(f"This is not the state of a run, in version {STATE_VERSION}.")
        steps, seed = (require_integer(name, state[name], 0) for name in ("steps", "seed"))
        self.scalers.load_state_dict(state["scalers"], self._delayed)
        self.steps, self.seed, self._starts = steps, seed, []

    def _delayed(self, layer: str, tensor: str) -> Delayed | None:
        recipe = self.plan[layer] if {layer, layer.rpartition(".")[0]} & set(self._names) else None
        return recipe.delayed(tensor) if recipe else None

    def _title(self) -> str:
        plan = ", ".join(f"{glob} as {recipe.name}" for glob, recipe in self.plan.recipes.items())
        return f"Emulation of {plan}; steps: {self.steps}"

    def _rows(self) -> Iterator[tuple[str, str]]:
        last = records.rows(entry for entry in self.entries if entry[0][0] == self.steps - 1)
        yield "covered", f"{len({row['layer'] for row in last})} linear layers in the last step"
        for row in sorted(last, key=lambda row: -row["rel_error"])[:3]:
            yield (
                "largest error",
                f"{percent(row['rel_error'])}: {row['tensor']} in {row['product']} of {row['layer']}",
            )
        for op in dict.fromkeys(op for _, op in self.uncovered):
            modules = [module or "the model" for module, other in self.uncovered if other == op]
            yield (
                "not covered",
                f"{op} in {modules[0]}" + f" and {len(modules) - 1} more" * (len(modules) > 1),
            )


def emulate(
    model: nn.Module,
    recipe: PlanLike,
    backend: str = "auto",
    group: Any = None,
    seed: int = 0,
    capture: Iterable[str] = (),
    capture_mb: float = 256,
) -> Emulation:
    """A context in which the model's linear layers follow a recipe, or a plan of {module glob: recipe}.

    It covers `nn.Linear`, `F.linear` and GPT-2's `Conv1D`, and leaves the model as it was. Each call of the
    model is a step. `group` is the process group over which delayed scaling reduces its amaxes. The latest
    x, weight and dy of the layers that match `capture` are kept in `captured`, up to `capture_mb` megabytes.

    >>> layer = nn.Linear(32, 32)
    >>> with emulate(layer, "mxfp8") as run:
    ...     layer(torch.ones(4, 32, requires_grad=True)).sum().backward()
    >>> run.table().tensor.tolist()
    ['x', 'weight', 'dy', 'weight', 'dy', 'x']
    """
    return Emulation(model, recipe, backend, group, seed, capture, capture_mb)
