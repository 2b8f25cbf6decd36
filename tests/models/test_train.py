from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from plotly.graph_objects import Figure

import precision_lab as lab
from precision_lab import cli
from precision_lab.models.optimizer import Adam, Updates


def test_the_optimiser_equals_torchs_adam():
    ours, theirs = (torch.nn.Parameter(torch.arange(9.0)) for _ in range(2))
    optimizer, oracle = (
        Adam([ours], Updates(), lab.get_format("fp32"), 0),
        torch.optim.Adam([theirs], 0.1, (0.9, 0.99)),
    )
    for gradient in torch.randn(20, 9):
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        assert optimizer.step(0.1) == 0
        oracle.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("updates", "final", "lost"),
    [(Updates(), 0.99, 0), (Updates(False), 1, 1), (Updates(False, stochastic_rounding=True), 0.99, 0.974)],
)
def test_small_updates_are_lost_in_bf16(updates, final, lost):
    weight = torch.nn.Parameter(torch.ones(20_000))
    optimizer = Adam([weight], updates, lab.get_format("bf16"), 0)
    for _ in range(100):
        weight.grad = torch.ones(20_000)
        share = optimizer.step(1e-4)
    assert weight.mean().item() == pytest.approx(final, abs=2e-4) and share == pytest.approx(lost, abs=0.005)


def test_loss_scaling_rescues_small_gradients_and_backs_off():
    plain, scaled = (lab.train(["fp16"], 12, noise_seeds=0, loss_scaling=on) for on in (False, True))
    assert scaled.flushed_fraction.mean() < plain.flushed_fraction.mean() / 20
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer, weight.grad = (
        Adam([weight], Updates(loss_scaling=True), lab.get_format("fp16"), 0),
        torch.tensor([torch.inf]),
    )
    assert (optimizer.step(1), optimizer.loss_scale, weight.item()) == (1, 2**15, 1)


def test_the_default_recipes_separate_beyond_the_seed_noise():
    state = torch.get_rng_state()
    log = lab.train()
    final = log[log.step >= 550].groupby(["recipe", "seed"]).loss.mean()
    noise = final["bf16"].max() - final["bf16"].min()
    assert final["bf16", 0] + noise < final["nvfp4", 0] < final["mxfp4", 0] - noise
    assert torch.equal(state, torch.get_rng_state())


def test_the_widget_gives_back_its_code_and_stops(monkeypatch):
    monkeypatch.setattr(Figure, "show", Figure.to_json)
    view, names = lab.training(["bf16", lab.recipe("fp8", name="mine")], steps=6), {}
    view.wait()
    exec(view.code, names)
    assert names["log"].equals(view.log) and not view.error
    view = lab.training(steps=10**6)
    view.stop()
    assert 0 < len(view.log) < 10**6


def test_runs_on_two_threads_do_not_disturb_each_other():
    def losses(name):
        return lab.train([name], 40, noise_seeds=0).loss.tolist()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(losses, ["fp8", "nvfp4"])) == [losses("fp8"), losses("nvfp4")]


def test_the_command_shows_what_it_resolved_and_keeps_old_logs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert cli.main(["train", "--precision", "mxfp8", "--dtype", "bf16", "--steps", "3"]) == 0
    assert "dtype bf16 overrides mxfp8's fp32" in capsys.readouterr().out
    log = lab.read_log("train-mxfp8-2.jsonl")
    assert log.step.tolist() == [0, 1, 2] and log.attrs["version"] == 1 and lab.figures.training(log).data
    with pytest.raises(SystemExit):
        cli.main(["train", "--precision", "fp8", "--no-fp8"])
    assert "cannot be turned off" in capsys.readouterr().err
