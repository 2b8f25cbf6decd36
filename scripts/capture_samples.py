"""Captures the sample tensors from one training step of SmolLM2. Needs `transformers` and a download."""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER, TOKENS = 11, 256  # this layer's MLP is where the model's massive activations begin
OUTPUT = Path(__file__).parents[1] / "precision_lab" / "data" / "smollm2.npz"
TEXT = """\
The harbour town kept two clocks, one on the church and one on the customs house, and they had not agreed \
since 1874. Fishermen set out by the first and were taxed by the second. Nobody minded until the railway \
came, and a timetable had to be printed.

A surveyor was sent for. She measured the noon shadow on eleven clear days, wrote the results in a green \
notebook, and found that both clocks were wrong: the church by 4 minutes, the customs house by 7. The \
council thanked her and voted to take the average.

Q: Why does a small error matter so much here?
A: Because it is added every day. A clock that loses three seconds an hour is more than seven hours behind \
after a year, although no single hour looks wrong.

def drift(seconds_per_hour, days):
    return seconds_per_hour * 24 * days / 3600

Years later the notebook turned up in an attic, with a recipe for herring on the last page: salt the fish \
overnight, rinse it twice, and lay it in vinegar with onion, pepper and a bay leaf. The museum now shows it \
open at that page, since visitors found the arithmetic dull and kept asking what she had eaten for lunch.
"""


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids[:, :TOKENS]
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
