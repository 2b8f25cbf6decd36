import copy
import dataclasses
import json

import pytest
import torch
from oracles import plain_ops
from stand_ins.cuda_card import cuda_stand_in
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import precision_lab as lab


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 32))


def outputs_and_gradients(layer, x, dy):
    x = x.clone().requires_grad_()
    y = layer(x)
    return y, *torch.autograd.grad(y, (x, layer.weight), dy)


def assert_close(ours, theirs, tolerance=1e-6):
    for a, b in zip(ours, theirs, strict=True):
        assert (a - b).norm() <= tolerance * b.norm()


@pytest.mark.parametrize(("ours", "theirs"), [("fp8_current", "tensorwise"), ("fp8_rowwise", "rowwise")])
def test_equals_torchao(ours, theirs):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    layer, x, dy = nn.Linear(64, 96), torch.randn(2, 24, 64).pow(3), torch.randn(2, 24, 96).pow(3)
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(theirs), emulate=True)
    expected = outputs_and_gradients(convert_to_float8_training(copy.deepcopy(layer), config=config), x, dy)
    with lab.emulate(layer, ours):
        assert_close(outputs_and_gradients(layer, x, dy), expected)


@pytest.mark.parametrize(
    ("name", "format", "length", "square", "rule"),
    [
        ("fp8_block", "e4m3", 128, 128, "pow2"),
        ("mxfp8", "e4m3", 32, 1, "e8m0_up"),
        ("mxfp4", "e2m1", 32, 1, "e8m0_floor"),
    ],
)
def test_each_product_casts_along_its_own_reduction(name, format, length, square, rule):
    def q(x, height=1):
        return torch.from_numpy(
            plain_ops.quantize(plain_ops.numpy(x.contiguous()), format, (height, length), rule)[0]
        )

    layer, x, dy = nn.Linear(160, 130, False), torch.randn(140, 160).pow(5), torch.randn(140, 130).pow(5)
    w = layer.weight
    expected = q(x) @ q(w, square).T, q(dy) @ q(w.T, square).T, q(dy.T) @ q(x.T).T
    with lab.emulate(layer, name):
        assert_close(outputs_and_gradients(layer, x, dy), expected)


def test_nvfp4s_gradients_are_unbiased_in_dy_and_rotated_in_wgrad():
    layer, x, dy = nn.Linear(32, 32, False), torch.randn(64, 32), torch.randn(64, 32)
    with lab.emulate(layer, "nvfp4"):
        _, dx, dw = (
            torch.stack(each)
            for each in zip(*(outputs_and_gradients(layer, x, dy) for _ in range(300)), strict=True)
        )
    weight = lab.quantize(layer.weight, lab.Scheme("e2m1", (16, 16), "e4m3")).values
    rotated = lab.quantize(x.T, lab.Scheme("e2m1", (1, 16), "e4m3", hadamard=True)).restored
    assert_close((dx.mean(0), dw.mean(0)), (dy @ weight, dy.T @ rotated.T), 0.025)
    assert (dx[0] - dx[1]).norm() > 0.1 * dx[0].norm()


def test_bf16_equals_autocast():
    layer, x, dy = nn.Linear(64, 32), torch.randn(8, 64), torch.randn(8, 32)
    with torch.autocast("cpu"):
        expected = outputs_and_gradients(layer, x, dy.bfloat16())
        with lab.emulate(layer, "mxfp8"):
            assert layer(x).dtype == torch.bfloat16
    with lab.emulate(layer, "bf16"):
        assert_close(outputs_and_gradients(layer, x, dy), expected, 1e-3)


def test_hardware_promotes_only_the_backward_products():
    layer, x, dy = nn.Linear(512, 512, False), torch.rand(8, 512), torch.rand(8, 512)
    with lab.emulate(layer, lab.recipe("fp8_current", hardware="h100")):
        y, dx, _ = outputs_and_gradients(layer, x, dy)
    assert torch.equal(y, lab.gemm(x, layer.weight.T, inputs="fp8", hardware="h100").values)
    split = lab.gemm(dy, layer.weight, inputs=(lab.Scheme("e5m2"), "fp8"), hardware="h100", promote_every=128)
    assert torch.equal(dx, split.values)


def test_torchs_kernels_run_all_three_products():
    layer, x, dy = nn.Linear(64, 32), torch.randn(16, 64), torch.randn(16, 32)
    with lab.emulate(layer, "fp8_current"):
        expected = outputs_and_gradients(layer, x, dy)
    with cuda_stand_in() as card, lab.emulate(layer, "fp8_current", backend="torch") as run:
        assert_close(outputs_and_gradients(layer, x, dy), expected)
    assert set(run.table().backend) == {"torch"}
    assert [call.arguments.get("use_fast_accum", False) for call in card.calls] == [True, False, False]


