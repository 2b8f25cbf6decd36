import argparse
import collections
import cProfile
import enum
import gc
import io
import json
import os
import pickle
import pstats
import random
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files

import precision_lab as lab

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def save_distributed(tensors, path):
    dcp.save(tensors, checkpoint_id=path, no_dist=True)


WRITERS = {
    "a.safetensors": save_file,
    "A.SAFETENSORS": save_file,
    "a.pt": torch.save,
    "a.CKPT": lambda tensors, path: torch.save(tensors, path, pickle_protocol=5),
    "old.pth": lambda tensors, path: torch.save(tensors, path, _use_new_zipfile_serialization=False),
    "a.npz": lambda tensors, path: np.savez_compressed(path, **{k: x.numpy() for k, x in tensors.items()}),
    "distributed": save_distributed,
}


def assert_same(loaded, expected):
    assert set(loaded) == set(expected)
    for name, x in expected.items():
        got = loaded[name]
        assert (loaded.shapes[name], loaded.dtypes[name]) == (got.shape, got.dtype) == (x.shape, x.dtype)
        assert got.tolist() == x.tolist()


def saved(path, tree, **options):
    torch.save(tree, path, **options)
    return lab.load(path)


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_back_what_was_saved(name, tmp_path):
    dtypes = [torch.float16, torch.float32, torch.float64, torch.int64, torch.uint8, torch.uint16, torch.bool]
    if name != "a.npz":
        dtypes += [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
    tensors = {f"x.{dtype}": (torch.rand(3, 5) * 9).to(dtype) for dtype in dtypes}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 3)}
    WRITERS[name](tensors, tmp_path / name)
    assert_same(lab.load(tmp_path / name), tensors)
    assert_same(lab.load(tmp_path / name if name == "distributed" else tmp_path), tensors)


@pytest.mark.parametrize("zipped", [True, False])
def test_views_modules_and_cuda_storages(zipped, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    x, options = torch.randn(6, 8), {"_use_new_zipfile_serialization": zipped}
    views = {"x": x, "t": x.T, "part": x[2:5, 1::3], "wide": x[0].expand(4, 8), "conj": (x * 1j).conj()}
    views["tagged"] = x + 1
    views["tagged"].tag = "attributes change how a tensor is pickled"
    assert_same(saved(tmp_path / "a.bin", views, **options), views)
    assert b"cuda:3" in (tmp_path / "a.bin").read_bytes()
    assert_same(saved(tmp_path / "bare.pt", x, **options), {"bare": x})
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    assert_same(saved(tmp_path / "model.pt", model, **options), model.state_dict())


def test_numpy_layouts(tmp_path):
    x = np.arange(6.0).reshape(2, 3)
    np.save(tmp_path / "x.npy", np.asfortranarray(x.astype(">f8")))
    assert_same(lab.load(tmp_path / "x.npy"), {"x": torch.tensor(x)})
    np.savez(tmp_path / "a.npz", x=x, words=np.array(["a"]), objects=np.array([{}]))
    loaded = lab.load(tmp_path / "a.npz")
    assert list(loaded) == ["x"] and set(loaded.skipped) == {"words", "objects"}


class Mode(enum.Enum):
    FAST = 1


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", ["a.pt", "a.CKPT", "old.pth", "distributed"])
def test_a_training_checkpoint_gives_its_tensors_and_runs_no_code(name, tmp_path):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    args = argparse.Namespace(mode=Mode.FAST, dtype=torch.bfloat16, path=Path("x"), seen={1}, big=2**90)
    args.itself, args.queue, args.pairs = args, collections.deque([1]), {(1, (2,)): b""}
    tree = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "args": args}
    tree |= {"numpy": np.random.get_state(), "python": random.getstate(), "blob": io.BytesIO(b"\0\xff")}
    WRITERS[name](tree | {"hook": MakesFolder(tmp_path / "ran")}, tmp_path / name)
    loaded = lab.load(tmp_path / name)
    assert torch.equal(loaded["model.weight"], model.weight) and loaded["blob"].tolist() == [0, 255]
    assert torch.equal(loaded["optimizer.state.1.exp_avg"], optimizer.state[model.bias]["exp_avg"])
    assert len(dict(loaded)) == 9 and not (tmp_path / "ran").exists()


def test_distributed_metadata_runs_no_code(tmp_path):
    save_distributed({"x": torch.ones(2)}, tmp_path)
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    metadata.planner_data = MakesFolder(tmp_path / "ran")
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    assert lab.load(tmp_path)["x"].tolist() == [1, 1] and not (tmp_path / "ran").exists()


