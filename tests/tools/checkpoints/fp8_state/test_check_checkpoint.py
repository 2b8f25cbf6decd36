import io
import math
import os
import pickle
import random
import time
import tracemalloc

import numpy as np
import pytest
import torch
from harness.processes import TESTS, require_sources, run_python

import precision_lab as lab
from precision_lab import cli
from precision_lab.tools.checkpoints.fp8_state.extra_state import decode
from precision_lab.tools.checkpoints.load import Tensors

EMPTY = torch.empty(0, dtype=torch.uint8)


@pytest.fixture(scope="module")
def te_folder(tmp_path_factory):
    require_sources("te")
    folder = tmp_path_factory.mktemp("te")
    run_python(TESTS / "builders" / "te_checkpoints.py", folder)
    return folder


def as_tensor(data):
    return torch.tensor(list(data), dtype=torch.uint8)


def as_stream(state):
    torch.save(state, stream := io.BytesIO())
    return stream


def sample_state(checkpoint, layer=0):
    return pickle.loads(checkpoint[f"layers.{layer}._extra_state"].numpy().tobytes())


def flagged(*checkpoints):
    return [(f.module, f.tensor, f.problem) for f in lab.check_checkpoint(*checkpoints).findings]


@pytest.mark.parametrize(("name", "gradients"), [("hybrid", "e5m2"), ("e4m3", "e4m3"), ("short", "e5m2")])
def test_healthy_state_has_no_findings(te_folder, name, gradients):
    report = lab.check_checkpoint(te_folder / f"{name}.pt")
    table = report.table()
    assert report.findings == [] and len(table) == 30 and table.amax.count() == 10
    assert set(table[table.tensor.str.startswith("grad")].format) == {gradients}


def test_stateless_recipes_are_healthy(te_folder):
    report = lab.check_checkpoint(te_folder / "current.pt")
    assert report.findings == [] and report.table().empty and "no delayed-scaling state" in repr(report)
    pickled = as_tensor((te_folder / "stateless.pickle").read_bytes())
    assert flagged(torch.load(te_folder / "hybrid.pt") | {"linear._extra_state": pickled}) == []


@pytest.mark.parametrize(
    ("key", "tensor"),
    [
        *((key, "weight") for key in ("linear.weight", "qkv.key_weight", "op.weight")),
        ("mlp.fc1_weight", "weight[0]"),
        ("mlp.fc2_weight", "weight[1]"),
        ("experts.weight2", "weight[2]"),
        ("grouped.weight1", "weight[1]"),
    ],
)
def test_each_weight_meets_its_own_scale(te_folder, key, tensor):
    checkpoint = torch.load(te_folder / "hybrid.pt")
    checkpoint[key] = checkpoint[key] * 3
    assert flagged(checkpoint) == [(key.split(".")[0], tensor, "clips")]


def test_experts_in_one_parameter(te_folder):
    checkpoint = torch.load(te_folder / "hybrid.pt")
    checkpoint["experts.weight"] = torch.stack([checkpoint.pop(f"experts.weight{n}") for n in range(3)])
    checkpoint["experts.weight"][1] *= 3
    assert flagged(checkpoint) == [("experts", "weight[1]", "clips")]


def not_judged(checkpoint):
    return {
        (row.module, row.tensor)
        for row in lab.check_checkpoint(checkpoint).table().itertuples()
        if row.not_judged
    }


def test_unused_state_is_no_fault_and_is_not_called_clean(te_folder):
    report = lab.check_checkpoint(path := te_folder / "unused.pt")
    assert report.findings == [] and cli.main(["checkpoint", str(path)]) == 0
    assert not_judged(path) == {
        ("attention", "state"),
        ("head", "state"),
        ("frozen", "grad_output"),
        ("teacher", "grad_output"),
        ("idle", "input[1]"),
        ("idle", "grad_output[1]"),
        ("cast.1.basic_ops.0", "input"),
    }
    for shown in repr(report), report._repr_html_():
        assert "no findings, 7 not judged" in shown and "fp8_dpa" in shown


def test_scales_that_cannot_be_compared_with_anything_are_not_judged(te_folder):
    assert flagged(te_folder / "custom.pt") == [] and not_judged(te_folder / "custom.pt") == {
        ("linear", "state")
    }
    assert {tensor.partition("[")[0] for _, tensor in not_judged(te_folder / "short.pt")} == {
        "input",
        "grad_output",
    }


