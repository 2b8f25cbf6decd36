"""The lessons' cells run in any order, their controls work, and their prose says what is measured."""

import ast
import itertools
import math
import re
from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp

import precision_lab as lab
from precision_lab import workshop
from precision_lab.widgets.view import View
from precision_lab.workshop import notebooks
from precision_lab.workshop.questions import QUESTIONS

LESSONS = {int(path.name[:2]): path for path in notebooks.lessons()[1:]}
each_lesson = pytest.mark.parametrize("number", LESSONS)


def sources(number, kind):
    return [cell.source for cell in notebooks.read(LESSONS[number]).cells if cell.cell_type == kind]


def run_cell(source, names):
    *statements, last = ast.parse(source).body
    exec(compile(ast.Module(statements, []), "cell", "exec"), names)
    return eval(compile(ast.Expression(last.value), "cell", "eval"), names)


def shown(result):
    return (
        (result.sentence, result.spec, result.error)
        if isinstance(result, View)
        else getattr(result, "passed", None)
    )


@cache
def lesson(number):
    names = {}
    return names, [run_cell(source, names) for source in sources(number, "code")]


def bars(number, function, *args, **settings):
    return list(lesson(number)[0][function](*args, **settings)[0].data[0].x)


def said(number, function, **settings):
    """The numbers in a widget's sentence."""
    sentence = lesson(number)[0][function](**settings)[1]
    return [float(n.replace(",", "")) for n in re.findall(r"(?<![\w.])\d[\d,]*\.?\d*(?:e-\d+)?", sentence)]


@each_lesson
def test_cells_give_the_same_in_reverse_order(number):
    (first, *rest), names = sources(number, "code"), {}
    rest = [source for source in rest if "lab.train(" not in source]  # which test_train.py shows to repeat
    expected = dict(zip(sources(number, "code"), lesson(number)[1], strict=True))
    for source in [first, *reversed(rest)]:
        assert shown(run_cell(source, names)) == shown(expected[source])


@each_lesson
def test_every_setting_of_every_control_draws(number):
    views = [result for result in lesson(number)[1] if isinstance(result, View)]
    for view in views:
        for name, control in view.controls.items():
            start = control.value
            values = getattr(
                control, "_options_values", [not start] if isinstance(start, bool) else [0.1, -7e4, 0]
            )
            for value in values:
                view.set(**{name: value})
                assert view.sentence and not view.error, (name, value, view.error)
            view.set(**{name: start})
    assert views


@each_lesson
def test_each_has_a_prediction_an_unsolved_repair_and_an_ending(number):
    checks = [result for result in lesson(number)[1] if isinstance(result, workshop.Check)]
    assert len(checks) == (number != 9) and not any(checks)
    topic = re.search(r'predict\("(\w+)"\)', "".join(sources(number, "code")))[1]
    assert sum(reply.startswith("Yes") for reply in QUESTIONS[topic][1].values()) == 1
    assert all(
        part in sources(number, "markdown")[-1] for part in ("Rule", "Its limit", "```python", "https://")
    )


def rounded(value, dtype):
    return torch.tensor(float(value)).to(dtype).item()


def counts_up_to(dtype):
    return next(n for n in itertools.count() if rounded(n + 1, dtype) != n + 1)


def typical(scheme):
    return lab.studies.median_row_error(lab.quantize(lab.samples.llm()["mlp_activation"], scheme))


def fraction_bits(gpu):
    return next(core.fraction_bits for core in lab.GPUS[gpu].cores if lab.FORMATS["e4m3"] in core.formats)


