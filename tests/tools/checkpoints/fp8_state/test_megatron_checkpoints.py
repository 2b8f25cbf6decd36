"""`check_checkpoint` on what Megatron's real model and `dist_checkpointing.save` write."""

import json
import random
import sys

import pytest
import torch
from harness.processes import TESTS, require_sources, run_python

import precision_lab as lab

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="forks its second rank")]
EXPERTS = "decoder.layers.mlp.experts.experts"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    require_sources("te", "megatron")
    folder = tmp_path_factory.mktemp("megatron")
    run_python(TESTS / "builders" / "megatron_checkpoints.py", folder)
    return folder


def flagged(*checkpoints):
    return {(f.module, f.tensor, f.problem) for f in lab.check_checkpoint(*checkpoints).findings}


def not_judged(checkpoint):
    return set(lab.check_checkpoint(checkpoint).table().query("not_judged != ''").module)


@pytest.mark.parametrize(
    ("name", "layers"), [("stacked1", 36), ("stacked2", 36), ("sequential", 36), ("one_each", 6)]
)
def test_a_healthy_model_is_judged_whole_and_has_no_findings(folder, name, layers):
    report = lab.check_checkpoint(folder / name)
    assert report.findings == [] and "not judged" not in repr(report)
    assert len(report.table()) == 3 * layers and report.table().amax.count() == layers


def test_a_ranks_plain_state_dict_leaves_out_only_attention(folder):
    attention = {f"model.decoder.layers.{block}.self_attention.core_attention" for block in range(2)}
    assert flagged(folder / "plain2.1.pt") == set() and not_judged(folder / "plain2.1.pt") == attention


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_expert_gets_the_scales_that_it_cast_with(folder, ranks):
    table = lab.check_checkpoint(folder / f"stacked{ranks}").table().set_index(["module", "tensor"])
    live = [
        row
        for rank in range(ranks)
        for row in json.loads((folder / f"scales{ranks}.{rank}.json").read_text())
    ]
    assert len(live) == 32
    for block, layer, expert, scales in live:
        own = table.scale[f"{EXPERTS}.{layer}[{block}, {expert}]"]
        assert own.to_dict() == dict(zip(("input", "weight", "grad_output"), scales, strict=True))


STACKED = (
    "mlp.experts.experts.linear_fc2[1, 5]",
    "mlp.experts.experts.linear_fc1[0, 6]",
    "self_attention.linear_qkv[1]",
)
BLOCKS = (
    "1.mlp.experts.experts.linear_fc2[5]",
    "0.mlp.experts.experts.linear_fc1[6]",
    "1.self_attention.linear_qkv",
)
SINGLE = (
    "1.mlp.experts.experts.5.linear_fc2",
    "0.mlp.experts.experts.6.linear_fc1",
    "1.self_attention.linear_qkv",
)


@pytest.mark.parametrize(
    ("name", "modules"),
    [("faulty1", STACKED), ("faulty2", STACKED), ("faulty_blocks", BLOCKS), ("faulty_singletons", SINGLE)],
)
def test_faults_are_found_on_the_right_layer_and_expert(folder, name, modules):
    faults = ("weight", "clips"), ("grad_output", "not finite"), ("weight", "clips")
    expected = {(f"decoder.layers.{module}", *fault) for module, fault in zip(modules, faults, strict=True)}
    assert flagged(folder / name) == expected
    assert lab.check_checkpoint(folder / name).table().amax.count() == 36


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_split_of_unknown_size_is_not_judged(folder, ranks):
    report = lab.check_checkpoint(folder / f"copied{ranks}")
    assert report.findings == [] and "32 not judged" in repr(report)
    assert not report.table().query("module.str.contains('experts')").scale.count()


@pytest.mark.parametrize("seed", range(6))
def test_a_lost_piece_leaves_only_its_ranks_experts_unjudged(folder, seed):
    draw = random.Random(seed)
    ranks, block, expert = 1 + seed % 2, draw.randrange(2), draw.randrange(8)
    checkpoint = dict(lab.load(folder / f"stacked{ranks}"))
    whole = checkpoint.pop(key := f"{EXPERTS}.linear_fc1._extra_state/shard_{block}.{expert}_2.8.0")
    damage, problem = [({}, "missing"), ({key: whole[:0]}, "missing"), ({key: whole[:99]}, "unreadable")][
        seed % 3
    ]
    checkpoint |= damage
    assert flagged(checkpoint) == {(f"{EXPERTS}.linear_fc1[{block}, {expert}]", "state", problem)}
    others = [n for n in range(8) if n != expert and n * ranks // 8 == expert * ranks // 8]
    assert not_judged(checkpoint) == {f"{EXPERTS}.linear_fc1[{block}, {n}]" for n in others}


def test_stripped_state_shows_against_an_earlier_checkpoint(folder):
    whole = lab.load(folder / "stacked1")
    emptied = {
        name: torch.empty(0, dtype=torch.uint8) if "_extra_state" in name else whole[name] for name in whole
    }
    stripped = {name: whole[name] for name in whole if "_extra_state" not in name}
    assert flagged(emptied) == flagged(stripped) == set()
    assert (len(flagged(whole, emptied)), len(flagged(whole, stripped))) == (36, 4)
