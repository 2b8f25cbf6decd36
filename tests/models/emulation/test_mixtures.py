import json

import pytest
import torch
from builders import moe
from torch import nn
from torch.nn import functional

import precision_lab as lab

COUNTS = [37, 0, 70, 5]  # no multiple of a block, and one expert with no tokens


def assert_close(ours, theirs, tolerance=1e-5):
    for a, b in zip(ours, theirs, strict=True):
        assert (a - b).norm() <= tolerance * b.norm()


class OneLinearEach(nn.Module):
    def __init__(self, stack):
        super().__init__()
        self.up = nn.ModuleList(nn.Linear(*reversed(matrix.shape), bias=False) for matrix in stack)
        for layer, matrix in zip(self.up, stack, strict=True):
            layer.weight = nn.Parameter(matrix.detach().clone())

    def forward(self, x, counts):
        return torch.cat([layer(part) for layer, part in zip(self.up, x.split(counts), strict=True)])


def last_step(model, plan, x, dy, steps=3):
    """y, dx and each expert's dW, with the run."""
    with lab.emulate(model, plan) as run:
        for step in range(steps):
            rows = (x * (1 + step)).requires_grad_()
            y = model(rows, COUNTS)
            dx, *dw = torch.autograd.grad(y, (rows, *model.parameters()), dy)
    return [*y.split(COUNTS), *dx.split(COUNTS), *(dw[0] if len(dw) == 1 else dw)], run


@pytest.mark.slow
@pytest.mark.parametrize("spelling", moe.SPELLINGS)
@pytest.mark.parametrize("name", ["bf16", "fp8", "fp8_current", "fp8_rowwise", "fp8_block", "mxfp8", "nvfp4"])
def test_a_stack_equals_one_linear_for_each_expert(name, spelling):
    model, x, dy = moe.Stack(spelling), torch.randn(112, 64).pow(3), torch.randn(112, 96).pow(3)
    got, run = last_step(model, name, x, dy)
    expected, reference = last_step(OneLinearEach(model.up), name, x, dy)
    assert_close(got, expected, 3e-4 if name == "bf16" else 1e-5)
    ours, theirs = (
        each.table().set_index(["step", "layer", "product", "tensor"]).sort_index()
        for each in (run, reference)
    )
    assert ours.index.equals(theirs.index) and ours.scale.equals(theirs.scale) and run.coverage == 1
    assert ours.groupby("layer").tokens.max().to_dict() == {"up.0": 37, "up.2": 70, "up.3": 5}


def test_grouped_mxfp8_equals_torchaos_emulation():
    from torchao.prototype.moe_training import _to_mxfp8_then_scaled_grouped_mm
    from torchao.quantization.quantize_.common import KernelPreference

    counts = [64, 32, 96, 32]  # torchao needs whole blocks in each group
    model = moe.Stack("grouped_mm", inputs=128, outputs=128).bfloat16()
    x, dy = (torch.randn(224, 128).pow(3).bfloat16().requires_grad_() for _ in range(2))
    offsets = torch.tensor(counts).cumsum(0).int()
    theirs = _to_mxfp8_then_scaled_grouped_mm(
        x, model.up.mT, offsets, kernel_preference=KernelPreference.EMULATED
    )
    with lab.emulate(model, "mxfp8"):
        ours = model(x, counts)
    results = [(y, *torch.autograd.grad(y, (x, model.up), dy)) for y in (ours, theirs, model(x, counts))]
    got, expected, plain = (
        [*y.float().split(counts), *dx.float().split(counts), *dw.float()] for y, dx, dw in results
    )
    assert_close(got, expected, 3e-4)  # a few sums round the other way in bf16
    assert all((a - b).norm() > 0.01 * b.norm() for a, b in zip(got, plain, strict=True))


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: torch.einsum("tk,enk->etn", x, w),
        lambda x, w: x @ w.mT,
        lambda x, w: torch.bmm(x.expand(4, -1, -1), w.mT),
        lambda x, w: (x[None, None] @ w.mT[None])[0],
        lambda x, w: torch.einsum("tk,ken->etn", x, w.permute(2, 0, 1)),
        lambda x, w: functional.grouped_mm(x.repeat(4, 1, 1), w.mT),
    ],
)
def test_experts_that_all_take_every_token(product, monkeypatch):
    monkeypatch.setitem(moe.SPELLINGS, "dense", lambda x, w, _: product(x, w))
    model, x = moe.Stack("dense"), torch.randn(8, 64)
    with lab.emulate(model, "fp8_current") as run:
        got = model(x, None)
    assert_close(got, [lab.quantize(x, "fp8").values @ lab.quantize(w, "fp8").values.T for w in model.up])
    assert list(run.table().layer.unique()) == [f"up.{e}" for e in range(4)]


