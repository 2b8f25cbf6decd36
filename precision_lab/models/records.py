"""The statistics of a run, merged by step, layer, product and tensor."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from ..formats import E4M3
from ..kernels import Totals
from ..ops.quantize import Quantized
from ..ops.stats import QuantizeStats

if TYPE_CHECKING:
    import pandas

KEYS = ["step", "layer", "product", "tensor", "backend"]
Entry = tuple[tuple[Any, ...], int, Any, Any, float]  # key, count, totals, largest scale, divisor of amax


def entry(key: tuple[Any, ...], q: Quantized) -> Entry:
    """Holds nothing of the tensor's size. On a GPU it reads nothing, which would wait for the kernel."""
    totals = q._totals
    scale: Any = q.scales.max() if q.scales.numel() else 0.0
    if q.values.is_cpu:
        totals, scale = totals.tolist(), float(scale)
    return key, q.values.numel(), totals, scale, E4M3.max * q.scheme.format.max * (q.scheme.scale == "e4m3")


def rows(entries: Iterable[Entry], group: Any = None) -> list[dict[str, Any]]:
    """With a group, every rank must call this, and each gets the statistics of all."""
    plain = [(key, n, t if isinstance(t, list) else t.tolist(), float(s), d) for key, n, t, s, d in entries]
    if group is not None:
        parts: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(parts, plain, group)
        plain = [item for part in parts for item in part]
    merged: dict[tuple[Any, ...], tuple[int, list[float], float]] = {}
    for key, count, totals, scale, divisor in plain:
        scale *= totals[-1] / divisor if divisor else 1
        if key in merged:
            before, sums, largest = merged[key]
            totals = [*map(sum, zip(sums[:-1], totals[:-1], strict=True)), max(sums[-1], totals[-1])]
            count, scale = count + before, max(scale, largest)
        merged[key] = count, totals, scale
    result = []
    for key, (count, totals, scale) in merged.items():
        stats = QuantizeStats.from_totals(Totals(*totals), count)
        result.append(
            {**dict(zip(KEYS, key, strict=True)), "scale": scale, **vars(stats), "sqnr_db": stats.sqnr_db}
        )
    return result


def table(entries: Iterable[Entry], group: Any = None) -> "pandas.DataFrame":
    import pandas

    return pandas.DataFrame(
        rows(entries, group), columns=[*KEYS, "scale", *QuantizeStats.__annotations__, "sqnr_db"]
    )
