"""Launches the casts of a product's operands. All but the tensors is worked out once for each job."""

from functools import lru_cache
from typing import Any

import torch
import triton

from ..allocation import Zeros
from ..jobs import ROTATED, Job
from ..layout import Pair
from ..maths.arithmetic import DELAYED, FIXED, STOCHASTIC, TWO_LEVEL
from . import operand_kernels
from .launching import Launch, hidden
from .operand_kernels import Sizes, Tiling, cast_operands, measure_operands
from .stacks import slots_for

TILE, WARPS, WHOLE = 1 << 12, 8, operand_kernels.WHOLE.value
TILES = {(1, 128): (32, 128), (128, 1): (128, 32)}  # by the block. The others are 64 × 64.
PROGRAMS = 1 << 12  # beyond about this many, each takes several tiles, so that few add to the same totals
REGISTERS = 128  # so that two programs share a multiprocessor, and one computes while the other waits
NO_KEY = hidden((0, 0))
_zeros: dict[int, Zeros] = {}  # for each stream, so that a kernel never runs before its zeros are written


def _vector(length: int, itemsize: int) -> int:
    """Returns how many neighbours a thread moves at once, along an axis of this length."""
    return 1 if length % (16 // itemsize) else 16 // itemsize


def _in_memory(job: Job, sides: tuple[int, ...]) -> Pair:
    """Returns two numbers along the operand's last axes as those down and across its memory."""
    return (sides[-1], sides[-2]) if job.stack.is_transposed else (sides[-2], sides[-1])


def _cover(
    job: Job, itemsize: int, tile: Pair, block: Any, extent: Any, most_programs: int
) -> tuple[Tiling, Sizes]:
    """Returns how programs cover this extent of each of the job's matrices."""
    stack, (bands, across) = job.stack, map(triton.cdiv, extent, tile)
    all_bands = stack.rows // tile[0] + stack.matrices if stack.is_ragged else bands * stack.matrices
    programs_across = triton.cdiv(across, max(all_bands * across // most_programs, 1))
    turns = triton.cdiv(across, programs_across)
    sizes = Sizes(*stack[:3], bands, programs_across, turns, all_bands * programs_across)
    slots = slots_for(stack.matrices) if stack.is_ragged else 0
    part = min(block[0], tile[0]), min(block[1], tile[1])
    return Tiling(*tile, *part, block[0], block[1], _vector(stack.columns, itemsize), slots), sizes


class _Passes:
    """The two passes over one operand, each as its `Tiling`, its programs and its run-time settings."""

    def __init__(self, job: Job) -> None:
        block: Any = tuple(WHOLE if side == -1 else side for side in job.stack[-2:])
        tile = TILES.get(block, (64, 64))
        self.amaxes = 0  # how many the first pass finds
        self.first, self.second = self._first(job, tile, block), self._second(job, tile, block)

    def _first(self, job: Job, tile: Pair, block: Pair) -> tuple[Tiling, int, Any] | None:
        stack, kind = job.stack, job.rule.kind
        knows_scale = kind == FIXED or (kind == DELAYED and job.has_history)
        if kind == TWO_LEVEL or (not knows_scale and (block[0] > tile[0] or block[1] > tile[1])):
            block = (WHOLE, WHOLE) if kind == TWO_LEVEL else block
            all_rows = stack.rows if stack.is_ragged else stack.rows * stack.matrices
            bands = all_rows // block[0] + stack.matrices
            self.amaxes = triton.next_power_of_2(max(bands * triton.cdiv(stack.columns, block[1]), 4))
        elif job.rotation is None:
            return None
        tile = tile if job.rotation is None else (ROTATED, TILE // ROTATED)
        tiling, sizes = _cover(job, job.itemsize, tile, block, stack[:2], WHOLE)
        return tiling, sizes.programs, (hidden(sizes),)

    def _second(self, job: Job, tile: Pair, block: Pair) -> tuple[Tiling, int, Any]:
        stack, grid, itemsize = job.stack, job.grid, job.itemsize if job.rotation is None else 2
        extents, forms, target_sizes = [stack[:2]], [], []
        for target in job.targets:
            (rows, columns), (down, across) = _in_memory(job, target.shape), _in_memory(job, target.strides)
            extents.append((rows, columns))
            forms += [
                target.content,
                down < across,
                _vector(rows, target.dtype.itemsize) if down < across else _vector(columns, itemsize),
            ]
            target_sizes.append(hidden((0 if stack.is_ragged else rows, columns)))
        scale_sizes = 0, 0, 0, 0
        if job.scales and len(job.scales.shape) == 2:
            scale_sizes = *_in_memory(job, job.scales.shape), *_in_memory(job, job.scales.strides)
            extents.append((scale_sizes[0] * block[0] % WHOLE, scale_sizes[1] * block[1] % WHOLE))
        tiling, sizes = _cover(job, itemsize, tile, block, map(max, *extents, (0, 0)), PROGRAMS)
        kinds = grid.rounding, grid.kind, grid.scaling, job.rule.kind, grid.clips_at > 0 > grid.unsigned
        draws_by_columns = stack.is_transposed and grid.rounding == STOCHASTIC
        settings = hidden(sizes), tuple(target_sizes), hidden(scale_sizes), job.rule, grid, job.scale_grid
        constants: Any = *tiling[:8], *kinds, draws_by_columns, *forms
        return Tiling(*constants), sizes.programs, settings


def _launch(kernel: Any, passes: list[tuple[Tiling, int, Any]]) -> Launch:
    tilings, programs, settings = zip(*passes, strict=True)
    registers = REGISTERS if all(tiling.vector > 1 for tiling in tilings) else None
    return Launch(kernel, sum(programs), settings, *(*tilings, None)[:2], num_warps=WARPS, maxnreg=registers)


@lru_cache(maxsize=4096)
def _launches(jobs: tuple[Job, ...]) -> tuple[list[_Passes], Launch | None, Launch]:
    passes = list(map(_Passes, jobs))
    firsts, seconds = [each.first for each in passes if each.first], [each.second for each in passes]
    return passes, _launch(measure_operands, firsts) if firsts else None, _launch(cast_operands, seconds)


def _stream_of(x: torch.Tensor) -> int:
    return triton.runtime.driver.active.get_current_stream(x.device.index) if x.is_cuda else 0


def _zero_amaxes(x: torch.Tensor, count: int) -> torch.Tensor:
    stream = _stream_of(x)
    if stream not in _zeros:
        _zeros[stream] = Zeros(torch.int32)
    return _zeros[stream].take(x.device, 1, count)


def cast(jobs: tuple[Job, ...], operands: list[Any]) -> None:
    """Does one job or two. Each operand is (x, targets, scales, inputs), as its job describes them."""
    passes, first, second = _launches(jobs)
    to_measure, to_cast = [], []
    for job, own, (x, targets, scales, inputs) in zip(jobs, passes, operands, strict=True):
        amaxes = _zero_amaxes(x, own.amaxes) if own.amaxes else None
        if own.first:
            rotated = None if job.rotation is None else torch.empty_like(x, dtype=torch.bfloat16)
            to_measure += [(x, amaxes, inputs.ends, job.rotation, rotated)]
            x = x if rotated is None else rotated
        keys, key = None, NO_KEY
        if inputs.keys is not None and inputs.ends is not None:
            keys = torch.from_numpy(inputs.keys).to(x.device, non_blocking=True)
        elif inputs.keys is not None:
            key = hidden(tuple(inputs.keys[0].tolist()))
        history = inputs.history or (None, None)
        to_cast += [(x, inputs.totals, scales, amaxes, inputs.ends, *history, keys, *key, *targets)]
    if first:
        first(*[*to_measure, ()][:2])
    second(*[*to_cast, ()][:2])
