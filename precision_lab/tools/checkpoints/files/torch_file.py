"""What `torch.save` and `pickle.dumps` write, with a `LazyTensor` in place of each tensor.

`torch.load` will not do: it either refuses unknown classes or runs them, and reads the old format whole.
"""

import io
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.serialization import MAGIC_NUMBER, StorageType

from precision_lab.core.common.display import dtype_name
from precision_lab.core.common.memory import require_memory
from ..entries import Encoding, LazyTensor, Skipped
from ..quantized.values import combined, viewed, widened
from .pickles import Inert, as_key, enum_value, unpickle
from .span import Span

DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
# Transformer Engine has renumbered its dtypes twice, so E4M3 is 5, 6 or 7. The lower two codes of E5M2
# overlap with those, but it has never stored a weight as E5M2.
TE_DTYPES = dict.fromkeys((5, 6, 7, "kFloat8E4M3"), torch.float8_e4m3fn)
TE_DTYPES |= dict.fromkeys((8, "kFloat8E5M2"), torch.float8_e5m2)
FLOAT8_TENSOR = ("._make_float8_tensor_in_reduce_ex", ".Float8Tensor._make_in_reduce_ex")
ENCRYPTED = 1  # among the flags of a zip member


@dataclass
class SavedStorage:
    """The memory behind pickled tensors. `locate()` returns its bytes, once the pickle has been read."""

    dtype: torch.dtype
    size: int  # in bytes
    locate: Callable[[], Span]


def _tensor(
    storage: SavedStorage, offset: int, shape: Any, strides: Any, dtype: torch.dtype, pending_ops: Any
) -> LazyTensor:
    """Returns a view of a storage. `pending_ops` may hold "conj" and "neg", which torch applies lazily."""
    if not all(type(n) is int and n >= 0 for n in (offset, *shape, *strides)):
        raise ValueError("a tensor has an impossible shape")
    count = 0 if 0 in shape else 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    if count and (offset + count) * dtype.itemsize > storage.size:
        raise EOFError("a tensor reaches beyond its storage")

    def read() -> torch.Tensor:
        if not count:
            return torch.empty(shape, dtype=dtype)
        span = storage.locate().part(offset * dtype.itemsize, count * dtype.itemsize)
        x = span.values(dtype).as_strided(shape, strides)
        x = x.conj_physical() if "conj" in pending_ops else x
        return -x if "neg" in pending_ops else x

    return LazyTensor(tuple(shape), dtype, read, offset=offset, strides=tuple(strides))


def _float8_tensor(data: LazyTensor, dtype: torch.dtype, scale: LazyTensor) -> LazyTensor:
    """Returns the dequantised values of a `Float8Tensor` of Transformer Engine."""
    entry = combined(torch.Tensor.mul_, widened(viewed(data, dtype)), widened(scale), data.shape)
    note = f"dequantised from {dtype_name(dtype)} with its own scale, per tensor"
    return entry._replace(note=note, encoding=Encoding(dtype_name(dtype), 8, 8))


def _build(call: Inert, nested: bool) -> Any:
    """Returns what a pickled call stands for if it is one of the few that make a tensor, or else the call.

    `nested` is true inside a pickle that another pickle holds as bytes.
    """
    name, args = call.name, call.args
    match name.removeprefix("torch._utils."):
        case "_rebuild_tensor" | "_rebuild_tensor_v2":
            pending_ops = args[6] if len(args) > 6 else ()
            return _tensor(args[0], args[1], args[2], args[3], args[0].dtype, pending_ops)
        case "_rebuild_tensor_v3":
            return _tensor(args[0], args[1], args[2], args[3], DTYPES[args[6].name], ())
        case (
            "_rebuild_parameter" | "_rebuild_parameter_with_state" | "_rebuild_device_tensor_from_cpu_tensor"
        ):
            return args[0]
        case "torch._tensor._rebuild_from_type_v2":
            inner = _build(Inert(args[0].name, args[2]), nested)
            return inner if isinstance(inner, LazyTensor) else Inert(args[1].name, state=args[3])
        # Importing Megatron replaces torch's function with its own, in every pickle that the process writes.
        case "torch.storage._load_from_bytes" | "megatron.core.safe_globals.safe_load_from_bytes" if (
            not nested
        ):
            return _read_stream(Span(args[0]), nested=True)
        case "_codecs.encode":  # how protocol 2 spells bytes
            return args[0].encode("latin1")
        case "builtins.bytes" | "__builtin__.bytes" if not args:
            return b""
        case "builtins.getattr" | "__builtin__.getattr" if isinstance(args[0], Inert):
            return Inert(".".join([args[0].name[-200:], args[1]]))
        case "collections.OrderedDict":  # Python 2 passed the items as an argument
            return {as_key(key): value for key, value in args[0]} if args else {}
    if name.endswith(FLOAT8_TENSOR) and args[0]:
        return _float8_tensor(args[0], TE_DTYPES[enum_value(args[1])], args[2])
    if name.startswith("torch._utils._rebuild_"):
        return Skipped(f"not a dense tensor with values ({name.removeprefix('torch._utils._rebuild_')})")
    if name.startswith("numpy.") and name.endswith(("._reconstruct", "._frombuffer")):
        return Skipped("a pickled NumPy array")
    return call


