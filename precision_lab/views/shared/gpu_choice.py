"""What the GEMM and Attention tabs share in choosing the GPU to emulate."""

import ipywidgets as widgets

from precision_lab.core.hardware import GPU, GPUS
from .controls import buttons

GpuChoice = str | GPU  # a name in GPUS, "" for IEEE sums, or a user's own GPU
FIRST_GPU = "h100"


def gpu_buttons() -> widgets.ToggleButtons:
    return buttons("GPU", [("none: IEEE sums", ""), *((name, name) for name in GPUS)], FIRST_GPU)


def gpu_choice(gpu: GPU | None) -> GpuChoice:
    """Returns the value of the button that stands for a recipe's GPU."""
    if gpu is None:
        return ""
    return gpu.name if GPUS.get(gpu.name) == gpu else gpu


def substitution_notice(wanted: GpuChoice, used: GpuChoice) -> str:
    """Returns the sentence that says why the figure is not for the GPU that the user chose."""
    if used:
        return f"{wanted} cannot run this, so it runs as {used}."
    return "No GPU's tensor cores run this, so it runs with IEEE sums."
