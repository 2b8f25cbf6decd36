"""The repairs to choose from on a page that has no cells to edit. Each is run, and judged by `check`."""

import textwrap
from typing import Any

import torch
from IPython.display import HTML

import precision_lab as lab
from precision_lab.core.common.errors import require_choice
from .cards import ASKED, Check, card, code_block, folded
from .checking import check


def _bodies(signature: str, *bodies: str) -> list[str]:
    """Returns the source of a function with this signature for each of the bodies."""
    return [f"def {signature}:\n{textwrap.indent(textwrap.dedent(body).strip(), '    ')}" for body in bodies]


REPAIRS = {
    "twelve_bits": [
        "mine = lab.Format(exponent_bits=8, mantissa_bits=3)",
        "mine = lab.Format(exponent_bits=5, mantissa_bits=7)",
        "mine = lab.Format(exponent_bits=5, mantissa_bits=6)",
        "mine = lab.Format(exponent_bits=6, mantissa_bits=5)",
    ],
    "descend": _bodies(
        "descend(weight, step, steps)",
        """
        for _ in range(steps):
            weight = (weight.float() - step).bfloat16()
        return weight
        """,
        """
        master = weight.float()
        for _ in range(steps):
            master = master - step
        return master.bfloat16()
        """,
        """
        master = weight.half()
        for _ in range(steps):
            master = master - step
        return master.bfloat16()
        """,
        """
        weight = weight * 1024
        for _ in range(steps):
            weight = weight - step * 1024
        return weight / 1024
        """,
    ),
    "head": _bodies(
        "head(x, w)",
        "return (x @ w.T).double()",
        "return (x.half() @ w.half().T).float()",
        "return (x.float() @ w.float().T).to(x.dtype)",
        "return x.float() @ w.float().T",
    ),
    "long_sum": _bodies(
        "long_sum(a, b)",
        """
        runs = zip(a.split(128, 1), b.split(128, 0))
        return sum(lab.gemm(x, y, inputs="fp8", hardware="h100").values for x, y in runs)
        """,
        """
        runs = zip(a.chunk(2, 1), b.chunk(2, 0))
        return sum(lab.gemm(x, y, inputs="fp8", hardware="h100").values for x, y in runs)
        """,
        'return lab.gemm(a, b, inputs="fp8", hardware="h100").values.double()',
        """
        runs = zip(a.split(128, 1), b.split(128, 0))
        return sum(lab.gemm(x, y, inputs="fp8", hardware="h100").values.bfloat16() for x, y in runs)
        """,
    ),
    "load": _bodies(
        "load(scaler, weights)",
        """
        stored = scaler.copy_in(weights)
        scaler.update()
        return stored
        """,
        """
        scaler.record_amax(weights.max().item())
        scaler.update()
        return scaler.copy_in(weights)
        """,
        """
        scaler.record_amax(weights.abs().max().item())
        scaler.update()
        return scaler.copy_in(weights)
        """,
        """
        scaler.record_amax(weights.abs().max().item())
        return scaler.copy_in(weights)
        """,
    ),
    "small_scheme": [
        'mine = lab.Scheme("e2m1", block=(1, 16), scale="fp32")',
        'mine = lab.Scheme("e2m1", block=(1, 16), scale="e4m3")',
        'mine = lab.Scheme("e2m1", block=(1, 16), scale="e8m0_up")',
        'mine = lab.Scheme("e2m1", block=(1, 64), scale="fp32")',
    ],
    "prepare": _bodies(
        "prepare(batch)",
        "return {name: x.bfloat16() if x.is_floating_point() else x for name, x in batch.items()}",
        'return batch | {"pixels": batch["pixels"].bfloat16(), "positions": batch["positions"].half()}',
        "return {name: x.float() if x.is_floating_point() else x for name, x in batch.items()}",
        'return batch | {"pixels": batch["pixels"].bfloat16()}',
    ),
    "resolve": _bodies(
        "resolve(precision, dtype=None)",
        """
        presets = {"fp32": torch.float32, "fp16": torch.float16}
        return presets.get(precision, dtype or torch.bfloat16)
        """,
        """
        presets = {"fp32": torch.float32, "fp16": torch.float16}
        return dtype or presets.get(precision, torch.bfloat16)
        """,
        """
        presets = {"fp32": torch.float32, "fp16": torch.bfloat16}
        return dtype or presets.get(precision, torch.bfloat16)
        """,
        """
        presets = {"fp32": torch.float32, "fp16": torch.float16}
        return presets.get(precision, torch.bfloat16)
        """,
    ),
    "cosine": _bodies(
        "cosine(a, b)",
        """
        lengths = (a * a).sum(1).float().sqrt() * (b * b).sum(1).float().sqrt()
        return (a.float() * b.float()).sum(1) / lengths
        """,
        """
        a, b = a / 100, b / 100
        lengths = (a * a).sum(1).sqrt() * (b * b).sum(1).sqrt()
        return (a.float() * b.float()).sum(1) / lengths
        """,
        """
        a, b = a.float(), b.float()
        lengths = (a * a).sum(1).sqrt() * (b * b).sum(1).sqrt()
        return (a * b).sum(1) / lengths
        """,
        "return (a.float() * b.float()).sum(1) / (a.norm(dim=1) * b.norm(dim=1))",
    ),
    "spread": _bodies(
        "spread(x)",
        "return (x - x.mean(1, keepdim=True)).square().mean(1).sqrt()",
        "return ((x * x).mean(1).double() - x.mean(1).double() ** 2).abs().sqrt()",
        "return (((x * x).mean(1) - x.mean(1) ** 2).clamp(min=0) + 1e-6).sqrt()",
        """
        x = x - 3000
        return ((x * x).mean(1) - x.mean(1) ** 2).abs().sqrt()
        """,
    ),
    "attend": _bodies(
        "attend(scores, values)",
        """
        weights = scores.exp()
        return (weights * values).sum(0) / weights.sum(0)
        """,
        """
        weights = (scores - scores.amax(0)).exp().clamp(min=1e-3)
        return (weights * values).sum(0) / weights.sum(0)
        """,
        """
        weights = (scores - scores.max()).exp()
        return (weights * values).sum(0) / weights.sum(0)
        """,
        """
        weights = (scores - scores.amax(0)).exp()  # as it was
        return (weights * values).sum(0) / weights.sum(0)
        """,
    ),
    "average": _bodies(
        "average(rows)",
        "return sum(row / len(rows) for row in rows)",
        "return sum(row.float() for row in rows) / len(rows)",
        "return sum(row for row in rows).float() / len(rows)",
        "return rows.median(0).values",
    ),
    "long_attention": _bodies(
        "long_attention(q, k, v)",
        'return lab.attention(q, k, v, inputs="fp8_rowwise", hardware="h100", smooth_k=True).values',
        """
        mean = v.mean(0)
        return lab.attention(q, k, v - mean, inputs="fp8", hardware="h100").values + mean
        """,
        'return lab.attention(q, k, v, inputs="fp8", hardware="h100", promote_every=128).values',
        """
        parts = zip(k.split(512), v.split(512))
        outputs = [lab.attention(q, x, y, inputs="fp8", hardware="h100").values for x, y in parts]
        return sum(outputs) / len(outputs)
        """,
    ),
}


def judged(exercise: str, code: str) -> Check:
    """Returns the verdict on the code of one of `REPAIRS`. Nothing that a visitor sends ever reaches this."""
    names: dict[str, Any] = {"torch": torch, "lab": lab}
    exec(code, names)
    return check(exercise, names.get(exercise, names.get("mine")))


def choose_repair(exercise: str, fold: bool = False) -> HTML:
    """Returns a card of repairs, each with its verdict folded away.

    With `fold`, the repairs are folded too.
    """
    require_choice("exercise", exercise, REPAIRS)
    choices = ""
    for letter, code in zip("ABCDEF", REPAIRS[exercise], strict=False):
        verdict = judged(exercise, code)
        shown = Check(verdict.passed, verdict.measured)._repr_html_()  # its hints would give the choice away
        choices += f'<div style="margin-top:12px">{code_block(code)}{folded(f"Check {letter}", shown)}</div>'
    below = folded("Show the repairs", choices) if fold else choices
    return HTML(card(ASKED, "Which repair passes?", "Choose one, and click its check.", below))
