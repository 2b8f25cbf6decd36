import copy
import gc
import inspect
import weakref
from types import SimpleNamespace

import pytest
import torch
from conftest import torchscript
from plotly.offline import get_plotlyjs
from tools.audit.cases.tuned_on.public_bug_reports import BF16, FP16, Rotary, jsd_inputs, jsd_loss
from torch import nn
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, AutoTokenizer

import precision_lab as lab


class Norm(nn.Module):
    def forward(self, x):
        return x * x.pow(2).mean(-1, keepdim=True).rsqrt()


def test_a_finding_has_its_line_and_merges_layers():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), Norm()) for _ in range(4))).half()
    for layer in model:
        nn.init.constant_(layer[0].bias, 300)
    (finding,) = lab.audit(model, torch.ones(2, 4, dtype=FP16)).findings
    line = inspect.getsourcelines(Norm.forward)[1] + 1
    assert (finding.op, finding.module, finding.count) == ("aten.pow", "*.1", 4)
    assert finding.source == f"{__file__}:{line}" and "x.pow(2)" in finding.code
    assert finding.evidence["error"] == 1 and finding.evidence["removed_fraction"] > 0.99


def test_a_backward_op_is_placed_at_its_forward_line():
    head, x = nn.Linear(8, 8).half(), torch.randn(4, 8).half()

    def step():
        y = head(x)
        (y.float().sum() * 1e-9).backward()

    finding = lab.audit(step).findings[0]
    assert finding.kind == "underflow" and finding.backward and "y.float()" in finding.code


def test_two_faults_are_both_found_worst_first():
    x, t = torch.tensor([300.0, 1], dtype=FP16), torch.tensor([99.0, 101.25, 70.2])
    report = lab.audit(lambda: (t.to(BF16).cos(), Norm()(x)))
    assert [finding.kind for finding in report.findings] == ["overflow", "narrowed_input"]


def test_the_call_happens_once_and_leaves_what_a_plain_call_would():
    def setup():
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)).to(BF16)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

        def step():
            loss = model(torch.randn(16, 8).to(BF16)).square().mean()
            loss.backward()
            optimizer.step()
            return loss

        return model, step

    def state(model, loss):
        return [
            loss,
            *model.state_dict().values(),
            *(p.grad for p in model.parameters()),
            torch.get_rng_state(),
        ]

    model, step = setup()
    plain = state(model, step())
    model, step = setup()
    report = lab.audit(step)
    assert report.findings[0].kind == "absorbed_update"
    assert all(map(torch.equal, plain, state(model, report.result)))
    assert not nn.modules.module._global_forward_hooks


@pytest.mark.parametrize("form", ["module", "state", "tensor"])
def test_an_original_measures_a_buffer_that_was_rounded_earlier(form):
    original = Rotary()
    narrow = copy.deepcopy(original).to(BF16)
    given = {
        "module": original,
        "state": original.state_dict(),
        "tensor": {narrow.inv_freq: original.inv_freq},
    }
    (finding,) = lab.audit(narrow, torch.tensor([8191.0]), high_precision=given[form]).findings
    assert finding.kind == "narrowed_input" and "inv_freq" in finding.explanation
    assert finding.evidence["error"] == pytest.approx((1 + 0.824) / 0.824, rel=0.01)


def test_an_original_that_fits_nothing_is_refused():
    with pytest.raises(ValueError, match="names no tensor"):
        lab.audit(Rotary().to(BF16), torch.ones(1), high_precision={"other": torch.ones(1)})
    with pytest.raises(ValueError, match="has shape"):
        lab.audit(Rotary().to(BF16), torch.ones(1), high_precision={"inv_freq": torch.ones(2)})


def test_a_mismatch_says_where_each_dtype_came_from():
    model, x = nn.ModuleDict({"head": nn.Linear(8, 4, False).to(BF16)}), torch.randn(1, 8)
    model.scale = nn.Parameter(torch.ones(8))
    model.forward = lambda x: model["head"](x.to(BF16) * model.scale)
    (finding,) = lab.audit(model, x).findings
    assert finding.module == "head"
    assert "promoted by aten.mul" in finding.explanation and "parameter scale" in finding.explanation
    assert "parameter head.weight" in finding.explanation


