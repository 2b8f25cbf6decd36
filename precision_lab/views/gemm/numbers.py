"""How a matrix product's error grows with the length of its sums."""

from typing import Any

import pandas as pd
import torch

from precision_lab.core.backends.gemm import gemm
from precision_lab.core.common.errors import Unsupported
from precision_lab.core.hardware import GPUS


def _first_terms(b: torch.Tensor, k: int) -> torch.Tensor:
    """Returns the part of a right operand that enters the first k terms of each sum."""
    return b[:k] if b.dim() == 1 else b[..., :k, :]


def error_against_k(a: torch.Tensor, b: torch.Tensor, timed: bool = False, **settings: Any) -> pd.DataFrame:
    """Returns the error of `gemm(a, b, **settings)` by stage, with a row for each length of the sums.

    The rows cover the first 16, 32, 64, ... terms, and then all of them.
    """
    length, rows = a.shape[-1], {}
    powers_of_two = [2**exponent for exponent in range(4, (length - 1).bit_length())]
    for k in [*powers_of_two, length]:
        try:
            product = gemm(a[..., :k], b if k == length else _first_terms(b, k), **settings)
        except (RuntimeError, ValueError, IndexError) as error:
            if k == length or isinstance(error, Unsupported):
                raise
            continue  # a user's function or a long rotation may not take so few terms
        rows[k] = {**vars(product.stats), "backend": product.backend, "kernel": product.kernel}
        if timed:
            rows[k]["milliseconds"] = product.milliseconds()
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("k")


def compare_gpus(a: torch.Tensor, b: torch.Tensor, **settings: Any) -> pd.DataFrame:
    """Returns accumulation error against K, with a column for each GPU that can run this `gemm`."""
    columns, reasons = {}, []
    for name in GPUS:
        try:
            columns[name] = error_against_k(a, b, **settings, hardware=name).accumulation_error
        except Unsupported as reason:
            reasons.append(reason)
    if not columns:
        raise Unsupported(f"No GPU can run this. For one, {reasons[-1]}")
    return pd.DataFrame(columns)
