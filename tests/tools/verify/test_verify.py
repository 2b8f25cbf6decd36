"""`verify` passes on cards that add as the emulation does, and fails on the others."""

import json

import pytest
import torch
from stand_ins import cuda_card, operand_kernels
from stand_ins.adders import A100, ADA, B200, H100, T4, V100, Adder
from stand_ins.cuda_card import StandIn, cuda_stand_in
from stand_ins.pretend_gpu import pretend_gpu

from precision_lab.cli.verify import _json, _text
from precision_lab.tools.verify import products, verify

CPU = torch.device("cpu")


def checked(capability, adder, *ops):
    """The report of those accumulation checks whose names end in one of `ops`, and the matching rows."""
    with cuda_stand_in() as stand_in:
        stand_in.capability, stand_in.adder, report = capability, adder, verify.VerifyReport({}, {})
        card = verify.Card(CPU, 32, report.fits)
        verify.run_trials((trial for trial in card.trials("torch") if trial[0].op.endswith(ops)), report)
    assert not any(check.error for check in report.checks)
    return report, card.matches


def failures(report):
    return [check.op for check in report.checks if not check.passed]


FP8 = "instruction, fp8", "fp8 fprop, fast", "fp8 dgrad, split"
INSTRUCTIONS = tuple(f"instruction, {name}" for name in ("fp16", "bf16", "tf32", "fp8"))


@pytest.mark.slow
def test_a_whole_run_on_a_faithful_card():
    with cuda_stand_in() as card:
        card.adder = Adder(H100)
        report = verify.verify(CPU, real_kernels=True, size=32)
    assert not failures(report) and report.machine["adds like"] == "h100"
    ran = {check.op for check in report.checks if check.real == "torch"}
    assert {"gemm fp8_block", "layer under fp8", "experts under fp8_rowwise", "long sum, tf32"} <= ran
    assert sum("attention" in check.op for check in report.checks) == 12
    assert {fit.equal_bits for fit in report.fits} == {1}
    stored = json.loads(_json(report))
    fields = {"op", "real", "against", "equal_bits", "difference", "tolerance", "milliseconds", "error"}
    assert stored["version"] == 1 and stored["passed"] and stored["checks"][0].keys() == fields | {"passed"}
    fit = {"op": "long sum, fp8 wgrad, split", "real": "torch", "hardware": ["h100"], "promote_every": 128}
    assert fit | {"equal_bits": 1} in stored["fits"]
    assert "long sum, fp8 wgrad, split torch h100 128 100.00%" in " ".join(_text(report).split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "adder", "ops", "split_k"),
    [
        ((7, 0), Adder(V100, split_k=4), ("fp16",), 2048),
        ((7, 5), Adder(T4), ("fp16",), None),
        ((8, 0), Adder(A100, split_k=16), ("bf16", "instruction, tf32"), 512),
        ((8, 9), Adder(ADA, split_k=2), FP8, 4096),
        ((9, 0), Adder(H100, split_k=3), FP8, 2816),
        ((10, 0), Adder(B200, split_k=5), (*FP8, "mxfp8"), 1664),
        ((12, 0), Adder(B200), (*FP8, "mxfp8", "bf16"), None),
    ],
)
def test_a_card_gives_its_rows_bits_and_its_library_may_split_k(capability, adder, ops, split_k):
    report, _ = checked(capability, adder, *ops)
    assert len(report.checks) >= len(ops) and {check.equal_bits for check in report.checks} == {1}
    splits = {check.against.partition("split_k=")[2] for check in report.checks}
    assert splits == {"", str(split_k or "")} and not failures(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "adder", "ops", "failed"),
    [
        ((9, 0), Adder(), FP8, FP8),
        ((9, 0), Adder(B200), FP8, FP8),
        ((9, 0), Adder(ADA), FP8, FP8),
        ((8, 9), Adder(H100), FP8, FP8),
        ((10, 0), Adder(H100), FP8, FP8),
        ((10, 0), Adder(), (*FP8, "mxfp8"), (*FP8, "instruction, mxfp8", "sum, mxfp8")),
        ((9, 0), Adder(H100, always_fast=True), FP8, FP8[2:]),
        ((9, 0), Adder(H100, always_fast=False), FP8, FP8[1:2]),
        ((9, 0), Adder(H100, interval=256), FP8, FP8[2:]),
        ((9, 0), Adder(H100, backwards=True), FP8[:2], FP8[1:2]),
        ((12, 0), Adder(H100), FP8, FP8),
        ((7, 5), Adder(V100), INSTRUCTIONS, INSTRUCTIONS[:1]),
        ((9, 0), Adder(A100 | {"fp8": H100["fp8"]}), INSTRUCTIONS, INSTRUCTIONS[:3]),
        ((8, 0), Adder(H100), INSTRUCTIONS, INSTRUCTIONS[:3]),
        ((8, 0), Adder(V100), INSTRUCTIONS[:1], INSTRUCTIONS[:1]),
        ((7, 0), Adder(A100), INSTRUCTIONS, INSTRUCTIONS[:1]),
        ((8, 0), Adder(), ("bf16",), ("instruction, bf16", "sum, bf16")),
    ],
)
def test_a_card_that_adds_in_another_way_fails(capability, adder, ops, failed):
    found = failures(checked(capability, adder, *ops)[0])
    assert len(found) == len(failed) and all(op.endswith(failed) for op in found)


