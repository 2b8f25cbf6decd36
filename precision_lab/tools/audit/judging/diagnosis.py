"""Says how a culprit loses information, by giving back one thing at a time: range, accumulator, input."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from precision_lab.core.common.display import number, percent
from ..recording import aten
from ..recording.source_locations import layer_pattern
from ..recording.tape import Op, Ref, consumers, producer, reach, upstream
from ..replaying.replay import Loss
from ..replaying.sites import Site
from ..thresholds import (
    GROSS,
    MAGNIFIES,
    MOST,
    NEAR_TIES,
    NEARBY,
    POSITIONS,
    SMALL_ADDEND,
    STANDS_OUT,
    STILL_DISTINCT,
)
from .culprits import Culprit
from .experiments import Errors, Experiments
from .outcomes import Outcome
from .site_statistics import measure_site


class Magnifier(NamedTuple):
    """An op that multiplies the relative error of its operands by `gain`."""

    op: Op
    gain: float
    error: float  # of its result


def find_magnifier(
    experiments: Experiments, sites: list[Site], outcome: Outcome, harm: float
) -> Magnifier | None:
    """Returns the op that magnifies these sites' errors most, up to where they have become large."""
    trace, roundoff = experiments.traced(sites), sites[-1].precision.roundoff
    own = {op for site in sites for op in site.ops}
    leads_there, best = upstream(outcome.writers), None
    for op, error in trace.after.items():
        if op in leads_there and error > roundoff:
            gain = trace.gain(op, roundoff / 2 if op in own else roundoff / 500)
            if gain > (best.gain if best else MAGNIFIES):
                best = Magnifier(op, gain, error)
            if best and error >= min(harm, GROSS) / 2:
                break
    return best


@dataclass(eq=False)
class Diagnosis:
    """How one site harms one outcome."""

    kind: str
    site: Site
    blamed: list[Op]  # the ops that the finding names
    outcome: Outcome
    errors: Errors  # when this site alone rounds
    explanation: str
    evidence: dict[str, float] = field(default_factory=dict)
    magnifier: Magnifier | None = None

    @property
    def harm(self) -> float:
        return self.errors[self.outcome]


def scaling_of(op: Op) -> Op | None:
    """Returns the multiplication or division that prepares a quantiser's operand."""
    between = aten.CARRIERS | {"add", "sub"}
    steps = reach(
        [op], lambda step: step.parents() if step.only_rounds or step.base in between else (), NEARBY
    )
    return next((step for step in steps if step.base in aten.SCALINGS or step.base == "quantize"), None)


def out_of_range(experiments: Experiments, site: Site, errors: Errors, outcome: Outcome) -> Diagnosis:
    """Returns the diagnosis of a site that overflows or underflows, whatever digits it has."""
    precision, op = site.precision, site.first
    if op.base == "quantize":
        return Diagnosis(
            "bad_scale", site, site.ops, outcome, errors, f"Its scale clips or flushes values in {precision}."
        )
    statistics = measure_site(experiments, site, outcome)
    large, small = (n / max(statistics.count, 1) for n in (statistics.too_large, statistics.too_small))
    if op.rounds_inside or op.exact_form or (large and small):  # the counts cannot tell which end does harm
        clipping_error = experiments.only([site], Loss.TOO_LARGE)[outcome]
        needs_an_earlier_site = clipping_error == 0 and large > 0 and not small
        overflows = clipping_error >= min(errors[outcome], 1) / 2 or needs_an_earlier_site
    else:
        overflows = large > 0
    evidence = {"largest": statistics.largest} if overflows else {"smallest": statistics.smallest}
    if op.exact_form:
        explanation = f"Its bound exists only because of {precision}, and real values lie beyond it"
        if overflows:
            explanation += f"; they reach {number(statistics.largest, 6)}."
        else:
            explanation += f", down to {number(statistics.smallest)}."
    elif overflows and large:
        fate = "wrap around in" if precision.wraps else "exceed the range of"
        explanation = (
            f"{percent(large)} of the values {fate} {precision}; they reach {number(statistics.largest, 6)}."
        )
        evidence |= {"out_of_range_fraction": large, "format_max": precision.highest}
    elif not overflows and statistics.smallest < precision.min_normal:
        fate = f"{percent(small)} of the values become zero" if small else "Values are subnormal"
        explanation = (
            f"{fate} in {precision}; the smallest is {number(statistics.smallest)}, "
            f"and the format ends at {number(precision.smallest)}."
        )
        evidence |= {"flushed_fraction": small, "format_min": precision.smallest}
    else:
        explanation = f"An intermediate value inside this op leaves the range of {precision}."
    kind = "overflow" if overflows else "underflow"
    if precision.quantises and scaling_of(op):
        kind, explanation = "bad_scale", f"After scaling, {explanation[0].lower()}{explanation[1:]}"
    elif op.exact_form and overflows and statistics.largest <= 1:
        kind = "cancellation"
    blamed = statistics.overflowing if overflows and large else site.ops
    return Diagnosis(kind, site, blamed, outcome, errors, explanation, evidence)


