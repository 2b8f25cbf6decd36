"""A quantised file against its original: the study, its figure and its view."""

import math
import threading

import pytest
import torch
from builders.compressed_checkpoints import compress
from compressed_tensors.quantization import preset_name_to_scheme
from plotly.graph_objects import Figure
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import precision_lab as lab
from precision_lab import cli
from precision_lab.cli import page_server
from precision_lab.core.ops.casts.scheme import SCHEMES
from precision_lab.views.quantized_file.numbers import FileComparison

compare = lab.studies.compare_quantized


def balanced(exact, got):
    exact, error = exact.double(), got.double() - exact.double()
    rows = (error.square().sum(1) / exact.square().sum(1)).mean()
    return math.sqrt((error.square().sum() / exact.square().sum() + rows) / 2)


def weights(count, shape=(64, 128)):
    return {f"blocks.{n}.up.weight": torch.randn(shape) * 4 ** torch.randn(shape[0], 1) for n in range(count)}


def in_int8(tensors):
    stored = {}
    for name, x in tensors.items():
        scales = x.abs().amax(1, keepdim=True) / 127
        stored |= {name: (x / scales).round().to(torch.int8), f"{name}_scale": scales}
    return stored


def assert_code_gives_the_figure(view, monkeypatch, **names):
    shown = []
    monkeypatch.setattr(Figure, "show", lambda figure: shown.append(figure))
    exec(view.code, names)
    assert not view.error and shown[0].data == Figure(view.spec).data


@pytest.fixture
def mixed(tmp_path):
    """The paths of a model and of its copy with two NVFP4 layers, an FP8 one and a wide one."""
    model = torch.nn.Sequential(*(torch.nn.Linear(128, 64) for _ in range(4)))
    save_file(model.state_dict(), original := tmp_path / "original.safetensors")
    presets = {"re:[01]$": "NVFP4", "2": "FP8_DYNAMIC"}
    arguments = {target: preset_name_to_scheme(name, ["Linear"]).weights for target, name in presets.items()}
    compress(model, tmp_path / "mixed", arguments)
    return original, tmp_path / "mixed"


def test_each_error_is_the_balanced_error(mixed):
    result, (original, quantized) = compare(*mixed), map(lab.load, mixed)
    table = result.table()
    assert table.format.tolist() == ["NVFP4", "NVFP4", "float8_e4m3fn"]
    assert (result.kept_wide, result.not_compared, result.coverage) == (["3.weight"], {}, 1)
    assert not table.is_far_off.any() and not table.is_rescaled.any()
    for name, row in table.iterrows():
        x = original[name]
        assert row.error == pytest.approx(balanced(x, quantized[name]), rel=1e-4)
        for scheme in SCHEMES:
            assert row[scheme] == pytest.approx(balanced(x, lab.quantize(x, scheme).values), rel=1e-4)
    assert table.error.iloc[0] == pytest.approx(table.nvfp4.iloc[0], rel=0.01)
    assert "2 layers in NVFP4" in repr(result)


def test_the_figure_the_sentence_and_the_code_follow_a_click(mixed, monkeypatch):
    view = lab.explore(mixed[0], quantized=mixed[1])
    assert (view["of"], view["bits"]) == ("NVFP4", 4) and "2 measured layers as NVFP4" in view.sentence
    assert view.spec["data"][0]["y"] == view.comparison.layers.error.tolist()
    assert_code_gives_the_figure(view, monkeypatch)
    view.point_clicked(2)
    assert view["bits"] == 8 and "2.weight as float8_e4m3fn" in view.sentence
    assert "more than under the best 8-bit scheme here, int8" in view.sentence
    assert {"fp8", "int8"} <= {trace.get("name") for trace in view.spec["data"]}
    assert_code_gives_the_figure(view, monkeypatch)


