import math
import random
import re

import ipywidgets
import pytest
import torch
from plotly.graph_objects import Figure
from stand_ins import cuda_stand_in

import precision_lab as lab

TABS = ["tensor", "gemm", "delayed", "inputs"]


def shuffle(view, times, fixed=()):
    """Changes random controls as a user would, one at a time."""
    pick = random.Random(0)
    view.start()
    for _ in range(times):
        control = pick.choice([control for name, control in view.controls.items() if name not in fixed])
        if isinstance(control, ipywidgets.Checkbox):
            control.value = not control.value
        else:
            control.index = pick.randrange(len(control.options))
        # Some settings do not go together, and say so.
        assert not view.error or re.search("cannot aim at|^[a-z0-9]+ (has no|cannot|adds)", view.error)
        yield


@pytest.mark.parametrize("tab", TABS)
def test_the_code_given_back_draws_the_same_data(tab, monkeypatch):
    shown = []
    monkeypatch.setattr(Figure, "show", lambda figure: shown.append(figure))
    view = getattr(lab.explore(), tab)
    for _ in shuffle(view, 60):
        if not view.error:
            shown.clear()
            exec(view.code, {})
            for ours, theirs in zip(
                Figure(view.spec).data[:2], [t for f in shown for t in f.data], strict=False
            ):
                assert (ours.x, ours.y, getattr(ours, "z", 0)) == (
                    theirs.x,
                    theirs.y,
                    getattr(theirs, "z", 0),
                )
            assert shown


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


@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize("tab", TABS[:3])
def test_awkward_tensors_are_drawn(name, tab):
    view = getattr(lab.explore(AWKWARD[name]), tab)
    view.start()
    assert not view.error
    for _ in shuffle(view, 20, fixed=("tensor", "a", "b")):
        assert view.sentence.endswith(".")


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
    assert f"{100 * lab.quantize(x, 'mxfp8').stats.rel_error:.3g}% error" in str(view.spec)


def test_names_stay_text():
    name = "<img src=x>'$a$"
    explorer = lab.explore({name: torch.ones(2), "steps": torch.arange(3)}, inputs={name: torch.rand(2)})
    assert "steps" not in explorer.tensor.controls["tensor"].options
    explorer.tabs.selected_index = 3
    pages = [child.value for child in explorer.inputs.children if isinstance(child, ipywidgets.HTML)]
    assert "<img" not in str(explorer.inputs.spec) + "".join(pages) and repr(name) in explorer.tensor.code


@pytest.mark.parametrize(
    ("x", "message"), [(torch.arange(3), "int64"), ({}, "no floating"), ("a.pt", "not str")]
)
def test_bad_input_names_the_cause(x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lab.explore(x)


def test_a_recipe_moves_to_a_gpu_that_has_it():
    view = lab.explore().gemm
    view.start()
    for inputs, gpu in ("bf16", "h100"), ("nvfp4", "b200"), ("fp32", ""):
        view.controls["inputs"].value = inputs
        assert (view["hardware"], view.error) == (gpu, "")


def test_an_attached_gpu_is_drawn_over_the_emulation():
    view = lab.explore().gemm
    with cuda_stand_in():
        view.start()
        real = [trace for trace in Figure(view.spec).data if trace.name == "real kernel"]
        assert [trace.yaxis for trace in real] == ["y2", "y4"] and min(real[1].y) > 0
        view.set(inputs="nvfp4")
        assert not view.error and "real kernel" not in str(view.spec)
