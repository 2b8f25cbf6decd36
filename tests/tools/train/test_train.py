import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from plotly.graph_objects import Figure

import precision_lab as lab
from precision_lab.tools.train.updates import Updater, Updates
from precision_lab.views.training.sentences import summary


def test_the_state_is_stored_under_any_scheme():
    weight = torch.nn.Parameter(torch.zeros(64))
    updater, weight.grad = (
        Updater([weight], Updates(state_format="mxfp4"), lab.get_format("fp32"), 0),
        torch.randn(64),
    )
    expected = lab.quantize(weight.grad * (1 - 0.9), "mxfp4").values
    updater.step(0.1)
    assert torch.equal(next(iter(updater.optimizer.state.values()))["exp_avg"], expected)


@pytest.mark.parametrize(
    ("updates", "final", "unchanged", "movement_lost"),
    [
        (Updates(), 0.99, 0, 0),
        (Updates(False), 1, 1, 1),
        (Updates(False, stochastic_rounding=True), 0.99, 0.974, 0),
    ],
)
def test_small_updates_are_lost_in_bf16(updates, final, unchanged, movement_lost):
    weight = torch.nn.Parameter(torch.ones(20_000))
    optimizer = Updater([weight], updates, lab.get_format("bf16"), 0)
    lost = []
    for _ in range(100):
        weight.grad = torch.ones(20_000)
        lost.append(optimizer.step(1e-4))
    assert weight.mean().item() == pytest.approx(final, abs=2e-4)
    assert np.mean(lost, axis=0) == pytest.approx([unchanged, movement_lost], abs=0.01)


def test_loss_scaling_rescues_small_gradients_and_backs_off():
    plain, scaled = (lab.train(["fp16"], 12, noise_seeds=0, loss_scaling=on) for on in (False, True))
    assert scaled.flushed_fraction.mean() < plain.flushed_fraction.mean() / 20
    weight = torch.nn.Parameter(torch.ones(1))
    updater = Updater([weight], Updates(loss_scaling=True), lab.get_format("fp16"), 0)
    ended = []  # a log writes its line from such a hook, so a skipped step must call it too
    updater.optimizer.register_step_post_hook(lambda *_: ended.append(updater.lost))
    updater.scaler.scale(weight * torch.inf).backward()
    assert (updater.step(1), updater.scaler.get_scale(), weight.item()) == ((1, 0), 2**15, 1)
    assert ended == [(1, 0)]


@pytest.mark.slow
def test_the_default_recipes_separate_beyond_the_seed_noise():
    state = torch.get_rng_state()
    log = lab.train()
    final = log[log.step >= 550].groupby(["recipe", "seed"]).loss.mean()
    noise = final["bf16"].max() - final["bf16"].min()
    assert final["bf16", 0] + noise < final["nvfp4", 0] < final["mxfp4", 0] - noise
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.slow
def test_the_widget_gives_back_its_code_and_stops(monkeypatch):
    monkeypatch.setattr(Figure, "show", Figure.to_json)
    view, names = lab.training(["bf16", lab.recipe("fp8", name="mine")], steps=6), {}
    view.wait()
    exec(view.code, names)
    assert names["log"].equals(view.log) and not view.error
    view = lab.training(steps=10**6)
    view.stop()
    assert 0 < len(view.log) < 10**6 and view.sentence.startswith("Stopped. At step")
    assert f".query('step < {view.log.step.max() + 1}')" in view.code


@pytest.mark.slow
def test_dropping_the_master_weights_harms_and_stochastic_rounding_cures():
    view = lab.training(["fp8"])
    view.run_experiment("Drop the master weights")
    view.wait()
    log = view.log
    runs = ["master_weights", "stochastic_rounding", "seed"]
    final = log[log.step >= 540].groupby(runs).loss.mean()
    master, nearest, stochastic = (True, False, 0), (False, False, 0), (False, True, 0)
    noise, harm = np.ptp(final[True, False]), final[nearest] - final[master]
    assert harm > 4 * noise and abs(final[stochastic] - final[master]) < harm / 20
    lost = log.groupby(runs).movement_lost.mean()
    assert lost[nearest] > 0.25 and abs(lost[stochastic]) < 0.005
    assert f"raises the loss by {harm:.2g}, and stochastic rounding repairs that" in view.sentence
    assert f"stochastic rounding loses {lost[stochastic]:z.1%}" in view.sentence
    legend = [trace["name"] for trace in view.spec["data"] if trace.get("showlegend")]
    assert legend == ["master weights", "rounding to nearest", "stochastic rounding"]


