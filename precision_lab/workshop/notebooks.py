"""The notebooks that come with the package: finding, copying and running them."""

import re
from asyncio import CancelledError
from collections.abc import Collection, Iterator
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError
from nbformat import NotebookNode

from precision_lab.core.common.files import save_text

_PACKAGE = Path(__file__).parents[1]
# A wheel has them inside the package, and a clone beside it.
FOLDER = _PACKAGE / "notebooks" if (_PACKAGE / "notebooks").is_dir() else _PACKAGE.parent / "notebooks"
START = "00_start.ipynb"
_LINK = r"\[([^]]*)\]\((\w+)\.ipynb\)"


def lessons() -> list[Path]:
    return sorted(FOLDER.glob("[0-9]*.ipynb"))


def copy_to(folder: Path) -> Iterator[Path]:
    """Yields each notebook in the folder that differs from the package's, and copies the missing ones."""
    if folder.is_file():
        raise ValueError(f"{folder} exists, and is not a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for source in sorted(FOLDER.glob("*.ipynb")):
        target, text = folder / source.name, source.read_text("utf-8")
        if not (target.exists() or target.is_symlink()):
            save_text(target, text)
        elif target.is_file() and target.read_bytes().splitlines() != text.encode().splitlines():
            yield target


def explorer(arguments: str) -> NotebookNode:
    """Returns a notebook whose one cell calls `lab.explore` with these arguments, which are Python source."""
    cell = nbformat.v4.new_code_cell(f"import precision_lab as lab\n\nlab.explore({arguments})")
    metadata = read(FOLDER / START).metadata | {"title": "precision_lab explorer"}
    return nbformat.v4.new_notebook(cells=[cell], metadata=metadata)


def read(path: Path) -> NotebookNode:
    return nbformat.read(path, 4)


def relink(notebook: NotebookNode, present: Collection[str], suffix: str) -> None:
    """Points links at the pages of the notebooks that are present.

    A table row or a "Next" that leads to any other is left out, and another link to one becomes text.
    """

    def only_if_present(match: re.Match[str]) -> str:
        return match[0] if match[2] in present else ""

    def link(match: re.Match[str]) -> str:
        return f"[{match[1]}]({match[2]}{suffix})" if match[2] in present else match[1]

    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            for pointer in rf"\n\| {_LINK}.*", rf" Next: {_LINK}\.?":
                cell.source = re.sub(pointer, only_if_present, cell.source)
            cell.source = re.sub(_LINK, link, cell.source)


def execute(path: Path) -> NotebookNode:
    """Returns the notebook after running it in a fresh kernel.

    The widgets' final state is in its metadata.
    """
    return run(read(path), path.name)


def run(notebook: NotebookNode, name: str) -> NotebookNode:
    client = NotebookClient(
        notebook, timeout=600, shutdown_kernel="immediate", extra_arguments=["--log-level=ERROR"]
    )
    try:
        return client.execute()
    except (AssertionError, CancelledError):  # nbclient takes Ctrl+C itself, stops the kernel, and then trips
        raise KeyboardInterrupt from None
    except DeadKernelError:
        raise ValueError(f"The kernel died in {name}, perhaps for lack of memory.") from None
    except CellExecutionError as error:
        raise ValueError(f"{name} failed with {error.ename}: {error.evalue}") from None


def widget_states(notebook: NotebookNode) -> dict[str, NotebookNode]:
    stored = notebook.metadata.get("widgets", {}).get("application/vnd.jupyter.widget-state+json", {})
    return {name: model["state"] for name, model in stored.get("state", {}).items()}
