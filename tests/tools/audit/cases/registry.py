"""Collects the faults and the healthy programs that the files of this folder declare."""

from collections.abc import Callable
from typing import NamedTuple


class Fault(NamedTuple):
    build: Callable  # takes whether to apply the fix, and returns a call with no arguments
    kinds: tuple[str, ...]
    ops: tuple[str, ...]


FAULTS = []
HEALTHY = []


def fault(kind, *ops, also=()):
    def register(build):
        FAULTS.append(Fault(build, (kind, *also), ops))
        return build

    return register


def healthy(build):
    HEALTHY.append(build)
    return build
