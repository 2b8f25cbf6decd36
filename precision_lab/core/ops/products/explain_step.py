"""One step of a tensor core, term by term."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter

import numpy as np
import torch

from ... import kernels
from ...common.display import Displayed
from ...common.errors import require_integer
from ...kernels.maths import accumulation
from ..casts.explain import flat_index
from .contraction import Contraction
from .tensor_core import final_scale, make_program, operands, starting_sum


@dataclass(repr=False)
class StepExplanation(Displayed):
    """One step of a tensor core, with what each term loses.

    Numbers are as the instruction sees them, without the scales that are applied outside it.
    """

    first: int  # where along K the step starts
    terms: list[float]  # the running sum, then the exact products (or exact groups of them)
    unit: float  # every term is cut to a multiple of this
    kept: list[float]  # the terms after that cut
    result: float  # the new running sum

    @property
    def error(self) -> float:
        return self.result - sum(self.terms)

    def _title(self) -> str:
        return f"The step from K = {self.first}: terms are cut to multiples of 2^{math.log2(self.unit):.0f}"

    def _rows(self) -> Iterator[tuple[str, ...]]:
        yield "term", "exact", "kept", "lost"
        names = ["running sum", *map(str, range(1, len(self.terms)))]
        for name, exact, kept in zip(names, self.terms, self.kept, strict=True):
            yield name, f"{exact:.9g}", f"{kept:.9g}", f"{exact - kept:.3g}"
        yield "new sum", f"{sum(self.terms):.9g}", f"{self.result:.9g}", f"{-self.error:.3g}"


def explain_step(
    contraction: Contraction, shape: tuple[int, ...], index: int | tuple[int, ...], number: int
) -> StepExplanation:
    """Returns step `number` of the sum for the entry at `index`, found by repeating that step in NumPy."""
    if contraction.gpu is None or len(contraction.shape) != 2:
        raise ValueError("Only a product of two matrices with hardware= has steps to explain.")
    program = make_program(
        contraction.gpu, contraction.schemes, contraction.accumulate, contraction.promote_every
    )
    step, k = program.step, contraction.length
    row, column = divmod(flat_index(index, shape), contraction.shape[1])
    steps = -(-k // step.terms)
    number = require_integer("step", number, -steps, steps - 1) % steps
    first = number * step.terms
    operand_rows = list(zip(operands(contraction, program), (row, column), strict=True))

    # The running sum dates from the last promotion, or from the start of its part of K.
    interval = step.promote_every or contraction.split_k
    since = first - first % interval if interval else 0
    starting_sums = starting_sum(contraction, program, final_scale(contraction, program))
    total = starting_sums[row : row + 1, column : column + 1].clone()
    if interval:
        total.zero_()
    if since < first:
        rows = (x.mapped(itemgetter(slice(at, at + 1))) for x, at in operand_rows)
        left, right = (x.terms(since, first, step.scale_length).contiguous() for x in rows)
        total = kernels.tensor_core_product(left, right, total, step._replace(promote_every=0), program.grid)
    running = total.cpu().numpy()[0]

    products, powers = np.ones(step.terms), np.ones(step.terms)
    positions = torch.arange(first, first + step.terms)
    with np.errstate(all="ignore"):
        for x, at in operand_rows:
            clamped_positions = positions.clamp(max=k - 1)
            elements = x.elements[at].cpu()[clamped_positions].where(positions < k, 0).double().numpy()
            products = products * elements
            powers = powers * accumulation.operand_power(elements, x.lowest, x.highest)
            if step.scales_inside and x.scales is not None:
                scales = x.scales[at].cpu()[clamped_positions // step.scale_length].numpy()
                products, powers = products * scales, powers * accumulation.scale_power(scales, step)
        largest = np.fmax(accumulation.sum_power(running, step, program.grid), powers.max())
        per_unit = accumulation.per_unit(largest, step)
        terms = np.concatenate([running, products.reshape(-1, program.core.exact_group).sum(1)])
        units = np.trunc(terms * per_unit)
        result = accumulation.finish_step(units.sum(keepdims=True), per_unit, program.grid).astype(np.float32)
    return StepExplanation(
        first, terms.tolist(), 1 / per_unit.item(), (units / per_unit).tolist(), result.item()
    )
