"""The Triton kernels of a program, against the same work done a matrix at a time by the CPU's loops."""

import random

import numpy as np
import pytest
import torch
from stand_ins import operand_kernels

import precision_lab as lab
from precision_lab.core.backends.programs.gpu import padded_target
from precision_lab.core.backends.programs.request import dense_target, job_for
from precision_lab.core.kernels import drivers, jobs

pytestmark = pytest.mark.parametrize(
    "device",
    [pytest.param("triton", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
    indirect=True,
)
NVFP4 = lab.recipe("nvfp4")
QUANTIZERS = [
    *(lab.SCHEMES[name] for name in ("fp8", "fp8_rowwise", "fp8_block", "mxfp8", "mxfp4", "int4", "nf4")),
    lab.Scheme("e4m3", (128, 128), "pow2"),
    lab.Scheme("e5m2", (4, 256)),
    lab.Scheme("e4m3", (-1, 1), rounding="stochastic"),
    lab.Scheme("fp16", scale=1.0),
    lab.Scheme("e2m1", (1, 16), "e4m3", tensor_scale=0.001),
    lab.Delayed("e5m2", margin=1),
    NVFP4.fprop.right,
    NVFP4.dgrad.left,
    NVFP4.wgrad.left,
]


def uneven(*shape):
    return torch.randn(shape) * torch.randn(shape).mul(1.5).exp2()


def random_operand(draw, quantizer, device):
    """A job and its operand: a matrix, a stack of weights, or the tokens of several experts."""
    scheme, counts = quantizer.scheme, [draw.choice([0, 1, 16, 37, 130]) for _ in range(2)] + [5]
    kind = draw.choice(["matrix", "tokens"] if scheme.hadamard else ["matrix", "stack", "tokens"])
    rows, columns = draw.choice([1, 24, 70, 136]), draw.choice([7, 64, 136, 260])
    if scheme.hadamard:  # a product pads its operands to whole runs
        rows, *counts = (length + -length % 16 for length in (rows, *counts))
    x = uneven(
        *{"matrix": (rows, columns), "stack": (3, rows, columns), "tokens": (sum(counts) + 2, columns)}[kind]
    )
    x *= draw.choice([1, 1, 2.0**-80, 2.0**70])
    if draw.random() < 0.3:
        x.view(-1)[:: draw.choice([3, 500])] = draw.choice([0, torch.nan, torch.inf])
    x = x.to(device, draw.choice([torch.float32, torch.bfloat16]))
    is_transposed = bool(scheme.hadamard) or draw.random() < 0.5
    x, matrices = x.mT if is_transposed else x, 1 if kind == "matrix" else 3
    if scheme.hadamard and x.is_contiguous() and kind == "matrix":
        return random_operand(draw, quantizer, device)
    job = job_for(x, scheme, quantizer.rule, int(is_transposed) if kind == "tokens" else None, matrices)
    targets, scales = [dense_target(x.shape, job.stack.is_transposed, torch.float32)], None
    if kind == "matrix" and scheme.format.bits == 8 and draw.random() < 0.7:
        targets.append(padded_target(x.shape, 16, scheme.format.dtype, jobs.ELEMENTS))
        blocks = [
            1 if side == -1 else -(-length // side)
            for side, length in zip(scheme.block or (-1, -1), x.shape, strict=True)
        ]
        scales = dense_target(blocks, draw.random() < 0.5, torch.float32)
    elif scheme.fits_bfloat16:
        targets.insert(0, dense_target(x.shape, job.stack.is_transposed, torch.bfloat16, jobs.UNSCALED))
        scales = jobs.Target((matrices,), (1,), torch.float32)
    ends = None if kind == "matrix" else torch.tensor(counts).cumsum(0).int()
    keys = jobs.seed_keys(range(matrices)) if scheme.rounding == "stochastic" else None
    history = (
        (torch.tensor([0, 3.0, 0.5, 0]), torch.tensor([1, 3, 2][:matrices]).int())
        if quantizer.has_state
        else None
    )
    return job._replace(targets=tuple(targets), scales=scales), x, ends, keys, history


def results(cast, cases, device):
    operands = []
    for job, x, ends, keys, history in cases:
        *targets, scales = (
            t and torch.empty_strided(t.shape, t.strides, dtype=t.dtype, device=device).fill_(torch.nan)
            for t in (*job.targets, job.scales)
        )
        totals = torch.zeros(job.stack.matrices, jobs.TOTALS, dtype=torch.float64, device=device)
        inputs = jobs.CastInputs(
            totals,
            ends if ends is None else ends.to(device),
            keys,
            history and tuple(y.to(device) for y in history),
        )
        operands.append((x.to(device), targets, scales, inputs))
    cast(
        tuple(
            job._replace(rotation=None if job.rotation is None else job.rotation.to(device))
            for job, *_ in cases
        ),
        operands,
    )
    return [
        ([y.float().cpu() for y in (*targets, scales) if y is not None], inputs.totals.cpu())
        for _, targets, scales, inputs in operands
    ]


@pytest.mark.parametrize("quantizer", QUANTIZERS, ids=lambda quantizer: quantizer.describe())
@pytest.mark.parametrize("seed", range(2))
def test_a_cast_writes_the_cpus_bits_and_statistics(quantizer, seed, device):
    draw = random.Random(f"{quantizer} {seed}")
    cases = [
        random_operand(draw, each, device) for each in (quantizer, draw.choice(QUANTIZERS))[: 1 + seed % 2]
    ]
    got, expected = (
        results(drivers.load("gpu.operands").cast, cases, device),
        results(operand_kernels.cast, cases, "cpu"),
    )
    for (tensors, totals), (wanted, wanted_totals) in zip(got, expected, strict=True):
        torch.testing.assert_close(tensors, wanted, rtol=0, atol=0, equal_nan=True)
        exact = [*range(5), jobs.AMAX, jobs.SCALE]
        assert torch.equal(totals[:, exact], wanted_totals[:, exact])
        np.testing.assert_allclose(totals[:, [5, 7, 8, 9]], wanted_totals[:, [5, 7, 8, 9]], rtol=1e-5)
        assert ((totals - wanted_totals)[:, 6].abs() <= 1e-4 * wanted_totals[:, 7:10].sum(1).sqrt()).all()


def test_a_program_takes_several_tiles_of_a_large_matrix(device, monkeypatch):
    driver, x = drivers.load("gpu.operands"), uneven(70, 321).to(device)
    monkeypatch.setattr(driver, "PROGRAMS", 3)
    job = job_for(x, NVFP4.fprop.left, NVFP4.fprop.left.rule, None, 1)
    cases = [(job._replace(targets=(dense_target(x.shape, False, torch.float32),)), x, None, None, None)]
    torch.testing.assert_close(
        results(driver.cast, cases, device), results(operand_kernels.cast, cases, "cpu"), rtol=1e-5, atol=1e-4
    )


@pytest.mark.parametrize("scheme", ["fp8", "mxfp8", "nvfp4"])
@pytest.mark.parametrize(("columns", "ends"), [(1, None), (136, None), (70, [3, 3, 68])])
def test_a_cast_adds_up_the_squares_of_each_row(scheme, columns, ends, device):
    x, scheme = uneven(70, columns) * torch.logspace(-36, 20, 70)[:, None], lab.SCHEMES[scheme]
    x[5], matrices, found = 0, 3 if ends else 1, []
    job = job_for(x, scheme, scheme.rule, 0 if ends else None, matrices)
    job = job._replace(targets=(dense_target((70, 2), False, torch.float64, jobs.ROW_SQUARES),))
    for cast, place in (drivers.load("gpu.operands").cast, device), (operand_kernels.cast, "cpu"):
        squares = torch.zeros(70, 2, dtype=torch.float64, device=place)
        totals = squares.new_zeros(matrices, jobs.TOTALS)
        inputs = jobs.CastInputs(totals, ends and torch.tensor(ends, dtype=torch.int32, device=place))
        cast((job,), [(x.to(place), [squares], None, inputs)])
        found.append(squares.cpu())
    torch.testing.assert_close(*found, rtol=1e-5, atol=0)


@pytest.mark.parametrize("seed", range(18))
def test_one_product_serves_a_matrix_and_every_form_of_a_stack(seed, device):
    draw, dtype = random.Random(seed), [torch.bfloat16, torch.float32][seed % 2]
    counts = [draw.choice([0, 1, 20, 140]) for _ in range(3)]
    tokens, (m, n, k) = sum(counts) + 3, (draw.choice([1, 24, 70, 136]) for _ in range(3))
    shapes = [
        ((m, k), (n, k), (m, n)),
        ((tokens, k), (3, n, k), (tokens, n)),
        ((m, tokens), (n, tokens), (3, m, n)),
    ]
    a, b, out = (uneven(*shape).to(dtype) for shape in shapes[seed % 3])
    a, b, out = (x.mT.contiguous().mT if draw.random() < 0.5 else x for x in (a, b, out.float()))
    ends = torch.tensor(counts).cumsum(0).int() if seed % 3 else None
    scales = [draw.choice([None, torch.rand(3) + 0.5]) for _ in range(2)]
    addend = draw.choice([None, uneven(n), uneven(m, n)]) if ends is None else None
    arguments, bound = (a, scales[0], b, scales[1], addend, ends), torch.empty_like(out)
    got = out.to(device).fill_(torch.nan).clone()
    drivers.load("gpu.product").multiply(got, *(x if x is None else x.to(device) for x in arguments))
    operand_kernels.multiply(out, *arguments)
    operand_kernels.multiply(bound, *(x.abs() if x is not None and x is not ends else x for x in arguments))
    assert ((got.cpu() - out).abs() <= 2e-6 * bound).all()


def test_ends_that_make_no_sense_reach_no_other_memory(device):
    memory = torch.full((3, 40, 16), 7.0, device=device)
    a, b = torch.ones(40, 8, device=device), torch.ones(3, 16, 8, device=device)
    ends = torch.tensor([500, -3, 20], dtype=torch.int32, device=device)
    drivers.load("gpu.product").multiply(memory[1], a, None, b, None, None, ends)
    assert (memory[::2] == 7).all() and set(memory[1].unique().tolist()) <= {0, 7, 8}
