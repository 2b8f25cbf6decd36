"""The loop that reads a weight once: it checks each row, rounds it with known scales and multiplies it."""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from ..jobs import AMAX, TOTALS, Stack
from ..maths.arithmetic import Grid, ScaleRule
from .bound import arithmetic
from .memory import advanced
from .rounding import RowAddresses, round_row, scale_address
from .simd import LANES, broadcast, lane_max, lane_sum, lanes, load, pointer, store
from .stacks import Addresses, aligned, block_of, history_scale, is_known, matrix_at, token_range
from .threads import ceil_div, inline, parallel, serial, share, tasks_for

BANDS = 64  # of rows, which the tasks share out


class Reading(NamedTuple):
    """What `read_weights` does beside the weight's own `Addresses`. Python passes a plain tuple."""

    is_fresh: int  # whether the matrices that are out of date have just been quantised
    left: int  # the addresses of the other operand's float32 rows, and of the result's
    out: int
    tokens: int
    few_tokens: int  # a matrix with more is not multiplied, and has its values stored
    fingerprints: int  # a uint64 for each row of the weight
    keys: int  # a uint64 for each 8 bytes of a row


@inline
def _fingerprint(row: int, keys: int, words: int) -> Any:
    """Returns a row's NH hash, as in UMAC. Two different rows get the same one under at most 1 key in 2³²."""
    data, key, total = pointer(row, np.uint64), pointer(keys, np.uint64), np.uint64(0)
    for j in range(words):
        word = data[j] + key[j]
        total += (word & np.uint64(0xFFFFFFFF)) * (word >> np.uint64(32))
    return total


@inline
def _dot(a: Any, b: Any, start: int, length: int) -> float:
    even = odd = lanes(np.float32, 0.0)  # two sums, since each addition waits for the last
    for j in range(0, length, 2 * LANES):
        even = even + load(a, j, length - j) * load(b, start + j, length - j)
        odd = odd + load(a, j + LANES, length - j - LANES) * load(b, start + j + LANES, length - j - LANES)
    return lane_sum(even + odd)


@inline
def _multiply(values: Any, row: int, band: int, stack: Stack, job: Reading) -> None:
    """Multiplies one stored row. Where K runs down the columns, each band adds to a product of its own."""
    left, out, columns = pointer(job.left, np.float32), pointer(job.out, np.float32), stack.columns
    for token in range(job.tokens):
        if stack.is_transposed:
            factor, start = broadcast(left, token * stack.rows + row), (band * job.tokens + token) * columns
            for j in range(0, columns, LANES):
                total = load(out, start + j, columns - j) + factor * load(values, j, columns - j)
                store(out, start + j, columns - j, total)
        else:
            out[token * stack.rows + row] = _dot(values, left, token * columns, columns)


