"""Any of a layer's three products, through the quantizers and the GEMM that `te.Linear` itself calls."""

from dataclasses import replace
from functools import partial
from importlib import import_module

import torch

from ...common.errors import Unsupported
from ...formats import BF16, FP32
from ...ops.cast import cast
from ...ops.gemm import Gemm, round_output
from ...ops.hadamard import rotate
from ...ops.problem import Problem
from ..device import split_accumulator
from .library import require_shape
from .quantizers import kind_of, stored_and_measured


def te_product(problem: Problem) -> Gemm:
    """a @ b for two matrices. Both are stored along K, so the Hadamard transform is applied here."""
    kinds = {kind_of(scheme) for scheme in problem.schemes}
    if problem.accumulate != FP32 or (len(kinds) > 1 and kinds != {"delayed", "current"}):
        raise Unsupported(f"Transformer Engine has no GEMM for {problem.schemes} in {problem.accumulate}")
    kind, pairs = min(kinds), []
    split = split_accumulator(problem, (True,) if kind == "block" else (True, False))
    require_shape(kind, *problem.b.shape)
    for x, scheme, rule in zip((problem.a, problem.b.mT), problem.schemes, problem.rules, strict=True):
        require_shape(kind, *x.shape)
        x = cast(rotate(x, False), BF16) if scheme.hadamard else x
        pairs.append(stored_and_measured(x, replace(scheme, hadamard=False), rule, None))
    (left, left_stats), (right, right_stats) = pairs
    problem.quantized = left_stats, right_stats
    general_gemm = import_module("transformer_engine.pytorch.cpp_extensions").general_gemm
    run = partial(general_gemm, right, left, out_dtype=torch.float32, use_split_accumulator=split)
    with torch.cuda.device_of(problem.a):
        total = run()[0] if problem.c is None else run()[0] + problem.c.float()
    return Gemm("te", "general_gemm", problem, round_output(total, problem.out), total.detach, run)
