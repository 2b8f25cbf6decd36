"""`lab.watch` sees a training's real tensors, and changes nothing."""

import copy
import gc
import math
import pickle
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import precision_lab as lab
from precision_lab.tools.watch import measurer


class Net(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(32, 64), nn.Linear(64, 32)
        self.norm, self.experts = nn.BatchNorm1d(8), nn.Parameter(torch.randn(2, 32, 32) / 6)
        self.reentrant = reentrant

    def block(self, x):
        hidden = self.second(functional.dropout(x.relu(), 0.1))
        return torch.bmm(hidden.reshape(2, -1, 32), self.experts).reshape(-1, 8, 32)

    def forward(self, x):
        x = self.norm(self.first(x).relu_())
        return (
            self.block(x)
            if self.reentrant is None
            else checkpoint(self.block, x, use_reentrant=self.reentrant)
        )


def batch(step, part=0):
    return torch.randn(4, 8, 32, generator=torch.Generator().manual_seed(10 * step + part))


def train(model, optimizer, steps, parts=1, context=nullcontext, gain=lambda step: 1):
    for step in steps if isinstance(steps, range) else range(steps):
        torch.manual_seed(step)
        for part in range(parts):
            with context():
                loss = model(batch(step, part) * gain(step)).float().square().mean()
            (loss / parts).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            model(batch(step) * 1000)
    return [*copy.deepcopy(model.state_dict()).values(), torch.get_rng_state()]


def watched(model, steps=3, recipes=("fp8", "mxfp8", "nvfp4"), training=None, **settings):
    optimizer = torch.optim.AdamW(model.parameters())
    with lab.watch(model, recipes, optimizer, **{"every": 2} | settings) as w:
        state = train(model, optimizer, steps, **training or {})
    return w, state


def compiled_in_place():
    model = Net()
    model.compile(backend="aot_eager")
    return model


def partly_compiled():
    model = Net()
    model.second = torch.compile(model.second, backend="aot_eager")
    return model


def noisy(matrix):
    return matrix + torch.randn_like(matrix) * 1e-3


@pytest.mark.filterwarnings("error::precision_lab.Notice")
@pytest.mark.parametrize(
    ("make", "training"),
    [
        (Net, {}),
        (Net, {"parts": 3, "context": lambda: torch.autocast("cpu")}),
        (lambda: Net(reentrant=False), {}),
        (lambda: Net(reentrant=True), {}),
        (lambda: torch.compile(Net(), backend="aot_eager"), {"parts": 2}),
        (compiled_in_place, {}),
        (partly_compiled, {}),
    ],
)
def test_it_changes_nothing_and_sees_every_layer(make, training):
    torch.compiler.reset()
    model = make()
    expected = train(model, torch.optim.AdamW(model.parameters()), 3, **training)
    torch.compiler.reset()
    w, state = watched(make(), recipes=["fp8", "nvfp4", noisy], training=training)
    assert all(map(torch.equal, state, expected)) and not w.stopped
    table = w.table()
    assert set(table.step) == {0, 2} and set(table.layer) == {"first", "second", "experts.0", "experts.1"}
    assert len(table) == 2 * 4 * 3 * 3
    assert table.amax.max() < 100 and not w.log.unseen


def test_the_statistics_are_those_of_the_real_tensors():
    model = Net()
    with lab.emulate(model, "fp32", capture="*") as run:
        torch.manual_seed(0)
        model(batch(0)).square().mean().backward()
    w, _ = watched(Net(), 1, ["mxfp4", "fp8"])
    assert set(zip(w.table().layer, w.table().tensor, strict=True)) == set(run.captured) != set()
    for row in w.table().itertuples():
        x = run.captured[row.layer, row.tensor]
        q = lab.quantize(
            x, "mxfp4" if row.recipe == "mxfp4" else lab.Scheme("e5m2" if row.tensor == "dy" else "e4m3")
        )
        assert (row.count, row.amax) == (x.numel(), pytest.approx(q.stats.amax))
        assert (row.rel_error, row.flushed_fraction) == pytest.approx(
            (q.stats.rel_error, q.stats.flushed_fraction), 1e-3
        )
        if row.tensor != "weight":
            rows = ((q.values - x).norm(dim=1) / x.norm(dim=1)).square().nanmean().sqrt()
            assert row.row_error == pytest.approx(float(rows), 1e-3)


def test_steps_are_the_optimisers_and_evaluation_is_apart():
    w, _ = watched(Net(), 3, ["mxfp8"], {"parts": 4}, every=1)
    counts = w.table().query("layer == 'first'").groupby("tensor")["count"].unique().map(list)
    assert (w.step, w.evaluations) == (3, 3) and w.log.amaxes().index.tolist() == [0, 1, 2]
    assert counts.to_dict() == {"x": [4 * 1024], "weight": [2048], "dy": [4 * 2048]}


def test_without_an_optimiser_each_backward_pass_is_a_step():
    model = Net()
    with lab.watch(model, ["mxfp8"], every=1) as w:
        for step in range(3):
            model(batch(step)).sum().backward()
    assert w.table().groupby("step").size().tolist() == [12, 12, 12]


@pytest.mark.parametrize("inside", [True, False])
def test_inside_or_around_emulate(inside):
    plain, model = Net(), Net()
    with lab.emulate(plain, "fp8"):
        expected = train(plain, torch.optim.AdamW(plain.parameters()), 3)
    run = lab.emulate(model, "fp8")
    if inside:
        with run:
            w, state = watched(model)
    else:
        optimizer = torch.optim.AdamW(model.parameters())
        with lab.watch(model, optimizer=optimizer, every=2) as w, run:
            state = train(model, optimizer, 3)
    assert all(map(torch.equal, state, expected)) and len(w.table()) == 2 * 4 * 3 * 3


def spiking(**settings):
    model = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 32))
    return model, watched(
        model, 12, training={"gain": lambda step: 50 if step == 7 else 1}, every=5, **settings
    )[0]


