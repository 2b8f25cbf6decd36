"""cuDNN's FP8 attention, written out with torch's own FP8 dtypes and float32 sums.

Tensors are batch × heads × tokens × channels, and hold dequantised values.
"""

import torch

TILE = 256


def fp8(x, scale, dtype):
    top = torch.finfo(dtype).max
    return (x.float() * scale).clamp(-top, top).to(dtype).float() / scale


def _repeated(x, q):
    return x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def _scores(q, k, seen, scale):
    return (q @ _repeated(k, q).mT * scale).masked_fill(~seen, -torch.inf)


def forward(q, k, v, seen, scale, p_scale):
    """The output before its cast, and the amax that the kernel records for P."""
    scores, v = _scores(q, k, seen, scale), _repeated(v, q)
    largest, total, output = torch.full_like(scores[..., :1], -1e30), 0, 0
    for part, values in zip(scores.split(TILE, -1), v.split(TILE, -2), strict=True):
        new = torch.maximum(largest, part.amax(-1, keepdim=True))
        p, rescale, largest = (part - new).exp(), (largest - new).exp(), new
        output = output * rescale + fp8(p, p_scale, torch.float8_e4m3fn) @ values
        total = total * rescale + p.sum(-1, keepdim=True)
    return output / total, scores.softmax(-1).max()


def backward(q, k, v, output, do, seen, scale, p_scale, ds_scale, ds_dtype):
    """The gradients of Q, K and V before their cast, and the amax that the kernel records for dS."""
    p = _scores(q, k, seen, scale).softmax(-1)
    ds = p * (do @ _repeated(v, q).mT - (do * output).sum(-1, keepdim=True)) * scale
    dq = fp8((ds * ds_scale).half(), 1, ds_dtype) / ds_scale @ _repeated(k, q)
    dk, dv = fp8(ds, ds_scale, ds_dtype).mT @ q, fp8(p, p_scale, torch.float8_e4m3fn).mT @ do
    return [dq, *(x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (dk, dv))], ds.abs().max()