TWO_RANKS = """
import io, os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
child = os.fork()
dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=int(not child), world_size=2)
x, mesh = torch.arange(35.0).view(5, 7), init_device_mesh("cpu", (2,))
tensors = {name: distribute_tensor(x, mesh, [Shard(axis)]) for axis, name in enumerate(["rows", "columns"])}
dcp.save(tensors, checkpoint_id=sys.argv[1])
own = {"whole": x, "rank": torch.tensor(dist.get_rank()), "state": io.BytesIO(b"a"), "seed": dist.get_rank()}
own["rank"] = own["rank"].repeat(2 - dist.get_rank())
dcp.save(tensors | own, checkpoint_id=f"{sys.argv[1]}/apart", use_collectives=False)
for name in "pieces", "consolidated", "overwritten":
    options = {"save_distributed": name != "overwritten", "enable_consolidation": name == "consolidated"}
    dcp.save(tensors, storage_writer=dcp.HuggingFaceStorageWriter(f"{sys.argv[1]}/{name}", **options))
if child:
    torch.save(tensors, f"{sys.argv[1]}/rank0.pt")
    os.wait()
os._exit(0)
"""


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("forks its second rank")
    folder = tmp_path_factory.mktemp("ranks")
    subprocess.run([sys.executable, "-c", TWO_RANKS, folder], check=True, timeout=120)
    return folder


@pytest.mark.slow
def test_ranks_that_saved_without_collectives_are_joined(two_ranks, tmp_path):
    shutil.copytree(two_ranks / "apart", tmp_path, dirs_exist_ok=True)
    loaded, x = lab.load(tmp_path), torch.arange(35.0).view(5, 7)
    assert all(torch.equal(loaded[name], x) for name in ("rows", "columns", "whole"))
    assert loaded["state"].tolist() == [97]
    for name in "rank", "seed":
        with pytest.raises(ValueError, match="differs between ranks"):
            loaded[name]
    second = lab.load(tmp_path / "__1.metadata")
    assert second["rank"] == 1 and "14 of its 35 values" in second.skipped["rows"]
    (tmp_path / "__1.metadata").unlink()
    with pytest.raises(ValueError, match=r"__1\.metadata is missing"):
        lab.load(tmp_path)
    (tmp_path / "__1_0.distcp").unlink()
    assert set(lab.load(tmp_path).skipped) == {"rows", "columns"}


@pytest.mark.slow
def test_the_pieces_of_a_hugging_face_writer_are_refused_until_consolidated(two_ranks, tmp_path):
    for path in two_ranks / "pieces", *(two_ranks / "pieces").iterdir():
        with pytest.raises(ValueError, match=r"one rank's pieces.*consolidate_safetensors_files"):
            lab.load(path)
    consolidate_safetensors_files(str(two_ranks / "pieces"), str(tmp_path), {"rows": 1, "columns": 1})
    x = torch.arange(35.0).view(5, 7)
    for folder in tmp_path, two_ranks / "consolidated":
        assert_same(lab.load(folder), {"rows": x, "columns": x})


@pytest.mark.slow
def test_ranks_that_wrote_over_each_other_are_refused(two_ranks, tmp_path):
    with pytest.raises(ValueError, match=r"less than the 280 bytes|truncated or damaged"):
        lab.load(two_ranks / "overwritten")
    tensors = {"x": torch.randn(3, 5), "y": torch.ones(3, dtype=torch.bfloat16)}
    dcp.save(tensors, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path)), no_dist=True)
    assert_same(lab.load(tmp_path), tensors)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
def test_a_rank_that_is_left_from_an_earlier_save_is_noticed(two_ranks, tmp_path):
    shutil.copytree(two_ranks / "apart", tmp_path, dirs_exist_ok=True)
    dcp.save(
        tensors := {"rows": torch.ones(5, 7)}, checkpoint_id=tmp_path, no_dist=True, use_collectives=False
    )
    with pytest.raises(ValueError, match="overlap"):
        lab.load(tmp_path)
    for file in tmp_path.glob("__1*"):
        file.unlink()
    assert_same(lab.load(tmp_path), tensors)


def test_chunks_in_another_format_are_not_called_damaged(tmp_path):
    writer = dcp.FileSystemWriter(
        tmp_path, serialization_format=dcp.filesystem.SerializationFormat.SAFETENSORS
    )
    dcp.save({"x": torch.ones(2)}, storage_writer=writer, no_dist=True)
    with pytest.raises(ValueError, match=r"x is not stored as dense chunks in torch\.save's format"):
        lab.load(tmp_path)


