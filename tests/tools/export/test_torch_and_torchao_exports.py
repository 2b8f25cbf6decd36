"""The torch and torchao exports compute what `emulate` does, and every target refuses by name."""

import random
from collections import OrderedDict
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from tools.export import export_checks
from tools.export.export_checks import (
    FLAT_WEIGHTS,
    HOSTILE,
    WIDE,
    Conv1D,
    delayed,
    disagreement,
    errors,
    network,
    results,
    run,
)
from torch import nn

import precision_lab as lab
from precision_lab.models.emulation.plan import Plan
from precision_lab.tools.export.export import export
from precision_lab.tools.export.importing import import_recipe

on_a_cpu = export_checks.on_a_cpu
FLOOR = lab.Scheme("e4m3", (1, 32), "e8m0_floor")
FLAGS = [
    "allow_tf32",
    "allow_fp16_accumulation",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_reduced_precision_reduction",
]


@pytest.fixture(autouse=True)
def _restore_flags():
    before = {flag: getattr(torch.backends.cuda.matmul, flag) for flag in FLAGS}
    yield
    for flag, value in before.items():
        setattr(torch.backends.cuda.matmul, flag, value)


AO_RECIPES = [
    *map(lab.recipe, ("fp8_current", "fp8_rowwise", "mxfp8")),
    lab.recipe("fp8_rowwise", wgrad=WIDE),
    lab.recipe("mxfp8", wgrad=WIDE),
    lab.Recipe("floor", *[lab.Product(FLOOR, FLOOR)] * 3),
    lab.recipe("fp8_current", fprop=lab.Product(lab.Scheme("e4m3", (1, -1)), "fp8", split_accumulator=True)),
]


@pytest.mark.parametrize("recipe", AO_RECIPES, ids=lambda recipe: recipe.name)
def test_torchao_computes_and_reads_back_the_recipe(recipe):
    assert disagreement(recipe, "torchao", network()) < 1e-6
    (config,) = run(export(recipe, "torchao"))["RECIPES"].values()
    assert list(import_recipe(config).casts()) == list(recipe.casts())
    if recipe.fprop.left.block != (1, 32):  # the MX config has no choice of accumulator
        assert config.gemm_config_output.use_fast_accum != recipe.fprop.split_accumulator


# A 16-bit sum that lands near a tie can round either way, which moves one value by one step.
@pytest.mark.parametrize(
    ("plan", "target", "tolerance"),
    [
        ("fp32", "torch", 1e-6),
        ("bf16", "torch", 2**-11),
        ("fp16", "torch", 2**-12),
        ({"*": "bf16", "block": "fp16", "block.2": "fp32"}, "torch", 2**-11),
        ({"block.0": "bf16"}, "torch", 2**-11),
        ({"*": "mxfp8", "block": "fp8_rowwise", "*.2": "fp8_current", "head": "bf16"}, "torchao", 2**-11),
        ({"stem": "fp8_rowwise", "block.*": lab.recipe("fp8_rowwise", wgrad=WIDE)}, "torchao", 1e-6),
    ],
)
def test_plans_compute_what_emulate_does(plan, target, tolerance):
    assert disagreement(plan, target, network()) < tolerance


def test_a_quantised_recipe_with_a_dtype_needs_the_model_in_it():
    recipe = replace(lab.recipe("fp8_rowwise"), param_dtype="bf16", output_dtype="bf16")
    assert disagreement(recipe, "torchao", network(bias=False), torch.bfloat16) < 2**-11
    with pytest.raises(TypeError, match="bfloat16 weights"):
        run(export(recipe, "torchao"))["prepare"](network())(torch.ones(32, 32))


def test_conv1d_and_a_lone_layer_are_converted():
    assert disagreement("mxfp8", "torchao", nn.Linear(32, 32)) < 1e-6
    assert disagreement({"0": "bf16"}, "torch", nn.Sequential(Conv1D(32, 32))) < 2**-11
    model, x, dy = Conv1D(32, 64), torch.randn(32, 32), torch.randn(32, 64)
    with lab.emulate(model, "fp8_rowwise"):
        y, dx, dweight, dbias = results(model, x, dy)
    ported = run(export("fp8_rowwise", "torchao"))["prepare"](model)
    assert max(errors(results(ported, x, dy), [y, dx, dweight.T, dbias])) < 1e-6


