"""Reads the methods of numbers, strings and containers that a loop's body calls."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from memest.from_torch.loops.dry import functions
from memest.from_torch.loops.dry.access import is_array, is_row
from memest.from_torch.loops.dry.code import Line
from memest.from_torch.loops.dry.following import Following, Keywords
from memest.from_torch.loops.dry.values import (
    CONTAINERS,
    NONE,
    NUMBERS,
    Cause,
    Computed,
    Constant,
    Group,
    Number,
    Unknown,
    Value,
    is_computable,
    sequence,
    unknown_from,
)
from memest.from_torch.loops.dry.variables import MISSING

_STORING = {"append": 0, "appendleft": 0, "add": 0, "insert": 1, "setdefault": 1}  # the place of the stored value
_CHANGING = frozenset((*_STORING, "clear", "discard", "extend", "pop", "popitem", "popleft", "remove", "update"))
_IN_PLACE = {"add_": ast.Add(), "sub_": ast.Sub(), "mul_": ast.Mult()}
_OF_TENSORS = (Cause.TENSOR, Cause.RESULT)
_WRITING = frozenset(("save", "savefig", "write", "writelines", "writerow"))
_AS_NUMBER = frozenset(("clone", "cpu", "cuda", "detach", "float", "item", "long", "numpy", "to"))


class Methods(Following):
    def method(self, node: ast.Call, owner: Value, name: str, args: list[Value], keywords: Keywords) -> Value | None:
        """A method of a number, a string or a container."""
        operands, real = [*args, *keywords.values()], owner.value if isinstance(owner, Constant) else MISSING
        is_number = isinstance(real, NUMBERS) or (isinstance(owner, Computed) and owner.is_plain and not owner.filling)
        if is_number and name in _AS_NUMBER:  # a tensor with one element stands as its number
            if name != "item":
                self.work(self.identity(node), [owner])
            return owner if name == "item" or isinstance(real, NUMBERS) else Unknown(Cause.HIDDEN)
        if is_number and name in (*_IN_PLACE, "fill_") and len(operands) == 1:
            target: Any = node.func
            self.assign(
                target.value, self.binary(node, _IN_PLACE[name], owner, args[0]) if name in _IN_PLACE else args[0]
            )
            return Unknown(Cause.TENSOR)
        if name == "size" and all(map(is_computable, operands)) and (shape := self.shape_of(owner)) is not None:
            return self.apply("{}[{}]", [Constant(shape), *operands]) if operands else Constant(shape)
        if name in _CHANGING and isinstance(owner, Unknown) and owner.of_list:
            owner = owner.of_list
        self.keeps += name in _CHANGING and not isinstance(owner, Group) and any(map(_may_be_tensor, operands))
        if name in _CHANGING and (isinstance(owner, Group | Computed) or isinstance(real, CONTAINERS)):
            return self._change(node, owner, name, args, keywords)
        if is_row(owner) and (name.endswith("_") or name in ("fill", "put", "sort")):
            self.note_change(owner, operands)
        if name == "get" and isinstance(real, dict) and args and isinstance(args[0], Computed) and args[0].is_plain:
            return self._look_up(node, owner, args[0], args[1] if len(args) > 1 else NONE)
        if name == "get" and args and isinstance(args[0], Constant) and isinstance(args[0].value, Hashable):
            default = args[1] if len(args) > 1 else NONE
            if isinstance(owner, Group):
                return owner.members.get(args[0].value, default)
            if isinstance(real, dict):
                return self.item(node, owner, args[0]) if args[0].value in real else default
        if isinstance(owner, Group) and owner.kind is dict and name in ("items", "keys", "values"):
            keys, values = [*map(Constant, owner.members)], owner.members.values()
            return sequence({"keys": keys, "values": values, "items": map(sequence, zip(keys, values))}[name])
        is_container = isinstance(real, CONTAINERS) or is_computable(owner)
        if name in functions.READING_METHODS and is_container and not keywords:
            if not all(map(is_computable, args)):
                return unknown_from([owner, *args], Cause.HIDDEN)
            template = f"{{}}.{name}({', '.join(['{}'] * len(args))})"
            if name == "format":
                return self.text(template, [owner, *args])
            return self.apply(template, [owner, *args], 3, is_plain=is_computable(owner))
        return None

    def _look_up(self, node: ast.Call, table: Value, key: Computed, default: Value) -> Value:
        if is_computable(default) or isinstance(default, Constant):
            is_plain = is_computable(table) and is_computable(default)
            return self.apply("{}.get({}, {})", [table, key, default], 3, is_plain=is_plain)
        return self.mixed([self.apply("{}.get({})", [table, key], 3, is_plain=False), default])

    def _change(self, node: ast.expr, owner: Value, name: str, args: list[Value], keywords: Keywords) -> Value:
        operands = [*args, *keywords.values()]
        stored = args[_STORING[name]] if len(args) > _STORING.get(name, len(args)) else None
        is_known = all(is_computable(each) or each is stored for each in operands)
        if isinstance(owner, Computed) and owner.filling and issubclass(owner.filling.kind, set):
            is_known &= stored is None or is_computable(stored)  # one stand-in would not lengthen it
        if isinstance(owner, Computed) and owner.filling and is_known:
            codes = [self.stored(owner, each) if each is stored else self.code_of(each) for each in args]
            codes += [f"{keyword}={self.code_of(each)}" for keyword, each in keywords.items()]
            self.mark(self.identity(node))
            result = self.compute(f"{owner.code}.{name}({', '.join(codes)})", work=3)
            self.out.append(Line(None, result.code, 0))
            return result if owner.is_plain else Unknown(Cause.TENSOR)
        length = owner.length if isinstance(owner, Group) and name == "append" else ""
        self.note_change(owner, operands, length)
        self.out += [Line(length, f"{length} + 1")] * bool(length)
        self.work(self.identity(node), operands)
        return Unknown(Cause.TENSOR)

    def note_change(self, owner: Value, operands: Sequence[Value], length: str = "") -> None:
        """A container changes in a way that the dry loop doesn't repeat, at least in this reading."""
        owner = (owner.of_list or owner) if isinstance(owner, Unknown) else owner
        if isinstance(owner, Group):
            self.findings.note_outdated(owner.lookups)
            owner.length = length
            owner.changed = unknown_from([*operands, *filter(None, [owner.changed])], Cause.TENSOR)
        elif isinstance(owner, Constant) and isinstance(owner.value, CONTAINERS):
            self.findings.note_filled(id(owner.value), stays_plain=True)
        elif isinstance(owner, Constant) and is_array(owner.value):
            self.findings.note_changing(owner.value)

    def stored(self, owner: Computed, value: Value) -> str:
        """The code of what is put in a container."""
        assert owner.filling
        if is_computable(value):
            return self.code_of(value)
        self.findings.note_filled(owner.filling.identity, stays_plain=False)
        self.sightings.fills_in_an_open_ended_loop |= any(
            each.identity in self.findings.open_ended for each in self.loops[1:]
        )
        if owner.filling.stand_in is None:
            self.lacks_a_stand_in = True
            self.stop()
        return owner.filling.stand_in or "None"

    def unknown_method(self, node: ast.Call, owner: Value, name: str, operands: Sequence[Value]) -> Value:
        if name in functions.ABOUT_SHAPES:
            return Unknown(Cause.SHAPE)
        cause = unknown_from([owner], Cause.TENSOR).cause
        if name in functions.READS_CONTENTS:
            return Unknown(Cause.CONTENTS, number=Number.NO if name == "numpy" else Number.ANY)
        self.tensor_work += name in ("cuda", "to")
        if name in _WRITING and not self.callees_of(node):  # the numbers in a log or in a file's name are no sizes
            operands = [replace(unknown_from(operands), inputs=frozenset())]
        result = self.skip(node, [owner, *operands], cause)
        return replace(unknown_from([result]), draws=unknown_from([owner]).draws) if name == "get" else result


def _may_be_tensor(value: Value) -> bool:
    members = value.members.values() if isinstance(value, Group) else ()
    return any(map(_may_be_tensor, members)) or (isinstance(value, Unknown) and value.cause in _OF_TENSORS)
