"""The models, losses and inputs that the lessons examine."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from precision_lab.core.common.display import dtype_name
from precision_lab.core.common.errors import require_choice
from precision_lab.core.ops.casts.inputs import cast_inputs
from precision_lab.core.recipes import recipe
from .cards import gist

POLICIES = "none", "FSDP1", "FSDP2", "autocast", "selective"
BLOCK_TENSORS = "mlp_activation", "attention_input", "mlp_weight", "mlp_output_gradient"
# Those of lesson 8's script, which holds its parameters in bf16 under FP8 and FP4.
PRESETS = {name: recipe(name) for name in ("fp32", "fp16")} | {
    name: recipe(name, param_dtype="bf16", output_dtype="bf16") for name in ("fp8", "mxfp8", "nvfp4")
}


def seeded(*shape: int, seed: int = 0, uniform: bool = False) -> torch.Tensor:
    """Returns numbers like those of `torch.randn` or `torch.rand`, which are the same on every call."""
    return (torch.rand if uniform else torch.randn)(*shape, generator=torch.Generator().manual_seed(seed))


def jsd(student_logits: torch.Tensor, teacher_logits: torch.Tensor) -> torch.Tensor:
    """Returns the Jensen-Shannon divergence, averaged over the tokens."""
    p, q = teacher_logits.log_softmax(-1), student_logits.log_softmax(-1)
    mixture = torch.logaddexp(p, q) - math.log(2)
    return (p.exp() * (p - mixture) + q.exp() * (q - mixture)).sum(-1).mean() / 2


def distillation(logit_size: float = 3, distance: float = 0.1, inputs: str = "randn") -> list[torch.Tensor]:
    """Returns a student's and a teacher's hidden states, and their head, in bf16.

    With "rand", all three are uniform in [0, 1) as in the upstream test, and the other settings play no part.
    """
    require_choice("inputs", inputs, ("randn", "rand"))
    if inputs == "rand":
        return [
            seeded(rows, 512, seed=seed, uniform=True).bfloat16()
            for seed, rows in enumerate((256, 256, 1024))
        ]
    student = seeded(256, 64)
    teacher, head = student + distance * seeded(256, 64, seed=1), seeded(1024, 64, seed=2) * logit_size / 8
    return [student.bfloat16(), teacher.bfloat16(), head.bfloat16()]


def loss_and_gradient(
    head: Any, student: torch.Tensor, teacher: torch.Tensor, weight: torch.Tensor
) -> list[torch.Tensor]:
    """Returns the JSD between the student's and the teacher's logits, and its gradient for the student.

    The logits are `head(states, weight)`.
    """
    student = student.clone().requires_grad_()
    loss = jsd(head(student, weight), head(teacher, weight))
    return [loss.detach().double(), torch.autograd.grad(loss, student)[0].double()]


def error(got: torch.Tensor, exact: torch.Tensor) -> float:
    """Returns the largest error, as a share of the largest true value."""
    return float((got.double() - exact.double()).abs().max() / exact.double().abs().max())


def frequencies(size: int) -> torch.Tensor:
    return 10000 ** -torch.arange(0, 1, 2 / size)


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Returns x after RoPE. Like a fused kernel, it takes only float32 tables."""
    if cos.dtype != torch.float32:
        raise TypeError(f"The rotary kernel needs float32 tables, and got {cos.dtype}.")
    a, b = x.float().chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


class RotaryAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(64, 64, bias=False)

    def forward(self, hidden: torch.Tensor, rope: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        rotated = rotate(self.project(hidden), *rope)
        return rotated @ rotated.T


class VisionModel(nn.Module):
    """Patches of an image, placed late in a long context. It returns their attention scores."""

    def __init__(self) -> None:
        super().__init__()
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            self.tower, self.norm, self.attention = (
                nn.Conv2d(3, 64, 8, 8),
                nn.LayerNorm(64),
                RotaryAttention(),
            )

    def forward(self, pixels: torch.Tensor, grid: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        hidden = self.norm(self.tower(pixels).flatten(1).T)
        patches = torch.arange(len(hidden), device=grid.device)[: grid.prod()]
        angles = positions.float()[patches, None] * frequencies(64).to(grid.device)
        return self.attention(hidden[patches], (angles.cos(), angles.sin()))


def vision_batch(device: torch.device | str = "cpu") -> dict[str, torch.Tensor]:
    batch = {
        "pixels": seeded(3, 64, 64),
        "grid": torch.tensor([8, 8]),
        "positions": 8000 + torch.arange(64.0),
    }
    return {name: x.to(device) for name, x in batch.items()}


def run_under(policy: str, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """Returns the scores of a bf16 `VisionModel`, with the batch cast as this policy does by default.

    FSDP1 casts the floats that enter the root, and FSDP2 those that enter each sharded module.
    """
    require_choice("policy", policy, POLICIES)
    device = batch["pixels"].device
    model = VisionModel().to(device, torch.bfloat16)
    if policy == "FSDP2":
        model.attention.register_forward_pre_hook(lambda _, args: cast_inputs(args, "bf16").tree)
    if policy in ("FSDP1", "FSDP2", "selective"):
        batch = cast_inputs(batch, "bf16", keep=["positions"] if policy == "selective" else []).tree
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=policy == "autocast"):
        return model(**batch)


def crash_reason(batch: Mapping[str, torch.Tensor], crash: Exception) -> str:
    """Returns why the bf16 `VisionModel` raised on this batch. torch's message does not name the input."""
    if (dtype := batch["pixels"].dtype) != torch.bfloat16:
        return f"Its tower has bfloat16 weights, and the pixels are {dtype_name(dtype)}."
    if (dtype := batch["grid"].dtype).is_floating_point:
        return f"It slices with the grid, which is now {dtype_name(dtype)}. A slice needs integers."
    return gist(crash)


def score_error(scores: torch.Tensor, batch: Mapping[str, torch.Tensor] | None = None) -> float:
    """Returns the L2 error of a `VisionModel`'s scores against those of the model in float32.

    The batch is `vision_batch()` by default.
    """
    with torch.no_grad():
        exact = VisionModel()(**(batch or vision_batch()))
    return float((scores.detach().cpu() - exact).norm() / exact.norm())


def rope_error(narrowed: str, length: int, device: torch.device | str = "cpu") -> float:
    """Returns the L2 error of attention scores with "positions", "frequencies" or "tables" in bf16."""
    require_choice("ingredient", narrowed, ("nothing", "positions", "frequencies", "tables"))

    def scores(rounded: str, dtype: torch.dtype) -> torch.Tensor:
        def held(name: str, x: torch.Tensor) -> torch.Tensor:
            return (x.bfloat16() if name == rounded else x).to(device, dtype)

        def encoded(positions: torch.Tensor, seed: int) -> torch.Tensor:
            angles = held("positions", positions)[:, None] * held("frequencies", frequencies(128))
            tables = (held("tables", table).float() for table in (angles.cos(), angles.sin()))
            return rotate(seeded(len(positions), 128, seed=seed).to(device), *tables)

        everywhere = torch.linspace(0, length - 1, 1024).round()
        return functional.linear(encoded(torch.arange(length - 64.0, length), 0), encoded(everywhere, 1))

    got, exact = scores(narrowed, torch.float32), scores("", torch.float64)
    return float((got - exact).norm() / exact.norm())
