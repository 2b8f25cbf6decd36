import triton
import triton.language as tl

from precision_lab.core.kernels.gpu.tiles import locate


@triton.jit(do_not_specialize=["last", "leading"])
def tile_ends(ends, last, leading, axes, shape: tl.constexpr):
    """The largest offset of one tile, and the largest place of a scale in another."""
    where = locate(last, axes, shape)
    tl.store(ends, tl.max(tl.where(where.inside, where.offset, 0)))
    where = locate(leading, axes, shape)
    tl.store(ends + 1, tl.max(tl.where(where.has_scale, where.scale, 0)))
