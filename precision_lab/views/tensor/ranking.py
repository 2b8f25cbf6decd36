"""Which scheme suits a tensor, by an error that follows the harm to a model.

The whole tensor's relative error is decided by its outliers, and misses what happens to every other token.
The rows' own errors miss a clipped outlier, which a model depends on. The balanced error gives each of the
two half of the weight. `benchmarks/ranking.py` checks its order against the effect on real models.
"""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
import torch

from precision_lab.core import kernels
from precision_lab.core.backends.quantize import quantize
from precision_lab.core.kernels.mps import float64_device
from precision_lab.core.ops.casts.custom import SchemeOrFunction, as_scheme, element_bits
from precision_lab.core.ops.casts.quantize import Quantized
from precision_lab.core.ops.casts.scheme import Scheme, SchemeLike
from precision_lab.core.ops.casts.stats import QuantizeStats
from .numbers import finite_bands

CAUSES = "rounded", "flushed", "clipped"
TRAINING_PRESETS = "fp8", "fp8_rowwise", "fp8_block", "mxfp8", "mxfp4", "nvfp4"
GivenSchemes = SchemeOrFunction | Iterable[SchemeOrFunction] | Mapping[str, SchemeOrFunction]
TIE = 1.2  # errors within this factor do not tell which scheme does more harm


def _row_errors(q: Quantized) -> tuple[QuantizeStats, float]:
    """Returns the statistics of the tensor with every row scaled to norm 1, and the median row's error."""
    totals, errors = np.zeros(len(kernels.Totals._fields)), [torch.tensor([math.nan])]
    for exact, got, elements in finite_bands(q, q.elements) if q.stats.count else ():
        norms = torch.linalg.vector_norm(exact.to(float64_device(exact)).double(), dim=1, keepdim=True)
        norms = norms.clamp_(max=torch.finfo().max).float().to(exact.device)
        divisors = norms.where(norms > 0, 1)
        exact, got = exact / divisors, got / divisors
        totals += kernels.measure(exact, elements, got, q.scheme.grid).tolist()
        error = torch.linalg.vector_norm(got.sub_(exact), dim=1).nan_to_num_(math.inf, math.inf)
        errors.append(error[norms[:, 0] > 0].cpu())
    stats = QuantizeStats.from_totals(kernels.Totals(*totals.tolist()), q.stats.count)
    return stats, float(torch.cat(errors).nanmedian())


def scheme_row(q: Quantized) -> dict[str, float]:
    """Returns the statistics of `quantize` by name, together with errors that count every row alike.

    `row_error` is the root mean square of the rows' relative errors, and `balanced_error` that of
    `row_error` and `rel_error`. The squares of `balanced_rounded`, `balanced_flushed` and
    `balanced_clipped` add up to its square.
    """
    whole = vars(q.stats)
    rows, median = _row_errors(q)
    parts = {}
    for cause in CAUSES:
        name = f"{cause}_error"
        parts[f"balanced_{cause}"] = math.hypot(whole[name], getattr(rows, name)) / math.sqrt(2)
    return {
        **whole,
        "row_error": rows.rel_error,
        "median_row_error": median,
        "balanced_error": math.hypot(*parts.values()),
        **parts,
        "bits_per_value": q.scheme.bits_per_value,
        "element_bits": element_bits(q.scheme) or math.nan,
    }


def balanced_error(q: Quantized) -> float:
    """Returns the root mean square of the whole tensor's relative error and its rows' `row_error`."""
    return scheme_row(q)["balanced_error"]


def median_row_error(q: Quantized) -> float:
    """Returns the median of the rows' relative errors, which a single outlier cannot decide."""
    return _row_errors(q)[1]


def _named_schemes(schemes: GivenSchemes) -> dict[str, Scheme]:
    if isinstance(schemes, Mapping):
        return {str(name): as_scheme(scheme) for name, scheme in schemes.items()}
    named: dict[str, Scheme] = {}
    is_one = isinstance(schemes, SchemeLike) or callable(schemes)
    for scheme in map(as_scheme, [schemes] if is_one else schemes):  # type: ignore[arg-type]
        name = str(scheme)
        if name in named and named[name] != scheme:  # two lambdas, say
            name = f"{name} {len(named) + 1}"
        named[name] = scheme
    return named


def compare_schemes(x: torch.Tensor, schemes: GivenSchemes = TRAINING_PRESETS) -> pd.DataFrame:
    """Returns a table with the `scheme_row` of each scheme on x. A mapping's keys name the rows."""
    rows = {}
    for name, scheme in _named_schemes(schemes).items():
        seed = 0 if scheme.rounding == "stochastic" else None
        rows[name] = scheme_row(quantize(x, scheme, seed))
    return pd.DataFrame.from_dict(rows, orient="index")


def leaders(table: pd.DataFrame) -> list[str]:
    """Returns the schemes in a table of `compare_schemes` that tie for the least balanced error."""
    return table.index[table.balanced_error <= TIE * table.balanced_error.min()].tolist()