BF16, FP16 = torch.bfloat16, torch.float16
# For each lesson, every number of its prose and its prediction, with what makes it true.
CLAIMS = {
    1: {
        "257 256": lambda: rounded(257, BF16) == 256 == counts_up_to(BF16) and rounded(257, FP16) == 257,
        "2,048": lambda: counts_up_to(FP16) == 2048,
        "16": lambda: torch.finfo(BF16).bits == torch.finfo(FP16).bits == 16,
        "70,000 70000 70,144": lambda: (rounded(7e4, BF16), rounded(7e4, FP16)) == (70144, math.inf),
        "65,504": lambda: torch.finfo(FP16).max == 65504,
        "12 128 60,000": lambda: workshop.check("twelve_bits", lab.Format(5, 6)),
    },
    2: {
        "1.0": lambda: (
            said(2, "descent")[0] == said(2, "descent", keep_in="fp16")[0] == 1
            and abs(said(2, "descent", rounding="stochastic")[0] - 0.9) < 0.05
        ),
        "3": lambda: torch.finfo(BF16).eps / torch.finfo(FP16).eps == 2**3,
        "1 512": lambda: all(
            rounded(x * (1 + s / 513), BF16) == x for x in (1, 1.5, 1.9921875) for s in (1, -1)
        ),
        "": lambda: (
            said(2, "scaled", log2_loss_scale=24) == [0, 0] and said(2, "scaled", log2_loss_scale=44)[1] > 50
        ),
    },
    3: {
        "0.5 64 128": lambda: torch.arange(64, 128, 0.01).to(BF16).unique().diff().eq(0.5).all(),
        "": lambda: (
            bars(3, "distil")[0] < 0.01 < 0.04 < bars(3, "distil")[1] < 0.23
            and bars(3, "distil", logit_size=30, teacher_distance=1)[1] > 0.04
            and bars(3, "distil", logit_size=1, teacher_distance=1)[1] < 0.01
            and bars(3, "the_test", "rand")[1] > bars(3, "the_test", "randn")[1] > 0.04
        ),
    },
    4: {
        "13 25": lambda: (fraction_bits("h100"), fraction_bits("b200")) == (13, 25),
        "": lambda: (
            said(4, "against_k")[1]
            > 100 * said(4, "against_k", promote_every=128)[1]
            > said(4, "against_k")[2]
            and said(4, "against_k", mixed_signs=True)[1] < said(4, "against_k")[1] / 10
            and (
                g := lab.gemm(
                    torch.randn(16, 4096), torch.randn(4096, 16), inputs="fp8", hardware="h100"
                ).stats
            ).input_error
            > g.accumulation_error
        ),
    },
    5: {
        "0.02 10": lambda: (
            said(5, "first_step", loaded_std=0.2)[0] > 60 and said(5, "first_step", loaded_std=0.002)[0] < 3
        ),
        "": lambda: (
            said(5, "first_step", record_amax_on_copy=True)[0] < 3
            and said(5, "first_step", loaded_std=2e-5)[0] < 3
            and said(5, "over_steps", margin=4)[0] < 3
            and all(
                bars(5, "still_broken", case)[0] > 0.5 for case in ("a load in mid-run", "a write to a view")
            )
        ),
    },
    6: {
        "50,000": lambda: (
            (x := lab.samples.llm()["mlp_activation"].float().abs()).max() / x.median() > 50_000
        ),
        "12": lambda: lab.FORMATS["e2m1"].max / lab.FORMATS["e2m1"].min_subnormal == 6 / 0.5,
        "": lambda: (
            said(6, "one_scale")[0] < 4
            and said(6, "one_scale")[1] == 100
            and 0.5
            < lab.quantize(
                lab.samples.llm()["mlp_activation"], lab.Scheme("e2m1", (1, -1))
            ).stats.flushed_fraction
            < 0.55
        ),
        "32 8 16": lambda: (
            [lab.SCHEMES[n].bits_per_value for n in ("mxfp8", "mxfp4", "nvfp4")] == [8.25, 4.25, 4.5]
        ),
        "10 4.5": lambda: typical("nvfp4") < 0.1 < typical("mxfp4"),
        "2.7": lambda: all(
            typical(n) == pytest.approx(0.027, abs=1e-3) for n in ("fp8_rowwise", "fp8_block", "mxfp8")
        ),
    },
    7: {
        "256": lambda: counts_up_to(BF16) == 256,
        "1": lambda: workshop.specimens.frequencies(128).max() == 1,
        "": lambda: bars(7, "rope")[1] < 0.003 and min(bars(7, "rope")[2:]) > 0.5,
    },
    8: {
        "": lambda: (
            said(8, "what_it_selects") == [8]
            and "products stay fp8" in lesson(8)[0]["flags"]("fp8", "fp16")[1]
        )
    },
    9: {"": lambda: ((s := workshop.MYSTERIES["attend"][0]()[0]) - s.amax(0)).exp().eq(0).any()},
}


