"""On a GPU, a watch finds what it does on a CPU, waits only at a step's end, and costs a layer little."""

import math
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import pandas
import pytest
import torch
from stand_ins import pretend_gpu as pretending
from stand_ins.pretend_gpu import pretend_gpu
from tools.watch.twin_trainings import rows
from torch import nn
from torch.nn import functional

import precision_lab as lab
from precision_lab.tools.watch.values import layer_amaxes

RECIPES = "fp8", "mxfp8", "nvfp4"


class Mixture(nn.Module):
    def __init__(self, experts=4):
        super().__init__()
        self.first, self.stack = nn.Linear(32, 32), nn.Parameter(torch.randn(experts, 32, 32) / 6)

    def forward(self, x):
        ends = [8, 8, 20, *[32] * (len(self.stack) - 3)]  # some experts are idle
        offsets = torch.tensor(ends, dtype=torch.int32).to(x.device)
        return functional.grouped_mm(self.first(x), self.stack.mT, offs=offsets)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        return self.gate(x).sigmoid() * self.up(x)


def train(device, recipes=RECIPES, parts=1, dtype=torch.float32, batch=rows, **settings):
    """The watch of four steps with a learning rate that is small enough to keep the devices' bits alike."""
    torch.manual_seed(0)
    model = nn.Sequential(Mixture(), Gated(), Mixture(), nn.Linear(32, 32)).to(device, dtype)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, foreach=False)
    with lab.watch(model, recipes, optimizer, **{"every": 2} | settings) as w:
        for step in range(4):
            for part in range(parts):
                loss = model(batch(10 * step + part).to(device, dtype)).square().mean()
                (loss * 1e-3).backward()
            w.note(loss=loss)
            optimizer.step()
            optimizer.zero_grad()
    assert not w.stopped
    return w


def in_order(table):
    return table.sort_values(["step", "layer", "tensor", "recipe"], ignore_index=True)


def in_eighths(matrix):
    return (matrix * 8).round() / 8


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"parts": 2, "dtype": torch.bfloat16},
        {"recipes": ["fp8", in_eighths, lab.SCHEMES["nvfp4_4over6"]]},
    ],
    ids=["plain", "accumulated in bf16", "without jobs"],
)
def test_a_gpu_logs_what_a_cpu_does(settings):
    expected = train("cpu", **settings).log
    with pretend_gpu():
        log = train("cuda", **settings).log
    assert log.amaxes().sort_index(axis=1).equals(expected.amaxes().sort_index(axis=1))
    pandas.testing.assert_frame_equal(
        in_order(log.table()), in_order(expected.table()), rtol=1e-5, atol=1e-12
    )
    pandas.testing.assert_frame_equal(log.scalars(), expected.scalars())


def test_mps_logs_what_a_cpu_does():
    expected = train("cpu").log
    with pretend_gpu("mps"):
        log = train("mps").log
    pandas.testing.assert_frame_equal(in_order(log.table()), in_order(expected.table()))
    pandas.testing.assert_frame_equal(log.scalars(), expected.scalars())


def spike_at(number):
    def batch(step):
        x = rows(step)
        x[13] *= 50 if step == number else 1
        return x

    return batch


def test_between_measured_steps_only_a_spikes_amax_is_known():
    with pretend_gpu():
        w = train("cuda", ["fp8"], batch=spike_at(30))
    assert "0.stack.2" in w.verdict.layers("fp8") and math.isnan(w.log.spikes().rel_error.max())


def test_the_worst_tensors_of_a_measured_step_are_kept():
    settings = {"recipes": ["fp8"], "parts": 2, "batch": spike_at(21), "every": 1}
    expected = train("cpu", **settings).log.worst
    with pretend_gpu():
        whole, cut = (train("cuda", **settings, keep_mb=size).log.worst for size in (64, 0.02))
    assert "x of 0.stack.2 at step 2" in whole and whole.keys() == expected.keys()
    assert all(torch.equal(x, expected[name]) for name, x in whole.items())
    assert "x of 0.first at step 2, rows 10 to 15" in cut
    for name, x in cut.items():
        name, _, part = name.partition(", rows ")
        first = int(part.partition(" to ")[0] or 0)
        assert torch.equal(x, whole[name][first : first + len(x)])


