"""Imports run one way, in the order of the table in docs/architecture.md."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "precision_lab"
TABLE = (ROOT / "docs" / "architecture.md").read_text("utf-8").partition("\n## ")[0]
LAYERS = [
    name for row in re.findall(r"^\| (`.*?`) \|", TABLE, re.MULTILINE) for name in re.findall(r"\w+", row)
]
NOTEBOOK_LIBRARIES = {"plotly", "ipywidgets", "anywidget", "IPython", "nbformat", "nbclient", "traitlets"}


def imports(path):
    """The dotted names that a file imports, made absolute."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
            yield from (".".join(filter(None, (*base, node.module, alias.name))) for alias in node.names)


def test_the_table_lists_every_layer():
    assert sorted(LAYERS) == sorted(
        p.stem
        for p in PACKAGE.iterdir()
        if (p.suffix == ".py" and p.name[0] != "_") or (p / "__init__.py").exists()
    )


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_before_it(layer):
    files = list((PACKAGE / layer).rglob("*.py")) or [PACKAGE / f"{layer}.py"]
    names = {name for path in files for name in imports(path)}
    own = {name.split(".")[1] for name in names if name.startswith("precision_lab.")}
    assert own <= set(LAYERS[: LAYERS.index(layer) + 1])
    if LAYERS.index(layer) < LAYERS.index("figures"):
        assert not NOTEBOOK_LIBRARIES & {name.split(".")[0] for name in names}
