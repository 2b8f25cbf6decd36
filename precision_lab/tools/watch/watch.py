"""A watch over a training: what happens at each step, on all the ranks."""

import atexit
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

from precision_lab.core.common.display import Displayed, counted
from precision_lab.core.kernels.allocation import keep_recycling
from precision_lab.core.ops.casts.delayed import Delayed
from precision_lab.core.recipes import OPERANDS, Recipe
from precision_lab.core.recipes.storage import Encoder
from precision_lab.models.tracing.layers import Layers
from precision_lab.models.tracing.shards import gathered
from precision_lab.models.tracing.steps import is_training
from .choices import Choices, ChoiceSummary, scalars_of
from .clock import UpdateClock, steps_taken
from .compiled import NO_CLOCK, NO_DY, OWN_LOSS, REENTRANT, CompiledCalls, innermost
from .log import Log
from .log_format import LayerTensor, LogReader, LogWriter, earlier_log, has_content
from .measurer import Measurer, StepSummary, fp16_scalars, recipe_scalars
from .observer import Guard, Observer
from .verdict import Verdict
from .worst import Worst, worst_path

if TYPE_CHECKING:
    import pandas

Logger = Callable[[dict[str, float], int], object]
NOTHING_SEEN = "No product was seen. If the model is compiled, give watch what torch.compile returned."


