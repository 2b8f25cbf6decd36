"""Compiles the CPU kernels and runs them on torch's number of threads."""

import hashlib
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import torch

MIN_WORK_PER_THREAD = 1 << 14

# Numba checks only the file that holds a cached function, and would miss an edit to the arithmetic.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
_VERSION = hashlib.sha256(_SOURCES).hexdigest()[:8]

# Whoever holds this may use the thread pool. Numba aborts the process when some pools are entered twice,
# or entered after a fork, so a forked child finds it held for good.
_pool = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _pool.acquire(blocking=False))

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
inline = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
serial = numba.njit(no_cpython_wrapper=True, **_OPTIONS)


@inline
def share(task: int, tasks: int, total: int) -> tuple[int, int]:
    """Returns the start and the end of one task's part of the work."""
    return task * total // tasks, (task + 1) * total // tasks


@inline
def tasks_for(work: int, most: int) -> int:
    """Returns how many tasks one matrix of a stack is worth, given the number for the whole stack."""
    return max(min(work // MIN_WORK_PER_THREAD, most), 1)


@inline
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


@cache
def _pool_size() -> int:
    torch_threads = torch.get_num_threads()
    numba.get_num_threads()  # starts the pool, which resets the OpenMP thread count that torch shares
    if torch.get_num_threads() != torch_threads:
        torch.set_num_threads(torch_threads)
    return int(numba.config.NUMBA_NUM_THREADS)


def compiled(function: Any, **options: Any) -> Any:
    """Returns the function as a kernel that Python can call, cached on disk."""
    function.__qualname__ += _VERSION
    kernel = numba.njit(nogil=True, **_OPTIONS, **options)(function)
    with suppress(RuntimeError):  # no folder can be written to, so each process compiles
        kernel.enable_caching()
    return kernel


def parallel(function: Any) -> Callable[..., Any]:
    """Returns `run(work, *arguments)`, which calls the compiled `function(tasks, *arguments)`.

    The number of tasks depends on the amount of work and on the threads that are free. The function must stay
    out of `prange` when `tasks` is 1.
    """
    only_prange = dict.fromkeys(("comprehension", "reduction", "inplace_binop", "setitem", "numpy"), False)
    kernel = compiled(function, parallel=only_prange)

    def run(work: int, *arguments: Any) -> Any:
        pool_size = _pool_size()
        if work < 2 * MIN_WORK_PER_THREAD:
            return kernel(1, *arguments)
        threads = torch.get_num_threads()
        tasks = min(threads, pool_size, work // MIN_WORK_PER_THREAD)
        if tasks < 2 or not _pool.acquire(blocking=False):
            return kernel(1, *arguments)
        try:
            if threads >= pool_size:
                return kernel(tasks, *arguments)
            # OpenMP rebuilds its team whenever the size differs from that of torch's last call.
            previous = numba.get_num_threads()
            numba.set_num_threads(threads)
            try:
                return kernel(tasks, *arguments)
            finally:
                numba.set_num_threads(previous)
        finally:
            _pool.release()

    return run
