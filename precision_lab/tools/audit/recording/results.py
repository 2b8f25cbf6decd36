"""Which values of a finished call are its results."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from precision_lab.core.common import torch_private
from precision_lab.core.common.trees import leaves
from .recorder import Recorder
from .tape import Ref, Result, downstream, is_product, upstream
from .tensors import plain


@contextmanager
def undisturbed() -> Iterator[None]:
    """Shields replays from the caller's autocast and emulation."""
    with (
        torch_private.without_function_modes(),
        torch_private.without_autocast(),
        torch.enable_grad(),  # an LSTM kernel keeps its workspace only in this mode
        np.errstate(all="ignore"),
    ):
        yield


def _was_read(number: Any, read: list[Result]) -> bool:
    """Returns whether Python or NumPy passed these values on as they came out of a tensor."""
    values = np.ravel(number)
    return any(np.isin(values, plain(result.actual).double().cpu().numpy()).all() for result in read)


def _note_arithmetic_outside(recorder: Recorder, numbers: list[Any], read: list[Result]) -> None:
    """Lists NumPy or Python as unshadowed if the call returns numbers that no tensor held."""
    arrays = [x for x in numbers if isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fc"]
    if not all(_was_read(x, read) for x in arrays):
        recorder.unshadowed["NumPy", "the result"] += 1
    floats = np.array([x for x in numbers if type(x) is float and x % 1])
    if read and len(floats):
        values = np.concatenate([plain(result.actual).double().cpu().numpy().ravel() for result in read])
        if not np.isin(floats, values).all():
            recorder.unshadowed["Python numbers", "the result"] += 1


def results_of(recorder: Recorder, returned: Any) -> list[Result]:
    """Returns the values to judge: what the call returned, its gradients, changed state, and values read."""
    during, recorder.results = recorder.results, []  # those kept while the call ran
    numbers = []
    for path, leaf in leaves(returned):
        if isinstance(leaf, torch.Tensor):
            recorder.keep_result(f"the result{path}", "returned", leaf)
        elif isinstance(leaf, int | float | str | np.ndarray | np.generic):
            numbers.append(leaf)
    recorder.keep_gradients()
    results = recorder.results + [result for result in during if result.role not in ("read", "table")]
    for storage in recorder.storages:
        if storage.writer and storage.live is not None and storage.writer.writes:
            ref = Ref(storage, storage.dtype, storage.live.shape, (1,), 0, storage.writer)
            name = storage.name or f"a tensor of {storage.numel:,} values, changed in place"
            results.append(Result(name, "state", ref, storage.live))
    results += recorder.reassigned_state()

    read = [result for result in during if result.role == "read"]
    _note_arithmetic_outside(recorder, numbers, read)
    # A float may come back as a scalar. A bool or an integer mostly steers the code, as a check for NaN does.
    decisions = []
    if results and not numbers:
        decisions = [result for result in read if not result.ref.is_real]
    results += [result for result in read if result not in decisions]
    if any(op.name == "_amp_foreach_non_finite_check_and_unscale_" for op in recorder.ops):
        # A loss scaler overflows on purpose now and then, and skips that step.
        results = [
            result
            for result in results
            if result.role == "returned" or (result.role != "read" and bool(result.actual.isfinite().all()))
        ]
    else:
        results += [dataclasses.replace(result, role="decision") for result in decisions]
    used = upstream(result.ref.writer for result in results if result.ref.writer)
    learned = downstream(
        op
        for op in recorder.ops
        if is_product(op) or any(ref.storage.role == "parameter" for ref in op.reads)
    )
    fixed = used.keys() - learned.keys()
    # A position code's error grows with the length, so a short call understates its effect on the result.
    return results + [result for result in during if result.role == "table" and result.ref.writer in fixed]
