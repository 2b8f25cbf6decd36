"""Which parameter a tensor comes from, through any views, casts and arithmetic on weights alone."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import nn

from precision_lab.core.common import torch_private
from precision_lab.core.common.trees import tensors_in
from .layers import Layers, is_matrix, joined, layer_name
from .shards import is_sharded, local_share
from .widening import stored

# These take only a dtype or a shape from their other tensor.
READS_ONLY_FIRST = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
MAY_HOLD_A_WEIGHT = {nn.Parameter, list, tuple}  # the types of argument that `ids` cannot settle
_COPIES = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous", "clone"}


class Origin(NamedTuple):
    """The layer that a tensor comes from.

    `sites` names the tensor, or each of its matrices along `axis` if it holds several experts.
    """

    layer: str
    size: int  # of the parameter, or 0 for one that is no weight, such as a gain or a buffer
    sites: tuple[str, ...]
    axis: int | None = None
    fused: tuple[str, ...] = ()  # the layers that were concatenated into it

    @classmethod
    def of_matrix(cls, layer: str, size: int) -> "Origin":
        return cls(layer, size, (layer,))

    @property
    def name(self) -> str:
        """The name of the tensor as a whole."""
        return self.sites[0] if self.axis is None else self.layer

    def numbered(self, count: int) -> tuple[str, ...]:
        """Returns names for the matrices of a tensor that has no axis of known experts."""
        return _numbered(self.name, count)


@lru_cache(maxsize=1024)
def _numbered(name: str, count: int) -> tuple[str, ...]:
    return tuple(joined(name, str(i)) for i in range(count))


CONSTANT = Origin("", 0, ())  # of a tensor that is neither a weight nor an activation


class Origins:
    """Follows the tensors that a model computes from its parameters and buffers alone."""

    def __init__(self, layers: Layers, running: Callable[[], list[tuple[str, nn.Module]]]) -> None:
        self._layers, self._running = layers, running
        # By the tensor's id. torch's `WeakIdKeyDictionary` takes a dozen Python calls for each look-up.
        self._known: dict[int, Origin] = {}
        self.ids = self._known.keys()  # of all the tensors that have an origin
        self._references: dict[int, weakref.ref[torch.Tensor]] = {}  # each forgets its tensor as that dies
        self._foreign_parameters = weakref.WeakValueDictionary[int, torch.Tensor]()
        self.used: set[str] = set()  # the layers whose weights have met an activation
        # Each module's origins, by the name of its parameter.
        self._by_module: dict[str, dict[str, Origin]] = {name: {} for name in layers.modules}
        first_origins: dict[torch.Tensor, Origin] = {}
        # An embedding multiplies nothing, so a weight that it shares with a head goes by the head's name.
        for name, module in sorted(
            layers.modules.items(), key=lambda pair: isinstance(pair[1], nn.Embedding)
        ):
            for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                origin = self._of_parameter(joined(name, attribute), parameter)
                first = first_origins.setdefault(parameter, origin)
                self._by_module[name][attribute] = first if isinstance(module, nn.Embedding) else origin

    def _of_parameter(self, name: str, parameter: torch.Tensor) -> Origin:
        layer = layer_name(name)
        if not is_matrix(parameter):
            return CONSTANT
        origin = Origin.of_matrix(layer, 1 if nn.parameter.is_lazy(parameter) else parameter.numel())
        if count := self._layers.stacks.get(layer):
            return origin._replace(sites=origin.numbered(count), axis=0)
        return origin

    def adopt(self, name: str, module: nn.Module) -> None:
        """Records the module's tensors as they are now. A tied weight is thus named after its latest user."""
        parameters, origins, known = torch_private.own_parameters(module), self._by_module[name], self._known
        for attribute in origins:
            origin = origins[attribute]
            # A replica and FSDP keep plain tensors as attributes.
            x = parameters[attribute] if attribute in parameters else vars(module).get(attribute)
            if x is not None:
                if (key := id(x)) not in known or known[key] is not origin:
                    self._remember(x, origin)
                if type(x) is not nn.Parameter and origin.size and is_sharded(x):
                    # Expert parallelism multiplies `to_local()`.
                    local = origin._replace(sites=local_share(origin.sites, x))
                    self._remember(torch_private.local_shard(x), local)
        if buffers := torch_private.own_buffers(module):
            for buffer in buffers.values():
                if buffer is not None:
                    self._remember(buffer, CONSTANT)

    def layers_of(self, name: str) -> set[str]:
        """Returns the layers of the module's own weights."""
        return {origin.layer for origin in self._by_module[name].values() if origin.size}

    def unused_weights_of(self, name: str, module: nn.Module) -> Iterator[tuple[torch.Tensor, Origin]]:
        """Yields the module's own weights that no torch function has yet used on an activation."""
        parameters = torch_private.own_parameters(module)
        for attribute, origin in self._by_module[name].items():
            if not origin.size or origin.layer in self.used:
                continue
            if attribute in parameters and parameters[attribute] is not None:
                yield parameters[attribute], origin

    def adopt_all(self) -> None:
        for name, module in reversed(self._layers.modules.items()):  # a tied weight gets its first name
            self.adopt(name, module)

    def forget_all(self) -> None:
        self._known.clear()
        self._references.clear()
        self._foreign_parameters.clear()

    def _remember(self, x: torch.Tensor, origin: Origin) -> None:
        key = id(x)
        if key not in self._known:
            self._references[key] = weakref.ref(x, lambda _: self._forget(key))
        self._known[key] = origin

    def _forget(self, key: int) -> None:
        self._known.pop(key, None)
        self._references.pop(key, None)

    def adopt_within(self, name: str, module: nn.Module) -> None:
        """Adopts the module and all the modules inside it."""
        for path, inner in reversed(list(module.named_modules(prefix=name))):
            if (known_as := self._layers.name_of.get(inner, path)) in self._by_module:
                self.adopt(known_as, inner)

    def find(self, x: torch.Tensor) -> Origin | None:
        """Returns where the tensor comes from, or None for an activation or another model's parameter."""
        if (key := id(x)) in self._known:
            return self._known[key]
        if type(x) is torch.Tensor or not isinstance(x, nn.Parameter):
            base = torch_private.base_of(x)  # it may be a view that was made before the run
            if base is not None and (key := id(base)) in self._known:
                return _derived(self._known[key], base, x)
        elif id(x) not in self._foreign_parameters and (running := self._running()):
            for name, module in reversed(running):  # FSDP2 puts its parameters in place after a module starts
                self.adopt_within(name, module)
                if id(x) in self._known:
                    return self._known[id(x)]
            self._foreign_parameters[id(x)] = x
        return None

    def follow(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """Gives an origin to the results of a finished call that read a weight.

        This runs for every torch function, so it returns as early as it can.
        """
        if not (ids := self.ids & map(id, args)):
            for arg in args:
                kind = type(arg)
                if kind is nn.Parameter or ((kind is list or kind is tuple) and self.ids & map(id, arg)):
                    break
            else:
                return
        elif self._meets_only_activations(ids, args, kwargs, result):
            return
        results = tensors_in(args[0] if result is None else result)
        name = getattr(function, "__name__", "").partition(".")[0]
        if not results or name.startswith("new_"):
            return
        if name == "__get__" and "grad" in function.__self__.__name__:  # a weight's `.grad` is no weight
            if result is not None:
                self._remember(result, CONSTANT)
            return
        with torch_private.without_function_modes():
            self._follow(name, args, kwargs, results)

    def _meets_only_activations(self, ids: set[int], args: Sequence[Any], kwargs: Any, result: Any) -> bool:
        """Returns whether a call gave a new activation from gains and biases, as most that read one do."""
        has_activation = False
        for key in ids:
            if self._known[key].size:
                return False
        for arg in args:
            if type(arg) is torch.Tensor and arg.ndim and self.find(arg) is None:
                has_activation = True
        return has_activation and not kwargs and result is not args[0] and result is not None

    def follow_product(self, operands: list[torch.Tensor], result: Any) -> None:
        """Marks a product's weights as used.

        A product of weights alone is a constant, so adding it to a weight leaves a weight, as in LoRA.
        """
        origins = [self.find(x) for x in operands]
        self.used.update(origin.layer for origin in origins if origin)
        if all(origins) and isinstance(result, torch.Tensor) and not any(result is x for x in operands):
            self._remember(result, CONSTANT)

    def _follow(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any], results: list[torch.Tensor]
    ) -> None:
        inputs = tensors_in(args[:1] if name in READS_ONLY_FIRST else [*args, *kwargs.values()])
        known, others = [], []
        for x in inputs:
            if (input_origin := self.find(x)) is None:
                others.append(x)
            else:
                known.append((x, input_origin))
        if not known:
            return
        source, origin = max(known, key=lambda pair: pair[1].size)
        if _has_repeats(origin) and name not in _COPIES and results[0] is source:  # changed in place
            self._forget(id(source))
        elif chosen := _picked_experts(name, args, origin):
            self._remember(results[0], origin._replace(sites=chosen))
        elif any(x.dim() for x in others):  # an activation took part
            self.used.update(other.layer for _, other in known)
            if not isinstance(results[0], nn.Parameter) and results[0] is inputs[0]:
                self._forget(id(results[0]))
        elif name in ("cat", "concat", "stack") and all(other.size for _, other in known):
            parts = [other for _, other in known]
            self._remember(results[0], _origin_of_joined(name, parts, results[0], args, kwargs))
        elif name not in _COPIES and _has_repeats(origin) and not _shares_memory(source, results[0]):
            # The copies of one expert now differ, so none of them is still its weight.
            self.used.update(other.layer for _, other in known)
        else:
            for result in results:
                if any(result is x for x, _ in known):
                    continue
                if name.endswith("_like"):
                    self._remember(result, CONSTANT)
                else:
                    self._remember(result, _derived(origin, source, result))