def test_a_spike_between_samples_is_found_kept_and_cured():
    model, w = spiking()
    verdict = w.verdict
    top = verdict.unsafe.iloc[0]
    assert (top.recipe, top.layer, top.tensor, top.first_step, top.cause) == ("fp8", "0", "x", 7, "clipping")
    assert (
        verdict.layers("mxfp8") == []
        and "x of 0 is" in verdict.sentence("fp8")
        and set(w.table().step) == {0, 5, 10}
    )
    assert torch.equal(w.log.worst["x of 0 at step 7"], (batch(7) * 50).flatten(0, 1))
    assert verdict.plan("fp8") == {"*": "fp8", "0": "bf16"} and lab.export(verdict.plan("fp8"), "te", model)

    def error_at_the_spike(plan):
        with lab.emulate(model, plan):
            model(batch(6))
            got = model(batch(7) * 50)
        return (got - model(batch(7) * 50)).norm() / got.norm()

    assert error_at_the_spike(verdict.plan("fp8")) < error_at_the_spike("fp8") / 5


@pytest.mark.parametrize(
    "delayed",
    [lab.Delayed("e4m3", 3), lab.Delayed("e4m3", 4, margin=2), lab.Delayed("e5m2", algo="most_recent")],
)
def test_a_replay_is_what_watching_that_recipe_finds(delayed):
    product = lab.Product(delayed, delayed)
    _, w = spiking(recipes=[lab.Recipe("mine", product, product, product)])
    replayed = w.replay(delayed).stack(["layer", "tensor"], future_stack=True)
    for row in [*w.table().itertuples(), *w.log.spikes().itertuples()]:
        assert replayed[row.step, row.layer, row.tensor] == pytest.approx(row.overshoot, 1e-5, nan_ok=True)
    assert replayed[7, "0", "x"] > 5 > 1.5 > replayed[11, "0", "x"] and replayed[0].isna().all()


def test_the_worst_tensors_stay_within_their_budget():
    _, w = spiking(keep_mb=0.004)
    (name, x), *_ = w.log.worst.items()
    assert "rows" in name and x.abs().max() == (batch(7) * 50).abs().max()
    assert sum(x.nbytes for x in w.log.worst.values()) <= 4000 and not spiking(keep_mb=0)[1].log.worst


def near(value):
    return pytest.approx(float(value), 1e-3)


