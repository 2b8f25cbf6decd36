"""`check_checkpoint`, which reads checkpoints and judges their saved FP8 scales."""

from typing import Any

from ..loading.load import Checkpoint, as_tensors
from .judge import judge
from .layers import find_layers
from .report import CheckpointReport


def check_checkpoint(path_or_state_dict: Checkpoint, other: Checkpoint | None = None) -> CheckpointReport:
    """Returns a report of what Transformer Engine's saved scales would do on the first step after a resume.

    With `other`, both are checked, and the report also shows what changed from the first to the second.
    """
    if other is None:
        given = {"state dict": path_or_state_dict}
    else:
        given = {"first": path_or_state_dict, "second": other}
    opened = [as_tensors(checkpoint, label) for label, checkpoint in given.items()]
    layers_of_each = [find_layers(tensors) for tensors in opened]
    delayed = [layer for layers in layers_of_each for layer in layers if layer.scales_weights]
    findings, checked = [], dict[str, list[dict[str, Any]]]()
    for tensors, layers in zip(opened, layers_of_each, strict=True):
        rows, faults = judge(tensors, layers, delayed)
        label = f"{tensors.source} (again)" if tensors.source in checked else tensors.source
        checked[label] = rows
        findings += faults
    return CheckpointReport(sorted(findings, key=lambda finding: -finding.severity), checked)