def test_no_scale_crosses_experts_that_are_summed_over(monkeypatch):
    monkeypatch.setitem(moe.SPELLINGS, "summed", lambda x, w, _: torch.einsum("tek,enk->tn", x, w))
    model, x = moe.Stack("summed"), torch.randn(8, 4, 64) * 10.0 ** torch.linspace(2, -2, 4)[:, None]
    with lab.emulate(model, "fp8_current"):
        got = model(x, None)
    pairs = zip(x.unbind(1), model.up, strict=True)
    assert_close(
        [got], [sum(lab.quantize(a, "fp8").values @ lab.quantize(w, "fp8").values.T for a, w in pairs)]
    )


@pytest.mark.parametrize("counts", [[0, 0, 0, 0], [3, 0, 0, 2]])
def test_empty_groups_and_rows_after_the_last_group(counts):
    model, x = moe.Stack("grouped_mm"), torch.randn(8, 64, requires_grad=True)
    with lab.emulate(model, {"up": "nvfp4"}) as run:
        y = model(x, counts)
        y.sum().backward()
    used = sum(counts)
    assert not y[used:].any() and not x.grad[used:].any() and not model.up.grad[1:3].any()
    assert y[:used].any(1).all() and len(run.table()) == 6 * sum(map(bool, counts))


def step(model, plan, batch, steps=1):
    with lab.emulate(model, plan) as run:
        for _ in range(steps):
            model.zero_grad()
            output = model(**batch)
            output.loss.backward()
    return [output.logits, *(p.grad for p in model.parameters() if p.grad is not None)], run


@pytest.mark.slow
@pytest.mark.parametrize("family", moe.FAMILIES)
@pytest.mark.parametrize("name", ["fp8", "mxfp8", "fp8_block"])
def test_transformers_implementations_agree(family, name):
    """Outside the experts nothing is rounded, so that a last-bit difference cannot grow."""
    plan, batch = {"*.layers.1.*.experts": name}, moe.batch()
    expected, run = step(moe.small(family), plan, batch, 2)
    plain = moe.small(family)(**batch).logits
    assert (expected[0] - plain).norm() > 1e-3 * plain.norm()
    tokens = run.table().groupby("layer").tokens.max()
    assert tokens.sum() == 2 * 2 * 24 and all(".experts." in layer for layer in tokens.index)
    for implementation in "eager", "batched_mm":
        got, other = step(moe.small(family, implementation), plan, batch, 2)
        assert_close(got, expected, 5e-4)  # one value that rounds the other way costs about 1e-4
        assert other.table().groupby("layer").tokens.max().equals(tokens) and other.coverage == run.coverage


@pytest.mark.parametrize("family", moe.FAMILIES)
def test_every_weight_is_covered_and_every_name_is_valid_in_a_plan(family):
    from torch.utils.flop_counter import FlopCounterMode

    model, batch = moe.small(family, "eager"), moe.batch()
    model.set_attn_implementation("eager")
    _, run = step(model, "nvfp4", batch)
    with FlopCounterMode(display=False) as counter:
        model(**batch)
    counted = {str(op): flops for op, flops in counter.get_flop_counts()["Global"].items()}
    assert run.flops().flops.sum() == sum(counted.values())
    assert run.coverage == pytest.approx(1 - counted["aten.bmm"] / sum(counted.values()))
    assert {op for _, op in run.uncovered} == {"matmul"}
    _, again = step(model, dict.fromkeys(run.table().layer, "nvfp4"), batch)
    assert again.table().equals(run.table())


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["grouped_mm", "eager", "batched_mm"])
@pytest.mark.parametrize(
    ("glob", "is_named"),
    [
        ("model.layers.1.mlp.experts", lambda projection, expert: True),
        ("model.layers.1.mlp.experts.down_proj", lambda projection, expert: projection == "down_proj"),
        ("model.layers.1.mlp.experts.3", lambda projection, expert: expert == "3"),
        ("*.1.mlp.experts.down_proj.3", lambda *name: name == ("down_proj", "3")),
    ],
)
def test_a_plan_names_experts(glob, is_named, implementation):
    _, run = step(moe.small("mixtral", implementation), {"*": "bf16", glob: "mxfp4"}, moe.batch(64))
    errors = run.table().groupby("layer").rel_error.max()
    prefix = "model.layers.1.mlp.experts."
    named = [name for name in errors.index if name.startswith(prefix) and is_named(*name.split(".")[-2:])]
    assert named and list(errors.index[errors > 0.05]) == named


