"""The Attention tab, its study, and attention in the views of a comparison and of a search."""

import math
import random
import re

import pytest
import torch
from plotly.graph_objects import Figure
from stand_ins.attention_kernels import AttentionKernels, attention_stand_in
from stand_ins.pretend_gpu import pretend_gpu
from torch import nn

import precision_lab as lab
from precision_lab.views.attention import numbers as study_module
from precision_lab.views.studies import AttentionStudy


def own_tensors(keys=200, width=32):
    return {
        "q": torch.randn(2, 4, 20, width),
        "k": torch.randn(2, 2, keys, width),
        "v": torch.randn(2, 2, keys, width),
    }


def tab(x=None, **arguments):
    view = lab.explore(x, **arguments).attention
    view.start()
    return view


def figures_in(sentence):
    return [float(text) / 100 for text in re.findall(r"([\d.]+)%", sentence)]


def error_of(values, q, k, v):
    exact = (q.double() @ k.double().T / math.sqrt(q.shape[1])).softmax(-1) @ v.double()
    return float((values - exact).norm() / exact.norm())


def assert_code_draws_the_same(view, monkeypatch, **names):
    shown = []
    monkeypatch.setattr(Figure, "show", lambda figure: shown.extend(figure.data))
    exec(view.code, names)
    assert [(t.name, t.x, t.y) for t in shown] == [(t.name, t.x, t.y) for t in Figure(view.spec).data]


