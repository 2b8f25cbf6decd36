"""An export gives each layer the recipe's quantizers, and an import reads them back.

The layers, recipes and autocast are Transformer Engine's own. Only a layer's product is replaced, by a note
of the quantizers that it would have used.
"""

from dataclasses import replace
from itertools import product

import pytest
import torch
from stand_ins import te_on_cpu
from stand_ins.te_linear_kernels import pretend_a_card
from stand_ins.te_on_cpu import quantization, te
from tools.export.export_checks import FLAT_WEIGHTS, HOSTILE, WIDE, Conv1D, delayed, network, run
from transformer_engine.common import recipe as recipes

import precision_lab as lab
from precision_lab.tools.export.export import export
from precision_lab.tools.export.importing import import_recipe

STATE = quantization.FP8GlobalStateManager
PRESETS = {
    "fp8": recipes.DelayedScaling,
    "fp8_current": recipes.Float8CurrentScaling,
    "fp8_block": recipes.Float8BlockScaling,
    "mxfp8": recipes.MXFP8BlockScaling,
    "nvfp4": recipes.NVFP4BlockScaling,
}
te_on_cpu.strict(recipes.QParams)


@pytest.fixture(autouse=True)
def card(monkeypatch):
    def forward(self, x):
        self.init_fp8_metadata()
        self.depth = STATE.quantization_state.autocast_depth
        return torch.nn.functional.linear(x, self.weight, self.bias if self.use_bias else None)

    pretend_a_card(monkeypatch)
    monkeypatch.setattr(te.Linear, "forward", forward)


def step(plan, model, **options):
    names = run(export(plan, "te"))
    model = names["prepare"](model)
    with names["autocast"](**options):
        return model, model(torch.ones(32, 32))


def cast_of(q, recipe, columnwise):
    format = {"kFloat8E4M3": "e4m3", "kFloat8E5M2": "e5m2", "kFloat4E2M1": "e2m1"}[q.dtype.name]
    if isinstance(q, te.Float8Quantizer):
        return lab.Delayed(format, recipe.amax_history_len, recipe.amax_compute_algo, recipe.margin)
    if isinstance(q, te.MXFP8Quantizer):
        return lab.Scheme(format, (32, 32) if q.with_2d_quantization else (1, 32), "e8m0_up")
    if isinstance(q, te.NVFP4Quantizer):
        rounding = "stochastic" if q.stochastic_rounding else "nearest_even"
        block = (16, 16) if q.with_2d_quantization else (1, 16)
        options = {
            "row_scaled": q.row_scaled_nvfp4,
            "four_over_six": q.nvfp4_4over6_err_mode.lower() if q.nvfp4_use_4over6 else None,
            "scale_max": q.nvfp4_e4m3_max or None,
        }
        scale = q.scale_dtype.name.removeprefix("kFloat8").lower()
        return lab.Scheme(format, block, scale, rounding, q.with_rht and columnwise, **options)
    block = {0: None, 1: (1, 128), 2: (128, 128)}[getattr(q, "block_scaling_dim", 0)]
    return lab.Scheme(format, block, "pow2" if q.force_pow_2_scales else "fp32", amax_epsilon=q.amax_epsilon)


def casts_of(layer):
    """The six casts, from the layer's own quantizers."""
    (x, weight, _), (dy, _) = layer.quantizers["scaling_fwd"], layer.quantizers["scaling_bwd"]
    operands = (x, False), (weight, False), (dy, False), (weight, True), (dy, True), (x, True)
    return [cast_of(q, layer.fp8_meta["recipe"], columnwise) for q, columnwise in operands]


def casts(recipe):
    return [cast for _, _, cast in lab.recipe(recipe).casts()]


def made_of(x, weight, dy, split=(True, True, True)):
    pairs = (x, weight), (dy, weight), (dy, x)
    return lab.Recipe("own", *(lab.Product(*pair, "fp32", s) for pair, s in zip(pairs, split, strict=True)))


POW2, BLOCK = lab.Scheme("e4m3", scale="pow2"), lab.Scheme("e4m3", (1, 128))
CUSTOM = [
    delayed(history=16, algo="most_recent", margin=2),
    made_of(POW2, POW2, POW2, (True, False, True)),
    made_of("fp8", POW2, lab.Scheme("e5m2")),
    made_of(BLOCK, BLOCK, lab.Scheme("e5m2", (128, 128))),
    made_of("mxfp8", lab.Scheme("e4m3", (32, 32), "e8m0_up"), lab.Scheme("e5m2", (1, 32), "e8m0_up")),
    made_of("nvfp4", "nvfp4", "nvfp4"),
    FLAT_WEIGHTS,
]


@pytest.mark.parametrize("recipe", [*map(lab.recipe, PRESETS), *CUSTOM], ids=lambda recipe: recipe.name)
def test_a_layer_gets_the_recipes_quantizers(recipe):
    layer, _ = step(recipe, torch.nn.Linear(32, 32))
    used = layer.fp8_meta["recipe"]
    assert casts_of(layer) == casts(recipe) == casts(import_recipe(used))
    if hasattr(used, "fp8_gemm_fprop"):
        for name in "fprop", "dgrad", "wgrad":
            assert (
                getattr(used, f"fp8_gemm_{name}").use_split_accumulator
                == getattr(recipe, name).split_accumulator
            )


