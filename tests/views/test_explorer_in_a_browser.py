"""The explorer in a real JupyterLab."""

import pytest
import torch
from harness.browser import (
    PLOT,
    choose,
    click,
    click_at,
    command,
    drawn,
    jupyter_lab,
    open_tab,
    run_first_cell,
)

import precision_lab as lab

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def page():
    with jupyter_lab(size=(1280, 720)) as page:
        problems = []
        page.on("pageerror", lambda error: problems.append(error))
        page.on(
            "request",
            lambda r: r.url.startswith(("http://127.0.0.1", "blob:", "data:")) or problems.append(r.url),
        )
        run_first_cell(page)
        page.get_by_text("compiling the kernels").wait_for()
        open_tab(page, "Tensor")
        yield page
        assert not problems


def named(page, name):
    return next(trace for trace in drawn(page) if trace.get("name") == name)


def test_a_recipe_button_redraws_the_data(page):
    open_tab(page, "Tensor")
    choose(page, "Tensor", "attention_input")
    x = lab.samples.llm()["attention_input"].float()
    click(page, "e4m3")
    bars = drawn(page)[0]
    assert sum(bars["y"]) == x.count_nonzero()
    assert max(bars["x"]) == pytest.approx(x.abs().max().log2().item(), abs=0.25)
    click(page, "mxfp4")
    bars, q = drawn(page)[0], lab.quantize(x, "mxfp4")
    clipped = sum(count for at, count in zip(bars["x"], bars["y"], strict=True) if 2**at > 6)
    assert clipped == round(q.stats.clipped_fraction * x.numel()) > 0
    page.locator(".plab-status:visible", has_text=f"{100 * q.stats.rel_error:.3g}%").wait_for()


def in_the_window(page, locator):
    """With the explorer's top at the top of the notebook."""
    page.locator(".plab").evaluate("box => box.scrollIntoView({block: 'start'})")
    box, window = locator.bounding_box(), page.locator(".jp-WindowedPanel-outer").bounding_box()
    return box["y"] + box["height"] <= window["y"] + window["height"]


def test_a_click_on_the_map_is_answered_in_sight(page):
    open_tab(page, "Tensor")
    click_at(page, page.locator(PLOT), 300, 100, "2")
    answer = page.locator(".plab-answer", has_text="The value at")
    answer.wait_for()
    assert in_the_window(page, answer)


@pytest.mark.parametrize("tab", ["Tensor", "GEMM", "Delayed scaling"])
def test_the_legend_is_in_sight(page, tab):
    open_tab(page, tab)
    assert in_the_window(page, page.locator(f"{PLOT} .legend"))


def test_a_zoom_outlasts_a_recipe_but_not_a_tensor(page):
    def columns_shown():
        return page.locator(PLOT).evaluate("plot => plot._fullLayout.xaxis2.range")

    open_tab(page, "Tensor")
    choose(page, "Tensor", "mlp_activation")
    area = page.locator(f"{PLOT} .xy2 .nsewdrag, {PLOT} .x2y2 .nsewdrag").bounding_box()
    page.mouse.move(area["x"] + 0.7 * area["width"], area["y"] + 10)
    page.mouse.down()
    page.mouse.move(area["x"] + 0.9 * area["width"], area["y"] + 80, steps=5)
    page.mouse.up()
    page.wait_for_function(
        "document.querySelector('.plab .js-plotly-plot')._fullLayout.xaxis2.range[0] > 1000"
    )
    click(page, "mxfp8")
    assert columns_shown()[0] > 1000
    choose(page, "Tensor", "mlp_weight")
    assert columns_shown() == [0, 1536]


def test_the_figure_follows_the_window(page):
    open_tab(page, "Tensor")
    before = page.locator(f"{PLOT} .main-svg").first.bounding_box()["width"]
    command(page, "application:toggle-left-area")
    page.wait_for_function(f"document.querySelector('.plab .main-svg').clientWidth > {before + 100}")
    assert page.locator(".plab").evaluate("box => box.scrollWidth <= box.clientWidth + 4")
    command(page, "application:toggle-left-area")
    page.wait_for_function(f"document.querySelector('.plab .main-svg').clientWidth < {before + 10}")


