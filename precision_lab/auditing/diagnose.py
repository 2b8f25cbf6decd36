"""Says how a guilty site loses information, from a replay in which it alone rounds."""

import math
from dataclasses import dataclass, field

from ..common.display import percent
from . import aten
from .experiments import Errors, Experiments
from .findings import op_name
from .outcomes import Outcome
from .places import pattern
from .probe import find_magnifier, probe_site
from .sites import Site, feeds_only_products, is_product
from .tape import Op, Ref, consumers, reach, upstream

GROSS = 0.25  # an error that no ordinary rounding explains


@dataclass
class Diagnosis:
    kind: str
    site: Site
    blamed: list[Op]
    outcome: Outcome
    errors: Errors  # when this site alone rounds
    explanation: str
    evidence: dict[str, float] = field(default_factory=dict)

    @property
    def harm(self) -> float:
        return self.errors[self.outcome]


def _is_scaled(op: Op) -> bool:
    steps = reach(
        [op],
        lambda step: step.parents() if step.only_rounds or step.base in aten.CARRIERS | {"add"} else (),
        5,
    )
    return any(step.base in aten.SCALINGS or step.base == "quantize" for step in steps)


def _worst(errors: Errors, failing: Errors) -> tuple[Outcome, float]:
    outcome = max(failing, key=lambda outcome: min(errors[outcome], 1e6) / outcome.limit)
    return outcome, errors[outcome]


def out_of_range(experiments: Experiments, site: Site, errors: Errors, failing: Errors) -> Diagnosis | None:
    format, (outcome, harm) = site.format, _worst(errors, failing)
    # Even a well-chosen scale clips and flushes a little, and more so at 4 bits.
    if site.quantises and harm < (0.08 if format.bits == 8 else GROSS):
        return None
    probe = probe_site(experiments, site)
    large, small = probe.too_large / max(probe.count, 1), probe.too_small / max(probe.count, 1)
    inside = not (large or probe.smallest < format.min_normal)  # the kernel's own intermediates
    kind = "overflow" if large or inside else "underflow"
    if site.first.base == "quantize":
        return Diagnosis(
            "bad_scale", site, site.ops, outcome, errors, f"Its scale clips or flushes values in {format}."
        )
    if inside:
        explanation, evidence = f"An intermediate value inside this op leaves the range of {format}.", {}
    elif large:
        explanation = (
            f"{percent(large)} of the values exceed {format}'s range; they reach {probe.largest:.6g}."
        )
        evidence = {"out_of_range_fraction": large, "largest": probe.largest, "format_max": format.max}
    else:
        explanation = (
            f"{percent(small)} of the values become zero in {format}"
            if small
            else f"Values are subnormal in {format}"
        ) + f"; the smallest is {probe.smallest:.3g}, and the format ends at {format.min_subnormal:.3g}."
        evidence = {"flushed_fraction": small, "smallest": probe.smallest, "format_min": format.min_subnormal}
    if site.quantises and _is_scaled(site.first):
        kind, explanation = "bad_scale", f"After scaling, {explanation[0].lower()}{explanation[1:]}"
    return Diagnosis(kind, site, probe.out_of_range or site.ops, outcome, errors, explanation, evidence)


def _is_discrete(op: Op) -> bool:
    if op.base.startswith("linalg"):  # their integers are pivots and status codes
        return False
    return op.base in aten.JUMPS or "unique" in op.base or any(not ref.is_real for ref in op.targets)


def _is_widened(op: Op) -> bool:
    if op.base in aten.OWN_KERNELS:
        return True
    width = op.targets[0].dtype.itemsize
    near = reach(
        [op],
        lambda step: step.users if step is op or step.base in aten.CARRIERS | aten.SCALINGS | {"add"} else (),
        3,
    )
    return any(ref.is_real and ref.dtype.itemsize > width for user in near for ref in user.targets)


def _is_given(ref: Ref) -> bool:
    """Whether it is an input, or is made from constants and integers alone."""
    while ref.writer and ref.writer.base in aten.CARRIERS and ref.writer.operands:
        ref = ref.writer.operands[0]
    if ref.writer is None or ref.writer.opaque or not ref.is_real:
        return True
    sources = upstream([ref.writer])
    return not any(
        op.opaque or any(r.is_real and r.writer is None and r.shape for r in op.operands) for op in sources
    )


