"""Each lesson's time and its kernel's peak memory, with the kernels still to compile and after that."""

import os
import tempfile
import time
from collections.abc import Iterator

import nbformat
from nbclient import NotebookClient
from timing import machine, table

from precision_lab.workshop import notebooks

PEAK = "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"  # in kB, on Linux


def rows() -> Iterator[list[str]]:
    for path in notebooks.lessons()[1:]:
        cells = []
        with tempfile.TemporaryDirectory() as os.environ["NUMBA_CACHE_DIR"]:
            for _ in range(2):
                notebook, start = notebooks.read(path), time.perf_counter()
                notebook.cells.append(nbformat.v4.new_code_cell(PEAK))
                peak = (
                    NotebookClient(notebook, extra_arguments=["--log-level=ERROR"])
                    .execute()
                    .cells[-1]
                    .outputs[0]
                    .text
                )
                cells += f"{time.perf_counter() - start:.0f}", f"{int(peak) / 1e3:.0f}"
        yield [path.stem, *cells]


if __name__ == "__main__":
    print(machine("cpu"))
    table("Lessons", ["Lesson", "First run, s", "MB", "Later, s", "MB"], rows())
