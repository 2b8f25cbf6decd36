"""Runs the tests in `own_process`, where exports meet the source of Transformer Engine and of Megatron."""

from pathlib import Path

import pytest
from harness.processes import require_sources, run_pytest


@pytest.mark.slow
@pytest.mark.parametrize("library", ["te", "megatron"])
def test_against_the_real_library(library):
    require_sources(library)
    files = sorted((Path(__file__).parent / "own_process").glob(f"test_{library}_*.py"))
    assert files
    run_pytest(*files)
