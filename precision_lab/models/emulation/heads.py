"""The layers that deployed models leave wide: the head, and the routers of experts."""

from ..tracing.layers import Layers

HEADS = ("lm_head", "head", "embed_out", "output", "output_layer", "proj_out", "classifier", "score")
GATES = ("gate", "shared_expert_gate")  # beside experts. Elsewhere a gate is a part of the MLP.


def is_head_or_router(layer: str, layers: Layers) -> bool:
    parts = layer.split(".")
    if "router" in parts:
        return True
    if parts[-1] in GATES:
        parent = layers.modules.get(".".join(parts[:-1]))
        return parent is not None and any("expert" in name for name, _ in parent.named_children())
    if any(part.isdigit() for part in parts[:-1]):  # it is inside one of the repeated blocks
        return False
    owner = layers.modules.get(layer)
    declared = getattr(layers.model, "get_output_embeddings", lambda: None)()
    return (declared is not None and owner is declared) or any(part in HEADS for part in parts)
