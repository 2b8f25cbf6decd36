"""Everything that the docs and the notebooks tell a user to run, runs."""

import doctest
import importlib
import platform
import re
import runpy
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from plotly.graph_objects import Figure

import precision_lab as lab

ROOT = Path(__file__).parents[1]
WITH_EXAMPLES = [
    path for path in sorted(ROOT.glob("precision_lab/**/*.py")) if ">>>" in path.read_text("utf-8")
]
PAGES = [
    pytest.param(path, id=path.stem, marks=[pytest.mark.slow] if path.stem != "README" else [])
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md"))]
    if "```python" in path.read_text("utf-8")
]
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)  # and the output under it
NUMBER = re.compile(r"\d[\d,]*(?:\.\d+)?")


@pytest.mark.parametrize("path", WITH_EXAMPLES, ids=lambda path: path.stem)
def test_docstring_examples_print_what_they_show(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted and not failed


def assert_reads_the_same(printed, shown):
    """The words are equal. The numbers are close, as another CPU adds in another order.

    That changes a standard error over a few batches far more than it does a mean, so those are not compared.
    """
    assert NUMBER.sub("#", printed).split() == NUMBER.sub("#", shown).split()
    printed, shown = (re.sub(r"± [\d.]+", "", text) for text in (printed, shown))
    for got, expected in zip(NUMBER.findall(printed), NUMBER.findall(shown), strict=True):
        last_digit = 10.0 ** -len(expected.partition(".")[2]) if "." in expected else 0
        got, expected = (float(text.replace(",", "")) for text in (got, expected))
        assert abs(got - expected) <= 0.1 * expected + last_digit, (printed, shown)


@pytest.mark.parametrize("path", PAGES)
def test_a_page_s_examples_run_and_a_tutorial_prints_what_it_shows(path, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(Figure, "show", Figure.to_json)
    monkeypatch.chdir(tmp_path)
    names = {}
    for code, shown in EXAMPLE.findall(path.read_text("utf-8")):
        exec(code, names)
        printed = capsys.readouterr().out
        if shown and (path.stem == "README" or path.parent.name == "tutorials"):
            assert_reads_the_same(printed, shown)
    assert "lab" in names


# The lessons run in tests/workshop, in a browser.
@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/[a-z]*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_each_cell_shows_something(path):
    cells = NotebookClient(nbformat.read(path, 4), timeout=900, store_widget_state=False).execute().cells
    outputs = [cell.outputs for cell in cells if cell.cell_type == "code"]
    assert all(outputs) and not any(
        output.get("name") == "stderr" and "precision_lab" in output.text
        for cell in outputs
        for output in cell
    )


def test_binder_installs_what_environment_yml_does():
    conda, binder = (
        re.findall(r"^  - ([\w>=.-]+)$", (ROOT / name).read_text(), re.MULTILINE)
        for name in ("environment.yml", "binder/environment.yml")
    )
    assert conda == binder and "pytorch-cpu>=2.11" in conda
    assert "\npip install -e .\n" in (ROOT / "binder/postBuild").read_text()  # which enforces pyproject.toml


def test_an_intel_mac_is_told_why_before_anything_is_installed(monkeypatch):
    main = runpy.run_path(str(ROOT / "run.py"))["main"]
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setitem(main.__globals__, "install", pytest.fail)
    with pytest.raises(SystemExit, match="Intel Macs"):
        main([])


def test_the_reference_has_every_public_name():
    page = (ROOT / "docs/reference/api.md").read_text("utf-8")
    assert [
        name for name in lab.__all__ if not re.search(rf"`{name}\b", page) or not hasattr(lab, name)
    ] == []


def test_links_between_pages_lead_somewhere():
    for page in *ROOT.glob("*.md"), *ROOT.glob("docs/*/*.md"), *ROOT.glob("notebooks/*.ipynb"):
        for target, anchor in re.findall(r"\]\((?!http)([\w./]+)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text("utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
                assert anchor in anchors, (page.name, target, anchor)
