"""`matmul`, `einsum`, `tensordot`, `addmm` and their relatives, as equations over labelled axes."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

Labels = list[Hashable]  # one for each axis


class Equation(NamedTuple):
    """beta × addend + alpha × the product of two operands, summed over the labels that the result lacks."""

    operands: tuple[torch.Tensor, torch.Tensor]
    labels: tuple[Labels, Labels]
    result: Labels
    addend: torch.Tensor | None = None
    beta: float = 1
    alpha: float = 1
    text: str = ""  # of an einsum, whose result need not be contiguous
    is_swapped: bool = False  # whether the text has the operands the other way round

    def swapped(self) -> "Equation":
        return self._replace(
            operands=self.operands[::-1], labels=self.labels[::-1], is_swapped=not self.is_swapped
        )

    @property
    def flops(self) -> int:
        """The product's FLOPs, or 0 for an outer or elementwise product, which sums nothing."""
        shared = set(self.labels[0]) & set(self.labels[1])
        if not shared - set(self.result):
            return 0
        sizes: dict[Hashable, int] = {}
        for x, labels in zip(self.operands, self.labels, strict=True):
            for label, length in zip(labels, x.shape, strict=False):
                if sizes.get(label, 1) == 1:  # a length of 1 is broadcast
                    sizes[label] = length
        return 2 * math.prod(sizes.values())


def _batch(count: int) -> Labels:
    """Returns labels for leading axes. They are numbered from the right, as broadcasting lines them up."""
    return list(range(count, 0, -1))


def matmul(a: torch.Tensor, b: torch.Tensor) -> Equation:
    rows = ["m"] if a.dim() > 1 else []
    columns = ["n"] if b.dim() > 1 else []
    labels = [*_batch(a.dim() - 2), *rows, "k"], [*_batch(b.dim() - 2), "k", *columns]
    return Equation((a, b), labels, [*_batch(max(a.dim(), b.dim()) - 2), *rows, *columns])


def addmm(addend: torch.Tensor, a: torch.Tensor, b: torch.Tensor, beta: Any, alpha: Any) -> Equation:
    beta, alpha = (1 if factor is None else factor for factor in (beta, alpha))
    return matmul(a, b)._replace(addend=addend, beta=beta, alpha=alpha)


def addbmm(*arguments: Any) -> Equation:
    return addmm(*arguments)._replace(result=["m", "n"])


def tensordot(a: torch.Tensor, b: torch.Tensor, dims: Any, other_dims: Any = None) -> Equation:
    dims = dims.tolist() if isinstance(dims, torch.Tensor) else dims
    dims = dims if other_dims is None else (dims, other_dims)
    if isinstance(dims, Sequence) and len(dims) == 1:
        dims = dims[0]
    if not isinstance(dims, Sequence):
        count = 2 if dims is None else dims
        dims = range(-count, 0), range(count)
    left: Labels = [("a", axis) for axis in range(a.dim())]
    right: Labels = [("b", axis) for axis in range(b.dim())]
    for left_axis, right_axis in zip(*dims, strict=False):
        right[right_axis] = left[left_axis]
    result = [label for label in left + right if (label in left) != (label in right)]
    return Equation((a, b), (left, right), result)


def inner(a: torch.Tensor, b: torch.Tensor) -> Equation:
    return tensordot(a, b, ([-1], [-1]) if a.dim() and b.dim() else 0)


def parse_einsum(text: str, operands: Sequence[torch.Tensor]) -> tuple[list[Labels], Labels]:
    """Returns the labels of each operand, and those of the result."""

    def labelled(term: str, axes_in_ellipsis: int) -> Labels:
        before, ellipsis, after = term.partition("...")
        return [*before, *_batch(axes_in_ellipsis if ellipsis else 0), *after]

    left_side, arrow, right_side = text.replace(" ", "").partition("->")
    terms = left_side.split(",")
    ellipsis_axes = [
        x.dim() - len(term) + len("...") if "..." in term else 0
        for term, x in zip(terms, operands, strict=False)
    ]
    if not arrow:
        unrepeated = [letter for letter in left_side if letter.isalpha() and left_side.count(letter) == 1]
        right_side = "..." + "".join(sorted(unrepeated))
    return list(map(labelled, terms, ellipsis_axes)), labelled(right_side, max(ellipsis_axes))


def einsum(text: str, a: torch.Tensor, b: torch.Tensor) -> Equation:
    labels, result = parse_einsum(text, (a, b))
    return Equation((a, b), (labels[0], labels[-1]), result, text=text)


def einsum_in_pairs(text: str, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    """Returns an einsum of three operands or more, computed two operands at a time from left to right."""
    labels, result = parse_einsum(text, operands)
    if len(labels) != len(operands):
        raise ValueError(f"The equation {text!r} has {len(labels)} terms for {len(operands)} operands.")
    distinct = dict.fromkeys(label for term in (*labels, result) for label in term)
    number_of = {label: number for number, label in enumerate(distinct)}
    terms = [[number_of[label] for label in term] for term in (*labels, result)]
    total, total_term = operands[0], terms[0]
    for index in range(1, len(operands)):
        if index == len(operands) - 1:
            kept = terms[-1]
        else:
            needed_later = {label for term in terms[index + 1 :] for label in term}
            kept = [label for label in dict.fromkeys(total_term + terms[index]) if label in needed_later]
        total = torch.einsum(total, total_term, operands[index], terms[index], kept)
        total_term = kept
    return total


def without_axis(x: torch.Tensor, labels: Labels, label: Hashable) -> tuple[torch.Tensor, Labels]:
    """Returns x and its labels without one axis, of which the first item is kept."""
    return x.select(labels.index(label), 0), [other for other in labels if other != label]


def arranged(x: torch.Tensor, labels: Labels, *axes: Labels) -> torch.Tensor:
    """Returns x with one axis for each list of labels."""
    x = x.permute([labels.index(label) for axis in axes for label in axis])
    sizes = iter(x.shape)
    return x.reshape([math.prod(next(sizes) for _ in axis) for axis in axes])


def _laid_out_as_torch_would(y: torch.Tensor, equation: Equation) -> torch.Tensor:
    """Returns y with the strides that torch would give it.

    The layout decides which views work afterwards, and which elements a dropout drops.
    """
    if not equation.text:
        return y.contiguous()
    as_written = equation.swapped() if equation.is_swapped else equation
    shapes_alone = (torch.empty(x.shape, device="meta") for x in as_written.operands)
    order = torch.einsum(equation.text, *shapes_alone).dim_order()
    return y.permute(order).contiguous().permute([order.index(axis) for axis in range(y.dim())])


def finished(
    y: torch.Tensor, labels: Labels, equation: Equation, addend: torch.Tensor | None
) -> torch.Tensor:
    """Returns the equation's result, from the bare product y whose axes have these labels."""
    y = _laid_out_as_torch_would(y.permute([labels.index(label) for label in equation.result]), equation)
    if equation.alpha != 1:
        y = y * equation.alpha
    return y if addend is None or not equation.beta else y.add(addend, alpha=equation.beta)


def is_regular(equation: Equation) -> bool:
    """Returns whether every label is in at least two of the three terms, and no term repeats a label."""
    terms = *equation.labels, equation.result
    counts = Counter(label for term in terms for label in term)
    fits = all(len(labels) == x.dim() for x, labels in zip(equation.operands, equation.labels, strict=True))
    return fits and all(len(set(term)) == len(term) for term in terms) and min(counts.values(), default=0) > 1
