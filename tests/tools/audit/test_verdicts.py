"""The verdict, the suspects and the fixes, each against the experiment that it promises."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import precision_lab as lab

BF16 = torch.bfloat16


def test_a_tolerance_decides_the_verdict():
    x, w = torch.randn(16, 64).to(BF16), torch.randn(64, 16).to(BF16)
    assert lab.audit(torch.mm, x, w).verdict == "clean"
    strict = lab.audit(torch.mm, x, w, tolerance=1e-4)
    assert strict.verdict == "faulty" and strict.findings[0].op == "aten.mm"
    y = 500 + torch.randn(16, 256)
    lenient = lab.audit(lambda: y.square().mean(1) - y.mean(1).square(), tolerance=0.5)
    assert lenient.verdict == "clean" and not lenient.findings
    for wrong in 0, -1, "1%", float("nan"):
        with pytest.raises(ValueError, match="tolerance must be a relative error"):
            lab.audit(torch.exp, x, tolerance=wrong)


class Stack(nn.Module):
    """Each of its lines can be kept wide by name."""

    def __init__(self, wide=()):
        super().__init__()
        torch.manual_seed(0)
        self.weights, self.wide = nn.Parameter((torch.randn(3, 64, 64) / 8).to(BF16), False), wide

    def forward(self, x):
        a, b, c = self.weights.float()
        x = (x @ a).tanh()
        x = x + 4
        shifted = x if "shifted" in self.wide else x.to(BF16).float()
        x = (shifted - 4) @ b
        plain = x if "plain" in self.wide else x.to(BF16).float()
        return plain @ c


def test_the_first_suspect_survives_the_experiment():
    x = torch.randn(64, 64)
    report, exact = lab.audit(Stack(), x), Stack(("shifted", "plain"))(x)
    first, second = report.suspects[:2]
    assert first.code.startswith("shifted =") and second.code.startswith("plain =")
    assert (first.needed, second.needed) == (True, False)
    squares = [float((Stack(wide)(x) - exact).square().sum()) for wide in ((), ("plain",))]
    assert first.share == pytest.approx(squares[1] / squares[0], abs=0.05)
    assert sum(each.share for each in report.suspects) == pytest.approx(1)
    assert report.error_when_wide < report.errors["the result"] / 2


def test_a_mixture_of_experts_gets_suspects_and_its_flipped_choices():
    routers, experts = torch.randn(6, 32, 16).to(BF16), (torch.randn(6, 16, 32, 32) / 5).to(BF16)

    def forward(x, choices):
        for router, stack in zip(routers.to(x), experts.to(x), strict=True):
            choices.append(chosen := (F.rms_norm(x, (32,)) @ router).topk(2).indices)
            x = x + torch.einsum("ti,tkio->to", x.tanh(), stack[chosen])
        return x

    x, real, exact = torch.randn(256, 32).to(BF16), [], []
    report = lab.audit(forward, x, real)
    forward(x.double(), exact)
    changed = sum(
        int((a.sort().values != b.sort().values).any(1).sum()) for a, b in zip(real, exact, strict=True)
    )
    assert [(each.op, each.changed, each.total) for each in report.flips] == [("aten.topk", changed, 6 * 256)]
    assert report.verdict == "inconclusive" and report.errors["the result"] > 0.1
    assert report.suspects[0].needed and report.error_when_wide <= report.errors["the result"] / 2
    assert "chose differently" in repr(report) and report.remedy in repr(report)


def test_log_probabilities_are_judged_in_nats():
    states, head = torch.randn(32, 64).to(BF16), torch.randn(64, 4096).to(BF16)
    tokens = torch.randint(4096, (32, 1))

    def log_probs(x, dtype=torch.float32):
        return (x @ head.to(x)).to(dtype).log_softmax(-1).gather(1, tokens)

    report = lab.audit(log_probs, states, BF16)
    nats = float((report.result - log_probs(states.double(), torch.float64)).square().mean().sqrt())
    assert report.errors["the result"] == pytest.approx(nats) and nats > 0.04 and report.verdict != "clean"
    assert "nats" in repr(report)
    gap = lab.audit(lambda: log_probs(states.float()) - torch.cat([log_probs(states.float())]))
    assert gap.verdict == "clean"


SMALL = torch.logspace(-3.5, -2.5, 64).to(BF16)
LARGE = torch.linspace(-30, 30, 64).half()


@pytest.mark.parametrize(
    ("x", "faulty", "cure", "cured"),
    [
        (SMALL, lambda x: x.exp() - 1, "expm1", torch.expm1),
        (SMALL, lambda x: (1 + x).log(), "log1p", torch.log1p),
        (LARGE, lambda x: (1 + x.exp()).log(), "softplus", F.softplus),
        (LARGE, lambda x: x.softmax(0).log(), "log_softmax", lambda x: x.log_softmax(0)),
        (LARGE, lambda x: x.sigmoid().log(), "logsigmoid", F.logsigmoid),
        (LARGE, lambda x: x.exp().sum().log(), "logsumexp", lambda x: x.logsumexp(0)),
    ],
)
def test_a_standard_cure_is_named_and_works(x, faulty, cure, cured):
    assert cure in lab.audit(faulty, x).findings[0].fix
    assert lab.audit(cured, x).verdict == "clean"


def test_a_fix_fits_the_code():
    def through_fp8(x, scale):
        return (x * scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() / scale

    def fix(call):
        return lab.audit(call).findings[0].fix

    x, outliers = torch.randn(64, 64), torch.randn(64, 64).index_fill(0, torch.tensor(0), 1e7)
    assert fix(lambda: through_fp8(x, 2000)).startswith("Derive the scale from the amax")
    assert "It must land within 448" in fix(lambda: through_fp8(x, 2000 / x.abs().max()))
    assert "each row or block" in fix(lambda: through_fp8(outliers, 448 / outliers.abs().max())[1:] * 2)
    assert fix(lambda: torch.tensor([937.3, 999.1], dtype=BF16).cos()).startswith(
        "Make this tensor in float32"
    )
    huge = torch.full((4,), 1e30).to(BF16)
    assert "float64" in fix(lambda: (huge * huge).sqrt())  # float32 has no more range than bf16


def test_a_statement_that_spans_lines_is_quoted_whole():
    def norm(x):
        return x * torch.rsqrt(
            x.pow(2).mean()  # this overflows
            + 1e-6
        )

    code = lab.audit(norm, torch.tensor([300.0, 1]).half()).findings[0].code
    assert code.startswith("return x * torch.rsqrt(\n    x.pow(2)") and code.endswith("+ 1e-6\n)")


def test_a_saved_page_names_its_function(tmp_path):
    page = lab.audit(Stack(), torch.randn(4, 64)).save(tmp_path / "audit.html").read_text("utf-8")
    assert "<title>Audit of Stack</title>" in page and "Plotly.newPlot" in page


@pytest.mark.slow
def test_an_audit_needs_no_plotly():
    code = "import sys, torch, precision_lab; repr(precision_lab.audit(torch.exp, torch.ones(2))); "
    subprocess.run([sys.executable, "-c", code + "assert 'plotly' not in sys.modules"], check=True)


@pytest.mark.parametrize("offset", [30, 300])
def test_the_short_search_for_large_calls_finds_a_loss_of_digits(offset, monkeypatch):
    monkeypatch.setattr("precision_lab.tools.audit.judging.experiments.CHEAP", 0)
    x = offset + torch.randn(64, 64)
    report = lab.audit(lambda: x.to(BF16).float() - offset)
    assert [finding.op for finding in report.findings] == ["aten._to_copy"]
