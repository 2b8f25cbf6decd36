import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow
SCRIPT = """
import concurrent.futures, hashlib, os, sys
import torch
torch.set_num_threads(1)
import precision_lab as lab

x = lab.samples.synthetic("heavy_tailed", (701, 333))
def work(_=None):
    q = lab.quantize(x, lab.Scheme("e2m1", (1, 16), "e4m3", "stochastic"), seed=1)
    rounded = lab.cast(x, "e4m3", "stochastic", seed=1)
    return hashlib.md5(q.values.numpy().tobytes() + rounded.numpy().tobytes()).hexdigest(), vars(q.stats)

expected = work()
assert torch.get_num_threads() == 1
for threads in 2, 3, 5:
    torch.set_num_threads(threads)
    assert work() == expected and torch.get_num_threads() == threads
with concurrent.futures.ThreadPoolExecutor(4) as pool:
    assert all(result == expected for result in pool.map(work, range(40)))
if hasattr(os, "fork"):
    if os.fork() == 0:
        os._exit(work() != expected)
    assert os.wait()[1] == 0
assert not {"plotly", "ipywidgets", "IPython", "triton"} & set(sys.modules)
"""


@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_results_do_not_depend_on_threads_or_forks(layer):
    environment = os.environ | {"NUMBA_NUM_THREADS": "5", "NUMBA_THREADING_LAYER": layer}
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, timeout=120
    )
    assert run.returncode == 0, run.stderr
