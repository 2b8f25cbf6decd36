"""The judges of lessons 1 to 8. Each tries several inputs, chosen so that near misses fail."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from precision_lab.core import samples
from precision_lab.core.backends.quantize import quantize
from precision_lab.core.common.display import counted, dtype_name, number, percent
from precision_lab.core.formats import BF16, E4M3, FormatLike, get_format
from precision_lab.core.ops.casts.cast import cast
from precision_lab.core.ops.casts.delayed import DelayedScaler
from precision_lab.core.ops.casts.quantize import Quantized
from precision_lab.core.ops.casts.scheme import SchemeLike, get_scheme
from precision_lab.core.ops.default_device import default_device
from precision_lab.views import studies
from . import specimens
from .checking import NotYet, exercise, require_tensor, wrong_type
from .cores import require_h100_fp8, watched_work
from .specimens import error, seeded


@exercise
def twelve_bits(answer: FormatLike) -> str:
    format, whole = get_format(answer), torch.arange(129.0)
    if format.bits != 12:
        raise NotYet(f"With its sign it has {format.bits} bits, and must have 12.")
    if format.max <= 60_000:
        raise NotYet(
            f"Its range ends at {number(format.max, 6)}, short of 60,000.",
            "The exponent bits set the range, and the mantissa bits the spacing.",
            "fp16 reaches far enough. Keep its exponent.",
        )
    if changed := whole[cast(whole, format) != whole].tolist():
        raise NotYet(
            f"It changes {len(changed)} of the whole numbers up to 128, starting at {number(changed[0])}.",
            "Its range is more than you need. Which bits set the spacing?",
        )
    return f"It has 12 bits, reaches {number(format.max, 6)}, and holds every whole number up to 128."


@exercise
def descend(function: Callable[..., torch.Tensor]) -> str:
    """Returns what was measured.

    Each weight has many copies, so stochastic rounding is judged by its mean.
    """
    starts = 1.0, 0.5, -0.75
    for step, steps in (1e-4, 1000), (-5e-5, 1237), (0.125, 3):
        weights = torch.tensor(starts, dtype=torch.bfloat16)[:, None].repeat(1, 1024)
        ends = require_tensor(function(weights, step, steps), weights.shape)
        if ends.dtype != torch.bfloat16:
            raise NotYet(
                f"It returns {dtype_name(ends.dtype)} weights, and must return bfloat16.",
                "Cast once, at the very end.",
            )
        distance = abs(step * steps)
        for start, copies in zip(starts, ends.detach().double(), strict=True):
            reached, target = float(copies.mean()), start - step * steps
            spacing = BF16.eps * 2.0 ** math.floor(math.log2(max(abs(start), abs(target))))
            journey = f"{counted(steps, 'step')} of {number(step)} from {number(start)}"
            if not abs(reached - target) <= spacing / 2 + distance / 20:
                raise NotYet(
                    f"After {journey}, it is at {number(reached)} and should be at {number(target)}.",
                    "Which variable has to remember the small steps, and can it?",
                    "Keep a float32 copy, and cast it only to return it.",
                )
            if copies.std() > 2 * math.sqrt(distance * spacing):  # twice what stochastic rounding spreads
                raise NotYet(
                    f"After {journey}, equal weights lie anywhere from "
                    f"{number(float(copies.min()))} to {number(float(copies.max()))}.",
                    "Stochastic rounding needs new random bits at each step.",
                )
    return "The weights arrive in bfloat16, after small steps up, small steps down and large steps."


@exercise
def head(function: Callable[..., torch.Tensor]) -> str:
    def checked(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        logits = require_tensor(function(x, w), torch.Size([len(x), len(w)]))
        if x.requires_grad and not logits.requires_grad:
            raise NotYet("No gradient flows back through it to x.", "Leave out detach and no_grad.")
        return logits

    worst = 0.0
    for logit_size, distance in (3, 0.1), (30, 1), (10, 0.01):
        inputs = [x.to(default_device()) for x in specimens.distillation(logit_size, distance)]
        exact = specimens.loss_and_gradient(lambda x, w: x.double() @ w.double().T, *inputs)
        got = specimens.loss_and_gradient(checked, *inputs)
        for name, rel_error in ("gradient", error(got[1], exact[1])), ("loss", error(got[0], exact[0])):
            if not rel_error < 0.01:
                raise NotYet(
                    f"At logit size {logit_size} and teacher distance {distance}, the {name} is off by "
                    f"{percent(rel_error)}. It must be within 1%.",
                    "In which format is the product stored first?",
                    "Widen both operands to float32 before the @, and keep the result so.",
                )
            worst = max(worst, rel_error)
    return f"With large logits and with a close teacher, loss and gradient are within {percent(worst)}."


def _fp8_rows(rows: int, length: int, seed: int) -> torch.Tensor:
    """Returns positive E4M3 values that no scaling changes, since every run has the amax 448 / 512."""
    x = cast(0.875 * seeded(rows, length, seed=seed, uniform=True), E4M3)
    x[:, ::8] = 0.875
    return x


@exercise
def long_sum(function: Callable[..., torch.Tensor]) -> str:
    worst = 0.0
    for rows, length, columns in (8, 4096, 8), (3, 1124, 5), (4, 16384, 6):
        a, b = _fp8_rows(rows, length, 0), _fp8_rows(columns, length, 1).T.contiguous()
        exact = a.double() @ b.double()
        with watched_work() as work:
            got = require_tensor(function(a, b), exact.shape)
        last_terms = "K need not be a multiple of your run's length. What becomes of the last terms?"
        require_h100_fp8(work, rows * length * columns, "lab.gemm", last_terms)
        longest_run = max(item.run for item in work)
        rel_error = error(got.cpu(), exact)
        if rel_error < 1e-6 and longest_run >= 32:
            raise NotYet("It runs the H100's FP8 cores, but returns a sum that did not come from them.")
        if not rel_error < 0.002:
            too_long = (
                f"The cores add {longest_run:,} terms in a row. Short sums lose little: make many of them.",
                "Split K into runs of 128, and add their results in float32.",
            )
            short_enough = ("The runs are short enough. Is each term added once, and in which format?",)
            raise NotYet(
                f"Over {length:,} terms it is off by {percent(rel_error)}, and must be within 0.2%.",
                *(too_long if longest_run > 128 else short_enough),
            )
        worst = max(worst, rel_error)
    return f"On the H100's FP8 cores, sums of up to {length:,} terms are within {percent(worst)}."


def _require_faithful(q: Quantized, weights: torch.Tensor, when: str, hints: tuple[str, ...]) -> float:
    """Returns the mean error of a cast of the weights. Raises `NotYet` if it clipped them or is 3% off."""
    limit, largest = q.scheme.format.max * float(q.scales.max()), float(weights.abs().max())
    if limit < largest * (1 - 1e-5):
        extreme = float(weights.flatten()[weights.abs().argmax()])
        raise NotYet(f"{when}, a weight of {number(extreme)} is clipped at ±{number(limit)}.", *hints)
    rel_error = float((q.values - weights).abs().mean() / weights.abs().mean())
    if not rel_error < 0.03:
        raise NotYet(
            f"{when}, weights of up to {number(largest)} are off by {percent(rel_error)}, "
            "and must be within 3%.",
            f"The scale is set for values of up to {number(limit)}. Does it come from these weights?",
        )
    return rel_error


@exercise
def load(function: Callable[..., Any]) -> str:
    worst = 0.0
    # The std before and after the load, and one outlier, in units of the std.
    for algo, before, after, outlier in [
        ("max", 0.02, 0.2, 5),
        ("max", 0.02, 0.2, -12),
        ("most_recent", 0.02, 1e5, 12),
        ("most_recent", 0.02, 1e-7, -5),
    ]:
        scaler, weights = DelayedScaler(algo=algo), after * seeded(64, 64)
        weights[40, 7] = outlier * after
        scaler.quantize(before * seeded(64, 64, seed=1))
        scaler.update()
        old_scale = scaler.encode_scale
        stored = function(scaler, weights.clone())
        following = scaler.quantize(weights)
        if isinstance(stored, torch.Tensor) and torch.equal(stored, following.values):
            stored = following
        if not isinstance(stored, Quantized) or stored.scheme.format != E4M3:
            raise wrong_type(stored, "the FP8 weights that scaler.copy_in gives")
        require_tensor(stored.values, weights.shape)
        stale = ("copy_in casts with the scale that the scaler has now.", "First record_amax, then update.")
        too_small = ("The amax is the largest magnitude, whatever its sign, and leaves no weight out.",)
        for when, q in ("In the copy", stored), ("On the next step", following):
            is_stale = math.isclose(float(q.scales.max()) * old_scale, 1, rel_tol=1e-5)
            worst = max(worst, _require_faithful(q, weights, when, stale if is_stale else too_small))
    return f"Nothing is clipped, in the copy or on the next step. The weights are within {percent(worst)}."


@exercise
def small_scheme(answer: SchemeLike) -> str:
    scheme, worst = get_scheme(answer), 0.0
    for name in specimens.BLOCK_TENSORS:
        q = quantize(samples.llm()[name], scheme, 0 if scheme.rounding == "stochastic" else None)
        if scheme.bits_per_value > 4.5:
            if scheme.format.bits > 4:
                hint = f"A value of {scheme.format} takes {scheme.format.bits} bits by itself."
            else:
                hint = "An fp32 scale costs its block 32 bits, and an E4M3 or E8M0 scale 8."
            raise NotYet(
                f"With its scales it takes {number(scheme.bits_per_value)} bits a value, more than 4.5.", hint
            )
        typical = studies.median_row_error(q)
        if not typical < 0.1:
            large_blocks = scheme.block is None or not 0 < math.prod(scheme.block) <= 16
            hints = ["Smaller blocks confine an outlier, but each costs a scale."] if large_blocks else []
            if scheme.format != get_format("e2m1"):
                hints.append('Try the format "e2m1".')
            if scheme.hadamard or scheme.rounding != "nearest_even":
                hints.append("Try it with no transform, and rounding to nearest.")
            if scheme.scale != "e4m3":
                hints.append('Try scale="e4m3". It costs 8 bits, and is finer than a power of two.')
            raise NotYet(
                f"The median row of {name} is off by {percent(typical)}, and must be within 10%.", *hints
            )
        worst = max(worst, typical)
    return (
        f"It takes {number(scheme.bits_per_value)} bits a value, and is within {percent(worst)} on all four."
    )


@exercise
def prepare(function: Callable[..., dict[str, torch.Tensor]]) -> str:
    worst = 0.0
    for seed, (grid, first, apart) in enumerate([((8, 8), 8000, 1), ((6, 8), 70_000, 37), ((4, 4), 0, 301)]):
        batch = {
            "pixels": seeded(3, 64, 64, seed=seed),
            "grid": torch.tensor(grid),
            "positions": first + apart * torch.arange(64.0),
        }
        prepared = function({name: x.clone() for name, x in batch.items()})
        if not isinstance(prepared, Mapping):
            raise wrong_type(prepared, "the batch as a dict")
        if prepared.keys() != batch.keys():
            raise NotYet(f"The model needs {', '.join(batch)}, and gets {', '.join(prepared) or 'nothing'}.")
        try:
            scores = specimens.run_under("none", dict(prepared))
        except (RuntimeError, TypeError) as crash:
            raise NotYet(
                f"The model crashes. {specimens.crash_reason(prepared, crash)}",
                "Which of the three inputs meets a bf16 weight? Only that one needs a cast.",
            ) from None
        if len(scores) != math.prod(grid):
            raise NotYet(f"The model sees {len(scores)} patches of {math.prod(grid)}. Leave the grid alone.")
        rel_error = specimens.score_error(scores, batch)
        if not rel_error < 0.02:
            positions = prepared["positions"]
            moved = int((positions.double() != batch["positions"]).sum())
            hint = f"Your {dtype_name(positions.dtype)} positions differ from those given in {moved} places."
            raise NotYet(
                f"The model runs, but its scores are off by {percent(rel_error)}, and must be within 2%.",
                hint if moved else "The positions are intact. What else has changed?",
            )
        worst = max(worst, rel_error)
    return f"The model runs on early and late positions, and its scores are within {percent(worst)}."


@exercise
def resolve(function: Callable[..., torch.dtype]) -> str:
    dtypes = None, torch.float32, torch.bfloat16, torch.float16
    for dtype, (precision, preset) in itertools.product(dtypes, specimens.PRESETS.items()):
        got, expected = function(precision, dtype), dtype or preset.param_dtype.dtype
        if not isinstance(got, torch.dtype):
            raise wrong_type(got, f'a torch dtype for resolve("{precision}", {dtype})')
        if got != expected:
            if dtype:
                hint = "Look up the preset only where no dtype was given."
            else:
                hint = "Compare what each preset gives with the dtypes row of the table above."
            raise NotYet(f'resolve("{precision}", {dtype}) gives {got}, and should give {expected}.', hint)
    return "Each preset means what it says, and under each an explicit dtype wins."
