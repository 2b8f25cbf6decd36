"""Collects the cases that the set files declare."""

FAULTS = []
HEALTHY = []


def fault(kind, *ops):
    def register(builder):
        FAULTS.append((builder, kind, ops))
        return builder

    return register


def healthy(builder):
    HEALTHY.append(builder)
    return builder
