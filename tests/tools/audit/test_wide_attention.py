import inspect
import math
import random
from functools import partial

import pytest
import torch
from stand_ins.aten_kernels import (
    FORWARD,
    KERNELS,
    arguments_for,
    attention,
    attention_kernels,
    backward_of,
    registered,
    scores_of,
    sdpa,
)
from torch.testing import assert_close

import precision_lab as lab
from precision_lab.tools.audit.replaying import wide_attention
from precision_lab.tools.audit.replaying.wide_ops import call_wide

aten = torch.ops.aten
F64 = torch.float64
each_kernel = pytest.mark.parametrize("kernel", KERNELS)


@pytest.fixture
def cuda_attention():
    with registered(attention_kernels()):
        yield


def wide(op, **named):
    """Calls the form with whichever of these arguments the op has."""
    names = [each.name for each in op._schema.arguments]
    return call_wide(op, [], {name: named[name] for name in names if name in named}, F64)


def leaves(*shapes, dtype=F64):
    return [torch.randn(shape, dtype=F64).to(dtype).requires_grad_() for shape in shapes]


def forward_and_backward(kernel, q, k, v, bias, grad, **named):
    named |= {"query": q, "key": k, "value": v, "attn_bias": bias, "dropout_p": 0.0}
    named |= {"compute_log_sumexp": True, "grad_input_mask": [True] * 3 + [bias is not None]}
    with torch.no_grad():
        out, total = wide(FORWARD[kernel], **named)
        named |= {"out": out, "logsumexp": total, "grad_out": grad, "grad_out_": grad}
        grads = wide(backward_of(FORWARD[kernel]), **named)
    return out, total, grads


@each_kernel
@pytest.mark.parametrize("dtype", [F64, torch.float32])
def test_forms_match_autograd_through_plain_math(kernel, dtype, monkeypatch):
    choose = random.Random(0).choice
    for _ in range(30):
        monkeypatch.setattr(wide_attention, "SCORES_AT_ONCE", choose([100, 1 << 24]))
        length, keys, heads = choose([1, 5, 33]), choose([1, 5, 9]), choose([1, 2, 4])
        causal, scale = choose([False, True]), choose([None, 0.7])
        q, k, v = leaves((2, 4, length, 8), (2, heads, keys, 8), (2, heads, keys, 6), dtype=dtype)
        bias = None
        if kernel != "flash" and choose([False, True]):
            (bias,) = leaves((*choose([(2, 4), (2, 1), ()]), length, keys), dtype=dtype)
            bias.data[..., 0, :] = choose([-math.inf, torch.finfo(torch.bfloat16).min, 0])
        diagonal = (keys - length if kernel == "flash" else 0) if causal else None
        expected = attention(q, k, v, bias, diagonal, scale)
        grad = torch.randn_like(expected)
        out, total, grads = forward_and_backward(kernel, q, k, v, bias, grad, is_causal=causal, scale=scale)
        wanted = [q, k, v] + ([bias] if bias is not None and kernel != "cudnn" else [])
        tolerance = dict.fromkeys(["rtol", "atol"], 200 * torch.finfo(dtype).eps)
        assert_close([out, *grads], [expected, *torch.autograd.grad(expected, wanted, grad)], **tolerance)
        exact = scores_of(q, k, bias, diagonal, scale).logsumexp(-1)
        assert_close(total.flatten(2)[..., :length][exact.isfinite()], exact[exact.isfinite()], **tolerance)


@each_kernel
@pytest.mark.parametrize("length", [5, 32, 33])
def test_results_have_the_shapes_that_torch_declares(kernel, length):
    tensors = leaves((2, 4, length, 8), (2, 4, 7, 8), (2, 4, 7, 8))
    declared = FORWARD[kernel](*arguments_for(kernel, *(x.to("meta") for x in tensors)))
    got = call_wide(FORWARD[kernel], arguments_for(kernel, *tensors), {}, F64)
    assert [x.shape for x in got[:2]] == [x.shape for x in declared[:2]]


