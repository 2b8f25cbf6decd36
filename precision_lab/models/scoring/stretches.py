"""Cutting a backward pass into stretches, so that only one stretch's activations are held at a time.

A cut is a tensor through which all the gradients of the earlier uses flow, such as a residual stream between
two blocks. It is named by the number of uses before it.
"""

from collections.abc import Collection, Mapping
from itertools import accumulate
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

Node = Any  # of autograd's graph


def _uses_before(roots: list[Node], uses: Mapping[Node, slice]) -> tuple[dict[Node, int], set[int]]:
    """Returns for each node the count of uses up to the last that it depends on, with inputs first.

    It also returns the uses that depend on the use just before them.
    """
    counts: dict[Node, int] = {}
    chained, stack = set(), list(roots)
    while stack:
        inputs = [node for node, _ in stack[-1].next_functions if node is not None]
        if waiting := [node for node in inputs if node not in counts]:
            stack += waiting
            continue
        before = [counts[node] for node in inputs]
        chained |= {uses[node].start for node in inputs if node in uses and uses[node].start in before}
        node = stack.pop()
        counts.setdefault(node, uses[node].stop if node in uses else max(before, default=0))
    return counts, chained


def find_cuts(roots: list[torch.Tensor], uses: Mapping[Node, slice]) -> dict[int, GradientEdge]:
    """Returns the cuts of the graph behind the roots. `uses` has the nodes that receive uses' gradients."""
    edges = [(root.grad_fn, root.output_nr) for root in roots if root.grad_fn is not None]
    counts, chained = _uses_before([node for node, _ in edges], uses)
    waiting: dict[Node, set[int]] = {}  # the outputs of each node that a gradient has reached
    cuts = {}
    for node in sorted(filter(counts.get, counts), key=counts.__getitem__)[::-1]:
        for reached, output in edges:
            if counts.get(reached):
                waiting.setdefault(reached, set()).add(output)
        outputs, edges = waiting.pop(node), list(node.next_functions)
        # If the next use depends on the cut, all that lies behind the cut was saved by the end of that use.
        if not waiting and len(outputs) == 1 and counts[node] in chained and node not in uses:
            cuts[counts[node]] = GradientEdge(node, outputs.pop())
    return cuts


def stretches(sizes: list[int], cuts: Collection[int], limit: float) -> list[slice]:
    """Returns stretches of uses, the last first. Each is within the limit, if the cuts allow it.

    A stretch is scored while the next one's activations are held, so after one that is too large, such as a
    large vocabulary's head, comes the shortest that there is.
    """
    before, starts = [0, *accumulate(sizes)], sorted({0, *cuts})
    result: list[slice] = []
    stop, end, room = None, before[-1], limit
    while starts:
        start = next((start for start in starts if end - before[start] <= room), starts[-1])
        result.append(slice(start, stop))
        room = limit if end - before[start] <= limit else 0
        stop, end = start, before[start]
        del starts[starts.index(start) :]
    return result