def test_users_schemes_stand_beside_the_presets(mixed, monkeypatch):
    schemes = {"<b>coarse": lambda x: (16 * x).round() / 16, "error": lab.Scheme("int3", (1, 32))}
    view = lab.explore(mixed[0], quantized=mixed[1], schemes=schemes)
    x = lab.load(mixed[0])["0.weight"]
    errors = view.comparison.scheme_errors.loc["0.weight"]
    assert errors["<b>coarse"] == pytest.approx(balanced(x, (16 * x).round() / 16), rel=1e-4)
    view.set(bits=3)
    assert [trace["name"] for trace in view.spec["data"][1:3]] == ["&lt;b&gt;coarse", "error"]
    assert_code_gives_the_figure(view, monkeypatch, schemes=schemes)
    assert lab.figures.compare_quantized(compare(*mixed, torch.round)).data[1].name == "round"


def test_what_is_not_compared_is_said():
    original = weights(5)
    kept, lost, reshaped, ambiguous, unscaled = original
    quantized = in_int8({kept: original[kept], reshaped: original[reshaped][:8], "new": torch.ones(2, 2)})
    quantized |= {ambiguous: original[ambiguous].to(torch.float8_e4m3fn), f"{ambiguous}_scale": torch.ones(3)}
    view = lab.explore(original, quantized=quantized | {unscaled: original[unscaled].to(torch.int8)})
    reasons = {
        lost: "the quantised file has no tensor",
        reshaped: "64 × 128 in the original, and 8 × 128",
        ambiguous: "ambiguous",
        unscaled: "int8, with no known scale",
        "new": "the original has no tensor",
    }
    assert view.comparison.not_compared.keys() == reasons.keys()
    assert all(words in view.comparison.not_compared[name] for name, words in reasons.items())
    assert "covers 20%" in view.sentence and "5 tensors not compared" in view.sentence


def test_a_layer_that_does_not_fit_in_memory_is_not_counted(monkeypatch):
    monkeypatch.setattr("precision_lab.core.common.memory.ALWAYS_FITS", 0)
    monkeypatch.setattr("precision_lab.core.common.memory._free_bytes", lambda: 100_000)
    original = weights(1) | {"small": torch.randn(8, 32)}
    result = compare(original, in_int8(original))
    assert "is free" in result.not_compared["blocks.0.up.weight"] and result.coverage == pytest.approx(1 / 33)


def test_a_file_with_nothing_quantised_gets_no_verdict():
    original = weights(2)
    view = lab.explore(original, quantized={name: x.bfloat16() for name, x in original.items()})
    assert "No quantised matrix" in view.sentence and "2 matrices found unquantised" in view.sentence
    exec(view.code, {"original": original, "quantized": original})


def test_weights_that_were_rounded_and_saved_wide_are_measured():
    original = weights(2)
    view = lab.explore(
        original, quantized={name: lab.quantize(x, "mxfp4").values for name, x in original.items()}
    )
    table = view.comparison.table()
    assert table.error.tolist() == pytest.approx(table.mxfp4.tolist()) and view["bits"] == 4


@pytest.mark.parametrize("seed", range(4))
def test_smoothing_is_taken_out_only_where_it_was_put_in(seed):
    torch.manual_seed(seed)
    original = weights(3)
    smoothed, plain, unrelated = original
    rows, columns = 2 ** torch.randn(64, 1), 2 ** torch.randn(128)
    changed = {smoothed: original[smoothed] * rows * columns, unrelated: original[plain]}
    stored = in_int8(original | changed)
    assert compare(original, stored).layers.is_far_off.tolist() == [True, False, True]
    view = lab.explore(original | {"norm": torch.ones(128)}, quantized=stored | {"norm": 1 / columns})
    layers = view.comparison.layers
    assert layers.is_rescaled.tolist() == [True, False, False] and layers.is_far_off.tolist() == [
        False,
        False,
        True,
    ]
    undone = stored[smoothed] * stored[f"{smoothed}_scale"] / rows / columns
    assert layers.error[smoothed] == pytest.approx(balanced(original[smoothed], undone), rel=0.05)
    assert "taken out of 1 layer" in view.cautions.text and "1 layer, marked ×" in view.cautions.text


