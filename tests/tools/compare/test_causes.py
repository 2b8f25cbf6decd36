import pandas as pd
import pytest
import torch
from builders import moe
from plotly.graph_objects import Figure
from torch import nn
from torch.nn import functional

import precision_lab as lab


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(functional.gelu(self.up(x)))


def cross_entropy(output, batch):
    return functional.cross_entropy(output, batch[1])


def network():
    """Block 1 is loud, so its errors matter most, though every tensor is quantised equally well."""
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block(), Block(), nn.Linear(32, 32), nn.Linear(32, 10))
    model[1].down.weight.data *= 12
    model[1].up.weight.data[:, :2] *= 20
    return model, [(torch.randn(256, 32), torch.randint(10, (256,))) for _ in range(2)]


def compared(recipes, **settings):
    return lab.compare(*network(), recipes, cross_entropy, **settings)


@pytest.fixture(scope="module")
def comparison():
    return compared(["fp32", "fp8", "nvfp4"])


def test_shares_predict_what_each_layer_does_alone(comparison):
    causes = comparison.causes.query("recipe == 'nvfp4'").set_index("layer")
    alone = compared({f"only {layer}": {layer: "nvfp4"} for layer in causes.index}).summary[1:]
    assert causes.share.tolist() == pytest.approx((alone.kl / alone.kl.sum()).tolist(), rel=0.3, abs=0.01)
    squares = alone.grad_error**2
    assert causes.gradient_share.tolist() == pytest.approx(
        (squares / squares.sum()).tolist(), rel=0.5, abs=0.04
    )
    assert causes.share.is_monotonic_decreasing and (causes.x + causes.weight).tolist() == pytest.approx(
        causes.share.tolist()
    )


@pytest.mark.parametrize("tensor", ["x", "weight", "dy"])
def test_a_layers_share_is_split_among_its_tensors(tensor):
    x, weight, dy = ("mxfp4" if each == tensor else "fp32" for each in ("x", "weight", "dy"))
    recipe = lab.Recipe("one", lab.Product(x, weight), lab.Product(dy, weight), lab.Product(dy, x))
    totals = compared([recipe]).causes.query("recipe == 'one'").drop(columns=["recipe", "layer"]).sum()
    assert totals[f"gradient_{tensor}"] == pytest.approx(1, abs=1e-4)
    assert totals["share" if tensor == "dy" else tensor] == pytest.approx(float(tensor != "dy"), abs=1e-4)


def test_the_headline_survives_the_experiment(comparison):
    top = comparison.top_cause("nvfp4")
    before, after = compared(["nvfp4", {"*": "nvfp4", top: "fp32"}]).summary.kl[1:]
    assert top.startswith("1.") and comparison.headline("nvfp4") == (
        f"{top} causes about {1 - after / before:.0%} of nvfp4's gap; "
        f"keeping it in fp32 takes the KL from {before:.3g} to {after:.3g}."
    )
    assert "little of" in comparison.headline("nvfp4", ["2.up"]) and "in fp32" in comparison.headline("bf16")


def test_nothing_is_called_worst_when_nothing_is_lost(comparison):
    assert (
        comparison.top_cause("fp32") is None and not comparison.causes.query("recipe == 'fp32'").share.any()
    )
    view = lab.explore(comparison)
    view.set(recipe="fp32")
    assert view.sentence == "No layer changes the outputs under fp32."
    view.set(metric="clipped_fraction")
    assert view.sentence == "Under fp32, the share clipped is 0% for every cast."


def test_a_layer_that_overflows_is_the_cause():
    model, batches = network()
    model[3].weight.data *= 1e6
    model[4].weight.data /= 1e6
    comparison = lab.compare(model, batches, [{"3": "fp16", "0": "mxfp4"}], cross_entropy)
    assert comparison.headline("plan").startswith("3 overflows under plan; keeping it in fp32")


def test_a_layer_is_kept_wide_whatever_glob_names_it():
    stack = "model.layers.1.mlp.experts.down_proj"
    plan = {"*": "mxfp8", "model.layers.1.mlp.experts.3.down_proj": "nvfp4", f"{stack}.?": "mxfp4"}
    comparison = lab.compare(moe.small("mixtral"), [moe.batch(64)], [plan], gradients=False)
    assert comparison.keep_wide("plan", stack).kl < comparison.summary.kl["plan"]
    with lab.emulate(model := moe.small("mixtral"), comparison.plan_keeping_wide("plan", stack)) as run:
        model(**moe.batch(64))
    errors = run.table().groupby("layer").rel_error.max()
    assert errors.filter(like=stack).max() < 0.004 < errors.drop(errors.filter(like=stack).index).min()