def made_up_log(master, nearest, stochastic):
    """Two steps of each run. The seeds span 0.1."""
    runs = [(True, False, 0, master), (False, False, 0, nearest), (False, True, 0, stochastic)]
    runs.append((True, False, 1, master + 0.1))
    rows = [(*run, step, loss, 0.0, "bf16") for *run, last in runs for step, loss in enumerate([4.0, last])]
    columns = "master_weights stochastic_rounding seed step loss movement_lost recipe"
    return pd.DataFrame(rows, columns=columns.split())


@pytest.mark.parametrize(
    ("losses", "words"),
    [
        ((1, 1.05, 1), "no harm beyond the seed noise"),
        ((1, 2, 1.5), "by 1, and stochastic rounding does not fully repair"),
        ((1, np.nan, 1), "rounding to nearest diverged: its loss stopped being finite at step 2."),
        ((90, np.inf, 50), "its loss rose from 4 to 90. So did the runs with rounding to nearest and"),
    ],
)
def test_the_sentence_claims_only_what_the_log_shows(losses, words):
    sentence = summary(made_up_log(*losses), True, "fp32")
    assert words in sentence and not re.search(r"repairs|\b(nan|inf)\b", sentence)
    assert "ropping" not in summary(made_up_log(*losses), False, "fp32")


@pytest.mark.slow
def test_a_narrow_optimiser_state_harms_and_the_advice_repairs_it():
    view, losses = lab.training(["bf16"], steps=40), {}
    for state_format in "fp16", "e5m2", "bf16":
        view.set(state_format=state_format)
        view.train()
        view.wait()
        losses[state_format] = view.log.query("seed == 0").loss.iloc[-1]
        assert ("try its state in bf16" in view.sentence) == (state_format != "bf16") and not view.error
        assert ("diverged" in view.sentence) == (state_format == "e5m2")
    assert losses["bf16"] < losses["fp16"] - 0.5


@pytest.mark.slow
def test_a_second_training_or_closing_stops_the_first():
    first = lab.training(["bf16"], steps=10**6)
    second = lab.training(["bf16"], steps=10**6)
    assert not first.is_running and "newer training" in first.message.text and second.is_running
    second.close()
    second.wait()
    assert len(second.log) < 10**6


def test_weights_stands_for_the_two_toggles():
    together = lab.train(["bf16"], 3, noise_seeds=0, weights=["master", "stochastic"])
    apart = [
        lab.train(["bf16"], 3, noise_seeds=0, **toggles)
        for toggles in ({}, {"master_weights": False, "stochastic_rounding": True})
    ]
    assert lab.figures.training(together) == lab.figures.training(pd.concat(apart))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recipes": []}, "at least one recipe"),
        ({"weights": []}, "at least one of master"),
        ({"weights": ["bf16"]}, "Unknown weights 'bf16'"),
        ({"learning_rate": 0}, "positive number"),
        ({"steps": 0}, "steps"),
    ],
)
@pytest.mark.parametrize("call", [lab.train, lab.training])
def test_refusals(call, settings, message):
    with pytest.raises(ValueError, match=message):
        call(**settings)


def test_weights_and_a_toggle_are_refused_together():
    with pytest.raises(ValueError, match="not both"):
        lab.train(weights=["nearest"], master_weights=True)


def test_a_log_from_before_the_newer_columns_is_drawn():
    log = lab.train(["fp8"], 3, noise_seeds=0)
    old = log.drop(columns=["master_weights", "stochastic_rounding", "movement_lost"])
    figure = lab.figures.training(old)
    assert (figure.data[0].name, list(figure.data[0].y)) == ("fp8", log.loss.tolist())
    assert "Weights unchanged" in figure.layout.annotations[-1].text
    assert len(lab.figures.training(pd.concat([old.assign(recipe="old"), log])).data) == 2 * len(figure.data)


@pytest.mark.slow
def test_runs_on_two_threads_do_not_disturb_each_other():
    def losses(name):
        return lab.train([name], 40, noise_seeds=0).loss.tolist()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(losses, ["fp8", "nvfp4"])) == [losses("fp8"), losses("nvfp4")]