def test_conversion_keeps_sharing_and_refuses_a_custom_forward():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    prepare, layer = run(export({"0": "mxfp8"}, "torchao"))["prepare"], nn.Linear(32, 32)
    first, second = prepare(nn.Sequential(layer, layer))
    assert first is second is layer and type(layer).__name__ == "MXFP8Linear"
    with pytest.raises(TypeError, match="'0' has a forward of its own"):
        prepare(nn.Sequential(Doubled(32, 32)))


@pytest.mark.parametrize("name", ["fp32", "tf32", "fp16", "bf16"])
def test_flags_and_loss_scaling(name):
    scaler = run(export(name, "torch"))["scaler"]
    assert scaler.is_enabled() == (name == "fp16")
    assert [getattr(torch.backends.cuda.matmul, flag) for flag in FLAGS] == [
        name == "tf32",
        False,
        False,
        False,
    ]


@pytest.mark.parametrize("cast", [False, True])
def test_the_fsdp_policy_casts_only_the_models_own_inputs(cast):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    seen = []

    class Spy(nn.Linear):
        def forward(self, x):
            seen.append((x.dtype, self.weight.dtype))
            return self.inner(x.float()) if hasattr(self, "inner") else x

    model = Spy(4, 4)
    model.inner = Spy(4, 4)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        shard = run(export(lab.recipe("bf16", cast_inputs=cast), "torch"))["shard"]
        shard(model, [model.inner], mesh=dist.init_device_mesh("cpu", (1,)))(torch.ones(4))
    finally:
        dist.destroy_process_group()
    assert seen == [
        (torch.bfloat16 if cast else torch.float32, torch.bfloat16),
        (torch.float32, torch.bfloat16),
    ]


def test_generated_plans_resolve_names_as_emulate_does():
    names = [f"m.{i}.{part}" for i in ("0", "1", "2", "01", "10") for part in ("a", "a.q", "b", *HOSTILE)]
    globs = [*names, "*", "m", "m.1", "m.2", "m.1*", "m.?.a", "*.a.q", "m.*.b", "m.1.*", "m.[01].a", "m.1.a*"]
    for rng in map(random.Random, range(40)):
        plan = {glob: rng.choice(["fp32", "bf16", "fp16"]) for glob in rng.sample(globs, 30)}
        choose, expected = run(export(plan, "torch"))["choose"], Plan(plan, names)
        assert [choose(name) for name in names] == [expected[name] and expected[name].name for name in names]


def test_hostile_names_stay_data():
    model = nn.Sequential(OrderedDict((name, nn.Linear(32, 32)) for name in HOSTILE))
    plan = {name: replace(AO_RECIPES[i % 2], name=name) for i, name in enumerate(HOSTILE)}
    assert run(export(plan, "torchao"))["PLAN"] == {name: name for name in HOSTILE}
    assert disagreement(plan, "torchao", model) < 1e-6


def test_torchao_configs_import():
    from torchao.float8 import Float8LinearConfig
    from torchao.prototype.moe_training.config import MXFP8TrainingOpConfig
    from torchao.prototype.moe_training.nvfp4_training.nvfp4_training import NVFP4TrainingConfig
    from torchao.prototype.mx_formats import ScaleCalculationMode

    named = Float8LinearConfig.from_recipe_name
    assert import_recipe(named("tensorwise")) == lab.recipe("fp8_current")
    assert import_recipe(named("rowwise")) == lab.recipe("fp8_rowwise")
    assert import_recipe(MXFP8TrainingOpConfig()) == lab.recipe("mxfp8")
    mixed = import_recipe(named("rowwise_with_gw_hp"))
    assert (mixed.wgrad, mixed.dgrad.right) == (WIDE, lab.Scheme("e4m3", scale="pow2"))
    with pytest.raises(lab.Unsupported, match="scale_calculation_mode=EVEN"):
        import_recipe(MXFP8TrainingOpConfig(scale_calculation_mode=ScaleCalculationMode.EVEN))
    with pytest.raises(lab.Unsupported, match="Hadamard signs"):
        import_recipe(NVFP4TrainingConfig())
    with pytest.raises(TypeError, match="Cannot import a str"):
        import_recipe("fp8")


SPLIT = replace(lab.recipe("fp8").fprop, split_accumulator=True)
Q = "model.layers.3.self_attn.q_proj"


