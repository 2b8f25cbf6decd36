"""Stand-ins for the kernels under Transformer Engine's Linear and GroupedLinear, on a pretended Blackwell.

They take and return the library's own storage classes, with a rowwise and a columnwise copy. So its own
Python decides which copies exist, and which of them each product reads.
"""

import sys
from functools import partialmethod
from types import SimpleNamespace

import torch
from stand_ins import te_on_cpu
from stand_ins.te_on_cpu import extension, quantization, reference_nvfp4, te

DTYPES = te.constants.TE_DType_To_Torch
GEMM = sys.modules["transformer_engine.pytorch.cpp_extensions.gemm"]


def require_nvfp4_kernel(x, q):
    """The combinations that the library's C++ rejects."""
    if q.nvfp4_use_4over6:
        assert not q.with_rht and not q.stochastic_rounding
        assert q.rowwise_usage or not q.with_2d_quantization
    else:
        assert q.nvfp4_e4m3_max != 256
    if q.row_scaled_nvfp4:
        assert q.rowwise_usage and not (q.with_rht or q.stochastic_rounding or q.with_2d_quantization)
        assert not q.columnwise_usage or (x.dtype == torch.bfloat16 and not q.nvfp4_use_4over6)


def both_copies(x, q):
    """The arguments of a block-scaled storage class that hold data."""
    rows = x.flatten(0, -2).contiguous()
    first = te_on_cpu.native_quantize(rows, q)
    if isinstance(first, te.NVFP4TensorStorage):
        require_nvfp4_kernel(x, q)
        columnwise = first._columnwise_data, first._columnwise_scale_inv
        amaxes = {"amax_rowwise": first._amax_rowwise, "amax_columnwise": first._amax_columnwise}
    else:
        second, amaxes = te_on_cpu.native_quantize(rows.T.contiguous(), q), {}
        columnwise = second._rowwise_data, second._rowwise_scale_inv
        if isinstance(first, te.MXFP8TensorStorage):  # whose columnwise copy is not transposed
            columnwise = columnwise[0].T.reshape(x.shape), columnwise[1].T
    return amaxes | {
        "rowwise_data": first._rowwise_data.view(*x.shape[:-1], -1) if q.rowwise_usage else None,
        "rowwise_scale_inv": first._rowwise_scale_inv if q.rowwise_usage else None,
        "columnwise_data": columnwise[0] if q.columnwise_usage else None,
        "columnwise_scale_inv": columnwise[1] if q.columnwise_usage else None,
    }


def quantize(x, quantizer):
    unswizzled = quantizer.copy()
    unswizzled.optimize_for_gemm = False
    if isinstance(quantizer, te.Float8Quantizer | te.Float8CurrentScalingQuantizer):
        stored = te_on_cpu.native_quantize(x.detach().contiguous(), unswizzled)  # one copy serves both ways
        kind = te.Float8TensorStorage if quantizer.internal else te.Float8Tensor
        own = {"data": stored._data.view(x.shape), "quantizer": quantizer, "fake_dtype": x.dtype}
        arguments = stored.get_metadata() | own
    else:
        layout = unswizzled.storage_metadata(x.dtype)
        kind, arguments = layout["cls"], layout["nontensor_kwargs"] | both_copies(x.detach(), unswizzled)
    if not quantizer.internal:
        arguments |= {"shape": x.shape, "dtype": x.dtype, "device": x.device}
    return kind(**arguments)


def values(stored, columnwise):
    """One copy in float64, as a matrix whose blocks run along its rows."""
    if not isinstance(stored, te.QuantizedTensorStorage):
        rows = stored.detach().flatten(0, -2).double()
        return rows.T if columnwise else rows
    if isinstance(stored, te.Float8TensorStorage):
        return values(te_on_cpu.dequantize(stored), columnwise)
    parts, side = stored.get_metadata(), "columnwise" if columnwise else "rowwise"
    data, scales = parts[f"{side}_data"].flatten(0, -2), parts[f"{side}_scale_inv"]
    kind = next(kind for kind in BLOCK_STORAGES if isinstance(stored, kind))
    if kind is te.MXFP8TensorStorage and columnwise:
        data, scales = data.T, scales.T
    if kind is te.NVFP4TensorStorage:
        parts["amax_rowwise"] = parts[f"amax_{side}"]
    return te_on_cpu.dequantize(kind(**parts | {"rowwise_data": data, "rowwise_scale_inv": scales}))


BLOCK_STORAGES = te.MXFP8TensorStorage, te.NVFP4TensorStorage, te.Float8BlockwiseQTensorStorage
splits_seen = []


