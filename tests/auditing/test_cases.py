"""Each fault is named first, with its kind and op, and neither its fix nor healthy code is accused."""

import field_cases  # noqa: F401
import pytest
import variants_a  # noqa: F401
import variants_b  # noqa: F401
import variants_c  # noqa: F401
from registry import FAULTS, HEALTHY

import precision_lab as lab


@pytest.mark.parametrize(("build", "kind", "ops"), FAULTS, ids=[build.__name__ for build, _, _ in FAULTS])
def test_fault(build, kind, ops):
    first = lab.audit(build(False)).findings[0]
    assert first.kind == kind
    assert first.op.split(".")[-1].removeprefix("_foreach").strip("_") in [op.strip("_") for op in ops]
    assert first.source.startswith((build.__code__.co_filename, __file__)) and first.code and first.fix
    if first.evidence.get("error", 0) > 0.5 and kind != "bad_scale":
        assert first.evidence["removed_fraction"] > 0.5


@pytest.mark.parametrize("build", [build for build, _, _ in FAULTS], ids=lambda build: build.__name__)
def test_fix(build):
    assert lab.audit(build(True)).findings == []


@pytest.mark.parametrize("build", HEALTHY, ids=lambda build: build.__name__)
def test_healthy(build):
    assert lab.audit(build()).findings == []
