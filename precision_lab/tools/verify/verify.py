"""Runs each op on each real backend of this machine, beside the emulation."""

import platform
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import torch

from precision_lab.core.backends.device import attached_gpu
from precision_lab.core.backends.te import library
from precision_lab.core.common.errors import Unsupported
from . import attention, elements, products
from .accumulation import Card
from .report import PendingCheck, VerifyReport

REPORT_VERSION = 1


def _describe(device: torch.device, cuda: bool) -> VerifyReport:
    """Returns a report with the machine and its backends, and no checks yet."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({platform.machine()})"
    machine = {"device": name, "python": platform.python_version()}
    if cuda:
        machine["compute capability"] = ".".join(map(str, torch.cuda.get_device_capability(device)))
        machine |= {
            "modelled as": str(attached_gpu(device) or "no known GPU"),
            "CUDA": str(torch.version.cuda),
        }
    for package in "precision-lab", "torch", "numba", "triton", "transformer-engine":
        with suppress(PackageNotFoundError):
            machine[package] = version(package)
    backends = {"emulated": "usable", "torch": "usable" if cuda else "needs a CUDA device"}
    for kind in library.KINDS:
        try:
            backends[f"te {kind}"] = "usable" if cuda and library.load(kind) else "needs a CUDA device"
        except Unsupported as reason:
            backends[f"te {kind}"] = str(reason)
    return VerifyReport(machine, backends)


def run_trials(trials: Iterable[PendingCheck], report: VerifyReport) -> None:
    """Runs each check and adds it to the report, or lists it as unchecked if the machine cannot run it."""
    for check, measure in trials:
        try:
            check.equal_bits, check.difference, check.tolerance, check.milliseconds = measure()
        except Unsupported as reason:
            report.unchecked.append(f"{check.op} on {check.real}: {reason}")
            continue
        except Exception as error:  # a kernel that crashes has failed, and the others should still run
            check.error = f"{type(error).__name__}: {error}"
        report.checks.append(check)


def verify(device: torch.device, real_kernels: bool, size: int = 1024) -> VerifyReport:
    """Returns a report of every check that this device allows.

    `real_kernels` says whether the device has CUDA's kernels. `size` is the side of the larger matrices, and
    a multiple of 32.
    """
    report = _describe(device, real_kernels)
    run_trials(elements.torch_casts(torch.device("cpu")), report)
    if not real_kernels:
        missing = (
            "the Triton kernels",
            "torch's matrix kernels, against hardware=",
            "torch's attention kernels",
            "Transformer Engine",
        )
        report.unchecked = [f"{what}: needs a CUDA device" for what in missing]
        return report
    run_trials(elements.torch_casts(device), report)
    run_trials(elements.triton_against_numba(device, size), report)
    backends = ["torch"]
    if report.backends["te current"] == "usable":
        backends.append("te")
        run_trials(elements.te_quantizers(device, size), report)
    else:
        report.unchecked.append(f"Transformer Engine: {report.backends['te current']}")
    card = Card(device, size, report.fits)
    for backend in backends:
        run_trials(card.trials(backend), report)
        run_trials(products.trials(device, size, backend), report)
    run_trials(products.program_trials(device), report)
    run_trials(attention.trials(device, size), report)
    report.machine["adds like"] = ", ".join(card.matches) or "no known GPU"
    return report
