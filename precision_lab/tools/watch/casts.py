"""Casts that keep only their statistics, which stay on the tensor's device."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch

from precision_lab.core.backends.programs.cpu import CPUCast
from precision_lab.core.backends.programs.request import (
    dense_target,
    has_gpu_job,
    has_job,
    is_transposed,
    readable,
)
from precision_lab.core.formats import Format
from precision_lab.core.kernels import ScaleRule, drivers
from precision_lab.core.kernels.allocation import Zeros, empty_like
from precision_lab.core.kernels.jobs import ROW_SQUARES, TOTALS, CastInputs, Job, seed_keys
from precision_lab.core.kernels.maths.arithmetic import FLOAT
from precision_lab.core.ops.casts.custom import Custom
from precision_lab.core.ops.casts.delayed import Delayed, Quantizer
from precision_lab.core.ops.casts.quantize import Quantized
from precision_lab.core.ops.casts.scheme import Scheme
from precision_lab.core.ops.casts.user_function import Context
from precision_lab.core.ops.products.contraction import Factor


class Cast(NamedTuple):
    """How a recipe first casts a tensor, which its model holds in the format `held`."""

    recipe: str
    quantizer: Quantizer
    held: Format

    def has_job(self, x: torch.Tensor) -> bool:
        """Returns whether the kernels of a program can measure x. If not, it is quantised in full."""
        scheme = self.quantizer.scheme
        fits = has_gpu_job(scheme) if x.is_cuda else x.is_cpu and not scheme.chooses_scales_first
        is_delayed_integer = self.quantizer.has_state and scheme.grid.kind != FLOAT
        return fits and x.itemsize <= 4 and has_job(scheme, False) and not is_delayed_integer


def quantized(quantizer: Quantizer, x: torch.Tensor, encode_scale: float, layer: str | None) -> Quantized:
    """Returns x under the quantizer. A delayed scale of 0 is taken from x itself."""
    if isinstance(quantizer, Delayed):
        scheme, rule = quantizer.scaling_at(encode_scale, x)
    else:
        scheme, rule = quantizer.scheme, quantizer.rule
    factor = Factor(x, scheme, rule, 0 if scheme.rounding == "stochastic" else None, context=Context(layer))
    may_draw = isinstance(scheme, Custom) or callable(scheme.scale)
    with torch.random.fork_rng([x.device] if x.is_cuda else [], enabled=may_draw):
        return factor.quantized


def row_squares(x: torch.Tensor, errors: torch.Tensor) -> torch.Tensor:
    """Returns the squares of each row's values and of its errors, in a unit of the row's own.

    The errors are overwritten.
    """
    largest = torch.maximum(x.amax(1, keepdim=True), -x.amin(1, keepdim=True)).float()
    largest.clamp_(min=torch.finfo().tiny)  # tiny squares would be 0
    error_norms = torch.linalg.vector_norm(errors.div_(largest), dim=1)
    norms = torch.linalg.vector_norm(torch.div(x, largest, out=errors), dim=1)
    return torch.stack([norms, error_norms], 1).square_()


@lru_cache(maxsize=1 << 12)  # each number of tokens has its own
def _prepared(
    scheme: Scheme, rule: ScaleRule, form: tuple[Any, ...], experts: int, has_rows: bool, has_history: bool
) -> tuple[CPUCast, Job, Any]:
    """Returns the CPU's cast, the GPU's job and the random keys for this shape, strides and dtype."""
    x, matrices = torch.empty_strided(*form[:2], dtype=form[2], device="meta"), experts or 1
    cast = CPUCast(Factor(x, scheme, rule), 0 if experts and has_rows else None, matrices)
    targets = (dense_target((len(x), 2), False, torch.float64, ROW_SQUARES),) if has_rows else ()
    keys = seed_keys([0] * matrices) if scheme.rounding == "stochastic" else None
    return cast, cast.job._replace(targets=targets, has_history=has_history), keys


def measure(
    quantizer: Quantizer,
    x: torch.Tensor,
    ends: torch.Tensor | None,
    history: Any,
    has_history: bool,
    squares: torch.Tensor | None,
    zeros: Zeros,
) -> torch.Tensor:
    """Returns a kernel's row for each matrix of x, after filling `squares` with what `row_squares` gives.

    `ends` and `history` are as in `CastInputs`. A GPU writes no values, and a CPU only those for `squares`.
    """
    x, experts = readable(x, squares is None and is_transposed(x, None)), 0 if ends is None else len(ends)
    form, has_rows = (x.shape, x.stride(), x.dtype), squares is not None
    cast, job, keys = _prepared(quantizer.scheme, quantizer.rule, form, experts, has_rows, has_history)
    inputs = CastInputs(zeros.take(x.device, experts or 1, TOTALS), ends, keys, history)
    if x.is_cuda:
        drivers.load("gpu.operands").cast((job,), [(x, [] if squares is None else [squares], None, inputs)])
    elif squares is None:
        cast.quantize(cast.source(x, inputs), 0, inputs)
    else:
        values = empty_like(x, torch.float32)
        cast.quantize(cast.source(x, inputs), values.data_ptr(), inputs)
        squares.copy_(row_squares(x, values.sub_(x)))
    return inputs.totals
