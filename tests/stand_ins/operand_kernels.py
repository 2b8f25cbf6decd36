"""The Triton kernels of a program, a matrix at a time on the CPU. They are also those kernels' oracle."""

from itertools import pairwise

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from precision_lab.core.kernels import jobs
from precision_lab.core.kernels.cpu.quantize import quantize
from precision_lab.core.kernels.layout import BlockScales, Layout
from precision_lab.core.kernels.maths import arithmetic


def _token_ranges(ends):
    return [slice(*pair) for pair in pairwise([0, *ends.tolist()])]


def _matrices(stack, x, ends):
    """The part of x, as it lies in memory, that each matrix has, or None for one with no tokens."""
    stored = x.mT if stack.is_transposed else x
    if ends is None:
        return [stored]
    ranges = _token_ranges(ends)
    parts = [stored[rows] for rows in ranges] if stack.is_ragged else list(stored)
    return [part if rows.stop > rows.start else None for part, rows in zip(parts, ranges, strict=True)]


def _rotated(matrix, rotation):
    result, whole = matrix.float().clone(), len(matrix) // 16 * 16
    runs = result[:whole].view(-1, 16, matrix.shape[1])
    runs.copy_(sum(rotation[k, :, None] * runs[:, k, None] for k in range(16)))
    return result.bfloat16()


def _quantized(job, matrix, key, history):
    """Values, elements, decode scales for each value and for each block, the second level, and the totals."""
    (rows, columns), rule, stack = matrix.shape, job.rule, job.stack
    if history:
        rule = arithmetic.ScaleRule(arithmetic.FIXED, float(np.float32(1) / np.float32(history)), history)
    sides = zip((stack.block_rows, stack.block_columns), matrix.shape, strict=True)
    height, width = (length if side == -1 else min(side, length) for side, length in sides)
    values, elements = torch.empty(2, rows, columns)
    decodes = torch.empty(-(-rows // height), -(-columns // width))
    layout = Layout(rows, columns, *((1, rows) if stack.is_transposed else (columns, 1)))
    settings = layout, (height, width), rule, job.grid, job.scale_grid, key
    totals = quantize(matrix.contiguous(), values, elements, BlockScales(decodes), *settings)
    outer = float(arithmetic.outer_scale(np.array(totals[-1], np.float32), rule, job.grid))
    each = decodes.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]
    return values, elements, each, decodes, outer, totals


def cast(all_jobs, operands):
    for job, (x, targets, scales, inputs) in zip(all_jobs, operands, strict=True):
        stack = job.stack
        is_one_block = stack.block_rows == stack.block_columns == -1
        assert (x.mT if stack.is_transposed else x).is_contiguous() and x.dtype in (
            torch.float32,
            torch.bfloat16,
        )
        for form, target in zip(job.targets, targets, strict=True):
            if form.content != jobs.ROW_SQUARES:  # only padding is promised to be zero
                target.fill_(0 if target.shape != x.shape else torch.nan)
        for number, matrix in enumerate(_matrices(stack, x, inputs.ends)):
            if matrix is None:
                continue
            matrix = matrix if job.rotation is None else _rotated(matrix, job.rotation)
            key = (0, 0) if inputs.keys is None else tuple(inputs.keys[number].tolist())
            history = inputs.history and inputs.history[0][inputs.history[1][number]].item()
            values, elements, each, decodes, outer, totals = _quantized(job, matrix, key, history)
            inputs.totals[number] = torch.tensor([*totals, decodes.max()])
            unscaled = elements if is_one_block else elements * each
            for form, target in zip(job.targets, targets, strict=True):
                if form.content == jobs.ROW_SQUARES:
                    squares = torch.stack([matrix.float(), values - matrix], 1).double().square().sum(2)
                    _matrices(stack, target, inputs.ends)[number].add_(squares)
                    continue
                data = {jobs.VALUES: values, jobs.ELEMENTS: elements, jobs.UNSCALED: unscaled}[form.content]
                _matrices(stack, target, inputs.ends)[number][: len(data), : data.shape[1]] = data
            if scales is not None and scales.dim() == 1:
                scales[number] = decodes.item() * outer if is_one_block else outer
            elif scales is not None:
                (scales.fill_(1).T if stack.is_transposed else scales.fill_(1))[
                    : len(decodes), : decodes.shape[1]
                ] = decodes


def multiply(out, a, a_scales, b, b_scales, addend, ends):
    assert a.dtype == b.dtype and a.dtype in (torch.float32, torch.bfloat16)
    if ends is None:
        parts = [(out, a, b)]
    elif out.dim() == 3:
        parts = [(matrix, a[:, k], b[:, k]) for matrix, k in zip(out, _token_ranges(ends), strict=True)]
    else:
        parts = [(out[rows], a[rows], matrix) for matrix, rows in zip(b, _token_ranges(ends), strict=True)]
    out.zero_()
    for number, (result, left, right) in enumerate(parts):
        if left.numel():
            total = (left.double() @ right.double().T).float()
            for scales in a_scales, b_scales:
                total = total if scales is None else total * scales[number]
            result.copy_(total if addend is None else total + addend.float())


class Driver:
    """Takes the place of the drivers "gpu.operands" and "gpu.product", and lists their calls."""

    NAMES = "gpu.operands", "gpu.product"

    def __init__(self):
        self.launches = []

    def cast(self, all_jobs, operands):
        self.launches.append("cast")
        with _disable_current_modes():
            cast(all_jobs, operands)

    def multiply(self, out, a, *rest):
        self.launches.append(f"multiply {a.dtype}")
        with _disable_current_modes():
            multiply(out, a, *rest)
