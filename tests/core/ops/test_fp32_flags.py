"""A product must leave torch's precision settings so that every later change acts as it would have."""

import itertools
import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch

import precision_lab as lab
from precision_lab.core.ops.matmul import matmul_flags

backends, CUDA = torch.backends, torch.backends.cuda.matmul
LEVELS = [("generic", "all"), ("cuda", "all"), ("cuda", "matmul"), ("mkldnn", "all"), ("mkldnn", "matmul")]
set_level = torch._C._set_fp32_precision_setter
CHANGES = [
    *(partial(set_level, *level, value) for level in LEVELS for value in ("none", "ieee", "tf32")),
    *(partial(set_level, *level, "bf16") for level in LEVELS if level[0] != "cuda"),
    *(partial(torch.set_float32_matmul_precision, value) for value in ("highest", "high", "medium")),
    *(partial(setattr, CUDA, "allow_tf32", value) for value in (False, True)),
    *(
        partial(setattr, CUDA, "allow_bf16_reduced_precision_reduction", value)
        for value in (True, False, (False, False))
    ),
]


@pytest.fixture(autouse=True)
def _defaults_afterwards():
    yield
    reset()


def reset():
    torch.set_float32_matmul_precision("highest")
    CUDA.allow_bf16_reduced_precision_reduction = True
    for level in LEVELS:
        set_level(*level, "none")


def visible():
    seen = [torch._C._get_fp32_precision_getter(*level) for level in [*LEVELS, ("cuda", "conv")]]
    seen += [CUDA.allow_bf16_reduced_precision_reduction, CUDA.allow_bf16_reduced_precision_reduction_split_k]
    for legacy in torch.get_float32_matmul_precision, lambda: CUDA.allow_tf32:
        try:
            seen.append(legacy())
        except RuntimeError:  # torch refuses to answer after some mixtures of the old and new calls
            seen.append("mixed")
    return [*seen, backends.mkldnn.enabled]


def history(before, context, after):
    reset()
    for change in before:
        change()
    with context:
        pass
    return [visible(), *((change(), visible()) for change in after)]


@pytest.mark.parametrize(("kind", "precision"), list(itertools.product(["cpu", "cuda"], ["ieee", "tf32"])))
def test_later_changes_act_as_if_no_product_had_run(kind, precision):
    draw, flags = random.Random(0), {"fp32_precision": precision}
    if kind == "cuda":
        flags["allow_bf16_reduced_precision_reduction"] = False
    for _ in range(300):
        before, after = draw.choices(CHANGES, k=draw.randrange(5)), draw.choices(CHANGES, k=5)
        product = matmul_flags(torch.device(kind), **flags)
        assert history(before, product, after) == history(before, nullcontext(), after)


def test_tf32_can_be_turned_off_after_a_product():
    backends.fp32_precision = "tf32"
    lab.gemm(torch.ones(4, 4), torch.ones(4, 4))
    backends.fp32_precision = "ieee"
    assert backends.mkldnn.matmul.fp32_precision == CUDA.fp32_precision == "ieee"
