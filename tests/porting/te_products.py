"""Run by `test_porting.py` in a process of its own. Transformer Engine's layers run their real forward and
backward passes here. Only the CUDA kernels that quantise and multiply are replaced."""

import copy
import sys
from functools import partialmethod

import pytest
import te_on_cpu
import torch
import transformers.modeling_utils  # noqa: F401  (it looks for a GPU, so it comes before one is pretended)
from cases import (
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
from te_on_cpu import extension, quantization, te

import precision_lab as lab

TE = porter("te")
PLAIN_NVFP4 = lab.Recipe("plain", *(lab.Product("nvfp4", "nvfp4") for _ in range(3)))  # nothing random
MODULES = sys.modules["transformer_engine.pytorch.module.linear"], sys.modules[te.GroupedLinear.__module__]


class Stored(te.QuantizedTensorStorage):
    """A tensor and its quantizer. It is cast when a product shows along which axis."""

    def __init__(self, x, quantizer):
        self.x, self._quantizer, self._dtype = x.detach(), quantizer, x.dtype

    def size(self, *axis):
        return self.x.size(*axis)

    def values(self, transposed):
        x, quantizer = self.x.flatten(0, -2), copy.copy(self._quantizer)
        assert all(side % 32 == 0 for side in x.shape)
        quantizer.optimize_for_gemm = False
        stored = te_on_cpu.native_quantize((x.T if transposed else x).contiguous(), quantizer)
        return te_on_cpu.dequantize(stored)

    def prepare_for_saving(self):
        return [], self

    def restore_from_saved(self, tensors):
        return tensors

    def update_usage(self, *args, **kwargs):
        pass

    clear = update_usage


def product(a, b, layout):
    return b.values(transposed=layout[1] == "T") @ a.values(transposed=layout[0] == "N").T


def gemm(a, b, out_dtype, layout="TN", bias=None, grad=False, **_):
    y = product(a, b, layout)
    y = y if grad or bias is None else y + bias
    return (y if layout == "NT" else y.view(*b.shape[:-1], -1)).to(out_dtype), None, None, None


def grouped_gemm(a, b, out, *_, layout="TN", single_output=False, **options):
    parts = [product(*pair, layout) for pair in zip(a, b, strict=True)]
    for target, values in zip(out, [torch.cat(parts)] if single_output else parts, strict=True):
        target.copy_(values)
    return out, [None for _ in a], None


def split_quantize(x, sizes, quantizers, **_):
    return list(map(Stored, x.split(sizes), quantizers))


extension.split_quantize = split_quantize


@pytest.fixture(autouse=True)
def card(monkeypatch):
    te_on_cpu.set_capability((10, 0))
    quantization.FP8GlobalStateManager.reset()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(te.module.base, "get_device_compute_capability", lambda: (10, 0))
    monkeypatch.setattr(te, "Linear", te_on_cpu.RealLinear)
    monkeypatch.setattr(te, "autocast", te_on_cpu.real_autocast)
    monkeypatch.setattr(extension, "quantize", Stored)
    monkeypatch.setattr(MODULES[0], "general_gemm", gemm)
    monkeypatch.setattr(MODULES[1], "general_grouped_gemm", grouped_gemm)
    real = te.GroupedLinear.prepare_forward

    def as_if_on_cuda(self, *args, **kwargs):
        with monkeypatch.context() as context:
            context.setattr(torch.Tensor, "is_cuda", True)
            return real(self, *args, **kwargs)

    monkeypatch.setattr(te.module.base.TransformerEngineBaseModule, "prepare_forward", as_if_on_cuda)
    for state in quantization.RecipeState.__subclasses__():
        on_cpu = partialmethod(
            lambda self, init, *a, **k: init(self, *a, **k | {"device": "cpu"}), state.__init__
        )
        monkeypatch.setattr(state, "__init__", on_cpu)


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
