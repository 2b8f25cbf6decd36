"""Everything that the docs and the notebooks tell a user to run, runs."""

import doctest
import importlib
import re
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
    path
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in path.read_text("utf-8")
]


@pytest.mark.parametrize("path", WITH_EXAMPLES, ids=lambda path: path.stem)
def test_docstring_examples(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted and not failed


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_page_examples(path, monkeypatch):
    monkeypatch.setattr(Figure, "show", Figure.to_json)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.DOTALL):
        exec(block, names)
    assert "lab" in names


# The lessons run in tests/workshop, in a browser.
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/[a-z]*.ipynb")), ids=lambda path: path.stem)
def test_notebooks(path):
    cells = NotebookClient(nbformat.read(path, 4), timeout=900, store_widget_state=False).execute().cells
    outputs = [cell.outputs for cell in cells if cell.cell_type == "code"]
    assert all(outputs) and not any(
        output.get("name") == "stderr" and "precision_lab" in output.text
        for cell in outputs
        for output in cell
    )


def test_binder_installs_what_environment_yml_does():
    conda, binder = (
        re.findall(r"^  - ([\w=.-]+)$", (ROOT / name).read_text(), re.MULTILINE)
        for name in ("environment.yml", "binder/environment.yml")
    )
    assert conda == binder and "pytorch-cpu" in conda


def test_the_reference_has_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [
        name for name in lab.__all__ if not re.search(rf"`{name}\b", page) or not hasattr(lab, name)
    ] == []


def test_links_between_pages_lead_somewhere():
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb"):
        for target, anchor in re.findall(r"\]\((?!http)([\w./]+)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text("utf-8"), re.MULTILINE)
                assert anchor in [h.lower().replace("`", "").replace(" ", "-") for h in headings], (
                    page.name,
                    anchor,
                )
