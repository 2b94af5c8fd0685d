"""The places that hold a loop's state: variables, attributes and items."""

from __future__ import annotations

import builtins
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import CellType, FunctionType, ModuleType
from typing import Any

MISSING: Any = type("Missing", (), {"__bool__": lambda _: False})()


class Variable:
    """As it stands, a local variable of a function that the loop calls, which no iteration leaves behind."""

    is_kept = False

    def __init__(self, key: Hashable, name: Any) -> None:
        self.key, self.name = key, name

    @property
    def role(self) -> Hashable:
        """The same in each run of a loop, though the function around it has new variables each time."""
        return str(self.name)

    def read(self) -> Any:
        return MISSING

    def write(self, value: Any) -> None:
        raise NotImplementedError


class Cell(Variable):
    is_kept = True

    def __init__(self, cell: CellType, name: str) -> None:
        super().__init__((id(cell), "cell", name), name)  # a later call may get the address of another variable
        self._cell = cell

    def read(self) -> Any:
        with suppress(ValueError):
            return self._cell.cell_contents
        return MISSING

    def write(self, value: Any) -> None:
        self._cell.cell_contents = value


class Item(Variable):
    is_kept = True

    def __init__(self, owner: Any, name: Hashable) -> None:
        super().__init__((id(owner), name), name)
        self.owner = owner

    @property
    def role(self) -> Hashable:
        return self.key

    def read(self) -> Any:
        if isinstance(self.owner, dict):  # a defaultdict must not gain the key
            return dict.get(self.owner, self.name, MISSING)
        with suppress(Exception):
            return self.owner[self.name]
        return MISSING

    def write(self, value: Any) -> None:
        self.owner[self.name] = value


class Global(Item):
    pass


class Attribute(Item):
    def __init__(self, owner: Any, name: str) -> None:
        super().__init__(owner, name)
        self.key = id(owner), ".", name

    def read(self) -> Any:
        with suppress(Exception):
            return getattr(self.owner, self.name)
        return MISSING

    def write(self, value: Any) -> None:
        setattr(self.owner, self.name, value)


def attribute_of(owner: Any, name: str) -> Variable:
    if isinstance(owner, ModuleType) and name in vars(owner):
        return Global(vars(owner), name)
    if isinstance(owner, dict) and name in owner:  # a dict whose keys are attributes too
        return Item(owner, name)
    return Attribute(owner, name)


@dataclass(eq=False)
class Scope:
    path: str
    names: dict[str, Any]  # the globals
    cells: Mapping[str, CellType] = field(default_factory=dict)
    own: frozenset[str] = frozenset()
    parent: Scope | None = None
    context: tuple[Any, ...] = ()  # stands for the calls that lead to it from the loop's body
    turn: tuple[int, ...] = ()  # the iterations of the unrolled loops in it

    @classmethod
    def of(cls, function: FunctionType) -> Scope:
        code = function.__code__
        return cls(code.co_filename, function.__globals__, dict(zip(code.co_freevars, function.__closure__ or ())))

    def inner(self, own: frozenset[str], context: tuple[Any, ...]) -> Scope:
        return Scope(self.path, self.names, own=own, parent=self, context=context)

    def variable(self, name: str) -> Variable:
        if name in self.own:
            return Variable((self.context, name), name)
        if name in self.cells:
            return Cell(self.cells[name], name)
        return self.parent.variable(name) if self.parent else Global(self.names, name)

    def builtin(self, variable: Variable) -> Any:
        return vars(builtins).get(variable.name, MISSING) if isinstance(variable, Global) else MISSING
