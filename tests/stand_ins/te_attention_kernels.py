"""Stand-ins for the kernels under Transformer Engine's DotProductAttention.

cuDNN's attention is replaced by `oracles.cudnn_attention`, which other tests hold to an H200's recordings.
"""

import sys
from types import SimpleNamespace

import torch
from oracles import cudnn_attention
from stand_ins import te_linear_kernels, te_on_cpu
from stand_ins.te_linear_kernels import DTYPES
from stand_ins.te_on_cpu import extension, te

PACKAGE = "transformer_engine.pytorch.attention.dot_product_attention"
MASKS = {code: name for name, code in te_on_cpu.attention.AttnMaskType.items()}
fused_calls = []


def update_scales(amaxes, histories, scales, algorithm, dtype, margin):
    """Unlike the library's Python form, the kernel passes over a tensor with no amax in this step."""
    for history, scale in zip(histories, scales, strict=True):
        for slot in history[0].nonzero().flatten():
            amax = (history[:, slot].max() if algorithm == "max" else history[0, slot]).clone()
            history[:, slot] = history[:, slot].roll(-1)
            history[0, slot] = 0
            scale[slot] = torch.tensor(torch.finfo(DTYPES[dtype]).max / 2**margin) / amax


def _by_head(x):
    plain = te_on_cpu.dequantize(x) if isinstance(x, te.Float8TensorStorage) else x
    return plain.detach().float().transpose(1, 2)


def _seen(q, k, mask, key_ends):
    seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool)
    if "causal" in mask:
        seen = seen.tril(k.shape[2] - q.shape[2] if "bottom_right" in mask else 0)
    return seen & (torch.arange(k.shape[2]) < key_ends.diff().view(-1, 1, 1, 1))


def _record(quantizer, amax):
    quantizer.amax.copy_(torch.maximum(quantizer.amax, amax))


def _as_returned(x, quantizer, dtype):
    """Under delayed scaling the kernel casts its float32 results itself."""
    x = x.transpose(1, 2).contiguous()
    if not isinstance(quantizer, te.Float8Quantizer):
        return x.to(dtype)
    stored = quantizer(x)
    return te.Float8Tensor.make_like(stored, dtype=dtype)


def fused_forward(*arguments):
    scale, dropout, mask, key_ends = arguments[3], arguments[4], MASKS[arguments[10]], arguments[15]
    *inputs, dtype = arguments[16:20]
    s_quantizer, o_quantizer = arguments[24:26]
    assert all(isinstance(x, te.Float8Tensor) for x in inputs) and dtype != torch.float32
    fused_calls.append(SimpleNamespace(mask=mask, dropout=dropout, s_scale=float(s_quantizer.scale)))
    q, k, v = map(_by_head, inputs)
    output, amax = cudnn_attention.forward(q, k, v, _seen(q, k, mask, key_ends), scale, s_quantizer.scale)
    _record(s_quantizer, amax)
    return [_as_returned(output, o_quantizer, dtype), torch.zeros(1), torch.zeros(2)]


def fused_backward(*arguments):
    scale, mask, key_ends = arguments[2], MASKS[arguments[12]], arguments[18]
    *inputs, dtype = arguments[19:25]
    s_quantizer, dp_quantizer, dqkv_quantizer = arguments[28:31]
    assert isinstance(inputs[-1], te.Float8Tensor)
    fused_calls[-1].dp_scale = float(dp_quantizer.scale)
    tensors, scales = list(map(_by_head, inputs)), (scale, s_quantizer.scale, dp_quantizer.scale)
    seen = _seen(*tensors[:2], mask, key_ends)
    gradients, amax = cudnn_attention.backward(*tensors, seen, *scales, DTYPES[dp_quantizer.dtype])
    _record(dp_quantizer, amax)
    return [*(_as_returned(x, dqkv_quantizer, dtype) for x in gradients), None, None]


KERNELS = {
    "fused_amax_and_scale_update_after_reduction": update_scales,
    "fused_attn_fwd": fused_forward,
    "fused_attn_bwd": fused_backward,
    "get_fused_attn_backend": lambda problem: (extension.NVTE_Fused_Attn_Backend.NVTE_FP8, ""),
}


def install(monkeypatch, capability=(10, 0)):
    """cuDNN takes every problem."""
    te_linear_kernels.install(monkeypatch)
    fused_calls.clear()
    for name, kernel in KERNELS.items():
        monkeypatch.setitem(vars(extension), name, kernel)
    utils = sys.modules[f"{PACKAGE}.utils"]
    monkeypatch.setattr(utils, "get_device_compute_capability", lambda *_: capability)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
    monkeypatch.setattr(utils, "get_cudnn_version", lambda: (9, 21, 0))
    sys.modules[f"{PACKAGE}.dot_product_attention"]._attention_backends["attention_params"] = None
    real = te.DotProductAttention.forward

    def as_if_on_cuda(self, *args, **kwargs):
        with monkeypatch.context() as context, te_on_cpu.OnCpu():
            context.setattr(torch.Tensor, "is_cuda", True)
            return real(self, *args, **kwargs)

    monkeypatch.setattr(te.DotProductAttention, "forward", as_if_on_cuda)
