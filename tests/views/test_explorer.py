"""The explorer draws the right numbers for any tensor and any settings, or says why it cannot."""

import gc
import math
import random
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ipywidgets
import pytest
import torch
from oracles import plain_ops
from plotly.graph_objects import Figure
from safetensors.torch import save_file
from stand_ins.cuda_card import cuda_stand_in

import precision_lab as lab

TABS = ["tensor", "gemm", "delayed", "inputs"]


UNREADABLE = re.compile(r"e[-+]\d+%|\b(inf|nan)\b|Errno|\b1 (values|steps|rows|tensors|zeros)|\b0\.0%")


def shuffle(view, times, fixed=()):
    """Changes random controls one at a time, as a user would, and yields after each change that draws.

    Some settings do not go together, and say so. More than half of the changes must draw.
    """
    pick, drawn = random.Random(0), 0
    view.start()
    for _ in range(times):
        control = pick.choice(
            [c for name, c in view.controls.items() if name not in (*fixed, "find") and not c.disabled]
        )
        if isinstance(control, ipywidgets.Checkbox):
            control.value = not control.value
        else:
            control.index = pick.randrange(len(control.options))
        if view.error:
            assert re.search("cannot aim at|is not stochastic|^[a-z0-9]+ (has no|cannot|adds)", view.error)
            assert not view.code and not view.sentence
        else:
            notes = [text for trace in view.spec["data"] for text in trace.get("text", ())]
            assert view.sentence.endswith(".") and not UNREADABLE.search(" ".join([view.sentence, *notes]))
            drawn += 1
            yield
    assert drawn > times / 2


def points(traces):
    return [(trace.x, trace.y, getattr(trace, "z", None)) for trace in traces]


@pytest.mark.parametrize(
    ("preset", "format", "block", "rule"),
    [
        ("fp8", "e4m3", None, "fp32"),
        ("mxfp8", "e4m3", (1, 32), "e8m0_up"),
        ("mxfp4", "e2m1", (1, 32), "e8m0_floor"),
        ("nvfp4", "e2m1", (1, 16), "e4m3"),
    ],
)
def test_the_sentence_gives_the_error_of_a_plain_calculation(preset, format, block, rule):
    x = torch.randn(8, 64) * torch.rand(8, 1)
    values = plain_ops.quantize(x.numpy(), format, block, rule)[0]
    expected = float((torch.from_numpy(values) - x).norm() / x.norm())
    view = lab.explore(x).tensor
    view.set(recipe=preset)
    percent = re.search(r"whole ([\d.]+)%", view.sentence)[1]
    assert float(percent) == pytest.approx(100 * expected, rel=0.005)  # it has three digits


@pytest.mark.slow
@pytest.mark.parametrize("tab", TABS)
def test_the_code_given_back_draws_the_same_data(tab, monkeypatch):
    shown = []
    monkeypatch.setattr(Figure, "show", lambda figure: shown.append(figure))
    view = getattr(lab.explore(), tab)
    for _ in shuffle(view, 60):
        shown.clear()
        exec(view.code, {})
        ours = points(Figure(view.spec).data)
        theirs = points(trace for figure in shown for trace in figure.data)
        assert ours and ours == theirs


