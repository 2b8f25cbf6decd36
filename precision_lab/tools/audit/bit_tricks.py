"""Recognises rounding that is written by hand, as operations on a float's bits."""

from dataclasses import replace

import torch

from precision_lab.core.formats import Format, get_format
from . import aten
from .precision import of_format
from .tape import Op, Ref, Storage, upstream


def as_rounding(
    integers: Storage, target: Ref, values: torch.Tensor, bits_of: dict[Storage, Ref]
) -> tuple[Op, Storage] | None:
    """Returns a rounding op that stands for the bit operations, and the bits that they started from.

    `integers` are being viewed as the floats `target`, which hold `values`. They are a rounding if the values
    end in zero bits, and each is within one such step of the float before. Otherwise this returns None.
    """
    steps = upstream(filter(None, [integers.writer]), 8)
    sources = {ref.storage for op in steps for ref in op.reads if ref.storage in bits_of}
    if len(sources) != 1 or values.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return None
    (bits,) = sources
    source = bits_of[bits]
    is_alike = (source.dtype, source.shape) == (target.dtype, target.shape)
    if bits.initial is None or not is_alike or not len(values):
        return None
    before = bits.initial.view(source.dtype).double()
    format, new_bits = get_format(values.dtype), values.view(bits.dtype)
    zero_bits = 0
    while zero_bits < format.mantissa_bits and not (new_bits & (1 << zero_bits)).any():
        zero_bits += 1
    ratios = (values.double() / before).where(before.isfinite() & (before.abs() >= format.min_normal), 1)
    kept = Format(format.exponent_bits, format.mantissa_bits - zero_bits)
    if not 0 < zero_bits < format.mantissa_bits or not (ratios - 1).abs().max() <= kept.eps:
        return None
    # A replay repeats the real run's relative errors, and so their bias, whatever the trick was.
    last = next((op for op in steps if op.base in aten.BITWISE), next(iter(steps)))
    op = replace(
        last, function=ratios.mul, args=[source], kwargs={}, reads=[source], writes=[], outputs=[target]
    )
    op.samples, op.users, op.saved = [], [], None
    op.precision, op.only_rounds = of_format(kept), True
    op.stochastic = any(step.base in aten.RANDOM_BITS for step in steps)
    return op, bits
