"""How far a pass has moved from the baseline's. Sums stay on the device until the caller reads them."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch

from precision_lab.core.kernels.mps import float64_device, in_float64
from .outputs import PassOutput

HARMFUL = {"kl": 0.02, "output_error": 0.05}  # gaps that are several times those of a healthy model in bf16


def _chunk_size(x: torch.Tensor) -> int:
    """Returns how many values to take at once: what a CPU's cache holds, or enough to keep a GPU busy."""
    return 1 << 16 if x.is_cpu else 1 << 24


def row_chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Yields the same few rows of each tensor in turn, so that no temporary is as large as the first."""
    rows = max(_chunk_size(tensors[0]) // tensors[0].shape[-1], 1)
    return zip(*(x.split(rows) for x in tensors), strict=True)


def output_metrics(exact: PassOutput, got: PassOutput) -> dict[str, float]:
    """Returns the change of the loss, the KL, the top-1 agreement and the outputs' relative error.

    NaN stands for what the model does not give, such as the KL of a regression.
    """
    metrics = dict.fromkeys(("loss_change", "kl", "top1_agreement", "output_error"), math.nan)
    if exact.loss is not None and got.loss is not None:
        metrics["loss_change"] = float(in_float64(got.loss) - in_float64(exact.loss))
    if exact.output is None or got.output is None:
        return metrics
    pair = [x.reshape(-1, x.shape[-1]) if x.dim() else x.view(1, 1) for x in (exact.output, got.output)]
    kept = torch.ones(len(pair[0]), device=pair[0].device) if exact.mask is None else exact.mask.flatten()
    *pair, kept = (x.to(float64_device(x)) for x in (*pair, kept))
    rows = max(_chunk_size(pair[0]) // pair[0].shape[1], 32)
    sums = pair[0].new_zeros(4, dtype=torch.float64)
    for p, q, is_kept in zip(*(x.split(rows) for x in (*pair, kept.bool())), strict=True):
        p, q = p.double(), q.double()
        is_finite = p.isfinite()  # a masked class has a logit of −∞
        terms = [p.square().where(is_finite, 0).sum(1), (q - p).square().where(is_finite, 0).sum(1)]
        if exact.is_logits:
            log_p, log_q = p.log_softmax(-1), q.log_softmax(-1)
            terms.append((log_p.exp() * (log_p - log_q)).where(log_p != -math.inf, 0).sum(1))
            terms.append((p.argmax(1) == q.argmax(1)).double())
        sums[: len(terms)] += torch.stack(terms).where(is_kept, 0).sum(1)
    squares, error_squares, kl, agreeing = sums.tolist()
    metrics["output_error"] = math.sqrt(error_squares / squares) if squares else math.nan
    if exact.is_logits and exact.positions:
        metrics |= {"kl": kl / exact.positions, "top1_agreement": agreeing / exact.positions}
    return metrics


def routing_change(exact: PassOutput, got: PassOutput) -> float:
    """Returns the share of the unpadded tokens' experts that the baseline did not choose."""
    if [x.shape for x in exact.routing] != [x.shape for x in got.routing] or not exact.routing:
        return math.nan
    counts = []
    for before, after in zip(exact.routing, got.routing, strict=True):
        changed = (after[:, :, None] != before[:, None]).all(2)
        if exact.mask is not None and exact.mask.numel() == len(changed):
            kept = exact.mask.reshape(-1, 1).expand_as(changed)
        else:
            kept = torch.ones_like(changed)
        counts.append(torch.stack([(changed & kept).sum(), kept.sum()]))
    changes, decisions = torch.stack(counts).sum(0).tolist()
    return changes / (decisions or math.nan)


def inner_products(exact: torch.Tensor, got: torch.Tensor, rows: int) -> torch.Tensor:
    """Returns ⟨g, g⟩, ⟨g, e⟩ and ⟨e, e⟩ for each row, where g is the exact gradient and e the error.

    A cosine near 1 keeps its digits when it is computed from these.
    """
    exact, got = (x.to(float64_device(x)) for x in (exact, got))
    total = exact.new_zeros(rows, 3, dtype=torch.float64, layout=torch.strided)
    if not exact.numel():
        return total
    exact, got = (x.to_dense().reshape(rows, -1) for x in (exact, got))
    width = max(_chunk_size(exact) // rows, 1024)
    for g, other in zip(exact.split(width, 1), got.split(width, 1), strict=True):
        g, e = g.double(), (other - g).double()
        total += torch.stack([torch.linalg.vecdot(*pair) for pair in ((g, g), (g, e), (e, e))], 1)
    return total


def gradient_metrics(products: np.ndarray) -> dict[str, float]:
    """Returns the gradient's cosine, bias and relative error, from a row of `inner_products`."""
    gg, ge, ee = products
    with np.errstate(all="ignore"):
        cosine = (gg + ge) / np.sqrt(gg * (gg + 2 * ge + ee))
        return {
            "grad_cosine": float(cosine),
            "grad_bias": float(ge / gg),
            "grad_error": float(np.sqrt(ee / gg)),
        }


def weighted_means(table: pd.DataFrame, keys: list[str], weights: pd.Series) -> pd.DataFrame:
    """Returns each column's mean in each group, and as `_sem` its standard error.

    A NaN in any row of a group makes both NaN.
    """
    groups, values = [table[key] for key in keys], table.drop(columns=keys)

    def total(data: pd.DataFrame | pd.Series) -> pd.DataFrame:
        return data.groupby(groups, sort=False).sum()

    shares = weights / weights.groupby(groups, sort=False).transform("sum")
    values = values.mask(weights == 0, 0.0, axis=0)  # a batch that is all padding
    parts = values.mul(shares, axis=0)
    deviations = (values - parts.groupby(groups, sort=False).transform("sum")).mul(shares, axis=0)
    count = total(weights > 0)
    errors = np.sqrt(total(deviations**2).mul(count / (count - 1).where(count > 1), axis=0))
    has_nan = total(values.isna()) > 0
    return total(parts).mask(has_nan).join(errors.mask(has_nan).add_suffix("_sem"))
