"""Times a forward and backward pass of mixtures of experts under each recipe, beside plain float32."""

from collections.abc import Iterator
from contextlib import nullcontext

import torch
from models import RECIPES, seconds
from timing import machine, table
from transformers import AutoConfig, AutoModelForCausalLM

import precision_lab as lab

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Experts, experts for each token, and the two sides of an expert, in two blocks of Qwen3-MoE.
MIXTURES = [(8, 2, 1024, 2048), (32, 4, 1024, 512), (128, 8, 1024, 256), (64, 4, 256, 128)]
TOKENS = 64, 512


def models() -> Iterator[tuple[str, torch.nn.Module, int, int]]:
    for experts, chosen, hidden, width in MIXTURES:
        sizes = {"hidden_size": hidden, "num_hidden_layers": 2, "num_attention_heads": 8, "vocab_size": 4096}
        routing = {"num_experts": experts, "num_experts_per_tok": chosen, "moe_intermediate_size": width}
        config = AutoConfig.for_model("qwen3_moe", **sizes, **routing)
        yield (
            f"Qwen3-MoE, {experts} of {hidden}×{width}",
            AutoModelForCausalLM.from_config(config),
            experts,
            chosen,
        )
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32, num_hidden_layers=4)
    yield "Granite 1B's first 4 blocks, 32 of 1024×512", model, 32, 8


def rows() -> Iterator[list[str]]:
    for name, model, experts, chosen in models():
        for tokens in TOKENS:
            ids = torch.randint(4096, (tokens // 64, 64))
            batch = {"input_ids": ids, "labels": ids}
            contexts = {"fp32": nullcontext(), **{recipe: lab.emulate(model, recipe) for recipe in RECIPES}}
            rounds = [{key: seconds(model, batch, each) for key, each in contexts.items()} for _ in range(4)]
            times = {key: min(each[key] for each in rounds[1:]) for key in contexts}
            ratios = (f"{times[recipe] / times['fp32']:.2f}×" for recipe in RECIPES)
            yield [name, str(tokens), str(tokens * chosen // experts), f"{times['fp32']:.2f}", *ratios]


if __name__ == "__main__":
    torch.manual_seed(0)
    print(machine("cpu"))
    table(
        "Mixtures of experts: forward and backward, as time ÷ plain fp32",
        ["Model and experts", "Tokens", "For each expert", "fp32, s", *RECIPES],
        rows(),
    )
