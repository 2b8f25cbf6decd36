"""The suite's two tiers, and the fixtures that every folder shares.

Plain `pytest` runs the quick tier, which needs no model from the Hub, no Chromium and nothing in build/.
`--all` adds the tests that are marked `slow` or `browser`.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from harness.browser import CHROMIUM
from stand_ins.triton_interpreter import prepare_interpreter

from precision_lab.core import kernels

REFERENCE = Path(__file__).parents[2] / "shared" / "reference"
HAS_GPU = torch.cuda.is_available()
LEFT_OUT = pytest.StashKey[int]()  # how many tests the quick tier deselected
# A test that uses one of these is slow: they run a library in build/, or compile one.
SLOW_FIXTURES = {"te_folder", "modelopt_folder", "mma_sim"}

if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported


def missing(reason):
    """Skips on a user's machine, and fails in CI, which must have everything."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def torchscript(name):
    """`torch.jit.script` or `trace`, which torch 2.16 no longer has."""
    return getattr(torch.jit, name, None) or pytest.skip("this torch has no TorchScript")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked slow or browser")


def pytest_configure(config):
    """Makes a download fail in the quick tier, here and in subprocesses, even if the model is cached."""
    if config.getoption("--all"):
        return
    empty_cache = tempfile.TemporaryDirectory(prefix="empty-hub-cache-")
    config.add_cleanup(empty_cache.cleanup)
    # These are read when transformers is imported, which no test module has done yet.
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["HF_HUB_CACHE"] = empty_cache.name


def pytest_sessionfinish():
    """Drops the hooks that tidy up after compiled code. In torch 2.14 they raise while Python shuts down."""
    if dynamo := sys.modules.get("torch._dynamo.utils"):
        dynamo.CleanupManager.instance.clear()


def pytest_itemcollected(item):
    if SLOW_FIXTURES.intersection(getattr(item, "fixturenames", ())):
        item.add_marker("slow")


@pytest.hookimpl(trylast=True)  # after -k and -m, so that the count is of what --all would add
def pytest_collection_modifyitems(config, items):
    if config.getoption("--all"):
        return
    quick, left_out = [], []
    for item in items:
        if item.get_closest_marker("slow") or item.get_closest_marker("browser"):
            left_out.append(item)
        else:
            quick.append(item)
    items[:] = quick
    config.hook.pytest_deselected(items=left_out)
    config.stash[LEFT_OUT] = len(left_out)


def pytest_unconfigure(config):
    """Ends the output with what was left out. `pytest_terminal_summary` would print it above the failures."""
    count = config.stash.get(LEFT_OUT, 0)
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    if count and terminal:
        terminal.write_line(f"Slow and browser tests left out of this quick tier: {count}. --all adds them.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("browser") and not CHROMIUM:
        missing("Chromium is not on PATH")


@pytest.fixture(scope="session")
def reference():
    def load(name):
        if not (REFERENCE / name).exists():
            missing(f"the reference vectors {name} are not in ../shared/reference")
        return np.load(REFERENCE / name)

    return load


@pytest.fixture(
    params=[
        "numba",
        pytest.param("triton", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request, monkeypatch):
    """Runs a test on each driver. "triton" sends CPU tensors through Triton's interpreter."""
    if request.param == "triton":
        if HAS_GPU:
            pytest.skip("the Triton kernels run on the GPU instead")
        prepare_interpreter(monkeypatch)
        monkeypatch.setattr(kernels.drivers, "driver_for", lambda x, job: kernels.drivers.load("gpu." + job))
    with np.errstate(all="ignore"):  # the interpreter computes in NumPy
        yield torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture
def short_contexts(monkeypatch):
    """Makes the explorer's Attention tab quick."""
    from precision_lab.views.attention import widget as attention

    monkeypatch.setattr(attention, "CONTEXTS", (1024,))
    monkeypatch.setattr(attention, "FIRST_CONTEXT", 1024)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