@pytest.mark.parametrize("call", [lambda: torch.ones(2, 3) @ torch.ones(2, 3), lambda: 1 / 0])
def test_other_exceptions_pass_through(call):
    with pytest.raises((RuntimeError, ZeroDivisionError)):
        lab.audit(call)
    assert not torch._C._len_torch_dispatch_stack()


def test_ops_without_a_shadow_are_listed():
    @torch.library.custom_op("example::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def call(x):
        filled = torch.empty(4)
        filled.numpy()[:] = 1
        return double(x + 1) + (x.view(torch.int32) >> 1).view(torch.float32) + filled

    report = lab.audit(call, torch.randn(4))
    assert not report.findings
    assert {op for op, _ in report.unshadowed} == {"example.double", "view.dtype", "NumPy"}


@pytest.mark.parametrize("seed", range(8))
def test_the_shadow_is_the_same_program_in_float64(seed):
    """Views, in-place ops, masks and complex numbers, against the program itself run in float64."""
    torch.manual_seed(seed)
    x, w = torch.randn(6, 8), torch.randn(8, 8)

    def program(x, w):
        y = x @ w
        y[1::2].T.mul_(3).add_(x[0, :, None])
        y[:, 2] = y.diagonal().exp()
        y[y > 1] *= 0.5
        z = torch.view_as_real(torch.view_as_complex(y.view(6, 4, 2)).conj() * 1j).flatten(1)
        return torch.add(z, torch.native_dropout(y, 0.0, True)[0], out=y.new_empty(0)).cumsum(0)

    got, exact = program(x, w).double(), program(x.double(), w.double())
    report = lab.audit(program, x, w)
    assert report.table().rel_error.iloc[-1] == pytest.approx(float((got - exact).norm() / exact.norm()))
    assert not report.unshadowed


def test_html_holds_names_as_text_and_no_weights(tmp_path):
    model = nn.ModuleDict({"<script>": Norm()})
    model.forward = lambda x: model["<script>"](x * model.weight)
    model.weight = nn.Parameter(torch.tensor([300, 1.2344]).half())
    page = lab.audit(model, torch.ones(2).half()).save(tmp_path / "audit.html").read_text("utf-8")
    assert "&lt;script&gt;" in page and "Plotly.newPlot" in page
    own = page.replace(get_plotlyjs(), "")
    assert own.count("<script") == own.count("</script>") == 3 and "1.234" not in own


def test_a_report_keeps_no_tensor_alive():
    x = torch.randn(8)
    report, held = lab.audit(lambda x: float(torch.native_dropout(x, 0.5, True)[0].sum()), x), weakref.ref(x)
    del x
    gc.collect()
    assert held() is None and report.errors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", BF16), ("distilbert/distilgpt2", torch.float32)],
)
def test_language_models_are_quiet_until_a_fault_is_planted(name, dtype):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    ids = AutoTokenizer.from_pretrained(name)(lab.samples.text(), return_tensors="pt").input_ids[:, :96]
    assert not lab.audit(model.requires_grad_(False), ids).findings
    if dtype == BF16:
        assert "inv_freq" in lab.audit(model.to(BF16), ids).findings[0].explanation
    else:
        model.transformer.h[2].ln_1.forward = lambda x: Norm()(x.half()).float()
        assert lab.audit(model, ids).findings[0].op == "aten.pow"


@pytest.mark.slow
def test_logits_on_a_large_offset_are_blamed_on_the_head():
    name = "EleutherAI/pythia-70m"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=BF16).requires_grad_(False)
    ids = AutoTokenizer.from_pretrained(name)(lab.samples.text(), return_tensors="pt").input_ids[:, :32]
    head, report = model.get_output_embeddings(), lab.audit(lambda: model(ids).logits)
    assert [model.get_submodule(finding.module) for finding in report.findings] == [head]
    assert report.errors["the variation in the result"] == pytest.approx(0.52, abs=0.1)
    head.float().register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    assert lab.audit(lambda: model(ids).logits).verdict == "clean"


@pytest.mark.slow
def test_a_vision_transformer_is_quiet():
    model = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224", dtype=BF16)
    pixels = F.interpolate(torch.rand(1, 3, 14, 14), 224, mode="bilinear")
    assert not lab.audit(model.requires_grad_(False), pixels).findings


