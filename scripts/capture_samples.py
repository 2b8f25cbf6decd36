"""Captures the sample tensors from one training step of SmolLM2. Needs `transformers` and a download."""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from precision_lab import samples

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER, TOKENS = 11, 256  # this layer's MLP is where the model's massive activations begin
OUTPUT = Path(__file__).parents[1] / "precision_lab" / "data" / "smollm2.npz"


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(MODEL)(samples.text(), return_tensors="pt").input_ids[:, :TOKENS]
    assert tokens.shape[1] == TOKENS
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
    # NumPy has no bfloat16, so the file holds its bits.
    np.savez_compressed(
        OUTPUT, **{k: v.detach().bfloat16().view(torch.int16).numpy() for k, v in tensors.items()}
    )


if __name__ == "__main__":
    main()
