"""The lessons' cells run in any order, their controls work, and their prose says what is measured."""

import itertools
import math
import re
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp
from workshop.lesson_cells import LESSONS, run_cell, sources

import precision_lab as lab
from precision_lab import workshop
from precision_lab.views.shared.view import View
from precision_lab.workshop.mysteries import MYSTERIES
from precision_lab.workshop.questions import QUESTIONS

pytestmark = pytest.mark.slow
each_lesson = pytest.mark.parametrize("number", LESSONS)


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
                assert not re.search(
                    r"\de[-+]\d|\b(inf|nan)\b|\b0\.0+%|(?<![\d,.])1 (scale|value|step)s", view.sentence
                )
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


def the_mean_shrinks_and_the_needle_survives():
    text = workshop.haystack(32768, 0.2)
    result = lab.attention(text.q, text.k, text.v, "fp8", hardware="h100")
    lost, word = (result.exact - result.values).float(), text.words[text.needles]
    parts = torch.linalg.lstsq(torch.stack([text.mean.expand_as(word), word], 2), lost[..., None]).solution
    of_the_mean, of_the_needle = parts.mean(0)
    shares = (text.q @ text.k.T / 32**0.5).softmax(1).amax(1)
    return of_the_mean > 0.25 and abs(of_the_needle) < 0.2 / 5 and (shares - 0.2).abs().max() < 0.02


def on_an_h100(mean, inputs="fp8"):
    q, k, v = (lesson(10)[0][name][:32768] for name in "qkv")
    return lab.attention(q, k, v + mean, inputs, hardware="h100")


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
        "1 1.0 0.0001": lambda: (
            said(2, "descent")[1] == said(2, "descent", keep_in="fp16")[1] == 1
            and abs(said(2, "descent", rounding="stochastic")[1] - 0.9) < 0.05
        ),
        "3": lambda: torch.finfo(BF16).eps / torch.finfo(FP16).eps == 2**3,
        "1 512": lambda: all(
            rounded(x * (1 + s / 513), BF16) == x for x in (1, 1.5, 1.9921875) for s in (1, -1)
        ),
        "": lambda: said(2, "scaled")[1] > 50 and said(2, "scaled", log2_loss_scale=44)[3] > 50,
    },
    3: {
        "0.5 64 128": lambda: torch.arange(64, 128, 0.01).to(BF16).unique().diff().eq(0.5).all(),
        "1": lambda: (
            bars(3, "distil")[0] < 0.01 < 0.04 < bars(3, "distil")[1] < 0.23
            and bars(3, "distil", logit_size=30, teacher_distance=1)[1] > 0.04
            and bars(3, "distil", logit_size=1, teacher_distance=1)[1] < 0.01
            and bars(3, "the_test", "rand")[1] > bars(3, "the_test", "randn")[1] > 0.04
        ),
    },
    4: {
        "0.2": lambda: "within 0.2%" in lesson(4)[1][-1].measured,
        "2,816": lambda: bars(4, "split") == pytest.approx([0.144, 0.043], abs=0.001),  # as an H200 gave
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
        "3": lambda: (
            said(5, "first_step", record_amax_on_copy=True)[0] < 3
            and said(5, "first_step", loaded_std=2e-5)[0] < 3
            and said(5, "over_steps", margin=4)[0] < 3
            and [said(5, "over_steps", history=history)[2:] for history in (1, 8, 1024)] == [[1], [8], []]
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
        "ranking": lambda: (
            (t := lab.studies.compare_schemes(lab.samples.llm()["mlp_activation"])).rel_error["nvfp4"]
            < t.rel_error["mxfp8"]
            and t.balanced_error["nvfp4"] > t.balanced_error["mxfp8"]
        ),
        "2.7": lambda: all(
            typical(n) == pytest.approx(0.027, abs=1e-3) for n in ("fp8_rowwise", "fp8_block", "mxfp8")
        ),
    },
    7: {
        "256": lambda: counts_up_to(BF16) == 256,
        "1": lambda: workshop.specimens.frequencies(128).max() == 1,
        "2": lambda: bars(7, "choose", cast_positions=False)[0] < 0.02 < bars(7, "choose")[0],
        "": lambda: (
            max(bars(7, "rope", "cos and sin")) < 0.003
            and min(bars(7, "rope", name)[2] for name in ("positions", "frequencies")) > 0.5
        ),
    },
    8: {
        "": lambda: (
            7 < said(8, "what_it_selects")[0] / said(8, "what_it_selects")[1] < 9
            and "products stay fp8" in lesson(8)[0]["flags"]("fp8", "fp16")[1]
        )
    },
    9: {
        "": lambda: ((s := MYSTERIES["attend"].inputs()["scores far apart"][0]) - s.amax(0)).exp().eq(0).any()
    },
    10: {
        "91 13 89": lambda: re.search(  # the report's scores, which nothing here can measure
            r"from 91% to 13%.*back to 89%",
            (Path(__file__).parents[2] / "docs/guides/attention.md").read_text("utf-8"),
            re.DOTALL,
        ),
        "13": lambda: fraction_bits("h100") == 13,
        "1 16,384": lambda: (
            bars(10, "all_ones") == [1, 0.5, 0.25, 0.125]
            and bars(10, "all_ones", promote_every=32768) == [1, 0.5, 0.5, 0.5]
            and bars(10, "all_ones", promote_every=128) == bars(10, "all_ones", "b200") == [1] * 4
        ),
        "0": lambda: (
            max(errors := said(10, "against_length", mean_of_values=0)[1:]) < 1.05 * min(errors)
            and (result := on_an_h100(mean=0)).stats.accumulation_error < result.stats.rel_error / 5
            and result.exact.abs().mean() < 0.02
        ),
        "scales": lambda: (
            (errors := said(10, "against_length"))[1] > 100 * max(errors[2:])
            and said(10, "against_length", finer_scales=True)[1] == pytest.approx(errors[1], rel=0.02)
            and (blocks := on_an_h100(0.5, "fp8_block")).stats.rel_error < 0.005
            and "promoted" in blocks.kernel
        ),
        "32": lambda: (
            bars(10, "needles", 2048) == bars(10, "needles", needle_share="50%") == [32] * 4
            and (found := bars(10, "needles")).pop(2) < 16
            and found == [32] * 3
            and the_mean_shrinks_and_the_needle_survives()
        ),
        "512 41 2.21 9.19": lambda: (  # the card's own figures are held in tests/recordings
            (errors := bars(10, "clipping"))[0] > 0.4 > 10 * errors[1]
            and said(10, "clipping", causal=True)[0] == 0
            and max(bars(10, "clipping", causal=True)) < 0.05
        ),
        "2": lambda: "within 2%" in lesson(10)[1][-1].measured,
    },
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
    ("at", "kind"), [(1, "overflow"), (3, "cancellation"), (4, "no fault"), (5, "absorbed_update")]
)
def test_the_mysteries(at, kind):
    view = lesson(9)[1][at]
    for guess in "underflow", kind:
        view.set(your_diagnosis=guess, ask_the_auditor=False)
        assert ("Yes" in view.as_html()) == (guess == kind)
    view.set(your_diagnosis="?")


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


