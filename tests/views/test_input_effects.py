"""The input-casting tab, and the effects that it measures."""

import math

import pytest
import torch
from torch import nn

import precision_lab as lab


def tab(inputs=None, function=None):
    view = lab.explore(torch.ones(1), inputs=inputs, function=function).inputs
    view.start()
    return view


def bars(view):
    names = [name.strip() for name in view.spec["layout"]["yaxis"]["ticktext"]]
    return dict(zip(names, view.spec["data"][0]["x"], strict=True))


def test_the_samples_frequencies_do_the_most_harm_and_the_advice_holds():
    view, rope = tab(), lab.samples.model_inputs()["rope"]
    angles = [
        rope["positions"][-256:, None] * f.float() for f in (rope["inv_freq"], rope["inv_freq"].bfloat16())
    ]
    turned = 2 * ((angles[0] - angles[1]) / 2).sin()  # the chord by which each pair of channels moves
    assert bars(view)["rope.inv_freq"] == pytest.approx(turned.square().mean().sqrt().item(), rel=0.03)
    advice, promised = view.sentence.partition("Keep")[2], view.sentence.split()[-1]
    view.set(**{name: True for name in view.controls if name[:4] == "keep" and name[5:] in advice})
    assert f"by {promised} No single" in view.sentence and float(promised[:-2]) < 0.5


def test_without_a_function_no_input_is_called_safe_or_worst():
    view = tab({"inv_freq": torch.tensor([0.3]), "t": torch.tensor([937.0])})
    assert "not measured" in view.sentence and "inv_freq" not in view.sentence


def test_keeping_a_name_keeps_no_namesake_further_down():
    t = torch.tensor([937.0])
    view = tab(inputs := {"timestep": t, "cond": {"timestep": t}})
    view.set(**{"keep timestep": True})
    exec(view.code.partition("print")[0], names := {"inputs": inputs})
    assert [leaf.action for leaf in names["result"].leaves] == ["kept", "cast"]
    assert bars(view)["timestep"] is None and bars(view)["cond.timestep"]


class Wave(nn.Module):
    def forward(self, x, t):
        return x * t.sin()


@pytest.mark.parametrize(
    ("inputs", "function"),
    [
        (lambda x, t: {"x": x, "t": t}, Wave()),
        (lambda x, t: (x, t), Wave()),
        (lambda x, t: {"x": x, "t": t}, lambda batch: {"y": Wave()(**batch), "note": "text"}),
        (lambda x, t: [x, t], lambda pair: Wave()(*pair).item()),
        (lambda x, t: [x, t], lambda x, t: (torch.ones(1), Wave()(x, t).numpy())),
        (lambda x, t: [x, t], lambda x, t: x.mul_(t.sin_())),
        (lambda x, t: [x, t], lambda x, t: x * t.sin() * torch.rand(1)),
        (lambda x, t: [x, t], lambda x, t: torch.cat([x * t.sin(), torch.tensor([-math.inf])])),
    ],
)
def test_a_function_is_measured_however_it_is_written(inputs, function):
    x, t, state = torch.tensor([2.0]), torch.tensor([937.0]), torch.get_rng_state()
    errors = lab.studies.InputEffects(function, inputs(x, t)).table("bf16").error.tolist()
    assert errors == [0, pytest.approx(abs(math.sin(936) / math.sin(937) - 1), rel=1e-5)]
    assert (x, t) == (2, 937) and torch.equal(state, torch.get_rng_state())


def test_a_result_that_breaks_is_named():
    view = tab({"mask": torch.tensor([-1e9, -1e9])}, lambda mask: {"weights": mask.softmax(0)})
    view.set(format="fp16")
    assert "breaks the result “weights”" in view.sentence and "Keep mask" in view.sentence


def test_a_function_that_cannot_be_measured_says_why():
    calls = []
    for function, message in (
        (lambda x: None, "returns no tensor"),
        (lambda x: calls.append(x) or x * len(calls), "another result on the same inputs"),
        (lambda x: x[5], "IndexError"),
    ):
        assert message in tab(torch.ones(2), function).error
    with pytest.raises(ValueError, match="come with the inputs"):
        lab.explore(function=Wave())
