"""Where a repair's products run. Short sums on two cards can agree to the bit, so only the calls can say."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

from precision_lab.core.backends import gemm
from precision_lab.core.common.display import percent
from precision_lab.core.formats import Format
from precision_lab.core.hardware import GPU, GPUS
from precision_lab.core.ops.attention import attention as attention_op
from precision_lab.core.ops.attention.arguments import AttentionArguments
from precision_lab.core.ops.attention.settings import Attention
from precision_lab.core.ops.products.contraction import Contraction
from .checking import NotYet


class Work(NamedTuple):
    """One call of `gemm` or `attention`."""

    gpu: GPU | None
    formats: list[Format]
    multiplications: int
    run: int  # the most terms that it adds with no promotion


def _of_gemm(product: Contraction) -> Work:
    return Work(
        product.gpu,
        [scheme.format for scheme in product.schemes],
        math.prod(product.shape) * product.length,
        min(product.promote_every or product.split_k or product.length, product.length),
    )


def _of_attention(arguments: AttentionArguments, attention: Attention, gpu: GPU | None) -> Work:
    bands = arguments.bands(attention.tile)
    keys = max((band.keys.stop - band.keys.start for band in bands), default=0)  # the most that a band sees
    programs = attention.core_programs(gpu)
    block_scale_interval = programs.output.step.promote_every if programs else 0
    return Work(
        gpu,
        [cast.scheme.format for cast in (attention.q, attention.k, attention.v, attention.p)],
        math.prod(arguments.q.shape[:-1]) * keys * (arguments.k.shape[-1] + arguments.v.shape[-1]),
        min(attention.promote_every or block_scale_interval or keys, keys),
    )


@contextmanager
def watched_work() -> Iterator[list[Work]]:
    """Records the calls of `gemm` and `attention` in the block. The list is filled when the block ends."""
    work: list[Work] = []
    with (
        mock.patch.object(gemm, "contract", wraps=gemm.contract) as gemms,
        mock.patch.object(attention_op, "AttentionResult", wraps=attention_op.AttentionResult) as attentions,
    ):
        yield work
    work.extend(_of_gemm(call.args[0]) for call in gemms.call_args_list)
    work.extend(_of_attention(*call.args[:3]) for call in attentions.call_args_list)


def require_h100_fp8(work: list[Work], multiplications: int, call: str, if_some_are_missing: str) -> None:
    """Raises `NotYet` unless the work has this many multiplications, all on the H100's FP8 cores.

    `call` names the function that the lesson uses. `if_some_are_missing` is the hint for too few of them.
    """
    for item in work:
        if item.gpu != GPUS["h100"]:
            where = f"on the tensor cores of {item.gpu}" if item.gpu else "on no GPU's tensor cores"
            raise NotYet(f'It multiplies {where}. Keep hardware="h100".')
        if other := [format for format in item.formats if format.bits != 8]:
            raise NotYet(f'It multiplies in {other[0]}, and not on the FP8 cores. Keep inputs="fp8".')
    done = sum(item.multiplications for item in work)
    if not done:
        raise NotYet(
            "None of its products runs on the H100's FP8 cores.",
            f'Each one must come from {call}(..., inputs="fp8", hardware="h100").',
        )
    if done < multiplications:
        raise NotYet(
            f"Only {percent(done / multiplications)} of its products run on the H100's FP8 cores.",
            if_some_are_missing,
        )