class _Case:
    """A site whose rounding, within range, does harm. Each rule returns a diagnosis if it applies."""

    def __init__(self, experiments: Experiments, site: Site, errors: Errors, failing: Errors) -> None:
        self.ops, self.site, self.errors, self.failing = experiments.ops, site, errors, failing
        self.op, self.format = site.first, site.format
        self.outcome, self.harm = _worst(errors, failing)
        self.probe = probe_site(experiments, site)
        self.magnifier = find_magnifier(experiments, site, self.outcome, self.harm)
        self.magnified_by = self.magnifier.op.base if self.magnifier else ""
        # The root of the share of decisions that change, if a decision is what magnifies the error.
        self.flips = self.magnifier.error if self.magnifier and _is_discrete(self.magnifier.op) else 0.0
        self.widened = _is_widened(self.op)
        self.given = not self.op.reads or (self.op.is_cast and _is_given(self.op.operands[0]))
        self.subtracted = self.magnified_by in aten.SUBTRACTIONS and (
            self.magnified_by not in aten.PRODUCTS or self.harm >= GROSS
        )

    def _found(self, kind: str, explanation: str, **evidence: float) -> Diagnosis:
        return Diagnosis(kind, self.site, self.site.ops, self.outcome, self.errors, explanation, evidence)

    def _rounded(self, kind: str, what: str, when: str = "") -> Diagnosis:
        sentence = f"{what} is rounded to {self.format}{when}"
        if not self.magnifier:
            return self._found(kind, f"{sentence}.")
        op, gain, _ = self.magnifier
        effect = (
            f"magnifies that {gain:,.0f} times" if math.isfinite(gain) else "turns that into NaN or infinity"
        )
        return self._found(kind, f"{sentence}, and {op_name(op)} at {op.place} {effect}.", gain=gain)

    def collision(self) -> Diagnosis | None:
        probe, op, (before, after) = self.probe, self.op, self.probe.distinct
        counts = op.base in aten.ADDITIONS and probe.addends_lost and len(self.site.ops) > 2
        identities = (
            probe.whole_numbers and not counts and (self.flips or (probe.evenly_spaced and after < before))
        )
        timeline = probe.evenly_spaced and after < 0.75 * before and (op.is_cast or not op.reads)
        ranks = after < before and min(self.flips, self.harm) >= GROSS and self.magnified_by not in aten.JUMPS
        ranked_itself = not self.given or (self.magnifier and self.magnifier.op in consumers(op))
        if not (identities or timeline or (ranks and ranked_itself)):
            return None
        merged = f"{before:,} distinct values become {after:,}" if after < before else "Whole numbers change"
        return self._found(
            "index_collision", f"{merged} in {self.format}.", distinct_before=before, distinct_after=after
        )

    def absorbed(self) -> Diagnosis | None:
        probe, eps = self.probe, self.format.eps
        lost = probe.addends_lost / max(probe.addends, 1)
        wrong = [outcome for outcome in self.failing if self.errors[outcome] >= outcome.limit]
        running = len(self.site.ops) > 2 or any(self.op in part.chain for o in wrong for part in o.parts)
        if lost < 0.5 and not (
            probe.addend_ratio < 8 * eps and (running or not (self.subtracted or self.widened))
        ):
            return None
        return self._found(
            "absorbed_update",
            f"Addends are as small as {probe.addend_ratio:.2g} of the running value, where {self.format} "
            f"has a spacing of {eps / 2:.2g} to {eps:.2g}; {percent(lost)} of them change nothing.",
            addend_ratio=probe.addend_ratio,
            lost_fraction=lost,
        )

    def inside_the_kernel(self) -> Diagnosis | None:
        op, magnifier = self.op, self.magnifier
        if aten.rounds_once(op.function, op.base) or (magnifier and magnifier.op not in self.site.ops):
            return None
        if op.base in aten.ACCUMULATORS:
            return self._found("absorbed_update", f"This op adds into a running total held in {self.format}.")
        if magnifier and not self.flips:
            return self._found("cancellation", f"This op subtracts nearly equal values in {self.format}.")
        return None

    def is_ordinary(self) -> bool:
        """Operands of products, sums of mixed signs and fused gradients magnify a little in any model."""
        name = self.magnified_by
        widened_product = self.widened and is_product(self.op) and len(self.outcome.exact) >= 16
        commonplace = not name or ((name in aten.SUMS or "backward" in name) and not widened_product)
        operand = self.op.is_cast and feeds_only_products(self.op)
        # In a chaotic model every rounding does gross harm, a little more at each op.
        stark = self.harm >= GROSS and (self.magnifier.gain >= 20 if self.magnifier else not operand)
        one_of_many = not self.given and self.harm < min(self.failing[self.outcome] / 2, 0.1)
        return "norm_backward" in name or one_of_many or ((commonplace or operand) and not stark)

    def narrowed(self) -> Diagnosis | None:
        if not self.given:
            return None
        names = [ref.storage.name for ref in (*self.op.targets, *self.op.operands) if ref.storage.name]
        return self._rounded("narrowed_input", pattern(names[0]) if names else "An input or constant")

    def cancelled(self) -> Diagnosis | None:
        name, reduction = self.magnified_by, self.op.base in aten.SUMS | {"logsumexp", "log_softmax"}
        subtracts = self.subtracted or name in aten.SUMS or "backward" in name
        if not (self.magnifier and subtracts) or (self.widened and reduction):
            return None
        found = self._found(
            "cancellation",
            f"The operands are nearly equal, so little is left but their rounding to {self.format} "
            f"({op_name(self.op)} at {self.op.place}).",
            gain=self.magnifier.gain,
        )
        found.blamed = [op for op in self.ops if op.origin == self.magnifier.op.origin]
        return found

    def stored_narrow(self) -> Diagnosis | None:
        is_angle = self.magnified_by in aten.PERIODIC
        if self.widened and not (is_angle and self.op.is_cast):
            return self._rounded("rounded_then_widened", "The result", " before it is widened")
        if self.harm < 0.1:
            return None
        if is_angle or self.op.is_cast:
            return self._rounded("narrowed_input", "The result")
        # Kernels such as softmax widen their operands themselves.
        return self._rounded(
            "cancellation" if self.format.bits == 32 else "rounded_then_widened", "The result"
        )


def imprecise(experiments: Experiments, site: Site, errors: Errors, failing: Errors) -> Diagnosis | None:
    """None if the harm is that of ordinary rounding, which is spread over many ops or tips near ties."""
    case = _Case(experiments, site, errors, failing)
    if (found := case.collision()) or 0 < case.flips < GROSS:
        return found
    if (found := case.absorbed() or case.inside_the_kernel()) or case.is_ordinary():
        return found
    return case.narrowed() or case.cancelled() or case.stored_narrow()
