"""Smoothing multiplies a weight's rows and columns by factors, and moves their inverses elsewhere."""

import torch

from precision_lab.tools.checkpoints.load import Tensors

ROUNDS = 8
BF16_STEP = 2.0**-7


def sign_of_rescaling(original: Tensors, quantized: Tensors) -> str | None:
    """Returns the name of a tensor that may hold the inverse factors, or None.

    That is ModelOpt's `pre_quant_scale`, or a norm's weight or a bias that differs from the original.
    """
    for name, shape in quantized.shapes.items():
        if name.endswith("pre_quant_scale") and name not in original:
            return name
        is_shared_vector = len(shape) == 1 and original.shapes.get(name) == shape
        if is_shared_vector and name not in quantized.parts and quantized.dtypes[name].is_floating_point:
            before, after = (tensors[name].cpu().float() for tensors in (original, quantized))
            if (after - before).norm() > BF16_STEP * before.norm():
                return name
    return None


def without_factors(exact: torch.Tensor, got: torch.Tensor) -> torch.Tensor:
    """Returns `got`, times the factors for each row and column that bring it closest to `exact`."""
    products, squares = got * exact, got * got
    rows = exact.new_ones(len(exact))
    for _ in range(ROUNDS):
        columns = (rows @ products / (rows.square() @ squares)).nan_to_num_(1, 1, 1)
        rows = (products @ columns / (squares @ columns.square())).nan_to_num_(1, 1, 1)
    return got * rows[:, None] * columns
