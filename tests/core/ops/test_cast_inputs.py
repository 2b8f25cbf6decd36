import collections
import dataclasses
import math

import pytest
import torch

import precision_lab as lab

Rope = collections.namedtuple("Rope", "cos sin")


@dataclasses.dataclass(frozen=True, slots=True)
class Image:
    pixels: torch.Tensor
    grid: torch.Tensor


@pytest.fixture
def call():
    kwargs = {
        "rope": Rope(torch.rand(4), torch.rand(4).double()),
        "images": [Image(torch.rand(2, 3), torch.tensor([257, 1001]))],
        "mask": torch.ones(2, dtype=torch.bool),
        "label": "text",
    }
    return (torch.randn(3),), kwargs


def test_every_float_is_cast_as_fsdp_does(call):
    from torch.distributed.utils import _apply_to_tensors

    (args, kwargs), leaves = lab.cast_inputs(call, "bf16")
    _, expected = _apply_to_tensors(lambda x: x.bfloat16() if x.is_floating_point() else x, call)
    assert type(kwargs["rope"]) is Rope and type(kwargs["images"][0]) is Image and kwargs["label"] == "text"
    torch.testing.assert_close(kwargs["rope"], expected["rope"], rtol=0, atol=0)
    torch.testing.assert_close(kwargs["images"][0].pixels, expected["images"][0].pixels, rtol=0, atol=0)
    assert kwargs["images"][0].grid is call[1]["images"][0].grid and kwargs["mask"] is call[1]["mask"]
    assert call[1]["images"][0].pixels.dtype == torch.float32
    change = args[0].double() - call[0][0]
    assert leaves[0][:6] == ("0.0", (3,), torch.device("cpu"), torch.float32, torch.bfloat16, "cast")
    assert (leaves[0].rel_error, leaves[0].max_error) == pytest.approx(
        (float(change.norm() / call[0][0].norm()), float(change.abs().max()))
    )


def test_none_casts_nothing(call):
    result = lab.cast_inputs(call, None)
    assert result.tree[0][0] is call[0][0]
    assert set(result.table().action) == {"unchanged", "not a float"}


@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        ("rope", ["1.rope.cos", "1.rope.sin"]),
        (["1.rope.sin", "pix*"], ["1.rope.sin", "1.images.0.pixels"]),
        (["0"], ["0.0"]),
        (["*.images.*"], ["1.images.0.pixels"]),
    ],
)
def test_keep(call, keep, kept):
    assert [leaf.path for leaf in lab.cast_inputs(call, "fp16", keep).leaves if leaf.action == "kept"] == kept


def test_a_path_that_matches_nothing_is_an_error(call):
    with pytest.raises(ValueError, match=r"ropes.*1\.rope\.cos"):
        lab.cast_inputs(call, "bf16", keep=["ropes"])


def test_hugging_face_objects_keep_their_type_and_the_originals_their_values():
    transformers = pytest.importorskip("transformers")
    from transformers.modeling_outputs import BaseModelOutput

    data = {"last_hidden_state": torch.rand(2)}
    for batch in transformers.BatchFeature(data), transformers.BatchEncoding(data), BaseModelOutput(**data):
        tree = lab.cast_inputs(batch, "bf16").tree
        assert type(tree) is type(batch)
        assert tree.last_hidden_state.dtype == tree["last_hidden_state"].dtype == torch.bfloat16
        assert batch.last_hidden_state.dtype == batch["last_hidden_state"].dtype == torch.float32


def test_keys_keep_their_identity():
    key = torch.nn.Identity()
    assert list(lab.cast_inputs({key: torch.ones(1)}, "bf16").tree) == [key]


def test_gradients_flow():
    x = torch.randn(3, requires_grad=True)
    lab.cast_inputs({"x": [x * 2]}, "bf16").tree["x"][0].sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_overflow_is_explicit_and_reported():
    mask = torch.tensor([0, -math.inf, torch.finfo().min])
    assert lab.cast_inputs(mask[:2], "fp16").leaves[0].rel_error == 0
    assert lab.cast_inputs(mask, "fp16").leaves[0].rel_error == math.inf
    assert lab.cast_inputs(mask[:2], "e5m2").leaves[0].max_error == math.inf
    assert lab.cast_inputs(torch.ones(2).double() * 1e-200, "bf16").leaves[0].rel_error == 1
    assert lab.cast_inputs(mask, "e5m2").tree.float().tolist() == [0, -57344, -57344]


def test_names_stay_text_in_html():
    html = lab.cast_inputs({"<script>": torch.ones(1)}, "bf16")._repr_html_()
    assert "<script>" not in html and "&lt;script&gt;" in html