@pytest.mark.parametrize(
    ("key", "module", "tensor"),
    [
        ("frozen.weight", "frozen", "weight"),
        ("teacher.weight", "teacher", "weight"),
        ("idle.weight1", "idle", "weight[1]"),
        *((f"by_role.weight{n}", "by_role", f"weight[{n}]") for n in range(3)),
        ("cast.1.basic_ops.0.weight", "cast.1.basic_ops.0", "weight"),
    ],
)
def test_faults_are_found_beside_unused_state(te_folder, key, module, tensor):
    checkpoint = torch.load(te_folder / "unused.pt")
    checkpoint[key] = checkpoint[key] * 3
    assert flagged(checkpoint) == [(module, tensor, "clips")]


def test_lost_state_is_found_beside_unused_state(te_folder):
    checkpoint = torch.load(te_folder / "unused.pt")
    assert flagged(checkpoint | {"blocks.1._extra_state": EMPTY}) == [("blocks.1", "state", "missing")]
    reset = checkpoint | {"idle._extra_state": torch.load(te_folder / "reset.pt")["_extra_state"]}
    roles = "input", "weight", "grad_output"
    assert set(flagged(reset)) == {("idle", f"{role}[{n}]", "default") for role in roles for n in range(3)}


@pytest.mark.parametrize("recipe", ["delayed", "current"])
def test_fp8_attention(te_folder, recipe):
    assert flagged(te_folder / f"{recipe}_attention.pt") == []
    faults = [("", "s", "not finite"), ("", "dp", "not finite")]
    assert flagged(te_folder / f"{recipe}_attention_faulty.pt") == faults
    # Scales in attention do not mean that the linear layers should have some.
    faulty = torch.load(te_folder / f"{recipe}_attention_faulty.pt")
    assert flagged(faulty | {"linear.weight": torch.ones(4, 4), "linear._extra_state": EMPTY}) == faults


def test_attention_that_asks_for_fp8_needs_scales(te_folder):
    table = lab.check_checkpoint(te_folder / "delayed_attention.pt").table().query("module == 'attention'")
    assert list(table.tensor) == ["qkv", "o", "s", "dqkv", "do", "dp"] and (table.scale != 1).all()
    assert flagged(te_folder / "delayed_attention_reset.pt") == [
        ("", role, "default") for role in ("qkv", "o", "s")
    ]


def test_attention_from_a_release_that_left_no_mark(te_folder):
    data = torch.load(te_folder / "unused.pt")["attention._extra_state"].numpy().tobytes()
    checkpoint = {"_extra_state": as_tensor(data.replace(b"local_recipes", b"other_setting"))}
    assert flagged(checkpoint) == [] and not_judged(checkpoint) == {("", "state")}


def test_float8_tensors_load_dequantised(te_folder):
    loaded = lab.load(te_folder / "float8.pt")
    for name, format in ("kFloat8E4M3", "e4m3"), ("kFloat8E5M2", "e5m2"):
        assert loaded[name].tolist() == [[0.25, -0.5], [0.125, 112]] and format in loaded.notes[name]


def test_predictions_match_a_torch_cast():
    checkpoint = lab.samples.stale_checkpoint()
    report = lab.check_checkpoint(checkpoint)
    assert [(f.module, f.problem) for f in report.findings] == [
        ("layers.1", "clips"),
        ("layers.2", "flushes"),
        *[("layers.3", "default")] * 3,
    ]
    assert {finding.kind for finding in report.findings} == {"bad_scale"}
    rows = report.table().query("tensor == 'weight'")
    for layer, row in zip(range(4), rows.itertuples(), strict=True):
        x = checkpoint[f"layers.{layer}.weight"] * sample_state(checkpoint, layer)["scale_fwd"][1]
        cast = x.clamp(-448, 448).to(torch.float8_e4m3fn).float()
        expected = (x.abs() > 448).float().mean(), (cast == 0).float().mean(), (cast - x).norm() / x.norm()
        got = row.clipped_fraction, row.flushed_fraction, row.rel_error
        assert got == pytest.approx([float(value) for value in expected], rel=1e-3, abs=2e-5)


@pytest.mark.parametrize(
    ("growth", "problem"),
    [(1.1, ""), (1.5, "clips"), (1e-3, ""), (1e-4, "flushes"), (0, ""), (math.nan, "bad weights")],
)
def test_only_harmful_drift_is_flagged(growth, problem):
    checkpoint = lab.samples.stale_checkpoint(healthy=True)
    checkpoint["layers.0.weight"] *= growth
    assert flagged(checkpoint) == [("layers.0", "weight", problem)] * bool(problem)


