"""Models that are spread over several processes.

Under tensor parallelism a product gathers its DTensors, so every scale and block is the whole tensor's.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .widening import Widened, stored

_HAS_RANKS = dist.is_available()


def is_sharded(x: object) -> bool:
    if type(x) is torch.Tensor or type(x) is nn.Parameter:
        return False
    return hasattr(x, "device_mesh") and hasattr(x, "placements")  # importing DTensor takes a second


def is_fully_sharded(module: nn.Module) -> bool:
    return any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__)


def group_of(model: nn.Module) -> Any:
    """Returns the ranks that share a model under FSDP2, each with its own batches, or else None."""
    sharded: list[Any] = [module for module in model.modules() if is_fully_sharded(module)]
    for module in sharded:
        module.reshard()
    mesh = next((p.device_mesh for module in sharded for p in module.parameters() if is_sharded(p)), None)
    if mesh is None:
        return None
    return mesh.get_group() if mesh.ndim == 1 else dist.group.WORLD


def gathered(value: Any, group: Any, device: torch.device) -> list[Any]:
    """Returns each rank's value. With a group, every rank must call this. `device` is that of its model."""
    if group is None:
        return [value]
    values = [value] * dist.get_world_size(group)
    # NCCL stages objects on the current GPU, which is GPU 0 on every rank unless the script has set it.
    with torch.cuda.device(device if device.type == "cuda" else -1):
        dist.all_gather_object(values, value, group)
    return values


def _is_in_flight(x: object) -> bool:
    return type(x).__name__ == "AsyncCollectiveTensor"


def holds_values(x: torch.Tensor) -> bool:
    """Returns whether `whole` can give x's values. A subclass such as a quantised tensor has its own ops."""
    if type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return isinstance(x, Widened) or is_sharded(x) or _is_in_flight(x)
    return x.layout == torch.strided and not x.is_meta


def whole(x: Any) -> torch.Tensor:
    """Returns the detached values of all the shards together."""
    x = stored(x).detach()
    if type(x) is torch.Tensor:
        return x
    x = x.full_tensor() if is_sharded(x) else x
    return x.wait() if _is_in_flight(x) else x.as_subclass(torch.Tensor)


def local_values(x: Any) -> torch.Tensor:
    return x.detach().to_local() if is_sharded(x) else x.detach()


def local_share(experts: tuple[str, ...], stack: Any) -> tuple[str, ...]:
    """Returns the experts of a sharded stack that this rank holds."""
    if len(experts) > 1 and (coordinates := stack.device_mesh.get_coordinate()):
        for placement, rank, ranks in zip(
            stack.placements, coordinates, stack.device_mesh.shape, strict=True
        ):
            if placement.is_shard(0):
                per_rank = -(-len(experts) // ranks)
                experts = experts[rank * per_rank : (rank + 1) * per_rank]
    return experts


def stream_of(weight: Any) -> int:
    """Returns the rank whose random bits this process draws. Ranks that share a weight draw the same."""
    if is_sharded(weight):
        return int(weight.device_mesh.mesh.min())
    return dist.get_rank() if _HAS_RANKS and dist.is_initialized() else 0


def _replicated(x: torch.Tensor, mesh: Any) -> Any:
    from torch.distributed.tensor import DTensor, Replicate

    return DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim, run_check=False)


def as_gradient_of(gradient: torch.Tensor | None, x: Any) -> torch.Tensor | None:
    """Returns the whole gradient, sharded as x is."""
    if gradient is None or not is_sharded(x):
        return gradient
    result = _replicated(gradient, x.device_mesh)
    wanted = [
        replicated if placement.is_partial() else placement
        for placement, replicated in zip(x.placements, result.placements, strict=True)
    ]
    return result.redistribute(placements=wanted)


def as_product_of(y: torch.Tensor, x: Any, weight: Any) -> torch.Tensor:
    """Returns y, which is the whole x·Wᵀ, sharded as torch would leave it."""
    if not is_sharded(x) and not is_sharded(weight):
        return y
    if not is_sharded(x) or not is_sharded(weight):
        raise TypeError("A product mixes a DTensor with a plain tensor. Distribute both, or neither.")
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh, placements, partial_axes = weight.device_mesh, list[Any](), []
    for axis, (of_x, of_weight) in enumerate(zip(x.placements, weight.placements, strict=True)):
        if of_weight.is_shard(weight.dim() - 2):
            placements.append(Shard(y.dim() - 1))
        else:
            placements.append(of_x if of_x.is_shard(x.dim() - 2) else Replicate())
            if of_weight.is_shard(weight.dim() - 1) and not placements[-1].is_shard():
                partial_axes.append(axis)
    local = _replicated(y, mesh).redistribute(placements=placements).to_local()
    for axis in partial_axes:  # the first rank holds the sum, and the others add zeros to it
        placements[axis] = Partial()
        local = torch.zeros_like(local) if mesh.get_local_rank(axis) else local
    return DTensor.from_local(local, mesh, placements, shape=y.shape, stride=y.stride())