def test_an_unquantised_backward_pass():
    recipe = lab.recipe("mxfp8", dgrad=WIDE, wgrad=WIDE)
    used = step(recipe, torch.nn.Linear(32, 32))[0].fp8_meta["recipe"]
    assert used.backward_override == "high_precision" and casts(import_recipe(used)) == casts(recipe)


def test_a_plan_reaches_each_layer_and_keeps_the_parameters():
    model, group = network(), object()
    before, parameters = model(torch.ones(32, 32)), list(model.parameters())
    plan = {"block": "fp8", "*.2": "mxfp8", "block.2": "nvfp4", "head": "bf16"}
    model, y = step(plan, model, group=group)
    assert [casts_of(model.block[i]) for i in (0, 2)] == [casts("fp8"), casts("nvfp4")]
    assert type(model.stem) is type(model.head) is torch.nn.Linear
    assert model.block[0].fp8_meta["fp8_group"] is group and model.block[2].fp8_meta["fp8_group"] is None
    assert model.block[0].depth == 1  # under a nested autocast, each layer would update all of dy's scales
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert torch.equal(y, y.bfloat16().float()) and 0 < (y - before).norm() < 2**-6 * before.norm()


def test_only_delayed_scaling_has_a_reduction_group():
    assert [name for name in PRESETS if "amax_reduction_group" in export(name, "te")] == ["fp8"]


def test_hostile_names_and_conv1d():
    model = torch.nn.Sequential()
    for name in HOSTILE:
        model.add_module(name, Conv1D(32, 32))
    before = model(torch.ones(32, 32))
    plan = {name: lab.recipe(("nvfp4", "fp8_block")[i % 2], name=name) for i, name in enumerate(HOSTILE)}
    model, y = step(plan | {HOSTILE[1]: replace(lab.recipe("fp8"), name=HOSTILE[1])}, model)
    assert casts_of(model[1]) == casts("fp8") and (y - before).norm() < 1e-6 * before.norm()
    assert all(
        casts_of(layer) == casts(plan[name]) for name, layer in model.named_children() if name != HOSTILE[1]
    )


def test_a_searched_plan_is_compact():
    parts = [*(f"self_attn.{p}_proj" for p in "qkvo"), *(f"mlp.{p}_proj" for p in ("gate", "up", "down"))]
    picks = iter(torch.randint(4, (210,)).tolist())
    options = "nvfp4", "mxfp8", "fp8_current", "bf16"
    plan = {f"model.layers.{i}.{part}": options[next(picks)] for i in range(30) for part in parts}
    text = export(plan, "te")
    assert run(text)["PLAN"] == plan and text.count("model.layers") <= 28


@pytest.mark.parametrize("name", PRESETS)
def test_defaults_import_as_presets(name):
    assert import_recipe(PRESETS[name]()) == lab.recipe(name)
    assert import_recipe(type("Subclass", (PRESETS[name],), {})()) == lab.recipe(name)
    assert import_recipe(run(export(name, "te"))["RECIPES"][name]) == lab.recipe(name)


def test_every_nvfp4_recipe_imports_as_its_quantizers_or_is_refused_by_both():
    scopes = "none", "weights", "activations", "all"
    options = {
        "nvfp4_4over6": scopes,
        "nvfp4_4over6_e4m3_use_256": scopes,
        "nvfp4_4over6_err_mode": ("MAE", "MSE"),
        "fp8_format": (recipes.Format.E4M3, recipes.Format.UE5M3),
        "row_scaled_activation": (False, True),
        "disable_rht": (False, True),
    }
    outcomes = set()
    for values in product(*options.values()):
        source = recipes.NVFP4BlockScaling(**dict(zip(options, values, strict=True)))
        try:
            with te.autocast(recipe=source):
                (layer := te.Linear(32, 32, device="cpu"))(torch.ones(32, 32))
        except ValueError:
            with pytest.raises(lab.Unsupported, match=r"nvfp4_4over6=.* needs"):
                import_recipe(source)
            outcomes.add("refused")
        else:
            assert casts(import_recipe(source)) == casts_of(layer)
            outcomes.add("imported")
    assert outcomes == {"refused", "imported"}


def test_import_reads_what_a_layer_reads():
    source = recipes.Float8CurrentScaling()
    source.use_power_2_scales = True  # too late to reach the QParams
    assert import_recipe(source) == lab.recipe("fp8_current")
    source.fp8_quant_fwd_weight = recipes.QParams(amax_epsilon=1e-4)
    assert [cast.amax_epsilon for cast in casts(import_recipe(source))] == [0, 1e-4, 0, 1e-4, 0, 0]


@pytest.mark.parametrize(
    ("kind", "setting", "value"),
    [
        (recipes.DelayedScaling, "amax_compute_algo", max),
        (recipes.DelayedScaling, "scaling_factor_compute_algo", max),
        (recipes.DelayedScaling, "fp8_mha", True),
        (recipes.CustomRecipe, "qfactory", max),
    ],
)
def test_import_refuses_by_name(kind, setting, value):
    with pytest.raises(lab.Unsupported, match=setting):
        import_recipe(kind(**{setting: value}))
