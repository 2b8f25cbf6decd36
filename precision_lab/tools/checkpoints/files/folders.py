"""Which of a folder's files hold its tensors."""

import json
import re
from contextlib import suppress
from pathlib import Path

from ..entries import Unreadable, reading

RANK_METADATA = r"__\d+\.metadata"  # each rank writes its own under use_collectives=False
INDEX_FILE = r"[^.].*\.index(\.\w+)?\.json"
# The first pattern that matches gives the files, since a model is often there in two formats.
PREFERRED = (
    r"\.metadata",
    RANK_METADATA,
    r"[^.].*\.safetensors\.index(\.\w+)?\.json",
    r"[^.].*\.safetensors",
    INDEX_FILE,
    r"pytorch_model.*\.bin",
    r"[^.].*\.(pt|pth|bin|ckpt|npy|npz)",
)
RANK_SHARD = r"shard-\d+-model-\d+-of-\d+\.safetensors"  # from HuggingFaceStorageWriter
TENSOR_FILE = r"[^.].*\.(safetensors|pt|pth|bin|ckpt|npy|npz)"
MODEL_FILE = r"((diffusion_)?pytorch_model|model|consolidated)\b.*"
ADAPTER_FILE = r"(pytorch_)?(adapter|lora)[_.].*"
TRAINER_FILE = r"(optimizer|scheduler|scaler|rng_state|training_args)"  # what a trainer saves beside a model


def _matching(pattern: str, files: list[Path]) -> list[Path]:
    return [file for file in files if re.fullmatch(pattern, file.name, re.IGNORECASE)]


def _preferred(files: list[Path]) -> list[Path]:
    """Returns the files in the most preferred format that any of them has."""
    for pattern in PREFERRED:
        if matching := _matching(pattern, files):
            return matching
    return []


def require_shard(path: Path) -> Path:
    if not path.is_file():
        raise Unreadable(f"The shard {path} is missing. Download or copy it again.")
    return path


def _series(path: Path) -> list[Path]:
    """Returns all the shards that a name such as model-00001-of-00003 implies, or else only the file."""
    parts = re.fullmatch(r"(.*-)(\d+)(-of-(\d+)\.\w+)", path.name)
    if not parts:
        return [path]
    prefix, digits, suffix, count = parts.groups()
    shards = [path.with_name(f"{prefix}{n:0{len(digits)}}{suffix}") for n in range(int(count) + 1)]
    return shards[:-1] if shards[0].exists() else shards[1:]


def other_shards(path: Path) -> list[Path]:
    """Returns the files that belong with this one, by an index in its folder or by its name."""
    shards = set(_series(path))
    for index in _matching(INDEX_FILE, list(path.parent.glob("*.json"))):
        with suppress(Unreadable):
            listed = {path.parent / shard for shard in set(weight_map(index).values())}
            shards |= listed if path in listed else set()
    return sorted(shards - {path})


def _require_finished(files: list[Path]) -> None:
    """Raises `Unreadable` if a distributed save lacks its index, or the index of one of its ranks."""
    for data in _matching(r".*\.distcp", files):
        whole, own = data.with_name(".metadata"), data.with_name(data.name.rpartition("_")[0] + ".metadata")
        if not whole.exists() and not own.exists():
            missing = own if _matching(RANK_METADATA, files) else whole
            raise Unreadable(f"{missing} is missing: the save did not finish, or a copy left it out.")


def weight_map(index: Path) -> dict[str, str]:
    """Returns the file name of each tensor's shard, from an index file."""
    with reading(index):
        shard_of = json.loads(index.read_text("utf-8-sig")).get("weight_map")
    if not shard_of:
        raise Unreadable(f"{index} is not an index of shards: it has no weight_map. Pass its folder.")
    return shard_of


def _with_shards(chosen: list[Path]) -> set[str]:
    """Returns the names of these files, and of the shards that any index among them lists."""
    shards = (shard for index in _matching(r".*\.json", chosen) for shard in weight_map(index).values())
    return {*shards, *(file.name for file in chosen)}


def chosen_files(folder: Path) -> tuple[list[Path], list[str]]:
    """Returns the files to read, and the names of the tensor files that are passed over.

    The model is read in one format, with any adapter beside it.
    """
    files = sorted((path for path in folder.iterdir() if not path.is_dir()), key=str)
    _require_finished(files)
    adapters = _matching(ADAPTER_FILE, files)
    chosen = _preferred([file for file in files if file not in adapters])
    if not _matching(rf"{MODEL_FILE}|.*\.metadata|.*\.json", chosen):
        # A head or a projector in a preferred format must not hide the model.
        chosen = _preferred(_matching(MODEL_FILE, files)) + chosen
    if adapters:
        chosen = [file for file in chosen if not re.match(TRAINER_FILE, file.name)]
        read = _with_shards(chosen)
        chosen += _preferred([file for file in adapters if file.name not in read])
    if not chosen:
        folders = ", ".join(sorted(path.name for path in folder.iterdir() if path.is_dir())[:8])
        advice = f" Try a folder in it: {folders}." if folders else ""
        raise Unreadable(f"{folder} holds no tensor file.{advice}")
    checked: set[Path] = set()
    for file in chosen:
        if file not in checked and not re.fullmatch(RANK_SHARD, file.name):
            checked.update(map(require_shard, _series(file)))
    read = _with_shards(chosen)
    return chosen, [file.name for file in _matching(TENSOR_FILE, files) if file.name not in read]