def test_backward_uses_a_logsumexp_over_more_keys():
    q, k, v = leaves(*[(1, 2, 6, 4)] * 3)
    out, grad = attention(q, k, v), torch.randn(1, 2, 6, 4, dtype=F64)
    named = {"grad_out": grad, "query": q, "out": out, "logsumexp": scores_of(q, k).logsumexp(-1)}
    with torch.no_grad():
        half = wide(backward_of(FORWARD["flash"]), key=k[:, :, :3], value=v[:, :, :3], **named)
    assert_close(half[1:], [x[:, :, :3] for x in torch.autograd.grad(out, [k, v], grad)])


def test_packed_sequences_are_refused():
    x = torch.randn(6, 2, 8, dtype=F64)
    with pytest.raises(NotImplementedError, match="packed"):
        wide(FORWARD["flash"], query=x, key=x, value=x)


def test_a_kernel_without_a_plain_form_is_listed():
    op = aten._efficient_attention_forward.default
    x = torch.randn(1, 5, 2, 8).bfloat16()
    with registered({op: lambda a: (a.query * 2, torch.ones(1), torch.ones(()), torch.ones(()), 5, 5)}):
        report = lab.audit(lambda: op(x, x, x, None, None, None, None, None, 0.0, 2)[0])
    assert report.verdict == "inconclusive" and "aten._efficient_attention_forward" in report.reason


@each_kernel
def test_an_overflow_before_attention_is_found(kernel, cuda_attention):
    def model(x):
        energy = x * x
        return sdpa(kernel, energy / 1e5, x / 300, x / 300, causal=True)

    report = lab.audit(model, (torch.randn(1, 2, 9, 8) * 300).half())
    assert not report.unshadowed and max(report.errors.values()) == math.inf
    line = inspect.getsourcelines(model)[1] + 1
    assert (report.findings[0].kind, report.findings[0].source) == ("overflow", f"{__file__}:{line}")


@each_kernel
def test_a_healthy_call_has_the_error_that_a_float64_run_shows(kernel, cuda_attention):
    def step(attend, x, w):
        q, k, v = (x @ w).chunk(3, -1)
        out = attend(q, k[:, :2], v[:, :2])
        return out, *torch.autograd.grad(out.square().sum(), x)

    x, w = leaves((2, 4, 9, 8), (8, 24), dtype=torch.bfloat16)
    w = w.detach() / 4
    report = lab.audit(step, partial(sdpa, kernel, causal=True), x, w)
    exact = step(partial(attention, diagonal=0), x.double(), w.double())
    assert not report.findings and not report.unshadowed and len(report.errors) == 2
    checked = lab.assert_accurate(lambda x: step(partial(sdpa, kernel, causal=True), x, w)[0].detach(), x)
    errors = []
    for got, truth in zip(report.result, exact, strict=True):
        wrong = (got - truth).detach()
        errors.append(float(max(wrong.norm() / truth.norm(), wrong.abs().max() / truth.abs().max()).detach()))
    assert sorted(report.errors.values()) == pytest.approx(sorted(errors), rel=1e-3)
    assert checked[0].error == pytest.approx(errors[0], rel=1e-6)


@each_kernel
def test_fused_attention_can_be_the_reference(kernel, cuda_attention):
    def own(*tensors, scale=None):
        return attention(*(x.float() for x in tensors), scale=scale).bfloat16()

    shapes = [(2, 2, 9, 8)] * 3 + ([(2, 2, 9, 9)] if kernel == "efficient" else [])
    tensors = leaves(*shapes, dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match="does not support float64"):  # so the auditor's own form must run
        sdpa(kernel, *leaves(*shapes))
    assert len(lab.assert_accurate(own, *tensors, reference=partial(sdpa, kernel))) == 1 + len(shapes)
    with pytest.raises(AssertionError, match="FAILED"):
        lab.assert_accurate(partial(own, scale=0.4), *tensors, reference=partial(sdpa, kernel))


@each_kernel
def test_dropout_is_listed_both_ways(kernel, cuda_attention):
    tensors = leaves(*[(1, 2, 5, 8)] * 3, dtype=torch.bfloat16)
    report = lab.audit(lambda: sdpa(kernel, *tensors, dropout_p=0.1).sum().backward())
    assert {op for op, _ in report.unshadowed} == {
        str(op.overloadpacket) for op in (FORWARD[kernel], backward_of(FORWARD[kernel]))
    }
