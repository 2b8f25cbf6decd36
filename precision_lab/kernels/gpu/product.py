"""The kernel of a product of stored operands, for one matrix or a whole stack of experts.

It sums in float32: on the tensor cores for bfloat16, and with IEEE's rounding for float32.
"""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl

from .launching import Launch, hidden, revealed
from .primitives import Lanes
from .stacks import ragged_band, slots_for, token_range

# A tile's rows, columns and terms, by the bytes in an operand's number. Three of them fit any card's 99 kB.
TILES = {2: (128, 128, 64), 4: (64, 64, 16)}
FEW_ROWS = 16  # the height of a tile where the matrices have about so few rows
BANDS_TOGETHER = tl.constexpr(
    8
)  # programs that run together share these bands' rows, which stay in the cache


@triton.jit
def _multiply(
    tensors: Lanes,
    numbers: Lanes,
    n: Lanes,
    k: Lanes,
    a_steps: Lanes,
    b_steps: Lanes,
    out_steps: Lanes,
    tile: tl.constexpr,
    slots: tl.constexpr,
    m: Lanes,
) -> None:
    """Each `steps` is between matrices, rows and columns. With `m`, K is ragged, and with `slots` the rows are."""
    out, a, a_scales, b, b_scales, addend, ends = tensors
    tokens, matrices, bands, addend_row_step, addend_column_step = [x.to(tl.int32) for x in revealed(numbers)]
    across, program = tl.cdiv(n, tile[1]), tl.program_id(0)
    first_band = program // (BANDS_TOGETHER * across) * BANDS_TOGETHER
    together, within = tl.minimum(bands - first_band, BANDS_TOGETHER), program % (BANDS_TOGETHER * across)
    band, left = first_band + within % together, within // together * tile[1]
    if m is not None:
        number, start, rows, top = band // tl.cdiv(m, tile[0]), 0, m, band % tl.cdiv(m, tile[0]) * tile[0]
        first_term, last_term = token_range(ends, number, matrices, tokens)
        terms = last_term - first_term
        a, b = a + first_term.to(tl.int64) * a_steps[2], b + first_term.to(tl.int64) * b_steps[2]
        out += number.to(tl.int64) * out_steps[0]
    elif slots:
        number, start, rows, top = ragged_band(ends, band, matrices, tokens, tile[0], slots)
        terms = tl.where(number < matrices, k, 0)  # the rows of no expert become zero
        b += number.to(tl.int64) * b_steps[0]
    else:
        number, start, rows, top, terms = 0, 0, tokens, band * tile[0], k
    if top < rows:
        i, j, t = (
            top + tl.arange(0, tile[0])[:, None],
            left + tl.arange(0, tile[1])[None, :],
            tl.arange(0, tile[2]),
        )
        a_tile = a + (start + i).to(tl.int64) * a_steps[1] + t[None, :] * a_steps[2]
        b_tile = b + j.to(tl.int64) * b_steps[1] + t[:, None] * b_steps[2]
        total = tl.zeros((tile[0], tile[1]), tl.float32)
        for done in range(0, terms, tile[2]):
            a_part = tl.load(a_tile, (i < rows) & (t[None, :] < terms - done), 0.0)
            b_part = tl.load(b_tile, (j < n) & (t[:, None] < terms - done), 0.0)
            total = tl.dot(a_part, b_part, total, input_precision="ieee")
            a_tile, b_tile = a_tile + tile[2] * a_steps[2], b_tile + tile[2] * b_steps[2]
        if a_scales is not None:
            total *= tl.load(a_scales + number, terms > 0, 1.0)
        if b_scales is not None:
            total *= tl.load(b_scales + number, terms > 0, 1.0)
        inside = (i < rows) & (j < n)
        if addend is not None:
            offsets = i.to(tl.int64) * addend_row_step + j * addend_column_step
            total += tl.load(addend + offsets, inside, 0.0).to(tl.float32)
        offsets = (start + i).to(tl.int64) * out_steps[1] + j.to(tl.int64) * out_steps[2]
        tl.store(out + offsets, total.to(out.dtype.element_ty), inside)


@lru_cache(maxsize=1024)
def _launch(shape: torch.Size, k: int, matrices: int, itemsize: int, *steps: Any) -> Launch:
    """Returns the launch for a result of this shape. `steps` are the strides of a, b, the result and the addend."""
    (m, n), (height, width, terms), is_k_ragged = shape[-2:], TILES[itemsize], len(shape) == 3
    if not is_k_ragged and m <= FEW_ROWS * max(matrices, 1):
        height = FEW_ROWS
    bands = triton.cdiv(m, height) * matrices if is_k_ragged else triton.cdiv(m, height)
    slots = slots_for(matrices) if matrices and not is_k_ragged else 0
    bands += matrices + 1 if slots else 0
    numbers = hidden((k if is_k_ragged else m, matrices, bands, *steps[3]))
    strides = ((0, *own)[-3:] for own in steps[:3])
    # The number of tokens is hidden, since it changes from call to call. The other sizes allow wide loads.
    settings = (
        numbers,
        n,
        0 if is_k_ragged else k,
        *strides,
        (height, width, terms),
        slots,
        m if is_k_ragged else None,
    )
    return Launch(
        _multiply, bands * triton.cdiv(n, width), *settings, num_warps=8 if height > 64 else 4, num_stages=3
    )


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

    With `ends`, either b is a stack and each of its matrices has some rows of a, or `out` is a stack and each of
    its matrices has some of K. Each matrix has its own scales.
    """
    addend_steps = (0, 0) if addend is None else addend.expand(out.shape).stride()
    sizes = out.shape, a.shape[1], 0 if ends is None else len(ends), a.itemsize
    _launch(*sizes, a.stride(), b.stride(), out.stride(), addend_steps)(
        (out, a, a_scales, b, b_scales, addend, ends)
    )
