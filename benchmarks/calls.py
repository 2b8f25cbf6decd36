"""Counts the Python calls that `emulate` adds to a model's pass, for each of its products."""

import cProfile
import pstats
from collections.abc import Callable, Iterator
from contextlib import nullcontext

import torch
from timing import table
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import precision_lab as lab

RECIPES = ["fp8", "fp8_rowwise", "mxfp8", "nvfp4"]
SIZES = {"hidden_size": 128, "num_hidden_layers": 8, "num_attention_heads": 4, "vocab_size": 256}


def calls(run: Callable[[], object]) -> int:
    """Those of a third pass, by which everything has been decided."""
    run(), run()
    with cProfile.Profile() as profile:
        run()
    return pstats.Stats(profile).total_calls


def models() -> Iterator[tuple[str, nn.Module, torch.Tensor, int]]:
    """Each model with its input and its number of products. A stack of experts counts as one."""
    ids = torch.randint(256, (2, 32))
    yield (
        "20 linear layers",
        nn.Sequential(*(nn.Linear(128, 128) for _ in range(20))),
        torch.randn(64, 128),
        20,
    )
    configs = {
        "Llama": (AutoConfig.for_model("llama", **SIZES, intermediate_size=256), 7),
        "GPT-2": (AutoConfig.for_model("gpt2", **SIZES, bos_token_id=0, eos_token_id=0), 4),
    }
    for experts in 8, 128:
        routing = {"num_experts": experts, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        configs[f"Qwen3-MoE, {experts} experts"] = AutoConfig.for_model("qwen3_moe", **SIZES, **routing), 7
    for name, (config, products) in configs.items():
        yield name, AutoModelForCausalLM.from_config(config), ids, products * config.num_hidden_layers + 1


def row(name: str, model: nn.Module, x: torch.Tensor, products: int) -> list[str]:
    weights = [parameter.data for parameter in model.parameters()]

    def step() -> None:
        model(x)[0].sum().backward()
        torch._foreach_mul_(weights, 1.0001)  # as an optimiser does, so that no cached scale serves again

    counts = []
    for context in nullcontext(), *(lab.emulate(model, recipe) for recipe in RECIPES):
        with context:
            counts.append((calls(lambda: model(x)), calls(step)))
    (plain_forward, plain_step), *others = counts
    cells = (
        f"{(forward - plain_forward) / products:.0f} / {(step - plain_step) / products:.0f}"
        for forward, step in others
    )
    return [name, *cells]


if __name__ == "__main__":
    torch.manual_seed(0)
    table(
        "Python calls for each product: forward / a whole step",
        ["Model", *RECIPES],
        (row(*case) for case in models()),
    )