@pytest.mark.parametrize("pack", [as_stream, lambda state: as_tensor(pickle.dumps(state))])
@pytest.mark.parametrize(
    ("key", "index", "value", "tensor", "problem"),
    [
        *(("scale_fwd", 1, value, "weight", "not finite") for value in (math.nan, math.inf, 0, -1)),
        ("amax_history_bwd", (3, 0), math.inf, "grad_output", "not finite"),
        ("scale_fwd", 0, 1, "input", "default"),
        ("scale_fwd", 0, 1000, "input", "clips"),
        ("scale_bwd", 0, 1e-3, "grad_output", "flushes"),
    ],
)
def test_bad_state_in_either_encoding(pack, key, index, value, tensor, problem, tmp_path):
    checkpoint = lab.samples.stale_checkpoint(healthy=True)
    state = sample_state(checkpoint)
    state[key][index] = value
    checkpoint["layers.0._extra_state"] = pack(state)
    torch.save({"model": checkpoint}, tmp_path / "a.pt")
    assert (
        flagged({"model": checkpoint}) == flagged(tmp_path / "a.pt") == [("model.layers.0", tensor, problem)]
    )


def test_a_spike_in_the_history_matters_only_under_max(te_folder):
    for name, expected in ("hybrid", ["flushes"]), ("e4m3", []):
        checkpoint = torch.load(te_folder / f"{name}.pt")
        data = checkpoint["linear._extra_state"].numpy().tobytes()
        old, spike = (np.float32(x).tobytes() for x in (decode(data).forward[0].history[-2], 1e9))
        assert data.count(old) == 1
        checkpoint["linear._extra_state"] = as_tensor(data.replace(old, spike))
        assert [problem for *_, problem in flagged(checkpoint)] == expected


def test_missing_state():
    whole = lab.samples.stale_checkpoint(healthy=True)
    checkpoint = whole | {"layers.1._extra_state": EMPTY, "layers.2._extra_state": as_stream(None)}
    del checkpoint["layers.0._extra_state"]
    assert flagged(checkpoint) == [(f"layers.{n}", "state", "missing") for n in range(3)]
    stripped = {name: x for name, x in whole.items() if "weight" in name}
    assert flagged(stripped) == [] and len(flagged(whole, stripped)) == 4


def test_each_stack_is_read_once(te_folder, monkeypatch):
    layer = {key[4:]: x for key, x in torch.load(te_folder / "hybrid.pt").items() if key.startswith("mlp.")}
    stacked = {f"_extra_state/shard_{n}_12.0": layer["_extra_state"] for n in range(12)}
    stacked |= {key: layer[key].repeat(12, 1, 1) for key in ("fc1_weight", "fc2_weight")}
    reads, read = [], Tensors.__getitem__
    monkeypatch.setattr(Tensors, "__getitem__", lambda self, name: reads.append(name) or read(self, name))
    assert lab.check_checkpoint(stacked).table().amax.count() == 24 and sorted(reads) == sorted(stacked)


def test_two_checkpoints_show_what_changed():
    before, after = lab.samples.stale_checkpoint(healthy=True), lab.samples.stale_checkpoint()
    report = lab.check_checkpoint(before, after)
    changes = report.changes().set_index(["module", "tensor", "what"])
    first, second = changes.loc["layers.1", "weight", "amax"]
    assert second / first == pytest.approx(10) and "layers.0" not in changes.index.levels[0]
    assert {finding.checkpoint for finding in report.findings} == {"second"}
    assert lab.check_checkpoint(after, after).changes().empty
    html = lab.check_checkpoint({"<i>": after}, before)._repr_html_()
    assert "&lt;i&gt;.layers.1" in html and "<i>" not in html


def test_the_command(tmp_path, capsys):
    good, bad = str(tmp_path / "good.pt"), str(tmp_path / "bad.pt")
    torch.save(lab.samples.stale_checkpoint(healthy=True), good)
    torch.save(lab.samples.stale_checkpoint(), bad)
    assert [cli.main(["checkpoint", *paths]) for paths in ([good], [bad], [good, bad])] == [0, 1, 1]
    assert "layers.1 weight: amax" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        cli.main(["checkpoint", str(tmp_path / "absent.pt")])


CODES = torch.full((4, 8), 448.0).to(torch.float8_e4m3fn)
SCALED = {"a.weight": CODES, "a.weight_scale": torch.tensor(0.5)}


