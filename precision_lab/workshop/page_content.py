"""What a notebook says and offers once it is a page, on which nobody can run or edit a cell."""

import re
from typing import Literal

from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell

from .notebooks import START

Kind = Literal["served", "static"]

# A notebook's words, and those that a page has in their place.
REWORDED = {
    "and then repair it. No lesson needs a GPU or a network.": "and then choose a repair.",
    "To begin, open a lesson and choose **Run ▸ Run All Cells**. After a lesson's first cell, the others run "
    "in any order. Longer code is folded away: click it to read it.": "To begin, open a lesson.",
    "## Repair it": "## Choose a repair",
    "## Build a format": "## Choose a format",
    "then repair it in its cell": "then choose a repair",
    "to a tensor or a file of yours": "to a language model's tensors",
    "the auditor on your own code": "the auditor",
    " Put your own code in its place.": "",
    "Set `CHECKPOINT` to the path of a file or folder. In a terminal:": "For a file or folder of your own:",
}
REWORDED_WHEN_STATIC = {
    "Flip the last mantissa bit, and then the last exponent bit. Set every exponent bit. Type a number too "
    "small for fp16.": "Store each number in each format, and watch its bits.",
}
# A progress bar would stay in the finished page.
_SETUP = "from precision_lab.core.common import progress\n\nprogress.QUIET_SECONDS = float('inf')"
_STATIC_SETUP = "from precision_lab.workshop import static_widgets\n\nstatic_widgets.replace_live_widgets()"


def _listing(code: str) -> str:
    return f"```python\n{code}\n```"


def _on_a_page(cell: NotebookNode, kind: Kind) -> list[NotebookNode]:
    """Returns the cells that stand for this one on a page."""
    tags, source = cell.metadata.get("tags", ()), cell.source
    if "notebook-only" in tags:
        return []
    if cell.cell_type == "markdown":
        rewordings = REWORDED | REWORDED_WHEN_STATIC if kind == "static" else REWORDED
        for words, replacement in rewordings.items():
            source = source.replace(words, replacement)
        return [new_markdown_cell(source)]
    source = re.sub(r"^# .* Click to read it\.\n", "", source)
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
    """Returns the notebook, reworded in place, with a choice of repairs for each exercise.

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
