"""Users' functions as quantisers and transforms, from one tensor to a search."""

import io
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import precision_lab as lab


def rows_of_fifteen(matrix):
    scale = matrix.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 7
    return (matrix / scale).round() * scale


def like_mxfp4(matrix):
    return lab.quantize(matrix, "mxfp4").values


def smooth(left, right):
    factor = (left.abs().amax(0).clamp(min=1e-5) / right.abs().amax(0).clamp(min=1e-5)).sqrt()
    return left / factor, right * factor


def with_feedback(matrix, state):
    wanted = matrix + state.get("lost", 0)
    stored = rows_of_fifteen(wanted)
    state["lost"] = (wanted - stored).mean()
    state["calls"] = state.get("calls", 0) + 1
    return stored + 0.01 * state["calls"]


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 32))


def seeded(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def step(model, plan, x, call=None):
    model.zero_grad()
    x = x.clone().requires_grad_()
    with lab.emulate(model, plan) as run:
        y = (call or model)(x)
        y.square().sum().backward()
    return run, [y, x.grad, *(p.grad for p in model.parameters())]


@pytest.mark.parametrize("x", [seeded(3, 5, 40), seeded(40, 7).T, seeded(9).bfloat16(), torch.tensor(2.5)])
def test_a_function_gets_a_matrix_and_is_measured(x):
    x = x * 3
    q = lab.quantize(x, lambda matrix: matrix.view(-1).round().clamp(-4, 4).view(len(matrix), -1))
    exact, wanted = x.double(), x.double().round().clamp(-4, 4)
    assert torch.equal(q.values.double(), wanted)
    assert q.stats.rel_error == pytest.approx(((wanted - exact).norm() / exact.norm()).item(), rel=1e-5)
    assert q.stats.flushed_fraction == (wanted == 0).double().mean()
    assert q.stats.clipped_fraction == (exact.abs() > wanted.abs().max()).double().mean()
    assert q.explain(0).value == wanted.flatten()[0] and "<lambda>" in repr(q)


def test_special_values_are_counted_as_for_a_scheme():
    x = torch.tensor([[1.0, math.nan, math.inf, 1e6, 1e-9]])
    ours, theirs = lab.quantize(x, lambda m: m.half()).stats, lab.quantize(x, "fp16").stats
    for name in "nonfinite_count", "overflow_fraction", "flushed_fraction", "rel_error":
        assert getattr(ours, name) == getattr(theirs, name)
    assert lab.quantize(torch.empty(0, 4), rows_of_fifteen).stats.count == 0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m: m.T, r"shape \(4, 8\), and returned \(8, 4\)"),
        (lambda m: m.round_(), "changed its input"),
        (lambda m: (m.data.zero_(), m)[1], "changed its input"),
        (lambda m: (m.numpy().fill(1), m)[1], "changed its input"),
        (lambda m: m.to(torch.int8), "scaled back"),
        (lambda m: lab.quantize(m, "fp8"), "Return its .restored"),
        (lambda m: None, "not NoneType"),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_wrong_function_is_named_and_loses_nothing(function, message, mode):
    with mode():
        x = seeded(4, 8)
        with pytest.raises((TypeError, ValueError), match=message):
            lab.quantize(x, function)
        assert torch.equal(x, seeded(4, 8))


def test_both_operands_have_their_reduction_last():
    a, b = seeded(6, 64), seeded(64, 5, seed=1)
    g = lab.gemm(a, b, inputs=rows_of_fifteen)
    torch.testing.assert_close(g.values, rows_of_fifteen(a) @ rows_of_fifteen(b.T).T)
    assert g.stats.input_error > 0.05
    for settings in {"hardware": "b200"}, {"backend": "torch"}, {"backend": "te"}:
        with pytest.raises(lab.Unsupported, match="function rows_of_fifteen"):
            lab.gemm(a, b, inputs=(rows_of_fifteen, "nvfp4"), **settings)


def test_a_function_that_repeats_a_preset_trains_as_it_does():
    model, x = mlp(), seeded(64, 64)
    (ours, got), (theirs, wanted) = step(model, like_mxfp4, x), step(model, "mxfp4", x)
    assert all(map(torch.equal, got, wanted)) and ours.coverage == 1
    assert ours.table().rel_error.tolist() == pytest.approx(theirs.table().rel_error.tolist(), rel=1e-5)


