"""Chooses between the emulation and real kernels for a contraction."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial

import torch

from ..common.errors import Unsupported
from ..formats import FP32
from ..kernels.jobs import TOTALS, CastInputs, seed_keys
from ..ops.casts.cast import is_audited
from ..ops.products.contraction import Computed, Contraction, require_no_function
from . import device
from .emulated import emulated_product
from .programs.choice import Program, program_for
from .programs.gpu import GPUProgram
from .programs.request import Request
from .te.product import te_product
from .torch_cuda.product import missing_kernel, torch_product

BACKENDS = ("auto", "emulated", "torch", "te")
KEPT_PROGRAMS = 256


def refusal(backend: str, reason: Unsupported) -> Unsupported:
    return Unsupported(f"backend={backend!r} cannot run this: {reason}. backend='emulated' runs anywhere.")


_programs: dict[Hashable, Program | None] = {}


def _program_of(contraction: Contraction, backend: str) -> Program | None:
    """Returns the contraction's program on a card. The latest ones are kept, so each is chosen only once."""
    operands = (
        (x.scheme, x.rule, x.tensor.shape, x.tensor.stride(), x.tensor.dtype) for x in contraction.factors
    )
    card = contraction.device, torch.cuda.get_device_capability(contraction.device), torch.version.cuda
    sums = contraction.accumulate, contraction.out, contraction.stored_as, contraction.split_accumulator
    key = *operands, *card, *sums, contraction.addend is None, backend
    if (program := _programs.get(key)) is None:
        if len(_programs) > KEPT_PROGRAMS:
            _programs.clear()
        request = Request(contraction, device.result_dtype(contraction))
        program = _programs[key] = program_for(request, backend)
    return program


def _by_program(contraction: Contraction, backend: str, keep_factors: bool) -> Computed | None:
    """Returns the product from a program, or None. The factors' `quantized` are computed only if read."""
    if is_audited() or not isinstance(program := _program_of(contraction, backend), GPUProgram):
        return None
    if keep_factors and program.backend == "emulated":
        contraction = contraction.copied()
    left, right = contraction.factors
    totals = left.tensor.new_empty(2, 1, TOTALS, dtype=torch.float64)  # which nothing reads
    first, second = (
        CastInputs(rows, keys=None if factor.seed is None else seed_keys([factor.seed]))
        for rows, factor in zip(totals, contraction.factors, strict=True)
    )
    a, b, _ = program.operands(left.tensor, right.tensor, (first, second))
    try:
        output = program.product(a, b, contraction.addend)
    except RuntimeError as error:
        if not missing_kernel(error):
            raise
        return None

    def accumulator() -> torch.Tensor:
        unrounded = replace(contraction, out=FP32, stored_as=torch.float32)
        return output if output.dtype == torch.float32 else contract(unrounded, backend).output

    rerun = partial(program.product, a, b, contraction.addend)
    return Computed(
        program.backend, program.kernel, contraction, output, accumulator, rerun, program.why_emulated
    )


def contract(contraction: Contraction, backend: str, keep_factors: bool = False) -> Computed:
    """Returns the product from a backend. It takes any contraction, on any device.

    With `keep_factors`, the result will be measured later. The factors are then copied, unless that would
    slow a real kernel and a change to them can be noticed.
    """
    if contraction.gpu:
        require_no_function(contraction.schemes, contraction.gpu)
    on_card = contraction.gpu is None and device.on_cuda(contraction.left.tensor)
    if backend == "emulated" or (backend == "auto" and (contraction.split_k or not on_card)):
        return emulated_product(contraction, keep_factors)
    if contraction.split_k:
        raise refusal(backend, Unsupported("its library chooses where to split K, which `split_k` reports"))
    if keep_factors and any(factor.tensor.is_inference() for factor in contraction.factors):
        contraction = contraction.copied()  # inference tensors keep no record of being changed
    if on_card and backend != "te" and (computed := _by_program(contraction, backend, keep_factors)):
        return computed
    try:
        require_no_function(contraction.schemes, "a real kernel")
        return te_product(contraction) if backend == "te" else torch_product(contraction)
    except Unsupported as reason:
        if backend != "auto":
            raise refusal(backend, reason) from None
        why = str(reason)
    in_bfloat16 = device.multiplies_in_bfloat16(contraction) and contraction.length > 0
    computed = emulated_product(contraction, keep_factors, in_bfloat16)
    return computed._replace(kernel=f"{computed.kernel}, because {why}", why_emulated=why)
