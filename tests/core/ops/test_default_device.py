"""The choice of device, on machines where the GPU works and on those where it does not."""

import re
import subprocess
import sysconfig
import warnings
from functools import partial

import pytest
import torch
from stand_ins.pretend_gpu import pretend_gpu

import precision_lab as lab
from precision_lab import cli
from precision_lab.cli import commands
from precision_lab.core import kernels
from precision_lab.core.ops import default_device as choice

FIND_BUILD_TOOLS = choice._missing_build_tool


@pytest.fixture
def patch():
    """A working GPU, and the means to break it."""
    with pretend_gpu(), pytest.MonkeyPatch.context() as patch:
        yield patch


def raising(error):
    def fail(*_, **__):
        print("pages of PTX")
        warnings.warn("a long warning", stacklevel=1)
        raise error

    return fail


def old_driver(patch, _):
    message = "CUDA initialization: The NVIDIA driver on your system is too old (found 11040). Please update"
    patch.setattr(torch.cuda, "is_available", lambda: bool(warnings.warn(message, stacklevel=1)))


def unsupported_card(patch, _):
    message = "CUDA error: no kernel image is available for execution on the device\nFor debugging"
    patch.setattr(torch, "ones", raising(RuntimeError(message)))


def no_compiler(patch, folder):
    patch.setattr(choice, "_missing_build_tool", FIND_BUILD_TOOLS)
    patch.delenv("CC", raising=False)
    patch.setenv("PATH", str(folder))


def no_headers(patch, folder):
    if "C compiler" in (FIND_BUILD_TOOLS() or ""):
        pytest.skip("needs a C compiler")
    patch.setattr(choice, "_missing_build_tool", FIND_BUILD_TOOLS)
    patch.setattr(sysconfig, "get_path", lambda *_: str(folder))


def broken_compiler(patch, _):
    patch.setattr(choice, "_missing_build_tool", FIND_BUILD_TOOLS)
    patch.setenv("CC", "false")


def replaced(owner, name, value):
    return lambda patch, _: patch.setattr(owner, name, value)


OBSTACLES = {
    "has no CUDA support": replaced(torch.backends.cuda, "is_built", lambda: False),
    "sees no CUDA GPU": replaced(torch.cuda, "is_available", lambda: False),
    r"driver on your system is too old \(found 11040\)\.$": old_driver,
    "does not support the Pretend GPU": unsupported_card,
    r"out of memory\.$": replaced(torch, "ones", raising(RuntimeError("CUDA error: out of memory\nMore"))),
    "Triton, which is missing": replaced(choice, "find_spec", lambda name: None),
    "needs a C compiler, and none": no_compiler,
    "needs Python.h": no_headers,
    "false fails: exit status 1": broken_compiler,
    "Triton could not run": replaced(
        kernels.drivers, "load", raising(subprocess.CalledProcessError(1, "gcc"))
    ),
    "wrong values": replaced(kernels, "cast", lambda x, *_: x),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_a_gpu_that_does_not_work_gives_the_cpu_and_one_line(reason, patch, tmp_path, capfd, recwarn):
    OBSTACLES[reason](patch, tmp_path)
    assert lab.default_device(verbose=True) == torch.device("cpu")
    out, err = capfd.readouterr()
    assert out.startswith("Running on the CPU, because ") and out.count("\n") == 1 and len(out) < 140
    assert re.search(reason, out) and not err and not recwarn
    for by_name in partial(lab.explore, device="cuda"), partial(lab.train, device="cuda"):
        with pytest.raises(lab.Unsupported, match=reason):
            by_name()
    patch.setenv("PRECISION_LAB_DEVICE", "cuda")
    with pytest.raises(lab.Unsupported, match=f"PRECISION_LAB_DEVICE=cuda cannot.*{reason}"):
        lab.default_device()


def test_a_working_gpu_is_tried_once_and_leaves_the_random_state(capsys):
    state = torch.get_rng_state()
    with pretend_gpu() as gpu:
        assert lab.default_device() == lab.default_device(verbose=True) == torch.device("cuda")
    assert gpu.launches == 1 and torch.equal(state, torch.get_rng_state())
    assert capsys.readouterr().out == "Running on the GPU (Pretend GPU).\n"


def test_the_variable_overrides_the_choice(patch):
    for name in "cpu", "cuda", "cuda:0":
        patch.setenv("PRECISION_LAB_DEVICE", name)
        assert lab.default_device() == torch.device(name)
    for name, message in ("cuda:1", "only 1 GPU"), ("gpu", "Set it to cpu"), ("cuda:", "Set it to cpu"):
        patch.setenv("PRECISION_LAB_DEVICE", name)
        with pytest.raises(ValueError, match=message):
            lab.default_device()


def test_the_command_says_what_it_chose_and_refuses_what_does_not_work(patch, tmp_path, capsys):
    patch.setattr(choice, "find_spec", lambda name: None)
    # With a CUDA build of torch, Adam would ask the pretended GPU for its stream.
    patch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    train = ["train", "--steps", "1", "--output", str(tmp_path / "log")]
    assert cli.main(train) == 0
    assert "Running on the CPU, because the GPU needs Triton" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        cli.main([*train, "--device", "cuda"])
    assert "--device cuda cannot be used, because the GPU needs Triton" in capsys.readouterr().err


@pytest.mark.parametrize(("ranks", "kind"), [(1, "cuda"), (2, "cpu")])
def test_ranks_agree_on_the_cpu_when_there_are_too_few_gpus(ranks, kind, patch):
    patch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    for rank in range(ranks):
        patch.setenv("LOCAL_RANK", str(rank))
        assert commands._enter_device(None) == kind


@pytest.mark.gpu
def test_a_real_gpu_is_chosen(monkeypatch):
    monkeypatch.delenv("PRECISION_LAB_DEVICE", raising=False)
    assert choice.choose_device()[1].startswith("Running on the GPU")
