"""Stacked experts under the torchao and torch exports."""

import copy
import itertools
import random
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from tools.export import export_checks
from tools.export.export_checks import (
    FAMILIES,
    STACK_SPELLINGS,
    Bare,
    bare_disagreement,
    errors,
    language_model,
    linear_with,
    mixture_disagreement,
    porter,
    run,
    step_with_a_linear_for_each_expert,
    training_step,
)
from torch import nn
from torch.nn import functional as F
from torchao.prototype import moe_training

import precision_lab as lab
from precision_lab.models.emulation.plan import Plan
from precision_lab.models.tracing.layers import Layers
from precision_lab.tools.export.export import export

on_a_cpu = export_checks.on_a_cpu
TORCHAO = porter("torchao")
STACK = "model.layers.0.mlp.experts.gate_up_proj"
ROWWISE = lab.recipe("fp8_rowwise")
FAST_ROWWISE = replace(
    ROWWISE, **{name: replace(getattr(ROWWISE, name), split_accumulator=False) for name in ("dgrad", "wgrad")}
)


def spy_on(kernel):
    return patch.object(moe_training, kernel, wraps=getattr(moe_training, kernel))


@pytest.mark.parametrize("spelling", STACK_SPELLINGS)
def test_each_expert_is_its_own_linear(spelling):
    for recipe in "mxfp8", "fp8_rowwise", "fp8_current":
        assert bare_disagreement(TORCHAO, recipe, spelling) < 1e-6
    assert bare_disagreement(TORCHAO, "bf16", spelling) < 2**-11


@pytest.mark.parametrize("spelling", ["grouped_mm", "fallback", "bmm"])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_autocast_reaches_experts(spelling, dtype):
    assert bare_disagreement(porter("torch"), dtype, spelling) < 2**-11


@pytest.mark.parametrize("recipe", ["mxfp8", lab.recipe("mxfp8", wgrad=lab.Product("fp32", "fp32"))])
def test_bf16_stacks_use_the_mxfp8_grouped_kernel(recipe):
    with spy_on("_to_mxfp8_then_scaled_grouped_mm") as kernel:
        assert bare_disagreement(TORCHAO, recipe, "grouped_mm", torch.bfloat16) < 2**-11
    x, stack, ends = kernel.call_args.args
    assert all(n % 128 == 0 for n in (*x.shape, *stack.shape[1:], *ends.tolist()))  # as its GPU kernels need


def cast_along(axis, x, output_dtype, round_scales_to_power_of_2):
    assert round_scales_to_power_of_2
    scale = 2 ** (448 / x.float().abs().amax(axis, keepdim=True).clamp(min=1e-12)).log2().floor()
    return (x.float() * scale).to(output_dtype), scale


def cast_groups_by_column(a, b, ends, dtype, **options):
    for x in a, b:
        data, scales = zip(
            *(cast_along(0, g, dtype, **options) for g in x.tensor_split(ends[:-1].tolist())), strict=True
        )
        yield from (torch.cat(data).T.contiguous().T, torch.cat(scales).flatten())


def scaled_grouped_mm(a, b, a_scales, b_scales, ends, out_dtype, use_fast_accum):
    assert use_fast_accum
    groups = enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()])))
    a, b, b_scales = a.float(), b.float(), b_scales.view(len(ends), -1)
    if b.dim() == 3:
        return torch.cat([a[g] @ b[i] * a_scales[g, None] * b_scales[i] for i, g in groups]).to(out_dtype)
    a_scales = a_scales.view(len(ends), -1, 1)
    return torch.stack([a[:, g] @ b[g] * a_scales[i] * b_scales[i] for i, g in groups]).to(out_dtype)


def test_rowwise_without_a_split_accumulator_uses_the_fp8_grouped_kernel(monkeypatch):
    """torchao's autograd function is real. Its Triton and CUDA kernels are replaced."""
    kernels = {
        "rowwise_2d_scale_and_cast": lambda x, **options: cast_along(1, x, **options),
        "colwise_3d_scale_and_cast": lambda x, **options: cast_along(1, x, **options),
        "rowwise_3d_transpose_rhs": lambda x, **options: cast_along(1, x.contiguous().mT, **options),
        "per_group_colwise_scales_dual": cast_groups_by_column,
    }
    for name, stand_in in kernels.items():
        monkeypatch.setattr(moe_training.fp8_grouped_mm, f"triton_fp8_{name}", stand_in)
    monkeypatch.setattr(torch, "_scaled_grouped_mm", scaled_grouped_mm)

    def as_on_a_gpu(plan, model):
        names = run(export(plan, "torchao", model))
        names["EMULATE"] = False
        return names["prepare"](model)

    for recipe, calls in (FAST_ROWWISE, 2), (ROWWISE, 0):
        with spy_on("_to_fp8_rowwise_then_scaled_grouped_mm") as kernel:
            assert bare_disagreement(as_on_a_gpu, recipe, "grouped_mm", torch.bfloat16) < 2**-11
        assert kernel.call_count == calls


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("plan", "dtype", "with_model", "tolerance"),
    [
        ("mxfp8", torch.float32, True, 1e-5),
        ("fp8_rowwise", torch.float32, False, 1e-5),
        ({"*.experts": "mxfp8"}, torch.bfloat16, True, 2**-9),
    ],
)
def test_mixtures_compute_what_a_linear_for_each_expert_does(family, plan, dtype, with_model, tolerance):
    assert mixture_disagreement(porter("torchao", with_model), family, plan, dtype) < tolerance


