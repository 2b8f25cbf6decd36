"""The block of each weight: from the user, from the config, or from shapes that allow only one."""

import math
from collections.abc import Iterable, Mapping

from ..common.globs import by_precedence, matches
from .blocks import (
    Block,
    BlockLike,
    Shape,
    as_block,
    block_name,
    fitted,
    is_whole_axes,
    may_be_fused,
    possible_blocks,
)
from .config import Config, StatedBlock
from .entries import Undecoded

BlockArgument = BlockLike | Mapping[str, BlockLike] | None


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
