"""The JSON files beside a checkpoint, and the choice of each weight's block from them or from the user."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from precision_lab.core.common.globs import by_precedence, matches
from .blocks import Block, Shape, as_block, block_name, fitted, is_whole_axes, may_be_fused, possible_blocks
from .entries import Undecoded

BlockLike = Sequence[int | Sequence[int]]
BlockArgument = BlockLike | Mapping[str, BlockLike] | None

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


def _fitting(candidates: Iterable[StatedBlock], shape: Shape, scales: Shape) -> dict[Block, str]:
    """Returns each block that fits the shapes, with the file that states it."""
    return {block: each.file for each in candidates if (block := fitted(each.block, shape, scales))}


def _spelled(block: Block, shape: Shape) -> tuple[object, ...]:
    """Returns the block as a user would write it, with -1 for a whole axis."""
    return tuple(-1 if side == length else side for side, length in zip(block, shape, strict=True))


class BlockChooser:
    """The chooser of each weight's block. `given` is the `block` argument of `load`."""

    def __init__(self, config: Config, given: BlockArgument) -> None:
        if given is None:
            given = {}
        patterns = given if isinstance(given, Mapping) else {"*": given}
        self.config = config
        self._given = {pattern: as_block(patterns[pattern]) for pattern in by_precedence(patterns)}
        self._used: set[str] = set()
        self._distinct = list({stated_block.block: stated_block for stated_block in config.blocks}.values())

    def stated(self, name: str, shape: Shape, scales: Shape) -> dict[Block, str]:
        """Returns the blocks that the user or the config gives and that fit, each with its source."""
        for pattern, given in self._given.items():
            if matches(pattern, name) and (block := fitted(given, shape, scales)):
                self._used.add(pattern)
                return {block: "block="}
        module = name.removesuffix(".weight")
        fitting = _fitting(self._distinct, shape, scales)
        if len(fitting) > 1:
            own = (stated_block for stated_block in self.config.blocks if stated_block.applies_to(module))
            return _fitting(own, shape, scales) or fitting
        if not fitting and (rows := self.config.fused_rows.get(module.rpartition(".")[2])):
            return _fitting([StatedBlock((rows, -1), "config.json")], shape, scales)
        return fitting

    def choose(self, name: str, shape: Shape, scales: Shape, may_fuse: bool = True) -> tuple[Block, str]:
        """Returns the block and its source, which is "" if the shapes settle it.

        Raises `Undecoded` if the block would be a guess.
        """
        stated = self.stated(name, shape, scales)
        if len(stated) == 1:
            return next(iter(stated.items()))
        if math.prod(scales) == 1:
            return shape, ""
        options = list(stated) or possible_blocks(shape, scales)
        is_fused = may_fuse and may_be_fused(shape, scales)
        doubts = [
            f"one per {block_name(block, shape)}, which is block={_spelled(block, shape)}"
            for block in options
        ]
        if is_fused:
            doubts.append("one for each part of a fused weight, which is block=([each part's rows], -1)")
        elif len(options) == 1 and (is_whole_axes(options[0], shape) or not self.config.blocks):
            return options[0], ""
        if self.config.blocks and not stated:
            first = self.config.blocks[0]
            doubts.append(f"wrong, since {first.file} gives the block {first.block}, which does not fit them")
        meaning = f"They could be {'; or '.join(doubts)}" if doubts else "No usual block fits them"
        problem = f" {self.config.problem}." if self.config.problem else ""
        raise Undecoded(
            f"ambiguous: it has shape {list(shape)}, and its scales {list(scales)}. {meaning}.{problem} "
            f"Say which values share a scale with lab.load(path, block={{{name!r}: (rows, columns)}})"
        )

    def require_all_used(self) -> None:
        """Raises `ValueError` if a block that the user gave has fitted no tensor."""
        for pattern, block in self._given.items():
            if pattern not in self._used:
                named = "" if pattern == "*" else f" named {pattern!r}"
                raise ValueError(
                    f"The block {block} fits the scales of no quantised tensor{named}. "
                    "Load without it, and `notes` and `skipped` tell each tensor's block."
                )
