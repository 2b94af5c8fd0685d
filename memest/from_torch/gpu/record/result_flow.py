"""Follows results through the names in the user's source, since their values can't be followed through NumPy or Python.

It finds what a test on results has selected, as `images[predicted == labels]`, the conditions that results decide,
and the arrays of results that become tensors again.
"""

from __future__ import annotations

import ast
import linecache
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from enum import IntEnum
from functools import cache, cached_property
from typing import NamedTuple

Line = tuple[str, int]  # with its file's path

_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
_STORING = frozenset(("append", "extend", "add"))
_SUMMARIES = frozenset(("all", "any", "count_nonzero", "item", "len", "max", "mean", "min", "shape", "size", "sum"))
_MAKES_A_TENSOR = frozenset(("as_tensor", "from_numpy", "tensor"))
_LOGGING = frozenset(("debug", "error", "info", "print", "warn", "warning", "write"))
_RETURNED = "()"


class _Role(IntEnum):
    OTHER, RESULT, TEST, SELECTION = range(4)


class _Flow(NamedTuple):
    scope: ast.AST
    value: ast.expr
    targets: list[tuple[ast.AST | None, str]]


@cache
def tree_of(path: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(path)))
    except SyntaxError:  # a notebook's cell may hold syntax that only the notebook understands
        return ast.Module([], [])


@cache
def functions_called_in(path: str) -> set[str]:
    return {_name_of(each.func) for each in ast.walk(tree_of(path)) if isinstance(each, ast.Call)}


def functions_defined_in(path: str) -> set[str]:
    return {each.name for each in tree_of(path).body if isinstance(each, _FUNCTIONS)}