def test_experts_are_measured_alone_and_along_their_inputs():
    blocks = torch.randint(0, 256, (3, 48, 2, 16), dtype=torch.uint8)
    scales = torch.randint(120, 130, (3, 48, 2), dtype=torch.uint8)
    original = {"experts": convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)}
    view = lab.explore(original, quantized={"experts_blocks": blocks, "experts_scales": scales})
    table = view.comparison.table()
    assert table.index.tolist() == ["experts[0]", "experts[1]", "experts[2]"] and not view.error
    assert not table.error.any() and not table.mxfp4.any() and table.nvfp4.all()


@pytest.mark.parametrize("value", [0.0, math.nan, math.inf, 1e30])
@pytest.mark.parametrize("side", [0, 1])
def test_unusual_values_never_look_lossless(value, side):
    original = weights(2) | {"conv": torch.randn(8, 4, 3, 3), "empty": torch.ones(0, 4)}
    pair = original, {name: x.to(torch.float8_e4m3fn).float() for name, x in original.items()}
    pair[side]["conv"] = torch.full((8, 4, 3, 3), value)
    pair[side]["norm"], pair[1 - side]["norm"] = torch.ones(4), torch.zeros(4)
    view = lab.explore(pair[0], quantized=pair[1])
    if side == 0 and value != 1e30:
        assert "no relative error" in view.comparison.not_compared["conv"] and view.comparison.coverage < 1
    else:
        view.set(of="conv")
        assert view.comparison.layers.is_far_off["conv"]
    assert not view.error


def test_a_large_file_is_measured_in_the_background_and_can_be_stopped(monkeypatch):
    original, measure, may_go = weights(12), FileComparison.measure_next, threading.Event()
    quantized = in_int8(original)

    def held(comparison):
        if threading.current_thread() is not threading.main_thread():
            may_go.wait()
        return measure(comparison)

    monkeypatch.setattr(FileComparison, "measure_next", held)
    monkeypatch.setattr("precision_lab.views.quantized_file.widget.FIRST_VALUES", 3 * 64 * 128)
    view = lab.explore(original, quantized=quantized)
    assert "covers 25%" in view.sentence and "9 matrices not measured yet" in view.sentence
    view.point_clicked(1)
    chosen = view["of"]
    view.stop()
    may_go.set()
    view.wait()
    assert len(view.comparison.waiting) in (8, 9)
    assert_code_gives_the_figure(view, monkeypatch, original=original, quantized=quantized)
    view.go_on()
    view.wait()
    assert "covers 100%" in view.sentence and view["of"] == chosen
    assert [label for label, _ in view.controls["of"].options[1:]] == list(original)


def test_mistakes_are_named(mixed):
    original = weights(1)
    for arguments in {}, {"x": torch.ones(2, 2)}, {"x": original, "inputs": {"a": torch.ones(1)}}:
        with pytest.raises(ValueError, match="goes with the original"):
            lab.explore(**arguments, quantized=mixed[1])
    with pytest.raises(ValueError, match=r"no matrix to compare.*blocks.0.up.weight.*the original has no"):
        lab.explore(original, quantized=mixed[1])
    assert "original is quantised too" in lab.explore(mixed[1], quantized=mixed[0]).cautions.text
    with pytest.raises(ValueError, match="neither a measured layer"):
        compare(*mixed).summary("int3")
    with pytest.raises(ValueError, match="elements of 5 bits"):
        lab.figures.compare_quantized(compare(*mixed), bits=5)


def test_the_command_keeps_a_link_beside_its_config(mixed, tmp_path, monkeypatch):
    link, pages = mixed[1] / "model.safetensors", {}
    link.symlink_to(link.rename(tmp_path / "blob"))
    monkeypatch.setattr(page_server, "serve_pages", lambda given, *_: pages.update(given))
    assert cli.main(["explore", str(mixed[0]), "--quantized", str(link)]) == 0
    assert f"quantized={str(link)!r}" in pages["explore.ipynb"].cells[0].source
