"""Each fault is named first, with its kind, op and line, and neither its fix nor healthy code is accused."""

import importlib
import runpy
from pathlib import Path

import pytest
import torch
from conftest import REFERENCE, missing
from harness.processes import TESTS
from tools.audit.cases import registry

import precision_lab as lab

CASES = Path(__file__).parent / "cases"
# These are not called clean, but have no finding, or one that their label does not allow.
NOT_NAMED = {
    "codebook_with_one_absmax",
    "denoising_mask_threshold",
    "flow_warp_grid",
    "integrate_and_fire",
    "nucleus_size",
    "replay_sum_tree",
    "style_adapter_merged_into_fp8",
    "survival_of_confident_spans",
}


def cases_in(*files):
    """Returns the faults and the healthy programs that these files declare."""
    names = [".".join(file.relative_to(TESTS).with_suffix("").parts) for file in files]
    modules = {importlib.import_module(name).__name__ for name in names}
    faults = [fault for fault in registry.FAULTS if fault.build.__module__ in modules]
    return faults, [build for build in registry.HEALTHY if build.__module__ in modules]


FAULTS, HEALTHY = cases_in(*sorted(CASES.glob("tuned_on/**/*.py")))


def as_parameter(case, build):
    """Returns the case under its function's name. Only the cases in `by_kind` are in the quick tier."""
    marks = [] if ".by_kind." in build.__module__ else [pytest.mark.slow]
    return pytest.param(case, id=build.__name__, marks=marks)


def is_named(report, kinds, ops):
    def base(op):
        return op.split(".")[-1].removeprefix("_foreach").strip("_")

    return any(first.kind in kinds and base(first.op) in map(base, ops) for first in report.findings[:1])


def is_on_a_culprits_line(finding):
    return "# culprit" in finding.code


@pytest.mark.parametrize("fault", [as_parameter(fault, fault.build) for fault in FAULTS])
def test_a_fault_is_named_and_its_fix_is_not_accused(fault):
    report = lab.audit(fault.build(False))
    assert report.verdict != "clean"
    if fault.build.__name__ not in NOT_NAMED:
        assert is_named(report, fault.kinds, fault.ops), report
        first = report.findings[0]
        assert (
            first.source.startswith((fault.build.__code__.co_filename, __file__)) and first.code and first.fix
        )
        if ".by_field." in fault.build.__module__:  # only these mark their culprits
            assert is_on_a_culprits_line(first), report
        if first.evidence.get("error", 0) > 0.5 and first.kind != "bad_scale":
            assert first.evidence["removed_fraction"] > 0.5
    torch.manual_seed(0)
    assert lab.audit(fault.build(True)).findings == []


@pytest.mark.parametrize("build", [as_parameter(build, build) for build in HEALTHY])
def test_healthy_code_is_not_accused(build):
    assert lab.audit(build()).findings == []


@pytest.mark.slow
def test_the_shared_field_cases():
    if not (path := REFERENCE / "field_cases.py").exists():
        missing("field_cases.py is not in ../shared/reference")
    cases = runpy.run_path(str(path))["CASES"]
    assert cases
    for case in cases:
        faulty, fixed, args = case.make()
        assert is_named(lab.audit(faulty, *args), (case.kind, *case.also_fair), case.culprit_ops), case.name
        assert not lab.audit(fixed, *args).findings, case.name


@pytest.mark.slow
def test_the_held_out_set():
    """Only its totals are checked, so that no rule is ever fitted to one of its cases."""
    faults, healthy = cases_in(CASES / "held_out.py")

    def audited(build, *args):
        torch.manual_seed(0)
        return lab.audit(build(*args))

    reports = [audited(fault.build, False) for fault in faults]
    named = sum(
        is_named(report, fault.kinds, fault.ops) for report, fault in zip(reports, faults, strict=True)
    )
    fixes = [audited(fault.build, True) for fault in faults] + [audited(build) for build in healthy]
    assert (len(faults), len(healthy)) == (49, 15)
    assert named >= 0.85 * len(faults)
    assert sum(report.verdict == "clean" for report in reports) == 0
    assert sum(report.verdict == "faulty" for report in fixes) == 0
