"""`precision-lab verify`."""

import argparse
import json
import math
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from precision_lab.core.common.display import aligned
from precision_lab.core.common.files import save_text
from precision_lab.tools.verify.report import VerifyReport
from precision_lab.tools.verify.verify import REPORT_VERSION, verify


def _percent_rounded_down(equal_bits: float) -> str:
    """Returns the share as a percentage that reads 100% only if all bits are equal."""
    return f"{math.floor(equal_bits * 1e4) / 1e4:.2%}"


def _fit_lines(report: VerifyReport) -> list[str]:
    rows = [
        (
            fit.op,
            fit.real,
            ", ".join(fit.hardware),
            str(fit.promote_every or "none"),
            _percent_rounded_down(fit.equal_bits),
        )
        for fit in report.fits
    ]
    return aligned([("op", "ran on", "nearest rows", "promote_every", "equal bits"), *rows]) if rows else []


def _unchecked_lines(report: VerifyReport) -> list[str]:
    """Returns a line for each reason, which lists the checks that were left out for it."""
    by_reason: dict[str, list[str]] = {}
    for line in report.unchecked:
        what, _, reason = line.partition(": ")
        by_reason.setdefault(reason, []).append(what)
    return [f"  {'; '.join(names)}: {reason}" for reason, names in by_reason.items()]


def _text(report: VerifyReport) -> str:
    rows = [("op", "ran on", "against", "equal bits", "difference", "allowed", "ms", "")]
    for check in report.checks:
        numbers = _percent_rounded_down(check.equal_bits), f"{check.difference:.2g}", f"{check.tolerance:.2g}"
        verdict = "ok" if check.passed else f"FAILED {check.error}"
        rows.append((check.op, check.real, check.against, *numbers, f"{check.milliseconds:.3g}", verdict))
    sections = {
        "Machine": aligned(report.machine.items()),
        "Backends": aligned(report.backends.items()),
        "Checks": aligned(rows),
        "Best fit": _fit_lines(report),
        "Not checked": _unchecked_lines(report),
    }
    failed = sum(not check.passed for check in report.checks)
    parts = ["\n".join([title, *lines]) for title, lines in sections.items() if lines]
    return "\n\n".join([*parts, f"{len(report.checks) - failed} agree, {failed} differ"])


def _json(report: VerifyReport) -> str:
    data = {"version": REPORT_VERSION, "passed": report.passed, **asdict(report)}
    for entry, check in zip(data["checks"], report.checks, strict=True):
        entry |= {
            "passed": check.passed,
            "difference": check.difference if math.isfinite(check.difference) else None,
        }
    return json.dumps(data, indent=2) + "\n"


def add_command(commands: Any) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser(
        "verify",
        help="compare this machine's real kernels with the emulation",
        description="Runs each op on each real backend beside the emulation. Exits with 1 if any differs "
        "by more than the docs promise.",
    )
    command.add_argument("--json", type=Path, metavar="FILE", help="also save the report as JSON")
    return command


def run(options: argparse.Namespace) -> int:
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        raise ValueError(f"--json needs a file in a folder that exists, not {options.json}")
    if options.device == "cuda":
        print("The first run compiles over a hundred kernels, which takes a few minutes.", file=sys.stderr)
    report = verify(torch.device(options.device), real_kernels=options.device == "cuda")
    print(_text(report))
    if options.json:
        save_text(options.json, _json(report))
    return 0 if report.passed else 1
