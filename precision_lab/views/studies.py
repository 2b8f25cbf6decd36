"""`lab.studies`: the numbers behind each figure, as tables and tensors."""

from .attention.numbers import AttentionStudy, attention_settings
from .delayed.numbers import delayed_scaling
from .gemm.numbers import compare_gpus, error_against_k
from .inputs.numbers import InputEffects
from .quantized_file.numbers import compare_quantized
from .tensor.numbers import as_matrix, block_map, magnitude_histogram
from .tensor.ranking import balanced_error, compare_schemes, median_row_error
from .watch.numbers import layer_history, watch_maps, watched_cast

__all__ = [
    "AttentionStudy",
    "InputEffects",
    "as_matrix",
    "attention_settings",
    "balanced_error",
    "block_map",
    "compare_gpus",
    "compare_quantized",
    "compare_schemes",
    "delayed_scaling",
    "error_against_k",
    "layer_history",
    "magnitude_histogram",
    "median_row_error",
    "watch_maps",
    "watched_cast",
]
