"""Notebooks as static HTML pages, with their figures, that need no Python and no network."""

from collections.abc import Iterable, Iterator, Mapping
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any

from nbconvert import HTMLExporter
from pygments.formatters import HtmlFormatter

from ..common.files import save_text
from .notebooks import execute, relink, widget_states

_STYLE = """
body { font: 17px/1.5 system-ui, sans-serif; max-width: 1000px; margin: 2em auto; padding: 0 1em; }
body { color: #222; --jp-content-font-color1: #222; }
pre { overflow-x: auto; padding: 8px 12px; background: #f5f5f5; font-size: 14px; }
table { border-collapse: collapse; margin-bottom: 1.5em; }
td, th { padding: 3px 12px; text-align: left; border-bottom: 1px solid #ddd; }
.prompt, .anchor-link { display: none; } .plab-status { font-size: 17px; font-weight: 600; }
.setting { margin-right: 1.5em; color: #666; white-space: nowrap; }
"""
_DRAW = """
for (const box of document.querySelectorAll("[data-figure]")) {
  const { data, layout } = JSON.parse(box.dataset.figure);
  if (layout.height) Plotly.newPlot(box, data, layout, { displayModeBar: false, responsive: true });
}
"""


def _still(states: Mapping[str, Any], name: str) -> str:
    """A widget as it stood: its controls' settings, its sentence and its figure."""
    state = states[name.removeprefix("IPY_MODEL_")]
    kind = state["_model_name"]
    if "spec" in state:
        return f'<div data-figure="{escape(state["spec"])}"></div>' * bool(state["spec"])
    if kind in ("HBoxModel", "VBoxModel", "TabModel"):
        return "".join(_still(states, child) for child in state["children"])
    if kind == "HTMLModel":
        return str(state["value"])
    if kind in ("ToggleButtonModel", "LabelModel"):  # the number line's bits
        return (
            f"<code>{state['description']}</code>" if state["description"] else f" {escape(state['value'])} "
        )
    if "_options_labels" in state or kind in ("CheckboxModel", "FloatTextModel"):
        value = state["_options_labels"][state["index"] or 0] if "index" in state else state["value"]
        return f' <span class="setting">{escape(state["description"])}: <b>{escape(str(value))}</b></span> '
    return ""


def _page(path: Path, linked: set[str]) -> str:
    notebook = execute(path)
    states, _ = widget_states(notebook), notebook.metadata.pop("widgets", None)
    relink(notebook, linked, ".html")
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            if view := output.get("data", {}).get("application/vnd.jupyter.widget-view+json"):
                output.data = {"text/html": _still(states, view["model_id"])}
    body, _ = HTMLExporter(template_name="basic").from_notebook_node(notebook)
    title = escape(notebook.cells[0].source.partition("\n")[0].lstrip("# "))
    style = (files("precision_lab.widgets") / "explorer.css").read_text("utf-8") + _STYLE
    style += HtmlFormatter().get_style_defs(".highlight")
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{style}</style>'
        f'<body class="plab">{body}<script '
        f'src="plotly.min.js"></script><script>{_DRAW}</script></body></html>'
    )


def write_pages(notebooks: Iterable[Path], folder: Path) -> Iterator[Path]:
    notebooks = list(notebooks)
    folder.mkdir(parents=True, exist_ok=True)
    save_text(
        folder / "plotly.min.js", (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")
    )
    for path in notebooks:
        yield save_text(folder / f"{path.stem}.html", _page(path, {each.stem for each in notebooks}))
