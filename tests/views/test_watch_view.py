"""The view of a watched run, and the numbers behind it."""

import itertools
import json
import math
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from plotly.graph_objects import Figure
from torch import nn

import precision_lab as lab
from precision_lab.cli import main
from precision_lab.tools.watch.log_format import MEASURES, TENSORS, LogWriter
from precision_lab.views.watch import widget
from precision_lab.views.watch.numbers import extremes

ODD_NAME, SPIKE_AT = "<b>$up$<i>'", 25


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64))
    model.add_module(ODD_NAME, nn.Linear(64, 64))
    return model, torch.optim.AdamW(model.parameters(), 1e-4)


def train(model, optimizer, w, steps):
    for step in steps:
        hidden = model[:2](torch.randn(32, 64))
        loss = model[2](hidden * (50 if step == SPIKE_AT else 1)).tanh().square().mean()
        loss.backward()
        w.note(loss=loss.detach())
        optimizer.step()
        optimizer.zero_grad()


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    model, optimizer = network()
    with lab.watch(model, ["fp8", "mxfp8"], optimizer, 10, tmp_path_factory.mktemp("run") / "run.jsonl") as w:
        train(model, optimizer, w, range(40))
    return w


def random_log(path, seed):
    """With gaps, spikes between the samples, and a first step that is not 0."""
    rng = np.random.default_rng(seed)
    header = {"recipes": {"a": {}, "b": {}}, "limits": {name: dict.fromkeys(TENSORS, 0.05) for name in "ab"}}
    writer, layers = LogWriter(path, header, None), [f"layer {at}" for at in range(rng.integers(1, 9))]
    for step in range(7, rng.integers(8, 70)):
        is_sample = step % 7 == 0
        casts = [
            dict(zip(MEASURES, rng.random(len(MEASURES)), strict=True))
            | {"recipe": recipe, "layer": layer, "tensor": tensor, "is_sample": is_sample}
            | {"count": 1, "nonfinite_count": 0}
            for recipe, layer, tensor in itertools.product("ab", layers, TENSORS)
            if rng.random() < (0.9 if is_sample else 0.1)
        ]
        writer.write_step(step, dict.fromkeys(itertools.product(layers, TENSORS), 1.0), casts)
    writer.close()
    return lab.Log(path)


@pytest.mark.parametrize("seed", range(8))
def test_a_cell_has_the_worst_of_its_layers_and_steps(tmp_path, seed):
    log = random_log(tmp_path / "run.jsonl", seed)
    maps = lab.studies.watch_maps(log, "b", "dy", rows=3, columns=2 + 3 * seed)
    samples, spikes = (
        list(each.query("tensor == 'dy'").itertuples())
        for each in (log.table(recipe="b"), log.spikes(recipe="b"))
    )
    spans = [range(*pair) for pair in itertools.pairwise(maps.edges)]
    assert len(spans) <= 2 + 3 * seed and spans[0][0] == 7 and spans[-1][-1] == log.last_step
    for measure, field in ("error", "balanced_error"), ("clipped", "clipped_fraction"):
        expected, held = {}, ()
        for column, span in enumerate(spans):
            held = [cast for cast in samples if cast.step in span] or held
            for cast in sorted(
                [*held, *(c for c in spikes if c.step in span)], key=lambda c: getattr(c, field)
            ):
                row = maps.layers.index(cast.layer) // maps.layers_per_row
                expected[row, column] = cast.layer, cast.step, getattr(cast, field)
        cells = maps.cells[maps.cells.measure == measure].itertuples()
        assert {(c.row, c.column): (c.layer, c.step, c.value) for c in cells} == expected
    assert maps.cells.row.max() < 3


def test_a_long_curve_keeps_its_spikes_and_dips():
    values = pd.Series(np.random.default_rng(0).random(100_000))
    values[[12_345, 70_001, 5]] = 9, -9, math.nan
    kept = extremes(values)
    assert len(kept) < 700 and (kept[12_345], kept[70_001]) == (9, -9) and kept.index.is_monotonic_increasing


