"""The checks of the lessons' repairs. Each returns whether it passed, and what it measured."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import samples, studies
from ..backends import quantize
from ..common.display import percent
from ..formats import Format
from ..ops.cast import cast
from ..ops.delayed import DelayedScaler
from ..ops.scheme import Scheme
from . import specimens
from .specimens import error, seeded

Verdict = tuple[bool, str]


class Exercise(NamedTuple):
    judge: Callable[[Any], Verdict]
    hints: tuple[str, ...]


EXERCISES: dict[str, Exercise] = {}


def _exercise(*hints: str) -> Callable[[Callable[[Any], Verdict]], None]:
    return lambda judge: EXERCISES.update({judge.__name__: Exercise(judge, hints)})


@_exercise(
    "The exponent bits set the range, and the mantissa bits the spacing.",
    "fp16 reaches far enough. Keep its exponent.",
)
def twelve_bits(format: Format) -> Verdict:
    whole = torch.arange(129.0)
    wrong = int((cast(whole, format) != whole).sum())
    said = (
        f"It has {format.bits} bits, reaches {format.max:,.6g}, and changes "
        f"{wrong} of the whole numbers up to 128."
    )
    return format.bits == 12 and format.max >= 60_000 and not wrong, said


@_exercise(
    "Which variable has to remember the small steps?", "Keep a float32 copy, and cast it only to return it."
)
def descend(function: Callable[..., torch.Tensor]) -> Verdict:
    """Many weights, so that stochastic rounding is judged by its mean."""
    ends = [function(torch.full((4096,), start).bfloat16(), 1e-4, 1000) for start in (1.0, 0.5)]
    first, second = (float(end.float().mean()) for end in ends)
    said = f"From 1 and 0.5 it reaches {first:.3g} and {second:.3g}, and should reach 0.9 and 0.4."
    if any(float(end.float().std()) > 0.03 for end in ends) or ends[0].dtype != torch.bfloat16:
        return False, f"{said} It must return bfloat16 weights that stay together."
    return abs(first - 0.9) < 0.004 and abs(second - 0.4) < 0.004, said


@_exercise("When is the product rounded: before .float() or after?", "Widen both operands before the @.")
def head(function: Callable[..., torch.Tensor]) -> Verdict:
    inputs = specimens.distillation()
    got = specimens.loss_and_gradient(function, *inputs)[1]
    wrong = error(got, specimens.loss_and_gradient(lambda x, w: x.double() @ w.double().T, *inputs)[1])
    return wrong < 0.01, f"The gradient is off by {percent(wrong)}, and must be within 1%."


@_exercise(
    "Short sums lose little. Make many of them.",
    "Split K into runs of 128, and add their results in float32.",
)
def long_sum(function: Callable[..., torch.Tensor]) -> Verdict:
    a, b = (cast(seeded(*shape, uniform=True), "e4m3") for shape in ((8, 4096), (4096, 8)))
    got, exact = function(a, b), a.double() @ b.double()
    wrong = error(got, exact)
    if not (got < exact * (1 - 1e-6)).all():  # these cores truncate, so each of their sums falls short
        return False, "These are not the sums of an H100's FP8 cores. Keep the products on them."
    return wrong < 0.002, f"The sum is off by {percent(wrong)}, and must be within 0.2%."


@_exercise(
    "copy_in casts with the scale that the scaler has now.", "Before the copy: record_amax, then update."
)
def load(function: Callable[..., Any]) -> Verdict:
    errors = [0.0, 0.0]
    for size in 0.2, 1e-6, 1e5:
        scaler, weights = DelayedScaler(), size * seeded(64, 64)
        scaler.quantize(weights / 10)
        scaler.update()
        casts = function(scaler, weights).values, scaler.quantize(weights).values
        errors = [
            max(worst, float((x - weights).norm() / weights.norm()))
            for worst, x in zip(errors, casts, strict=True)
        ]
    said = "The stored weights are off by {}, and the next cast by {}. Both must be within 3%.".format(
        *map(percent, errors)
    )
    return max(errors) < 0.03, said


@_exercise(
    "Smaller blocks isolate outliers, but each costs a scale.",
    "A power-of-two scale wastes part of so short a range. Try scale='e4m3'.",
)
def small_scheme(scheme: Scheme) -> Verdict:
    typical = studies.median_row_error(quantize(samples.llm()["mlp_activation"], scheme))
    said = (
        f"It takes {scheme.bits_per_value:.3g} bits a value, and the median row is off by {percent(typical)}."
    )
    return scheme.bits_per_value <= 4.5 and typical < 0.1, said


@_exercise(
    "The tower needs bf16 pixels. Who else needs anything?", "lab.cast_inputs(batch, 'bf16', keep=[...]).tree"
)
def prepare(function: Callable[..., dict[str, torch.Tensor]]) -> Verdict:
    wrong = specimens.score_error(specimens.run_under("none", function(specimens.vision_batch())))
    return wrong < 0.02, f"The model runs. Its scores are off by {percent(wrong)}, and must be within 2%."


@_exercise(
    "Look up the preset only where no dtype was given.",
    "Check each entry of the table against its own name.",
)
def resolve(function: Callable[..., torch.dtype]) -> Verdict:
    cases: dict[tuple[str, torch.dtype | None], torch.dtype] = {
        ("fp32", None): torch.float32,
        ("fp16", None): torch.float16,
        **{(name, None): torch.bfloat16 for name in ("fp8", "mxfp8", "nvfp4")},
        ("fp8", torch.float16): torch.float16,
        ("fp32", torch.bfloat16): torch.bfloat16,
    }
    for flags, expected in cases.items():
        if (got := function(*flags)) != expected:
            return False, f"resolve{flags} gives {got}, not {expected}."
    return True, "Each name means what it says, and an explicit dtype wins."


# For lesson 9: each function's arguments, and what it is meant to compute.
MYSTERIES: dict[str, tuple[Callable[[], list[torch.Tensor]], Callable[..., torch.Tensor]]] = {
    "cosine": (
        lambda: [(40 * seeded(4, 64)).half(), (40 * seeded(4, 64) + 20 * seeded(4, 64, seed=1)).half()],
        lambda a, b: torch.cosine_similarity(a, b),
    ),
    "spread": (lambda: [3000 + seeded(4, 256)], lambda x: x.std(1, correction=0)),
    "average": (lambda: [(2 + seeded(4) / 2 + seeded(1000, 4, seed=1)).bfloat16()], lambda x: x.mean(0)),
    "attend": (
        lambda: [(8 * seeded(16, 4)).half(), seeded(16, 4, seed=1).half()],
        lambda s, v: (s.softmax(0) * v).sum(0),
    ),
}
