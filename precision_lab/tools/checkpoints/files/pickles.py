"""A pickle read as data. Nothing that it names is imported or called."""

import pickletools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
LITERAL = re.compile(r"(SHORT_)?(BIN)?(INT|LONG|FLOAT|STRING|UNICODE|BYTES|BYTEARRAY)\d?")
TAKE_UP_TO_MARK = ("TUPLE", "LIST", "FROZENSET", "APPENDS", "ADDITEMS", "SETITEMS", "POP_MARK")
OPERAND_COUNTS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2, "POP": 1, "BUILD": 1}
OPERAND_COUNTS |= {"STACK_GLOBAL": 2, "REDUCE": 2, "NEWOBJ": 2, "NEWOBJ_EX": 3, "BINPERSID": 1}


@dataclass(eq=False, repr=False)
class Inert:
    """A stand-in for a pickled class, function or object, which keeps what the pickle would have given it."""

    name: str
    args: list[Any] = field(default_factory=list)
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return self.name


def enum_value(member: Inert) -> Any:
    """Returns a pickled enum member's value, or its name where Python 3.11 pickled that instead.

    An enum of pybind11 has its value as its state.
    """
    if member.args:
        return member.args[0]
    return member.name.rpartition(".")[2] if member.state is None else member.state


def as_key(key: Any) -> Any:
    """Returns an unpickled value in a form that can be a dict's key.

    Nested tuples are told apart by identity, because hashing them can take unbounded time and stack.
    """
    if not isinstance(key, list):
        return key
    return Inert("tuple", key) if any(isinstance(part, list | dict) for part in key) else tuple(key)


def unpickle(stream: Any, build: Callable[[Inert], Any], persistent: Callable[[Any], Any]) -> Any:
    """Returns the next pickled object of a stream, with tuples and sets as lists.

    `build` is given each call as an `Inert`, and returns what stands for its result. `persistent` resolves
    persistent ids, by which torch refers to storages.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(stream):
        op = opcode.name
        # Every opcode first takes its operands off the stack.
        start = marks.pop() if op in TAKE_UP_TO_MARK else len(stack) - OPERAND_COUNTS.get(op, 0)
        taken = stack[start:]
        del stack[start:]
        if op.endswith("PUT") or op == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif op.endswith("GET"):
            stack.append(memo[argument])
        elif LITERAL.fullmatch(op) or op in CONSTANTS:
            stack.append(CONSTANTS.get(op, argument))
        elif op == "MARK":
            marks.append(len(stack))
        elif op.startswith("TUPLE") or op in ("LIST", "FROZENSET", "EMPTY_TUPLE", "EMPTY_LIST", "EMPTY_SET"):
            stack.append(taken)
        elif op == "EMPTY_DICT":
            stack.append({})
        elif op in ("APPEND", "APPENDS", "ADDITEMS"):
            if isinstance(target := stack[-1], Inert):
                target.items.update(enumerate(taken, len(target.items)))
            else:
                target.extend(taken)
        elif op in ("SETITEM", "SETITEMS"):
            pairs = zip(map(as_key, taken[::2]), taken[1::2], strict=True)
            mapping = stack[-1].items if isinstance(stack[-1], Inert) else stack[-1]
            mapping.update(pairs)
        elif op in ("GLOBAL", "STACK_GLOBAL"):
            stack.append(Inert(".".join(taken or str(argument).split())))
        elif op in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            stack.append(build(Inert(taken[0].name, list(taken[1]))))
        elif op == "BUILD":
            if isinstance(stack[-1], Inert):
                stack[-1].state = taken[0]
        elif op == "BINPERSID":
            stack.append(persistent(taken[0]))
        elif op not in ("PROTO", "FRAME", "STOP", "POP", "POP_MARK"):
            raise ValueError(f"unexpected pickle opcode {op}")
    return stack.pop()
