"""The lines of a log. Each is one JSON object: a header for each start, and then one for each step.

A header has `version`, `recipes`, `limits` and `stacks`. A step has `step`, and any of these:

- `tensors`: the [layer, tensor] pairs that are new. All are numbered in the order of the log.
- `amax`: a float32 for each of those, or NaN, in base64
- `casts`: records of `CAST`, in base64. Recipes are numbered in the order of the headers.
- `scalars`: numbers by name
- `unseen`: the weights whose products were not measured, and `notes`: what else was not
"""

import base64
from typing import Any

import numpy as np

LOG_VERSION = 2
TENSORS = "x", "weight", "dy"
COUNTS = "count", "nonfinite_count"
MEASURES = (
    "amax",
    "clipped_fraction",
    "flushed_fraction",
    "subnormal_fraction",
    "overflow_fraction",
    "rel_error",
    "clipped_error",
    "flushed_error",
    "rounded_error",
    "bias",
    "scale",
    "row_error",
    "overshoot",
)
CAST = np.dtype(
    [
        ("place", "<u4"),
        ("recipe", "<u2"),
        ("is_sample", "u1"),  # if not, it is there because a delayed scale was overshot
        *((name, "<i8") for name in COUNTS),
        *((name, "<f4") for name in MEASURES),
    ]
)
AMAX = np.dtype("<f4")


def packed(array: np.ndarray) -> str:
    return base64.b64encode(array.tobytes()).decode()


def unpacked(text: str, dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype)


def balanced_errors(casts: Any) -> np.ndarray:
    """Returns each cast's error with the whole tensor and its rows counting alike, as in the explorer.

    A weight's rows are not measured, so its error is the whole tensor's.
    """
    whole, rows = casts["rel_error"], casts["row_error"]
    return np.where(np.isnan(rows), whole, np.hypot(whole, rows) * np.float32(0.5**0.5))