class ResultFlow:
    def __init__(self, reading_lines: Mapping[str, Set[int]], takes_every_test: bool) -> None:
        """`reading_lines` has the files to follow, each with the lines at which results were read on the CPU.

        A fixed threshold keeps all the stand-ins or none, which shows as the script runs. So it counts as a test only
        with `takes_every_test`, as does a count or a sum of what a test has kept.
        """
        self._reading_lines, self._takes_every_test = reading_lines, takes_every_test
        found = [(path, *pair) for path in reading_lines for pair in _with_scopes(tree_of(path), tree_of(path))]
        self._nodes = [(scope, node) for _, scope, node in found]
        self._paths = {scope: path for path, scope, _ in found}
        self._functions = {(path, node.name): node for path, _, node in found if isinstance(node, _FUNCTIONS)}
        self._shared = {x.name: x for path in reading_lines for x in tree_of(path).body if isinstance(x, _FUNCTIONS)}
        self._locals = {(x, node.arg) for x, node in self._nodes if isinstance(node, ast.arg)}
        self._locals |= {(x, node.id) for x, node in self._nodes if _is_stored(node) and isinstance(node, ast.Name)}
        self._roles = defaultdict[tuple[ast.AST | None, str], _Role](lambda: _Role.OTHER)
        flows, before = [flow for scope, node in self._nodes for flow in self._flows(scope, node)], -1
        while (total := sum(self._roles.values())) > before:
            before = total
            for flow in flows:
                role = self._role(flow.scope, flow.value)
                self._roles.update({each: role for each in flow.targets if role > self._roles[each]})

    @cached_property
    def selections(self) -> set[Line]:
        uses = [(scope, node) for scope, node in self._nodes if isinstance(node, ast.Call | ast.Subscript)]
        return {
            (self._paths[x], at) for x, node in uses if self._role(x, node) == _Role.SELECTION for at in _lines(node)
        }

    @cached_property
    def returns_to_torch(self) -> set[Line]:
        calls = [(x, node) for x, node in self._nodes if isinstance(node, ast.Call) and _makes_a_tensor(node)]
        return {(self._paths[x], at) for x, node in calls if self._role(x, node) == _Role.RESULT for at in _lines(node)}

    @cached_property
    def branches(self) -> dict[tuple[str, int, int], range]:
        """The lines of each `if` that results decide, by the path, line and column at which such a test starts."""
        return {
            (self._paths[scope], test.lineno, test.col_offset): _lines(node)
            for scope, node in self._nodes
            if isinstance(node, ast.If | ast.IfExp) and not _only_logs(node)
            for test in _operands(node.test)
            if self._role(scope, test) >= _Role.TEST or test.lineno in self._reading_lines[self._paths[scope]]
        }

    def _function(self, scope: ast.AST, call: ast.Call) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
        """A method is looked for in the caller's file alone, since many classes share such names."""
        name = _name_of(call.func)
        return self._functions.get((self._paths[scope], name)) or self._shared.get(name)

    def _flows(self, scope: ast.AST, node: ast.AST) -> Iterator[_Flow]:
        if isinstance(node, ast.Assign):
            yield _Flow(scope, node.value, [key for each in node.targets for key in self._keys(scope, each)])
        elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value:
            yield _Flow(scope, node.value, self._keys(scope, node.target))
        elif isinstance(node, ast.For | ast.comprehension):
            yield _Flow(scope, node.iter, self._keys(scope, node.target))
        elif isinstance(node, ast.Return | ast.Yield) and node.value:
            yield _Flow(scope, node.value, [(scope, _RETURNED)])
        elif isinstance(node, ast.Call) and (function := self._function(scope, node)):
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
            return [(scope if (scope, node.id) in self._locals else tree_of(self._paths[scope]), node.id)]
        return [(None, node.attr)] if isinstance(node, ast.Attribute) else []

    def _role(self, scope: ast.AST, node: ast.AST) -> _Role:
        parts = [self._role(scope, each) for each in ast.iter_child_nodes(node)]
        role = max(parts, default=_Role.OTHER)
        if isinstance(node, ast.Name | ast.Attribute):
            role = max(role, self._roles[self._keys(scope, node)[0]])
        elif isinstance(node, ast.Call):
            function = self._function(scope, node)
            # As in `scores.mean()`, a method may only share its name with a function of another file.
            is_certain = function and (isinstance(node.func, ast.Name) or self._paths[function] == self._paths[scope])
            role = max(self._roles[function, _RETURNED], _Role.OTHER if is_certain else role)
            role = max(role, _Role(not self._reading_lines[self._paths[scope]].isdisjoint(_lines(node))))
        elif isinstance(node, ast.Compare):
            return _Role.TEST if self._is_test(node, sum(map(bool, parts))) else min(role, _Role.RESULT)
        elif (isinstance(node, ast.Subscript) and parts[1] == _Role.TEST) or (
            isinstance(node, ast.comprehension) and _Role.TEST in (self._role(scope, each) for each in node.ifs)
        ):
            return _Role.SELECTION
        is_summary = _name_of(node.func if isinstance(node, ast.Call) else node) in _SUMMARIES
        is_summary &= not (self._takes_every_test or isinstance(node, ast.Name))
        return min(role, _Role.RESULT) if is_summary else role

    def _is_test(self, node: ast.Compare, results: int) -> bool:
        if any(isinstance(x, ast.Constant) and isinstance(x.value, str | None) for x in (node.left, *node.comparators)):
            return False
        is_threshold = not isinstance(node.ops[0], ast.Eq | ast.NotEq | ast.In | ast.NotIn)
        return results > (is_threshold and not self._takes_every_test)


def _with_scopes(scope: ast.AST, node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    for child in ast.iter_child_nodes(node):
        yield scope, child
        yield from _with_scopes(child if isinstance(child, _FUNCTIONS) else scope, child)


def _operands(test: ast.expr) -> Iterator[ast.expr]:
    if isinstance(test, ast.BoolOp):
        yield from (operand for each in test.values for operand in _operands(each))
    elif isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _operands(test.operand)
    else:
        yield test


def _only_logs(node: ast.AST) -> bool:
    if isinstance(node, ast.If):
        return all(map(_only_logs, (*node.body, *node.orelse)))
    calls = [_name_of(each.func) for each in ast.walk(node) if isinstance(each, ast.Call)]
    return isinstance(node, ast.Expr | ast.Pass) and _LOGGING.issuperset(calls)


def _makes_a_tensor(call: ast.Call) -> bool:
    return _name_of(call.func) in _MAKES_A_TENSOR or _name_of(call.func).endswith("Tensor")


def _is_stored(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def _name_of(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _lines(node: ast.expr | ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)
