"""Walking nested containers, against answers that are written out."""

from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from types import MappingProxyType, SimpleNamespace

import pytest
import torch

from precision_lab.core.common import trees

Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Record:
    value: object
    label: str = "kept"
    unset: object = field(init=False, compare=False, repr=False)


def number(value):
    """Returns a tensor of one element, so that containers of them can be compared with ==."""
    return torch.tensor(float(value))


CONTAINERS = {
    "list": (lambda x: ["text", x], ("1",)),
    "tuple": (lambda x: (None, x), ("1",)),
    "named tuple": (lambda x: Pair(3, x), ("second",)),
    "deque": (lambda x: deque([x], 2), ("0",)),
    "dict": (lambda x: {7: x, "n": 1}, ("7",)),
    "OrderedDict": (lambda x: OrderedDict(b=1, a=x), ("a",)),
    "defaultdict": (lambda x: defaultdict(list, a=x), ("a",)),
    "UserDict": (lambda x: UserDict(a=x), ("a",)),
    "read-only mapping": (lambda x: MappingProxyType({"a": x}), ("a",)),
    "frozen dataclass": (Record, ("value",)),
    "nested": (lambda x: {"a": [0, Pair(Record(x), 1)]}, ("a", "1", "first", "value")),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_mapping_keeps_the_containers_type_and_leaves_the_original_alone(kind):
    holding, path = CONTAINERS[kind]
    tree, visited = holding(number(1)), []

    def add_ten(x, path):
        visited.append(path)
        return x + 10

    mapped = trees.map_tensors(tree, add_ten)
    assert type(mapped) is type(tree) and mapped == holding(number(11))
    assert tree == holding(number(1)) and visited == [path]


def test_mapping_keeps_a_containers_settings():
    tree = deque([number(1)], 2), defaultdict(list, a=number(1))
    queue, mapping = trees.map_tensors(tree, lambda x, _: x)
    assert queue.maxlen == 2 and mapping["absent"] == []


def test_mapping_visits_other_types_only_when_asked_and_enters_no_plain_object():
    plain = SimpleNamespace(x=number(1))
    tree = [2.5, number(1), plain, Record]
    assert trees.map_tensors(tree, lambda *_: "seen") == [2.5, "seen", plain, Record]
    assert trees.map_tensors(tree, lambda *_: "seen", also=(float,)) == ["seen", "seen", plain, Record]
    assert plain.x == 1


def test_all_tensors_are_listed_in_order_and_not_copied():
    a, b, c, d = map(number, range(4))
    tree = {"z": [a, "text", Pair(b, None)], "a": Record({c}), "skipped": SimpleNamespace(x=d), "again": a}
    assert list(map(id, trees.all_tensors(tree))) == list(map(id, [a, b, c, a]))


def test_each_leaf_comes_with_the_python_that_reaches_it():
    layer = torch.nn.Linear(1, 1)
    tree = [{"it's": number(1), 2: None}, Record(number(2)), SimpleNamespace(loss=number(3), step=4), layer]
    leaves = dict(trees.leaves(tree))
    assert list(leaves) == ['[0]["it\'s"]', "[0][2]", "[1].value", "[1].label", "[2].loss", "[3]"]
    for path, leaf in leaves.items():
        assert eval(f"tree{path}", {"tree": tree}) is leaf


def test_leaves_end_on_what_holds_itself():
    container, plain = [], SimpleNamespace()
    container.append(container)
    plain.me = plain
    assert [path for path, _ in trees.leaves(container)] == ["[0]" * 8]
    assert [path for path, _ in trees.leaves(plain)] == [".me" * 4]


def test_an_ops_tensors_are_found_in_lists_and_tuples_only():
    a, b, c = map(number, range(3))
    assert trees.tensors_in((a, 1, [None, (b,)], {"c": c})) == [a, b]
    assert trees.tensors_in(c) == [c] and trees.tensors_in(None) == []


def test_swapping_changes_one_kind_of_argument_and_leaves_a_shape_whole():
    shape = torch.Size([2, 3])
    swapped = trees.swap((1, [2.5, (3, "4"), {"dim": 5}], shape), int, lambda n: -n)
    assert swapped == (-1, [2.5, (-3, "4"), {"dim": -5}], (2, 3)) and swapped[2] is shape
