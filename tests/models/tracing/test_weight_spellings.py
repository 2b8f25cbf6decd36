"""A weight in any spelling, and convolutions."""

import itertools
import random

import pytest
import torch
from oracles import plain_ops
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

import precision_lab as lab


def assert_close(ours, theirs, tolerance=1e-5):
    for a, b in zip(ours, theirs, strict=True):
        assert a.shape == b.shape and a.dtype == b.dtype and (a - b).norm() <= tolerance * b.norm()


class Spelled(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.w, self.b, self.product = (
            nn.Parameter(torch.randn(48, 64)),
            nn.Parameter(torch.randn(48)),
            product,
        )

    def forward(self, x):
        return self.product(x, self.w, self.b)


def results(model, x, dy=None):
    x = x.clone().requires_grad_()
    y = model(x)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y) if dy is None else dy
    return y, *torch.autograd.grad(y, (x, *model.parameters()), dy)


SPELLINGS = {
    "@": lambda x, w, b: x @ w.T + b,
    "t": lambda x, w, b: x.matmul(w.t().contiguous()) + b,
    "linalg": lambda x, w, b: torch.linalg.matmul(x, w.mT) + b,
    "keywords": lambda x, w, b: torch.mm(mat2=w.T, input=x.flatten(0, 1)).view(2, 20, 48) + b,
    "weight first": lambda x, w, b: (w @ x.mT).mT + b,
    "rmatmul": lambda x, w, b: w.T.__rmatmul__(x) + b,
    "addmm": lambda x, w, b: torch.addmm(b, x.flatten(0, 1), w.T).view(2, 20, 48),
    "addmm scaled": lambda x, w, b: (
        2 * torch.addmm(b * 2, x.flatten(0, 1), w.T, beta=0.25, alpha=0.5).view(2, 20, 48)
    ),
    "bmm": lambda x, w, b: torch.bmm(x, w.T.expand(2, -1, -1)) + b,
    "baddbmm": lambda x, w, b: torch.baddbmm(b, x, w.T[None].expand(2, -1, -1)),
    "einsum": lambda x, w, b: torch.einsum("btk,nk->btn", x, w) + b,
    "ellipsis": lambda x, w, b: torch.einsum("nk, ...k", [w, x]) + b,
    "heads": lambda x, w, b: torch.einsum("btk,hdk->bthd", x, w.view(4, 12, 64)).flatten(2) + b,
    "three operands": lambda x, w, b: torch.einsum("btk,nk,n->btn", x, w, torch.ones(48)) + b,
    "transposed by einsum": lambda x, w, b: torch.einsum("btk->btk", x) @ torch.einsum("nk->kn", w) + b,
    "tensordot": lambda x, w, b: torch.tensordot(x, w, ([2], [1])) + b,
    "inner": lambda x, w, b: torch.inner(x, w) + b,
    "computed": lambda x, w, b: x @ (w.double().type_as(x) * 2 / 2).T + b,
    "aten": lambda x, w, b: torch.ops.aten.linear.default(x, w, b),
    "broadcast bias": lambda x, w, b: functional.linear(x, w, b[None]),
}