def test_delayed_scales_update_after_each_pass_but_not_without_gradients():
    layer = nn.Linear(4, 4)
    with lab.emulate(layer, "fp8") as run:
        (layer(torch.full((2, 4), 7.0)) * 14).sum().backward()
        with torch.no_grad():
            layer(torch.full((2, 4), 28.0))
        layer(torch.ones(2, 4)).sum().backward()
        layer(torch.ones(2, 4))
    scales = run.table().groupby(["tensor", "product"]).scale.agg(list)
    assert scales["x", "fprop"] == [1, 7 / 448, 7 / 448, 28 / 448]
    assert scales["x", "wgrad"] == [1, 7 / 448] and scales["dy", "wgrad"] == [1, 14 / 57344]


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_a_resumed_run_equals_an_uninterrupted_one(name):
    def train(model, run, steps):
        for step in steps:
            with run:
                for micro_batch in batches[step]:
                    model(micro_batch).square().mean().backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
            model.zero_grad()

    model, batches = mlp(), torch.randn(6, 2, 16, 64) * torch.rand(6, 2, 1, 1)
    whole = lab.emulate(model, name, seed=3)
    train(model, whole, range(3))
    twin, state = copy.deepcopy(model), json.loads(json.dumps(whole.state_dict()))
    resumed = lab.emulate(twin, name)
    resumed.load_state_dict(state)
    train(model, whole, range(3, 6))
    train(twin, resumed, range(3, 6))
    assert all(map(torch.equal, model.parameters(), twin.parameters())) and state["version"] == 1
    if name == "fp8":
        with pytest.raises(ValueError, match="this run does not"):
            lab.emulate(twin, "mxfp8").load_state_dict(state)


class Tied(nn.Module):
    """Uses one layer twice and a bare F.linear, optionally under checkpointing."""

    def __init__(self):
        super().__init__()
        self.body, self.weight2, self.reentrant = (
            nn.Sequential(nn.Linear(32, 32), nn.Tanh()),
            nn.Parameter(torch.randn(32, 32) / 6),
            None,
        )

    def block(self, x):
        return self.body(functional.linear(self.body(x), self.weight2).tanh())

    def forward(self, x):
        return (
            self.block(x)
            if self.reentrant is None
            else checkpoint(self.block, x, use_reentrant=self.reentrant)
        )


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(name, reentrant):
    def gradients(reentrant):
        model.reentrant = reentrant
        model.zero_grad()
        with lab.emulate(model, name) as run:
            losses = [
                model(x).square().sum() for x in batches
            ]  # three forward passes wait for their backward
            for loss in losses:
                loss.backward()
        return [p.grad for p in model.parameters()], run.table()

    model, batches = Tied(), [(torch.randn(16, 32) * size).requires_grad_() for size in (1, 9, 3)]
    (plain, table), (recomputed, same_table) = gradients(None), gradients(reentrant)
    assert_close(recomputed, plain)
    assert set(table.layer) == {"body.0", "weight2"} and table.equals(same_table)


def test_the_model_is_left_as_it_was_even_after_an_exception():
    def snapshot():
        return [
            {k: copy.copy(v) for k, v in vars(m).items() if "hook" in k} for m in model.modules()
        ], functional.linear

    model, x = mlp(), torch.randn(4, 64)
    before, expected = snapshot(), model(x)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"), lab.emulate(model, "nvfp4"):
        assert not torch.equal(model(x), expected)
        model(x[:, :5])
    assert snapshot() == before and torch.equal(model(x), expected)


def test_plans_other_models_and_what_is_not_covered():
    model, teacher, x = nn.Sequential(mlp(), nn.Linear(32, 8), nn.Conv1d(4, 2, 1)), mlp(), torch.randn(4, 64)
    expected = teacher(x)
    with lab.emulate(model, {"0.2": "mxfp4", "0": "fp8_current"}) as run:
        model(x)
        assert torch.equal(teacher(x), expected)
        with pytest.raises(RuntimeError, match="already"), lab.emulate(model[0], "bf16"):
            pass
    errors = run.table().groupby("layer").rel_error.max()
    assert errors["0.0"] < 0.03 < errors["0.2"] and run.uncovered == [("1", "linear"), ("2", "conv1d")]
    with pytest.raises(ValueError, match=r"'head\*' matches no module"):
        lab.emulate(model, {"head*": "fp8"})


def test_the_input_cast_policy():
    class Echo(nn.Module):
        def forward(self, x, positions):
            return x, positions

    model, x = Echo(), torch.tensor([257.0])
    with lab.emulate(model, lab.recipe("bf16", cast_inputs=True, keep=["positions"])):
        assert model(x, positions=x) == (256, 257)


def test_captures_have_a_budget_and_a_run_holds_no_other_tensor():
    model, x = mlp(), torch.randn(500, 64)
    with lab.emulate(model, "fp8", capture=["2"]) as run:
        model(x).sum().backward()
    assert {key: tuple(kept.shape) for key, kept in run.captured.items()} == {
        ("2", "x"): (500, 96),
        ("2", "weight"): (32, 96),
        ("2", "dy"): (500, 32),
    }
    assert "tensor(" not in repr(run.entries.read())
    with (
        pytest.raises(MemoryError, match="capture_mb"),
        lab.emulate(model, "fp8", capture=["*"], capture_mb=0.1),
    ):
        model(x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_computed_weight_is_emulated_when_it_is_recomputed(reentrant):
    class Transposing(Tied):
        def block(self, x):
            return functional.linear(x, self.weight2.T).tanh()

    model, x, gradients = Transposing(), torch.randn(16, 32, requires_grad=True), []
    for mode in None, reentrant:
        model.reentrant = mode
        model.zero_grad()
        with lab.emulate(model, "mxfp4"):
            model(x).square().sum().backward()
        gradients.append(model.weight2.grad)
    assert torch.equal(*gradients)


def test_a_copy_made_meanwhile_is_a_plain_model():
    model, x = mlp(), torch.randn(4, 64)
    with lab.emulate(model, "mxfp4"):
        got = copy.deepcopy(model)(x)
    assert torch.equal(got, model(x))