def _is_discrete(op: Op) -> bool:
    """Returns whether the op makes a decision, so that a tiny change of an operand can flip its result."""
    if op.base.startswith("linalg"):  # their integers are pivots and status codes
        return False
    return op.base in aten.JUMPS or "unique" in op.base or any(not ref.is_real for ref in op.targets)


def _follows_a_kink(op: Op) -> bool:
    """Returns whether the op takes a ReLU's gradient, where a sample can miss the few flipped entries."""
    sources = filter(None, map(producer, op.operands))
    return any(source.base in aten.JUMPS and source.location.backward for source in sources)


def is_widened(op: Op) -> bool:
    """Returns whether the op's result is turned into a wider dtype within a few simple ops."""
    if op.base in aten.OWN_KERNELS:
        return True
    width, between = op.targets[0].dtype.itemsize, aten.CARRIERS | aten.SCALINGS | {"add"}
    near = reach([op], lambda step: step.users if step is op or step.base in between else (), 3)
    return any(ref.is_real and ref.dtype.itemsize > width for user in near for ref in user.targets)


def _is_given(ref: Ref) -> bool:
    """Returns whether the tensor is an input, or is made from constants and integers alone."""
    while ref.writer and ref.writer.base in aten.CARRIERS and ref.writer.operands:
        ref = ref.writer.operands[0]
    if ref.writer is None or ref.writer.opaque or not ref.is_real:
        return True
    behind = upstream([ref.writer])
    inputs = [operand for op in behind for operand in op.operands if operand.writer is None]
    return not any(op.opaque for op in behind) and not any(x.is_real and x.shape for x in inputs)


