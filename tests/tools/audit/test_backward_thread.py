"""On CUDA, autograd runs the backward pass on a thread of its own, which numbers its nodes for itself."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils.checkpoint import checkpoint

import precision_lab as lab


def on_new_thread(function, *args):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


def backward_elsewhere(loss):
    """The thread inherits the dispatch mode, as autograd's do."""
    mode, seed = _get_current_dispatch_mode(), torch.ones_like(loss)

    def work():
        with mode:
            loss.backward(seed, retain_graph=True)

    on_new_thread(work)


def inner(x):
    y = x.tanh()
    return y.sigmoid()


def block(x, reentrant):
    y = nn.functional.gelu(x)
    y = checkpoint(inner, y, use_reentrant=reentrant)
    return nn.functional.silu(y)


def steps(x, reentrant, backward):
    for _ in range(2):
        y = nn.functional.softplus(x)
        y = nn.functional.elu(y)
        y = checkpoint(block, y, reentrant, use_reentrant=reentrant)
        y = checkpoint(nn.Mish(), y, use_reentrant=reentrant)
        loss = nn.functional.hardswish(y).sum()
        backward(loss)
        backward(loss)


def source_of(function, text):
    lines, start = inspect.getsourcelines(function)
    return f"{__file__}:{start + next(i for i, line in enumerate(lines) if text in line)}"


@pytest.mark.filterwarnings("ignore:None of the inputs")  # the inner checkpoint first runs without gradients
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("backward", [backward_elsewhere, lambda loss: loss.backward(retain_graph=True)])
def test_each_backward_op_has_its_forward_line(reentrant, backward):
    x = torch.randn(4, requires_grad=True)
    # A new thread counts from zero, so its numbers meet those of the backward thread.
    table = on_new_thread(lab.audit, steps, x, reentrant, backward).table()
    homes = {"tanh": inner, "sigmoid": inner, "gelu": block, "silu": block}
    homes |= {"softplus": steps, "elu": steps, "mish": steps, "hardswish": steps}
    for name, function in homes.items():
        line = source_of(function, "Mish" if name == "mish" else f".{name}(")
        assert list(table[table.op == f"aten.{name}_backward"].source) == [line] * 4, name


def test_a_finding_under_a_checkpoint_has_its_line():
    def shrink(x):
        y = x * 1e-4
        return y.float()

    def step(x):
        y = x * 2
        y = y + 1
        backward_elsewhere((checkpoint(shrink, y, use_reentrant=True) * 1e-4).sum())
        return x.grad

    x = torch.ones(8, dtype=torch.float16, requires_grad=True)
    finding = on_new_thread(lab.audit, step, x).findings[0]
    assert (finding.kind, finding.backward, finding.source) == ("underflow", True, source_of(shrink, "1e-4"))