def test_an_overflow_of_the_run_itself_is_left_out():
    with pretend_gpu():
        w = train("cuda", parts=2, batch=lambda step: rows(step) * (math.inf if step == 1 else 1))
    table = w.table().query("step == 0 and layer == '0.first' and tensor == 'x'")
    assert table["count"].tolist() == [1024] * 3 and table.row_error.notna().all()


def test_layers_share_the_amax_of_an_x_only_while_it_is_unchanged():
    model = Gated()
    with lab.watch(model, ["fp8"]) as w:
        x = torch.ones(4, 32)
        model.gate(x)
        model.up(x.mul_(3)).sum().backward()
    assert w.log.amaxes().xs("x", axis=1, level="tensor").iloc[0].to_dict() == {"gate": 1, "up": 3}


@contextmanager
def counting(gpu):
    """Counts waits, launches of ours and of torch's, and the calls of the package outside its kernels."""
    counts, dispatch = Counter(), pretending.Rules.__torch_dispatch__
    waits, launches = gpu.waits, gpu.launches

    def count_op(rules, op, *arguments):
        result = dispatch(rules, op, *arguments)
        on_gpu = any(pretending.place(x) != pretending.CPU for x in pretending.tensors_in(result))
        counts["launches"] += on_gpu and not op.is_view
        return result

    def count_call(frame, event, _):
        module = frame.f_globals.get("__name__", "") if event == "call" else ""
        if module.startswith("precision_lab.") and not module.startswith("precision_lab.core.kernels"):
            counts["calls"] += 1
            counts["calls after a wait"] += gpu.waits > waits

    with mock.patch.object(pretending.Rules, "__torch_dispatch__", count_op):
        sys.setprofile(count_call)
        try:
            yield counts
        finally:
            sys.setprofile(None)
    counts.update(waits=gpu.waits - waits, launches=gpu.launches - launches)


def cost_of_a_step(blocks, every):
    """What the third step takes, with two micro-batches. With no `every`, it is not watched."""
    with pretend_gpu() as gpu, ExitStack() as watching:
        model = nn.Sequential(*blocks).to("cuda")
        optimizer = torch.optim.AdamW(model.parameters(), 0, foreach=False)
        w = every and watching.enter_context(lab.watch(model, RECIPES, optimizer, every, keep_mb=0))
        for step in range(3):
            with counting(gpu) if step == 2 else ExitStack() as counts:
                waits = gpu.waits
                for part in range(2):
                    model(rows(part).to("cuda")).square().mean().backward()
                assert gpu.waits == waits
                optimizer.step()
                optimizer.zero_grad()
    assert not (w and w.stopped)
    return counts


@pytest.mark.parametrize(("every", "waits", "launches", "calls"), [(50, 1, 3, 90), (1, 4, 55, 520)])
def test_a_layer_costs_few_launches_and_calls_and_no_wait(every, waits, launches, calls):
    one, three, plain_one, plain_three = (
        cost_of_a_step([Gated() for _ in range(depth)], each) for each in (every, None) for depth in (1, 3)
    )
    uses = 8  # the four more layers, each with two micro-batches
    assert one["waits"] == three["waits"] == waits
    assert (
        three["launches"] - one["launches"] - (plain_three["launches"] - plain_one["launches"])
        <= uses * launches
    )
    assert three["calls"] - one["calls"] <= uses * calls
    assert every == 1 or one["calls after a wait"] == three["calls after a wait"]


@pytest.mark.parametrize(("every", "waits"), [(50, 1), (1, 5)])
def test_more_experts_take_no_more_launches_or_waits(every, waits):
    few, many = (cost_of_a_step([Mixture(experts)], every) for experts in (4, 16))
    assert few["launches"] == many["launches"] and few["waits"] == many["waits"] == waits


@pytest.mark.parametrize("seed", range(5))
def test_each_experts_amax_is_that_of_its_rows(seed):
    torch.manual_seed(seed)
    counts = torch.randint(3, (8,))
    x, weight = torch.randn(int(counts.sum()) + 2, 4), torch.randn(8, 3, 4)
    x[-2:] = math.inf  # `grouped_mm` leaves such rows of its result unwritten
    for given, parts in (x, x[:-2].split(counts.tolist())), (weight, weight):
        expected = [
            part.abs().max() if count else math.nan for part, count in zip(parts, counts, strict=True)
        ]
        got = layer_amaxes(given, counts.cumsum(0).int())
        torch.testing.assert_close(got, torch.tensor(expected), rtol=0, atol=0, equal_nan=True)