@pytest.mark.parametrize(("beta", "settings"), [(1, (30,)), (0.5, (30,)), (0.5, (3, 0.1))])
def test_assert_accurate_fails_the_faulty_jsd_whatever_its_oracle(beta, settings):
    x, *rest = jsd_inputs(*settings)

    def faulty(x):
        return jsd_loss(x, *rest, beta, fixed=False)

    def fixed(x):
        return jsd_loss(x, *rest, beta, fixed=True)

    for reference in None, faulty, fixed:
        with pytest.raises(AssertionError, match=r"gradient of input\[0\] .* FAILED"):
            lab.assert_accurate(faulty, x, reference=reference)
        assert lab.assert_accurate(fixed, x, reference=reference)[1].tolerance < 0.1
    assert x.grad is None


@pytest.mark.parametrize("dtype", [torch.float32, FP16, BF16])
@pytest.mark.parametrize("size", [1e-3, 1, 30])
def test_assert_accurate_scales_with_the_format_and_the_data(dtype, size):
    a, b = (torch.randn(32, 512).mul(size**0.5).to(dtype).requires_grad_() for _ in range(2))
    for kernel in lambda a, b: a @ b.T, lambda a, b: F.layer_norm(a[:4], (512,), b[0]):
        assert lab.assert_accurate(kernel, a, b)
    with pytest.raises(AssertionError, match="FAILED"):
        lab.assert_accurate(
            lambda a, b: a * b * (1 + 200 * torch.finfo(dtype).eps), a, b, reference=torch.mul
        )
    with pytest.raises(AssertionError, match=r"gradient of input.1. +100%"):
        lab.assert_accurate(lambda a, b: a * b.detach(), a, b, reference=torch.mul)


def test_assert_accurate_sees_strides_parameters_and_the_incoming_gradient():
    class Forgetful(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.sum())
        backward = staticmethod(lambda _, dy: torch.ones(4))

    x = torch.randn(4, 8)
    with pytest.raises(AssertionError, match="FAILED"):
        lab.assert_accurate(Forgetful.apply, x[0, :4].requires_grad_(), reference=torch.sum)
    with pytest.raises(AssertionError, match="FAILED"):
        lab.assert_accurate(lambda x: x.as_strided(x.shape, (4, 1)) * 2, x[:, :4], reference=lambda x: x * 2)
    with pytest.raises(AssertionError, match="FAILED"):
        lab.assert_accurate(lambda x: x * torch.nan, x)
    assert lab.assert_accurate(nn.Linear(8, 2), x)[1].name == "gradient of weight"


def test_the_gradient_of_a_weight_used_through_a_view_is_judged():
    head, x = nn.Linear(64, 1024, False).to(BF16), 400 * torch.randn(64, 64).to(BF16)
    finding = lab.audit(lambda: head(x).float().logsumexp(-1).mean().backward()).findings[0]
    assert finding.kind == "rounded_then_widened" and "gradient of weight" in finding.explanation


def test_inference_mode_hides_no_cast():
    t = torch.tensor([937.0, 999.0])
    call = torch.inference_mode()(lambda: t.to(BF16).float().cos())
    assert lab.audit(call).findings[0].kind == "narrowed_input"


def test_a_result_inside_a_plain_object_is_judged():
    x = torch.tensor([300.0, 1], dtype=FP16)
    assert lab.audit(lambda: SimpleNamespace(y=Norm()(x))).findings[0].kind == "overflow"


def test_compiled_code_is_still_compiled_afterwards():
    graphs = []
    compiled = torch.compile(lambda x: x.cos() * 2, backend=lambda graph, _: graphs.append(graph) or graph)
    assert lab.audit(compiled, torch.ones(2)).errors
    compiled(torch.ones(2))
    assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "call",
    [
        lambda y: nn.LSTM(32, 4)(y)[0].square().sum().backward(),
        lambda y: torchscript("script")(nn.Linear(32, 4))(y),
        lambda y: (y - y.mean()).mean(),
        lambda y: (y @ y.inverse() - torch.eye(32)).norm(),
        torch.linalg.svd,
    ],
)
def test_unusual_but_healthy_calls(call):
    assert not lab.audit(call, torch.randn(32, 32)).findings


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_a_resnet_is_quiet(dtype):
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50", dtype=dtype)
    pixels = F.interpolate(torch.rand(1, 3, 8, 8), 96, mode="bilinear").to(dtype)
    report = lab.audit(model.requires_grad_(False), pixels)
    assert not report.findings
    assert report.verdict in (["clean", "inconclusive"] if dtype == BF16 else ["clean"])
