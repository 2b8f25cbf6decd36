"""Delayed scaling over a whole trace at once."""

import numpy as np

from precision_lab.core.kernels.maths.arithmetic import FLOAT32_MAX, FLOAT32_MIN_NORMAL
from precision_lab.core.ops.casts.delayed import Delayed


def encode_scales(amaxes: np.ndarray, delayed: Delayed) -> np.ndarray:
    """Returns the scale that a `DelayedScaler` would have for steps × tensors, or NaN before it has one.

    As there, a step with an amax of 0 is no part of the history. Nor is one that has no finite amax.
    """
    from scipy.ndimage import maximum_filter1d

    scales = np.full(amaxes.shape[::-1], np.nan, np.float32)
    length = delayed.history if delayed.algo == "max" else 1
    for trace, result in zip(np.ascontiguousarray(amaxes.T), scales, strict=True):
        is_counted = np.isfinite(trace) & (trace > 0)
        largest = maximum_filter1d(trace[is_counted], length, mode="constant", origin=(length - 1) // 2)
        after = delayed.format.max * 2.0**-delayed.margin / largest.astype(float)
        scale_after = np.concatenate([[np.nan], after.clip(FLOAT32_MIN_NORMAL, FLOAT32_MAX)])
        counted_before = is_counted.cumsum() - is_counted
        result[:] = scale_after[counted_before]
    return scales.T
