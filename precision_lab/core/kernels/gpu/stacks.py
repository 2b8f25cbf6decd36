"""Where a program works in a stack of matrices, whose numbers of tokens only the GPU knows."""

import triton
import triton.language as tl

from .primitives import Lanes


def slots_for(matrices: int) -> int:
    """Returns how many ends a program reads at once. Stacks of any usual size share one compiled kernel."""
    return max(triton.next_power_of_2(matrices + 1), 256)


@triton.jit
def token_range(ends: Lanes, number: Lanes, matrices: Lanes, tokens: Lanes) -> Lanes:
    """Returns where a matrix's tokens start and stop. The tokens of no matrix count as one more.

    The range is within the tokens whatever `ends` holds, since checking that would wait for the GPU.
    """
    start = tl.load(ends + number - 1, (number > 0) & (number <= matrices), 0)
    stop = tl.where(number < matrices, tl.load(ends + number, number < matrices, 0), tokens)
    start = tl.minimum(tl.maximum(start, 0), tokens)
    return start, tl.minimum(tl.maximum(stop, start), tokens)


@triton.jit
def ragged_band(
    ends: Lanes, band: Lanes, matrices: Lanes, tokens: Lanes, height: tl.constexpr, slots: tl.constexpr
) -> Lanes:
    """Returns a band's matrix, where that matrix starts, its rows, and the band's first row within it.

    Matrix m has the bands from start // height + m on. That is enough for it, and at most one too many.
    """
    numbers = tl.arange(0, slots)
    starts, _ = token_range(ends, numbers, matrices, tokens)
    number = tl.sum(((starts // height + numbers <= band) & (numbers <= matrices)).to(tl.int32)) - 1
    start, stop = token_range(ends, number, matrices, tokens)
    return number, start, stop - start, tl.maximum(band - start // height - number, 0) * height
