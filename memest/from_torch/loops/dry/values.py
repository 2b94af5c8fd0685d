"""What is known of a value in a dry loop."""

from __future__ import annotations

import ast
from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from memest.from_torch.loops.observed import Side

if TYPE_CHECKING:
    from memest.from_torch.loops.dry.variables import Scope

NUMBERS = (int, float, np.number, np.bool_)
CONTAINERS = (list, deque, dict, set)
_SCALARS = (*NUMBERS, str, bytes, range, slice, Enum, type(None))
_PLAIN_TYPES = frozenset((int, float, bool, str, type(None)))
_MAX_INPUTS = 8
_ITEMS_INSPECTED = 64


class Cause(IntEnum):
    """Why a value is unknown. From RESULT on, it may differ from one iteration to the next in any way."""

    SHAPE = 0  # it follows from shapes and types, so it is as it was in the real iterations
    TENSOR = 1  # a tensor, or something that holds tensors
    RESULT = 2  # of a call that was not read
    HIDDEN = 3  # it follows from a count that can't be followed
    CHANCE = 4
    CLOCK = 5
    CONTENTS = 6  # of a tensor, such as the loss

    @property
    def may_change(self) -> bool:
        return self >= Cause.RESULT


class Number(IntEnum):
    """Whether a value is a Python number that was read from a tensor."""

    NO = 0
    ANY = 1
    WHOLE = 2


@dataclass(frozen=True, eq=False)
class Constant:
    """The same object in every iteration."""

    value: Any


@dataclass(frozen=True)
class Filling:
    """Describes a list, deque, dict or set that the loop changes."""

    identity: int
    kind: type
    stand_in: str | None  # the code of the item that is stored in place of an unknown one
    is_plain: bool


@dataclass(frozen=True)
class Computed:
    """The dry loop works it out, and holds it in the variable `code`."""

    code: str
    is_plain: bool = True  # it is made of numbers and strings, so any operator is safe to apply
    is_random: bool = False
    filling: Filling | None = None
    made_of: frozenset[str] = frozenset()  # what stands for it as a size: the values in a text, or a container's length


@dataclass(frozen=True)
class Unknown:
    cause: Cause
    inputs: frozenset[str] = frozenset()  # the computed values that it follows from, which may be sizes
    sides: frozenset[Side] = frozenset()  # the branches that never ran, and that would change it
    number: Number = Number.NO
    draws: frozenset[str] = frozenset()  # the calls of a clock or of `next` that it follows from
    is_data: bool = False  # it is a part of an item of the loop, which any later item may have otherwise
    has_hidden_length: bool = False  # as a selection by the model's results has, or a list out of sight
    of_list: Group | None = None  # the list that it is, whose members are no longer known
    is_array: bool = False  # its variable holds a NumPy array of numbers
    is_element: bool = False  # it follows from one of those numbers, picked by a counter


@dataclass(eq=False)
class Group:
    """A tuple, list or dict that the iteration makes. A change to it leaves its members unknown."""

    kind: type
    members: dict[Any, Value]
    changed: Unknown | None = None
    lookups: set[Hashable] = field(default_factory=set)  # the places in inner loops that have read a member
    length: str = ""  # the dry loop's variable that counts a list's items, as long as they are only appended


@dataclass(frozen=True, eq=False)
class Function:
    """One that the iteration defines."""

    node: ast.FunctionDef | ast.Lambda
    scope: Scope
    defaults: dict[str, Value] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class StandIn:
    """What the dry loop puts in a container in place of an unknown value, which is taken to be like `item`."""

    item: Any


Pattern = Any  # of an item: a tuple of patterns, a Computed with no code, or an Unknown


@dataclass(frozen=True, eq=False)
class Items:
    """What `enumerate` or `zip` gives. It is taken apart where a loop runs over it."""

    function: Any
    parts: tuple[Value, ...]


Value = Constant | Computed | Unknown | Group | Function | Items
NONE = Constant(None)


def sequence(members: Iterable[Value], kind: type = tuple) -> Group:
    return Group(kind, dict(enumerate(members)))


def is_plain(value: Any, depth: int = 0) -> bool:
    if isinstance(value, _SCALARS):
        return True
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype != object
    if depth > 2 or not isinstance(value, (*CONTAINERS, tuple, frozenset)):
        return False
    members = value.values() if isinstance(value, dict) else value
    if _PLAIN_TYPES.issuperset(map(type, islice(members, _ITEMS_INSPECTED))):
        return True
    return all(is_plain(each, depth + 1) for each in islice(members, _ITEMS_INSPECTED))


def is_computable(value: Value) -> bool:
    """Whether the dry loop has the true value, and may apply any operator to it."""
    if isinstance(value, Group):
        return value.changed is None and all(map(is_computable, value.members.values()))
    if isinstance(value, Computed):
        return value.is_plain
    return isinstance(value, Constant) and is_plain(value.value)


def is_random(values: Iterable[Value]) -> bool:
    return any(
        is_random(each.members.values()) if isinstance(each, Group) else isinstance(each, Computed) and each.is_random
        for each in values
    )


def unknown_from(values: Iterable[Value], least: Cause = Cause.SHAPE) -> Unknown:
    """The result of working on these values."""
    cause, inputs, sides, number, draws = least, set[str](), set[Side](), Number.NO, frozenset[str]()
    pending = list(values)
    seen, is_data, is_element = set[int](), False, False
    while pending:
        value = pending.pop()
        if isinstance(value, Unknown):
            cause, number = max(cause, value.cause), max(number, value.number)
            inputs |= value.inputs
            sides |= value.sides
            draws |= value.draws
            is_data |= value.is_data
            is_element |= value.is_element
        elif isinstance(value, Computed):
            inputs |= value.made_of or {value.code}
        elif isinstance(value, Items):
            pending += value.parts
        elif isinstance(value, Group) and id(value) not in seen:
            seen.add(id(value))
            pending += [*value.members.values(), *filter(None, [value.changed])]
    latest = frozenset(sorted(inputs, key=lambda code: (len(code), code))[-_MAX_INPUTS:])
    return Unknown(cause, latest, frozenset(sides), number, draws, is_data, is_element=is_element)


def is_same(first: Value, second: Value) -> bool:
    if isinstance(first, Constant) and isinstance(second, Constant):
        a, b = first.value, second.value
        return a is b or (type(a) is type(b) and isinstance(a, _SCALARS) and bool(a == b))
    return first is second or (isinstance(first, Computed | Unknown) and first == second)
