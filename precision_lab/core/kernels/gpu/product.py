"""The kernel of a product of stored operands, for one matrix or a whole stack of experts.

It sums in float32: on the tensor cores for bfloat16, and with IEEE's rounding for float32.
"""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl

from .launching import Launch, hidden, in_vectors, revealed
from .primitives import Lanes
from .stacks import ragged_band, slots_for, token_range

# A tile's rows, columns and terms, by the bytes in an operand's number. Three fit in any card's 99 kB.
TILES = {2: (128, 128, 64), 4: (64, 64, 16)}
FEW_ROWS = 16  # the height of a tile where the matrices have about so few rows
BANDS_TOGETHER = tl.constexpr(8)  # programs that run together share these bands, which stay in the cache


@triton.jit
def _multiply(
    tensors: Lanes,
    numbers: Lanes,
    n: Lanes,
    k: Lanes,
    a_row_step: Lanes,
    a_term_step: Lanes,
    b_row_step: Lanes,
    b_term_step: Lanes,
    out_row_step: Lanes,
    out_column_step: Lanes,
    matrix_step: Lanes,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    row_vector: tl.constexpr,
    slots: tl.constexpr,
    is_k_ragged: tl.constexpr,
) -> None:
    """With `slots`, the rows are ragged and b is a stack. With `is_k_ragged`, the result is a stack."""
    out, a, a_scales, b, b_scales, addend, ends = tensors
    m, tokens, matrices, bands, addend_row_step, addend_column_step = [
        x.to(tl.int32) for x in revealed(numbers)
    ]
    together, program = BANDS_TOGETHER * tl.cdiv(n, width), tl.program_id(0)
    first_band, within = program // together * BANDS_TOGETHER, program % together
    side = tl.minimum(bands - first_band, BANDS_TOGETHER)
    band, left = first_band + within % side, within // side * width
    zero = tl.zeros((), tl.int32)
    number, start, rows, top, terms = zero, zero, in_vectors(m, row_vector), band * height, zero + k
    if is_k_ragged:
        number, top = band // tl.cdiv(m, height), band % tl.cdiv(m, height) * height
        first_term, last_term = token_range(ends, number, matrices, tokens)
        terms = last_term - first_term
        a, b = a + first_term.to(tl.int64) * a_term_step, b + first_term.to(tl.int64) * b_term_step
        out += number.to(tl.int64) * matrix_step
    elif slots:
        number, start, rows, top = ragged_band(ends, band, matrices, tokens, height, slots)
        terms = tl.where(number < matrices, k, 0)  # the rows of no expert become zero
        b += number.to(tl.int64) * matrix_step
    if top < rows:
        i, j = top + tl.arange(0, height)[:, None], left + tl.arange(0, width)[None, :]
        t = tl.arange(0, depth)
        a_tile = a + (start + i).to(tl.int64) * a_row_step + t[None, :] * a_term_step
        b_tile = b + j.to(tl.int64) * b_row_step + t[:, None] * b_term_step
        total = tl.zeros((height, width), tl.float32)
        for done in range(0, terms, depth):
            a_part = tl.load(a_tile, (i < rows) & (t[None, :] < terms - done), 0.0)
            b_part = tl.load(b_tile, (j < n) & (t[:, None] < terms - done), 0.0)
            total = tl.dot(a_part, b_part, total, input_precision="ieee")
            a_tile, b_tile = a_tile + depth * a_term_step, b_tile + depth * b_term_step
        if a_scales is not None:
            total *= tl.load(a_scales + number, terms > 0, 1.0)
        if b_scales is not None:
            total *= tl.load(b_scales + number, terms > 0, 1.0)
        inside = (i < rows) & (j < n)
        if addend is not None:
            offsets = i.to(tl.int64) * addend_row_step + j.to(tl.int64) * addend_column_step
            total += tl.load(addend + offsets, inside, 0.0).to(tl.float32)
        offsets = (start + i).to(tl.int64) * out_row_step + j.to(tl.int64) * out_column_step
        tl.store(out + offsets, total.to(out.dtype.element_ty), inside)


@lru_cache(maxsize=4096)
def _launch(shape: torch.Size, k: int, matrices: int, itemsize: int, *strides: Any) -> Launch:
    """Returns the launch for a result of this shape. `strides` are of a, b, the result and the addend."""
    (m, n), (height, width, depth), is_k_ragged = shape[-2:], TILES[itemsize], len(shape) == 3
    a, b, out, addend = strides
    if not is_k_ragged and m <= FEW_ROWS * max(matrices, 1):
        height = FEW_ROWS
    slots = slots_for(matrices) if matrices and not is_k_ragged else 0
    bands = triton.cdiv(m, height) * (matrices if is_k_ragged else 1) + (matrices + 1 if slots else 0)
    # A number of tokens is hidden, since it changes from call to call. The other sizes allow wide loads.
    numbers = hidden((m, k if is_k_ragged else m, matrices, bands, *addend))
    steps = *a, *b[-2:], *out[-2:], out[0] if is_k_ragged else b[0] if slots else 0
    form = height, width, depth, 8 if a[0] == 1 and m % 8 == 0 else 1, slots, is_k_ragged
    settings = numbers, n, 0 if is_k_ragged else k, *steps, *form
    warps = 8 if height > 64 else 4
    return Launch(_multiply, bands * triton.cdiv(n, width), *settings, num_warps=warps, num_stages=3)


def multiply(
    out: torch.Tensor,
    a: torch.Tensor,
    a_scales: torch.Tensor | None,
    b: torch.Tensor,
    b_scales: torch.Tensor | None,
    addend: torch.Tensor | None,
    ends: torch.Tensor | None,
) -> None:
    """Writes a @ bᵀ × a's scale × b's scale + addend to `out`, which rounds it once.

    With `ends`, either b is a stack and each of its matrices has some rows of a, or `out` is a stack and each
    of its matrices has some of K. Each matrix has its own scales.
    """
    addend_strides = (0, 0) if addend is None else addend.expand(out.shape).stride()
    sizes = out.shape, a.shape[1], 0 if ends is None else ends.shape[0], a.itemsize
    launch = _launch(*sizes, a.stride(), b.stride(), out.stride(), addend_strides)
    launch((out, a, a_scales, b, b_scales, addend, ends))