AWKWARD = {
    "scalar": torch.tensor(3.0),
    "empty": torch.empty(0, 4),
    "no columns": torch.empty(4, 0),
    "zeros": torch.zeros(5, 40),
    "vector": torch.linspace(-1, 1, 1000, dtype=torch.float64),
    "special": torch.tensor([[1.0, math.nan, math.inf], [-0.0, 1e-44, 3e38]]),
    "all nan": torch.full((3, 3), math.nan),
    "parameter": torch.nn.Parameter(torch.ones(2, 3, 5, 7).half()),
    "float8": torch.ones(4, 4).to(torch.float8_e4m3fn),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize("tab", TABS[:3])
def test_awkward_tensors_are_drawn(name, tab):
    view = getattr(lab.explore(AWKWARD[name]), tab)
    view.start()
    assert not view.error
    assert len(list(shuffle(view, 20, fixed=("tensor", "a", "b")))) > 10


def test_parts_and_recipe_buttons_follow_each_other():
    view = lab.explore().tensor
    view.controls["recipe"].value = "mxfp8"
    assert (view["block"], view["scale"]) == ((1, 32), "e8m0_up")
    view.controls["scale"].value = "e8m0_floor"
    assert view["recipe"] is None and view.quantized.scheme == lab.Scheme("e4m3", (1, 32), "e8m0_floor")
    view.controls["format"].value = "e2m1"
    assert view["recipe"] == "mxfp4"


def test_an_error_shows_in_the_page_and_clears():
    view = lab.explore({"fine": torch.ones(2), "huge": torch.tensor([1e300], dtype=torch.float64)}).tensor
    view.controls["tensor"].value = "huge"
    assert any("outside float32" in getattr(child, "value", "") for child in view.children)
    view.controls["tensor"].value = "fine"
    assert not view.error and "exactly" in view.sentence


def test_a_tensor_changed_in_place_is_measured_again():
    x = torch.ones(4, 64)
    view = lab.explore(x).tensor
    x.normal_()
    view.set(recipe="nvfp4")
    assert f"whole {100 * lab.quantize(x, 'mxfp8').stats.rel_error:.3g}%" in str(view.spec)


def test_names_stay_text():
    name = "<img src=x>'$a$"
    explorer = lab.explore({name: torch.ones(2), "steps": torch.arange(3)}, inputs={name: torch.rand(2)})
    assert "steps" not in explorer.tensor.controls["tensor"].options
    explorer.tabs.selected_index = 3
    pages = [child.value for child in explorer.inputs.children if isinstance(child, ipywidgets.HTML)]
    assert "<img" not in str(explorer.inputs.spec) + "".join(pages) and repr(name) in explorer.tensor.code


@pytest.mark.parametrize(("x", "message"), [(torch.arange(3), "int64"), ({}, "no floating"), (3, "not int")])
def test_bad_input_names_the_cause(x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lab.explore(x)


def test_a_recipe_moves_to_a_gpu_that_has_it_and_back():
    view = lab.explore().gemm
    view.start()
    for inputs, gpu in ("bf16", "h100"), ("nvfp4", "b200"), ("fp32", ""), ("fp8", "h100"):
        view.controls["inputs"].value = inputs
        assert (view["hardware"], view.error) == (gpu, "")
        assert ("runs as b200" in view.note.text) == (gpu == "b200")


def test_an_attached_gpu_is_drawn_over_the_emulation():
    view = lab.explore().gemm
    with cuda_stand_in():
        view.start()
        real = [trace for trace in Figure(view.spec).data if trace.name == "real kernel"]
        assert [trace.yaxis for trace in real] == ["y2", "y4"] and min(real[1].y) > 0
        view.set(inputs="nvfp4")
        assert not view.error and "real kernel" not in str(view.spec)


def test_a_file_is_opened_searched_and_read_on_demand(tmp_path):
    tensors = {f"layers.{n}.weight": torch.full((4, 32), n + 1.0) for n in range(600)}
    tensors |= {
        "Head.weight": torch.ones(4, 32).to(torch.float8_e4m3fn),
        "Head.weight_scale": torch.tensor(7.0),
    }
    save_file(tensors, path := tmp_path / "my model.safetensors")
    explorer = lab.explore()
    explorer.opener.path.value = f' "{path}" '
    view = explorer.tensor
    view.set(find="599 WEIGHT")
    assert view.quantized.stats.amax == 600
    view.set(find="head")
    view.set(tensor="Head.weight")
    assert view.quantized.stats.amax == 7 and "dequantised" in view.note.text
    exec(view.code.partition("print")[0], names := {})
    assert names["q"].stats.amax == 7
    view.set(find="no such name")
    assert "0 tensors match" in view.picker.facts.text and not view.error


@pytest.mark.slow
def test_many_changes_leak_nothing(tmp_path):
    torch.save(torch.randn(16, 64), path := tmp_path / "x.pt")
    explorer = lab.explore(path)

    def live():
        gc.collect()
        return len(ipywidgets.widgets.widget._instances), sum(
            type(x) is torch.Tensor for x in gc.get_objects()
        )

    tracemalloc.start()
    list(shuffle(explorer.tensor, 100, fixed=("tensor",)))
    before, held = live(), tracemalloc.get_traced_memory()[0]
    list(shuffle(explorer.tensor, 300, fixed=("tensor",)))
    gc.collect()
    grown = tracemalloc.get_traced_memory()[0] - held
    tracemalloc.stop()
    for _ in range(5):
        explorer.opener.open_path()
    assert all(now <= then for now, then in zip(live(), before, strict=True)) and grown < 3e5


@pytest.mark.slow
def test_two_explorers_on_two_threads_draw_what_each_does_alone():
    def sentences(x):
        view = lab.explore(x).tensor
        return [view.sentence for _ in shuffle(view, 15, fixed=("tensor",))]

    tensors = list(torch.randn(2, 256, 256))
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(sentences, tensors)
    assert [first, second] == list(map(sentences, tensors)) and first != second
