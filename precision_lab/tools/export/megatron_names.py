"""Where Megatron keeps each layer of a model from transformers."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from precision_lab.models.tracing.layers import ATTENTION
from .request import Request

MAX_BLOCKS = 256  # how deep a model is taken to be when none is given
HEAD, ROUTER, SHARED_GATE = "output_layer", "mlp.router", "mlp.shared_experts.gate_weight"
EXPERTS = "mlp.experts.linear_fc1", "mlp.experts.linear_fc2"
_QKV, _PROJ, _LATENT_Q = (f"self_attention.linear_{part}" for part in ("qkv", "proj", "q_proj"))


def _mlp_names(prefix: str, megatron_prefix: str) -> dict[str, str]:
    layers = {"gate_proj": "linear_fc1", "up_proj": "linear_fc1", "down_proj": "linear_fc2"}
    return {f"{prefix}.{name}": f"{megatron_prefix}.{fused}" for name, fused in layers.items()}


_LLAMA = {
    **{f"self_attn.{part}_proj": _QKV for part in "qkv"},
    "self_attn.o_proj": _PROJ,
    "self_attn.q_a_proj": "self_attention.linear_q_down_proj",
    "self_attn.q_b_proj": "self_attention.linear_q_up_proj",
    "self_attn.kv_a_proj_with_mqa": "self_attention.linear_kv_down_proj",
    "self_attn.kv_b_proj": "self_attention.linear_kv_up_proj",
    **_mlp_names("mlp", "mlp"),
    "mlp.experts.gate_up_proj": EXPERTS[0],
    "mlp.experts.down_proj": EXPERTS[1],
}
_DEEPSEEK = {**_LLAMA, "mlp.gate": ROUTER, **_mlp_names("mlp.shared_experts", "mlp.shared_experts")}
_QWEN = {
    **_LLAMA,
    "mlp.gate": ROUTER,
    "mlp.shared_expert_gate": SHARED_GATE,
    **_mlp_names("mlp.shared_expert", "mlp.shared_experts"),
}
_GPT_OSS = {**_LLAMA, "mlp.router": ROUTER}
_GPT2 = {
    "attn.c_attn": _QKV,
    "attn.c_proj": _PROJ,
    "mlp.c_fc": "mlp.linear_fc1",
    "mlp.c_proj": "mlp.linear_fc2",
}
# For each family of models: the prefix of its blocks, and Megatron's module for each layer of a block.
_FAMILIES = [
    ("model.layers", _DEEPSEEK),
    ("model.layers", _QWEN),
    ("model.layers", _GPT_OSS),
    ("transformer.h", _GPT2),
]
_MEGATRON_MODULES = {**_DEEPSEEK, **_QWEN, **_GPT_OSS, **_GPT2, **_mlp_names("mlp.experts", "mlp.experts")}
_IN_BLOCK = re.compile(r"(?:model\.|transformer\.)?(?:layers|h)\.([0-9]+)\.(.+)")
_UNKNOWN = "only Llama's and GPT-2's layers, latent attention and experts have a known name in Megatron"
_NEVER_QUANTISED = "Megatron never quantises a router or the gate of a shared expert"


class MegatronLocation(NamedTuple):
    """Where Megatron keeps one layer of the user's model."""

    layer: str  # the user's name for it
    block: str  # the number of its block, or "" for the head
    module: str  # Megatron's name within the block

    @property
    def is_gate(self) -> bool:
        """Whether it is a router or the gate of a shared expert, which Megatron never quantises."""
        return self.module in (ROUTER, SHARED_GATE)


def locate_layers(request: Request) -> list[MegatronLocation]:
    """Returns where Megatron keeps each layer. Without a model, the layers are inferred from the globs.

    Refuses a layer that Megatron has no name for, and a router with a quantised recipe.
    """
    return _assumed_locations(request) if request.layers is None else list(_model_locations(request))


