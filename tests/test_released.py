"""What a release stored goes on opening, and the examples in its docs go on running."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import torch
from conftest import REFERENCE, missing
from plotly.graph_objects import Figure
from torch import nn

import precision_lab as lab

RELEASE = "2ecc34d"
RELEASED_PAGES = "api architecture audit checkpoints explorer hardware models ops porting search teaching"


@pytest.fixture
def folder():
    if not (path := REFERENCE.parent / "released" / RELEASE).exists():
        missing("the released files are not in ../shared/released")
    return path


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in RELEASED_PAGES.split())])
def test_the_examples_of_the_released_docs_still_run(page, monkeypatch, tmp_path):
    shown = subprocess.run(
        ["git", "show", f"{RELEASE}:{page}"], cwd=Path(__file__).parent, capture_output=True
    )
    if shown.returncode:
        pytest.skip(f"this copy's git history does not reach commit {RELEASE}")
    monkeypatch.setattr(Figure, "show", Figure.to_json)
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", shown.stdout.decode(), re.DOTALL):
        exec(code, names)
    assert names["lab"] is lab


def test_released_files_give_the_results_that_they_gave(folder):
    expected = torch.load(folder / "expected.pt", weights_only=True)
    model, x = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 32)), expected["x"]
    model.load_state_dict(expected["weights"])
    with lab.emulate(model, lab.Recipe.from_json((folder / "recipe.json").read_bytes())):
        under_recipe = model(x)
    run, state = (
        lab.emulate(model, lab.load_plan(folder / "plan.json")),
        json.loads((folder / "run_state.json").read_bytes()),
    )
    run.load_state_dict(state)
    assert run.state_dict() == state
    with run:
        resumed = model(x)
    scaler = lab.DelayedScaler("e5m2", history=4, margin=1)
    scaler.load_state_dict(json.loads((folder / "scaler_state.json").read_bytes()))
    for name, got in (
        ("under_recipe", under_recipe),
        ("resumed", resumed),
        ("scaled", scaler.quantize(x).values),
    ):
        assert (got - expected[name]).norm() < 1e-5 * expected[name].norm(), name
    assert lab.read_log(folder / "training.jsonl").loss.notna().all()


def test_scales_saved_under_a_shape_or_a_compiled_name_reach_their_weights():
    scaler = lab.DelayedScaler()
    scaler.record_amax(7)
    scaler.update()
    model = nn.ModuleDict({"mlp": nn.Module(), "head": nn.Linear(8, 8)})
    model.mlp.experts = nn.Parameter(torch.randn(2, 16, 8))
    model.forward = lambda x: (model.head(x), x @ model.mlp.experts[1].T)
    saved = {name: {"x": scaler.state_dict()} for name in ("mlp.16x8", "_orig_mod.head")}
    with lab.emulate(model, "fp8") as run:
        run.load_state_dict({"version": 1, "steps": 1, "seed": 0, "scalers": saved})
        model(torch.ones(1, 8))
    assert run.table().query("tensor == 'x'").scale.tolist() == [7 / 448] * 2


def test_the_files_of_the_latest_release_give_the_results_that_they_gave(folder):
    """Its plan has FP8 attention with `normalize_p`, which is not what attention="fp8" stands for now."""
    folder = folder.with_name("10374f0")
    expected = torch.load(folder / "expected.pt", weights_only=True)
    model, x = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True), expected["x"]
    model.load_state_dict(expected["weights"])
    with lab.emulate(model, lab.Recipe.from_json((folder / "recipe.json").read_bytes())):
        results = {"under_recipe": model(x)}
    with lab.emulate(model, lab.load_plan(folder / "plan.json")) as run:
        run.load_state_dict(json.loads((folder / "run_state.json").read_bytes()))
        results["resumed"] = model(x)
    for name, got in results.items():
        assert (got - expected[name]).norm() < 1e-4 * expected[name].norm(), name
    log = lab.Log(folder / "watch.jsonl")
    assert log.table().rel_error.tolist() == expected["rel_error"].tolist()
    assert len(log.spikes()) == expected["spikes"]
    assert all(torch.equal(log.worst[key], x) for key, x in expected["worst"].items())