@pytest.mark.parametrize("spelling", ["grouped_mm", "slices", "gathered"])
def test_experts_outside_the_plan_run_as_they_are_and_an_idle_one_is_no_error(spelling):
    model, x, dy = moe.Stack(spelling), torch.randn(112, 64), torch.randn(112, 96)
    plain, _ = last_step(model, "fp32", x, dy)
    got, run = last_step(model, {"up.2": "mxfp4"}, x, dy)
    changed = [(a - b).norm() > 1e-5 * b.norm() for a, b in zip(got, plain, strict=True)]
    assert changed == [False, False, True, False] * 3 and run.coverage == 70 / 112
    assert last_step(model, {"up.1": "mxfp4"}, x, dy)[1].coverage == 0
    with pytest.raises(ValueError, match="matches no module"):
        lab.emulate(model, {"up.4": "mxfp4"})


def test_an_idle_expert_in_a_module_list_is_no_error():
    class Picky(OneLinearEach):
        def forward(self, x):
            return self.up[0](x)

    model = Picky(torch.randn(2, 8, 8))
    with lab.emulate(model, {"up.1": "mxfp4"}) as run:
        model(torch.ones(8))
    assert run.coverage == 0


def test_compare_sees_the_experts():
    model = moe.small("qwen3_moe")
    comparison = lab.compare(
        model, [moe.batch(4), moe.batch(32, 1)], {"e": {"*.experts": "nvfp4"}, "fp8": "fp8"}
    )
    row = comparison.summary.loc["e"]
    assert row.kl > 10 * comparison.summary.kl["bf16"] and row.grad_cosine < 0.999
    assert 0.1 < row.coverage < comparison.summary.coverage["fp8"] < 1
    assert "coverage" in repr(comparison) and "scaled_dot_product_attention" in repr(comparison)
    # An expert that first gets tokens in the second batch is scaled too.
    assert (comparison.tensors.loc["fp8"].scale != 1).all()
    expert = "model.layers.0.mlp.experts.down_proj.2"
    assert comparison.layers.loc["e", expert].grad_error > 0.05
    seen = comparison.runs["e"].table().query("step == 0").layer.iloc[0]
    stack, _, number = seen.rpartition(".")
    assert torch.equal(comparison.capture(seen)["weight"], model.get_parameter(stack)[int(number)])


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_experts_and_a_resumed_run(reentrant):
    model, batch = moe.small("gpt_oss").train(), moe.batch()
    for name in "fp8", "nvfp4":
        model.gradient_checkpointing_disable()
        expected, _ = step(model, name, batch, 3)
        _, first = step(model, name, batch, 2)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        run = lab.emulate(model, name)
        run.load_state_dict(json.loads(json.dumps(first.state_dict())))
        model.zero_grad()
        with run:
            output = model(**batch)
        output.loss.backward()
        assert_close([output.logits, *(p.grad for p in model.parameters())], expected)


@pytest.mark.parametrize("in_place", [False, True])
def test_gathered_weights_that_then_differ_are_listed_and_stay_right(in_place, monkeypatch):
    def dropped(x, w, _):
        torch.manual_seed(1)
        copies = functional.dropout(w[torch.tensor([0, 0, 1])], inplace=in_place)
        return (copies @ x[..., None])[..., 0] + x @ w[2].T

    monkeypatch.setitem(moe.SPELLINGS, "dropped", dropped)
    model, x = moe.Stack("dropped"), torch.randn(3, 64)
    with lab.emulate(model, "fp32") as run:
        got = model(x, None)
    assert_close([got], [model(x, None)])
    assert run.coverage == 0.5


def test_an_expert_that_is_called_with_no_rows_is_no_error():
    model = OneLinearEach(torch.randn(4, 96, 64))
    with lab.emulate(model, {"up.1": "mxfp4"}) as run:
        model(torch.randn(112, 64), COUNTS)
    assert run.table().empty


def test_an_expert_cannot_be_singled_out_of_a_flattened_stack(monkeypatch):
    monkeypatch.setitem(moe.SPELLINGS, "flat", lambda x, w, _: x @ w.flatten(0, 1).T)
    model = moe.Stack("flat")
    with (
        pytest.raises(ValueError, match="Name the whole of 'up'"),
        lab.emulate(model, {"*": "fp8", "*.2": "bf16"}),
    ):
        model(torch.ones(64), None)