def test_one_rank_that_saved_without_collectives(tmp_path):
    dcp.save(tensors := {"x": torch.randn(2, 3)}, checkpoint_id=tmp_path, no_dist=True, use_collectives=False)
    assert_same(lab.load(tmp_path), tensors)


@pytest.mark.slow
def test_chunks_from_two_ranks_are_joined(two_ranks, tmp_path):
    shutil.copytree(two_ranks, tmp_path, dirs_exist_ok=True)
    x = torch.arange(35.0).view(5, 7)
    assert_same(lab.load(tmp_path), {"rows": x, "columns": x})
    local = lab.load(tmp_path / "rank0.pt")
    assert torch.equal(local["rows._local_tensor"], x[:3]) and "DTensor" in local.notes["rows._local_tensor"]
    for file in "__1_0.distcp", ".metadata":
        (tmp_path / file).unlink()
        with pytest.raises(ValueError, match=f"{file} is missing"):
            lab.load(tmp_path)


def test_colliding_names_lose_nothing(tmp_path):
    a, b, c, d, e = torch.arange(5.0)
    shared = {"w": e}
    loaded = saved(tmp_path / "a.pt", {"a.0": a, "a": {0: b, "0": c}, "a.0#2": d, "x": shared, "y": shared})
    assert [float(x) for x in loaded.values()] == [0, 1, 2, 3, 4, 4]
    torch.save({"a.0": e}, tmp_path / "b.pt")
    assert len(both := lab.load(tmp_path)) == 7 and (both["a.pt.a.0"], both["b.pt.a.0"]) == (0, 4)


def test_a_shared_container_keeps_every_name(tmp_path):
    block = torch.nn.Sequential(torch.nn.Linear(2, 2))
    model = torch.nn.ModuleList([block] * 100)
    assert_same(saved(tmp_path / "a.pt", model), model.state_dict())
    assert len(saved(tmp_path / "b.pt", [{"w": torch.ones(1)}] * 1000)) == 1000


def test_a_web_of_references_is_cut_short_aloud(tmp_path, monkeypatch):
    monkeypatch.setattr("precision_lab.tools.checkpoints.files.readers.MOST_REPEATED_ITEMS", 100)
    web, settings = {"w": torch.ones(1)}, {"step": 1}
    for _ in range(60):
        web, settings = [web, web], [settings, settings]
    loaded = saved(tmp_path / "a.pt", {"settings": settings, "web": web, "last": {"x": torch.ones(1)}})
    assert "last.x" in loaded and "web." + "0." * 60 + "w" in loaded
    assert "one name too many for web.0," in loaded.skipped["web.1"]
    assert not any(name.startswith("settings") for name in loaded.skipped)


