"""Tensors to explore with no download."""

import pickle
from importlib.resources import files
from typing import Any

import numpy as np
import torch

from .common.errors import require_choice

DISTRIBUTIONS = (
    "normal",
    "heavy_tailed",
    "outlier_channels",
    "log_uniform",
    "tiny_gradients",
    "uniform_positive",
)


def _stored(file_name: str) -> dict[str, torch.Tensor]:
    with (files(__package__) / "data" / file_name).open("rb") as file, np.load(file) as arrays:
        return {name: torch.from_numpy(bits).view(torch.bfloat16) for name, bits in arrays.items()}


def llm() -> dict[str, torch.Tensor]:
    """Returns activations, a weight and gradients from layer 11 of SmolLM2-135M-Instruct, in bfloat16.

    The model is by Hugging Face, under Apache 2.0. Activations are tokens × channels, and
    `mlp_activation @ mlp_weight.T` is the layer's down projection.
    """
    return _stored("smollm2.npz")


def attention_heads() -> dict[str, dict[str, torch.Tensor]]:
    """Returns the "q", "k" and "v" of four heads of SmolLM2-135M-Instruct, after RoPE and in bfloat16.

    Each has the keys and values of 2,048 tokens, and the queries of the 16 that follow.
    """
    heads: dict[str, dict[str, torch.Tensor]] = {}
    for path, x in _stored("smollm2_attention.npz").items():
        head, _, name = path.partition("/")
        heads.setdefault(head, {})[name] = x
    return heads


def synthetic_head(keys: int = 131072) -> dict[str, torch.Tensor]:
    """Returns normally distributed "q", "k" and "v" for 16 queries, in bfloat16.

    V has a mean of 0.5, so its sum keeps growing with the number of keys.
    """
    q, k, v = (synthetic("normal", (tokens, 64), seed) for seed, tokens in enumerate((16, keys, keys)))
    return {"q": q.bfloat16(), "k": k.bfloat16(), "v": (v + 0.5).bfloat16()}


def synthetic(distribution: str, shape: tuple[int, ...] = (1024, 1024), seed: int = 0) -> torch.Tensor:
    """Returns a float32 tensor drawn from one of `DISTRIBUTIONS`."""
    require_choice("distribution", distribution, DISTRIBUTIONS)
    generator = np.random.default_rng(seed)
    x = generator.standard_normal(shape, np.float32)
    if distribution == "heavy_tailed":
        x = generator.standard_t(3, shape).astype(np.float32)
    elif distribution == "outlier_channels":
        x[..., 37::251] *= 300
    elif distribution == "log_uniform":
        x = np.sign(x) * np.exp2(generator.uniform(-20, 12, shape)).astype(np.float32)
    elif distribution == "tiny_gradients":
        x *= 1e-7
    elif distribution == "uniform_positive":
        x = generator.random(shape, np.float32)
    return torch.from_numpy(x)


def model_inputs(tokens: int = 8192) -> dict[str, object]:
    """Returns keyword arguments like those of a multimodal transformer, with RoPE's inputs for `tokens`."""
    positions = torch.arange(tokens, dtype=torch.float32)
    inv_freq = 10000 ** -torch.arange(0, 1, 1 / 64)
    angles = positions[-256:, None] * inv_freq
    return {
        "hidden_states": synthetic("normal", (256, 576)),
        "pixel_values": synthetic("uniform_positive", (3, 64, 64)),
        "rope": {"cos": angles.cos(), "sin": angles.sin(), "inv_freq": inv_freq, "positions": positions},
        "timesteps": torch.tensor([937.0, 999.0]),
        "image_grid": torch.tensor([[1, 257, 1001]]),
        "attention_mask": torch.ones(256, dtype=torch.bool),
    }


def first_layers(inputs: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Returns the rotated queries and the embeddings that a transformer first makes of `model_inputs`."""
    rope = inputs["rope"]
    first, second = inputs["hidden_states"][:, :128].chunk(2, dim=1)

    def rotated(cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=1)

    angles = rope["positions"][-len(first) :, None] * rope["inv_freq"]
    phases = inputs["timesteps"][:, None] * 10000 ** -torch.arange(0, 1, 1 / 64, device=first.device)
    patches = 2 * inputs["pixel_values"].reshape(-1, 192) - 1
    return {
        "RoPE from angles": rotated(angles.cos(), angles.sin()),
        "RoPE from tables": rotated(rope["cos"], rope["sin"]),
        "time embedding": torch.cat([phases.cos(), phases.sin()], dim=1),
        "patch embedding": patches @ synthetic("normal", (192, 64)).to(patches.device),
    }


def _extra_state(weight: torch.Tensor, is_reset: bool) -> torch.Tensor:
    """Returns a layer's pickled scales and amax histories, as Transformer Engine saves them."""
    state: dict[str, object] = {"extra_fp8_variables": {"fp8_max_fwd": 448, "fp8_max_bwd": 57344}}
    # Input, weight and output; then the gradients of the output and the input. A 0 is not cast to FP8.
    forward_amaxes, backward_amaxes = [4.5, weight.abs().max(), 0], [3e-4, 0]
    for direction, fp8_max, amaxes in ("fwd", 448, forward_amaxes), ("bwd", 57344, backward_amaxes):
        history = torch.tensor(amaxes) * torch.linspace(0.98, 1, 16)[:, None]
        history[0] = 0
        if is_reset:
            history.zero_()
        state[f"amax_history_{direction}"] = history
        state[f"scale_{direction}"] = torch.where(history[-1] > 0, fp8_max / history[-1], 1)
    return torch.frombuffer(bytearray(pickle.dumps(state)), dtype=torch.uint8)


def stale_checkpoint(healthy: bool = False) -> dict[str, torch.Tensor]:
    """Returns a state dict of four linear layers in Transformer Engine's layout, three of them with faults.

    The first layer is sound, the second's weights have outgrown their scale, the third's have shrunk far
    below it, and the fourth's state was reset. `healthy=True` gives the checkpoint from before any of that.
    """
    checkpoint = {}
    for layer, (growth, is_reset) in enumerate([(1, False), (10, False), (1e-5, False), (1, True)]):
        weight = synthetic("normal", (256, 256), seed=layer) * 0.02
        checkpoint[f"layers.{layer}.weight"] = weight if healthy else weight * growth
        checkpoint[f"layers.{layer}._extra_state"] = _extra_state(weight, is_reset and not healthy)
    return checkpoint


def text() -> str:
    """Returns about 270 tokens of prose, dialogue and code, written for this project."""
    return (files(__package__) / "data" / "harbour.txt").read_text("utf-8")
