"""Plain forms of the matrix products that take only narrow operands: scaled, grouped and mixed ones."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from .wide_form import Form, refuse

_BLOCKS = {
    ScalingType.BlockWise1x16.value: (1, 16),
    ScalingType.BlockWise1x32.value: (1, 32),
    ScalingType.BlockWise1x128.value: (1, 128),
    ScalingType.BlockWise128x128.value: (128, 128),
}


def _blocks_in(size: int, block: int) -> int:
    return -(-size // block)


def _times_blocks(x: Tensor, scale: Tensor, block: tuple[int, int]) -> Tensor:
    """Returns x with each block times its entry of `scale`, which may end in padding."""
    for_each_entry = scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return x * for_each_entry[: x.shape[0], : x.shape[1]]


def _tiles(x: Tensor, width: int) -> tuple[int, int]:
    """Returns the number of tiles down and across. cuBLAS stores scales in tiles of 128 rows and 4 blocks."""
    return _blocks_in(x.shape[0], 128), _blocks_in(x.shape[1], 4 * width)


def _unswizzled(scale: Tensor, tiles: tuple[int, int]) -> Tensor:
    """Returns the scales by row and block. In a stored tile, row 32 i + j and block k are at [j, i, k]."""
    return scale.reshape(*tiles, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(128 * tiles[0], 4 * tiles[1])


def _scaled_by_recipe(x: Tensor, scales: list[Tensor], recipes: list[int], swizzles: list[int]) -> Tensor:
    """Returns x, which is (rows, contraction), times each level of its scales."""
    refuse(packed_operands=not x.is_floating_point())
    for level, (scale, recipe) in enumerate(zip(scales, recipes, strict=True)):
        if recipe in (ScalingType.TensorWise.value, ScalingType.RowWise.value):
            x = x * scale.reshape(-1, 1)
            continue
        refuse(this_recipe=recipe not in _BLOCKS)
        height, width = _BLOCKS[recipe]
        if level < len(swizzles) and swizzles[level] != SwizzleType.NO_SWIZZLE.value:
            refuse(this_swizzle=swizzles[level] != SwizzleType.SWIZZLE_32_4_4.value)
            scale = _unswizzled(scale, _tiles(x, width))
        else:
            scale = scale.T if height > 1 else scale  # the scales of square blocks have the contraction first
            refuse(this_layout=scale.dim() != 2 or len(scale) != _blocks_in(len(x), height))
        x = _times_blocks(x, scale, (height, width))
    return x


def _scaled_by_shape(x: Tensor, scale: Tensor, transposed: bool = False) -> Tensor:
    """Returns x, which is (rows, contraction), times scales whose recipe is told from their shape."""
    refuse(packed_operands=not x.is_floating_point())
    if scale.numel() == 1:
        return x * scale.reshape(())
    tiles = _tiles(x, 32)
    if scale.numel() == 512 * tiles[0] * tiles[1]:
        refuse(this_layout=bool(torch.version.hip) or x.is_xpu)
        return _times_blocks(x, _unswizzled(scale, tiles), (1, 32))
    scale = scale.t() if transposed else scale
    for block in (1, x.shape[1]), (1, 128), (128, 128):
        if scale.shape == tuple(map(_blocks_in, x.shape, block)):
            return _times_blocks(x, scale, block)
    raise NotImplementedError(f"No recipe has scales of shape {tuple(scale.shape)} for {tuple(x.shape)}.")


def _plus(product: Tensor, bias: Tensor | None) -> Tensor:
    return product if bias is None else product + bias


def _scaled_mm(
    self: Tensor, mat2: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Any, scale_result: Any, **_: Any
) -> Tensor:
    refuse(scale_result=scale_result is not None and bool(scale_result != 1))  # devices differ on its meaning
    return _plus(_scaled_by_shape(self, scale_a) @ _scaled_by_shape(mat2.T, scale_b, transposed=True).T, bias)


def _refuse_other_contractions(dims: list[int]) -> None:
    refuse(contraction_dim=list(dims) not in ([], [1, 0], [-1, -2]))


def _scaled_mm_v2(
    self: Tensor, mat2: Tensor, bias: Any, contraction_dim: list[int], **scaling: Any
) -> Tensor:
    _refuse_other_contractions(contraction_dim)
    a, b = (
        _scaled_by_recipe(x, *(scaling[f"{name}_{side}"] for name in ("scale", "recipe", "swizzle")))
        for x, side in ((self, "a"), (mat2.T, "b"))
    )
    return _plus(a @ b.T, bias)


def _grouped_mm(self: Tensor, mat2: Tensor, offs: Tensor | None, bias: Any = None, **_: Any) -> Tensor:
    """Returns the product of each group that `offs` marks out.

    Results after the last group are zero here, and unset in torch.
    """
    refuse(bias=bias)
    if offs is None:
        return self @ mat2
    groups = [slice(*ends) for ends in pairwise([0, *offs.tolist()])]
    if self.dim() == mat2.dim():
        return torch.stack([self[:, group] @ mat2[group] for group in groups])
    product = self.new_zeros(self.shape[-2], mat2.shape[-1])
    for index, group in enumerate(groups):
        if self.dim() == 2:
            product[group] = self[group] @ mat2[index]
        else:
            product[:, group] = self[index] @ mat2[:, group]
    return product


def _scaled_grouped_mm(
    self: Tensor, mat2: Tensor, scale_a: Tensor, scale_b: Tensor, offs: Any, bias: Any, **others: Any
) -> Tensor:
    """Returns the scaled product of each group. Only a scale for each row and column is supported."""
    refuse(scale_result=others.get("scale_result"), block_scales=scale_a.dim() != self.dim() - 1)
    if self.dim() == mat2.dim() == 2:  # the groups share the rows, and each has its own scales for them
        product = _grouped_mm(self, mat2, offs, bias)
        return product * scale_a.reshape(len(offs), -1, 1) * scale_b.reshape(len(offs), 1, -1)
    refuse(block_scales=(scale_a.shape, scale_b.shape) != (self.shape[:-1], mat2.mT.shape[:-1]))
    return _grouped_mm(self * scale_a.unsqueeze(-1), mat2 * scale_b.unsqueeze(-2), offs, bias)


def _scaled_grouped_mm_v2(
    scale_a: list[Tensor], scale_b: list[Tensor], recipe_a: list[int], recipe_b: list[int], **others: Any
) -> Tensor:
    _refuse_other_contractions(others["contraction_dim"])
    refuse(block_scales=[*recipe_a, *recipe_b] != [ScalingType.RowWise.value] * 2)
    return _scaled_grouped_mm(scale_a=scale_a[0], scale_b=scale_b[0], **others)


def _int_mm(self: Tensor, mat2: Tensor) -> Tensor:
    """Returns the product, computed in float64. That is exact for integers, and suits a quantiser's codes.

    A replay holds those codes as reals.
    """
    dtype = torch.promote_types(torch.result_type(self, mat2), torch.int32)
    return (self.double() @ mat2.double()).to(dtype)


FORMS: dict[str, Form] = {
    "_scaled_mm": _scaled_mm,
    "_scaled_mm_v2": _scaled_mm_v2,
    "_grouped_mm": _grouped_mm,
    "_scaled_grouped_mm": _scaled_grouped_mm,
    "_scaled_grouped_mm_v2": _scaled_grouped_mm_v2,
    "_int_mm": _int_mm,
    "_weight_int8pack_mm": lambda self, mat2, scales: self @ mat2.to(self.dtype).T * scales,
    "mm.dtype": lambda self, mat2, out_dtype: self @ mat2,
    "bmm.dtype": lambda self, mat2, out_dtype: self @ mat2,
    "addmm.dtype": lambda self, out_dtype, **others: self.addmm(**others),
    "baddbmm.dtype": lambda self, out_dtype, **others: self.baddbmm(**others),
}