@pytest.mark.parametrize(
    ("read", "unread"),
    [
        (["pytorch_model.bin", "adapter_model.safetensors"], ["training_args.bin"]),
        (["model.safetensors", "adapter_model.bin"], ["pytorch_model.bin"]),
        (["base.pt", "adapter_model.safetensors"], ["adapter_model.bin"]),
        (["pytorch_model.bin", "value_head.safetensors"], []),
        (["adapter_model.safetensors"], ["optimizer.pt", "rng_state.pth"]),
        (["part.safetensors", "adapter_model.safetensors"], ["other.safetensors"]),
    ],
)
def test_a_folder_gives_its_model_and_its_adapter_and_names_the_rest(read, unread, tmp_path):
    for name in read + unread:
        (save_file if name.endswith("safetensors") else torch.save)({name: torch.ones(1)}, tmp_path / name)
    if read[0] == "part.safetensors":
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {read[0]: read[0]}}))
    loaded = lab.load(tmp_path)
    assert list(loaded) == read and loaded.unread_files == unread
    assert all(name in repr(loaded) for name in unread)


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
@pytest.mark.parametrize("folder", ["a/", "", "runs/a/"])
def test_a_torch_file_that_was_zipped_again(method, folder, tmp_path):
    x = torch.randn(6, 8)
    torch.save(tensors := {"x": x, "part": x[2:, ::2]}, tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.pt") as old, zipfile.ZipFile(tmp_path / "b.pt", "w", method) as new:
        for name in old.namelist():
            new.writestr(folder + name.removeprefix("a/"), old.read(name))
    assert_same(lab.load(tmp_path / "b.pt"), tensors)


def test_the_types_of_ml_dtypes(tmp_path):
    x = np.asfortranarray([[0.5, -3, 6], [1.5, 0, 2]])
    arrays = {
        name: x.astype(getattr(ml_dtypes, name)) for name in ("float8_e5m2", "bfloat16", "float8_e4m3fn")
    }
    np.savez_compressed(tmp_path / "all.npz", **arrays, void=np.zeros(2, "V2"))
    loaded = lab.load(tmp_path / "all.npz")
    expected = {name: torch.tensor(x).to(getattr(torch, name)) for name in ("float8_e5m2", "bfloat16")}
    assert_same(loaded, expected)
    assert "did not record" in loaded.skipped["float8_e4m3fn"] and "void" in loaded.skipped
    np.save(tmp_path / "x.npy", arrays["float8_e5m2"])
    assert_same(lab.load(tmp_path / "x.npy"), {"x": expected["float8_e5m2"]})


def test_an_intact_file_is_not_called_damaged(tmp_path, monkeypatch):
    depth = 5000
    (tmp_path / "deep.pt").write_bytes(b"\x80\x02" + b"]" * depth + b"a" * (depth - 1) + b".")
    with pytest.raises(ValueError, match="nested too deeply"):
        lab.load(tmp_path / "deep.pt")
    with monkeypatch.context() as other_machine:
        other_machine.setattr(sys, "byteorder", "big")
        torch.save(torch.ones(1), tmp_path / "big.pt")
    with pytest.raises(ValueError, match=r"may be intact.*little-endian"):
        lab.load(tmp_path / "big.pt")


@pytest.mark.parametrize(("suffix", "save"), [("safetensors", save_file), ("bin", torch.save)])
def test_a_sharded_folder(suffix, save, tmp_path):
    shards = [f"pytorch_model-0000{n}-of-00002.{suffix}" for n in (1, 2)]
    save({"l.weight": torch.ones(2, 2).to(torch.float8_e4m3fn)}, tmp_path / shards[0])
    save({"l.weight_scale": torch.tensor(3.0)}, tmp_path / shards[1])
    torch.save(argparse.Namespace(x=torch.ones(1)), tmp_path / "training_args.bin")
    expected = {"l.weight": torch.full((2, 2), 3.0), "l.weight_scale": torch.tensor(3.0)}
    index = tmp_path / f"model.{suffix}.index.json"
    assert_same(lab.load(tmp_path), expected)
    index.write_text(json.dumps({"weight_map": dict(zip(expected, shards, strict=True))}), "utf-8-sig")
    assert_same(lab.load(tmp_path), expected)
    assert_same(lab.load(index), expected)
    (tmp_path / shards[1]).unlink()
    for _ in "with the index", "without it":
        with pytest.raises(ValueError, match=f"{shards[1]} is missing"):
            lab.load(tmp_path)
        index.unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("shape", "grid", "block", "says"),
    [
        ((6, 6), (), (6, 6), "per tensor"),
        ((6, 4), (6,), (1, 4), "per row"),
        ((1024, 256), (256,), (1024, 1), "per column"),
        ((3, 4, 5), (3,), (1, 4, 5), "per matrix"),
        ((6, 4, 3, 3), (6,), (1, 4, 3, 3), "per row"),
        ((6, 4), (6, 1), (1, 4), "per row"),
        ((576, 260), (5, 3), (128, 128), "128×128 block"),
        ((2, 64, 64), (2, 64, 2), (1, 1, 32), "1×1×32 block"),
    ],
)
@pytest.mark.parametrize("suffix", ["_scale", "_scale_inv"])
def test_fp8_weights_are_dequantised(shape, grid, block, says, suffix, tmp_path):
    stored, scales = torch.randn(shape).to(torch.float8_e4m3fn), torch.rand(grid)
    save_file({"weight": stored, "weight" + suffix: scales}, tmp_path / "a.safetensors")
    loaded, places = lab.load(tmp_path), np.indices(shape)
    counts = [-(-length // side) for length, side in zip(shape, block, strict=True)]
    factors = scales.view(counts)[tuple(place // side for place, side in zip(places, block, strict=True))]
    assert torch.equal(loaded["weight"], stored.float() * factors)
    assert says in loaded.notes["weight"] and loaded.dtypes["weight"] == torch.float32


def test_exponent_scales_and_scales_that_do_not_fit(tmp_path):
    x, exponents = torch.ones(1, 64).to(torch.float8_e4m3fn), torch.tensor([[126, 129]], dtype=torch.uint8)
    loaded = saved(
        tmp_path / "a.pt", {"a": x, "a_scale": exponents, "b": x, "b_scale": torch.ones(3), "c": x}
    )
    assert loaded["a"].tolist() == [[0.5] * 32 + [4] * 32] and loaded["c"].dtype == x.dtype
    assert "ambiguous" in loaded.skipped["b"] and "no scale" in loaded.notes["c"]


@pytest.mark.parametrize("name", [*WRITERS, "a.npy"])
def test_a_truncated_file_is_refused_on_opening(name, tmp_path):
    path = tmp_path / name
    WRITERS.get(name, lambda tensors, path: np.save(path, tensors["x"].numpy()))(
        {"x": torch.randn(999)}, path
    )
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        whole = file.read_bytes()
        for size in 0, 5, 40, len(whole) // 2, len(whole) - 1:
            file.write_bytes(whole[:size])
            with pytest.raises(ValueError, match=f"{file.name} is truncated"):
                lab.load(path)
        file.write_bytes(whole)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><title>Sign in</title>", "starts with b'<!DOCTYPE"),
        (pickle.dumps({"step": 3}), "holds no tensor"),
    ],
)
def test_other_content_is_named(content, cause, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        lab.load(tmp_path)


def test_listing_reads_nothing_and_an_overwritten_file_is_noticed(tmp_path):
    loaded = saved(tmp_path / "a.pt", {"<b>x": torch.ones(2, 3), "s": torch.eye(2).to_sparse()})
    torch.save({}, tmp_path / "a.pt")
    assert "<b>x" in loaded and "2×3  float32" in repr(loaded) and "sparse" in loaded.skipped["s"]
    assert "&lt;b&gt;x" in loaded._repr_html_()
    with pytest.raises(ValueError, match="has changed"):
        loaded["<b>x"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the kernel's count of bytes read")
@pytest.mark.parametrize("name", ["a.safetensors", "a.pt", "old.pth", "distributed"])
def test_one_tensor_costs_one_tensor(name, tmp_path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    WRITERS[name]({f"x{n}": torch.full((2**18,), float(n)) for n in range(16)}, tmp_path / name)
    lab.load(tmp_path / name)  # imports are reads too
    before = bytes_read()
    assert lab.load(tmp_path / name)["x9"].mean() == 9
    assert 2**20 <= bytes_read() - before < 2**21


def save_shards(tensors, path):
    path.mkdir()
    for number, (name, x) in enumerate(tensors.items(), 1):
        save_file({name: x}, path / f"model-{number:05}-of-{len(tensors):05}.safetensors")


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt", "old.pth", "a.npz", "distributed", "shards"])
def test_work_is_linear_in_the_number_of_tensors(name, tmp_path):
    def work(count):
        (folder := tmp_path / str(count)).mkdir()
        WRITERS.get(name, save_shards)({f"x{n}": torch.ones(2) for n in range(count)}, folder / name)
        with cProfile.Profile() as profile:
            assert len(dict(lab.load(folder / name))) == count
        return pstats.Stats(profile).total_calls

    work(1)  # imports are calls too
    assert work(120) < 4.2 * work(30)


@pytest.mark.parametrize("name", ["a.safetensors", "a.npz", "shards"])
def test_threads_share_a_mapping_that_holds_few_files_open_and_closes_them(name, tmp_path):
    def open_files():
        return [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]

    WRITERS.get(name, save_shards)(tensors := {f"x{n}": torch.randn(n) for n in range(40)}, tmp_path / name)
    loaded = lab.load(tmp_path / name)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(torch.equal, pool.map(loaded.get, tensors), tensors.values()))
    assert len(open_files()) < 20
    del loaded
    gc.collect()
    assert not open_files()


def test_a_tensor_outlives_its_file_and_a_new_file_is_read_anew(tmp_path):
    path, pairs = tmp_path / "a.safetensors", torch.ones(2, 4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    save_file({"x": torch.ones(3), "pairs": pairs}, path)
    old = lab.load(path, dequantize=False)
    kept = dict(old)
    path.write_bytes(b"")
    save_file({"x": torch.zeros(4)}, path)
    assert lab.load(path)["x"].tolist() == [0] * 4
    assert kept["x"].tolist() == [1] * 3 and kept["pairs"].view(torch.uint8).tolist() == [[1] * 4] * 2