def _has_repeats(origin: Origin) -> bool:
    """Returns whether the tensor holds some expert's matrix more than once."""
    return len(set(origin.sites)) < len(origin.sites)


def _picked_experts(name: str, args: Sequence[Any], origin: Origin) -> tuple[str, ...]:
    """Returns the experts that `stack[numbers]` or `stack.index_select(0, numbers)` picks, or else ()."""
    indexes = (name == "__getitem__" and len(args) == 2) or (name == "index_select" and args[1:2] == (0,))
    numbers = args[-1]
    if origin.axis != 0 or not indexes or not isinstance(numbers, torch.Tensor):
        return ()
    if numbers.dim() != 1 or numbers.dtype not in (torch.int32, torch.int64):
        return ()
    return tuple(origin.sites[number] for number in numbers.tolist())


def _origin_of_joined(
    name: str, parts: list[Origin], result: torch.Tensor, args: Sequence[Any], kwargs: dict[str, Any]
) -> Origin:
    """Returns the origin of several weights that `stack` or `cat` has joined.

    Stacked matrices stay layers of their own. Concatenated ones are one layer, named after the first.
    """
    first = parts[0]
    axis = args[1] if len(args) > 1 else kwargs.get("dim", 0)
    layers = tuple(dict.fromkeys(layer for part in parts for layer in part.fused or (part.layer,)))
    if name == "stack" and result.dim() == 3 and len(parts) == result.shape[axis]:
        return Origin(first.layer, first.size, tuple(part.sites[0] for part in parts), axis % 3, layers)
    if first.axis is not None and first.axis != axis % result.dim():  # each expert's matrices, side by side
        return first._replace(fused=layers)
    return Origin(first.layer, first.size, (first.layer,), None, layers)