def test_it_opens_on_the_spike_between_two_samples(watched):
    for source in watched, watched.log, watched.path, str(watched.path):
        view = lab.explore(source)
        assert (view["recipe"], view["tensor"], view["layer"], view.error) == ("fp8", "x", ODD_NAME, "")
    assert f"at step {SPIKE_AT}" in view.headline.value and f"with {ODD_NAME} and 0 in bf16" in view.sentence
    errors = np.array(view.spec["data"][0]["z"])
    assert np.unravel_index(errors.argmax(), errors.shape) == (1, SPIKE_AT)
    assert [trace["name"] for trace in view.layer_spec["data"]][-1] == "loss"
    assert "bf16 weights lose" in view.choices.text
    shown = view.headline.value + view._status.value + json.dumps([view.spec, view.layer_spec])
    assert "<i>" not in shown and "$" not in json.dumps(view.spec["data"])


def test_the_margin_that_it_names_is_the_least_that_holds(watched):
    view = lab.explore(watched)
    margin = int(view.layer_message.text.partition("a margin of ")[2].split()[0])
    for tried, holds in (margin, True), (margin - 1, False):
        view.set(margin=tried)
        scaler, clips = lab.DelayedScaler("e4m3", margin=tried), False
        for step, amax in watched.log.amaxes()[ODD_NAME, "x"].items():
            clips |= step > 0 and amax * scaler.encode_scale > 448
            scaler.record_amax(amax)
            scaler.update()
        assert ("no step clips" in view.layer_message.text) == holds == (not clips)


def test_the_code_gives_the_figures_in_every_state(watched, monkeypatch):
    view, figures = lab.explore(watched), []
    monkeypatch.setattr(Figure, "show", lambda figure: figures.append(figure))
    for state in {"history": 4}, {"tensor": "dy", "algo": "most_recent"}, {"recipe": "mxfp8", "layer": "0"}:
        view.set(**state)
        names = {}
        exec(view.code, names)
        assert names["plan"] == watched.verdict.plan(view["recipe"])
        for figure, spec in zip(figures[-2:], (view.spec, view.layer_spec), strict=True):
            assert figure.data == Figure(spec).data
    assert view._replay.layout.display == "none"


def test_a_click_chooses_the_layer_and_the_worst_tensor_opens_under_its_stale_scale(watched):
    view = lab.explore(watched)
    view._clicked({"x": 3, "y": 0, "trace": 1})
    assert view["layer"] == "0" and "'0', 'x'" in view.code
    view._clicked({"x": SPIKE_AT, "y": 1, "trace": 2})
    view.open_worst()
    tab, spike = view.explorer.tensor, watched.log.spikes(ODD_NAME, "fp8").query("tensor == 'x'").iloc[-1]
    assert tab["tensor"] == f"x of {ODD_NAME} at step {SPIKE_AT}" and not view.error and not tab.error
    assert tab.quantized.stats.rel_error == pytest.approx(spike.rel_error, rel=1e-3)


def test_it_keeps_up_from_before_the_first_step_and_leaves_the_users_choice_alone(tmp_path):
    model, optimizer = network()
    w = lab.watch(model, ["fp8"], optimizer, 10, tmp_path / "run.jsonl")
    view, steered = lab.explore(w), lab.explore(w)
    assert view.sentence.startswith("Waiting")
    with w:
        view.catch_up()
        assert view.sentence.startswith("Waiting")
        train(model, optimizer, w, range(3))
        view.catch_up()
        steered.catch_up()
        steered.set(margin=3)
        assert "up to step 2," in view.headline.value and view["layer"] == "0"
        train(model, optimizer, w, range(3, 30))
    with w.path.open("a") as file:
        file.write('{"step": 30, "ama')
    view.catch_up()
    steered.catch_up()
    assert "up to step 29," in view.headline.value and view["layer"] == ODD_NAME
    assert (steered["layer"], steered["margin"], steered.error) == ("0", 3, "")

    w.path.unlink()
    random_log(w.path, 1)
    steered.catch_up()
    assert (steered["recipe"], steered["layer"], steered.error) == ("a", "layer 0", "")


