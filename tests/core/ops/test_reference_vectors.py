"""Cases recorded from Transformer Engine's, torchao's and microxcaling's own code."""

import re

import numpy as np
import torch
from oracles.plain_ops import numpy

import precision_lab as lab


def scheme_for(recipe):
    format = re.search(r"e\dm\d|$", recipe)[0] or "e2m1"
    size = re.search(r"(\d+)x(\d+)", recipe)
    block = tuple(map(int, size.groups())) if size else None
    if recipe.startswith("nvfp4"):
        return lab.Scheme(format, block, "e4m3", hadamard=recipe.endswith("rht"))
    if recipe.startswith("mx"):
        block = block or ((32, 1) if recipe.endswith("col") else (1, 32))
        return lab.Scheme(format, block, "e8m0_up" if "rceil" in recipe else "e8m0_floor")
    return lab.Scheme(format, block, recipe.rsplit("_", 1)[1])


def assert_case(case, rows=..., **fields):
    for field, got in fields.items():
        np.testing.assert_array_equal(numpy(got), case(field)[rows], err_msg=f"{case.name}/{field}")


def check_delayed(case, x):
    format, algo, margin = re.match(r"delayed_(\w{4})_(\w+)_m(\d)", case.name).groups()
    scaler = lab.DelayedScaler(format, case("history").shape[1], algo, int(margin))
    for step, row in enumerate(x):
        q = scaler.quantize(row)
        scaler.update()
        assert_case(case, step, q=q.elements, dq=q.values, scale=q.scales[0], history=scaler.amax_history)
        assert scaler.encode_scale == case("next_encode_scale")[step]


def test_all_212_cases(reference, device):
    vectors = reference("recipe_vectors.npz")
    names = sorted({key.split("/")[0] for key in vectors})
    assert len(names) == 212
    for name in names:

        def case(field, name=name):
            return vectors[f"{name}/{field}"]

        case.name = name
        x = torch.from_numpy(case("x")).to(device)
        if name.startswith("delayed"):
            check_delayed(case, x)
            continue
        scheme = scheme_for(name.split(".")[0])
        q = lab.quantize(x.T if scheme.hadamard else x, scheme)
        assert_case(case, q=q.elements, scale=q.scales, dq=q.values)
        if scheme.hadamard:
            assert_case(case, rht=q.source)
        if name.startswith("nvfp4"):
            assert q.stats.amax == case("amax")[0]
