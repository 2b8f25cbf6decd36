"""The one place that chooses a device. A GPU counts once a torch kernel and a Triton one have run on it."""

import io
import os
import shutil
import subprocess
import sysconfig
import warnings
from contextlib import redirect_stdout
from functools import cache
from importlib.util import find_spec

import torch

from ..common.display import counted
from ..common.errors import Unsupported
from .casts.cast import cast

VARIABLE = "PRECISION_LAB_DEVICE"
Device = torch.device | str


def default_device(verbose: bool = False) -> torch.device:
    """Returns the attached CUDA GPU if kernels run on it, or else the CPU. `verbose` prints which, and why.

    The environment variable PRECISION_LAB_DEVICE overrides the choice, with "cpu", "cuda" or "cuda:1".
    A GPU that is named there never falls back: if it does not work, this raises `Unsupported`.
    """
    device, line = choose_device()
    if verbose:
        print(line)
    return device


def choose_device(gpu: Device = "cuda") -> tuple[torch.device, str]:
    """Returns the default device and a sentence about it. `gpu` is the device that "cuda" stands for."""
    if name := os.environ.get(VARIABLE, "").strip():
        kind, colon, index = name.partition(":")
        if name != "cpu" and not (kind == "cuda" and (index.isdecimal() or not colon)):
            raise ValueError(f"{VARIABLE} is {name!r}. Set it to cpu, cuda or a GPU such as cuda:1.")
        device = require_device(gpu if name == "cuda" else name, f"{VARIABLE}={name}")
        return device, f"Running on {_described(device)}, as {VARIABLE} asks."
    device = torch.device(gpu)
    if obstacle := _obstacle(device):
        return torch.device("cpu"), f"Running on the CPU, because {obstacle}."
    return device, f"Running on {_described(device)}."


def require_device(name: Device, asked_as: str | None = None) -> torch.device:
    """Returns the named device, or raises `Unsupported` with the reason that it does not work."""
    device = torch.device(name)
    if device.type == "cuda" and (obstacle := _obstacle(device)):
        raise Unsupported(f"{asked_as or f'device={str(device)!r}'} cannot be used, because {obstacle}.")
    return device


def _described(device: torch.device) -> str:
    if device.type == "cpu":
        return "the CPU"
    which = "the GPU" if device.index is None else f"GPU {device.index}"
    return f"{which} ({torch.cuda.get_device_name(device)})"


@cache
def _obstacle(device: torch.device) -> str | None:
    """Returns why kernels do not run on a CUDA device, or None if they do.

    The warnings and dumps of torch and Triton are not printed.
    """
    with warnings.catch_warnings(record=True, action="always") as caught, redirect_stdout(io.StringIO()):
        if not torch.backends.cuda.is_built():
            return "this build of torch has no CUDA support"
        if not torch.cuda.is_available():
            if not caught:
                return "torch sees no CUDA GPU"
            return f"CUDA failed: {_gist(caught[0].message).removeprefix('CUDA initialization: ')}"
        if (device.index or 0) >= (count := torch.cuda.device_count()):
            return f"there is no {device}: torch sees only {counted(count, 'GPU')}"
        return _torch_obstacle(device) or _triton_obstacle(device)


def _torch_obstacle(device: torch.device) -> str | None:
    try:
        torch.ones(4, dtype=torch.float32, device=device).add(1).tolist()
    except Exception as error:
        if "no kernel image" not in str(error):
            return f"torch could not use the GPU: {_gist(error)}"
        return f"this build of torch does not support the {torch.cuda.get_device_name(device)}"
    return None


def _triton_obstacle(device: torch.device) -> str | None:
    if not find_spec("triton"):
        return "the GPU needs Triton, which is missing (torch has it only on Linux)"
    if os.name == "posix" and (missing := _missing_build_tool()):
        return missing
    try:
        # Four float32 values compile the kernel that ordinary casts go on to use.
        got = cast(torch.tensor([0.3, -1000, 1, 0], dtype=torch.float32, device=device), "e4m3").tolist()
    except Exception as error:
        return f"Triton could not run a kernel on the GPU: {_gist(error)}"
    return None if got == [0.3125, -448, 1, 0] else "a trial kernel gave wrong values on the GPU"


def _missing_build_tool() -> str | None:
    """Returns a sentence on the C compiler or header that Triton lacks, or None if it has both.

    Triton builds each kernel's launcher in C. A trial kernel that is already cached would not show this.
    """
    if "CC" in os.environ:
        compiler = shutil.which(os.environ["CC"])
    else:
        compiler = shutil.which("gcc") or shutil.which("clang")
    if compiler is None:
        return "the GPU needs a C compiler, and none was found. Install gcc"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # where Triton looks
    command = [compiler, "-E", "-I", sysconfig.get_path("include", scheme), "-x", "c", "-"]
    run = subprocess.run(
        command, input="#include <Python.h>\n", capture_output=True, text=True, errors="replace"
    )
    if not run.returncode:
        return None
    complaint = _gist(run.stderr.partition("error: ")[2] or run.stderr or f"exit status {run.returncode}")
    if "Python.h" in complaint:
        package = f"python{sysconfig.get_python_version()}-dev"
        return f"the GPU needs Python.h, which is missing. Install {package}"
    return f"the GPU needs a C compiler, and {compiler} fails: {complaint}"


def _gist(error: object) -> str:
    """Returns the first sentence of a message that may run to pages."""
    first_line = str(error).strip().partition("\n")[0]
    return first_line.partition(". ")[0].rstrip(".:")[:200] or type(error).__name__