@each_lesson
def test_every_number_in_the_prose_is_true(number):
    topic = re.search(r'predict\("(\w+)"\)', "".join(sources(number, "code")))[1]
    question, replies = QUESTIONS[topic]
    prose = " ".join([*sources(number, "markdown"), question, *replies, *replies.values()])
    prose = re.sub(r"```.*?```|`.*?`|\[.*?\]\(.*?\)", "", prose, flags=re.DOTALL)
    assert set(re.findall(r"(?<![\w.,])\d(?:[\d,.]*\d)?(?!\w)", prose)) <= set(
        " ".join(CLAIMS[number]).split()
    )
    assert [numbers for numbers, holds in CLAIMS[number].items() if not holds()] == []


def test_the_old_test_fails_only_with_both_changes():
    for inputs, oracle, tolerance in itertools.product(
        ["rand", "randn"], ["cast the result", "float64"], ["atol=5e-3", "1%"]
    ):
        fails = "FAILS" in lesson(3)[0]["the_test"](inputs, oracle, tolerance)[1]
        assert fails == (oracle == "float64" and tolerance == "1%")


@pytest.mark.parametrize(
    ("at", "kind"), [(0, "overflow"), (2, "cancellation"), (3, "no fault"), (4, "absorbed_update")]
)
def test_the_mysteries(at, kind):
    view = lesson(9)[1][at]
    for guess in "underflow", kind:
        view.set(your_diagnosis=guess, ask_the_auditor=False)
        assert ("Yes" in view._detail.value) == (guess == kind)
    view.set(your_diagnosis="?")


def test_a_mystery_is_repaired_only_by_the_right_answer():
    for repair, right in (lambda x: x.std(1, correction=0), True), (lambda x: x[:, 0] * 0, False):
        repair.__name__ = "spread"
        view = workshop.mystery(repair)
        view.set(your_diagnosis="no fault")
        assert ("Yes" in view._detail.value) == right


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore")
def test_the_policies_do_what_the_real_wrappers_do(one_rank):
    batch = workshop.vision_batch()
    first = fsdp.FullyShardedDataParallel(
        workshop.VisionModel(), mixed_precision=fsdp.MixedPrecision(BF16), device_id=torch.device("cpu")
    )
    assert torch.equal(first(**batch), workshop.run_under("FSDP1", batch))
    second, mesh = workshop.VisionModel(), dist.init_device_mesh("cpu", (1,))
    for module in second.attention, second:
        fsdp.fully_shard(module, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(BF16))
    for run in lambda: second(**batch), lambda: workshop.run_under("FSDP2", batch):
        with pytest.raises(TypeError, match="needs float32 tables"):
            run()
    errors = [
        workshop.score_error(workshop.run_under(name, batch)) for name in ("FSDP1", "autocast", "selective")
    ]
    assert errors[0] > 0.3 and max(errors[1:]) < 0.01


@pytest.mark.parametrize(
    "name", [name for name, format in lab.FORMATS.items() if format.dtype and format.bits <= 16]
)
def test_bit_patterns_are_torchs(name):
    format = lab.FORMATS[name]
    codes = torch.arange(0, 2**format.bits, 1 + 16 * (format.bits > 8))
    values = codes.to(torch.uint8 if format.bits == 8 else torch.uint16).view(format.dtype).double().tolist()
    for code, value in zip(codes.tolist(), values, strict=True):
        assert repr(format.decode(code)) == repr(value)
        assert (
            math.isnan(format.decode(format.encode(value)))
            if math.isnan(value)
            else format.encode(value) == code
        )
    with pytest.raises(ValueError, match="does not hold"):
        format.encode(0.1)


def stochastic_descent(weight, step, steps):
    for seed in range(steps):
        weight = lab.cast(weight.float() - step, "bf16", "stochastic", seed=seed)
    return weight.bfloat16()


@pytest.mark.parametrize(
    ("exercise", "answer", "right"),
    [
        ("descend", stochastic_descent, True),
        ("descend", lambda weight, step, steps: weight.float() - step * steps, False),
        ("long_sum", lambda a, b: (a @ b).half().float(), False),
        ("long_sum", lambda a, b: a @ b, False),
        (
            "long_sum",
            lambda a, b: lab.gemm(a, b, inputs="e4m3", hardware="h100", promote_every=32).values,
            True,
        ),
        ("load", lambda scaler, w: scaler.record_amax(1000.0) or scaler.update() or scaler.copy_in(w), False),
        ("head", lambda x, w: None, False),
    ],
)
def test_checks_take_other_repairs_and_refuse_near_misses(exercise, answer, right):
    assert workshop.check(exercise, answer).passed == right
