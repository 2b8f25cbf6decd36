"""Notebooks as static HTML pages, with working figures, that need no Python and no network."""

from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files
from pathlib import Path

from nbconvert import HTMLExporter
from nbformat import NotebookNode
from pygments.formatters import HtmlFormatter

from precision_lab.core.common.files import save_text
from .notebooks import read, relink, run
from .page_content import as_page
from .static_widgets import stored_states


def _tidy(output: NotebookNode) -> None:
    if output.output_type == "stream":
        output.text = output.text.replace("Running on", "This page was computed on")
    elif spec := output.data.get("application/vnd.plotly.v1+json"):  # an audit's figure
        output.data = {"text/html": stored_states("", {"": {"sentence": "", "spec": spec, "detail": ""}})}


def _page(path: Path, linked: set[str]) -> str:
    notebook = run(as_page(read(path), "static"), path.name)
    notebook.metadata.pop("widgets", None)
    relink(notebook, linked, ".html")
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            _tidy(output)
    is_lesson = path.name[0].isdigit()  # elsewhere, the code is the subject
    body, _ = HTMLExporter(template_name="basic", exclude_input=is_lesson).from_notebook_node(notebook)
    style, script = ((files(__package__) / name).read_text("utf-8") for name in ("pages.css", "pages.js"))
    style += HtmlFormatter().get_style_defs(".highlight")
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f"<title>{escape(notebook.metadata.title)}</title>"
        f'<meta name="viewport" content="width=device-width"><style>{style}</style>'
        f'<body>{body}<script src="plotly.min.js"></script><script>{script}</script></body></html>'
    )


def write_pages(notebooks: Iterable[Path], folder: Path) -> Iterator[Path]:
    """Yields the path of each page, once its notebook has been run and the page written into the folder."""
    notebooks = list(notebooks)
    folder.mkdir(parents=True, exist_ok=True)
    save_text(
        folder / "plotly.min.js", (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")
    )
    linked = {path.stem for path in notebooks}
    for path in notebooks:
        yield save_text(folder / f"{path.stem}.html", _page(path, linked))