def weights_without_location(request: Request) -> list[str]:
    """Returns the bare weights outside the blocks, such as position tables, that have a quantised recipe."""
    outside = (name for name in request.bare_weights if name != "lm_head" and not _IN_BLOCK.fullmatch(name))
    return [name for name in outside if (planned := request[name]) and planned.is_quantised]


def _location(request: Request, name: str) -> MegatronLocation | None:
    if name == "lm_head":
        return MegatronLocation(name, "", HEAD)
    if not (parts := _IN_BLOCK.fullmatch(name)):
        return None
    module = _MEGATRON_MODULES.get(re.sub(r"^mlp\.experts\.[0-9]+\.", "mlp.experts.", parts[2]))
    if module == _QKV and name.removesuffix("q_proj") + "kv_b_proj" in request.modules:
        module = _LATENT_Q
    return MegatronLocation(name, parts[1], module) if module else None


def _model_locations(request: Request) -> Iterator[MegatronLocation]:
    linears = set(request.linears)
    for name in (*request.linears, *request.bare_weights):
        planned, location = request[name], _location(request, name)
        if location:
            if planned and planned.is_quantised:
                if location.is_gate:
                    raise planned.refusal_to_quantise(_NEVER_QUANTISED, name)
                planned.require_sides(name, tuple(request.weights[name].shape[-2:]))
            yield location
        elif name in linears:
            if planned:
                raise planned.refusal(_UNKNOWN, name)
        elif name in request.stacks and request.quantised:
            raise request.quantised[0].refusal(f"its experts would follow the flags, and {_UNKNOWN}", name)
        elif planned and planned.is_quantised and not _may_be_a_table(request, name):
            raise planned.refusal_to_quantise(_UNKNOWN, name)


def _may_be_a_table(request: Request, name: str) -> bool:
    """Returns whether a bare weight looks like a table of positions or biases, which is in no product."""
    if name in request.globs or name in request.modules:
        return False
    return "bias" in name or not _IN_BLOCK.fullmatch(name)


def _family_locations(prefix: str, modules: dict[str, str]) -> list[MegatronLocation]:
    """Returns the location of every layer that the blocks of a model of this family could have."""
    pairs = list(modules.items())
    if "self_attn.q_proj" in modules:  # latent attention does not fuse it with K and V
        pairs.append(("self_attn.q_proj", _LATENT_Q))
    return [
        MegatronLocation(f"{prefix}.{block}.{name}", str(block), module)
        for block in range(MAX_BLOCKS)
        for name, module in pairs
    ]


def _assumed_locations(request: Request) -> list[MegatronLocation]:
    """Returns the locations in the first family of models in which every glob covers something."""
    unmatched_by_family = []
    for prefix, modules in _FAMILIES:
        locations = _family_locations(prefix, modules)
        if request.globs_covering(["lm_head"]) - {"*"}:  # "*" alone does not say that there is a head
            locations.append(MegatronLocation("lm_head", "", HEAD))
        attention = "self_attn" if "self_attn.q_proj" in modules else "attn"
        quantisable = [location.layer for location in locations if not location.is_gate]
        quantisable += [f"{prefix}.{block}.{attention}.{ATTENTION}" for block in range(MAX_BLOCKS)]
        quantisable_globs = request.globs_covering(quantisable)
        gate_globs = request.globs_covering(location.layer for location in locations if location.is_gate)
        unmatched = [
            glob for glob in request.globs if glob not in gate_globs and glob not in quantisable_globs
        ]
        if not unmatched:
            for glob, planned in request.globs.items():
                if planned.is_quantised and glob not in quantisable_globs:
                    raise planned.refusal_to_quantise(_NEVER_QUANTISED, glob)
            return locations
        unmatched_by_family.append(unmatched)
    glob = min(unmatched_by_family, key=len)[0]  # from the family that comes closest
    if re.search(r"experts\.(\w+\.)?[0-9\[?]", glob):
        raise request.globs[glob].refusal("the experts of a stack share a layer. Name the whole stack", glob)
    raise request.globs[glob].refusal(_UNKNOWN, glob)