@pytest.mark.parametrize(
    ("plan", "target", "message"),
    [
        ({"*": "mxfp8", "a.b": "fp8_rowwise"}, "te", "fp8_rowwise for 'a.b': fprop x"),
        ("mxfp4", "te", "fprop x is .e2m1"),
        ("tf32", "te", "fprop x is .tf32"),
        (lab.recipe("fp8", fprop=SPLIT), "te", "fprop split_accumulator"),
        (lab.recipe("fp8_current", accumulate="fp16"), "te", "fprop accumulate"),
        ({"a": "fp8", "b": delayed(history=4)}, "te", "'b': its delayed scaling differs from that of 'a'"),
        (lab.recipe("bf16", cast_inputs=True), "te", "cast_inputs"),
        (lab.recipe("mxfp8", param_dtype="bf16"), "torchao", "output_dtype"),
        ("fp8", "torchao", "delayed"),
        ("fp8_block", "torchao", "1×128"),
        ("nvfp4", "torchao", "Hadamard signs"),
        (lab.recipe("fp8_current", wgrad=lab.Product("bf16", "bf16")), "torchao", "wgrad dy is .bf16"),
        ("mxfp8", "torch", "fprop x"),
        (lab.recipe("fp16", accumulate="fp16"), "torch", "accumulate"),
        (lab.recipe("bf16", cast_inputs=True, keep="rope"), "torch", "keep=.'rope'"),
        ({"*": lab.recipe("bf16", cast_inputs=True), "a": "fp32"}, "torch", "cast_inputs"),
        ({"*": "tf32", "a": "fp32"}, "torch", "fp32 for 'a'"),
        ({"a": "tf32"}, "torch", "allow_tf32"),
        (FLAT_WEIGHTS, "megatron", "fprop weight"),
        ({Q: "nvfp4"}, "megatron", f"'{Q}': it is fused into .*linear_qkv with '.*k_proj'"),
        ({"*": "mxfp8", "*.up_proj": "bf16"}, "megatron", "up_proj.*linear_fc1.*gate_proj"),
        ({"*.mlp": "mxfp8", "model.layers.0.moe": "nvfp4"}, "megatron", "'model.layers.0.moe': only Llama"),
        *(({name: "mxfp8"}, "megatron", "only Llama") for name in HOSTILE[:2]),
        ({"*": "nvfp4", "lm_head": "nvfp4"}, "megatron", "'lm_head': output_layer"),
        ({"*": "fp16", "lm_head": "bf16"}, "megatron", "one dtype"),
    ],
)
def test_refusals_name_the_setting_and_the_layer(plan, target, message):
    with pytest.raises(lab.Unsupported, match=f"^{target} cannot express .*{message}"):
        export(plan, target)


def test_a_model_adds_checks():
    model = nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 32), nn.Linear(32, 48))
    assert "Follower" not in export("fp8", "te", model)  # torch's own modules hide no product
    for plan, target, message in [
        ("mxfp8", "te", "'2': .* multiples of 32.*{'2': 'bf16'}"),
        ({"0": "fp8"}, "te", "'0': it holds no Linear"),
        ("fp8", "megatron", "'1': only Llama"),
        ({"3": "bf16"}, "torch", "matches no module"),
        ("fp8", "jax", "Unknown target"),
    ]:
        with pytest.raises(ValueError, match=message):
            export(plan, target, model)


def test_hardware_is_not_a_setting():
    assert export(lab.recipe("fp8", hardware="h100"), "te") == export("fp8", "te")


@pytest.mark.parametrize(
    ("preset", "capability", "is_refused"),
    [
        ("mxfp8", (9, 0), True),
        ("mxfp8", (10, 0), False),
        ("fp8_rowwise", (8, 6), True),
        ("fp8_rowwise", (8, 9), False),
    ],
)
def test_a_card_without_the_kernels_is_refused_before_anything_is_converted(
    preset, capability, is_refused, monkeypatch
):
    names, model = run(export(preset, "torchao")), network()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    names["EMULATE"] = False
    if is_refused:
        with pytest.raises(
            ValueError, match=rf"capability {capability[0]}\.{capability[1]}.* EMULATE = True"
        ):
            names["prepare"](model)
        assert type(model.stem) is torch.nn.Linear
        names["EMULATE"] = True
    assert type(names["prepare"](model).stem) is not torch.nn.Linear