@pytest.mark.slow
def test_following_on_a_thread_changes_no_weight(monkeypatch):
    monkeypatch.setattr(widget, "POLL_SECONDS", 0.001)
    monkeypatch.setattr(widget, "REST", 0)
    weights = []
    for is_shown in False, True:
        model, optimizer = network()
        with lab.watch(model, ["fp8", "nvfp4"], optimizer, 5) as w:
            view, caught_up = lab.explore(w), threading.Event()

            def catch_up(view=view, caught_up=caught_up):
                widget.WatchView.catch_up(view)
                if "up to step 29," in view.headline.value or view.error:
                    caught_up.set()

            if is_shown:
                view.catch_up = catch_up
                view.run(view._follow)
            train(model, optimizer, w, range(30))
        assert not is_shown or (caught_up.wait(120) and not view.error)
        view.close()
        weights.append(nn.utils.parameters_to_vector(model.parameters()))
    assert torch.equal(*weights)


def test_a_spike_that_is_known_only_by_its_amax_is_marked(tmp_path):
    path = random_log(tmp_path / "run.jsonl", 1).path
    log = lab.Log(path)
    writer = LogWriter(path, log.header, log)
    spike = dict.fromkeys(MEASURES, math.nan) | {"overshoot": 99, "count": 0, "nonfinite_count": 0}
    place = {"recipe": "a", "layer": "layer 1", "tensor": "x", "is_sample": False}
    writer.write_step(500, {}, [spike | place])
    writer.close()
    view = lab.explore(path)
    view.set(tensor="x")
    assert (view.spec["data"][-1]["x"], view.spec["data"][-1]["y"]) == ([500], [1])


def test_a_log_of_version_1_shows_its_scalars(tmp_path):
    lines = [{"recipe": "fp8", "seed": 0, "step": at, "dy_scale": 1.0, "loss": 4.0 - at} for at in range(3)]
    lines.append(lines[-1] | {"step": 3, "loss": math.nan})
    path = tmp_path / "training.log"
    path.write_text("".join(f"{json.dumps(line)}\n" for line in [{"version": 1, "updates": {}}, *lines]))
    view = lab.explore(path)
    assert [(trace["name"], trace["y"]) for trace in view.spec["data"]] == [
        ("loss", [4, 3, 2]),
        ("dy_scale", [1] * 4),
    ]
    assert "no finite value at step 3" in json.dumps(view.spec)


def test_a_run_with_no_watched_layer_says_what_was_not_seen():
    model = nn.Sequential(nn.Conv1d(4, 4, 3))
    optimizer = torch.optim.SGD(model.parameters())
    with lab.watch(model, ["fp8"], optimizer) as w:
        model(torch.ones(4, 8)).sum().backward()
        optimizer.step()
    view = lab.explore(w)
    assert "not seen" in view.headline.value and "no layer's measurements" in view.sentence


def test_the_path_box_opens_a_log_and_goes_back(watched):
    explorer = lab.explore(torch.ones(32, 32))
    explorer.opener.path.value = str(watched.path)
    assert explorer.children[-1] is explorer.view and "watch_maps" in explorer.code
    explorer.opener.back["Your tensors"].click()
    assert explorer.children[-1] is explorer.tabs and explorer.view is explorer.tensor


def test_mistakes_are_named(watched, tmp_path, capsys):
    layer, other = nn.Linear(32, 32), Path(tmp_path, "data.jsonl")
    with lab.emulate(layer, "fp8") as run:
        layer(torch.ones(32, 32))
    with pytest.raises(TypeError, match=r"lab\.watch"):
        lab.explore(run)
    with pytest.raises(ValueError, match="no other argument"):
        lab.explore(watched, schemes=["int8"])
    with pytest.raises(FileNotFoundError, match="no log"):
        lab.explore(other)
    other.write_text('{"text": "a data set"}\n')
    with pytest.raises(ValueError, match="not a training log"):
        lab.explore(other)
    with pytest.raises(SystemExit):
        main(["explore", str(other)])
    assert "not a training log" in capsys.readouterr().err
