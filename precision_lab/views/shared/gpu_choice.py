"""The controls with which the GEMM and Attention tabs choose the GPU to emulate."""

from collections.abc import Callable, Iterable
from typing import Any

from precision_lab.core.hardware import GPU, GPUS
from .controls import Buttons, Dropdown

GpuChoice = str | GPU  # a name in GPUS, "" for IEEE sums, or a user's own GPU


def gpu_choice(gpu: GPU | None) -> GpuChoice:
    """Returns the value of the button that stands for a recipe's GPU."""
    if gpu is None:
        return ""
    return gpu.name if GPUS.get(gpu.name) == gpu else gpu


class GpuControls:
    """The GPU and its promotion. Settings that the user's GPU cannot run displace it for a while."""

    def __init__(self, intervals: Iterable[int], unit: str = "") -> None:
        self._gpu = Buttons("GPU", ["", *GPUS], "h100", lambda gpu: str(gpu) or "none: IEEE sums")
        self._interval = Dropdown(
            "Promote to fp32", [0, *intervals], 0, lambda n: f"every {n:,}{unit}" if n else "never"
        )
        self.controls = {"hardware": self._gpu, "promote_every": self._interval}
        self._wanted = self._gpu.value

    def keep_choice(self) -> None:
        """Takes the GPU as the user's choice. It stays even if it cannot run, so that its refusal shows."""
        self._wanted = self._gpu.value
        self._interval.disabled = not self._gpu.value

    def move_to_able(self, can_run: Callable[[GpuChoice], bool]) -> None:
        """Chooses the user's GPU if it can run the settings, or else the newest one that can."""
        choices = self._wanted, *reversed(GPUS), ""
        self._gpu.value = next(gpu for gpu in choices if not gpu or can_run(gpu))
        self._interval.disabled = not self._gpu.value

    def promotion(self, gpu: GpuChoice) -> dict[str, Any]:
        """Returns `promote_every` as a keyword argument, where it applies."""
        return {"promote_every": self._interval.value} if gpu and self._interval.value else {}

    @property
    def notice(self) -> str:
        """The sentence that says why the figure is not for the GPU that the user chose, or ""."""
        if self._gpu.value == self._wanted:
            return ""
        if self._gpu.value:
            return f"{self._wanted} cannot run this, so it runs as {self._gpu.value}."
        return "No GPU's tensor cores run this, so it runs with IEEE sums."
