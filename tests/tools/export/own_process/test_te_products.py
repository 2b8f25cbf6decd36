"""Transformer Engine's layers run their real forward and backward passes here. Only the CUDA kernels that
quantise and multiply are replaced."""

import pytest
import torch
import transformers.modeling_utils  # noqa: F401  (it looks for a GPU, so it comes before one is pretended)
from stand_ins import te_linear_kernels
from tools.export.export_checks import (
    FAMILIES,
    MATRIX_SPELLINGS,
    STACK_SPELLINGS,
    Bare,
    bare_disagreement,
    encoder_disagreement,
    hooks_disagreement,
    language_model,
    mixture_disagreement,
    porter,
)

import precision_lab as lab

TE = porter("te")
PLAIN_NVFP4 = lab.Recipe("plain", *(lab.Product("nvfp4", "nvfp4") for _ in range(3)))  # nothing random


@pytest.fixture(autouse=True)
def card(monkeypatch):
    te_linear_kernels.install(monkeypatch)


@pytest.mark.parametrize("spelling", [*MATRIX_SPELLINGS, *STACK_SPELLINGS])
def test_bare_weights_and_experts(spelling):
    assert bare_disagreement(TE, "fp8_current", spelling) < 1e-6


@pytest.mark.parametrize("recipe", ["mxfp8", "fp8_block", "fp8", PLAIN_NVFP4])
@pytest.mark.parametrize("spelling", ["linear", "grouped_mm"])
def test_other_recipes(recipe, spelling):
    assert bare_disagreement(TE, recipe, spelling) < 1e-6


@pytest.mark.parametrize("family", FAMILIES)
def test_mixtures(family):
    assert mixture_disagreement(TE, family, {"*.mlp": "mxfp8"}) < 1e-5


def test_a_delayed_stack_saves_a_history_for_each_expert():
    model, x = TE("fp8", Bare(STACK_SPELLINGS["grouped_mm"], 4, 32, 32)), torch.randn(96, 32)
    model(x)
    history = model.w_scaling.fp8_meta["scaling_fwd"].amax_history
    assert torch.equal(history[0, 1::3], model.w.abs().amax((1, 2)))
    assert list(model.state_dict()) == ["w", "w_scaling._extra_state"]


def test_delayed_scaling_refuses_slices_of_a_stack():
    model = TE({"*.experts": "fp8"}, language_model("Mixtral", experts_implementation="eager"))
    with pytest.raises(ValueError, match=r"experts.gate_up_proj' as fp8: delayed .*grouped_mm"):
        model(torch.zeros(1, 2, dtype=torch.long))


def test_hooks_pruning_parametrizations_and_eval_survive():
    assert hooks_disagreement(TE, "fp8_current") < 1e-6


@pytest.mark.parametrize("whole_encoder", [False, True])
def test_an_encoder_in_eval_is_quantised(whole_encoder):
    assert encoder_disagreement(TE, "fp8_current", whole_encoder) < 1e-6
