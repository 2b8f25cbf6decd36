"""Saved files are safe to open, and are never left half written."""

import csv

import pytest
import torch

import precision_lab as lab


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    name = '=HYPERLINK("x"),é'
    table = lab.cast_inputs({name: -torch.rand(2), "-1": torch.ones(1)}, "bf16").table()
    for saved in table, table.set_index("path"):
        with lab.save_csv(saved, tmp_path / "t.csv").open(encoding="utf-8-sig", newline="") as file:
            assert [row["path"] for row in csv.DictReader(file)] == [f"'{name}", "'-1"]


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(path, data):
        with path.open("wb") as file:
            file.write(data[:5])
        raise OSError("No space left on device")

    path = lab.save_plan("fp8", tmp_path / "plan.json")
    monkeypatch.setattr(type(path), "write_bytes", full)
    with pytest.raises(OSError, match="No space"):
        lab.save_plan("nvfp4", path)
    assert lab.load_plan(path) == {"*": lab.recipe("fp8")} and list(tmp_path.iterdir()) == [path]
