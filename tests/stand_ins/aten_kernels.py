"""Stand-ins for CUDA's kernels, registered for the CPU. They share no code with the auditor's plain forms."""

import math
from contextlib import contextmanager

import torch
from torch.nn import functional as F

aten = torch.ops.aten
KERNELS = "flash", "efficient", "cudnn"
FORWARD = {
    "flash": aten._scaled_dot_product_flash_attention.default,
    "efficient": aten._scaled_dot_product_efficient_attention.default,
    "cudnn": aten._scaled_dot_product_cudnn_attention.default,
}


@contextmanager
def registered(kernels):
    """Each kernel gets its arguments as attributes of one object, and never sees float64."""

    def adapted(op, kernel):
        def call(*args, **kwargs):
            if any(isinstance(x, torch.Tensor) and x.dtype == torch.float64 for x in args):
                raise RuntimeError(f"{op} does not support float64")
            named = {each.name: each.default_value for each in op._schema.arguments}
            named |= dict(zip(named, args, strict=False)) | kwargs
            return kernel(type("Arguments", (), named))

        return call

    with torch.library._scoped_library("aten", "IMPL") as library:
        for op, kernel in kernels.items():
            library.impl(op, adapted(op, kernel), "CPU")
        yield


def scores_of(q, k, bias=None, diagonal=None, scale=None):
    k = k[:, torch.arange(q.shape[1]) * k.shape[1] // q.shape[1]]
    scores = torch.einsum("bhld,bhsd->bhls", q, k) * (scale or 1 / math.sqrt(q.shape[-1]))
    if bias is not None:
        scores = scores + bias
    if diagonal is not None:
        scores = scores.where(torch.ones(scores.shape[-2:], dtype=torch.bool).tril(diagonal), -math.inf)
    return scores


def attention(q, k, v, bias=None, diagonal=None, scale=None):
    """Differentiable, also where a row sees no key."""
    scores = scores_of(q, k, bias, diagonal, scale)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.where(~empty, 0).softmax(-1) * ~empty
    return weights @ v[:, torch.arange(q.shape[1]) * v.shape[1] // q.shape[1]]


def _problem(kernel, a):
    bias = getattr(a, "attn_bias", None)
    diagonal = a.key.shape[2] - a.query.shape[2] if kernel == "flash" else 0
    tensors = [None if x is None else x.detach().float() for x in (a.query, a.key, a.value, bias)]
    return *tensors, diagonal if a.is_causal else None, a.scale


def _forward(kernel, a):
    q, k, v, *rest = _problem(kernel, a)
    output = attention(q, k, v, *rest).to(a.query.dtype).transpose(1, 2).contiguous().transpose(1, 2)
    total, seeds = scores_of(q, k, *rest).logsumexp(-1), (torch.tensor(7), torch.tensor(8))
    if kernel == "efficient":
        padded = F.pad(total, (0, -q.shape[2] % 32), value=math.inf)
        return output, padded if a.compute_log_sumexp else total.new_empty(*q.shape[:2], 0), *seeds
    debug_mask = None
    if kernel == "cudnn":
        total = total[..., None] if a.compute_log_sumexp else None
    if kernel == "flash":
        seeds = torch.ones(2, dtype=torch.uint64), torch.ones((), dtype=torch.uint64)
        debug_mask = output.new_empty(0)
    return output, total, None, None, q.shape[2], k.shape[2], *seeds, debug_mask


def _backward(kernel, a):
    """By hand, since autograd is out of reach inside a kernel."""
    q, k, v, bias, diagonal, scale = _problem(kernel, a)
    grad = (a.grad_out_ if kernel == "efficient" else a.grad_out).float()
    heads = torch.arange(q.shape[1]) * k.shape[1] // q.shape[1]
    weights = scores_of(q, k, bias, diagonal, scale).softmax(-1).nan_to_num(0)
    of_scores = aten._softmax_backward_data(grad @ v[:, heads].mT, weights, -1, torch.float32)
    scaled = of_scores * (scale or 1 / math.sqrt(q.shape[-1]))
    grads = [
        scaled @ k[:, heads],
        torch.zeros_like(k).index_add(1, heads, scaled.mT @ q),
        torch.zeros_like(v).index_add(1, heads, weights.mT @ grad),
    ]
    if kernel == "efficient":
        grads.append(of_scores.sum_to_size(bias.shape) if a.grad_input_mask[3] else None)
    return tuple(None if x is None else x.to(a.query.dtype) for x in grads)


def backward_of(op):
    return getattr(aten, op.overloadpacket.__name__ + "_backward").default


def attention_kernels():
    kernels = {}
    for kernel, op in FORWARD.items():
        kernels[op] = lambda a, kernel=kernel: _forward(kernel, a)
        kernels[backward_of(op)] = lambda a, kernel=kernel: _backward(kernel, a)
    return kernels


def arguments_for(kernel, q, k, v, bias=None, dropout_p=0.0):
    """What `scaled_dot_product_attention` passes on CUDA, up to `is_causal`."""
    wanted = torch.is_grad_enabled() and q.requires_grad
    middle = [] if kernel == "flash" else [bias, wanted]
    return [q, k, v, *middle, dropout_p]


def sdpa(kernel, q, k, v, bias=None, causal=False, scale=None, dropout_p=0.0):
    return FORWARD[kernel](*arguments_for(kernel, q, k, v, bias, dropout_p), causal, scale=scale)[0]
