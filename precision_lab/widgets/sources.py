"""The tensors on offer, each with the code that produces it."""

import math
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch

from .. import samples, studies
from ..loading import Tensors
from ..ops.cast import require_float_tensor

WHOLE = 1 << 21  # the most values that a control redraws at once
Device = torch.device | str | None


class Source(NamedTuple):
    load: Callable[[], torch.Tensor]
    code: str
    note: str = ""


def _placed(x: torch.Tensor, code: str, device: Device) -> Source:
    return Source(lambda: x.detach().to(device), _moved(code, device))


def _moved(code: str, device: Device) -> str:
    return f"{code}.to({str(device)!r})" if device else code


def _off_cpu(device: torch.device) -> Device:
    return None if device.type == "cpu" else device


def synthetic_sources(
    device: torch.device, shape: tuple[int, int] = (1024, 1024), seed: int = 0
) -> dict[str, Source]:
    @cache
    def load(name: str) -> torch.Tensor:
        return samples.synthetic(name, shape, seed).to(device)

    return {
        f"synthetic: {name}": Source(
            partial(load, name), _moved(f"lab.samples.synthetic({name!r}, {shape}, {seed})", _off_cpu(device))
        )
        for name in samples.DISTRIBUTIONS
    }


def sample_sources(device: torch.device) -> dict[str, Source]:
    return {
        name: _placed(x, f"lab.samples.llm()[{name!r}]", _off_cpu(device))
        for name, x in samples.llm().items()
    }


def user_sources(
    x: Any, device: Device, mapping_code: str = "tensors", path: str | None = None
) -> dict[str, Source]:
    """A tensor, or the floating-point tensors of a mapping. Those of a file are read when they are chosen."""
    tensors = x if isinstance(x, Mapping) else {"tensor": require_float_tensor(x)}
    if isinstance(x, Tensors):
        sizes = {name: math.prod(x.shapes[name]) for name in x if x.dtypes[name].is_floating_point}
    else:
        sizes = {
            k: v.numel() for k, v in tensors.items() if isinstance(v, torch.Tensor) and v.is_floating_point()
        }
    if not sizes:
        raise ValueError(f"{path or 'The mapping'} holds no floating-point tensor to explore.")

    @lru_cache(maxsize=2)  # a product's two operands
    def read(name: Any) -> torch.Tensor:
        return (studies.excerpt(tensors[name]) if sizes[name] > WHOLE else tensors[name]).detach().to(device)

    def source(name: Any) -> Source:
        code = f"{mapping_code}[{name!r}]" if x is tensors else "tensor"
        note = f"This tensor is {x.notes[name]}. " if isinstance(x, Tensors) and name in x.notes else ""
        if sizes[name] > WHOLE:
            note += (
                f"Shown: an excerpt of the {sizes[name]:,} values, in whole "
                "blocks, with the largest among them. "
            )
            return Source(partial(read, name), _moved(f"lab.studies.excerpt({code})", device), note)
        return (
            Source(partial(read, name), _moved(code, device), note)
            if isinstance(x, Tensors)
            else _placed(tensors[name], code, device)
        )

    return {str(name): source(name) for name in sizes}
