import json
import subprocess
import sys

import pytest
import torch

from precision_lab import cli
from precision_lab.tools.verify import elements


@pytest.mark.slow
def test_verify_on_a_cpu_needs_no_jupyter_and_says_what_it_skipped(tmp_path):
    block = (
        "import sys, runpy; sys.modules.update(dict.fromkeys(['plotly', 'ipywidgets', 'IPython', 'pandas']))"
    )
    script, file = (
        f"{block}; runpy.run_module('precision_lab', run_name='__main__')",
        tmp_path / "report.json",
    )
    command = [sys.executable, "-c", script, "verify", "--device", "cpu", "--json", file]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "Transformer Engine: needs a CUDA device" in run.stdout and "100.00%" in run.stdout
    report = json.loads(file.read_text())
    assert report["version"] == 1 and report["passed"] and len(report["checks"]) == 7
    assert all(check["equal_bits"] == 1 and check["milliseconds"] > 0 for check in report["checks"])


def test_one_wrong_bit_fails(monkeypatch, capsys):
    def wrong(x, format, cast=elements.cast):
        result = cast(x, format)
        result.view(torch.int32)[5, 5] += 1
        return result

    monkeypatch.setattr(elements, "cast", wrong)
    assert cli.main(["verify", "--device", "cpu"]) == 1
    assert "99.99%" in capsys.readouterr().out


def test_a_bad_path_is_refused_before_the_work(tmp_path, capsys):
    with pytest.raises(SystemExit):
        cli.main(["verify", "--json", str(tmp_path / "absent" / "report.json")])
    assert "folder that exists" in capsys.readouterr().err


@pytest.mark.gpu
def test_verify_on_a_gpu():
    assert cli.main(["verify"]) == 0