def test_keeping_the_accumulator_removes_the_output_error(page):
    open_tab(page, "GEMM")
    assert min(named(page, "output")["y"]) > 1e-3
    click(page, "keep the accumulator")
    assert max(named(page, "output (none)")["y"]) == 0


def test_promotion_lowers_hoppers_error_and_an_a100_refuses_fp8(page):
    open_tab(page, "GEMM")
    fast = named(page, "h100")["y"][-1]
    bits = next(trace["z"] for trace in drawn(page) if trace["type"] == "heatmap")
    assert len(bits[0]) == 33 and any(3 in place for place in bits)  # a 1 falls off
    choose(page, "Promote to fp32", "every 128")
    assert named(page, "h100")["y"][-1] < fast / 2
    page.locator(".plab button:visible", has_text="a100").click()
    page.locator(".plab-error", has_text="a100 has no tensor core for e4m3").wait_for()
    page.wait_for_function(
        "getComputedStyle(document.querySelector('.plab-stale') ?? document.body).opacity < 0.5"
    )
    page.locator(".plab button:visible", has_text="h100").click()
    page.locator(".plab-stale").wait_for(state="detached")


def test_recording_the_amax_ends_the_clipping(page):
    def clipped_after_load():
        trace = named(page, "clipped")
        return trace["y"][trace["x"].index(12)]

    open_tab(page, "Delayed scaling")
    choose(page, "Tensor", "residual_stream")  # not the one that an earlier test left chosen
    assert clipped_after_load() > 0.5
    click(page, "Record the amax on copy")
    assert clipped_after_load() == 0


def test_promotion_repairs_attention_in_a_tab_that_fits_the_window(page):
    open_tab(page, "Attention")
    unpromoted = named(page, "accumulation")["y"][-1]
    choose(page, "Promote to fp32", "every 128 keys")
    assert named(page, "accumulation")["y"][-1] < unpromoted / 20
    assert page.locator(".plab").first.bounding_box()["height"] <= 600


def test_input_casting_shows_the_effects_with_nothing_cut_off(page):
    open_tab(page, "Input casting")
    click(page, "e4m3")
    assert page.locator(PLOT).evaluate(
        """plot => {
            const edge = plot.getBoundingClientRect();
            const boxes = [...plot.querySelectorAll(".xtick text, .ytick text, .textpoint text")]
                .map(text => text.getBoundingClientRect());
            const overlap = (a, b) =>
                a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
            return boxes.length > 18 && boxes.every(a => a.left >= edge.left && a.right <= edge.right
                && !boxes.some(b => a !== b && overlap(a, b)));
        }"""
    )
    click(page, "bf16")
    for path in "rope.positions", "rope.inv_freq", "timesteps":
        assert max(filter(None, drawn(page)[0]["x"])) > 0.1
        click(page, path)
    assert max(filter(None, drawn(page)[0]["x"])) < 0.01


def test_a_large_upload_opens_and_so_does_the_next(page, tmp_path):
    open_tab(page, "Tensor")
    for name, rows in ("large.pt", 3300), ("next.pt", 7):
        torch.save({name: (x := torch.randn(rows, 1024))}, tmp_path / name)
        with page.expect_file_chooser() as chooser:
            page.locator(".plab button", has_text="Upload").click()
        chooser.value.set_files(tmp_path / name)
        page.locator(".plab-picker:visible", has_text=f"{rows:,} × 1,024, float32").wait_for()
        page.wait_for_function("name => document.querySelector('.plab input').value.endsWith(name)", arg=name)
        assert torch.equal(lab.load(page.locator(".plab input").first.input_value())[name], x)
    page.locator(".plab button", has_text="Samples").click()
    page.locator(".plab-picker:visible", has_text="256 × 1,536, bfloat16").wait_for()