def test_a_function_computes_in_float32_under_autocast():
    identity = torch.eye(64)
    with torch.autocast("cpu"):
        assert lab.quantize(seeded(4, 64), lambda m: m @ identity).stats.rel_error == 0


def test_smoothing_cancels_and_helps():
    a, b = seeded(32, 64), seeded(64, 16, seed=1)
    a[:, 3] *= 100
    b[3] /= 100
    plain, smoothed = (lab.gemm(a, b, inputs=rows_of_fifteen, transform=each) for each in (None, smooth))
    left, right = map(rows_of_fifteen, smooth(a, b.T))
    torch.testing.assert_close(smoothed.values, left @ right.T)
    assert smoothed.stats.rel_error < plain.stats.rel_error / 3


def test_a_transform_may_lengthen_the_reduction():
    def split_in_two(left, right):
        return torch.cat([left / 2, left / 2], -1), torch.cat([right, right], -1)

    a, b = seeded(2, 8, 32), seeded(32, 4)
    torch.testing.assert_close(lab.gemm(a, b, inputs="fp32", transform=split_in_two).values, a @ b)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda a, b: (a * 1.01, b), "changes the product by 1%"),
        (lambda a, b: (a.flip(-1), b), "changes the product"),
        (lambda a, b: (a / 0, b * 0), "NaN or infinity"),
        (lambda a, b: (a, b.T), "Keep their rows"),
        (lambda a, b: a, "as a pair"),
        (lambda a, b: (a.mul_(2), b / 2), "changed its input"),
        (3, "must be a function"),
    ],
)
def test_a_wrong_transform_is_refused(transform, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lab.gemm(seeded(8, 32), seeded(32, 4), transform=transform)


def test_each_product_of_a_layer_has_its_own_transform():
    layer, x = nn.Linear(64, 32, bias=False), seeded(48, 64)
    product = lab.Product("fp8", "fp8", transform=smooth)

    def multiplied(left, right):
        left, right = (lab.quantize(each, "fp8").values for each in smooth(left, right))
        return left @ right.T

    _, (y, dx, dw) = step(layer, lab.Recipe("smoothed", product, product, product), x)
    weight, dy = layer.weight.detach(), 2 * y.detach()
    for got, operands in (y, (x, weight)), (dx, (dy, weight.T)), (dw, (dy.T, x.T)):
        torch.testing.assert_close(got, multiplied(*operands))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_sees_the_state_that_its_forward_pass_saw(reentrant):
    model, x = mlp(), seeded(16, 64)
    plain, wanted = step(model, with_feedback, x)
    run, got = step(model, with_feedback, x, partial(checkpoint, model, use_reentrant=reentrant))
    assert all(map(torch.equal, got, wanted))
    assert [state["calls"] for state in run.function_states.values()] == [1] * 12
    assert run.function_states.keys() == plain.function_states.keys()


def test_a_run_resumes_with_its_functions_state():
    model, x, file = mlp(), seeded(16, 64), io.BytesIO()
    with lab.emulate(model, with_feedback) as run:
        first = model(x)
        torch.save(run.state_dict(), file)
        second = model(x)
    with lab.emulate(model, with_feedback) as run:
        run.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert torch.equal(model(x), second) and not torch.equal(first, second)


@pytest.mark.parametrize(
    "forward", ["nvfp4", lab.Scheme("e2m1", (1, 16), rounding="stochastic"), lab.Delayed()]
)
def test_a_dequantised_backward_is_the_gradient_of_what_fprop_multiplied(forward):
    layer, x, wide = nn.Linear(64, 64, bias=False), seeded(64, 64), lab.Product("fp32", "fp32")
    recipe = lab.Recipe("through", lab.Product(forward, forward), wide, wide, dequantized_backward=True)
    x.requires_grad_()
    with lab.emulate(layer, recipe):
        y = layer(x)
        y.backward(torch.eye(64))
    # With dy the identity, the gradients are the two operands themselves.
    torch.testing.assert_close(layer.weight.grad @ x.grad.T, y)
    assert not torch.equal(layer.weight.grad, x)


@pytest.mark.slow
def test_compare_and_search_take_functions():
    model, batches = mlp(), [(seeded(32, 64, seed=n), seeded(32, 32, seed=9)) for n in range(3)]

    def loss_fn(output, batch):
        return (output - batch[1]).square().mean()

    smoothed = lab.recipe(
        "mxfp4", name="smoothed", fprop=lab.Product(with_feedback, "mxfp4", transform=smooth)
    )
    c = lab.compare(model, batches, [like_mxfp4, "mxfp4", smoothed], loss_fn)
    assert c.summary.output_error["like_mxfp4"] == c.summary.output_error["mxfp4"]
    shares = c.causes.set_index(["recipe", "layer"])
    assert shares.loc["like_mxfp4"].to_numpy() == pytest.approx(shares.loc["mxfp4"].to_numpy(), rel=1e-4)
    assert 0.2 < shares.weight["smoothed"].sum() < 0.8
    with pytest.warns(lab.Notice, match="like_mxfp4 is taken to cost 8 bits"):
        lab.search(model, batches, like_mxfp4, 0.5, loss_fn=loss_fn)
    sized = lab.Custom(like_mxfp4, bits=4.25)
    ours, theirs = (lab.search(model, batches, [each], 0.5, loss_fn=loss_fn) for each in (sized, "mxfp4"))
    assert ours.points.time.tolist() == theirs.points.time.tolist()


def test_a_file_keeps_a_functions_name_and_no_code(tmp_path):
    named = lab.Custom(lambda m: m.round(), name="whole", bits=8)
    plan = {"*": lab.recipe("fp32", fprop=lab.Product(rows_of_fifteen, named, transform=smooth))}
    path = lab.save_plan(plan, tmp_path / "plan.json")
    assert "amax" not in path.read_text()
    assert lab.load_plan(path, [rows_of_fifteen, named, smooth]) == plan
    with pytest.raises(ValueError, match="uses the function 'whole'"):
        lab.load_plan(path, {"rows_of_fifteen": rows_of_fifteen, "smooth": smooth})
    twins = {str(n): partial(torch.round, decimals=n) for n in range(2)}
    for unsaved, message in (
        (lambda m: m, "<lambda> has none"),
        (twins, "different functions are named round"),
    ):
        with pytest.raises(ValueError, match=message):
            lab.save_plan(unsaved, path)
    assert lab.load_plan(path, [rows_of_fifteen, named, smooth]) == plan


@pytest.mark.parametrize("target", ["te", "torchao", "megatron", "torch"])
def test_an_export_refuses_a_function_by_name(target):
    smoothed = lab.recipe("mxfp8", fprop=lab.Product("mxfp8", "mxfp8", transform=smooth))
    for plan, name in (rows_of_fifteen, "rows_of_fifteen"), (smoothed, "smooth"):
        with pytest.raises(lab.Unsupported, match=f"your function {name}"):
            lab.export(plan, target)


@pytest.mark.parametrize("depth", [400, 100_000])
def test_a_deeply_nested_plan_is_refused(depth, tmp_path):
    nested = "[" * depth + "]" * depth
    (path := tmp_path / "plan.json").write_text(f'{{"version": 1, "recipe": {nested}}}')
    for read in partial(lab.load_plan, path), partial(lab.Recipe.from_json, path.read_text()):
        with pytest.raises(ValueError, match=r"too deeply|holds no Recipe"):
            read()


def test_a_function_is_told_its_layer_unless_it_has_bound_that_name():
    seen = set()

    def asking(matrix, layer):
        seen.add(layer)
        return matrix.round()

    model, bound = mlp(), lambda matrix, layer=7, state=1: matrix * (layer - 6) * state
    assert len(lab.compare(model, [seeded(8, 64)], [asking, bound], gradients=False).causes) == 6
    assert seen == {"0", "2"}
    lab.quantize(seeded(4), asking)
    assert None in seen


def test_a_quantiser_may_reuse_its_buffer():
    buffer = torch.empty(32, 32)
    a, b = torch.randn(2, 32, 32)
    values = lab.gemm(a, b, inputs=lambda x: buffer.copy_(x.bfloat16())).values
    torch.testing.assert_close(values, a.bfloat16().float() @ b.bfloat16().float())
