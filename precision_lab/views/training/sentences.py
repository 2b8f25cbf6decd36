"""What a training log shows, in sentences."""

import numpy as np
import pandas as pd

from precision_lab.core.common.display import listed
from .figure import WEIGHT_LABELS, Curve, curves_of

DIVERGED_ABOVE = 2  # times the first step's loss
NARROW_RANGE = "fp16", "e5m2"  # too narrow for squared gradients


def _recent_loss(rows: pd.DataFrame) -> float:
    """Returns the mean loss over the last tenth of the steps."""
    return float(rows.loss[rows.step >= 0.9 * rows.step.max()].mean())


def _divergence(rows: pd.DataFrame) -> str:
    """Returns a clause on how the run diverged, or "" if it did not."""
    if len(steps := rows.step[~np.isfinite(rows.loss)]):
        return f"its loss stopped being finite at step {steps.iloc[0] + 1}"
    if (loss := _recent_loss(rows)) > DIVERGED_ABOVE * rows.loss.iloc[0]:
        return f"its loss rose from {rows.loss.iloc[0]:.3g} to {loss:.3g}"
    return ""


def _seed_span(curve: Curve) -> float | None:
    """Returns how far apart the seeds' recent losses lie, or None if there is one seed or any diverged."""
    seeds = [rows for _, rows in curve.all_seeds.groupby("seed")]
    if len(seeds) < 2 or any(map(_divergence, seeds)):
        return None
    return float(np.ptp(list(map(_recent_loss, seeds))))


def _movement_lost(curves: list[Curve]) -> str:
    clauses = []
    for weights in "nearest", "stochastic":
        if shares := [curve.rows.movement_lost.mean() for curve in curves if curve.weights == weights]:
            low, high = (f"{share:z.1%}" for share in (min(shares), max(shares)))
            span = low if low == high else f"{low} to {high}"
            clauses.append(f"{WEIGHT_LABELS[weights]} loses {span}")
    if not clauses:
        return ""
    clauses[0] += " of the weights' movement"
    return f"In an average step, {', and '.join(clauses)}."


def _harm_and_cure(curves: list[Curve], seed_span: float) -> str:
    """Returns the verdict on one recipe's runs with and without master weights."""
    losses = {curve.weights: _recent_loss(curve.rows) for curve in curves}
    if len({curve.recipe for curve in curves}) > 1 or not {"master", "nearest"} <= losses.keys():
        return ""
    harm = losses["nearest"] - losses["master"]
    if harm <= seed_span:
        return "Here, dropping the master weights does no harm beyond the seed noise."
    verdict = f"Dropping the master weights raises the loss by {harm:.2g}"
    if "stochastic" not in losses:
        return f"{verdict}."
    if losses["stochastic"] - losses["master"] <= min(seed_span, harm / 2):
        return f"{verdict}, and stochastic rounding repairs that."
    return f"{verdict}, and stochastic rounding does not fully repair that."


def summary(log: pd.DataFrame, finished: bool, state_format: str) -> str:
    """Returns the losses so far, the runs that diverged, and a verdict once the training has finished."""
    curves, sentences = curves_of(log), []
    healthy = [curve for curve in curves if not _divergence(curve.rows)]
    diverged = [curve for curve in curves if _divergence(curve.rows)]
    if diverged:
        first, *others = diverged
        sentences.append(f"The run with {first.label} diverged: {_divergence(first.rows)}.")
        if others:
            runs = "run" if len(others) == 1 else "runs"
            sentences.append(f"So did the {runs} with {listed([curve.label for curve in others])}.")
    if healthy:
        seed_span = _seed_span(curves[0])
        if finished and seed_span is not None:
            sentences.append(_harm_and_cure(healthy, seed_span))
        losses = listed([f"{_recent_loss(curve.rows):.3g} for {curve.label}" for curve in healthy])
        noise = "" if seed_span is None else f"; seeds alone span {seed_span:.2g}"
        sentences += [f"At step {log.step.max() + 1} the loss is {losses}{noise}.", _movement_lost(healthy)]
    if state_format in NARROW_RANGE:
        sentences.append(f"Adam's second moment underflows in {state_format}, so try its state in bf16.")
    return " ".join(filter(None, sentences))
