"""Served and static pages ask only for what their reader can do."""

import re

import pytest

from precision_lab.workshop import notebooks, page_content
from precision_lab.workshop.checking import EXERCISES

PATHS = [*notebooks.lessons(), notebooks.FOLDER / "audit.ipynb"]


def text(notebook, kind):
    return "\n".join(cell.source for cell in notebook.cells if cell.cell_type == kind)


@pytest.mark.parametrize("kind", ["served", "static"])
def test_a_page_offers_repairs_and_never_speaks_of_cells(kind):
    pages = [page_content.as_page(notebooks.read(path), kind) for path in PATHS]
    prose, code = ("\n".join(text(page, cells) for page in pages) for cells in ("markdown", "code"))
    assert not re.findall(
        r"(?i)\bcells?\b|run all|repair it|your own code in|Set `|click (it )?to read", prose
    )
    assert sorted(re.findall(r'choose_repair\("(\w+)"', code)) == sorted(EXERCISES)
    assert "workshop.check(" not in code and code.count("editable=False") == code.count("workshop.mystery(")
    assert ("Type a number" in prose) == (kind == "served")


def test_nothing_points_to_a_page_that_is_absent():
    present, prose = {path.stem for path in notebooks.lessons()} | {"explore"}, ""
    for path in notebooks.lessons():
        page = page_content.as_page(notebooks.read(path), "served")
        notebooks.relink(page, present, ".html")
        prose += text(page, "markdown")
    linked = set(re.findall(r"\]\((?!https:)(.*?)\)", prose))
    assert linked == {f"{name}.html" for name in present}
    assert not re.findall("Whole models|Design a recipe|Next: the auditor|file of yours", prose)
