"""A product on a GPU: one launch that casts both operands as the kernel reads them, and then that kernel."""

from collections.abc import Callable
from operator import call
from typing import Any, NamedTuple

import torch

from ...formats import FP32
from ...kernels import drivers
from ...kernels.allocation import allocator
from ...kernels.jobs import CastInputs, Job, Target
from ..device import result_dtype
from .request import Request, job_for, readable

Stored = tuple[torch.Tensor, Any]  # an operand as a kernel reads it, and its scales or None


class Form(NamedTuple):
    """What a kernel reads of an operand. With no `data` it reads the operand, which is only measured."""

    data: Target | None
    scales: Target | None = None


class MatrixKernel(NamedTuple):
    """A kernel that multiplies two operands of these forms, and the backend that it belongs to."""

    backend: str
    description: str
    forms: tuple[Form, Form]
    # It takes both `Stored` operands, the addend and the experts' ends.
    multiply: Callable[[Stored, Stored, Any, Any], torch.Tensor]
    adds: bool = False  # whether it adds the addend. If not, it gives float32 when there is one.
    pads_to: int = 0  # where it needs K along memory, the multiple that both sides are padded to


def padded_target(shape: tuple[int, ...], multiple: int, dtype: torch.dtype, content: int) -> Target:
    rows, columns = (side + -side % multiple for side in shape)
    return Target((rows, columns), (columns, 1), dtype, content)


def _transposed(target: Target) -> Target:
    return target._replace(shape=target.shape[::-1], strides=target.strides[::-1])


class GPUProgram:
    """A `Program` that never waits for the GPU."""

    left_form: object = None
    kept_form: object = None

    def __init__(self, request: Request, kernel: MatrixKernel, why_emulated: str = "") -> None:
        contraction, self._kernel = request.contraction, kernel
        self.backend, self.why_emulated = kernel.backend, why_emulated
        self.kernel = f"{kernel.description}, because {why_emulated}" if why_emulated else kernel.description
        jobs = []
        for factor, ragged, form in zip(contraction.factors, request.ragged, kernel.forms, strict=True):
            job = job_for(
                factor.tensor, factor.scheme, factor.rule, ragged, request.experts or 1, request.has_history
            )
            jobs.append(job._replace(targets=(form.data,) if form.data else (), scales=form.scales))
        self._converts = [
            readable(factor.tensor, job.stack.is_transposed) is not factor.tensor
            for factor, job in zip(contraction.factors, jobs, strict=True)
        ]
        self._jobs = self._with_transpose_kept(jobs[0], request), jobs[1]
        self._new_targets = [
            [allocator(contraction.device, *target[:3]) for target in job.targets] for job in self._jobs
        ]
        self._new_scales = [
            job.scales and allocator(contraction.device, *job.scales[:3]) for job in self._jobs
        ]
        self._rounded = result_dtype(contraction)
        self._dtype, self._out = request.dtype, None if contraction.out == FP32 else contraction.out.dtype

    def _with_transpose_kept(self, job: Job, request: Request) -> Job:
        """Returns the left operand's job, which writes both orientations from one read where that serves."""
        scheme, (data, scales) = request.contraction.left.scheme, self._kernel.forms[0]
        if not scheme.commutes_with_transpose or (scheme.block and self._kernel.pads_to):
            return job
        self.left_form = scheme, job.rule, self._kernel.pads_to, data and data[2:], scales
        if not self._kernel.pads_to:
            self.kept_form = self.left_form
        elif request.keeps_left and data:
            self.kept_form = self.left_form
            transpose = padded_target(data.shape[::-1], self._kernel.pads_to, *data[2:])
            return job._replace(targets=(data, _transposed(transpose)))
        return job

    def operands(
        self, left: torch.Tensor, right: torch.Tensor, inputs: tuple[CastInputs, CastInputs], kept: Any = None
    ) -> tuple[Stored, Stored, Stored]:
        """Returns both operands as the kernel reads them, and what can be kept of the left one."""
        first, operands = 0 if kept is None else 1, []
        for side in range(first, 2):
            x, job = right if side else left, self._jobs[side]
            source = readable(x, job.stack.is_transposed) if self._converts[side] else x
            targets, new_scales = list(map(call, self._new_targets[side])), self._new_scales[side]
            operands += [(source, targets, new_scales and new_scales(), inputs[side])]
        drivers.load("gpu.operands").cast(self._jobs[first:], operands)
        _, targets, scales, _ = operands[-1]
        b = targets[0] if targets else right, scales
        if kept is not None:
            return (kept[0].mT, kept[1]), b, kept
        _, targets, scales, _ = operands[0]
        return (targets[0] if targets else left, scales), b, (targets[-1] if targets else left, scales)

    def product(self, a: Stored, b: Stored, addend: Any = None, ends: Any = None) -> torch.Tensor:
        total = self._kernel.multiply(a, b, addend, ends)
        if addend is not None and not self._kernel.adds:
            total = torch.add(total, addend, out=torch.empty_like(total, dtype=self._rounded))
        if self._out and total.dtype is not self._out:
            total = total.to(self._out)
        return total if total.dtype is self._dtype else total.to(self._dtype)

    def __call__(
        self,
        left: torch.Tensor,
        right: torch.Tensor,
        addend: torch.Tensor | None,
        inputs: tuple[CastInputs, CastInputs],
        kept: Any = None,
        weights: Any = None,
    ) -> tuple[torch.Tensor, Any]:
        a, b, kept = self.operands(left, right, inputs, kept)
        return self.product(a, b, addend, inputs[1].ends), kept