@pytest.mark.slow
@pytest.mark.parametrize("interval", [32, 64, 256])
def test_the_interval_of_the_split_accumulator_is_found(interval):
    [fit] = checked((9, 0), Adder(H100, interval), "fp8 wgrad, split")[0].fits
    assert (fit.promote_every, fit.equal_bits) == (interval, 1)


@pytest.mark.parametrize(
    ("capability", "cores", "rows"),
    [
        ((7, 2), T4, ["t4", "a100", "ada"]),
        ((10, 3), B200, ["b200"]),
        ((10, 3), ADA, ["ada"]),
        ((10, 3), H100 | {"fp8": ADA["fp8"]}, []),
        ((7, 2), {"fp16": (8, 21, 23)}, []),
    ],
)
def test_a_card_with_no_row_is_matched_and_cannot_fail(capability, cores, rows):
    report, matches = checked(capability, Adder(cores), *INSTRUCTIONS)
    assert matches == rows and not report.checks and report.fits


def product_failures(capability, *ops):
    with cuda_stand_in() as card:
        card.capability, report = capability, verify.VerifyReport({}, {})
        trials = products.trials(CPU, 128, "torch")
        verify.run_trials((trial for trial in trials if trial[0].op.endswith(ops)), report)
    assert report.checks and not report.unchecked
    return failures(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "name"),
    [((9, 0), "fp8_block"), *(((10, 0), name) for name in ("mxfp8", "mxfp4", "nvfp4"))],
)
def test_a_kernel_that_reads_scales_in_another_order_fails(capability, name, monkeypatch):
    assert not product_failures(capability, name)
    read = cuda_card.block_scales
    monkeypatch.setattr(cuda_card, "block_scales", lambda stored, *rest: read(stored[::-1], *rest))
    assert product_failures(capability, name) == [
        f"gemm {name}",
        f"layer under {name}",
        f"experts under {name}",
    ]


def test_float32_that_is_really_tf32_fails(monkeypatch):
    def cut(x):
        return (x.view(torch.int32) & -(1 << 13)).view(torch.float32)

    # The emulation multiplies on the same card, so it cannot be the judge of this.
    monkeypatch.setattr(
        StandIn, "mm_kernel", lambda self, op, given, a, b: op(a, b) if a.itemsize == 8 else cut(a) @ cut(b)
    )
    assert product_failures((9, 0), "gemm fp32") == ["gemm fp32"]


def test_a_kernel_that_crashes_fails_its_checks_alone(monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm_v2", None)
    assert "experts under fp8_rowwise" in product_failures((9, 0), "fp8_rowwise")
    assert not product_failures((9, 0), "bf16")


def test_a_product_kernel_that_forgets_a_scale_fails(monkeypatch):
    def checked_programs():
        with pretend_gpu():
            report = verify.VerifyReport({}, {})
            verify.run_trials(products.program_trials(torch.device("cuda")), report)
        return len(report.checks), len(failures(report))

    multiply = operand_kernels.multiply
    assert checked_programs() == (3, 0)
    monkeypatch.setattr(operand_kernels, "multiply", lambda out, a, _, *rest: multiply(out, a, None, *rest))
    assert checked_programs() == (3, 3)
