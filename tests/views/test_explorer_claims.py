"""What the explorer says is true of the whole tensor, and survives the experiment."""

import re

import numpy as np
import pytest
import torch
from safetensors.torch import save

import precision_lab as lab


def figures_in(text):
    return [float(each.replace(",", "")) / 100 for each in re.findall(r"([\d.,]+)%", text)]


def test_the_first_screen_ranks_eight_bits_ahead_of_four():
    view = lab.explore().tensor
    order = [re.sub("<.*?>|▸", "", label).strip() for label in view.spec["layout"]["yaxis3"]["ticktext"]]
    assert order[-2:] == ["nvfp4", "mxfp4"]
    assert "at 8 bits all tie" in view.sentence and "nvfp4 wins" in view.sentence


def test_a_winner_is_named_with_its_reason():
    x = lab.samples.synthetic("normal", (64, 256))
    x[0] *= 1e7
    sentence = lab.explore(x).tensor.sentence
    assert "fp8_rowwise, fp8_block and mxfp8 tie, and fp8 loses more to flushing" in sentence


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(5000, 768), (3_000_001,), (9, 300_001), (40, 30, 1999)])
def test_a_large_tensor_is_measured_and_indexed_whole(shape):
    x = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    place = len(x.view(-1)) * 5 // 8
    x.view(-1)[place] = 1000
    view = lab.explore(x).tensor
    view.set(recipe="e4m3")
    error = ((x.clamp(max=448).to(torch.float8_e4m3fn).double() - x).norm() / x.double().norm()).item()
    assert figures_in(view.sentence)[2] == pytest.approx(error, rel=0.005)
    assert sum(view.spec["data"][0]["y"]) == x.count_nonzero()
    assert view.spec["layout"]["yaxis2"]["range"] == [x.numel() // shape[-1], 0]
    view.heatmap_clicked(*divmod(place, shape[-1]))
    index = list(map(int, np.unravel_index(place, shape)))
    assert view.note.text.startswith(f"The value at {index} is clipped")


def test_one_overflow_is_counted():
    x = torch.ones(1000, 1000)
    x[3, 4] = 1e5
    view = lab.explore(x).tensor
    view.set(recipe="fp16")
    assert view.sentence.startswith("fp16 turns 1 value into infinity")


def test_delayed_scaling_names_the_cause_by_its_error_on_the_whole_tensor():
    view, x = lab.explore().delayed, lab.samples.llm()["mlp_activation"].double()
    view.set(load=False)
    top = x.abs().max()
    clipping = ((64 * x).clamp(-top, top) - 64 * x).norm() / (64 * x).norm()
    assert "mostly from clipping" in view.sentence.partition(", and")[0]
    assert figures_in(view.sentence)[0] == pytest.approx(clipping.item(), rel=0.002)
    view.set(load=True, record_amax=True, tensor="mlp_weight")
    load, after, *_ = view.sentence.split(". ")
    assert "The load itself" in load and "clipping" in load and "rounding" in after


def test_the_chosen_tensor_follows_the_user_through_the_tabs():
    explorer = lab.explore({f"w{n}": torch.randn(4, 32 + n % 3) for n in range(600)})
    assert explorer.tensor.picker.find.placeholder == "Search 600 tensors"
    explorer.tensor.set(find="w590")
    explorer.tabs.selected_index = 1
    assert (explorer.gemm["a"], explorer.gemm["b"]) == ("w590", "w593") and "tensors['w590']" in explorer.code
    explorer.gemm.set(a="w1")
    for tab in 3, 2, 0:
        explorer.tabs.selected_index = tab
        assert tab == 3 or "tensors['w1']" in explorer.code
    assert explorer.tensor.picker.facts.text.startswith("4 × 33, float32")


def test_operands_that_are_cut_say_so():
    view = lab.explore().gemm
    view.start()
    assert view["b"] == "mlp_weight" and "cut" not in view.note.text
    view.set(b="attention_input")
    assert "1,536 values and B's 576" in view.note.text and "plab-warning" in view.note.value


def upload(explorer, name, content):
    """Plays the browser's part."""
    widget, requests = explorer.opener.upload, []
    widget.send = requests.append
    widget._handle_custom_msg({"upload": 1, "name": name, "size": len(content)}, [])
    for request in requests:
        widget._handle_custom_msg({"upload": 1}, [memoryview(content[request["start"] : request["stop"]])])


def test_files_open_refuse_and_give_way(tmp_path):
    explorer = lab.explore({"mine": torch.ones(2)})
    opener = explorer.opener
    (tmp_path / "<b>.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    opener.path.value = str(tmp_path / "<b>.pt")
    assert "Git LFS" in opener.status.value and "<b>" not in opener.status.value
    opener.path.value = str(tmp_path / "absent.pt")
    assert opener.status.text == f"No such file or directory: {tmp_path / 'absent.pt'}."
    for content in b"", b"not a tensor file":
        upload(explorer, "notes.txt", content)
        assert "notes.txt" in opener.status.text and explorer.tensor["tensor"] == "mine"
    upload(explorer, "../a.safetensors", save({"sent": torch.full((2,), 3.0)}))
    code = explorer.code.partition("print")[0]
    assert repr(opener.path.value) in code
    upload(explorer, "a.safetensors", save({"sent": torch.full((2,), 5.0)}))
    exec(code, names := {})
    assert (names["q"].stats.amax, explorer.tensor.quantized.stats.amax) == (3, 5)
    for label, tensor in ("Samples", "mlp_activation"), ("Your tensors", "mine"):
        opener.back[label].click()
        assert (explorer.tensor["tensor"], opener.path.value) == (tensor, "")
    assert lab.explore(files=False).opener is None


def test_an_upload_beyond_the_disk_is_refused_at_once():
    opener = lab.explore(torch.ones(2)).opener
    opener.upload._handle_custom_msg({"upload": 1, "name": "vast.pt", "size": 10**18}, [])
    assert "MB free" in opener.status.text