def _derived(origin: Origin, source: torch.Tensor, result: torch.Tensor) -> Origin:
    """Returns the origin of a view of `source`, or of something computed from it."""
    if not origin.size:
        return origin
    if _shares_memory(source, result):
        start = int(result.storage_offset()) - int(source.storage_offset())
        if origin.axis is not None:
            return _experts_in_view(origin, source.stride(origin.axis), start, result)
        if source.numel() == origin.size > result.numel() > 0:  # a part of the whole parameter
            part = _name_of_part(source, start, result)
            if part:
                return origin._replace(sites=(joined(origin.layer, part),))
    axis = origin.axis
    if axis is None or (result.dim() == source.dim() and result.shape[axis] == source.shape[axis]):
        return origin
    return origin._replace(sites=(origin.layer,), axis=None)


def _name_of_part(matrix: torch.Tensor, start: int, view: torch.Tensor) -> str:
    """Returns the name of a view of whole rows or columns, or "" for any other view.

    The matrix is numbered in equal parts, so K of a packed QKV projection is "1", and K with V is "1-2".
    """
    if _span(view) == view.numel():
        length, total = view.numel(), matrix.numel()
    elif view.dim() == matrix.dim() == 2 and view.stride() == matrix.stride():
        axis = 1 if matrix.stride(1) == 1 else 0
        length, total = view.shape[axis], matrix.shape[axis]
        if view.shape[1 - axis] != matrix.shape[1 - axis]:
            return ""
    else:
        return ""
    unit = math.gcd(start, length, total)
    first, last = start // unit, (start + length) // unit - 1
    return str(first) if first == last else f"{first}-{last}"


def _shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    first, second = stored(first), stored(second)
    pair = first, second
    if all(type(x) in (torch.Tensor, nn.Parameter) and x.layout == torch.strided for x in pair):
        has_memory = all(map(torch_private.has_storage, pair))
        return has_memory and torch_private.storage_address(first) == torch_private.storage_address(second)
    return False


def _span(x: torch.Tensor, below: float = math.inf) -> int:
    """Returns how many elements of memory x spans, along the axes whose stride is less than `below`."""
    return 1 + sum(
        (length - 1) * step for length, step in zip(x.shape, x.stride(), strict=True) if step < below
    )


def _experts_in_view(origin: Origin, step: int, start: int, view: torch.Tensor) -> Origin:
    """Returns the origin of a view of a stack, which names the experts that the view holds.

    `step` is the stride from one expert to the next, and `start` is where the view begins.
    """
    count = len(origin.sites)
    step = step or 1
    first = start // step % count
    if start % step + _span(view, step) <= step:  # otherwise some axis runs on from one expert into the next
        expert_axes = [
            axis
            for axis in range(view.dim())
            if view.shape[axis] > 1 and step <= view.stride(axis) < step * count
        ]
        if not expert_axes:
            return origin._replace(sites=(origin.sites[first],), axis=None)
        length, stride = view.shape[expert_axes[0]], view.stride(expert_axes[0])
        sites = origin.sites[first :: stride // step][:length]
        if len(expert_axes) == 1 and len(sites) == length:
            return origin._replace(sites=sites, axis=expert_axes[0])
    return origin._replace(sites=(origin.layer,), axis=None)
