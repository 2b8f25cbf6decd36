"""What the JSON files beside a checkpoint say about its quantised weights."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .blocks import Block, as_block

PER_ROW: Block = (1, -1)
PER_TENSOR: Block = (-1, -1)
FILES = "config.json", "hf_quant_config.json", "params.json"
SECTIONS = "quantization_config", "compression_config", "quantization"


class StatedBlock(NamedTuple):
    """A block that a config file gives, and the modules that it is for."""

    block: Block
    file: str
    targets: tuple[str, ...] = ()  # names of modules or of their classes, or "re:" and a pattern
    parts: tuple[str, ...] = ()  # what each of those weights needs beside its scales

    def applies_to(self, module: str) -> bool:
        patterns = (target.removeprefix("re:") for target in self.targets if target.startswith("re:"))
        return module in self.targets or any(re.match(pattern, module) for pattern in patterns)


@dataclass
class Config:
    """What a folder's config files say about its quantised weights."""

    method: str = ""  # Hugging Face's `quant_method`
    blocks: list[StatedBlock] = field(default_factory=list)
    groups: list[StatedBlock] = field(default_factory=list)  # those of compressed-tensors
    integer_bits: set[int] = field(default_factory=set)
    fused_rows: dict[str, tuple[int, ...]] = field(default_factory=dict)  # by a module's own name
    has_modelopt_int4: bool = False
    has_transforms: bool = False
    is_from_transformers: bool = False
    problem: str = ""  # why a file could not be used
    missing_shard: str = ""  # one that belongs with the file that was opened, and cannot be read

    @property
    def where_to_look(self) -> str:
        """The end of a sentence on a part that was not found."""
        return self.missing_shard and f". It may be in the shard {self.missing_shard}, which cannot be read"

    def calls_for(self, part: str, module: str) -> bool:
        """Returns whether the module's integer weight cannot be trusted without this part."""
        if not any(part in group.parts for group in self.groups):
            return part == "zero_point" and bool(self.missing_shard) and not self.method
        by_name = [group for group in self.groups if group.applies_to(module)]
        by_class = [group for group in self.groups if any(name[:1].isupper() for name in group.targets)]
        return any(part in group.parts for group in by_name or by_class)


def _fused_rows(model: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Returns the heights of the projections in the fused weights "qkv_proj" and "gate_up_proj".

    Fused weights of other names are left out, since their heads may be interleaved.
    """
    rows: dict[str, tuple[int, ...]] = {}
    heads, width = model.get("num_attention_heads"), model.get("hidden_size")
    if isinstance(heads, int) and isinstance(width, int) and heads:
        head_dim = model.get("head_dim") or width // heads
        key_rows = (model.get("num_key_value_heads") or heads) * head_dim
        rows["qkv_proj"] = heads * head_dim, key_rows, key_rows
    if isinstance(mlp_rows := model.get("intermediate_size"), int):
        rows["gate_up_proj"] = mlp_rows, mlp_rows
    return rows


def _read_groups(section: dict[str, Any], file: str, config: Config) -> None:
    """Adds to `config` what the `config_groups` of compressed-tensors say. ModelOpt writes them too."""
    for group in (section.get("config_groups") or {}).values():
        if not isinstance(group, dict) or not (weights := group.get("weights")):
            continue
        if weights.get("type", "int") == "int" and "num_bits" in weights:
            config.integer_bits.add(int(weights["num_bits"]))
        if block := weights.get("block_structure"):
            if isinstance(block, str):
                block = [int(side) for side in block.split("x")]
        elif weights.get("group_size"):
            block = 1, weights["group_size"]
        else:
            block = PER_ROW if weights.get("strategy") == "channel" else PER_TENSOR
        is_needed = {
            "zero_point": weights.get("symmetric") is False,
            "g_idx": weights.get("actorder") in ("group", "dynamic", True),
        }
        parts = tuple(part for part in is_needed if is_needed[part])
        stated = StatedBlock(as_block(block), file, tuple(group.get("targets") or ()), parts)
        config.groups.append(stated)
        if block != PER_TENSOR:  # one scale speaks for itself, and a fused weight may have several
            config.blocks.append(stated)
        stated.applies_to("")  # a pattern that does not compile fails here, and not at a tensor


def _modelopt_layers(section: dict[str, Any]) -> set[tuple[str, int | None]]:
    """Returns each pair of algorithm and group size that ModelOpt's section names."""
    layers = [section, *(section.get("quantized_layers") or {}).values()]
    return {(layer["quant_algo"], layer.get("group_size")) for layer in layers if layer.get("quant_algo")}


def _stated_blocks(section: dict[str, Any]) -> Iterator[Any]:
    """Yields the blocks that a section gives outside its `config_groups`."""
    if block := section.get("weight_block_size"):  # DeepSeek and transformers
        yield block
    if section.get("block_size_out"):  # Mistral
        yield section["block_size_out"], section["block_size_in"]
    for algorithm, group in _modelopt_layers(section):
        if algorithm.upper().startswith("FP8_PB"):
            if group:
                yield group, group
        elif "PER_CHANNEL" in algorithm or algorithm == "W8A16":
            yield PER_ROW
        elif group:
            yield 1, group


def _read_model(model: dict[str, Any], file: str, config: Config) -> None:
    config.fused_rows |= _fused_rows(model)
    config.is_from_transformers |= "architectures" in model
    for section in (model[key] for key in SECTIONS if isinstance(model.get(key), dict)):
        config.method = config.method or section.get("quant_method") or ""
        config.has_transforms |= bool(section.get("transform_config"))
        config.has_modelopt_int4 |= any(
            algorithm in ("W4A16_AWQ", "W4A8_AWQ") for algorithm, _ in _modelopt_layers(section)
        )
        config.blocks += [StatedBlock(as_block(block), file) for block in _stated_blocks(section)]
        _read_groups(section, file, config)


def read_config(folder: Path) -> Config:
    """Returns what the folder's config files say.

    A file that cannot be used is noted in `problem` and raises nothing, since most tensors do not need it.
    """
    config = Config()
    for file in (name for name in FILES if (folder / name).is_file()):
        try:
            whole = json.loads((folder / file).read_bytes())
            for model in whole, whole.get("text_config") or {}:
                _read_model(model, file, config)
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError, re.error) as error:
            config.problem = f"{file} could not be used ({type(error).__name__}: {error})"
    return config
