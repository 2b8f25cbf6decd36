"""The choice of each weight's block: from the user, else from the config, else from the shapes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations, product

from precision_lab.core.common.globs import by_precedence, matches
from ..entries import Shape, Undecoded
from .blocks import Block, as_block, block_name, fitted, squeezed
from .config import Config, StatedBlock

BlockLike = Sequence[int | Sequence[int]]
BlockArgument = BlockLike | Mapping[str, BlockLike] | None

MOST_FUSED = 4  # projections in one weight


def _possible_sides(length: int, count: int) -> list[int]:
    """Returns the block lengths that could cut an axis into `count` blocks.

    Libraries either divide an axis evenly, or cut it at a power of two and leave a partial block.
    """
    if count == 0:
        return []
    if count == 1:
        return [length]
    sizes = {2**exponent for exponent in range(length.bit_length())}
    if length % count == 0:
        sizes.add(length // count)
    return sorted(size for size in sizes if math.ceil(length / size) == count)


def _possible_blocks(shape: Shape, scales: Shape) -> list[Block]:
    """Returns every block that the shapes of a weight and of its scales allow.

    Scales with fewer axes than the weight have one value for each index of some of its axes.
    """
    if len(scales) == len(shape) + 2 and scales[-1] == scales[-3] == 1:  # ModelOpt keeps a block's own axes
        scales = (*scales[:-3], scales[-2])
    if len(scales) == len(shape):
        return list(product(*map(_possible_sides, shape, scales)))
    counts = squeezed(scales)
    return [
        tuple(1 if axis in axes else length for axis, length in enumerate(shape))
        for axes in combinations(range(len(shape)), len(counts))
        if tuple(shape[axis] for axis in axes) == counts
    ]


def _is_whole_axes(block: Block, shape: Shape) -> bool:
    """Returns whether the block is a row, a column, a matrix or the like, which leaves no size to choose."""
    return all(side in (1, length) for side, length in zip(block, shape, strict=True))


def _may_be_fused(shape: Shape, scales: Shape) -> bool:
    """Returns whether these could be the scales of a few projections of any heights, as in a fused QKV."""
    count = math.prod(scales)
    return len(shape) == 2 and 1 < count <= MOST_FUSED and scales[0] == count and count not in shape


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
        options = list(stated) or _possible_blocks(shape, scales)
        is_fused = may_fuse and _may_be_fused(shape, scales)
        doubts = [
            f"one per {block_name(block, shape)}, which is block={_spelled(block, shape)}"
            for block in options
        ]
        if is_fused:
            doubts.append("one for each part of a fused weight, which is block=([each part's rows], -1)")
        elif len(options) == 1 and (_is_whole_axes(options[0], shape) or not self.config.blocks):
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
