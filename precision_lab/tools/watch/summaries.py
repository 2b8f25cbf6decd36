"""What a measured step comes to, in a few numbers and notes."""

import math
from collections.abc import Collection
from typing import Any

from precision_lab.core.common.display import counted
from precision_lab.core.formats import FP16
from .log_writer import LayerTensor
from .measurer import StepSummary

ONLY_SAMPLES = (
    "The model is compiled, so only the last batch of each measured step is seen, and no amax between."
)
NO_DY = "No gradient could be followed through the compiled model. Give watch what torch.compile returned."
OWN_LOSS = "dy is that of the compiled model's own loss, before any loss scale or division among batches."
REENTRANT = "No gradient can be followed through a compiled model with reentrant checkpoints."
NO_CLOCK = "The steps of a compiled caller cannot be told apart. Give watch the optimiser."
NOTHING_SEEN = "No product was seen. If the model is compiled, give watch what torch.compile returned."


def notes_on(
    amaxes: dict[LayerTensor, float], notes: list[str], hidden: Collection[LayerTensor]
) -> list[str]:
    """Returns the notes, with one more if the step showed no product, or no dy for some layer.

    Tensors that are known to be `hidden` get no note.
    """
    layers_run = [layer for layer, tensor in amaxes if tensor == "x"]
    lack_dy = [layer for layer in layers_run if (layer, "dy") not in amaxes and (layer, "dy") not in hidden]
    if lack_dy and NO_DY not in notes and REENTRANT not in notes:
        layers = counted(len(lack_dy), "layer")
        return [*notes, f"No finite dy reached {layers}, such as {lack_dy[0] or 'the model'}."]
    return notes if amaxes else [*notes, NOTHING_SEEN]


def fp16_scalars(amaxes: dict[LayerTensor, float], ranks: list[StepSummary]) -> dict[str, float]:
    """Returns how far dy is from overflowing in fp16, and the share of it that fp16 would flush."""
    largest = max((amax for (_, tensor), amax in amaxes.items() if tensor == "dy"), default=0)
    nonzero = sum(rank.nonzero_dy for rank in ranks)
    flushed = nonzero - sum(rank.nonzero_dy_in_fp16 for rank in ranks)
    if not largest or not nonzero:
        return {}
    return {"fp16_headroom": FP16.max / largest, "fp16_flushed_fraction": flushed / nonzero}


def recipe_scalars(casts: list[dict[str, Any]]) -> dict[str, float]:
    """Returns the largest value of each measure, by recipe and tensor."""
    scalars: dict[str, float] = {}
    for cast in casts:
        for measure in "rel_error", "clipped_fraction", "flushed_fraction":
            name = f"{cast['recipe']}/{cast['tensor']}/{measure}"
            if not math.isnan(cast[measure]):
                scalars[name] = max(scalars.get(name, 0.0), cast[measure])
    return scalars
