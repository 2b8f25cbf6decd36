"""torch's attention kernels run one at a time or are refused, and `verify` tells sound ones from faulty."""

import pytest
import torch
from stand_ins.attention_kernels import ENABLED
from stand_ins.cuda_card import cuda_stand_in

import precision_lab as lab
from precision_lab.core.backends.torch_cuda import attention
from precision_lab.core.backends.torch_cuda.attention import KERNELS, torch_attention
from precision_lab.core.formats import BF16, FP16, FP32
from precision_lab.tools.verify import verify


def report_of(capability=(9, 0), only="", **behaviour):
    with cuda_stand_in() as card:
        card.capability, report = capability, verify.VerifyReport({}, {})
        vars(card.attention).update(behaviour)
        trials = verify.attention.trials(torch.device("cpu"), 64)
        verify.run_trials((trial for trial in trials if trial[0].real.endswith(only)), report)
    assert report.checks and not any(check.error for check in report.checks)
    return report


@pytest.mark.parametrize(
    ("capability", "tile", "backwards"),
    [((8, 0), 32, False), ((9, 0), 128, True), ((10, 0), 176, True), ((12, 0), 256, False)],
)
def test_a_kernel_may_choose_its_tiles_and_their_order(capability, tile, backwards):
    checks = report_of(capability, "flash", tile=tile, backwards=backwards).checks
    assert len(checks) == 4 and all(check.difference < 0.75 * check.tolerance for check in checks)


@pytest.mark.parametrize(
    ("fault", "failed"),
    [
        (
            {"p_dtype": torch.float8_e4m3fn},
            {"causal attention, bf16", "causal attention, fp16", "long attention, fp16"},
        ),
        ({"p_dtype": torch.bfloat16}, {"causal attention, fp16"}),
        ({"accumulator": torch.float16}, {"long attention, fp16"}),
        ({"accumulator": torch.bfloat16}, {"long attention, bf16", "long attention, fp16"}),
        ({"keys_ahead": 1}, {"causal attention, bf16", "causal attention, fp16"}),
        ({"drops_a_partial_tile": True}, {"causal attention, bf16", "causal attention, fp16"}),
    ],
)
def test_a_faulty_kernel_fails(fault, failed):
    assert failed <= {check.op for check in report_of(only="cuDNN", **fault).checks if not check.passed}


def test_an_old_card_checks_what_it_has_and_lists_the_rest():
    report = report_of((7, 0))
    assert report.passed and [check.real for check in report.checks] == ["torch memory-efficient"] * 2
    assert len(report.unchecked) == 10
    assert report.unchecked[0] == "causal attention, bf16 on torch flash: torch says: it needs sm80"


def test_only_the_named_kernel_runs_and_torchs_flags_come_back():
    x, before = torch.randn(1, 1, 16, 24).mT, [is_enabled() for is_enabled in ENABLED.values()]
    with cuda_stand_in() as card:
        results = [torch_attention(x, x, x, kernel, FP16) for kernel in KERNELS]
    assert card.attention.ran == [(name, torch.float16) for name in ("flash", "mem_efficient", "cudnn")]
    exact = (x @ x.mT / 4).softmax(-1) @ x
    assert all((result - exact).norm() < 2**-9 * exact.norm() for result in results)
    assert [is_enabled() for is_enabled in ENABLED.values()] == before


def test_what_cannot_run_is_refused_with_the_reason(monkeypatch):
    def no_plan(*_, **__):
        raise RuntimeError("cuDNN Frontend error: No valid execution plans built.")

    x = torch.randn(1, 1, 4, 16)
    with pytest.raises(lab.Unsupported, match="need CUDA"):
        torch_attention(x, x, x, "flash", BF16)
    with cuda_stand_in(), monkeypatch.context() as patch:
        with pytest.raises(lab.Unsupported, match="not fp32"):
            torch_attention(x, x, x, "flash", FP32)
        with pytest.raises(lab.Unsupported, match=r"multiples of 8$"):
            torch_attention(x, x, x[..., :5], "cuDNN", BF16)
        patch.setattr(attention, "scaled_dot_product_attention", no_plan)
        with pytest.raises(lab.Unsupported, match="no execution plan"):
            torch_attention(x, x, x, "cuDNN", BF16)


def test_the_reason_is_read_from_torchs_own_warnings(monkeypatch, capfd):
    """With no stand-in, torch's CPU kernel refuses unequal head sizes as the CUDA one does."""
    monkeypatch.setattr(attention, "require_cuda", lambda x: None)
    x = torch.randn(1, 1, 4, 16)
    with pytest.raises(lab.Unsupported, match=r"torch says: .*same last dimension"):
        torch_attention(x, x, x[..., :8], "flash", BF16)
    assert not capfd.readouterr().err


@pytest.mark.gpu
def test_the_cards_own_kernels_pass():
    report = verify.VerifyReport({}, {})
    verify.run_trials(verify.attention.trials(torch.device("cuda"), 1024), report)
    assert report.checks and report.passed
