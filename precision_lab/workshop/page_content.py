"""What a notebook says and offers once it is a page, on which nobody can run or edit a cell.

Words that ask for what a page cannot do have a cell of their own, with a tag of `LEFT_OUT`.
"""

import re
from typing import Literal

from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell

from .notebooks import START

Kind = Literal["served", "static"]

LEFT_OUT = {"served": {"notebook-only"}, "static": {"notebook-only", "live-only"}}
# A progress bar would stay in the finished page.
_SETUP = "from precision_lab.core.common import progress\n\nprogress.QUIET_SECONDS = float('inf')"
_STATIC_SETUP = "from precision_lab.workshop import static_widgets\n\nstatic_widgets.replace_live_widgets()"


def _listing(code: str) -> str:
    return f"```python\n{code}\n```"


def _on_a_page(cell: NotebookNode, kind: Kind) -> list[NotebookNode]:
    """Returns the cells that stand for this one on a page."""
    if LEFT_OUT[kind].intersection(cell.metadata.get("tags", ())):
        return []
    if cell.cell_type == "markdown":
        return [cell]
    source = re.sub(r"^# .* Click to read it\.\n", "", cell.source)
    source = source.replace("workshop.begin()", "lab.default_device(verbose=True)")
    if call := re.search(r'^workshop\.check\("(\w+)", \w+\)', source, re.MULTILINE):
        starter = _listing(source[: call.start()].strip())
        return [
            new_markdown_cell(f"This first attempt fails:\n\n{starter}"),
            new_code_cell(f'workshop.choose_repair("{call[1]}")'),
        ]
    if call := re.search(r"^workshop\.mystery\((\w+)\)", source, re.MULTILINE):
        function = source[source.index(f"def {call[1]}") :].partition("\n\n\n")[0]
        return [
            new_markdown_cell(_listing(function)),
            new_code_cell(source.replace(call[0], f"workshop.mystery({call[1]}, editable=False)")),
            new_code_cell(f'workshop.choose_repair("{call[1]}", fold=True)'),  # they give the fault away
        ]
    if kind == "static" and "lab.interact(" in source:
        code = f"<details><summary>The code of this figure</summary>\n\n{_listing(source)}\n\n</details>"
        return [new_code_cell(source), new_markdown_cell(code)]
    return [new_code_cell(source)]


def as_page(notebook: NotebookNode, kind: Kind) -> NotebookNode:
    """Returns the notebook, changed in place, with a choice of repairs for each exercise.

    Its title is put in its metadata.
    """
    first, *rest = [part for cell in notebook.cells for part in _on_a_page(cell, kind)]
    if any(cell.cell_type == "code" for cell in rest):
        setup = new_code_cell(f"{_SETUP}\n{_STATIC_SETUP}" if kind == "static" else _SETUP)
        setup.metadata.transient = {"remove_source": True}  # for nbconvert
        rest = [setup, *rest, new_markdown_cell(f"Back to [the start page]({START}).")]
    notebook.cells = [first, *rest]
    notebook.metadata.title = first.source.partition("\n")[0].lstrip("# ")
    return notebook
