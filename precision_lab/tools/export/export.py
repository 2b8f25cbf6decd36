"""`export`, and the targets that it writes for."""

from torch import nn

from precision_lab.core.common.errors import require_choice
from precision_lab.models.emulation.plan import PlanLike
from . import megatron, pytorch, torchao
from .request import Request
from .te.write import write as write_te

TARGETS = {"te": write_te, "torchao": torchao.write, "torch": pytorch.write, "megatron": megatron.write}


def export(recipe_or_plan: PlanLike, target: str, model: nn.Module | None = None) -> str:
    """Returns text to paste into a trainer: Python for "te", "torchao" and "torch", bash for "megatron".

    What the target cannot express exactly raises `Unsupported`. With `model`, the plan's globs and the shapes
    of the layers are checked too. `hardware` describes the card and not a setting, so it is left out.

    >>> "--fp8-recipe mxfp8" in export("mxfp8", "megatron")
    True
    """
    require_choice("target", target, TARGETS)
    request = Request(recipe_or_plan, target, model)
    text = TARGETS[target](request)
    request.require_known_heads()  # last, since passing the model would lift no other refusal
    return text
