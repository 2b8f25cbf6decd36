"""Recognises quantised weights by the names, dtypes and shapes of the tensors that store them."""

import json
import math
import re
from typing import NamedTuple

import torch

from precision_lab.core.common.display import dtype_name, listed
from precision_lab.core.formats import FORMATS, get_format
from ..entries import Encoding, Entries, LazyTensor, Shape, Skipped, Undecoded
from .blocks import Block, along_last_axis, block_name, fitted, grid_of
from .chooser import BlockChooser
from .values import (
    by_column,
    combined,
    float_codes,
    in_row_order,
    offset_codes,
    scale_values,
    transposed,
    unpacked,
    untiled,
    widened,
)

FP8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
EXPONENTS = torch.uint8, torch.float8_e8m0fnu
CODES = torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32
FP4_PAIRS = torch.float4_e2m1fn_x2
NARROW = {*FP8, *CODES, FP4_PAIRS}
SIGNED_NIBBLES = (*range(8), *range(-8, 0))
MX_BLOCK = 32
NVFP4_BLOCKS = 16, 32

# What follows a weight's name in the name of its scales. Despite "inv", all of them multiply the values.
SCALE_SUFFIXES = "_scale_inv", "_scale", "_weight_scale"
SCALE_SIBLINGS = "scale_weight", "scale", "qscale_weight"
# Other writers pack narrower codes into int8, so the dtype alone does not tell what a byte holds.
INT8_METHODS = "", "compressed-tensors", "modelopt", "w8a8_int8"
# The tensor classes of torchao whose codes are in no kernel's own order.
TORCHAO_CLASSES = "Float8Tensor", "Int8Tensor", "IntxUnpackedToInt8Tensor", "MXTensor", "NVFP4Tensor"
TORCHAO_CODES = re.compile(r"(.*\.)_(\w+)_qdata")
WEIGHT_NAME = re.compile(r"(?!.*scale_weight).*(weight\d*|_proj)")
NO_SCALE = "quantised, and its scale is missing"
PACKED_NAMES = {
    "qweight": "GPTQ or AWQ",
    "q_weight": "ExLlama",
    "trellis": "ExLlama",
    "W_q": "HQQ",
}
# Tensors that give away a layout that is not decoded, with the weight's name and its module's as fields.
MARKERS = {
    "{weight}.absmax": "bitsandbytes",
    "{module}SCB": "bitsandbytes",
    "{weight}_codebook": "LUT-B",
    "{module}codebooks": "AQLM",
    "{module}scale_packed": "Marlin",
    "{module}bitmask": "sparse bitmasks",
    "{weight}_offset": "scales with offsets",
}


class Elements(NamedTuple):
    """A weight's values before scaling."""

    values: LazyTensor
    format: str
    bits: int
    block: Block | None = None  # where the format settles it


