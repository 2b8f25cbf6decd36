"""Ways to measure how far an array is from its exact values, and to write that error."""

import math

import numpy as np

from precision_lab.core.common.display import number, percent
from .. import thresholds


def error_text(error: float) -> str:
    """Returns a relative error as text."""
    if not math.isfinite(error):
        return "NaN or infinite"
    return percent(error) if error < 100 else f"{number(error, 2)} times its size"


def mask_entries(exact: np.ndarray) -> np.ndarray:
    """Returns which entries are huge negative numbers that stand for −∞ in a mask."""
    low = exact < thresholds.MASK
    is_mask = low.any() and not low.all() and np.nanmax(abs(exact[~low])) < -thresholds.MASK / 10
    return low & is_mask


def weighted_rms(x: np.ndarray, weights: np.ndarray) -> float:
    """Returns the root mean square under weights that sum to 1, with no overflow in the squares."""
    largest = abs(x).max(initial=0)
    return largest * math.sqrt(weights @ (x / largest) ** 2) if largest else 0.0


def distance(got: np.ndarray, exact: np.ndarray, weights: np.ndarray, floor: float) -> float:
    """Returns the worst of three relative errors: in the L2 norm, the mean, and the largest entry.

    L2 alone misses many small wrong entries, and one bad entry among many. A size below `floor` counts as
    `floor`.
    """
    wrong, size, floor = abs(got - exact), abs(exact), max(floor, 1e-300)
    return max(
        weighted_rms(wrong, weights) / max(weighted_rms(size, weights), floor),
        weights @ wrong / max(weights @ size, floor) * thresholds.TYPICAL_WEIGHT,
        wrong.max() / max(size.max(), floor),
    )


def typical_error(got: np.ndarray, exact: np.ndarray) -> float:
    """Returns the median entry's relative error, which no outlier hides.

    An entry far below the largest counts as wrong only if it has become zero.
    """
    size = abs(exact)
    judged = size > size.max() * thresholds.NEGLIGIBLE_ENTRY
    if not judged.any():
        return 0.0
    noticed = (size > size.max() * thresholds.SMALL_ENTRY) | (got == 0)
    return float(np.median((abs(got - exact) * noticed)[judged] / size[judged]))


def lost_variation(got: np.ndarray, exact: np.ndarray, lines: np.ndarray) -> float:
    """Returns the share of the exact values' spread, within each line, among entries that became equal."""
    if len(exact) < thresholds.POSITIONS:  # so few can be close by chance
        return 0.0
    low, high = np.quantile(exact, [thresholds.OUTLIERS, 1 - thresholds.OUTLIERS], method="nearest")
    bulk = (low <= exact) & (exact <= high)
    got, exact, lines = got[bulk], exact[bulk] / (max(-low, high) or 1), lines[bulk]

    def spread(labels: np.ndarray) -> float:
        _, first, group = np.unique(labels, return_index=True, return_inverse=True)
        offsets = exact - exact[first][group]  # exact where the values are close, as a mean would not be
        return float(np.std(offsets - (np.bincount(group, offsets) / np.bincount(group))[group]))

    whole = spread(lines)
    return spread(got + 1j * lines) / whole if whole > thresholds.SMALLEST_VARIATION else 0.0


def evenly_spaced(distinct: np.ndarray) -> bool:
    steps = np.diff(distinct)
    return len(steps) > 0 and bool(np.median(steps) < 1.01 * steps.min())


def merged_share(got: np.ndarray, exact: np.ndarray) -> float:
    """Returns the share of a run of whole numbers, such as positions, that has lost its identity."""
    if (exact != exact.round()).any() or not evenly_spaced(distinct := np.unique(exact)):
        return 0.0
    return max(1 - len(np.unique(got)) / len(distinct), 0.0)