@serial
def _read_share(
    task: int, tasks: int, bands: int, matrix: Any, stack: Stack, outer: float, grid: Grid, reading: Any
) -> int:
    """Returns 1 as soon as a row of this task's share has changed, or 0 after doing the job on them all."""
    at, job = Addresses(*matrix), Reading(*reading)  # `prange` passes only plain tuples
    columns, block = stack.columns, block_of(stack, stack.rows)
    scratch = np.empty(columns + 2 * LANES, np.float32)
    across, fingerprints = ceil_div(columns, block[1]), pointer(job.fingerprints, np.uint64)
    first_band, last_band = share(task, tasks, bands)
    for band in range(first_band, last_band):
        top, bottom = share(band, bands, stack.rows)
        for row in range(top, bottom):
            x, values = advanced((at.x, at.itemsize), row * columns), at.values + 4 * row * columns
            if job.is_fresh and at.notes:
                fingerprints[row] = _fingerprint(x[0], job.keys, columns * x[1] // 8)
            elif not job.is_fresh:
                if fingerprints[row] != _fingerprint(x[0], job.keys, columns * x[1] // 8):
                    return 1
                first, values = row // block[0] * across, aligned(scratch) if job.tokens else values
                addresses = RowAddresses(
                    x,
                    columns,
                    scale_address(at.encodes, first),
                    scale_address(at.decodes, first),
                    scale_address(at.zero_points, first),
                    scale_address(at.outers, first),
                    block[1],
                    values,
                    (0, 2),
                )
                round_row(addresses, lanes(np.float32, outer), grid, (0, 0, 0, 0))
            _multiply(pointer(values, np.float32), row, band, stack, job)
    return 0


@serial
def _add_bands(out: Any, partial: Any) -> None:
    """Adds up the bands' products in the order of torch's `sum`, which ends on four interleaved sums."""
    bands, size = partial.shape
    whole = size - size % (2 * LANES)
    for j in range(0, whole, LANES):
        total = lanes(np.float32, 0.0)
        for band in range(bands):
            total = total + load(partial, band * size + j, LANES)
        store(out, j, LANES, total)
    for j in range(whole, size):
        for band in range(4, bands):
            partial[band % 4, j] += partial[band, j]
        out[j] = partial[0, j] + partial[1, j] + partial[2, j] + partial[3, j]


@parallel
def read_weights(
    most_tasks: int,
    addresses: tuple[int, ...],
    reading: tuple[int, ...],
    given_outer: float,
    stack: Stack,
    rule: ScaleRule,
    grid: Grid,
) -> int:
    """Returns how many matrices have to be quantised afresh, after reading the others that have tokens.

    A second call, with `is_fresh`, takes those from their stored values, and makes their notes.
    """
    whole, job, out_of_date = Addresses(*addresses), Reading(*reading), 0
    k, n = (stack.rows, stack.columns) if stack.is_transposed else (stack.columns, stack.rows)
    for number in range(stack.matrices):
        (rows, at), history = matrix_at(whole, stack, number), history_scale(whole, number)
        note, totals = pointer(at.notes, np.float64), pointer(at.totals, np.float64)
        if not rows or (job.is_fresh and is_known(at, history)):
            continue
        if not job.is_fresh and not is_known(at, history):
            note[TOTALS], out_of_date = np.nan, out_of_date + 1
            continue
        start, stop = token_range(at.ends, number, job.tokens)
        tokens = stop - start if stop - start <= job.few_tokens else 0
        out, bands = job.out + 4 * start * n, BANDS
        is_in_bands = stack.is_transposed and tokens > 0
        if is_in_bands:  # the thread count takes no part, so the sums do not depend on it
            bands = 16 if rows >= 256 * tokens else 4
        partial = np.zeros((bands, tokens * n if is_in_bands else 0), np.float32)
        sums = np.int64(partial.ctypes.data) if is_in_bands else out
        left, fingerprints = job.left + 4 * start * k, job.fingerprints + 8 * number * rows
        own, own_job = at[:], (job.is_fresh, left, sums, tokens, job.few_tokens, fingerprints, job.keys)
        amax = lanes(np.float32, 0.0 if job.is_fresh else note[AMAX])
        outer = lane_max(arithmetic.outer_scale(amax, rule, grid)) * np.float32(given_outer)
        tasks, changed = tasks_for(rows * stack.columns, most_tasks), 0
        if tasks == 1:
            changed = _read_share(np.int64(0), tasks, bands, own, stack, outer, grid, own_job)
        else:
            changes = np.zeros(tasks, np.int64)
            for task in prange(tasks):
                changes[task] = _read_share(np.int64(task), tasks, bands, own, stack, outer, grid, own_job)
            for change in changes:
                changed |= change
        if changed:
            note[TOTALS], out_of_date = np.nan, out_of_date + 1
            continue
        if is_in_bands:
            _add_bands(pointer(out, np.float32), partial)
        if at.notes:
            source, copy = (totals, note) if job.is_fresh else (note, totals)
            for field in range(TOTALS):
                copy[field] = source[field]
            note[TOTALS] = history
    return out_of_date