class TooFewDigits:
    """A site whose rounding does harm within the range. Each rule returns a diagnosis if it applies."""

    def __init__(self, experiments: Experiments, culprit: Culprit, outcome: Outcome) -> None:
        site, errors = culprit.site, culprit.errors
        self._experiments, self.site, self.errors, self.outcome = experiments, site, errors, outcome
        self.op, self.precision, self.harm = site.first, site.precision, errors[outcome]
        self.statistics = measure_site(experiments, site, outcome)
        self.magnifier = find_magnifier(experiments, [*culprit.helpers, site], outcome, self.harm)
        self.magnified_by = self.magnifier.op.base if self.magnifier else ""
        # The share of decisions that change, if a decision is what magnifies the error.
        self.flips = self.magnifier.error**2 if self.magnifier and _is_discrete(self.magnifier.op) else 0.0
        follows_a_kink = self.magnifier is not None and _follows_a_kink(self.magnifier.op)
        self.tips_near_ties = 0 < self.flips < NEAR_TIES or follows_a_kink
        self.is_widened = is_widened(self.op)
        self.is_input = not self.op.reads or (self.op.is_cast and _is_given(self.op.operands[0]))

    def diagnosis(self) -> Diagnosis:
        """Returns the diagnosis of the first rule that applies."""
        lost_here = (
            self._inside_the_kernel() or self._collision() or self._absorbed() or self._narrowed_input()
        )
        return lost_here or self._cancelled() or self._stored_narrow()

    def _diagnosis(self, kind: str, explanation: str, **evidence: float) -> Diagnosis:
        site, magnifier = self.site, self.magnifier
        return Diagnosis(kind, site, site.ops, self.outcome, self.errors, explanation, evidence, magnifier)

    def _rounded(self, kind: str, what: str, when: str = "") -> Diagnosis:
        """Returns a diagnosis that says what is rounded, and which op magnifies the error."""
        sentence = f"{what} is rounded to {self.precision}{when}"
        if not self.magnifier:
            return self._diagnosis(kind, f"{sentence}.")
        op, gain, error = self.magnifier
        effect = (
            f"magnifies that {gain:,.0f} times" if math.isfinite(error) else "turns that into NaN or infinity"
        )
        return self._diagnosis(kind, f"{sentence}, and {op.full_name} at {op.location} {effect}.", gain=gain)

    def _inside_the_kernel(self) -> Diagnosis | None:
        """Returns a diagnosis if a wide accumulator in the op's kernel would remove most of the harm."""
        op = self.op
        if not op.rounds_inside or (self.magnifier and self.magnifier.op not in self.site.ops):
            return None
        outside = self._experiments.only([self.site], Loss.OUTSIDE_THE_KERNEL)[self.outcome]
        if outside > min(self.harm, 1) / 2 or (
            aten.is_pointwise(op.function) and self.statistics.whole_numbers
        ):
            return None
        smallest = min(ref.shape.numel() for ref in op.targets if ref.shape.numel())
        reduces = smallest < SMALL_ADDEND * max((ref.shape.numel() for ref in op.reads), default=0)
        if reduces or op.base in aten.ACCUMULATORS:
            kind, what = "absorbed_update", "adds into a running total held"
        elif aten.is_pointwise(op.function) and any(isinstance(arg, float) for arg in op.args):
            kind, what = "narrowed_input", "holds its scalar or an intermediate value"
        else:
            kind, what = "cancellation", "subtracts nearly equal values"
        explanation = f"Inside, this op's kernel {what} in {self.precision}."
        return self._diagnosis(kind, explanation, error_with_wide_accumulator=outside)

    def _collision(self) -> Diagnosis | None:
        """Returns a diagnosis if rounding merges values that must differ: ids, positions or scores."""
        statistics, op = self.statistics, self.op
        before, after = statistics.distinct
        is_counter = op.base in aten.ADDITIONS and statistics.addends_lost and len(self.site.ops) > 2
        merges_steps = statistics.evenly_spaced and after < before
        merges_ids = statistics.whole_numbers and not is_counter and (self.flips or merges_steps)
        loses_many = before >= POSITIONS and after < STILL_DISTINCT * before
        merges_positions = merges_steps and loses_many and (op.is_cast or not op.reads)
        merges_ranks = after < before and self.flips >= NEAR_TIES and self.magnified_by not in aten.JUMPS
        is_what_is_ranked = not self.is_input or (self.magnifier and self.magnifier.op in consumers(op))
        ties_ranks = merges_ranks and is_what_is_ranked and not self._accumulates()
        if not (merges_ids or merges_positions or ties_ranks):
            return None
        merged = f"{before:,} distinct values become {after:,}" if after < before else "Whole numbers change"
        return self._diagnosis(
            "index_collision", f"{merged} in {self.precision}.", distinct_before=before, distinct_after=after
        )

    def _accumulates(self) -> bool:
        """Returns whether the site rounds one running value again and again."""
        wrong = [outcome for outcome, error in self.errors.items() if error >= outcome.limit()]
        in_an_update = any(self.op in part.chain for outcome in wrong for part in outcome.parts)
        later = reach(
            [self.op], lambda op: () if op.base in aten.PRODUCTS - {"addmm"} else op.users, NEARBY * 2
        )
        return in_an_update or (len(self.site.ops) > 2 and not later.keys().isdisjoint(self.site.ops[1:]))

    def _absorbed(self) -> Diagnosis | None:
        """Returns a diagnosis if small addends are lost in a large sum, or a running value drifts one way."""
        statistics, spacing = self.statistics, 2 * self.precision.roundoff
        lost = statistics.addends_lost / max(statistics.addends, 1)
        is_sum = self.op.base in aten.ADDITIONS and (
            self.magnified_by in aten.SUBTRACTIONS or not self.is_widened
        )
        is_small = statistics.addend_ratio < SMALL_ADDEND and (self._accumulates() or is_sum)
        if lost >= MOST or is_small:
            return self._diagnosis(
                "absorbed_update",
                f"Addends are as small as {number(statistics.addend_ratio, 2)} of the sum, where "
                f"{self.precision} has a spacing of {number(spacing / 2, 2)} to {number(spacing, 2)}; "
                f"{percent(lost)} of them change nothing.",
                addend_ratio=statistics.addend_ratio,
                lost_fraction=lost,
            )
        if self._accumulates() and not self.magnifier:
            at_random = self._experiments.only([self.site], Loss.RANDOM)[self.outcome]
            if self.harm >= STANDS_OUT * at_random:
                return self._diagnosis(
                    "absorbed_update",
                    f"A running value is rounded to {self.precision} {len(self.site.ops):,} times, and the "
                    f"errors lean one way. Random ones of the same size would cost {percent(at_random)}.",
                )
        return None

    def _narrowed_input(self) -> Diagnosis | None:
        if not self.is_input:
            return None
        names = [ref.storage.name for ref in (*self.op.targets, *self.op.operands) if ref.storage.name]
        return self._rounded("narrowed_input", layer_pattern(names[0]) if names else "An input or constant")

    def _cancelled(self) -> Diagnosis | None:
        """Returns a diagnosis if a later subtraction leaves little but this site's rounding error."""
        name, magnifier = self.magnified_by, self.magnifier
        source = producer(self.op.operands[0]) if self.op.is_cast and self.op.operands else None
        is_reduction = (source or self.op).base in aten.SUMS | {"logsumexp", "log_softmax"}
        if magnifier is None or (self.is_widened and is_reduction):
            return None
        if name in aten.NEAR_A_POLE and not (self.is_widened and self.op.is_cast):
            return self._rounded("cancellation", "A value near 1")
        if name not in aten.SUBTRACTIONS | aten.SUMS and "backward" not in name:
            return None
        diagnosis = self._diagnosis(
            "cancellation",
            f"The operands are nearly equal, so little is left but their rounding to {self.precision} "
            f"({self.op.full_name} at {self.op.location}).",
            gain=magnifier.gain,
        )
        diagnosis.blamed = [op for op in self._experiments.ops if op.origin == magnifier.op.origin]
        return diagnosis

    def _stored_narrow(self) -> Diagnosis:
        """Returns the diagnosis for a site that no other rule explains."""
        is_angle = self.magnified_by in aten.PERIODIC
        if self.is_widened and not (is_angle and self.op.is_cast):
            return self._rounded("rounded_then_widened", "The result", " before it is widened")
        if is_angle or self.op.is_cast:
            return self._rounded("narrowed_input", "The result")
        # Kernels such as softmax widen their operands themselves.
        return self._rounded(
            "cancellation" if self.precision.bits == 32 else "rounded_then_widened", "The result"
        )