def by_fused_optimiser(model, batch):
    cross_entropy(model(batch[0]), batch).backward()
    torch.optim.AdamW(model.parameters(), fused=True).step()


@pytest.mark.parametrize(
    "change",
    [by_fused_optimiser, lambda model, _: model[3].weight.data.mul_(2), lambda model, _: model.eval()],
)
def test_a_model_that_has_changed_is_not_measured_again(change):
    model, batches = network()
    comparison = lab.compare(model, batches, ["nvfp4"], cross_entropy)
    change(model, batches[0])
    with pytest.raises(RuntimeError, match="Measure it again"):
        comparison.headline("nvfp4")


def test_keeping_a_layer_wide_only_removes_rounding():
    model, batches = network()
    model[4].bias.data += 1000  # bf16 has steps of 4 there
    comparison = lab.compare(model, batches, ["fp8"], cross_entropy, gradients=False)
    assert comparison.keep_wide("fp8", "4").kl < comparison.summary.kl["fp8"] < comparison.summary.kl["bf16"]
    assert str(comparison).startswith("bf16 itself harms") and "× bf16" not in str(comparison)
    assert lab.explore(comparison).sentence.startswith("bf16 itself harms")


def test_the_view_selects_layers_and_measures_them(comparison):
    view = lab.explore(comparison)
    assert view.sentence == comparison.headline("nvfp4") and Figure(view.spec).data[0].type == "heatmap"
    view.heatmap_clicked(2, 4)
    assert view.selected == [comparison.top_cause("nvfp4"), "4"] and "estimated" in view.sentence
    view.keep_wide()
    kl = compared([{"*": "nvfp4"} | dict.fromkeys(view.selected, "fp32")]).summary.kl["plan"]
    assert view.sentence.startswith("These 2 layers cause") and view.sentence.endswith(f"to {kl:.3g}.")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nvfp4", "fp8", "fp8_block", "plan", "custom"])
def test_a_cell_opens_under_its_own_cast(name, monkeypatch):
    monkeypatch.setattr(Figure, "show", Figure.to_json)
    odd = lab.Scheme(lab.Format(3, 2), (2, 8), "pow2")
    custom = lab.Recipe("custom", *[lab.Product(odd, "fp8")] * 3)
    model, batches = network()
    recipes = ["nvfp4", "fp8", "fp8_block", {"*": "mxfp4", "0": "bf16"}, custom]
    comparison = lab.compare(model.bfloat16(), batches[:1], recipes, cross_entropy)
    view = lab.explore(comparison)
    view.set(metric="rel_error", recipe="bf16")
    view.heatmap_clicked(2, 3)
    view.set(recipe=name)
    cells = comparison.tensors.loc[name, "1.down"].rel_error
    for tensor, product in ("dy", "dgrad"), ("weight", "fprop"), ("x", "fprop"):
        view.explorer.tensor.set(tensor=tensor)
        tolerance = 0.02 if (name, tensor) == ("nvfp4", "dy") else 1e-5  # other random bits
        assert view.explorer.tensor.quantized.stats.rel_error == pytest.approx(
            cells[product, tensor], rel=tolerance
        )
    view.explorer.gemm.start()
    names = {"comparison": comparison}
    for each in view, view.explorer.tensor, view.explorer.gemm:
        assert not each.error
        exec(each.code, names)
    assert tuple(q.scheme for q in names["g"].inputs) == comparison.runs[name].plan["1.down"].fprop.schemes
    assert torch.equal(names["b"].T, model[1].down.weight[:16].float())
    view.set(metric="share")
    exec(view.code, names)
    assert view.explorer is None and names["plan"]["*"] == comparison.runs[name].plan["4"]


@pytest.mark.slow
@pytest.mark.parametrize("wrap", ["checkpointed", "compiled"])
def test_checkpointing_and_compiling_change_no_cause(wrap):
    model, batches = moe.small("mixtral").train(), [moe.batch(64)]
    expected = lab.compare(model, batches, "mxfp4").causes
    if wrap == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    else:
        model = torch.compile(model, backend=lambda *_: pytest.fail("the baseline ran compiled"))
    pd.testing.assert_frame_equal(lab.compare(model, batches, "mxfp4").causes, expected, rtol=1e-3)


def shares_alone(model, batches, recipe, layers):
    plans = {f"only {layer}": {layer: recipe} for layer in layers}
    kl = lab.compare(model, batches, plans, cross_entropy, gradients=False).summary.kl[list(plans)]
    return (kl / kl.sum()).tolist()


