"""Reads the expressions of a loop's body, but for calls and conditions."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Hashable, ItemsView, KeysView, Mapping, Sequence, ValuesView
from dataclasses import replace
from functools import cache
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch

from memest.from_torch.loops.dry.builder import UNDEFINED
from memest.from_torch.loops.dry.flow import Flow
from memest.from_torch.loops.dry.functions import is_worth_reading
from memest.from_torch.loops.dry.values import (
    CONTAINERS,
    NONE,
    Cause,
    Computed,
    Constant,
    Function,
    Group,
    Items,
    Unknown,
    Value,
    is_computable,
    is_plain,
    is_same,
    sequence,
    unknown_from,
)
from memest.from_torch.loops.dry.variables import MISSING, Variable
from memest.from_torch.loops.observed import is_users
from memest.from_torch.loops.syntax import site_of

SYMBOLS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.LShift: "<<",
    ast.RShift: ">>",
    ast.BitOr: "|",
    ast.BitXor: "^",
    ast.BitAnd: "&",
    ast.MatMult: "@",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Is: "is",
    ast.IsNot: "is not",
    ast.In: "in",
    ast.NotIn: "not in",
    ast.USub: "-",
    ast.UAdd: "+",
    ast.Invert: "~",
    ast.Not: "not",
}
_MAX_SETTING = 8  # a number up to this is taken to be one of dimensions or channels
_READINGS_TO_TELL = 2
_MAX_NODES = 60_000  # in one reading of a body


class TooLargeError(Exception):
    pass


class Expressions(Flow):
    nodes_read = 0

    @property
    def is_in_library(self) -> bool:
        return not is_users(self.scope.path)

    def site(self, node: ast.stmt | ast.expr) -> str:
        return site_of(self.scope.path, node)

    def identity(self, node: ast.stmt | ast.expr) -> Hashable:
        """Tells this place from the same one in another call of its function."""
        return self.scope.context, self.scope.turn, node.lineno, node.col_offset, node.end_lineno, node.end_col_offset

    def value(self, node: ast.expr | None) -> Value:
        if node is None:
            return NONE
        self.nodes_read += 1
        if self.nodes_read > _MAX_NODES:
            raise TooLargeError
        if self.knowledge is None:
            return Unknown(Cause.SHAPE)
        read: Callable[[Any], Value] = getattr(self, f"read_{type(node).__name__}", self.read_other)
        return read(node)

    def call(self, node: ast.expr, function: Value, args: Sequence[Value], keywords: Mapping[str, Value]) -> Value:
        raise NotImplementedError

    def assign(self, target: ast.expr, value: Value) -> None:
        raise NotImplementedError

    def read_other(self, node: ast.expr) -> Value:
        parts = [self.value(each) for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
        return unknown_from(parts, Cause.TENSOR)

    def read_Constant(self, node: ast.Constant) -> Value:
        return Constant(node.value)

    def read_Name(self, node: ast.Name) -> Value:
        variable = self.scope.variable(node.id)
        if (builtin := self.scope.builtin(variable)) is not MISSING and self.known(variable) is UNDEFINED:
            return Constant(builtin)
        return self.read(variable)

    def read(self, variable: Variable) -> Value:
        value = self.load(variable)
        if isinstance(value, Group) and value.changed:
            return replace(unknown_from([value], Cause.TENSOR), of_list=value if value.length else None)
        if isinstance(value, Unknown) and value.cause.may_change and _is_array_of_numbers(variable.read()):
            return replace(value, is_array=True)
        return Unknown(Cause.TENSOR) if is_same(value, UNDEFINED) else value

    def read_NamedExpr(self, node: ast.NamedExpr) -> Value:
        self.assign(node.target, value := self.value(node.value))
        return value

    def read_Tuple(self, node: ast.Tuple | ast.List | ast.Set) -> Value:
        members, is_whole = self.spread(node.elts)
        kind = list if isinstance(node, ast.List) else tuple
        if kind is list and not node.elts:
            return Group(list, {}, length=self.compute("0").code)
        return sequence(members, kind) if is_whole else unknown_from(members, Cause.TENSOR)

    read_List = read_Set = read_Tuple

    def read_Dict(self, node: ast.Dict) -> Value:
        keys, values = [self.value(each) for each in node.keys], [self.value(each) for each in node.values]
        if None in node.keys or not all(isinstance(key, Constant) and isinstance(key.value, Hashable) for key in keys):
            return unknown_from([*keys, *values], Cause.TENSOR)
        return Group(dict, {key.value: value for key, value in zip(keys, values)})  # type: ignore[union-attr]

    def read_Lambda(self, node: ast.Lambda | ast.FunctionDef) -> Value:
        positional = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
        defaults = [*zip(reversed(positional), reversed(node.args.defaults))]
        defaults += [(each.arg, given) for each, given in zip(node.args.kwonlyargs, node.args.kw_defaults) if given]
        return Function(node, self.scope, {name: self.value(given) for name, given in defaults})

    def read_JoinedStr(self, node: ast.JoinedStr) -> Value:
        parts = [self.value(each) for each in node.values]
        return self.text(" + ".join(["{}"] * len(parts)) or "''", parts)

    def read_FormattedValue(self, node: ast.FormattedValue) -> Value:
        parts = [self.value(node.value), self.value(node.format_spec) if node.format_spec else Constant("")]
        converted = {ord("s"): "str({})", ord("r"): "repr({})", ord("a"): "ascii({})"}.get(node.conversion, "{}")
        return self.text(f"format({converted}, {{}})", parts)

    def text(self, template: str, parts: Sequence[Value]) -> Value:
        """It is mostly a message or a file's name, so it is worked out only where a key or a condition needs it."""
        if not all(map(is_computable, parts)):
            return unknown_from(parts, Cause.HIDDEN)
        return self.apply(template, parts, 5, made_of=unknown_from(parts).inputs)

    def read_Slice(self, node: ast.Slice) -> Value:
        lower, upper, step = parts = [self.value(each) for each in (node.lower, node.upper, node.step)]
        self.note_bounds([lower, upper])
        if node.lower is None:
            self.sightings.unforeseen_sizes |= unknown_from([upper]).draws
        if all(map(is_computable, parts)):
            return self.apply("slice({}, {}, {})", [lower, upper, step], work=3)
        return unknown_from(parts)

    def read_BinOp(self, node: ast.BinOp) -> Value:
        return self.binary(node, node.op, self.value(node.left), self.value(node.right))

    def binary(self, node: ast.expr | ast.stmt, symbol: ast.operator, left: Value, right: Value) -> Value:
        result = self.operate(node, f"{{}} {SYMBOLS[type(symbol)]} {{}}", [left, right])
        is_remainder = isinstance(symbol, ast.Mod) and isinstance(result, Unknown)
        return self.at_any_length(result, [right]) if is_remainder else result  # type: ignore[arg-type]

    def note_bounds(self, operands: Sequence[Value]) -> None:
        numbers = [abs(each.value) for each in operands if isinstance(each, Constant) and type(each.value) is int]
        self.sightings.bounds.update(each for each in numbers if each > _MAX_SETTING and not self.is_in_library)

    def at_any_length(self, result: Unknown, operands: Sequence[Value]) -> Unknown:
        """As in `len(bank) == 5000` in the loop's own body. The least and greatest shapes that run don't settle it."""
        is_count = any(isinstance(x, Constant) and type(x.value) is int and x.value > _MAX_SETTING for x in operands)
        is_own = not (self.scope.context or self.is_in_library)
        return replace(result, cause=Cause.HIDDEN) if is_count and is_own and result.cause == Cause.SHAPE else result

    def operate(self, node: ast.expr | ast.stmt, template: str, operands: Sequence[Value]) -> Value:
        if any(map(_is_text, operands)) and unknown_from(operands).inputs:
            return self.text(template, operands)
        if all(map(is_computable, operands)):
            return self.apply(template, operands)
        if any(map(holds_tensors, operands)):
            self.work(self.identity(node), operands)
            return Unknown(max(Cause.TENSOR, unknown_from(operands).cause))
        return self.mixed(operands)

    def mixed(self, operands: Sequence[Value]) -> Unknown:
        """A computed value that meets an unknown one may change in any way."""
        result = unknown_from(operands, Cause.TENSOR if any(map(holds_tensors, operands)) else Cause.SHAPE)
        return unknown_from([result], Cause.HIDDEN) if result.inputs else result

    def apply(self, template: str, operands: Sequence[Value], work: int = 1, **facts: Any) -> Value:
        """An expression on values that the dry loop has. It is worked out now if they never change."""
        code = template.format(*map(self.code_of, operands))
        if unknown_from(operands).inputs:
            return self.compute(code, operands, work, **facts)
        try:
            result = eval(_compiled(code), self.constants)
        except Exception:  # the script would fail here, or catches it
            return Unknown(Cause.SHAPE)
        return self._container(template, result) if type(result) in (list, dict, set) else self.value_of(result)

    def _container(self, template: str, made: list[Any] | dict[Any, Any] | set[Any]) -> Value:
        """A list such as `[0] * 4` is a new object in each reading. If changed, it belongs to one iteration."""
        earlier = self.findings.made[self.scope.context, self.scope.turn, template]
        if len({id(each) for each in earlier} & self.findings.filled.keys()) < _READINGS_TO_TELL:
            earlier.append(made)
            return Constant(made)
        if isinstance(made, set):
            return Unknown(Cause.TENSOR, has_hidden_length=True)
        if isinstance(made, dict):
            return Group(dict, {key: self.value_of(each) for key, each in made.items()})
        return replace(sequence(map(self.value_of, made), list), length=self.compute(str(len(made))).code)

    def method_of(self, owner: Any, name: str) -> Constant | None:
        """A special method that is worth reading."""
        found = in_class(type(owner), name)
        is_read = isinstance(found, FunctionType) and is_worth_reading(found) and not inspect.isgeneratorfunction(found)
        return Constant(MethodType(found, owner)) if is_read else None

    def spread(self, nodes: Sequence[ast.expr]) -> tuple[list[Value], bool]:
        """The values of a list with starred parts, and whether it is known where each of them stands."""
        values, is_whole = [], True
        for node in nodes:
            value = self.value(node.value if isinstance(node, ast.Starred) else node)
            members = self.members(value) if isinstance(node, ast.Starred) else [value]
            values += [value] if members is None else members
            is_whole &= members is not None
        return values, is_whole

    def members(self, value: Value, most: int = 64) -> list[Value] | None:
        """What iterating over a value gives, if that is known and short."""
        if isinstance(value, Group):
            return [*map(Constant, value.members)] if value.kind is dict else list(value.members.values())
        if isinstance(value, Items):
            parts = [self.members(each, most) for each in value.parts[: 1 if value.function is enumerate else None]]
            if None in parts or not all(isinstance(each, Constant) for each in value.parts[len(parts) :]):
                return None
            start = [each.value for each in value.parts[len(parts) :]]  # type: ignore[union-attr]
            rows = value.function(*parts, *start)
            return [sequence(Constant(x) if type(x) is int else x for x in row) for row in rows]
        kinds = (*CONTAINERS, KeysView, ItemsView, ValuesView, tuple, range, torch.nn.ModuleList, torch.nn.Sequential)
        if isinstance(value, Constant) and isinstance(value.value, kinds) and len(value.value) <= most:
            return [self.value_of(each) for each in value.value]
        return None


@cache
def _compiled(code: str) -> Any:
    return compile(code, "<string>", "eval")


def in_class(kind: type, name: str) -> Any:
    return next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), None)


def holds_tensors(value: Value) -> bool:
    if isinstance(value, Constant):
        return isinstance(value.value, torch.Tensor) or (
            isinstance(value.value, np.ndarray) and not is_plain(value.value)
        )
    return isinstance(value, Unknown) and value.cause == Cause.TENSOR


def _is_array_of_numbers(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "biuf"


def _is_text(value: Value) -> bool:
    if isinstance(value, Constant):
        return isinstance(value.value, str)
    return isinstance(value, Computed) and bool(value.made_of) and not value.filling
