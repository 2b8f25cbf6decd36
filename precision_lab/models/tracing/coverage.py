"""How much of a model's matrix work ran under a recipe."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import TYPE_CHECKING

import torch

from precision_lab.core.common.display import percent
from precision_lab.core.common.trees import joined_on

if TYPE_CHECKING:
    import pandas

UNREAD_STACKS = 1 << 12  # experts that are picked out for each token make a new stack each time


def share_text(share: float) -> str:
    """Returns the share as a percentage, which reads 100% only if nothing is missing."""
    return percent(share if share == 1 else min(share, 0.999))


class Coverage:
    """The FLOPs that ran under a recipe, and those that did not.

    They are those of the forward pass, with a multiplication and an addition counted as two.
    """

    def __init__(self) -> None:
        self._covered: Counter[tuple[str, str]] = Counter()
        self._stacks: dict[tuple[tuple[str, ...], str, int], torch.Tensor] = {}  # the sums of their `ends`
        self.left_out: Counter[tuple[str, str]] = Counter()
        self.modules_run: set[str] = set()
        self.stacks_run: set[str] = set()  # any of their experts could have been covered, given tokens
        self.reachable: set[str] = set()  # covered too, if only with no tokens or as part of another's matrix
        self.fused_with: dict[str, tuple[str, ...]] = {}  # the layers that are multiplied as one matrix

    def cover(self, sites: tuple[str, ...], op: str, flops: int, ends: torch.Tensor | None = None) -> None:
        """Counts one site's FLOPs or, with `ends`, these FLOPs for each token of each of a stack's sites.

        A stack's tokens stay on its device until the coverage is read.
        """
        if ends is None:
            self._covered[sites[0], op] += flops
            return
        key = sites, op, flops
        self._stacks[key] = self._stacks[key].to(ends.device) + ends if key in self._stacks else ends.long()
        if len(self._stacks) > UNREAD_STACKS:
            self._read_stacks()

    def _read_stacks(self) -> None:
        stacks, self._stacks = self._stacks, {}
        if stacks:
            ends = iter(joined_on(torch.device("cpu"), list(stacks.values())).tolist())
        for sites, op, flops in stacks:
            for site, (start, stop) in zip(sites, pairwise([0, *islice(ends, len(sites))]), strict=True):
                if stop > start:
                    self._covered[site, op] += flops * (stop - start)

    @property
    def covered(self) -> Counter[tuple[str, str]]:
        """The FLOPs by layer and op."""
        self._read_stacks()
        return self._covered

    def leave_out(self, layer: str, op: str, flops: int) -> None:
        if flops:
            self.left_out[layer, op] += flops

    def take_back(self, layer: str, op: str, flops: int) -> None:
        """Undoes `leave_out` for a product that has turned out to be a part of attention."""
        self.left_out -= Counter({(layer, op): flops})

    @property
    def share(self) -> float:
        return self.covered.total() / (self.covered.total() + self.left_out.total() or 1)

    def table(self) -> "pandas.DataFrame":
        import pandas

        rows = [
            (*key, flops, counts is self.covered)
            for counts in (self.covered, self.left_out)
            for key, flops in counts.items()
        ]
        table = pandas.DataFrame(rows, columns=["layer", "op", "flops", "covered"])
        return table.assign(share=table.flops / table.flops.sum())

    def omissions(self) -> Iterator[str]:
        """Yields one phrase for each op that was left out, the largest first."""
        total = self.covered.total() + self.left_out.total()
        by_op: dict[str, Counter[str]] = {}
        for (layer, op), flops in self.left_out.items():
            by_op.setdefault(op, Counter())[layer] += flops
        for op, layers in sorted(by_op.items(), key=lambda pair: -pair[1].total()):
            where = layers.most_common(1)[0][0] or "the model"
            others = f" and {len(layers) - 1} more" if len(layers) > 1 else ""
            yield f"{share_text(layers.total() / (total or 1))} {op} (in {where}{others})"

    def rows(self) -> Iterator[tuple[str, str]]:
        """Yields the rows that a result's display gives to its coverage."""
        yield "coverage", f"{share_text(self.share)} of the matrix FLOPs ran under a recipe"
        yield from (("left out", omission) for omission in self.omissions())