def test_the_other_choices():
    torch.manual_seed(0)
    layer = nn.Linear(32, 64, bias=False)
    optimizer, before, gradients = (
        torch.optim.Adam(layer.parameters(), 1e-4),
        layer.weight.detach().clone(),
        [],
    )
    layer.weight.register_hook(gradients.append)
    with lab.watch(layer, ["fp8"], optimizer) as w:
        for part in range(40):
            (layer(batch(0, part) + 1) * torch.logspace(-9, 1, 64)).sum().backward()
        optimizer.step()
    (row,) = w.log.scalars().itertuples()
    update = layer.weight.detach() - before
    is_lost = (before.bfloat16().float() + update).bfloat16() == before.bfloat16()
    assert row.bf16_updates_lost == near(is_lost[update != 0].float().mean()) and row.bf16_updates_lost > 0.3
    exact, narrow = sum(each.double() for each in gradients), sum(each.bfloat16() for each in gradients)
    assert row.bf16_gradient_sum_error == near((narrow - exact).norm() / exact.norm())
    assert row.fp16_headroom == near(6550.4)
    assert row.fp16_flushed_fraction == (torch.logspace(-9, 1, 64).half() == 0).float().mean()


def test_the_error_of_narrow_state_is_that_of_an_update_made_from_it():
    def update(stored, watching=lambda *_: nullcontext()):
        torch.manual_seed(0)
        layer = nn.Linear(32, 64, bias=False).double()
        optimizer = torch.optim.Adam(layer.parameters())
        with watching(layer, optimizer) as w:
            for step in range(4):
                for name in ("exp_avg", "exp_avg_sq") if step == 3 else ():
                    optimizer.state[layer.weight][name].copy_(
                        stored(optimizer.state[layer.weight][name].float())
                    )
                before = layer.weight.detach().clone()
                optimizer.zero_grad()
                layer(batch(step).double()).pow(3).sum().backward()
                optimizer.step()
        return layer.weight.detach() - before, w

    def in_blocks_of_fp8(x):
        scales = 448 / x.view(-1, 256).abs().amax(1, keepdim=True)
        return ((x.view(-1, 256) * scales).to(torch.float8_e4m3fn).float() / scales).view_as(x)

    exact, w = update(torch.clone, lambda layer, optimizer: lab.watch(layer, ["fp8"], optimizer, 3))
    row = w.log.scalars().iloc[-1]
    for measured, stored in (
        (row.bf16_state_error, torch.Tensor.bfloat16),
        (row.fp8_state_error, in_blocks_of_fp8),
    ):
        assert measured == near((update(stored)[0] - exact).norm() / exact.norm())


def test_ordinary_overshoots_count_only_once_the_scales_have_settled():
    def verdict(at):
        model = nn.Linear(32, 32)
        return watched(model, 24, ["fp8"], {"gain": lambda step: 4 if step == at else 1}, every=50)[0].verdict

    early, late = verdict(3), verdict(22)
    assert early.unsafe.empty and "not counted" in str(early) and set(late.unsafe.first_step) == {22}


def test_a_logger_and_notes():
    calls, layer = [], nn.Linear(32, 32)
    optimizer = torch.optim.SGD(layer.parameters())
    with lab.watch(
        layer, ["fp8"], optimizer, 2, logger=lambda scalars, step: calls.append((step, scalars))
    ) as w:
        for step in range(3):
            (loss := layer(batch(step)).sum()).backward()
            w.note(loss=loss)
            optimizer.step()
    assert [step for step, _ in calls] == [0, 2] and len(w.log.scalars().loss.dropna()) == 3
    assert calls[1][1]["loss"] == loss.item()
    assert calls[1][1]["fp8/x/rel_error"] == pytest.approx(w.table().query("step == 2").rel_error.iloc[0])


def fail(*_, **__):
    raise RuntimeError("a fault")


