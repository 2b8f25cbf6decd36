import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import precision_lab as lab


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(Path(__file__).parents[2])}
    environment |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    run = subprocess.run(
        [*launcher, *arguments], env=environment, capture_output=True, text=True, timeout=240
    )
    assert run.returncode == 0, run.stderr


def test_ddp_fsdp2_and_tensor_parallelism_equal_one_process():
    torchrun(Path(__file__).with_name("two_ranks.py"))


def test_the_train_command_on_two_ranks_follows_one_process(tmp_path):
    torchrun(
        "-m", "precision_lab", "train", "--precision", "fp8", "--steps", "10", "--output", tmp_path / "log"
    )
    log, alone = lab.read_log(tmp_path / "log"), lab.train(["fp8"], 10, noise_seeds=0)
    assert log.attrs["ranks"] == 2 and log.loss[0] == pytest.approx(alone.loss[0], rel=1e-6)
    # Each rank's dy is twice as large, which the unscaled first step does not undo.
    assert log.loss.tolist() == pytest.approx(alone.loss.tolist(), rel=5e-3)
