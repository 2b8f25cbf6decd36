"""Captures the sample tensors from SmolLM2. Needs `transformers` and a download."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import precision_lab as lab
from precision_lab import samples

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER, TOKENS = 11, 256  # this layer's MLP is where the model's massive activations begin
KEYS, QUERIES = 2048, 16
HEADS = (0, 0), (1, 3), (11, 0), (29, 6)  # each is a layer and a query head
ROOT = Path(__file__).parents[1]


def tokens_of(text: str, count: int) -> torch.Tensor:
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :count]
    assert tokens.shape[1] == count
    return tokens


def save(name: str, tensors: dict[str, torch.Tensor]) -> None:
    """NumPy has no bfloat16, so the file holds its bits."""
    bits = {k: v.detach().bfloat16().view(torch.int16).numpy() for k, v in tensors.items()}
    np.savez_compressed(ROOT / "precision_lab" / "core" / "data" / name, **bits)


def capture_training_step(model: Any) -> None:
    tokens = tokens_of(samples.text(), TOKENS)
    layer, seen = model.model.layers[LAYER], {}

    def keep(module: torch.nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        output.retain_grad()
        seen[module] = inputs[0], output

    down, query, norm = layer.mlp.down_proj, layer.self_attn.q_proj, layer.input_layernorm
    for module in down, query, norm:
        module.register_forward_hook(keep)
    model(tokens, labels=tokens).loss.backward()
    tensors = {
        "mlp_activation": seen[down][0][0],
        "attention_input": seen[query][0][0],
        "residual_stream": seen[norm][0][0],
        "mlp_weight": down.weight,
        "mlp_output_gradient": seen[down][1].grad[0],
        "query_weight_gradient": query.weight.grad,
    }
    save("smollm2.npz", tensors)


def capture_attention(model: Any) -> None:
    """The queries follow the last key, so each of them sees every key."""
    tokens = tokens_of(samples.text() + (ROOT / "LICENSE").read_text("utf-8"), KEYS + QUERIES)
    plan = {"*.sdpa": lab.recipe("fp32", attention="fp32")}
    with lab.emulate(model, plan, capture="*.sdpa", capture_mb=512) as run, torch.no_grad():
        model(tokens, logits_to_keep=1)
    heads = {}
    for layer in range(model.config.num_hidden_layers):
        q, k, v = (run.captured[f"model.layers.{layer}.self_attn.sdpa", x][0].bfloat16() for x in "qkv")
        for head in range(len(q)):
            shared = head * len(k) // len(q)
            heads[layer, head] = q[head, KEYS:], k[shared, :KEYS], v[shared, :KEYS]
    save(
        "smollm2_attention.npz",
        {
            f"layer {layer}, head {head}/{name}": x
            for layer, head in HEADS
            for name, x in zip("qkv", heads[layer, head], strict=True)
        },
    )
    print_survey(heads)


def print_survey(heads: dict[tuple[int, int], tuple[torch.Tensor, ...]]) -> None:
    """How typical the chosen heads are: FP8's error with each key repeated 64 times."""
    errors = {}
    for place, (q, k, v) in heads.items():
        once = lab.attention(q, k, v, "fp8")
        repeated = lab.attention(q, k.repeat(64, 1), v.repeat(64, 1), "fp8", hardware="h100")
        error = float((repeated.values - once.exact).norm() / once.exact.norm())
        errors[place] = {"IEEE sums, 2,048 keys": once.stats.rel_error, "h100, 131,072 keys": error}
    table = pd.DataFrame.from_dict(errors, orient="index")
    print(table.describe(), table.loc[list(HEADS)], sep="\n")


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    capture_attention(model)
    capture_training_step(model)


if __name__ == "__main__":
    main()
