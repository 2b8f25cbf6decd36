"""Users' schemes and functions in the explorer."""

import pytest
import torch
from plotly.graph_objects import Figure

import precision_lab as lab

X = torch.randn(48, 256, generator=torch.Generator().manual_seed(0))


def quarters(matrix):
    return (matrix * 4).round().clamp(-8, 8) / 4


def clip_a_little(blocks):
    return blocks.abs().amax(-1) * 0.9 / 6


def whole_groups(matrix):
    return quarters(matrix.unflatten(1, (-1, 128))).flatten(1)


def broken(matrix):
    return matrix[:1]


def ranking(view):
    """The note of each row, by its label."""
    labels = view.spec["layout"]["yaxis3"]["ticktext"]
    names = [label.replace("<b>▸ ", "").replace("</b>", "").strip() for label in labels]
    return dict(zip(names, view.spec["data"][-1]["text"], strict=True))


def run(code, monkeypatch, **names):
    shown = []
    monkeypatch.setattr(Figure, "show", lambda figure: shown.append(figure))
    exec(code, names)
    return names, shown


def test_own_schemes_are_ranked_with_the_presets_and_the_first_is_open():
    schemes = [lab.Custom(quarters, bits=4.1), lab.Scheme("e2m1", (1, 32), clip_a_little), "nf4"]
    view = lab.explore(X, schemes=schemes).tensor
    assert view["recipe"] == "quarters" and torch.equal(view.quantized.values, quarters(X))
    notes = ranking(view)
    assert len(notes) == 9 and notes["clip_a_little"].endswith("5 bits") and "4.5 bits" in notes["nf4"]
    whole = (quarters(X) - X).norm() / X.norm()
    assert f"whole {100 * whole:.3g}%" in notes["quarters"]
    assert "With 4.1 bits it" in view.sentence and "nvfp4 (4.5 bits)" in view.sentence


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schemes", "labels"),
    [
        (quarters, ["quarters"]),
        ([lambda m: m.round(), lambda m: m.floor()], ["lambda", "lambda (2)"]),
        ({"fp8": quarters, "<b>": lab.Scheme("int3", (1, 32), zero_point=True)}, ["fp8 (2)", "<b>"]),
        ([lab.Scheme("e2m1", (1, 32), "e8m0_up", hadamard=64)], ["your e2m1"]),
        ([whole_groups], ["whole_groups"]),
    ],
)
def test_the_code_gives_what_is_drawn(schemes, labels, monkeypatch):
    explorer = lab.explore(X, schemes=schemes)
    for label in labels:
        view = explorer.tensor
        view.set(recipe=label)
        names, shown = run(view.code, monkeypatch, tensor=X, schemes=schemes)
        assert torch.equal(names["q"].values, view.quantized.values)
        assert [t.x for t in Figure(view.spec).data] == [t.x for figure in shown for t in figure.data]
        assert "nan" not in " ".join([view.sentence, *ranking(view).values()])

        explorer.gemm.set(inputs=label)
        names, _ = run(explorer.gemm.code, monkeypatch, tensor=X, schemes=schemes)
        assert f"{100 * names['g'].stats.rel_error:.3g}%" in explorer.gemm.sentence


def test_a_broken_function_spoils_only_its_own_button():
    view = lab.explore(X, schemes=[broken, quarters]).tensor
    assert "broken was given a matrix of shape (48, 256)" in view.error
    view.set(recipe="mxfp8")
    assert not view.error and "broken" in view.note.text and "quarters" in ranking(view)


def test_parts_are_disabled_where_they_cannot_give_the_scheme():
    view = lab.explore(X, schemes=[quarters]).tensor
    for recipe, disabled in ("quarters", True), ("int4", False), ("nvfp4_4over6", True), ("nvfp4", False):
        view.set(recipe=recipe)
        assert view.controls["rounding"].disabled == disabled
    view.set(recipe="int4", zero_point=True, hadamard=64)
    assert view["recipe"] is None
    assert view.quantized.scheme == lab.Scheme("int4", (1, 128), zero_point=True, hadamard=64)
    view.set(hadamard=False, zero_point=False)
    assert view["recipe"] == "int4"


def test_a_function_has_no_scales_to_map():
    view = lab.explore(X, schemes=[quarters]).tensor
    view.set(map="scale")
    assert "no scales to map" in view.error
    view.set(recipe="fp8")
    view.set(recipe="quarters")
    assert view["map"] == "error" and not view.error


def test_a_functions_histogram_and_click_follow_its_values():
    view = lab.explore(X, schemes=[quarters]).tensor
    every, flushed = view.spec["data"][:2]
    assert sum(every["y"]) == X.numel() and sum(flushed["y"]) == (X.abs() <= 0.125).sum()
    row, column = divmod(int(X.abs().argmax()), 256)
    view.heatmap_clicked(row, column)
    assert f"[{row}, {column}] is clipped: quarters turns" in view.note.text


def test_a_comparison_opens_a_layer_under_its_function(monkeypatch):
    steps = {"0": 4, "1": 16}

    def by_layer(matrix, layer):
        return (matrix * steps[layer]).round() / steps[layer]

    model = torch.nn.Sequential(torch.nn.Linear(256, 32), torch.nn.Linear(32, 32))
    recipe = lab.recipe("fp32", name="mine", fprop=lab.Product(by_layer, "nvfp4_4over6"))
    comparison = lab.compare(model, [X], [recipe], gradients=False)
    view = lab.explore(comparison)
    view._open("1", "x")
    tensor, gemm = view.explorer.tensor, view.explorer.gemm
    expected = (comparison.capture("1", "mine")["x"] * 16).round() / 16
    assert torch.equal(tensor.quantized.values, expected)
    assert torch.equal(run(tensor.code, monkeypatch, comparison=comparison)[0]["q"].values, expected)
    tensor.set(tensor="weight")
    assert tensor["recipe"] == "nvfp4_4over6"
    gemm.start()
    product = run(gemm.code, monkeypatch, comparison=comparison)[0]["g"]
    assert f"{100 * product.stats.rel_error:.3g}%" in gemm.sentence