class Watch(Displayed):
    """What `watch` returns. Its tables are those of its `log`, and can be read at any time.

    `step` is the optimiser step under way, `evaluations` counts the model's passes without gradients, and
    `stopped` says why the watching ended early, if it did.
    """

    def __init__(
        self,
        model: nn.Module,
        recipes: dict[str, Recipe],
        optimizers: list[Any],
        every: int,
        path: Path | None,
        logger: Logger | None,
        group: Any,
        first_step: int | None,
        keep_mb: float,
    ) -> None:
        self._model, self._layers = model, Layers(innermost(model))
        self._recipes, self._optimizers = recipes, optimizers
        self._every, self._logger, self._group, self._keep_mb = every, logger, group, keep_mb
        self.path = path or _temporary_path()
        self.step, self.evaluations = 0, 0
        self.steps_ended = 0  # also after it has stopped
        self._first_step, self._stored = first_step, _stored(recipes)
        self._undo, self._guard = ExitStack(), Guard(lambda: self.step)
        self._log: Log | None = None
        self._last_remarks: dict[str, list[str]] = {}  # what the log last had under `unseen` and `notes`
        self._is_active = False
        self._is_due = False  # whether the ranks that have not stopped measure this step
        self._has_ended = False  # whether all the ranks know that one has stopped
        self.header: dict[str, Any] = {}  # whatever else the log's header should say
        self._scalars: dict[str, Any] = {}
        self._notes: dict[str, None] = {}
        earlier_log(self.path, self._stored)  # refuses a file that is something else, before the training

    @property
    def stopped(self) -> str:
        return self._guard.reason

    def __enter__(self) -> "Watch":
        if self._is_active:
            raise RuntimeError("This watch has been entered already.")
        self._is_active = True
        self._guard.reason = ""
        self._has_ended = self._is_due = False
        self._parameter_hooks: dict[int, Any] = {}
        self._undo.callback(self._remove_parameter_hooks)
        self._clock = UpdateClock(self._optimizers, self._before_update, self._end_step)
        self._compiled = CompiledCalls(self._model, self._guard, self._before_pass)
        self._observer = Observer(self._layers, self, self._guard)
        self._undo.callback(self._observer.turn, False)
        start = None
        with self._guard():
            self._clock.install(self._layers.model, self._undo)
            self._compiled.install(self._undo)
            start = self._open()
        with self._guard():
            if ranks := self._exchange(start):  # only the first has the earlier log
                self.step, history = ranks[0]
                for amaxes in history:
                    in_model = {key: amax for key, amax in amaxes.items() if key[0] in self._layers}
                    self._measurer.record(in_model)
                self._is_due = True
                self._begin()
        return self

    def _open(self) -> tuple[int, list[Any]]:
        """Returns the first step and the amaxes of the steps before it, after opening the log for writing."""
        earlier = earlier_log(self.path, self._stored)
        self._recycler = keep_recycling()  # buffers are recycled for as long as this is held
        self._worst = Worst(worst_path(self.path), self._keep_mb)
        self._measurer = Measurer(self._recipes, self._layers, self._worst)
        header = {
            "recipes": self._stored,
            "limits": self._measurer.limits,
            "stacks": list(self._layers.stacks),
        }
        self._writer = LogWriter(self.path, self.header | header, earlier)
        self._undo.callback(self._writer.close)
        step = steps_taken(self._optimizers) if self._first_step is None else self._first_step
        if self._first_step is None and not step and earlier and earlier.last_step is not None:
            step = earlier.last_step + 1
        self._first_step, self._last_remarks = None, {}
        return step, _history_before(step, earlier, self._recipes) if earlier else []

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is None:
                self._clock.between_passes()
            if not self.stopped:
                with self._guard():
                    self._worst.save()
        finally:
            self._is_active = False
            self._compiled.forget()
            with self._guard.catching():  # a network's disk may report that it is full only now
                self._undo.close()

    # The observer's `Sink`

    @property
    def is_sample(self) -> bool:
        return self._is_due and not self.stopped

    def between_passes(self) -> None:
        self._clock.between_passes()

    def see(self, layers: tuple[str, ...], tensor: str, x: torch.Tensor, ends: Any = None) -> None:
        if self._is_active and not self.stopped:
            # A rank that has stopped sees no dy, so the clock of several goes by their parameters alone.
            if tensor == "dy" and self._group is None:
                self._clock.has_gradients = True
            self._measurer.see(layers, tensor, x, ends)

    def see_parameter(self, name: str, parameter: torch.Tensor) -> None:
        is_wanted = self.is_sample and parameter.requires_grad and parameter.is_leaf
        if is_wanted and not self._compiled.has_call and id(parameter) not in self._parameter_hooks:
            # FSDP2 moves each gradient from the parameter that it multiplies to the one that is updated.
            keeper = parameter if id(parameter) in self._updated else None
            hook = partial(self._see_gradient, name, keeper)
            self._parameter_hooks[id(parameter)] = parameter.register_hook(hook)

    def _see_gradient(self, name: str, keeper: torch.Tensor | None, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            with self._guard():
                self._choices.see_gradient(name, gradient, keeper)

    def _remove_parameter_hooks(self) -> None:
        while self._parameter_hooks:
            self._parameter_hooks.popitem()[1].remove()

    # A step

    def _begin(self) -> None:
        self._choices, self._scalars = Choices(), {}
        self._compiled.is_waiting = self._is_due
        self._turn_observer()
        self._measurer.begin(self.step, self._is_due)
        if self._is_due:
            groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
            self._updated = {id(parameter) for group in groups for parameter in group["params"]}

    def _before_pass(self) -> None:
        if is_training():
            self._clock.between_passes()
        else:
            self.evaluations += 1
        with self._guard():
            self._turn_observer()

    def _turn_observer(self) -> None:
        self._observer.turn(not self._compiled.hides_this_pass)

    def _exchange(self, value: Any) -> list[Any]:
        """Returns each rank's value, or [] once any rank has stopped.

        All the ranks must come here at the same points.
        """
        if self._has_ended:
            return []
        self._has_ended = True  # and it stays so if the exchange raises
        ranks = gathered(self.stopped or value, self._group, self._layers.device)
        for rank, reply in enumerate(ranks):
            if isinstance(reply, str):  # why that rank has stopped
                self._guard.stop(f"rank {rank}: {reply}")
                return []
        self._has_ended = False
        return ranks

    def _repeat_compiled_pass(self) -> None:
        """Runs a compiled model's latest call again on a measured step.

        The pass may exchange weights or tokens, so either all the ranks repeat it or none does.
        """
        if self._is_due and self._compiled.has_call:
            is_agreed = False
            with self._guard():
                is_agreed = bool(self._exchange(None))
            if is_agreed:
                with self._guard.catching():
                    self._notes |= dict.fromkeys(self._compiled.repeat(self._observer))
            self._compiled.forget()

    def _before_update(self, optimizer: Any) -> None:
        self._repeat_compiled_pass()
        if self.is_sample:
            with self._guard():
                self._choices.before_update(optimizer)

    def end_step(self) -> None:
        """Ends a step in which the optimiser did not run. Otherwise it counts as part of the next."""
        if self._is_active:
            self._clock.tick()

    def _end_step(self) -> None:
        self.steps_ended += 1
        self._repeat_compiled_pass()
        self._compiled.forget()
        self._remove_parameter_hooks()
        own: Any = None
        if not self.stopped:
            with self._guard():
                self._choices.after_update()
                own = self._measurer.summary(), self._choices.summary()
        with self._guard():
            if ranks := self._exchange(own):
                is_sample = self._is_due
                self._is_due = (self.step + 1) % self._every == 0
                self._write([summary for summary, _ in ranks], [choices for _, choices in ranks], is_sample)
                self.step += 1
                self._begin()

    def _write(self, summaries: list[StepSummary], choices: list[ChoiceSummary], is_sample: bool) -> None:
        amaxes, casts = self._measurer.end(summaries)
        self._scalars |= {name: float(x) for name, x in self._scalars.items() if isinstance(x, torch.Tensor)}
        fields: dict[str, Any] = {}
        if is_sample:
            if self._compiled.is_traced and not self._optimizers:
                self._notes[NO_CLOCK] = None
            self._scalars |= scalars_of(choices)
            if OWN_LOSS not in self._notes:
                self._scalars |= fp16_scalars(amaxes, summaries)
            unseen = self._observer.unseen(layer for layer, _ in amaxes)
            remarks = {"unseen": unseen, "notes": [*self._notes, *self._notes_on(amaxes)]}
            fields = {key: value for key, value in remarks.items() if value != self._last_remarks.get(key)}
            self._last_remarks = remarks
        if self._scalars:
            fields["scalars"] = self._scalars
        self._writer.write_step(self.step, amaxes, casts, **fields)
        if is_sample:
            self._worst.save()
        if self._logger and is_sample and (self._group is None or dist.get_rank(self._group) == 0):
            numbers = {name: float(value) for name, value in self._scalars.items() if isinstance(value, Real)}
            self._logger(recipe_scalars(casts) | numbers, self.step)

    def _notes_on(self, amaxes: dict[LayerTensor, float]) -> list[str]:
        """Returns a note if the step showed no product, or no dy for a layer where no other note says why."""
        known = amaxes.keys() | self._observer.hidden
        lack_dy = [layer for layer, tensor in amaxes if tensor == "x" and (layer, "dy") not in known]
        if lack_dy and not self._notes.keys() & {NO_DY, REENTRANT}:
            layers = counted(len(lack_dy), "layer")
            return [f"No finite dy reached {layers}, such as {lack_dy[0] or 'the model'}."]
        return [] if amaxes else [NOTHING_SEEN]

    def note(self, **scalars: Any) -> None:
        """Adds numbers, such as the loss, to the log's line for the step under way."""
        with self._guard():
            for name, x in scalars.items():
                if isinstance(x, torch.Tensor):  # it is read at the step's end, so that nothing waits now
                    self._scalars[name] = x.detach().clone()
                else:
                    self._scalars[name] = x if isinstance(x, bool | int | str) else float(x)

    # Results

    @property
    def log(self) -> Log:
        if self._log is None:
            if not has_content(self.path):
                raise ValueError(
                    f"Nothing has been logged. {self.stopped or 'Train inside `with lab.watch(...)`.'}"
                )
            self._log = Log(self.path)
        return self._log

    def table(self) -> "pandas.DataFrame":
        """Returns the statistics of `quantize`, for each measured step, layer, tensor and recipe."""
        return self.log.table()

    def replay(self, delayed: Delayed) -> "pandas.DataFrame":
        """Returns each amax over the largest value that this delayed scaling could hold. See `Log.replay`."""
        return self.log.replay(delayed)

    @property
    def verdict(self) -> Verdict:
        return self.log.verdict

    def _title(self) -> str:
        return self.log._title() if has_content(self.path) else "A watch that has logged nothing"

    def _rows(self) -> Iterator[tuple[str, str]]:
        if has_content(self.path):
            yield from self.log._rows()
        if self.evaluations:
            yield "evaluation", f"{self.evaluations:,} passes without gradients were left out"
        if self.stopped:
            yield "stopped", f"at step {self.step:,}: {self.stopped}"


def _history_before(step: int, log: LogReader, recipes: dict[str, Recipe]) -> list[dict[LayerTensor, float]]:
    """Returns the amaxes of each earlier step, as far back as a delayed scale remembers."""
    casts = [cast for recipe in recipes.values() for cast in recipe.stateful.values()]
    amaxes = log.amaxes().loc[: step - 1].tail(max((cast.history for cast in casts), default=0))
    return [{key: amax for key, amax in row.items() if amax > 0} for row in amaxes.to_dict("records")]


def _temporary_path() -> Path:
    """Returns a log's path that lasts as long as the process, since a table may outlive its watch."""
    folder = tempfile.mkdtemp(prefix="precision_lab_")
    atexit.register(_remove, folder, os.getpid())
    return Path(folder) / "run.jsonl"


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked worker
        shutil.rmtree(folder, ignore_errors=True)


def _stored(recipes: dict[str, Recipe]) -> dict[str, Any]:
    """Returns the recipes as a log holds them, and refuses those that a watch cannot measure."""
    for name, recipe in recipes.items():
        if recipe.covers_attention or recipe.convolutions:
            raise ValueError(
                f"watch measures linear layers and experts, so {name} cannot cover more than those."
            )
        if any(getattr(recipe, product).transform for product in OPERANDS):
            raise ValueError(f"watch measures each tensor alone, so it cannot apply the transform of {name}.")
    return {name: json.loads(json.dumps(recipe.stored(Encoder()))) for name, recipe in recipes.items()}