def test_eager_experts_under_checkpointing():
    model, tokens = language_model("Mixtral", experts_implementation="eager"), torch.randint(64, (2, 32))
    with lab.emulate(model, "mxfp8"):
        expected = training_step(model, tokens)
    model.gradient_checkpointing_enable()
    ported = TORCHAO("mxfp8", model)
    for _ in range(2):
        assert max(errors(training_step(ported, tokens).values(), expected.values())) < 1e-5


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped")
def test_sharding_leaves_experts_converted():
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    model, tokens = language_model("Mixtral"), torch.randint(64, (2, 32))
    expected = step_with_a_linear_for_each_expert(model, "mxfp8", tokens)
    block = TORCHAO("mxfp8", model).model.layers[0]
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        for module in block.mlp.experts, block, model:
            fully_shard(module, mesh=dist.init_device_mesh("cpu", (1,)))
        for _ in range(2):
            got = training_step(model, tokens)
            local = [x if name == "logits" else x.to_local() for name, x in got.items()]
            assert max(errors(local, [expected[name] for name in got])) < 1e-5
    finally:
        dist.destroy_process_group()


def test_a_stack_that_only_a_run_shows_needs_the_code_for_experts():
    ends = torch.tensor([3, 8], dtype=torch.int32)
    flat = Bare(lambda x, w: F.grouped_mm(x, w.view(2, 32, 32).mT, offs=ends), 64, 32)
    x = torch.randn(8, 32)
    with lab.emulate(first := linear_with(flat.w[:32]), "mxfp8"):
        expected = first(x[:3])
    with pytest.raises(ValueError, match="Export without model="):
        TORCHAO("mxfp8", copy.deepcopy(flat))(x)
    assert max(errors([porter("torchao", with_model=False)("mxfp8", flat)(x)[:3]], [expected])) < 1e-6


def test_rows_of_no_expert_come_out_as_zeros():
    ends = torch.tensor([3, 8], dtype=torch.int32)
    model = TORCHAO("mxfp8", Bare(lambda x, w: F.grouped_mm(x, w.mT, offs=ends), 2, 32, 32))
    assert model(torch.ones(10, 32)).any(1).tolist() == [i < 8 for i in range(10)]


@pytest.mark.parametrize("target", ["te", "torchao", "megatron"])
@pytest.mark.parametrize("glob", [f"{STACK}.3", "*.experts.3"])
def test_experts_of_one_stack_need_one_recipe(target, glob):
    with pytest.raises(lab.Unsupported, match=f"'{STACK}.3': .*Give all of '{STACK}' one recipe"):
        export({"*": "bf16", glob: "mxfp8"}, target, language_model("Mixtral"))


def test_an_implementation_that_would_bypass_the_weights_is_refused():
    model, way_out = (
        language_model("Mixtral", experts_implementation="batched_mm"),
        "set_experts_implementation",
    )
    with pytest.raises(lab.Unsupported, match=f"'{STACK}': 'batched_mm' .*{way_out}"):
        export("mxfp8", "torchao", model)
    with pytest.raises(ValueError, match=f"'batched_mm' .*'{STACK}'.*{way_out}"):
        porter("torchao", with_model=False)("mxfp8", model)
    model.set_experts_implementation("grouped_mm")
    ported = TORCHAO("mxfp8", model)
    model.set_experts_implementation("batched_mm")  # as "auto" may choose on a GPU
    with pytest.raises(ValueError, match=f"'{STACK}' as mxfp8: .*{way_out}"):
        ported(torch.zeros(1, 2, dtype=torch.long))


def test_generated_code_resolves_experts_as_a_plan_does():
    shared, layer = Bare(None, 2, 32, 32), nn.Module()
    layer.weight = nn.Parameter(torch.ones(2, 32, 32))
    model = nn.ModuleDict({"a": shared, "b": shared, "c": layer})
    globs = ["*", "a", "b", "b.w", "a.w.0", "b.1", "a.1.w", "*.w.?", "*.[01].w", "c", "c.0", "c.1", "*.1"]
    outcomes = set()
    for rng in map(random.Random, range(60)):
        plan = {glob: rng.choice(["bf16", "fp16"]) for glob in rng.sample(globs, 3)}
        names = run(export(plan, "torchao"))
        if {"a", "b"} <= plan.keys() and plan["a"] != plan["b"]:
            with pytest.raises(ValueError, match="one layer"):
                Plan(plan, Layers(model))
            with pytest.raises(ValueError, match="one layer"):
                names["prepare"](model)
            continue
        expected = Plan(plan, Layers(model))
        for module, stack in (shared, "a.w"), (layer, "c"):
            weights = names["own_weights"](module, names["names_of_modules"](model)[module])
            first, second = (expected[f"{stack}.{i}"] for i in (0, 1))
            outcomes.add(first == second)
            if first == second:
                assert next(weights).choice == (first and first.name)
            else:
                with pytest.raises(ValueError, match=f"experts of '{stack}' share a stack"):
                    next(weights)
    assert outcomes == {False, True}
