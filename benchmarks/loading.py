"""Memory and time to open a large checkpoint and read one tensor. Linux only; needs the disk space."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import precision_lab as lab

SHAPE = 4096, 8192  # 128 MiB of float32
NAMES = "a.safetensors", "a.pt", "old.pt", "distributed", "a.npz"


def write(path: Path, count: int) -> None:
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import save_file

    # Untouched zero pages take no memory.
    arrays = {f"x{n}": np.zeros(SHAPE, np.float32) for n in range(count)}
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if path.suffix == ".pt":
        torch.save(tensors, path, _use_new_zipfile_serialization=path.stem != "old")
    elif path.suffix == ".safetensors":
        save_file(tensors, path)
    elif path.suffix == ".npz":
        np.savez(path, **arrays)
    else:
        dcp.save(tensors, checkpoint_id=path, no_dist=True)


def mebibytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(path: Path) -> None:
    before, start = mebibytes("VmRSS"), time.perf_counter()
    tensors = lab.load(path)
    opened = time.perf_counter()
    tensors["x1"].sum()
    times = f"open {1e3 * (opened - start):.0f} ms, read {1e3 * (time.perf_counter() - opened):.0f} ms"
    print(f"{path.name:<14} {times}, peak memory +{mebibytes('VmHWM') - before:.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=80, help="of 128 MiB each")
    parser.add_argument("--measure", type=Path, help="an existing checkpoint, in this process")
    options = parser.parse_args()
    if options.measure:
        measure(options.measure)
    else:
        for name in NAMES:
            with tempfile.TemporaryDirectory() as folder:
                write(Path(folder, name), options.tensors)
                subprocess.run([sys.executable, __file__, "--measure", Path(folder, name)], check=True)
