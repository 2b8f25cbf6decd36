"""The three views of models in a real JupyterLab, and then the plan editor's rules without one."""

import nbformat
import pytest
import torch
from builders import moe
from harness.browser import PLOT, click_at, jupyter_lab, run_cell
from torch import nn

import precision_lab as lab

CELLS = {
    "short training": 'import precision_lab as lab\nlab.training(["bf16"], steps=12)',
    "endless training": "import precision_lab as lab\n"
    'views = globals().get("views", [])\n'
    'views.append(lab.training(["bf16"], steps=10**6))\n'
    "print([view.is_running for view in views])\n"
    "views[-1]",
    "editor": """
import torch
import precision_lab as lab

torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(4)))
candidates = ["bf16", *(lab.recipe(name, name=f"{name} with a long name") for name in ("mxfp8", "nvfp4"))]
result = lab.search(
    model, list(torch.randn(2, 32, 32)), candidates, 0.5, pinned={"3": "bf16"},
    loss_fn=lambda output, _: output.square().mean(),
)
lab.explore(result)
""",
    "comparison": """
import torch
import precision_lab as lab

torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(3)))
model[1].weight.data[::16, ::16] = 30  # each hides a block of the others, and feeds nothing
model[2].weight.data[:, ::16] = 0
batches = [(torch.randn(64, 32), torch.randint(32, (64,)))]
loss_fn = lambda y, batch: torch.nn.functional.cross_entropy(y, batch[1])
lab.explore(lab.compare(model, batches, ["nvfp4"], loss_fn))
""",
}


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS.values())))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(notebook, folder / "views.ipynb")
    with jupyter_lab("views.ipynb", (1280, 720), folder) as page:
        problems = []
        page.on("pageerror", lambda error: problems.append(error))
        yield page
        assert not problems


def run(page, name):
    """Runs a cell, and returns its output."""
    index = list(CELLS).index(name)
    run_cell(page, index)
    return page.locator(f".jp-Cell[data-windowed-list-index='{index}'] .jp-OutputArea")


def button(view, name):
    return view.get_by_role("button", name=name, exact=True)


def wait_until_drawn(view, condition):
    view.page.wait_for_function(f"plot => {condition}", arg=view.locator(PLOT).element_handle())


def traces(view):
    return view.locator(PLOT).evaluate("plot => plot.data")


def named(view, name):
    return next(trace for trace in traces(view) if trace.get("name") == name)


def drawn_plan(view):
    return next(trace["z"] for trace in traces(view) if trace["type"] == "heatmap")


@pytest.mark.browser
def test_the_comparison_measures_a_selection_and_opens_a_tensor(page):
    view = run(page, "comparison")
    sentence, plot = view.locator(".plab-status").first, view.locator(PLOT).first
    sentence.get_by_text("1 causes about").wait_for()
    wait_until_drawn(view, "plot.data?.[0].z[0].length === 3 && plot.layout.shapes.length === 1")
    assert button(view, "Keep the selected layers wide").is_disabled()
    click_at(page, plot, 2, 0)
    sentence.get_by_text("These 2 layers have an estimated").wait_for()
    button(view, "Keep the selected layers wide").click()
    sentence.get_by_text("keeping them in fp32 takes the KL").wait_for()
    button(view, "Error").click()
    wait_until_drawn(view, "plot.data.length === 2")
    click_at(page, plot, 1, 1)
    cell = float(plot.evaluate("plot => plot.data[0].text[1][1]").rpartition(" ")[2].rstrip("%"))
    view.locator(".plab-status", has_text=f"whole {cell:g}%").wait_for()


@pytest.mark.browser
def test_the_training_view_runs_the_experiment_and_explains_dead_ends(page):
    view = run(page, "short training")
    view.get_by_text("At step 12").wait_for()
    view.get_by_text("bf16", exact=True).first.click()
    view.get_by_text("Tick at least one recipe").wait_for()
    assert button(view, "Train").is_disabled()

    button(view, "Drop the master weights").click()
    view.get_by_text("At step 12").filter(has_text="for stochastic rounding").wait_for()
    wait_until_drawn(view, "plot.data.some(t => t.name == 'stochastic rounding' && t.y.length == 12)")
    lost = {trace["name"]: trace["y"] for trace in traces(view) if trace["yaxis"] == "y5"}
    assert min(lost["rounding to nearest"]) > 0.1 > max(map(abs, lost["stochastic rounding"]))

    view.get_by_label("Optimiser state").select_option("fp16")
    view.get_by_text("Press Train to apply").wait_for()
    button(view, "Train").click()
    view.get_by_text("Adam's second moment underflows in fp16").wait_for()


@pytest.mark.browser
def test_running_a_cell_again_stops_its_training_and_no_other(page):
    view = run(page, "endless training")
    view.get_by_text("At step").wait_for()
    run(page, "endless training").get_by_text("[False, True]").wait_for()
    run(page, "short training").get_by_text("At step 12 the loss is").filter(has_text="for bf16").wait_for()
    button(view, "Stop").click()  # it is enabled only while the training goes on
    view.get_by_text("Stopped. At step").wait_for()
    assert not view.get_by_text("newer training").count()


