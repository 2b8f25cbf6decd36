"""Imports run one way, as docs/reference/architecture.md describes."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import precision_lab as lab

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "precision_lab"
ROOMS = ["core", "models", "tools", "views", "workshop", "cli"]
PARTS = {
    "core": ["common", "formats", "hardware", "kernels", "ops", "backends", "recipes", "samples"],
    "models": ["tracing", "emulation", "scoring"],
}
NOTEBOOK_LIBRARIES = {"plotly", "ipywidgets", "anywidget", "IPython", "nbformat", "nbclient", "traitlets"}
MOST_FILES = 16  # in one folder, besides its __init__.py


def imports(path):
    """The names that a file imports, each as the parts of its absolute, dotted name."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
            module = node.module.split(".") if node.module else ()
            yield from ((*base, *module, alias.name) for alias in node.names)


FILES = {
    path.relative_to(PACKAGE).with_suffix("").parts: list(imports(path))
    for room in ROOMS
    for path in (PACKAGE / room).rglob("*.py")
}
OWN = [(file, name[1:]) for file, names in FILES.items() for name in names if name[0] == "precision_lab"]
OWN = [(file, name) for file, name in OWN if name]  # the workshop also uses the library as a learner does


def test_the_package_has_only_these_rooms():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(ROOMS)
    assert {path.stem for path in PACKAGE.glob("*.py")} == {"__init__", "__main__"}


def test_a_room_imports_only_those_before_it():
    upward = {(file, name[:2]) for file, name in OWN if ROOMS.index(name[0]) > ROOMS.index(file[0])}
    assert {(file[:2], name) for file, name in upward} == {(("tools", "audit"), ("views", "figures"))}


@pytest.mark.parametrize("room", PARTS)
def test_a_part_imports_only_those_before_it(room):
    order = PARTS[room].index
    inside = [(file, name) for file, name in OWN if file[0] == name[0] == room]
    assert not [(file, name) for file, name in inside if order(name[1]) > order(file[1])]


def test_a_tool_reaches_another_only_through_a_public_name():
    between = [(file, name) for file, name in OWN if file[0] == name[0] == "tools" and file[1] != name[1]]
    assert not [(file, name) for file, name in between if name[-1] not in lab.__all__]


def test_no_files_import_each_other_in_a_circle():
    needs = {file: set() for file in FILES}
    for file, name in OWN:
        needs[file] |= {name, name[:-1]} & FILES.keys()
    assert len(list(TopologicalSorter(needs).static_order())) == len(FILES)


def test_only_the_views_and_those_after_them_need_a_notebook():
    below = [file for file in FILES if ROOMS.index(file[0]) < ROOMS.index("views")]
    users = {file[:2] for file in below for name in FILES[file] if name[0] in NOTEBOOK_LIBRARIES}
    assert users == {("tools", "audit")}  # whose report imports them only when it is drawn


def test_a_large_folder_has_parts():
    sizes = {path.parent: len(list(path.parent.glob("[!_]*.py"))) for path in PACKAGE.rglob("__init__.py")}
    assert not {folder: size for folder, size in sizes.items() if size > MOST_FILES}
