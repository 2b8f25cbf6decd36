"""A watch leaves `torch.compile`'s graphs as they are, and says what they hide."""

from functools import partial

import pytest
import torch
from tools.watch.twin_trainings import adam, first_amaxes, on_rows, rows, true_amaxes, watched_twin
from torch import nn
from torch.utils.checkpoint import checkpoint

import precision_lab as lab


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 32)

    def forward(self, x):
        return x + self.linear(x).relu()


def call(block, x):
    return block(x)


class Tower(nn.Module):
    def __init__(self, call=call):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(4)), nn.Linear(32, 32)
        self.norm, self.call = nn.RMSNorm(32), call

    def forward(self, x):
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(self.norm(x))


@pytest.fixture
def compile_():
    """Its `graphs` are the ops of each graph that has been compiled."""

    def backend(graph, _):
        compile_.graphs.append([node.target for node in graph.graph.nodes if node.op.startswith("call")])
        return graph.forward

    torch.compiler.reset()
    compile_ = partial(torch.compile, backend=backend, fullgraph=True)
    compile_.graphs = []
    yield compile_
    torch.compiler.reset()


def expected_amaxes():
    return true_amaxes(Tower(), lambda model: on_rows(model, adam(model), 0))


def test_blocks_share_their_graph(compile_):
    def make():
        model = Tower()
        for block in model.blocks:
            block.compile(**compile_.keywords)
        return model

    w = watched_twin(make, on_rows)
    assert compile_.graphs[:2] == compile_.graphs[2:]  # the first block's x needs no gradient
    assert expected_amaxes() == first_amaxes(w) and "only the last batch" in str(w)


def test_a_compiled_forward(compile_):
    def make():
        model = Tower()
        model.forward = compile_(model.forward)
        return model

    assert expected_amaxes() == first_amaxes(watched_twin(make, on_rows))


def test_what_a_compiled_function_hides_is_said(compile_):
    w = watched_twin(lambda: Tower(compile_(call, backend="aot_eager")), on_rows)
    assert w.log.unseen == [f"blocks.{i}.linear" for i in range(4)] and set(w.table().layer) == {"head"}


def test_a_compiled_norm_hides_nothing(compile_):
    def make():
        model = Tower()
        model.norm = compile_(model.norm)
        return model

    w = watched_twin(make, on_rows)
    assert w.log.amaxes().equals(watched_twin(Tower, on_rows).log.amaxes()) and not w.log.notes


class WithALoss(Tower):
    def forward(self, x):
        return super().forward(x).square().mean()


@pytest.mark.parametrize("make", [Tower, WithALoss])
def test_a_compiled_caller(make, compile_):
    loss = compile_(lambda model, x: model(x).square().mean() if make is Tower else model(x))

    def step(model, optimizer, number):
        loss(model, rows(number)).backward()
        optimizer.step()
        optimizer.zero_grad()

    w, expected = watched_twin(make, step), expected_amaxes()
    if make is Tower:
        expected = {place: amax for place, amax in expected.items() if place[1] != "dy"}
    assert expected == first_amaxes(w) and "fp16_headroom" not in w.log.scalars()
    assert ("No gradient could be followed" if make is Tower else "own loss") in str(w)


def test_a_caller_that_was_compiled_earlier_shows_nothing_and_that_is_said(compile_):
    model, compiled_call = Tower(), compile_(call)
    optimizer = adam(model)
    compiled_call(model, rows(0))
    with lab.watch(model, ["fp8"], optimizer) as w:
        compiled_call(model, rows(0)).sum().backward()
        optimizer.step()
    assert "No product was seen" in str(w) and len(w.log.unseen) == 5


def test_reentrant_checkpoints_in_a_compiled_model(compile_):
    def make():
        model = Tower(lambda block, x: checkpoint(block, x.requires_grad_(), use_reentrant=True))
        model.head = compile_(model.head)
        return model

    w = watched_twin(make, on_rows)
    assert "reentrant" in str(w) and len(w.table()) == 2 * 5 * 2


def test_the_repeated_pass_leaves_attributes_alone(compile_):
    def count(model, args):
        model.calls += 1
        return args[0] * model.calls

    def make():
        model = Tower()
        model.head, model.calls = compile_(model.head), 0
        model.register_forward_pre_hook(count)
        return model

    assert len(watched_twin(make, on_rows).table()) == 2 * 5 * 3


def test_emulate_runs_it_eagerly_so_nothing_is_repeated(compile_):
    runs = {}

    def step(model, optimizer, number):
        with runs.setdefault(model, lab.emulate(model, "fp8")):
            on_rows(model, optimizer, number)

    w = watched_twin(lambda: compile_(Tower()), step)
    assert not w.log.notes and w.log.amaxes().shape == (3, 5 * 3)


@pytest.mark.gpu
def test_cuda_graphs_train_to_the_same_bits():
    """This model has no op that adds with atomics, so two runs of it are equal."""

    def step(model, optimizer, number):
        model(rows(number).cuda()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    watched_twin(lambda: torch.compile(Tower().cuda(), mode="reduce-overhead"), step, steps=7)