@pytest.mark.parametrize(
    ("checkpoint", "left_out"),
    [
        ({"a.weight": torch.ones(4, 8)}, set()),
        (SCALED, {("a", "weight")}),
        ({"a.weight": torch.ones(4, 8, dtype=torch.int8)}, {("a", "weight")}),
        ({"a.w1": CODES}, {("a", "w1")}),
        (SCALED | {"a.weight_scale": torch.ones(3)}, {("a", "weight")}),
    ],
)
def test_a_file_with_nothing_to_judge_is_not_called_clean(checkpoint, left_out, tmp_path):
    torch.save(checkpoint, path := tmp_path / "a.pt")
    for report in lab.check_checkpoint(path), lab.check_checkpoint(checkpoint, path):
        assert not report.is_conclusive and "inconclusive" in repr(report)
        assert "no findings" not in repr(report) + report._repr_html_()
    assert not_judged(path) == left_out and cli.main(["checkpoint", str(path)]) == 3


@pytest.mark.parametrize("beside", ["nothing", "scaled weights", "healthy state"])
@pytest.mark.parametrize("name", ["weight", "down_proj"])
def test_a_weight_that_has_lost_its_scale_is_a_finding(name, beside, tmp_path):
    others = {"scaled weights": SCALED, "healthy state": lab.samples.stale_checkpoint(healthy=True)}
    torch.save({f"b.{name}": CODES} | others.get(beside, {}), path := tmp_path / "a.pt")
    assert flagged(path) == [("b", name, "no scale")] and cli.main(["checkpoint", str(path)]) == 1


@pytest.mark.parametrize("pack", [as_stream, lambda state: as_tensor(pickle.dumps(state))])
def test_a_pickle_with_a_side_effect_does_not_run(pack, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    checkpoint = lab.samples.stale_checkpoint(healthy=True)
    checkpoint["layers.0._extra_state"] = pack(sample_state(checkpoint) | {"extra": MakesFolder()})
    checkpoint["layers.1._extra_state"] = pack(MakesFolder())
    (finding,) = lab.check_checkpoint(checkpoint).findings
    assert finding.kind == "unreadable_state" and "mkdir" in finding.evidence
    assert not (tmp_path / "ran").exists()


def mutations(data, draw, count):
    for _ in range(count):
        mutated = bytearray(data)
        for _ in range(draw.randint(1, 3)):
            at, size = draw.randrange(len(mutated)), draw.randint(1, 8)
            edits = draw.randbytes(size), b"\xff" * size, b"", data[draw.randrange(len(data)) :][:size]
            mutated[at : at + size] = draw.choice(edits)
        yield bytes(mutated)


@pytest.mark.filterwarnings("ignore:.*invalid.* escape sequence")
def test_mutated_states_give_a_result_or_a_clear_error(te_folder):
    draw, checkpoint = random.Random(0), torch.load(te_folder / "e4m3.pt")
    seeds = [checkpoint[f"{layer}._extra_state"].numpy().tobytes() for layer in ("mlp", "op")]
    seeds.append(as_stream(sample_state(lab.samples.stale_checkpoint())).getvalue())
    cases = [data for seed in seeds for data in mutations(seed, draw, 200)]
    # A huge memo index, a huge length, and a key of 2**60 nested parts.
    cases += [b"\x80\x04Nr\xff\xff\xff\x7f.", b"\x80\x04\x8e" + (2**40).to_bytes(8, "little")]
    cases.append(b"\x80\x04}Nq\0" + b"h\0\x86q\0" * 60 + b"Ns.")
    readable, slowest = [], 0
    tracemalloc.start()
    try:
        for data in cases:
            start = time.thread_time()
            try:
                decode(data)
                readable.append(data)
            except ValueError as error:
                assert "truncated or damaged" in str(error) or "is not supported" in str(error)
            slowest = max(slowest, time.thread_time() - start)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert slowest < 2 and peak < 2**24 and 50 < len(readable) < len(cases) - 50
    for data in readable:
        layer = {"weight": checkpoint["op.weight"], "_extra_state": as_tensor(data)}
        assert "checked" in repr(lab.check_checkpoint(layer))


def test_a_state_cast_with_the_weights_is_unreadable():
    cast = {name: x.bfloat16() for name, x in lab.samples.stale_checkpoint().items()}
    assert {finding.kind for finding in lab.check_checkpoint(cast).findings} == {"unreadable_state"}
