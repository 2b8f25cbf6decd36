"""The progress line of long work."""

import subprocess
import sys

import pytest

from precision_lab.core.common.progress import Progress


def test_progress_is_quiet_at_first_and_clears_its_line(monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    Progress("quick")(1, 4)
    assert not capsys.readouterr().err
    monkeypatch.setattr("precision_lab.core.common.progress.QUIET_SECONDS", 0)
    progress = Progress("slow")
    progress(1, 4)
    assert "1/4" in (line := capsys.readouterr().err)
    progress(4, 4)
    assert capsys.readouterr().err == f"\r{' ' * len(line.strip())}\r"


SHOW_PROGRESS = """
import multiprocessing, sys, threading
from precision_lab.core.common import progress
progress.QUIET_SECONDS, sys.stderr.isatty = 0, lambda: True
progress.Progress("counting")(7)
assert threading.active_count() == 1 and multiprocessing.get_start_method(allow_none=True) is None
"""


@pytest.mark.slow
def test_progress_leaves_nothing_behind():
    result = subprocess.run([sys.executable, "-c", SHOW_PROGRESS], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "counting 7" in result.stderr
