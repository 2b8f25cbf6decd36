"""The names that a model's products go by, in plans and in tables.

A layer is named after its weight: `fc` for `fc.weight`, `experts.down_proj` for a bare parameter, and
`experts.down_proj.3` for one expert of that stack. Attention has no weight, and is `sdpa` in the module that
computes it.
"""

import re
from collections.abc import Collection, Iterator

import torch
from torch import nn

ATTENTION = "sdpa"
MOST_REMEMBERED = 1 << 14  # in a cache by sites. Experts that are picked by token give new keys without end.
CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d

# Pruning, weight norm and parametrizations keep a module's weight under these names.
_WEIGHT = re.compile(r"(^|\.)(parametrizations\.weight\.original\d*|weight(_orig|_v|_g)?)$")
# Only a run finds these: rows of a parameter ("1-2"), and a weight that is no parameter's ("64x32").
_FOUND_BY_RUNNING = re.compile(r"(?:(.*?)\.)??(\d+(?:-\d+)?|\d+x\d+(?:\.\d+)?)")


def joined(*parts: str) -> str:
    return ".".join(filter(None, parts))


def is_attention(site: str) -> bool:
    return site.rpartition(".")[2] == ATTENTION


def layer_name(parameter_name: str) -> str:
    """Returns the name of the layer that a parameter is the weight of, such as `fc` for `fc.weight`."""
    return _WEIGHT.sub("", parameter_name)


def uncompiled(name: str) -> str:
    """Returns the name without the wrappers that `torch.compile` adds."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def prefixes(name: str) -> list[str]:
    """Returns the name and those of all that hold it, innermost first, down to the model's empty name."""
    parts = name.split(".") if name else []
    return [".".join(parts[:length]) for length in range(len(parts), -1, -1)]


def unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


def te_kind(module: nn.Module) -> str:
    """Returns the name of the module's nearest class that is Transformer Engine's, or "" if none is."""
    kinds = (kind for kind in type(module).__mro__ if kind.__module__.startswith("transformer_engine"))
    return next((kind.__name__ for kind in kinds), "")


def is_matrix(x: torch.Tensor) -> bool:
    """Returns whether a parameter can be a product's weight. A lazy one is assumed to become a matrix."""
    return nn.parameter.is_lazy(x) or x.dim() > 1


def is_stack(x: torch.Tensor) -> bool:
    """Returns whether a parameter can hold one matrix for each expert."""
    return not nn.parameter.is_lazy(x) and x.dim() == 3 and len(x) > 1


class Layers(Collection[str]):
    """Every name that a plan for this model may use."""

    def __init__(self, model: nn.Module) -> None:
        self.model = unwrapped(model)
        self.name_of: dict[nn.Module, str] = {}  # a shared module goes by its first name
        self.modules: dict[str, nn.Module] = {}
        self.weights: set[str] = set()
        self.stacks: dict[str, int] = {}  # the number of experts in each stacked weight
        self._paths: dict[str, list[str]] = {}
        for path, module in self.model.named_modules(remove_duplicate=False):
            name = self.name_of.setdefault(module, uncompiled(path))
            self.modules[name] = module
            self._paths[name] = list(dict.fromkeys([*self._paths.get(name, ()), uncompiled(path), path]))
        for module, name in self.name_of.items():
            for parameter_name, parameter in module.named_parameters(recurse=False):
                layer = layer_name(joined(name, parameter_name))
                if is_matrix(parameter):
                    self.weights.add(layer)
                if is_stack(parameter) and not isinstance(self.modules[self.owner(layer)], CONVOLUTIONS):
                    self.stacks[layer] = len(parameter)
        experts = (joined(stack, str(i)) for stack, count in self.stacks.items() for i in range(count))
        self._first_names = {
            alias: name
            for name in (*self.modules, *sorted(self.weights), *experts)
            for alias in self.aliases(name)
        }

    @property
    def device(self) -> torch.device:
        return next((p.device for p in self.model.parameters()), torch.device("cpu"))

    def owner(self, layer: str) -> str:
        """Returns the name of the module that holds a layer, or that is the layer."""
        return next(prefix for prefix in prefixes(layer) if prefix in self.modules)

    def stack_of(self, layer: str) -> str:
        """Returns the stacked weight that an expert is part of. Any other layer stands for itself."""
        stack, _, last = layer.rpartition(".")
        return stack if last.isdigit() and stack in self.stacks else layer

    def aliases(self, layer: str) -> list[str]:
        """Returns all the layer's names.

        It has one for each path to its module, and `experts.up.3` is also `experts.3.up`.
        """
        owner = self.owner(layer)
        ends = [layer.removeprefix(owner).lstrip(".")]
        if self.stack_of(layer) not in (layer, owner):
            projection, _, expert = ends[0].rpartition(".")
            ends.append(f"{expert}.{projection}")
        return [joined(path, end) for path in self._paths[owner] for end in ends]

    def __iter__(self) -> Iterator[str]:
        return iter(self._first_names)

    def __len__(self) -> int:
        return len(self._first_names)

    def __contains__(self, name: object) -> bool:
        if name in self._first_names:
            return True
        if is_attention(str(name)):
            return self._first_names.get(str(name).rpartition(".")[0]) in self.modules
        if not (match := _FOUND_BY_RUNNING.fullmatch(str(name))):
            return False
        holder = self._first_names.get(match[1] or "")
        if "x" in match[2]:
            return holder in self.modules
        return holder in self.weights and holder not in self.stacks
