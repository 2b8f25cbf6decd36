"""What a lesson's first cell arranges in the notebook around it."""

import traceback
from types import TracebackType
from typing import Any

import torch
from IPython import get_ipython
from IPython.display import HTML, display

from precision_lab.core.ops.default_device import default_device
from .cards import WRONG, card, code_block, explained, folded, learners_line

DEVICE = str(default_device())

# Run All makes the last cell the active one and scrolls to it. Running cell by cell does not, and is left be.
_BACK_TO_THE_TOP = """
setTimeout(() => {  // by then, this output is in the notebook
  const cells = [...(element.closest(".jp-Notebook")?.querySelectorAll(".jp-Cell") ?? [])];
  if (!cells.at(-1)?.classList.contains("jp-mod-active")) return;
  cells[0].focus({ preventScroll: true });
  element.closest(".jp-WindowedPanel-outer")?.scrollTo(0, 0);
});
"""


def _show_exception(
    shell: Any, kind: type, error: BaseException, trace: TracebackType, tb_offset: int | None = None
) -> list[str]:
    line = learners_line(error)
    details = code_block(line) if line else ""
    details += folded("The whole traceback", code_block("".join(traceback.format_exception(error))))
    display(HTML(card(WRONG, "✗ This cell stopped.", explained(error), details)))
    return []


def begin() -> torch.device:
    """Returns the device for a lesson, and prints it.

    In a notebook, Run All then leaves the learner at the top, and an exception shows as a short card.
    """
    if shell := get_ipython():
        shell.set_custom_exc((Exception,), _show_exception)
        display({"application/javascript": _BACK_TO_THE_TOP, "text/plain": ""}, raw=True)
    return default_device(verbose=True)