@pytest.mark.parametrize("seed", range(4))
def test_the_study_gives_what_the_op_does_on_that_head(seed):
    pick, x = random.Random(seed), own_tensors()
    head = pick.randrange(8)
    study = AttentionStudy(**x, head=head)
    q, k, v = x["q"].flatten(0, 1)[head, -16:], *(x[name].flatten(0, 1)[head // 2] for name in "kv")
    casts = {"inputs": pick.choice(["fp8", "fp8_dpa", "bf16"]), "smooth_k": pick.random() < 0.5}
    for sums in {"hardware": "h100"}, {}, {"hardware": "ada", "promote_every": 128}:
        table = study.errors(700, **casts, **sums)
        assert list(table.index) == [32, 128, 200, 512, 700]
        for keys, row in table.iterrows():
            places = torch.arange(-keys, 0) % 200
            stats = lab.attention(q, k[places], v[places], **casts, **sums).stats
            assert dict(row) == pytest.approx({"rel_error": stats.rel_error, **stats.causes}, abs=1e-12)


def test_the_tab_opens_on_the_hopper_failure_and_its_repairs_hold():
    view = tab()
    q, k, v = lab.samples.attention_heads()["layer 0, head 0"].values()
    sums = {"hardware": "h100"}, {}, {"hardware": "h100", "promote_every": 128}
    results = [lab.attention(q, k.repeat(16, 1), v.repeat(16, 1), "fp8", out="bf16", **each) for each in sums]
    errors = [error_of(result.values, q, k, v) for result in results]  # repeats leave the exact result alone
    assert "32,768 keys" in view.sentence and "largest cause is h100's accumulator" in view.sentence
    assert figures_in(view.sentence) == pytest.approx(errors, rel=0.005) and errors[0] > 4 * errors[2]
    assert "repeat the keys" in view.note.text
    view.set(promote_every=128)
    assert "accumulator" not in view.sentence
    view.set(keys=0)
    assert "2,048 keys" in view.sentence and "repeat" not in view.note.text + str(view.spec)


WITHOUT = {"qk_error": {"q": "fp32", "k": "fp32"}, "v_error": {"v": "fp32"}, "p_error": {"p": "fp32"}}


@pytest.mark.parametrize("cause", [*WITHOUT, "output_error", "cache_error"])
def test_the_error_without_a_cause_is_that_of_the_experiment(cause):
    q, k, v = torch.randn(16, 32), torch.randn(300, 32), torch.randn(300, 32)
    how = lab.Attention("fp8", out="e5m2")
    got = AttentionStudy(q, k, v).error_without(cause, inputs=how, kv_cache="e5m2", hardware="h100")
    cached = (k, v) if cause == "cache_error" else (x.to(torch.float8_e5m2).float() for x in (k, v))
    changed = lab.Attention(
        "fp8", out="fp32" if cause == "output_error" else "e5m2", **WITHOUT.get(cause, {})
    )
    assert got == pytest.approx(error_of(lab.attention(q, *cached, changed).values, q, k, v), rel=1e-4)


def test_a_cause_whose_removal_does_not_help_is_not_blamed():
    """V's cast is the largest step, and the output's cast would lose the same bits in its place."""
    x = {"q": torch.zeros(1, 8), "k": torch.zeros(1, 8), "v": torch.rand(1, 64) + 1}
    view = tab(x)
    view.set(inputs="bf16")
    before, after = figures_in(view.sentence)[1:]
    assert "No single cause" in view.sentence and before == after > 0


@pytest.mark.slow
def test_any_settings_draw_what_their_code_does_or_say_why_not(monkeypatch, short_contexts):
    tensors, pick, drawn = own_tensors(), random.Random(0), 0
    schemes = {
        "quarters": lab.Custom(lambda m: (4 * m).round() / 4, bits=5),
        "random": lab.Scheme("e4m3", rounding="stochastic"),
    }
    view = tab(tensors, schemes=schemes)
    for label in [*view.controls["inputs"].options] * 2:
        control = pick.choice([c for c in view.controls.values() if not c.disabled])
        if control is view.controls["smooth_k"]:
            control.value = not control.value
        else:
            control.index = pick.randrange(min(len(control.options), 9))
        view.set(inputs=label)
        if view.error:
            assert view["hardware"] in view.error and not view.code and not view.sentence
        else:
            drawn += 1
            assert_code_draws_the_same(view, monkeypatch, tensors=tensors, schemes=schemes)
    assert drawn > 20


def test_another_gpu_repeats_no_cast_and_going_back_runs_nothing(monkeypatch):
    view, passes = tab(own_tensors()), []
    view.set(hardware="")
    monkeypatch.setattr(study_module, "attention", lambda *a, **k: passes.append(k) or lab.attention(*a, **k))
    for gpu in "b200", "ada", "h100":
        view.set(hardware=gpu)
    assert not passes and not view.error
    view.set(promote_every=128)
    assert passes and all(settings["promote_every"] == 128 for settings in passes)


def test_settings_move_to_a_gpu_that_has_them_and_back():
    view = tab(own_tensors())
    for change, gpu in ({"inputs": "mxfp8"}, "b200"), ({"inputs": "fp8"}, "h100"), ({"scales": "token"}, ""):
        view.set(**change)
        assert (view["hardware"], view.error) == (gpu, "")
        assert ("plab-warning" in view.note.value) == (gpu != "h100")
    view.set(inputs="bf16")
    assert view["hardware"] == "h100" and view.controls["scales"].disabled and "scales" not in view.code


def test_a_head_changed_in_place_is_measured_again():
    x = {"q": torch.zeros(4, 8), "k": torch.zeros(64, 8), "v": torch.ones(64, 8)}
    view = tab(x)
    view.set(inputs="bf16")
    assert view.sentence == "At 64 keys the output is exact."
    x["v"].normal_()
    view.set(hardware="")
    assert "off by" in view.sentence


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": torch.ones(2, 2, 200, 8)}, "same number of channels"),
        ({"q": torch.ones(32)}, "an axis of tokens"),
        ({"q": torch.ones(2, 4, 0, 32)}, "must not be empty"),
        ({"v": torch.full((2, 2, 200, 32), math.nan)}, "v has NaN"),
    ],
)
def test_tensors_that_are_no_attention_name_the_cause_and_leave_the_samples(change, message):
    view = tab(own_tensors() | change)
    view.set(inputs="bf16")
    assert message in view.error and not view.sentence
    view.set(head="SmolLM2: layer 11, head 0")
    assert not view.error


def test_an_overflow_is_drawn_and_blamed_on_its_cast():
    x = own_tensors()
    view = tab(x | {"v": x["v"] * 1e6})
    view.set(inputs="fp16")
    assert "no finite" in view.sentence and "casting V" in view.sentence and "overflowed" in str(view.spec)


