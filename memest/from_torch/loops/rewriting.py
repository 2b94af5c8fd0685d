"""Compiles the user's files with their loops and comparisons routed through a watcher. No file is changed.

for x in items:              with __memest__.loop("/a/train.py:7"):
    if step % 100 == 0:          for x in __memest__.items(items):
                                     if __memest__.compare("/a/train.py:8:11", step, 100, "==", 0):
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from memest.from_torch.loops.counters import OPERATORS

WATCHER = "__memest__"  # its name among the built-ins

_SYMBOLS = {
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.In: "in",
}
# Compilers such as Numba read the bytecode of what they decorate.
_COMPILERS = ("jit", "vectorize", "numba", "cython")
_PREPARES_DATA = frozenset(("__getitem__", "__getitems__", "__len__"))


def compile_watched(source: str | bytes, path: str) -> CodeType:
    tree = ast.fix_missing_locations(_Rewriter(path).visit(ast.parse(source, path)))
    try:
        return compile(tree, path, "exec", dont_inherit=True)
    except SyntaxError:  # the source's own fault, or the added blocks went past Python's limit on nesting
        return compile(source, path, "exec", dont_inherit=True)


class Unwatched:
    """Runs rewritten code as it was written."""

    def loop(self, place: str) -> nullcontext[None]:
        return nullcontext()

    def items(self, items: Any) -> Any:
        return items

    def goes_on(self) -> bool:
        return True

    def compare(self, place: str, left: Any, period: Any, symbol: str, right: Any) -> Any:
        return OPERATORS[symbol](left if period is ... else left % period, right)


class WatchedImports:
    """A finder for `sys.meta_path` that rewrites the user's own modules as they are imported."""

    def __init__(self, is_users: Callable[[str], bool], left_alone: Collection[str]) -> None:
        self._is_users, self._left_alone = is_users, left_alone

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] in self._left_alone:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader and self._is_users(spec.origin):
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Neither reads nor writes a .pyc file, which holds the plain code."""
        return compile_watched(self.get_data(self.path), self.path)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, file: str) -> None:
        self._file = file
        self._in_forward = False

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        is_compiled = any(word in ast.unparse(each) for each in node.decorator_list for word in _COMPILERS)
        if is_compiled or node.name in _PREPARES_DATA or _yields(node):
            return node
        outer, self._in_forward = self._in_forward, node.name == "forward"
        self.generic_visit(node)
        self._in_forward = outer
        return node

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> ast.AST:
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        if self._in_forward and "range(" not in ast.unparse(node.iter):
            return node
        node.iter = _call("items", node.iter, node.iter)
        return self._watched(node)

    def visit_While(self, node: ast.While) -> ast.AST:
        self._visit_test(node)
        if self._in_forward:
            return node
        node.test = ast.copy_location(ast.BoolOp(ast.And(), [_call("goes_on", node.test), node.test]), node.test)
        return self._watched(node)

    def visit_If(self, node: ast.If) -> ast.AST:
        self._visit_test(node)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        symbol, left, right = _SYMBOLS.get(type(node.ops[0])), node.left, node.comparators[0]
        compares_text = any(isinstance(each, ast.Constant) and type(each.value) is not int for each in (left, right))
        if self._in_forward or len(node.ops) > 1 or symbol is None or compares_text:
            return node
        return self._comparison(node, left, symbol, right)

    def _visit_test(self, node: ast.If | ast.While) -> None:
        self.generic_visit(node)
        if not self._in_forward:
            node.test = self._with_remainders_compared(node.test)

    def _with_remainders_compared(self, test: ast.expr) -> ast.expr:
        """Reads `if not step % 100` as `if not step % 100 != 0`."""
        if isinstance(test, ast.BoolOp):
            test.values = [self._with_remainders_compared(each) for each in test.values]
        elif isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            test.operand = self._with_remainders_compared(test.operand)
        elif isinstance(test, ast.BinOp) and isinstance(test.op, ast.Mod) and not isinstance(test.left, ast.Constant):
            return self._comparison(test, test, "!=", ast.Constant(0))
        return test

    def _comparison(self, at: ast.expr, left: ast.expr, symbol: str, right: ast.expr) -> ast.expr:
        period: Any = ...
        if isinstance(left, ast.BinOp) and isinstance(left.op, ast.Mod):
            period, left = left.right, left.left
        return _call("compare", at, f"{self._file}:{at.lineno}:{at.col_offset}", left, period, symbol, right)

    def _watched(self, loop: ast.For | ast.While) -> ast.AST:
        header = loop.iter if isinstance(loop, ast.For) else loop.test
        item = ast.withitem(_call("loop", header, f"{self._file}:{loop.lineno}"))
        return ast.copy_location(ast.With([item], [loop]), loop)


def _call(method: str, at: ast.expr, *arguments: Any) -> ast.expr:
    function = ast.Attribute(ast.Name(WATCHER, ast.Load()), method, ast.Load())
    values = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in arguments]
    return ast.copy_location(ast.Call(function, values, []), at)


def _yields(node: ast.AST) -> bool:
    """A generator's loops are driven from outside, so the loop that consumes it is the one to cut."""
    return any(
        isinstance(child, ast.Yield | ast.YieldFrom)
        or (not isinstance(child, ast.FunctionDef | ast.Lambda) and _yields(child))
        for child in ast.iter_child_nodes(node)
    )