class Frozen(nn.Sequential):
    def forward(self, x):
        with torch.no_grad():
            x = self[0](x)
        return self[2](self[1](x))


class Detached(nn.Sequential):
    def forward(self, x):
        return self[2](self[1](self[0](x).detach()))


class MostlyDetached(nn.Sequential):
    def forward(self, x):
        x = self[0](x)
        return self[2](self[1](x.detach() + x / 100))


@pytest.mark.parametrize("kind", [Frozen, Detached, MostlyDetached])
def test_a_layer_that_no_gradient_reaches_has_its_true_share(kind):
    batches = network()[1]
    model = kind(nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 10))
    model[0].weight.data[:, 0] = 0
    for x, _ in batches:
        x[:, 0] *= 30  # which the first layer ignores, but its scales do not
    causes = lab.compare(model, batches, "mxfp4", cross_entropy).causes.query("recipe == 'mxfp4'")
    assert causes.layer.iloc[0] == "0"
    expected = shares_alone(model, batches, "mxfp4", causes.layer.tolist())
    assert causes.share.tolist() == pytest.approx(expected, abs=0.03)
    assert lab.search(model, batches, ["bf16", "mxfp4"], 0.5, loss_fn=cross_entropy).plan["0"] == "bf16"


@pytest.mark.parametrize("kept", [0.01, 0.1, 0.5])
@pytest.mark.parametrize("outlier", [1, 4, 10])
def test_a_layer_whose_gradient_is_scaled_down_has_its_true_share(kept, outlier):
    class Damped(nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            return self[2](self[1](x.detach() * (1 - kept) + x * kept))

    batches = network()[1]
    model = Damped(nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 10))
    model[0].weight.data[:, 0] = 0
    for x, _ in batches:
        x[:, 0] *= outlier
    causes = lab.compare(model, batches, "mxfp4", cross_entropy).causes.query("recipe == 'mxfp4'")
    expected = shares_alone(model, batches, "mxfp4", causes.layer.tolist())
    assert causes.share.tolist() == pytest.approx(expected, abs=0.04)


def test_a_mostly_detached_layer_has_its_true_share_in_a_deep_model_with_a_router():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.router, self.head = nn.Linear(32, 32), nn.Linear(32, 4), nn.Linear(32, 10)
            self.blocks = nn.ModuleList(nn.Linear(32, 32) for _ in range(24))
            self.shifts = nn.Parameter(torch.randn(4, 32) / 10)

        def forward(self, x):
            x = self.first(x)
            x = x.detach() + x / 100
            for block in self.blocks:
                x = x + block(x) / 8
            weight, chosen = self.router(x).softmax(-1).topk(1)
            return self.head(x + (1 + weight) * self.shifts[chosen[:, 0]])

    batches, model = network()[1], Routed()
    model.first.weight.data[:, 0] = 0
    for x, _ in batches:
        x[:, 0] *= 30
    causes = lab.compare(model, batches, "mxfp4", cross_entropy).causes.query("recipe == 'mxfp4'")
    assert causes.layer.iloc[0] == "first"
    expected = shares_alone(model, batches, "mxfp4", causes.layer.tolist())
    assert causes.share.tolist() == pytest.approx(expected, abs=0.03)


def test_a_routers_share_counts_its_flips():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.head = nn.Linear(32, 4), nn.Linear(32, 10)
            self.shifts = nn.Parameter(torch.randn(4, 32))

        def forward(self, x):
            weight, chosen = self.router(x).softmax(-1).topk(1)
            return self.head(x + (1 + weight) * self.shifts[chosen[:, 0]])

    batches, model = network()[1], Routed()
    causes = lab.compare(model, batches, "mxfp4", cross_entropy).causes.query("recipe == 'mxfp4'")
    assert causes.layer.tolist() == ["router", "head"]
    expected = shares_alone(model, batches, "mxfp4", ["router", "head"])
    assert causes.share.tolist() == pytest.approx(expected, abs=0.03)


@pytest.mark.slow
def test_the_flips_that_earlier_layers_cause_count_too():
    model, batches = moe.small("mixtral"), [moe.batch(256)]
    causes = lab.compare(model, batches, "mxfp8", gradients=False).causes.query("recipe == 'mxfp8'")
    plans = {f"only {layer}": {layer: "mxfp8"} for layer in causes.layer}
    kl = lab.compare(model, batches, plans, gradients=False).summary.kl[list(plans)]
    assert causes.share.tolist() == pytest.approx((kl / kl.sum()).tolist(), abs=0.02)