def kind_of(operand):
    """cuBLAS multiplies only operands of one kind."""
    kinds = (kind for kind in (te.Float8TensorStorage, *BLOCK_STORAGES) if isinstance(operand, kind))
    return next(kinds, None) or operand.dtype, getattr(operand, "_scale_dtype", None)


def product(a, transpose_a, b, transpose_b):
    """cuBLAS is column-major, so this is b·a."""
    assert kind_of(a) == kind_of(b) and not any(getattr(x, "_row_scaled_nvfp4", False) for x in (a, b))
    return values(b, columnwise=transpose_b) @ values(a, columnwise=not transpose_a).T


def gemm(a, transpose_a, b, transpose_b, out, quantizer, dtype, bias, *others, **options):
    _, _, _, is_gradient, _, _, accumulate, split = others
    assert quantizer is None and not accumulate
    splits_seen.append(split)
    y, bias_gradient = product(a, transpose_a, b, transpose_b), None
    if bias is not None and is_gradient:
        bias_gradient = values(b, columnwise=False).sum(0).to(DTYPES[dtype])
    elif bias is not None:
        y += bias
    y = (y if transpose_b else y.view(*b.size()[:-1], -1)).to(DTYPES[dtype])
    return y if out is None else out.copy_(y), bias_gradient, None, None


def grouped_gemm(a, transpose_a, b, transpose_b, out, dtype, sizes, bias, _, single_output, *others):
    for one, other, result in zip(a, b, out[0].split(sizes) if single_output else out, strict=True):
        result.copy_(product(one, transpose_a, other, transpose_b))
    return bias


def cudnn_gemm(a_tensor, b_tensor, sfa_tensor, sfb_tensor, global_scale_a, global_scale_b, **options):
    """The kernel for UE5M3 scales."""

    def decoded(data, scales):
        elements = reference_nvfp4.cast_from_fp4x2(data.view(torch.uint8), torch.float64)
        scales = reference_nvfp4._ue5m3_to_float32(scales).repeat_interleave(16, 1)
        return elements * scales[: elements.shape[0], : elements.shape[1]]

    total = decoded(a_tensor, sfa_tensor) @ decoded(b_tensor.T, sfb_tensor).T
    options["wgrad_tensor"].copy_(total * global_scale_a * global_scale_b)


KERNELS = {
    "quantize": quantize,
    "split_quantize": lambda x, sizes, quantizers, **_: list(map(quantize, x.split(sizes), quantizers)),
    "bgrad_quantize": lambda dy, quantizer: (dy.flatten(0, -2).sum(0), quantize(dy, quantizer)),
    "dequantize": lambda x, dtype: values(x, columnwise=False).view(x.size()).to(DTYPES[dtype]),
    "generic_gemm": gemm,
    "te_general_grouped_gemm": grouped_gemm,
}


def pretend_a_card(monkeypatch):
    """Real layers can then be made and given their quantizers."""
    te_on_cpu.set_capability((10, 0))
    quantization.FP8GlobalStateManager.reset()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (10, 0))
    for state in quantization.RecipeState.__subclasses__():
        on_cpu = partialmethod(
            lambda self, init, *a, **k: init(self, *a, **k | {"device": "cpu"}), state.__init__
        )
        monkeypatch.setattr(state, "__init__", on_cpu)


def install(monkeypatch):
    pretend_a_card(monkeypatch)
    extension.configure_mock(**KERNELS)
    monkeypatch.setitem(sys.modules, "cudnn", SimpleNamespace(grouped_gemm_wgrad_wrapper_sm100=cudnn_gemm))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    monkeypatch.setattr(te.module.base, "get_device_compute_capability", lambda: (10, 0))
    monkeypatch.setattr(GEMM, "get_cublas_workspace", lambda *_: torch.empty(1, 1))
    monkeypatch.setattr(GEMM, "get_sm_count", lambda: 1)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda x: x)
    for kind in te.MXFP8TensorStorage, te.NVFP4TensorStorage:  # they move to a GPU to be dequantised
        monkeypatch.setattr(kind, "to", lambda self, device: self, raising=False)
    real = te.GroupedLinear.prepare_forward

    def as_if_on_cuda(self, *args, **kwargs):
        with monkeypatch.context() as context:
            context.setattr(torch.Tensor, "is_cuda", True)
            return real(self, *args, **kwargs)

    monkeypatch.setattr(te.module.base.TransformerEngineBaseModule, "prepare_forward", as_if_on_cuda)