@pytest.mark.parametrize("name", ["fp8_current", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_equals_a_linear_layer(spelling, name):
    model, x = Spelled(functional.linear), torch.randn(2, 20, 64).pow(3)
    with lab.emulate(model, name):
        expected = results(model, x)
    model.product = SPELLINGS[spelling]
    with lab.emulate(model, {"w": name}) as run:
        assert_close(results(model, x), expected)
    assert (
        run.coverage == 1 and set(run.table().layer) == {"w"} and run.flops().flops.sum() == 2 * 40 * 48 * 64
    )


@pytest.mark.parametrize("seed", range(150))
def test_a_random_einsum_under_fp32_equals_torchs(seed):
    pick = random.Random(seed)
    sizes = {letter: pick.choice([1, 2, 3, 4]) for letter in "abcde"}
    x_labels, w_labels = (pick.sample("abcde", pick.randint(low, 4)) for low in (1, 2))
    both = sorted({*x_labels, *w_labels})
    kept = [
        label for label in both if pick.random() < (0.4 if label in x_labels and label in w_labels else 0.95)
    ]
    order = pick.choice([1, -1])
    equation = (
        ",".join(["".join(x_labels), "".join(w_labels)][::order])
        + "->"
        + "".join(pick.sample(kept, len(kept)))
    )
    model = nn.ModuleDict({"anchor": nn.Linear(1, 1, bias=False)})
    model.w = nn.Parameter(torch.randn([sizes[label] for label in w_labels]))
    model.forward = lambda x: torch.einsum(equation, *[x, model.w][::order]) * model.anchor(torch.ones(1))[0]
    x = torch.randn([1 if pick.random() < 0.1 else sizes[label] for label in x_labels])
    expected = results(model, x)
    with lab.emulate(model, "fp32"):
        for ours, theirs in zip(results(model, x), expected, strict=True):
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_vectors_out_and_autocast():
    model, x = Spelled(None), torch.randn(64)
    expected = lab.quantize(model.w, "fp8").values @ lab.quantize(x, "fp8").values
    for product in (
        lambda x, w, _: w @ x,
        lambda x, w, _: x @ w.T,
        lambda x, w, _: torch.mv(w, x),
        lambda x, w, _: torch.matmul(x[None], w.T, out=torch.empty(0))[0],
    ):
        model.product = product
        with lab.emulate(model, "fp8_current"), torch.no_grad():
            assert_close([model(x)], [expected])
    model.product = SPELLINGS["addmm"]
    with lab.emulate(model, "mxfp8") as run, torch.autocast("cpu"):
        assert model(torch.randn(2, 20, 64)).dtype == torch.bfloat16 and run.coverage == 1


@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_a_reparametrised_weight_keeps_its_modules_name(wrap):
    model, x = nn.Sequential(wrap(nn.Linear(64, 32, bias=False))).eval(), torch.randn(8, 64)
    expected = lab.quantize(x, "fp8").values @ lab.quantize(model[0].weight, "fp8").values.T
    with lab.emulate(model, {"0": "fp8_current"}) as run:
        assert_close([model(x)], [expected])
    assert run.table().layer.tolist() == ["0", "0"]


def test_activations_that_begin_as_parameters_are_not_weights():
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.query = nn.Embedding(9, 32), nn.Linear(32, 32)
            self.latents, self.places = nn.Parameter(torch.randn(4, 32)), nn.Parameter(torch.randn(1, 5, 32))

        def forward(self, ids):
            x, state = self.words(ids) + self.places, self.places.new_zeros(1, 5, 32)
            state += self.words.weight[ids]
            return (self.query(self.latents) @ x.mT) @ state @ self.words.weight.T

    model = Attending()
    with lab.emulate(model, "mxfp8") as run:
        model(torch.randint(9, (1, 5)))
    assert set(run.table().layer) == {"query", "words"} and run.uncovered == [("", "matmul")]


def test_concatenated_and_stacked_weights():
    model, x = nn.ModuleDict({name: nn.Linear(32, 32) for name in "qk"}), torch.randn(2, 4, 32)
    model.forward = lambda x, join: x @ join([model.q.weight, model.k.weight]).mT
    with lab.emulate(model, {"q": "mxfp4", "k": "mxfp8"}) as run:
        model(x, torch.stack)
        with pytest.raises(ValueError, match="q, k are multiplied as one matrix"):
            model(x, torch.cat)
    errors = run.table().groupby("layer").rel_error.max()
    assert errors["k"] < 0.05 < errors["q"]
    with lab.emulate(model, {"q": "mxfp4", "k": "mxfp4"}) as run:
        model(x, torch.cat)
    assert run.coverage == 1
    model.forward = lambda x: x @ torch.cat([model.q.weight, model.k.weight]).T
    with pytest.raises(ValueError, match="one matrix"), lab.emulate(model, {"q": "mxfp4"}):
        model(x)
    assert lab.search(model, [x, x], ["mxfp4"], 1, loss_fn=lambda y, _: y.sum()).plan == dict.fromkeys(
        "qk", "mxfp4"
    )


def by_hand(attention, query, memory):
    """Multi-head attention with 4 heads, from weights and inputs quantised in MXFP4."""

    def project(x, weight, bias):
        return lab.quantize(x, "mxfp4").values @ lab.quantize(weight, "mxfp4").values.T + bias

    parts = zip(
        (query, memory, memory),
        attention.in_proj_weight.chunk(3),
        attention.in_proj_bias.chunk(3),
        strict=True,
    )
    q, k, v = (project(*part).unflatten(-1, (4, 16)).transpose(1, 2) for part in parts)
    mixed = ((q @ k.mT / 4).softmax(-1) @ v).transpose(1, 2).flatten(2)
    return project(mixed, attention.out_proj.weight, attention.out_proj.bias)


@pytest.mark.parametrize(("training", "weights", "cross"), list(itertools.product([False, True], repeat=3)))
def test_multi_head_attention(training, weights, cross):
    attention, query = nn.MultiheadAttention(64, 4, batch_first=True).train(training), torch.randn(2, 5, 64)
    memory = torch.randn(2, 7, 64) if cross else query
    with lab.emulate(attention, "mxfp4") as run, torch.set_grad_enabled(training):
        got = attention(query, memory, memory, need_weights=weights)[0]
    assert_close([got], [by_hand(attention, query, memory)])
    packed = ["in_proj_weight.0", "in_proj_weight.1-2"] if cross else ["in_proj_weight"]
    assert list(run.table().layer.unique()) == [*packed, "out_proj"]
    lab.emulate(attention, dict.fromkeys(packed, "fp8"))
    with (
        pytest.raises(ValueError, match="Name the whole"),
        lab.emulate(attention, {"*": "bf16", "in_proj_weight.1": "fp8"}),
    ):
        attention(query, memory, memory)
    keys = memory.shape[1]
    assert run.coverage == pytest.approx((5 + keys) * 64 / ((5 + keys) * 64 + 5 * keys))


def test_a_transformer_in_evaluation_does_not_take_its_fused_path():
    model = nn.Transformer(64, 4, 1, 1, 96, dropout=0, batch_first=True)
    x, padding = torch.randn(2, 6, 64), torch.tensor([[False] * 6, [False] * 4 + [True] * 2])
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    with lab.emulate(model, "mxfp4") as run:
        expected = model(x, x, **masks)
        with torch.no_grad():
            assert_close([model.eval()(x, x, **masks)], [expected])
    assert run.table().groupby("step").layer.nunique().tolist() == [11, 11]


def random_convolution(pick):
    axes, groups, transposed = pick.randint(1, 3), pick.choice([1, 1, 2, 4]), pick.random() < 0.3

    def each(*choices):
        return tuple(pick.choice(choices) for _ in range(axes))

    settings = {"stride": each(1, 2, 3), "padding": each(0, 1, 2), "dilation": each(1, 2), "groups": groups}
    if transposed:
        settings["output_padding"] = tuple(pick.randrange(step) for step in settings["stride"])
    elif pick.random() < 0.3:
        settings |= {"stride": 1, "padding": pick.choice(["same", "valid"])}
    else:
        settings["padding_mode"] = pick.choice(["zeros", "reflect"])
    kind = getattr(nn, f"Conv{'Transpose' if transposed else ''}{axes}d")
    layer = kind(4, pick.choice([4, 8]), each(1, 2, 3), bias=pick.random() < 0.7, **settings)
    return layer, torch.randn(*pick.choice([(), (1,), (3,)]), 4, *each(6, 7, 9))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(80))
def test_a_convolution_equals_torchs_on_rounded_operands(seed):
    """A plain cast commutes with unfolding, so torch's own convolution is the oracle."""
    from torch.utils.flop_counter import FlopCounterMode

    layer, x = random_convolution(random.Random(seed))
    product, dy = lab.Product("e5m2", "e5m2"), torch.randn_like(layer(x))
    with lab.emulate(layer, lab.Recipe("e5m2", product, product, product, convolutions=True)) as run:
        got = results(layer, x, dy)
    layer.weight.data, x, dy = (each.detach().to(torch.float8_e5m2).float() for each in (layer.weight, x, dy))
    assert_close(got[:3], results(layer, x, dy)[:3])
    with FlopCounterMode(display=False) as counter:
        layer(x)
    assert run.coverage == 1 and run.flops().flops.sum() == counter.get_total_flops()


def test_a_convolutions_blocks_run_along_the_channels():
    def along_channels(x):
        rows = x.movedim(1, -1)
        values = plain_ops.quantize(
            plain_ops.numpy(rows.flatten(0, 2).contiguous()), "e2m1", (1, 32), "e8m0_floor"
        )[0]
        return torch.from_numpy(values).view(rows.shape).movedim(-1, 1)

    layer, x = nn.Conv2d(128, 6, 3, stride=2, padding=1, groups=2), torch.randn(2, 128, 7, 7).pow(3)
    expected = functional.conv2d(along_channels(x), along_channels(layer.weight), layer.bias, 2, 1, 1, 2)
    with lab.emulate(layer, lab.recipe("mxfp4", convolutions=True)):
        assert_close([layer(x)], [expected])


def test_a_bf16_convolution_equals_autocast():
    layer, x, dy = nn.Conv2d(8, 8, 3, padding=1), torch.randn(2, 8, 6, 6), torch.randn(2, 8, 6, 6)
    wide = nn.Conv2d(8, 8, 3, padding=1)
    wide.load_state_dict({name: p.bfloat16() for name, p in layer.state_dict().items()})
    expected = [
        each.bfloat16().float() for each in results(wide, x.bfloat16().float(), dy.bfloat16().float())
    ]
    with lab.emulate(layer, lab.recipe("bf16", convolutions=True)):
        assert_close(results(layer, x, dy), expected, 3e-4)
    with lab.emulate(layer, lab.recipe("fp32", convolutions=True)), torch.autocast("cpu"):
        assert_close([each.float() for each in results(layer, x, dy.bfloat16())], expected, 3e-4)


@pytest.mark.parametrize("kind", ["einsum", "channels last"])
def test_results_lie_as_torchs_do_so_that_dropout_draws_the_same(kind):
    if kind == "einsum":
        layer, x = Spelled(lambda x, w, _: torch.einsum("btk,nk->tnb", x, w)), torch.randn(2, 20, 64)
    else:
        layer, x = nn.Conv2d(4, 4, 3), torch.randn(2, 6, 6, 4).permute(0, 3, 1, 2)
    model, exact = nn.Sequential(layer, nn.Dropout()), lab.recipe("fp32", convolutions=True)
    summary = lab.compare(model, [x], [exact], lambda y, _: y.square().mean()).summary
    assert summary.grad_error["fp32"] < 1e-5 and summary.coverage["fp32"] == 1


def test_convolutions_are_opt_in_and_stored():
    recipe = lab.recipe("mxfp8", convolutions=True)
    assert lab.Recipe.from_json(recipe.to_json()) == recipe != lab.recipe("mxfp8")
    model, x = nn.Sequential(nn.Conv1d(4, 4, 3), nn.Flatten(), nn.Linear(24, 4)), torch.randn(2, 4, 8)
    summary = lab.compare(model, [x], {"off": "mxfp8", "on": recipe}, lambda y, _: y.square().mean()).summary
    assert summary.coverage.to_dict() == {"bf16": 1, "off": 0.25, "on": 1}


@pytest.mark.parametrize("copies", [lambda w, n: w.expand(n, -1, -1), lambda w, n: w.repeat(n, 1, 1)])
def test_a_weight_that_is_copied_for_each_sample_stays_one_layer(copies):
    model = Spelled(lambda x, w, _: torch.bmm(x, copies(w.T, len(x))))
    with lab.emulate(model, "fp8") as run, torch.autocast("cpu"):
        model(torch.randn(3, 5, 64))
    assert list(run.state_dict()["scalers"]) == ["w"]


def test_columns_of_a_weight_are_layers_and_parts_that_never_run_are_refused():
    model, x = Spelled(lambda x, w, _: x[:, :48] @ w[:, :16] + x[:, :48] @ w[:, 16:32]), torch.randn(4, 64)
    with lab.emulate(model, {"*": "bf16", "w.1": "mxfp4"}) as run:
        model(x)
    assert (run.table().groupby("layer").rel_error.max() > 0.05).to_dict() == {"w.0": False, "w.1": True}
    model.product = functional.linear
    with (
        pytest.raises(ValueError, match="Name the whole of 'w'"),
        lab.emulate(model, {"*": "bf16", "w.1": "mxfp4"}),
    ):
        model(x)


def test_a_tied_weight_goes_by_the_head_that_multiplies_it():
    model = nn.ModuleDict({"words": nn.Embedding(32, 32), "head": nn.Linear(32, 32, bias=False)})
    model.head.weight = model.words.weight
    model.forward = lambda ids: functional.linear(model.words(ids), model.head.weight)
    with lab.emulate(model, {"*": "mxfp4", "head": "fp32"}) as run:
        model(torch.arange(4))
    assert run.table().groupby("layer").rel_error.max().to_dict() == {"head": 0}
