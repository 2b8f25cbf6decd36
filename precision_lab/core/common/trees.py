"""Finding and replacing what nested containers hold."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from types import ModuleType
from typing import Any

import torch

TreePath = tuple[str, ...]
DEEPEST = 8  # levels that `leaves` enters, so that it ends on a container that holds itself
DEEPEST_OBJECT = 4  # an arbitrary object can lead to most of the program, so those are entered less deeply


def _is_record(node: Any) -> bool:
    return dataclasses.is_dataclass(node) and not isinstance(node, type | Mapping)


def _children(node: Any) -> dict[Any, Any] | None:
    """Returns a container's items by key, field name or position, or None for anything else."""
    if isinstance(node, Mapping):
        return dict(node.items())
    if _is_record(node):
        names = [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
        return {name: getattr(node, name) for name in names}
    if isinstance(node, list | tuple | deque | set | frozenset):
        return dict(enumerate(node))
    return None


def _rebuilt(node: Any, children: dict[Any, Any]) -> Any:
    """Returns a container of the same type as `node` that holds `children`."""
    if isinstance(node, MutableMapping):
        # A shallow copy of an arbitrary mapping could share its store with the original.
        mapping = copy.deepcopy(node, {id(part): part for item in node.items() for part in item})
        for key, value in children.items():
            mapping[key] = value
        return mapping
    if isinstance(node, Mapping):
        return type(node)(children)  # type: ignore[call-arg]
    if _is_record(node):
        record = copy.copy(node)
        for name, value in children.items():
            object.__setattr__(record, name, value)
        return record
    if isinstance(node, deque):
        return deque(children.values(), node.maxlen)
    if hasattr(node, "_fields"):
        return node._make(children.values())
    return type(node)(list(children.values()))


def map_tensors(
    tree: Any, visit: Callable[[Any, TreePath], Any], path: TreePath = (), also: tuple[type, ...] = ()
) -> Any:
    """Returns a copy of the containers in which each tensor x is replaced by `visit(x, path)`.

    Instances of the types in `also` are visited too.
    """
    if isinstance(tree, (torch.Tensor, *also)):
        return visit(tree, path)
    children = _children(tree)
    if children is None:
        return tree
    is_named_tuple = isinstance(tree, tuple) and hasattr(tree, "_fields")
    for key, child in children.items():
        name = tree._fields[key] if is_named_tuple else str(key)
        children[key] = map_tensors(child, visit, (*path, name), also)
    return _rebuilt(tree, children)


def leaves(tree: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yields (path, value) for everything inside containers and plain objects.

    The path is the Python that reaches the value, such as `[0].loss`.
    """
    children, are_attributes = _children(tree), _is_record(tree)
    is_opaque = callable(tree) or isinstance(tree, torch.Tensor | ModuleType)
    is_plain_object = hasattr(tree, "__dict__") and not is_opaque
    if children is None and is_plain_object and depth < DEEPEST_OBJECT:
        children = {name: x for name, x in vars(tree).items() if not isinstance(x, int | float | str)}
        are_attributes = True
    if children is None or depth == DEEPEST:
        yield path, tree
        return
    for key, child in children.items():
        yield from leaves(child, f"{path}.{key}" if are_attributes else f"{path}[{key!r}]", depth + 1)


def all_tensors(tree: Any) -> list[torch.Tensor]:
    """Returns the tensors that `map_tensors` would visit, in the same order."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    return [x for child in (_children(tree) or {}).values() for x in all_tensors(child)]


def joined_on(device: torch.device, parts: Sequence[Any]) -> torch.Tensor:
    """Returns tensors or arrays concatenated on this device. Those that share a GPU take one transfer."""
    tensors = [x if type(x) is torch.Tensor else torch.from_numpy(x) for x in parts]
    first = tensors[0].device
    return torch.cat([x if x.device == first else x.to(first) for x in tensors]).to(device)


# A tracer calls the next two for every op, whose arguments nest only in lists and tuples.


def tensors_in(arguments: Any) -> list[torch.Tensor]:
    """Returns the tensors among an op's arguments or results."""
    tensors = []
    for value in arguments if isinstance(arguments, (list, tuple)) else [arguments]:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += tensors_in(value)
    return tensors


def swap(arguments: Any, kind: type | tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    """Returns an op's arguments with each leaf of this kind changed. A tuple stays one, as an index must."""
    if isinstance(arguments, kind):
        return change(arguments)
    if type(arguments) in (list, tuple):
        return type(arguments)([swap(item, kind, change) for item in arguments])
    if type(arguments) is dict:
        return {key: swap(item, kind, change) for key, item in arguments.items()}
    return arguments
