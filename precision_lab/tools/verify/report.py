"""What `verify` finds."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch


@dataclass
class KernelCheck:
    """One op on a real kernel, compared with a reference."""

    op: str
    real: str  # what ran
    against: str
    equal_bits: float = 0.0  # the share of entries
    difference: float = math.inf  # relative, in the measure that the kind of check uses
    tolerance: float = 0.0  # 0 promises equal bits
    milliseconds: float = 0.0
    error: str = ""

    @property
    def passed(self) -> bool:
        return not self.error and (
            self.difference <= self.tolerance if self.tolerance else self.equal_bits == 1
        )


@dataclass
class Fit:
    """The model that comes nearest to what a kernel gave."""

    op: str
    real: str
    hardware: list[str]  # several, if they give the same bits
    promote_every: int | None
    equal_bits: float


@dataclass
class VerifyReport:
    """The machine, and every check that did or could not run on it."""

    machine: dict[str, str]
    backends: dict[str, str]  # "usable", or why not
    checks: list[KernelCheck] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    fits: list[Fit] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


class Difference(NamedTuple):
    """What one check measured. The fields are those of `KernelCheck`."""

    equal_bits: float
    difference: float
    tolerance: float
    milliseconds: float


PendingCheck = tuple[KernelCheck, Callable[[], Difference]]  # a check, and the function that measures it


def equal_share(got: torch.Tensor, expected: torch.Tensor) -> float:
    """Returns the share of entries that are equal. The sign of a zero, which products vary, is ignored."""
    return float((got == expected).double().mean())


def relative_difference(got: torch.Tensor, expected: torch.Tensor) -> float:
    """Returns the norm of the difference over that of `expected`. A NaN makes it infinite."""
    difference = (got.double() - expected.double()).norm() / expected.double().norm()
    return float(difference.nan_to_num(math.inf, math.inf))
