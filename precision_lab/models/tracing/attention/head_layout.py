"""A product of two activations, with its axes arranged as attention's."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..lowering.equation import Equation, arranged, finished, is_regular, without_axis
from ..lowering.lowered import as_autocast_would, have_one_dtype


class Heads(NamedTuple):
    """left @ rightᵀ, with the axes of attention: heads, 1, the group that shares `right`, rows, terms."""

    left: torch.Tensor
    right: torch.Tensor
    restore: Callable[[torch.Tensor], torch.Tensor]


def as_heads(equation: Equation) -> Heads | None:
    """Returns the product with the axes of attention.

    It returns None for what torch would refuse, and for what is no batch of matrices.
    """
    left, right, addend = as_autocast_would(*equation.operands, equation.addend)
    if (
        not is_regular(equation)
        or not have_one_dtype(left, right, addend)
        or not left.numel()
        or not right.numel()
    ):
        return None
    left_labels, right_labels = equation.labels
    for label in [label for label in left_labels if label in right_labels]:
        lengths = left.shape[left_labels.index(label)], right.shape[right_labels.index(label)]
        if lengths[0] != lengths[1] and (1 not in lengths or label not in equation.result):
            return None
        if lengths[1] == 1 < lengths[0]:
            right, right_labels = without_axis(right, right_labels, label)
        elif lengths[0] == 1 < lengths[1]:
            left = left.expand([lengths[1] if other == label else -1 for other in left_labels])
    summed = [label for label in left_labels if label not in equation.result]
    heads = [label for label in left_labels if label in right_labels and label not in summed]
    rows = [label for label in left_labels if label not in right_labels]
    columns = [label for label in right_labels if label not in left_labels]
    size = dict(zip(left_labels, left.shape, strict=True)) | dict(zip(right_labels, right.shape, strict=True))
    # The longest axis is taken for the tokens, and the others for a group of heads.
    rows.sort(key=size.__getitem__)
    labels = heads + rows + columns

    def restore(y: torch.Tensor) -> torch.Tensor:
        return finished(y.reshape([size[label] for label in labels]), labels, equation, addend)

    return Heads(
        arranged(left, left_labels, heads, [], rows[:-1], rows[-1:], summed),
        arranged(right, right_labels, heads, [], [], columns, summed),
        restore,
    )
