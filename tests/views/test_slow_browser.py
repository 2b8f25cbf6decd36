"""Widgets in a JupyterLab whose browser is slow, and in a notebook that is opened again."""

import nbformat
import pytest
from harness.browser import (
    PLOT,
    browser_page,
    command,
    keep_offline,
    run_cell,
    served,
    wait_for_kernel,
)

from precision_lab.views.shared.still import NOTE
from precision_lab.workshop import notebooks

pytestmark = pytest.mark.browser

SETUP = """
import precision_lab as lab

def square(side=2):
    return lab.figures.bars({"area": side**2}, "A square's <area>", "area"), f"Its area is {side**2}."
"""
FIGURE = "lab.interact(square, side=[2, 3, 4])"
UPLOAD = """
import ipywidgets
from precision_lab.views.sources.opener import Upload
from precision_lab.views.shared.controls import Message

status = Message()
ipywidgets.HBox([Upload(lambda path: status.tell(f"It says {path.read_text()}."), status), status])
"""
# anywidget gives a script 2 s to load. With no time at all, it is late on a machine of any speed.
MISS_DEADLINES = "AbortSignal.timeout = (timeout => () => timeout(0))(AbortSignal.timeout.bind(AbortSignal))"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notebooks")


@pytest.fixture(scope="module")
def page(folder):
    with served("lab", str(folder)) as server, browser_page((1280, 1600)) as page:
        outside = keep_offline(page)
        page.add_init_script(MISS_DEADLINES)
        page.goto(server.printed_address)
        wait_for_kernel(page, notebooks.START)  # the printed address opens the start page
        close_notebook(page)
        yield page
        assert not outside


def open_notebook(page, name):
    command(page, "docmanager:open", path=name)
    wait_for_kernel(page, name)


def run_new_notebook(page, path, *sources):
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    metadata = notebooks.read(notebooks.FOLDER / notebooks.START).metadata
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), path)
    open_notebook(page, path.name)
    for index in range(len(cells)):
        run_cell(page, index)


def save(page):
    page.evaluate("jupyterapp.shell.currentWidget.context.save()")


def close_notebook(page):
    page.evaluate(
        """async () => {
            const panel = jupyterapp.shell.currentWidget;
            await panel.sessionContext.shutdown();
            panel.dispose();
        }"""
    )


def wait_for_area(page, area):
    """Waits until the last figure on show has drawn a bar of this length."""
    page.wait_for_function(
        "([plot, area]) => plot.data?.[0].x[0] === area && plot.querySelector('.bars .point')",
        arg=[page.locator(PLOT).last.element_handle(), area],
    )


def choose_side(page, side):
    page.locator(".plab button:visible").get_by_text(str(side), exact=True).last.click()
    wait_for_area(page, side**2)


def test_figures_are_drawn_and_redrawn_on_a_slow_machine(page, folder):
    browser = page.context.new_cdp_session(page)
    browser.send("Emulation.setCPUThrottlingRate", {"rate": 4})
    run_new_notebook(page, folder / "first.ipynb", SETUP + FIGURE, FIGURE)
    page.locator(PLOT).nth(1).wait_for()
    choose_side(page, 3)
    browser.send("Emulation.setCPUThrottlingRate", {"rate": 1})
    assert not page.evaluate("'precisionLabPlotly' in window")  # the kernel did not have to send plotly.js

    page.evaluate("jupyterapp.shell.currentWidget.content.widgets[0].model.clearExecution()")
    save(page)
    page.reload()
    page.wait_for_function("window.jupyterapp?.restored.then(() => true)")
    open_notebook(page, "first.ipynb")
    wait_for_area(page, 9)
    choose_side(page, 4)
    assert page.locator(PLOT).count() == 1


def test_a_reopened_notebook_shows_its_figure_as_it_was_left(page, folder):
    run_new_notebook(page, folder / "saved.ipynb", SETUP + FIGURE)
    choose_side(page, 3)
    page.wait_for_function(
        "JSON.stringify(jupyterapp.shell.currentWidget.model.toJSON()).includes('Its area is 9.')"
    )
    assert not page.locator(".plab-saved").count()
    save(page)
    close_notebook(page)
    open_notebook(page, "saved.ipynb")
    wait_for_area(page, 9)
    shown = page.locator(".jp-Notebook:visible").inner_text()
    assert all(text in shown for text in (NOTE, "Side: 3", "Its area is 9.", "A square's <area>"))
    assert "model not found" not in shown


def test_plotly_comes_from_the_kernel_if_the_page_has_none_and_an_upload_arrives(page, folder):
    page.evaluate(
        "() => { window.extensions = window._JUPYTERLAB; window._JUPYTERLAB = {...extensions};"
        "delete window._JUPYTERLAB['jupyterlab-plotly'] }"
    )
    run_new_notebook(page, folder / "second.ipynb", SETUP + FIGURE, UPLOAD)
    choose_side(page, 3)
    assert page.evaluate("'precisionLabPlotly' in window")
    page.evaluate("() => { window._JUPYTERLAB = extensions }")

    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Upload", exact=True).click()
    chooser.value.set_files({"name": "note.txt", "mimeType": "text/plain", "buffer": b"hello"})
    page.get_by_text("It says hello.").wait_for()
