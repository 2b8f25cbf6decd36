"""The tensors on offer, each with the code that produces it."""

import math
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch

from precision_lab.core import samples
from precision_lab.core.common.display import counted, dtype_name, shape_text
from precision_lab.core.ops.casts.cast import require_float_tensor
from precision_lab.tools.checkpoints.load import Tensors

DeviceChoice = torch.device | str | None


class TensorSource(NamedTuple):
    """A tensor on offer. Its shape and dtype are known without calling `load`."""

    load: Callable[[], torch.Tensor]
    code: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    note: str = ""
    is_synthetic: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        """The length of the last axis, which a product sums over."""
        return math.prod(self.shape[-1:])

    def __str__(self) -> str:
        return f"{shape_text(self.shape)}, {dtype_name(self.dtype)}"


def _source_on(x: torch.Tensor, code: str, device: DeviceChoice) -> TensorSource:
    return TensorSource(lambda: x.detach().to(device), moved(code, device), tuple(x.shape), x.dtype)


def moved(code: str, device: DeviceChoice) -> str:
    """Returns the code of a tensor, with a move to the device if one is given."""
    return f"{code}.to({str(device)!r})" if device else code


def off_cpu(device: torch.device) -> DeviceChoice:
    """Returns the device, or None for the CPU, to which code need not move a tensor."""
    return None if device.type == "cpu" else device


def synthetic_sources(
    device: torch.device, shape: tuple[int, int] = (1024, 1024), seed: int = 0
) -> dict[str, TensorSource]:
    @cache
    def load(name: str) -> torch.Tensor:
        return samples.synthetic(name, shape, seed).to(device)

    def source(name: str) -> TensorSource:
        code = moved(f"lab.samples.synthetic({name!r}, {shape}, {seed})", off_cpu(device))
        return TensorSource(partial(load, name), code, shape, torch.float32, is_synthetic=True)

    return {f"synthetic: {name}": source(name) for name in samples.DISTRIBUTIONS}


def sample_sources(device: torch.device) -> dict[str, TensorSource]:
    return {
        name: _source_on(x, f"lab.samples.llm()[{name!r}]", off_cpu(device))
        for name, x in samples.llm().items()
    }


def _left_out(tensors: Tensors) -> dict[str, str]:
    """Returns why each tensor that cannot be explored is left out.

    The parts of a quantised weight are not listed, since the dequantised weight includes them.
    """
    others = (name for name in tensors if not tensors.dtypes[name].is_floating_point)
    return tensors.skipped | {
        name: dtype_name(tensors.dtypes[name]) for name in others if name not in tensors.parts
    }


def _left_out_note(reasons: dict[str, str]) -> str:
    if not reasons:
        return ""
    name, reason = next(iter(reasons.items()))
    if len(reasons) == 1:
        return f"The explorer left out {name}, which is {reason}. "
    return f"The explorer left out {counted(len(reasons), 'tensor')}, such as {name}, which is {reason}. "


def _file_sources(tensors: Tensors, code: str, device: DeviceChoice) -> dict[str, TensorSource]:
    @lru_cache(maxsize=2)  # a product's two operands
    def read(name: str) -> torch.Tensor:
        return tensors[name].to(device)

    def source(name: str) -> TensorSource:
        note = f"This tensor is {tensors.notes[name]}. " if name in tensors.notes else ""
        spelled = moved(f"{code}[{name!r}]", device)
        return TensorSource(
            partial(read, name), spelled, tuple(tensors.shapes[name]), tensors.dtypes[name], note
        )

    # A quantised file opens on a weight, and not on one of the scales that it stores first.
    names = sorted(tensors, key=lambda name: (name not in tensors.encodings, name in tensors.parts))
    return {name: source(name) for name in names if tensors.dtypes[name].is_floating_point}


def user_sources(
    x: Any, device: DeviceChoice, mapping_code: str = "tensors", path: str | None = None
) -> dict[str, TensorSource]:
    """Returns the sources for a tensor, or for the floating-point tensors of a mapping.

    Those of a file are read only when they are chosen.
    """
    left_out = {}
    if isinstance(x, Tensors):
        sources, left_out = _file_sources(x, mapping_code, device), _left_out(x)
    elif isinstance(x, Mapping):
        sources = {}
        for name, value in x.items():
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                sources[str(name)] = _source_on(value, f"{mapping_code}[{name!r}]", device)
            elif isinstance(value, torch.Tensor):
                left_out[str(name)] = dtype_name(value.dtype)
    else:
        sources = {"tensor": _source_on(require_float_tensor(x), "tensor", device)}
    note = _left_out_note(left_out)
    if not sources:
        raise ValueError(f"{path or 'The mapping'} holds no floating-point tensor to explore. {note}".strip())
    return {name: source._replace(note=source.note + note) for name, source in sources.items()}