@pytest.mark.parametrize("fault", ["disk", "logger", "see", "summary", "end"])
def test_a_fault_ends_the_watching_and_not_the_training(fault, monkeypatch):
    settings = {"disk": {"log": "/dev/full"}, "logger": {"logger": fail}}.get(fault, {})
    if not settings:
        monkeypatch.setattr(measurer.Measurer, fault, fail)
    elif fault == "disk" and not pytest.importorskip("os").path.exists("/dev/full"):
        pytest.skip("this system has no /dev/full")
    model = Net()
    expected = train(model, torch.optim.AdamW(model.parameters()), 3)
    with pytest.warns(lab.Notice, match="the training goes on") as caught:
        w, state = watched(Net(), **settings)
    assert all(map(torch.equal, state, expected)) and len(caught) == 1 and "stopped" in str(w)


def test_an_overflow_of_the_run_itself_accuses_no_recipe():
    layer = nn.Linear(32, 32)
    optimizer = torch.optim.SGD(layer.parameters(), 0)
    with lab.watch(layer, ["fp8"], optimizer, 1) as w:
        for scale in math.inf, 1:  # a loss scale that is lowered after a skipped step
            optimizer.zero_grad()
            (layer(batch(0)) * batch(1) * scale).sum().backward()
        optimizer.step()
    assert w.verdict.unsafe.empty and w.log.amaxes()["", "dy"][0] == batch(1).abs().max()


def test_what_is_not_seen_is_named():
    model = nn.Sequential(nn.Conv1d(8, 8, 1), nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32)))
    twin = copy.deepcopy(model)
    expected, (w, state) = train(twin, torch.optim.AdamW(twin.parameters()), 3), watched(model)
    assert all(map(torch.equal, state, expected)) and w.log.unseen == ["0"] and set(w.table().layer) == {"1"}
    assert "not seen" in str(w)


def test_it_leaves_nothing_behind():
    model, seen = Net(), []
    optimizer = torch.optim.AdamW(model.parameters())
    with lab.watch(model, optimizer=optimizer) as w:
        assert not pickle.loads(pickle.dumps(model))(batch(0)).isnan().any() and not w.evaluations
        handle = model.second.register_forward_hook(
            lambda _, args, y: seen.extend(map(weakref.ref, (*args, y)))
        )
        train(model, optimizer, 1)
        handle.remove()
        gc.collect()
        assert not any(each() is not None for each in seen)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    assert not optimizer._optimizer_step_post_hooks and not torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"every": 0}, "every must be"),
        ({"optimizer": "adam"}, "optimizer must be"),
        ({"recipes": []}, "at least one recipe"),
        ({"recipes": [lab.recipe("fp8", attention="fp8")]}, "cannot cover more"),
        ({"log": "no/such/folder/run.jsonl"}, "folder that exists"),
        ({"log": __file__}, "not a training log"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lab.watch(Net(), **settings)


def test_a_log_survives_a_crash_and_a_resume(tmp_path):
    def run(path, steps, state=None):
        model = Net()
        optimizer = torch.optim.AdamW(model.parameters())
        if state:
            model.load_state_dict(state[0]), optimizer.load_state_dict(copy.deepcopy(state[1]))
        with lab.watch(model, ["fp8"], optimizer, 2, path):
            train(model, optimizer, steps)
        return model.state_dict(), optimizer.state_dict()

    whole, path = tmp_path / "whole.jsonl", tmp_path / "run.jsonl"
    run(whole, range(7))
    state = run(path, range(4))
    run(path, range(4, 6), state)
    text = path.read_bytes()
    for cut in 1, 2, 30:
        path.write_bytes(text[:-cut])
        assert lab.Log(path).last_step == (5 if cut == 1 else 4)
    growing = lab.Log(path)
    run(path, range(4, 7), state)  # from the checkpoint before the crash
    table = growing.table()
    assert path.read_bytes().startswith(text[:-30]) and table.groupby("start").step.unique().map(
        list
    ).tolist() == [
        [0, 2],
        [4],
        [4, 6],
    ]
    resumed = table[table.start != 1].drop(columns="start").reset_index(drop=True)
    assert resumed.equals(lab.Log(whole).table().drop(columns="start")) and growing.amaxes().equals(
        lab.Log(whole).amaxes()
    )
    with pytest.raises(ValueError, match="another recipe named fp8"):
        lab.watch(Net(), [lab.recipe("mxfp8", name="fp8")], log=path)
