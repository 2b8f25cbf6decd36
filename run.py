"""Sets up .venv on first use, then starts JupyterLab or runs the tests.

python run.py [--te] [JupyterLab options]
python run.py test [--te] [--all] [pytest options]

--te also installs Transformer Engine, which needs Linux and a C++ compiler.
Without --all, the tests take two or three minutes and download no model.
"""

import hashlib
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TE = "transformer_engine[pytorch]==2.21.0"
INTEL_MAC = (
    "precision_lab needs torch 2.11, and torch's builds for Intel Macs end at 2.2. On Apple silicon, use an "
    "arm64 Python. On an Intel Mac, use Linux, or a browser with `precision-lab serve` on another machine."
)


def pip_install(*arguments: str, environment: dict[str, str] | None = None) -> None:
    command = [str(PYTHON), "-m", "pip", "install", *arguments]
    if subprocess.run(command, cwd=ROOT, env=(environment or {}) | dict(os.environ)).returncode:
        sys.exit("The install failed, for the reason above. Run this again to resume it.")


def installed_version(package: str) -> tuple[int, ...]:
    """Returns the first two numbers of the package's version in .venv, or () if it is not there."""
    code = f"from importlib.metadata import version; print(version({package!r}))"
    shown = subprocess.run([PYTHON, "-c", code], capture_output=True, text=True).stdout
    return tuple(map(int, re.findall(r"\d+", shown)[:2]))


def upgrade_cublas() -> None:
    """Transformer Engine does not load with a cuBLAS 13 below 13.2, which torch may ask pip to put back."""
    if installed_version("transformer_engine_cu13") and installed_version("nvidia-cublas") < (13, 2):
        pip_install("--no-deps", "nvidia-cublas==13.2.*")


def install_te() -> None:
    """Installs Transformer Engine. It is compiled against headers from pip, so it needs no toolkit."""
    if not installed_version("transformer_engine_torch"):
        code = "import torch; print(torch.version.cuda or '', end='')"
        cuda = subprocess.run([PYTHON, "-c", code], capture_output=True, text=True).stdout
        if sys.platform != "linux" or not cuda:
            sys.exit("Transformer Engine needs Linux and a CUDA build of torch, which .venv does not have.")
        if not shutil.which(os.environ.get("CXX", "c++")):
            sys.exit(
                "Transformer Engine needs a C++ compiler. On Debian or Ubuntu: apt install g++ python3-dev"
            )
        print("Installing Transformer Engine. Compiling it takes about 15 minutes on two cores.", flush=True)
        headers = ["crt", "cccl"] if cuda.startswith("13") else ["nvcc-cu12", "cccl-cu12"]
        pip_install("setuptools>=70.1", "ninja", *(f"nvidia-cuda-{name}=={cuda}.*" for name in headers))
        jobs = min(os.cpu_count() or 1, 8)  # each takes about 3 GB
        settings = {"NVTE_BUILD_USE_NVIDIA_WHEELS": "1", "MAX_JOBS": str(jobs)}
        os.environ["PATH"] += os.pathsep + str(PYTHON.parent)  # for ninja
        pip_install("--no-build-isolation", TE, environment=settings)
    upgrade_cublas()
    # It finds NCCL only if torch has loaded that first.
    if subprocess.run([PYTHON, "-c", "import torch, transformer_engine.pytorch"]).returncode:
        sys.exit("Transformer Engine is installed, but does not import, for the reason above.")


def install(target: str) -> None:
    """Installs the project unless that has already succeeded for this pyproject.toml in this folder."""
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + os.fsencode(ROOT)).hexdigest()
    record = VENV / "installed.txt"
    done = record.read_text().splitlines() if record.exists() and PYTHON.exists() else []
    if any(line.startswith(f"{wanted} {target}") for line in done):
        return
    print(
        "Installing into .venv. This happens once; on Linux, torch for CUDA is a 3 GB download.", flush=True
    )
    if not PYTHON.exists() or subprocess.run([PYTHON, "-m", "pip", "-V"], capture_output=True).returncode:
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    pip_install("-e", target)
    upgrade_cublas()
    record.write_text(f"{wanted} {target}\n")


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036 (this script is what an old Python runs first)
        sys.exit(f"precision_lab needs Python 3.11 or newer, and this is {sys.version.split()[0]}.")
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    if sys.platform == "darwin" and platform.machine() == "x86_64":
        sys.exit(INTEL_MAC)
    with_te, arguments = "--te" in arguments, [argument for argument in arguments if argument != "--te"]
    if arguments[:1] == ["test"]:
        install(".[dev]")
        command = ["pytest", *arguments[1:]]
    elif arguments and not arguments[0].startswith("-"):
        sys.exit(f"Unknown command {arguments[0]!r}.\n{__doc__}")
    else:
        install(".")
        as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
        # A notebook given as an argument would open in the browser, but not at the address that is printed.
        start = ["--ServerApp.root_dir=notebooks", "--LabApp.default_url=/lab/tree/explore.ipynb"]
        command = ["jupyterlab", "--ip=127.0.0.1", *as_root, *start, *arguments]
    if with_te:
        install_te()
    child = subprocess.Popen([PYTHON, "-m", *command], cwd=ROOT)
    # Ctrl+C reaches the child by itself, and JupyterLab asks before it shuts down.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    return child.wait()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
