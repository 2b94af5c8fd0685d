"""Finds the lines that use what a test on results has selected, as `images[predicted == labels]`.

Such a test keeps a part of the stand-ins, and a real run keeps another. Values can't be followed through NumPy or
Python, so this follows the names in the user's source.
"""

from __future__ import annotations

import ast
import linecache
from collections import defaultdict
from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
_STORING = frozenset(("append", "extend", "add"))
_SUMMARIES = frozenset(("all", "any", "count_nonzero", "item", "len", "max", "mean", "min", "shape", "size", "sum"))
_RETURNED = "()"


class _Role(IntEnum):
    OTHER, RESULT, TEST, SELECTION = range(4)


class _Flow(NamedTuple):
    scope: ast.AST
    value: ast.expr
    targets: list[tuple[ast.AST | None, str]]


@lru_cache(maxsize=16)
def lines_with_selections(path: str, reading_lines: frozenset[int]) -> frozenset[int]:
    """`reading_lines` are those of the file at which results were copied to the CPU."""
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except SyntaxError:  # a notebook's cell may hold syntax that only the notebook understands
        return frozenset()
    return _Source(tree, reading_lines).lines_with_selections()


class _Source:
    def __init__(self, tree: ast.Module, reading_lines: frozenset[int]) -> None:
        self._tree, self._reading_lines = tree, reading_lines
        self._functions = {each.name: each for each in ast.walk(tree) if isinstance(each, _FUNCTIONS)}
        self._nodes = list(_with_scopes(tree, tree))
        self._locals = {(x, node.arg) for x, node in self._nodes if isinstance(node, ast.arg)}
        self._locals |= {(x, node.id) for x, node in self._nodes if _is_stored(node) and isinstance(node, ast.Name)}
        self._roles = defaultdict[tuple[ast.AST | None, str], _Role](lambda: _Role.OTHER)

    def lines_with_selections(self) -> frozenset[int]:
        flows, before = [flow for scope, node in self._nodes for flow in self._flows(scope, node)], -1
        while (total := sum(self._roles.values())) > before:
            before = total
            for flow in flows:
                role = self._role(flow.scope, flow.value)
                self._roles.update({each: role for each in flow.targets if role > self._roles[each]})
        uses = [(scope, node) for scope, node in self._nodes if isinstance(node, ast.Call | ast.Subscript)]
        return frozenset(x for scope, node in uses if self._role(scope, node) == _Role.SELECTION for x in _lines(node))

    def _flows(self, scope: ast.AST, node: ast.AST) -> Iterator[_Flow]:
        if isinstance(node, ast.Assign):
            yield _Flow(scope, node.value, [key for each in node.targets for key in self._keys(scope, each)])
        elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value:
            yield _Flow(scope, node.value, self._keys(scope, node.target))
        elif isinstance(node, ast.For | ast.comprehension):
            yield _Flow(scope, node.iter, self._keys(scope, node.target))
        elif isinstance(node, ast.Return | ast.Yield) and node.value:
            yield _Flow(scope, node.value, [(scope, _RETURNED)])
        elif isinstance(node, ast.Call) and (function := self._functions.get(_name_of(node.func))):
            names = [each.arg for each in function.args.args if each.arg != "self"]
            for name, value in (*zip(names, node.args), *((each.arg or "", each.value) for each in node.keywords)):
                yield _Flow(scope, value, [(function, name)])
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _STORING:
            yield from (_Flow(scope, each, self._keys(scope, node.func.value)) for each in node.args)

    def _keys(self, scope: ast.AST, node: ast.expr) -> list[tuple[ast.AST | None, str]]:
        """The variables that an expression names. An attribute is known by its name alone."""
        if isinstance(node, ast.Tuple | ast.List):
            return [key for each in node.elts for key in self._keys(scope, each)]
        if isinstance(node, ast.Subscript):
            return self._keys(scope, node.value)
        if isinstance(node, ast.Name):
            return [(scope if (scope, node.id) in self._locals else self._tree, node.id)]
        return [(None, node.attr)] if isinstance(node, ast.Attribute) else []

    def _role(self, scope: ast.AST, node: ast.AST) -> _Role:
        parts = [self._role(scope, each) for each in ast.iter_child_nodes(node)]
        role = max(parts, default=_Role.OTHER)
        if isinstance(node, ast.Name | ast.Attribute):
            role = max(role, self._roles[self._keys(scope, node)[0]])
        elif isinstance(node, ast.Call):
            function = self._functions.get(_name_of(node.func))
            role = self._roles[function, _RETURNED] if function else role
            role = max(role, _Role(not self._reading_lines.isdisjoint(_lines(node))))
        elif isinstance(node, ast.Compare):
            # A fixed threshold keeps all the stand-ins or none, which needs no reading of the source.
            needed = 1 if isinstance(node.ops[0], ast.Eq | ast.NotEq | ast.In | ast.NotIn) else 2
            return _Role.TEST if sum(map(bool, parts)) >= needed else min(role, _Role.RESULT)
        elif (isinstance(node, ast.Subscript) and parts[1] == _Role.TEST) or (
            isinstance(node, ast.comprehension) and _Role.TEST in (self._role(scope, each) for each in node.ifs)
        ):
            return _Role.SELECTION
        is_summary = _name_of(node.func if isinstance(node, ast.Call) else node) in _SUMMARIES
        return min(role, _Role.RESULT) if is_summary and not isinstance(node, ast.Name) else role


def _with_scopes(scope: ast.AST, node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    for child in ast.iter_child_nodes(node):
        yield scope, child
        yield from _with_scopes(child if isinstance(child, _FUNCTIONS) else scope, child)


def _is_stored(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def _name_of(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _lines(node: ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)