def marks(view):
    """Where the number line draws each kind of mark, and what its axis calls that place."""
    axis = view.spec["layout"]["xaxis"]
    ticks = dict(zip(axis["tickvals"], axis["ticktext"], strict=True))
    traces = [trace for trace in view.spec["data"] if trace["name"] in ("stored", "wanted")]
    return {trace["name"]: ticks.get(trace["x"][0], trace["x"][0]) for trace in traces}


@pytest.mark.parametrize(
    ("value", "format", "sentence", "drawn"),
    [
        (257, "bf16", "257 becomes 256,", {"stored": "256", "wanted": 257}),
        (7e4, "fp16", "70,000 overflows to ∞.", {"stored": "∞", "wanted": "70,000<br>(not to scale)"}),
        (-65530, "fp16", "-65,530 overflows to -∞.", {"stored": "-∞", "wanted": -65530}),
        (-500, "e4m3", "-500 becomes NaN.", {"wanted": "-500<br>(not to scale)"}),
        (300, "e2m1", "300 becomes 6.", {"stored": "6", "wanted": "300<br>(not to scale)"}),
        (1e-8, "fp16", "1×10⁻⁸ is flushed to 0.", {"stored": "0", "wanted": 1e-8}),
    ],
)
def test_the_number_line_draws_what_it_says(value, format, sentence, drawn):
    view = lab.number_line(value, format)
    assert view.sentence.startswith(sentence) and marks(view) == drawn


def test_bits_that_mean_nan_mark_no_number():
    view = lab.number_line(1.5, "bf16")
    view.set(**{"bit 14": True})
    assert view.sentence.startswith("These bits mean NaN.") and marks(view) == {}


def test_only_scales_that_lose_nothing_are_said_to():
    lossless = [scale for scale in range(0, 45, 4) if not any(said(2, "scaled", log2_loss_scale=scale))]
    assert lossless == [20, 24, 28, 32]


@pytest.mark.parametrize("inputs", ["fp8", "bf16", "fp16"])
def test_each_line_of_gpus_has_its_own_colour(inputs):
    figure = lesson(4)[0]["against_k"](inputs)[0]
    colours = {line.line.color for line in figure.data}
    assert len(colours) == len(figure.data) > 1
    assert {label.bordercolor for label in figure.layout.annotations[1:]} == colours


def test_a_crash_is_explained_and_not_drawn():
    for settings, cause in ({"cast_grid": True}, "grid"), ({"cast_pixels": False}, "pixels"):
        figure, sentence = lesson(7)[0]["choose"](**settings)
        assert figure is None and cause in sentence
    assert lab.figures.bars({"a": math.nan, "b": 2}).data[0].x == (0, 2)


def test_the_table_of_flags_and_the_exercise_agree():
    def from_the_table(precision, dtype):
        name = next(
            (name for name in ("fp32", "bf16", "fp16") if lab.FORMATS[name].dtype == dtype), "not given"
        )
        return lesson(8)[0]["flags"](precision, name)[0].param_dtype.dtype

    assert workshop.check("resolve", from_the_table)


def test_a_widget_shows_one_line_of_a_long_error():
    def fails():
        raise NotImplementedError("No kernel.\n" * 40)

    assert lab.interact(fails).error == "NotImplementedError: No kernel."
