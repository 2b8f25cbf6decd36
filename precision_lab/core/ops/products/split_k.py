"""Finds out from a real kernel's bits whether its library split K, and where."""

import math
from collections.abc import Callable
from contextlib import suppress

import torch

from ...common.errors import Unsupported
from ...hardware import GPU
from .contraction import Computed, round_output
from .tensor_core import can_run, final_scale, make_program, operands, sum_in_parts

CORNER = 8  # rows and columns of the result that are compared
MOST_PARTS = 32
TILES = 64, 128, 256  # a library's parts are whole tiles of K
# A kernel's order of scales can cost the last bits, if the split is still this many times nearer than none.
LAST_BITS, NEARER = 2.0**-22, 100

Model = Callable[[int | None], torch.Tensor]  # the emulated result for a `split_k`


def split_that_fits(got: torch.Tensor, model: Model, length: int) -> int | None:
    """Returns the `split_k` at which the model gives `got`, or None if the bits show no split."""
    unsplit = model(None)
    if (unsplit == got).double().mean() > 0.75 or not got.isfinite().all():
        return None
    lengths = {math.ceil(length / (n * tile)) * tile for n in range(2, MOST_PARTS + 1) for tile in TILES}
    best, least = None, (unsplit - got).abs().sum() / NEARER
    for split_k in sorted((n for n in lengths if n < length), reverse=True):
        with suppress(Unsupported):  # such parts would end within a block of scales, or between promotions
            errors = (model(split_k) - got).abs()
            if not errors.any():
                return split_k
            if errors.sum() < least and (errors <= LAST_BITS * got.abs()).all():
                best, least = split_k, errors.sum()
    return best


def _corner_model(computed: Computed, card: GPU, promote_every: int | None) -> Model:
    """Returns the model of a corner of the result. It runs on the CPU, with the whole operands' scales."""
    contraction = computed.contraction
    program = make_program(card, contraction.schemes, contraction.accumulate, promote_every)
    left, right = (x.mapped(lambda rows: rows[:CORNER].cpu()) for x in operands(contraction, program))
    scale, addend = (
        torch.as_tensor(default if x is None else x).expand(contraction.shape)[:CORNER, :CORNER].float().cpu()
        for x, default in ((final_scale(contraction, program), 1), (contraction.addend, 0))
    )

    def model(split_k: int | None) -> torch.Tensor:
        total = sum_in_parts(left, right, program, split_k or contraction.length)
        return round_output(total * scale + addend, contraction.out)

    return model


def split_of_real_kernel(computed: Computed, card: GPU, intervals: tuple[int | None, ...]) -> int | None:
    """Returns the `split_k` that the result shows on this card, under one of these intervals of promotion."""
    contraction = computed.contraction
    if len(contraction.shape) != 2:
        return None
    got = computed.output[:CORNER, :CORNER].float().cpu()
    usable = [n for n in intervals if can_run(card, contraction.schemes, contraction.accumulate, n)]
    models = [_corner_model(computed, card, every) for every in usable]
    if any(torch.equal(model(None), got) for model in models):
        return None
    return next(filter(None, (split_that_fits(got, model, contraction.length) for model in models)), None)
