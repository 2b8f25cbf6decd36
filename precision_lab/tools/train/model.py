"""A small transformer, and a task for it that needs no download."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

VOCABULARY, CONTEXT, WIDTH, HEADS = 64, 16, 64, 2


class _TransformerBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(functional.layer_norm(x, (WIDTH,)))
        q, k, v = qkv.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        hidden = functional.gelu(self.up(functional.layer_norm(x, (WIDTH,))))
        return x + self.down(hidden)


class TinyTransformer(nn.Module):
    """One block that predicts the next token. Calling it on tokens gives the loss."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        with torch.device("meta"):  # torch's own initialisation would draw from the global generator
            self.embedding = nn.Embedding(VOCABULARY, WIDTH)
            self.positions = nn.Parameter(torch.empty(CONTEXT, WIDTH))
            self.block = _TransformerBlock()
            self.norm = nn.LayerNorm(WIDTH)
            self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.to_empty(device="cpu")
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in self.named_parameters():
            std = 0.5 if name.startswith(("embedding", "positions")) else 0.08
            nn.init.normal_(parameter, std=std, generator=generator)
        self.norm.reset_parameters()

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.norm(self.block(self.embedding(tokens[:, :-1]) + self.positions)))
        return functional.cross_entropy(logits[:, 1:].flatten(0, 1).float(), tokens[:, 2:].flatten())


# Each token follows from the two before it, by a random table that only just fits in the model.
_TABLE = np.random.default_rng(0).integers(VOCABULARY, size=(VOCABULARY // 2, VOCABULARY))


def tokens(sequences: int, seed: int, step: int) -> torch.Tensor:
    """Returns one step's batch of sequences, which is the same for the same seed and step."""
    result = np.random.default_rng([seed, step]).integers(VOCABULARY, size=(sequences, CONTEXT + 1))
    for t in range(2, CONTEXT + 1):
        result[:, t] = _TABLE[result[:, t - 2] % len(_TABLE), result[:, t - 1]]
    return torch.from_numpy(result)
