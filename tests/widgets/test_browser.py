"""The explorer in a real JupyterLab."""

import pytest
from conftest import missing
from lab_session import CHROMIUM, PLOT, choose, click, command, drawn, jupyter_lab, open_tab, run_first_cell

import precision_lab as lab

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def page():
    if not CHROMIUM:
        missing("Chromium is not on PATH")
    with jupyter_lab(size=(1280, 800)) as page:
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


def test_a_click_on_the_map_explains_a_value(page):
    open_tab(page, "Tensor")
    page.locator(f"{PLOT} .nsewdrag").nth(1).click(force=True, delay=50)
    assert page.locator(".plab tr", has_text="scale back").inner_text().count("×") >= 1


def test_the_figure_follows_the_window(page):
    open_tab(page, "Tensor")
    before = page.locator(f"{PLOT} .main-svg").first.bounding_box()["width"]
    command(page, "application:toggle-left-area")
    page.wait_for_function(f"document.querySelector('.plab .main-svg').clientWidth > {before + 100}")
    assert page.locator(".plab").evaluate("box => box.scrollWidth <= box.clientWidth + 4")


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


def test_recording_the_amax_ends_the_clipping(page):
    def clipped_after_load():
        trace = named(page, "clipped")
        return trace["y"][trace["x"].index(12)]

    open_tab(page, "Delayed scaling")
    assert clipped_after_load() > 0.5
    click(page, "Record the amax on copy")
    assert clipped_after_load() == 0


def test_keeping_positions_removes_the_largest_change(page):
    open_tab(page, "Input casting")
    assert max(drawn(page)[0]["x"]) == 16
    click(page, "rope.positions")
    assert max(drawn(page)[0]["x"]) == 1