def _storage(record: list[Any], locate: Callable[[], Span]) -> SavedStorage:
    """Returns the storage that torch's record ("storage", class, key, device, length) describes."""
    kind = record[1].name.rpartition(".")[2]
    dtype = torch.uint8 if kind == "UntypedStorage" else StorageType(kind).dtype
    return SavedStorage(dtype, int(record[4]) * dtype.itemsize, locate)


def is_archived_pickle(member: str) -> bool:
    return member.rpartition("/")[2] == "data.pkl"


def _read_archive(span: Span) -> Any:
    """Returns the object in a zip file that `torch.save` wrote."""
    archive = zipfile.ZipFile(span)
    folder = min(filter(is_archived_pickle, archive.namelist()), key=len).removesuffix("data.pkl")
    records = {info.filename.removeprefix(folder): info for info in archive.infolist()}

    def locate(name: str) -> Span:
        info = records[name]
        if info.flag_bits & ENCRYPTED:
            raise NotImplementedError("it is encrypted")
        if info.compress_type != zipfile.ZIP_STORED:  # another tool has packed it again
            require_memory(f"Inflating {info.filename}", info.file_size)
            return Span(archive.read(info))
        # Only the local header knows the padding that aligns the data.
        lengths = struct.unpack("<HH", span.part(info.header_offset + 26, 4).readall())
        return span.part(info.header_offset + 30 + sum(lengths), info.file_size)

    if "byteorder" in records and locate("byteorder").readall() == b"big":
        raise NotImplementedError("it is not little-endian")
    return unpickle(
        io.BytesIO(locate("data.pkl").stream().read()),
        partial(_build, nested=False),
        lambda record: _storage(record, partial(locate, "data/" + record[2])),
    )


def _read_stream(span: Span, nested: bool) -> Any:
    """Returns the object in a plain pickle, or in torch's old format.

    The old format is five pickles, and then each storage after its length.
    """
    stream = span.stream()
    storages: dict[str, SavedStorage] = {}
    spans: dict[str, Span] = {}

    def persistent(record: list[Any]) -> Any:
        if record[0] == "module":
            return record[1]
        if record[5] is not None:
            raise NotImplementedError("it has storage views, which torch stopped writing in 0.4")
        return storages.setdefault(record[2], _storage(record, lambda: spans[record[2]]))

    next_pickle = partial(unpickle, stream, partial(_build, nested=nested), persistent)
    first = next_pickle()
    if first != MAGIC_NUMBER:
        return first
    _version, machine, tree, keys = (next_pickle() for _ in range(4))
    if not machine["little_endian"]:
        raise NotImplementedError("it is not little-endian")
    offset = stream.tell()
    for key in keys:
        spans[key] = span.part(offset + 8, storages[key].size)
        offset += 8 + storages[key].size
    return tree


def read_pickled(span: Span) -> Any:
    """Returns the object that `torch.save` or `pickle` wrote, with lazy tensors and `Inert` objects."""
    return _read_archive(span) if span.part(0, 2).readall() == b"PK" else _read_stream(span, nested=False)
