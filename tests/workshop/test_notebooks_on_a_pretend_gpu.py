"""Every notebook's cells and controls under CUDA's rules. See `pretend_gpu` for what that can show."""

import ast
import re
from types import SimpleNamespace

import pytest
import torch
from stand_ins.pretend_gpu import pretend_gpu
from torch.nn.attention import SDPBackend, sdpa_kernel

import precision_lab as lab
from precision_lab.views.explore import Explorer
from precision_lab.views.shared.view import View
from precision_lab.workshop import notebooks

pytestmark = pytest.mark.slow
SHORTER = {"steps=400": "steps=2", '"200"': '"2"', "lab.training(": "training(", "layers.12.": "layers.0."}
SHORTER |= {"h[3]": "h[0]", "h.3.": "h.0.", "h.2.mlp": "h.0.attn", "range(32)": "range(0, 32, 9)"}
FEWER_KEYS = {"32768": "384", "65536": "640", "131072": "1024"}
ON_MODELS = "model", "design_a_recipe", "invent_a_recipe", "watch_a_run"


@pytest.fixture(autouse=True)
def _restore_attention_flags():
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION]):
        yield


@pytest.fixture
def tiny_models(monkeypatch):
    """The notebooks' own architectures, with one narrow block of random weights."""
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1, "num_key_value_heads": 2}
    dense = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    moe = transformers.GraniteMoeForCausalLM(transformers.GraniteMoeConfig(**sizes, num_local_experts=4))
    gpt2 = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=128, n_embd=32, n_layer=1, n_head=2)
    )

    def tokenize(text, **_):
        return SimpleNamespace(input_ids=torch.tensor([list(text.encode()[:256])]) % 128)

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda name: tokenize)
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM,
        "from_pretrained",
        lambda name, **_: (moe if "granite" in name else gpt2 if "gpt2" in name else dense).eval(),
    )


def training(*arguments, **settings):
    view = lab.training(*arguments, **settings, steps=2)
    view._thread.join()
    assert view._rows and view._device == "cuda"
    return view


def results_of(path):
    names = {"display": lambda *shown: repr(shown), "training": training}
    for source in (cell.source for cell in notebooks.read(path).cells if cell.cell_type == "code"):
        for long, short in (FEWER_KEYS if path.stem == "10_long_context" else SHORTER).items():
            source = source.replace(long, short)
        *statements, last = ast.parse(source).body
        is_shown = isinstance(last, ast.Expr)
        exec(compile(ast.Module(statements if is_shown else [*statements, last], []), "cell", "exec"), names)
        if is_shown:
            yield eval(compile(ast.Expression(last.value), "cell", "eval"), names)


def operate(view):
    """Each control in turn, at its far end."""
    view.start()
    assert not view.error
    for name, control in view.controls.items():
        start = control.value
        options = getattr(control, "_options_values", [not start] if isinstance(start, bool) else [])
        for value in [option for option in options if option != start][-1:]:
            view.set(**{name: value})
            assert not re.match(r"\w+Error", view.error), (name, value, view.error)  # a refusal has no prefix
            control.value = start


@pytest.mark.parametrize("path", sorted(notebooks.FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_uses_the_gpu_and_says_so(path, request, capsys, short_contexts):
    if path.stem in ON_MODELS:
        request.getfixturevalue("tiny_models")
    with pretend_gpu() as gpu:
        lab.default_device()
        gpu.waits = 0
        for result in results_of(path):
            assert "same device" not in repr(result) and "to numpy" not in repr(result)
            if isinstance(result, Explorer):
                for tab in result.tabs.children:
                    operate(tab)
            elif isinstance(result, View):
                operate(result)
    assert capsys.readouterr().out.startswith("Running on the GPU (Pretend GPU).\n")
    assert gpu.waits  # for a result that was on the device


def test_the_audit_notebook_finds_the_same_faults_on_a_gpu():
    """There AdamW takes its `foreach` form."""
    with pretend_gpu():
        reports = list(results_of(notebooks.FOLDER / "audit.ipynb"))[:4]
    assert [report.verdict for report in reports] == ["faulty", "clean", "faulty", "inconclusive"]
    kinds = [[finding.kind for finding in report.findings] for report in reports]
    assert kinds == [["rounded_then_widened"], [], ["absorbed_update"], []]
    assert "_foreach_" in repr(reports[2]) and "not shadowed" not in repr(reports).lower()
