"""The commands that open notebooks: `lab`, `explore`, `serve`, `html` and `check`."""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from html import unescape
from pathlib import Path
from typing import Any

from precision_lab.core.common.errors import require_integer


def _server_arguments(options: argparse.Namespace) -> list[str]:
    arguments = ["--no-browser"] if options.no_browser else []
    if options.port is not None:
        require_integer("--port", options.port, 1, 65535)
        arguments.append(f"--port={options.port}")
    return arguments


def lab(options: argparse.Namespace) -> int:
    from precision_lab.workshop import notebooks

    for path in notebooks.copy_to(options.folder):
        print(f"Kept your own {path}. Move it away to get this release's.", flush=True)
    as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    # A notebook given as an argument would open in the browser, but not at the address that is printed.
    start = ["--ServerApp.root_dir=.", f"--LabApp.default_url=/lab/tree/{notebooks.START}"]
    arguments = ["--ip=127.0.0.1", *as_root, *start, *_server_arguments(options)]
    child = subprocess.Popen([sys.executable, "-m", "jupyterlab", *arguments], cwd=options.folder)
    # Ctrl+C reaches the child by itself, and JupyterLab asks before it shuts down.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    return child.wait()


def _path_code(path: Path) -> str:
    """Returns the absolute path as a Python literal.

    Links are not followed, because a file in Hugging Face's cache is a link with its config beside the link.
    """
    return repr(str(path.expanduser().absolute()))


def explore(options: argparse.Namespace) -> int:
    from precision_lab.tools.checkpoints.load import load
    from precision_lab.tools.watch.log import Log
    from precision_lab.views.quantized_file.numbers import FileComparison
    from precision_lab.views.sources.sources import user_sources
    from precision_lab.views.watch.log_follower import is_log
    from precision_lab.workshop import notebooks
    from .page_server import serve_pages

    # A mistake is reported here, not in a browser.
    if options.quantized and not options.path:
        raise ValueError("--quantized needs the original's PATH too.")
    if options.quantized:
        FileComparison(options.path, options.quantized)
    elif is_log(options.path):
        Log(options.path)
    elif options.path:
        user_sources(load(options.path), None)
    arguments = _path_code(options.path) if options.path else ""
    if options.quantized:
        arguments += f", quantized={_path_code(options.quantized)}"
    pages = {"explore.ipynb": notebooks.explorer(arguments)}
    serve_pages(pages, "explore.ipynb", ["--Voila.ip=127.0.0.1", *_server_arguments(options)])
    return 0


def serve(options: argparse.Namespace) -> int:
    from precision_lab.workshop import notebooks
    from precision_lab.workshop.page_content import as_page
    from .page_server import serve_pages

    pages = {path.name: as_page(notebooks.read(path), "served") for path in notebooks.lessons()}
    pages["explore.ipynb"] = notebooks.explorer("files=False")  # visitors must not browse this machine
    for page in pages.values():
        notebooks.relink(page, {Path(name).stem for name in pages}, ".ipynb")
    serve_pages(pages, notebooks.START, [f"--Voila.ip={options.ip}", *_server_arguments(options)])
    return 0


def html(options: argparse.Namespace) -> int:
    from precision_lab.workshop import notebooks, pages

    for path in pages.write_pages([*notebooks.lessons(), notebooks.FOLDER / "audit.ipynb"], options.folder):
        print(path, flush=True)
    return 0


def _first_problem(path: Path) -> str:
    """Returns the error that running the lesson raises or that its widgets show, or "" if there is none."""
    from precision_lab.workshop import notebooks

    try:
        states = notebooks.widget_states(notebooks.execute(path))
    except ValueError as error:
        return str(error)
    shown = " ".join(str(state.get("value")) for state in states.values())
    alert = re.search('role="alert">(.*?)</div>', shown)
    return unescape(alert[1]) if alert else ""


def check(_: argparse.Namespace) -> int:
    from precision_lab.workshop import notebooks

    status = 0
    for path in notebooks.lessons():
        start = time.monotonic()
        problem = _first_problem(path)
        if problem:
            status = 1
        print(f"{path.stem:20} {time.monotonic() - start:3.0f} s  {problem or 'ok'}", flush=True)
    return status


def add_commands(commands: Any) -> None:
    def add(run: Any, help: str, more: str = "") -> Any:
        command = commands.add_parser(
            run.__name__, help=help, description=f"{help[0].upper()}{help[1:]}. {more}"
        )
        command.set_defaults(run=run)
        if run in (lab, explore, serve):
            command.add_argument("--port", type=int, help="default: the first free one")
            command.add_argument("--no-browser", action="store_true", help="only print the address")
        return command

    command = add(lab, "copy the notebooks to a folder and open them", "No file there is ever overwritten.")
    default = Path("precision-lab-notebooks")
    command.add_argument(
        "folder", metavar="FOLDER", nargs="?", type=Path, default=default, help=f"default: {default}"
    )

    command = add(explore, "open the explorer on a file of tensors, or the log of a run")
    kinds = "safetensors, torch, NumPy, a folder, or the log of a run; default: the samples"
    command.add_argument("path", metavar="PATH", nargs="?", type=Path, help=kinds)
    command.add_argument(
        "--quantized", metavar="PATH", type=Path, help="a quantised copy, to compare with it"
    )

    command = add(serve, "serve the lessons and the explorer as pages with no code")
    command.add_argument("--ip", default="127.0.0.1", help="where to listen; default: this machine only")

    command = add(html, "write the lessons as static HTML, with their figures")
    command.add_argument("folder", metavar="FOLDER", type=Path)

    add(check, "run every lesson once, before a class", "It compiles the kernels. Exits with 1 if one fails.")