def test_real_kernels_are_drawn_over_the_emulation(monkeypatch):
    with pretend_gpu(), attention_stand_in(AttentionKernels()) as kernels:
        tensors = {name: x.cuda() for name, x in own_tensors(width=20).items()}
        view = tab(tensors)
        view.set(inputs="bf16")
        lines = {trace.name: trace.y for trace in Figure(view.spec).data}
        assert lines["real flash, bf16"] == pytest.approx(lines["a100"], rel=0.2) and len(kernels.ran) == 3
        assert "No real cuDNN kernel: torch says: head sizes must be multiples of 8." in view.note.text
        assert_code_draws_the_same(view, monkeypatch, tensors=tensors)
        view.set(inputs="fp16")
        assert "real flash, fp16" in str(view.spec) and kernels.ran[-1] == ("flash", torch.float16)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(32, 96)

    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(*self.qkv(x)[:, None].chunk(3, -1))[:, 0]


RECIPES = {
    "dpa": lab.recipe("fp8", attention="fp8", kv_cache="e4m3", name="dpa"),
    "own": lab.recipe(
        "fp8_current",
        attention=lab.Attention("fp8", smooth_k=True, promote_every=64),
        hardware="ada",
        name="own",
    ),
    "cache": lab.recipe("bf16", kv_cache=("int4", "fp8"), name="cache"),
}


def loss(y, _):
    return y.square().mean()


@pytest.fixture(scope="module")
def compared():
    torch.manual_seed(0)
    model, x = nn.Sequential(Block(), Block()), torch.randn(1, 16, 32) * 3
    return model, x, lab.compare(model, [x], list(RECIPES.values()), loss)


@pytest.mark.parametrize("metric", ["rel_error", "scale", "clipped_fraction", "flushed_fraction"])
@pytest.mark.parametrize("name", RECIPES)
def test_a_map_has_a_cell_for_each_cast_of_attention_and_no_other(compared, name, metric):
    view, casts = lab.explore(compared[2]), compared[2].tensors.loc[name]
    view.set(recipe=name, metric=metric)
    drawn = {text.partition(":")[0] for trace in view.spec["data"] for row in trace["text"] for text in row}
    expected = {f"{tensor} of {layer}" for layer, _, tensor in casts.index if layer.endswith("sdpa")}
    assert {cell for cell in drawn if "sdpa" in cell} == expected != set()
    for (layer, _, tensor), value in casts[metric].filter(like="sdpa").items():
        assert view._matrix.loc[tensor, layer] == value
    assert "NaN" not in str(view.spec) + view.sentence


@pytest.mark.parametrize("name", RECIPES)
def test_a_click_opens_attention_as_the_recipe_ran_it(compared, name, monkeypatch):
    model, x, comparison = compared
    view = lab.explore(comparison)
    view.set(recipe=name, metric="rel_error")
    view.heatmap_clicked(3, list(view._matrix.columns).index("1.sdpa"))
    opened = view.explorer.view
    assert opened is view.explorer.attention and not opened.error
    with lab.emulate(model, RECIPES[name]), torch.no_grad():
        y = [model(x) for _ in range(3)][-1]  # by then a delayed scale has settled
    q, k, v = (each[0, 0] for each in comparison.capture("1.sdpa", name).values())
    assert figures_in(opened.sentence)[0] == pytest.approx(error_of(y[0], q, k, v), rel=0.01)
    assert_code_draws_the_same(opened, monkeypatch, comparison=comparison)


def test_the_causes_and_the_plan_editor_speak_of_attention(compared):
    model, x, comparison = compared
    assert "K and V" in str(lab.figures.causes(comparison, "dpa").data[0].text)
    editor = lab.explore(lab.search(model, [x, x], ["bf16", "mxfp8", RECIPES["dpa"]], 0.5, loss_fn=loss))
    editor.set(layer="1.sdpa")
    assert editor.message.text == "1.sdpa is attention, which mxfp8 does not cover."


def test_the_tab_names_cudnns_clipping_and_the_cure_that_it_measured(short_contexts):
    view = tab()
    view.set(head="synthetic: V has a mean", inputs="fp8_dpa")
    clipped, fixed = view.sentence, figures_in(view.sentence)[1]
    assert "clips P" in clipped and figures_in(clipped)[0] > 0.3 > 10 * fixed
    view.set(p_scale=256)
    assert "clips P" not in view.sentence and figures_in(view.sentence)[0] == fixed
