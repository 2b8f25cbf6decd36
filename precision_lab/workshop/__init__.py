"""What the lessons use beside the library: questions, checks, and the code that they examine."""

from precision_lab.core.common.display import counted, number, percent
from . import exercises  # noqa: F401 (it fills the table that `check` reads)
from .cards import Check
from .checking import check
from .long_context import haystack
from .mysteries import mystery
from .questions import predict
from .repairs import choose_repair
from .session import DEVICE, begin
from .specimens import (
    BLOCK_TENSORS,
    POLICIES,
    PRESETS,
    VisionModel,
    crash_reason,
    distillation,
    error,
    loss_and_gradient,
    rope_error,
    run_under,
    score_error,
    seeded,
    vision_batch,
)

__all__ = [
    "BLOCK_TENSORS",
    "DEVICE",
    "POLICIES",
    "PRESETS",
    "Check",
    "VisionModel",
    "begin",
    "check",
    "choose_repair",
    "counted",
    "crash_reason",
    "distillation",
    "error",
    "haystack",
    "loss_and_gradient",
    "mystery",
    "number",
    "percent",
    "predict",
    "rope_error",
    "run_under",
    "score_error",
    "seeded",
    "vision_batch",
]
