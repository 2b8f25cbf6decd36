"""The tensors on offer, each with the code that produces it."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from .. import samples
from ..ops.cast import require_float_tensor

Device = torch.device | str | None


class Source(NamedTuple):
    load: Callable[[], torch.Tensor]
    code: str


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


def user_sources(x: Any, device: Device) -> dict[str, Source]:
    """A tensor, or the floating-point tensors of a mapping such as a state dict."""
    if not isinstance(x, Mapping):
        return {"tensor": _placed(require_float_tensor(x), "tensor", device)}
    sources = {
        str(name): _placed(value, f"tensors[{name!r}]", device)
        for name, value in x.items()
        if isinstance(value, torch.Tensor) and value.is_floating_point()
    }
    if not sources:
        raise ValueError("The mapping holds no floating-point tensor to explore.")
    return sources