class StoredWeight:
    """A stored tensor that may be a quantised weight.

    `entry` dequantises it, and gathers in `parts` the names of the other tensors that it is made from.
    """

    def __init__(self, stored_name: str, entries: dict[str, LazyTensor], chooser: BlockChooser) -> None:
        self.stored_name, self.stored = stored_name, entries[stored_name]
        self._entries, self._chooser, self._config = entries, chooser, chooser.config
        self.parts: list[str] = []
        is_blocks = self.stored.dtype == torch.uint8 and self.stored.shape[-1:] == (MX_BLOCK // 2,)
        self._is_gpt_oss = is_blocks and stored_name.endswith(("_blocks", ".blocks"))
        self._is_torchao = bool(TORCHAO_CODES.fullmatch(stored_name))
        self.name = self._wide_name()
        # The names of its parts begin with the stem.
        self._stem = stored_name.removesuffix("_qdata") if self._is_torchao else self.name
        module, dot, _ = self.name.rpartition(".")
        self._module = module + dot
        self._is_named_as_packed = self.name != stored_name
        self._scale_name = next((name for name in self._possible_scale_names() if name in entries), "")

    def _wide_name(self) -> str:
        """Returns the name that the weight has in an unquantised model."""
        if self._is_gpt_oss:
            return self.stored_name[: -len("_blocks")]
        if self._is_torchao:
            return TORCHAO_CODES.sub(r"\1\2", self.stored_name)
        if self.stored_name.endswith("weight_packed"):
            return self.stored_name.removesuffix("_packed")
        return self.stored_name

    def _possible_scale_names(self) -> list[str]:
        if self._is_gpt_oss:
            return [self.stored_name.removesuffix("blocks") + "scales"]
        names = [self._stem + suffix for suffix in SCALE_SUFFIXES]
        if self.name.endswith("weight"):
            names += [self.name.removesuffix("weight") + sibling for sibling in SCALE_SIBLINGS]
        return names

    def _take_part(self, name: str) -> LazyTensor | None:
        """Returns the tensor of this name and adds it to `parts`, or returns None if there is none."""
        if name in self._entries and name not in self.parts:
            self.parts.append(name)
        return self._entries.get(name)

    def entry(self) -> LazyTensor:
        """Returns the dequantised weight, or the tensor as stored if it has no scales.

        Raises `Undecoded` where the result would be packed codes or a guess.
        """
        self._refuse_other_layouts()
        stored = self.stored
        if 0 in stored.shape or (stored.dtype not in NARROW and not self._is_named_as_packed):
            return stored
        if scales := self._take_part(self._scale_name):
            return self._dequantized(scales)
        if self._is_named_as_packed or stored.dtype == FP4_PAIRS:
            raise Undecoded(NO_SCALE + self._config.where_to_look)
        if stored.dtype in FP8:
            return stored._replace(note=stored.note or "as stored: no scale was found beside it")
        if len(stored.shape) > 1 or "weight" in self.name.rpartition(".")[2]:
            return stored._replace(note=stored.note or "as stored: integers, with no known scale beside them")
        return stored

    def _refuse_other_layouts(self) -> None:
        own_name = self.name.removeprefix(self._module)
        layout = PACKED_NAMES.get(own_name) if self.stored.dtype in CODES else None
        if own_name in ("weight", "codes", "compressed"):
            for marker, library in MARKERS.items():
                if marker.format(weight=self.name, module=self._module) in self._entries:
                    layout = library
        if layout:
            raise Undecoded(f"stored in the layout of {layout}, which is not decoded")

    # The values before scaling

    def _elements(self, stored: LazyTensor, scales: LazyTensor) -> Elements:
        if stored.dtype in FP8:
            return Elements(widened(stored), dtype_name(stored.dtype), 8)
        if stored.dtype == torch.int32 and self._is_named_as_packed:
            return self._packed_integers(stored)
        if stored.dtype.itemsize == 1 and scales.dtype in (*EXPONENTS, torch.float8_e4m3fn):
            return self._small_floats(stored, scales)
        is_plain = self._config.method in INT8_METHODS and self._scale_name.endswith(("_scale", "_weight"))
        if stored.dtype == torch.int8 and is_plain and not self._is_named_as_packed:
            return Elements(widened(stored), "int8", 8)
        if stored.dtype == torch.uint8 and self._config.has_modelopt_int4 and len(stored.shape) > 1:
            # Two rows share each byte.
            values = transposed(unpacked(transposed(stored), SIGNED_NIBBLES, 2 * stored.shape[-2]))
            return Elements(values, "int4", 4)
        raise self._unknown_layout(scales)

    def _unknown_layout(self, scales: LazyTensor) -> Undecoded:
        stored, method = self.stored, self._config.method
        return Undecoded(
            f"{dtype_name(stored.dtype)} {list(stored.shape)} with {dtype_name(scales.dtype)} scales "
            f"{list(scales.shape)}, in a layout that is not decoded "
            f"({method or 'no config.json names its method'})"
        )

    def _torchao_parts(self, scales: LazyTensor) -> tuple[Elements, LazyTensor]:
        """Returns the values and the scales in row order, as the header of torchao's file describes them."""
        stored = self.stored
        described = json.loads((stored.header or {}).get(self.name, "{}"))
        kind, settings = described.get("_type", "a class that no header names"), described.get("_data", {})
        # FP6 has a plain string for its dtype, and takes a whole byte.
        if kind not in TORCHAO_CLASSES or isinstance(settings.get("elem_dtype"), str):
            raise Undecoded(f"stored by torchao as {kind}, in a layout that is not decoded")
        for part in described["_tensor_data_names"]:
            if self._take_part(f"{self._stem}_{part}") is None:
                raise Undecoded(f"stored without its {part}{self._config.where_to_look}")
        self.parts.remove(self.stored_name)
        if stored.dtype == torch.int8:
            format = settings.get("target_dtype", {}).get("_data", "int8")
            elements = Elements(widened(stored), format, int(format.removeprefix("int")))
        elif stored.dtype in FP8:
            elements = Elements(widened(stored), dtype_name(stored.dtype), 8)
        else:
            values = unpacked(stored, float_codes(FORMATS["e2m1"]), 2 * stored.shape[-1])
            elements = Elements(values, "MXFP4" if kind == "MXTensor" else "NVFP4", 4)
        sides, shape = settings["block_size"], elements.values.shape
        block = tuple(sides) if isinstance(sides, list) else along_last_axis(sides, len(shape))
        if settings.get("is_swizzled_scales"):
            scales = untiled(scales, grid_of(block, shape))
        return elements._replace(block=fitted(block, shape, scales.shape)), scales

    def _packed_integers(self, stored: LazyTensor) -> Elements:
        sizes = self._take_part(f"{self.name}_shape")
        if sizes is None or sizes.shape != (len(stored.shape),) or len(stored.shape) < 2:
            raise Undecoded("packed into int32, with no weight_shape beside it")
        *leading, length = map(int, sizes.read().tolist())
        widths = sorted(self._config.integer_bits or range(1, 9))
        fitting = [bits for bits in widths if bits <= 8 and math.ceil(length * bits / 32) == stored.shape[-1]]
        if len(fitting) != 1 or tuple(leading) != stored.shape[:-1]:
            raise Undecoded(
                f"packed from shape {[*leading, length]} into int32 {list(stored.shape)}, which fits "
                f"{len(fitting)} of the widths {widths}. It needs num_bits in config.json, and dense packing"
            )
        return Elements(unpacked(stored, offset_codes(fitting[0]), length), f"int{fitting[0]}", fitting[0])

    def _small_floats(self, stored: LazyTensor, scales: LazyTensor) -> Elements:
        """Returns FP4 or FP6 values. The number of bytes under each scale tells the two apart."""
        if not stored.shape or not scales.shape or scales.shape[:-1] != stored.shape[:-1]:
            raise self._unknown_layout(scales)
        bits_per_row, scales_per_row = 8 * stored.shape[-1], scales.shape[-1]
        is_mx = scales.dtype in EXPONENTS
        if is_mx and bits_per_row == 6 * MX_BLOCK * scales_per_row and self._is_named_as_packed:
            values = unpacked(stored, float_codes(FORMATS["e2m3"]), bits_per_row // 6)
            return Elements(values, "MXFP6", 6, along_last_axis(MX_BLOCK, len(stored.shape)))
        values = unpacked(stored, float_codes(FORMATS["e2m1"]), bits_per_row // 4)
        stated = self._chooser.stated(self.name, values.shape, scales.shape)
        for width in (MX_BLOCK,) if is_mx else NVFP4_BLOCKS:
            if bits_per_row == 4 * width * scales_per_row:
                stated = {along_last_axis(width, len(stored.shape)): ""}
        if len(stated) != 1:
            raise self._unknown_layout(scales)
        return Elements(values, "MXFP4" if is_mx else "NVFP4", 4, next(iter(stated)))

    # The scales and zero points

    def _in_row_order(self, stored: LazyTensor, scales: LazyTensor) -> LazyTensor:
        """Returns the scales, with any tiles and padding of an MX or NVFP4 weight undone."""
        is_mx = scales.dtype in EXPONENTS
        if any(len(part.shape) < 2 or part.dtype.itemsize != 1 for part in (stored, scales)):
            return scales
        format = get_format(stored.dtype) if stored.dtype in FP8 else FORMATS["e2m1"]
        length = stored.shape[-1] * 8 // format.bits
        stated = {each.block for each in self._config.blocks}
        width = 32 if is_mx or length == 32 * scales.shape[-1] or stated == {(1, 32)} else 16
        grid = *stored.shape[:-1], length // width
        # Of the known writers, only ModelOpt tiles scales without saying so, and only a diffusion model's.
        is_modelopt = f"{self._scale_name}_2" in self._entries and len(grid) == len(scales.shape) == 2
        if length % width or (not is_modelopt and scales.shape != grid):
            return scales
        refusal = (
            f"{self.name} is ambiguous: its block scales may be in rows or in cuBLAS's tiles, and their "
            "values fit both alike, as random ones do. Read its parts with dequantize=False."
        )
        is_in_doubt = is_modelopt and not self._config.is_from_transformers
        return in_row_order(scales, grid, stored, float_codes(format), refusal if is_in_doubt else "")

    def _factors(self, scales: LazyTensor, format: str) -> LazyTensor:
        """Returns the blocks' scales, combined with the whole tensor's scale if there is one."""
        factors = scale_values(scales)
        name = f"{self._stem}_per_tensor_scale" if self._is_torchao else f"{self._scale_name}_2"
        divisor = self._take_part(f"{self.name}_global_scale")  # compressed-tensors
        # ModelOpt's W4A8 has a second scale too, but only for the FP8 that its kernel converts to.
        if tensor_scale := divisor or (format != "int4" and self._take_part(name)):
            block, _ = self._chooser.choose(self.name, scales.shape, tensor_scale.shape)
            operation = torch.Tensor.div_ if divisor else torch.Tensor.mul_
            return combined(operation, factors, widened(tensor_scale), block)
        if format == "NVFP4" and not self._is_torchao:  # which may do without
            raise Undecoded(f"NVFP4 without its tensor's scale{self._config.where_to_look}")
        return factors

    def _zero_points(self, scales: LazyTensor, bits: int) -> LazyTensor | None:
        if (zeros := self._take_part(f"{self._stem}_zero_point")) is None:
            return None
        if zeros.dtype == self.stored.dtype == torch.int32 and len(zeros.shape) == len(scales.shape) > 1:
            *stack, rows, groups = scales.shape
            if zeros.shape == (*stack, math.ceil(rows * bits / 32), groups):  # packed down the rows
                return transposed(unpacked(transposed(zeros), offset_codes(bits), rows))
        if math.prod(zeros.shape) != math.prod(scales.shape):
            raise Undecoded(f"stored with zero points {list(zeros.shape)} for scales {list(scales.shape)}")
        return widened(zeros)

    def _scaled(self, elements: Elements, scales: LazyTensor) -> tuple[LazyTensor, str]:
        """Returns the weight with its scales and zero points applied, and its block in words."""
        values, format, bits, block = elements
        for part in ("zero_point", "g_idx") if format.startswith("int") else ():
            is_absent = f"{self._stem}_{part}" not in self._entries
            if is_absent and self._config.calls_for(part, self._module.removesuffix(".")):
                raise Undecoded(f"stored without the {part} that it may need{self._config.where_to_look}")
        source = ""
        if block is None:
            may_fuse = not self._scale_name.endswith("_inv")  # DeepSeek's name is only ever for blocks
            block, source = self._chooser.choose(self.name, values.shape, scales.shape, may_fuse)
        block_text = block_name(block, values.shape)
        if source:
            block_text += f" (from {source})"
        factors, zeros = self._factors(scales, format), self._zero_points(scales, bits)
        if groups := self._take_part(f"{self.name}_g_idx"):  # the group of each column
            *leading, width = block
            if groups.shape != values.shape[-1:] or not isinstance(width, int):
                raise Undecoded(f"stored with a g_idx {list(groups.shape)} for shape {list(values.shape)}")
            factors = by_column(factors, groups, width)
            if zeros:
                zeros = by_column(zeros, groups, width)
            block = (*leading, 1)
        if zeros:
            values = combined(torch.Tensor.sub_, values, zeros, block)
        return combined(torch.Tensor.mul_, values, factors, block), block_text

    def _dequantized(self, scales: LazyTensor) -> LazyTensor:
        stored = self.stored
        is_for_comfyui = "_quantization_metadata" in (stored.header or {})
        if scales.dtype.itemsize == 1 and (is_for_comfyui or f"{self._module}comfy_quant" in self._entries):
            # Its names and shapes are ModelOpt's, but its order of codes need not be.
            raise Undecoded("stored for ComfyUI, whose order of codes and block scales is not decoded")
        # transformers keeps the experts of gpt-oss and Llama 4 as (expert, input, output).
        is_transposed = self._is_gpt_oss and self.stored_name.endswith("_blocks")
        if self._is_gpt_oss:
            if len(stored.shape) < 3 or stored.shape[:-1] != scales.shape:
                raise self._unknown_layout(scales)
            *leading, count, width = stored.shape
            stored = LazyTensor(
                (*leading, count * width), stored.dtype, lambda: self.stored.read().flatten(-2)
            )
        elif _is_packed_down_rows(stored, scales):
            stored, scales, is_transposed = transposed(stored), transposed(scales), True
        if self._is_torchao:
            elements, scales = self._torchao_parts(scales)
        else:
            scales = scales if self._is_gpt_oss else self._in_row_order(stored, scales)
            elements = self._elements(stored, scales)
        weight, block_text = self._scaled(elements, scales)
        parts = listed([part.removeprefix(self._module) for part in self.parts])
        notes = [f"dequantised from {elements.format} with {parts}, per {block_text}", *self._cautions()]
        if is_transposed:
            weight = transposed(weight)
            notes.insert(1, "its blocks run down the columns, along the layer's inputs")
        stored_bytes = sum(self._entries[name].size for name in (self.stored_name, *self.parts))
        bits_per_value = 8 * stored_bytes / math.prod(weight.shape)
        encoding = Encoding(elements.format, elements.bits, bits_per_value, is_transposed)
        return weight._replace(note="; ".join(notes), encoding=encoding)

    def _cautions(self) -> list[str]:
        """Returns the reasons why this may not be the matrix that the layer had before it was quantised."""
        cautions = {
            f"{self._module}pre_quant_scale": "it expects inputs that are multiplied by pre_quant_scale",
            f"{self._stem}_act_pre_scale": "it expects inputs that are multiplied by act_pre_scale",
            f"{self._module}svdquant_lora_a": "SVDQuant's low-rank term is not added",
            f"{self._module}weight_quantizer._svdquant_lora_a": "SVDQuant's low-rank term is not added",
        }
        of_config = ["the config's transforms are not undone"] if self._config.has_transforms else []
        return [caution for name, caution in cautions.items() if name in self._entries] + of_config


def is_fp8_weight(name: str, shape: Shape, dtype: torch.dtype) -> bool:
    return dtype in FP8 and len(shape) > 1 and bool(WEIGHT_NAME.fullmatch(name))


def _is_packed_down_rows(stored: LazyTensor, scales: LazyTensor) -> bool:
    """Returns whether this is a stack of FP4 experts whose codes and blocks run along its middle axis."""
    is_stack = len(stored.shape) == len(scales.shape) == 3
    is_fp4 = stored.dtype == torch.uint8 and scales.dtype in (*EXPONENTS, torch.float8_e4m3fn)
    return is_stack and is_fp4 and stored.shape[2] == scales.shape[2] and stored.shape[1] != scales.shape[1]


def decoded(entries: Entries, chooser: BlockChooser, other_shards: Entries) -> Entries:
    """Returns the entries, with each quantised weight dequantised under the name it has in a wide model.

    A weight's parts may lie in `other_shards`.
    """
    tensors = {
        name: entry for name, entry in (other_shards | entries).items() if isinstance(entry, LazyTensor)
    }
    result: Entries = {}
    owners: dict[str, str] = {}
    for name, entry in entries.items():
        # Wide values need no decoding, except that bitsandbytes and some packed layouts can pose as them.
        if isinstance(entry, LazyTensor) and (
            entry.dtype in NARROW or name.endswith(("_packed", "compressed")) or f"{name}.absmax" in tensors
        ):
            weight = StoredWeight(name, tensors, chooser)
            try:
                entry = weight.entry()
            except Undecoded as reason:
                entry = Skipped(str(reason))
            if weight.name not in entries:
                name = weight.name
            owners |= dict.fromkeys(weight.parts, name)
        result[name] = entry
    # FP8 with no scale may be a plain cast, unless the checkpoint is known to be scaled or partial.
    config = chooser.config
    if owners or config.method or config.blocks or config.missing_shard:
        for name, entry in result.items():
            if isinstance(entry, LazyTensor) and is_fp8_weight(name, entry.shape, entry.dtype):
                result[name] = Skipped(NO_SCALE + config.where_to_look)
    for part, owner in owners.items():
        if part in entries:
            result[part] = tensors[part]._replace(note=f"a part of {owner}, as stored", is_part=True)
    chooser.require_all_used()
    return result