@pytest.mark.browser
def test_the_plan_editor_keeps_edits_and_measures_them_once(page):
    view = run(page, "editor")
    plot, badge = view.locator(PLOT), view.locator(".plab-badge")
    view.locator(".legend2").wait_for()
    frame, key = plot.bounding_box(), view.locator(".legend2").bounding_box()
    assert frame["x"] <= key["x"] and key["x"] + key["width"] <= frame["x"] + frame["width"] <= 1280
    assert view.locator(".legend2 text").all_text_contents()[-2:] == [
        "nvfp4 with a long name",
        "cannot change",
    ]
    assert "quality measured" in badge.inner_text()

    click_at(page, plot, 3, 0, "2")
    view.locator(".plab-warning", has_text="3 is pinned to bf16").wait_for()

    def edit(block):
        """Clicks a cell on to the next recipe."""
        following = (drawn_plan(view)[0][block] + 1) % 3
        click_at(page, plot, block, 0, "2")
        wait_until_drawn(view, f"plot.data.find(t => t.type == 'heatmap').z[0][{block}] == {following}")
        badge.filter(has_text="quality unknown").wait_for()
        assert "measured" not in badge.inner_text()

    def click_widest_plan():
        uniform = named(view, "uniform")
        click_at(page, plot, uniform["x"][-1], uniform["y"][-1])
        view.locator(".plab-warning", has_text="Your edits are not measured").wait_for()

    block = drawn_plan(view)[0].index(2)
    edit(block)
    edited = drawn_plan(view)
    click_widest_plan()
    assert drawn_plan(view) == edited

    # Both clicks leave before the kernel can disable the button.
    button(view, "Measure").evaluate("button => { button.click(); button.click() }")
    badge.filter(has_text="quality measured").wait_for()
    edit(block)
    assert len(named(view, "edited")["x"]) == 1

    click_widest_plan()
    button(view, "Discard edits").click()
    view.get_by_text("This uniform plan").wait_for()
    wait_until_drawn(view, "plot.data.find(t => t.type == 'heatmap').z[0].every(recipe => recipe == 0)")


@pytest.fixture(scope="module")
def mixture():
    model, batches = moe.small("mixtral"), [moe.batch(32, seed) for seed in range(2)]
    pinned = {"lm_head": "fp32", "*.0.self_attn.k_proj": "bf16"}
    return lab.search(model, batches, ["bf16", "mxfp8", "nvfp4"], 0.4, pinned=pinned, hardware="b200")


@pytest.mark.parametrize(
    ("layer", "recipe", "reason"),
    [
        ("lm_head", "nvfp4", "lm_head is pinned to fp32"),
        ("model.layers.0.self_attn.q_proj", "nvfp4", "model.layers.0.self_attn.k_proj is pinned to bf16"),
        (
            "model.layers.1.mlp.gate",
            "mxfp8",
            "8 × 64, and GPU kernels need multiples of 32 for mxfp8 and of 16",
        ),
        (
            "model.layers.1.mlp.experts.down_proj",
            "fp32",
            "fp32 is only for the layers that are pinned to it.",
        ),
    ],
)
def test_a_refused_edit_gives_its_reason(mixture, layer, recipe, reason):
    view = lab.explore(mixture)
    view.set(layer=layer, recipe=recipe)
    assert reason in view.message.text and "plab-warning" in view.message.value
    assert view.plan == mixture.plan and view["recipe"] == mixture.choices[0][layer] and not view.error


def test_tied_layers_change_together_and_an_undone_edit_is_measured_again(mixture):
    view, layer = lab.explore(mixture), "model.layers.1.self_attn.q_proj"
    before = mixture.choices[0][layer]
    view.set(layer=layer, recipe="bf16" if before != "bf16" else "nvfp4")
    assert "tied to k_proj and v_proj" in view.message.text and not view.is_measured
    assert sum(view.plan[name] != mixture.plan[name] for name in mixture.plan) == 3
    view.set(recipe=before)
    assert view.is_measured and view.sentence.startswith("This chosen plan")


def test_a_convolution_gives_its_reason_and_names_stay_text():
    class Model(nn.ModuleDict):
        def forward(self, x):
            return self["head"](self["<b>"](x.T).T)

    model = Model({"<b>": nn.Conv1d(32, 32, 1), "head": nn.Linear(32, 32)})
    candidates = [lab.recipe("mxfp8", convolutions=True), "nvfp4"]
    result = lab.search(model, list(torch.randn(2, 32, 32)), candidates, 0.4, loss_fn=lambda y, _: y.std())
    view = lab.explore(result)
    view.heatmap_clicked(0, 0)
    assert view.message.text == "<b> is a convolution, which nvfp4 does not cover."
    assert "<b>" not in view.message.value and view.spec["layout"]["yaxis2"]["ticktext"][0] == "&lt;b&gt;"


@pytest.mark.slow
def test_the_rows_of_an_encoder_and_a_decoder_are_told_apart():
    layers = [f"model.{stack}.layers.0.fc1" for stack in ("encoder", "decoder")]
    model = nn.Sequential()
    model.model = nn.Sequential()
    for stack in "encoder", "decoder":
        block = nn.Sequential()
        block.fc1 = nn.Linear(32, 32)
        model.model.add_module(stack, nn.Sequential())
        model.model.get_submodule(stack).layers = nn.Sequential(block)
    result = lab.search(model, list(torch.randn(2, 32, 32)), budget=0.5, loss_fn=lambda y, _: y.std())
    assert list(result.plan) == layers
    assert lab.explore(result).spec["layout"]["yaxis2"]["ticktext"] == ["encoder…fc1", "decoder…fc1"]
