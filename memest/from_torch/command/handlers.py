"""Finds the code on the stack that would catch an OutOfMemoryError and carry on."""

from __future__ import annotations

import ast
import builtins
import contextlib
import inspect
import linecache
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from memest.from_torch.gpu.record.source_lines import is_plumbing

_ABOUT_MEMORY = re.compile(r"memory|oom", re.IGNORECASE)
_EXITS = {"exit", "_exit", "quit", "abort"}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


class Handler(NamedTuple):
    """A `try` or a `with` statement."""

    path: str
    line: int
    expects_it: bool  # it names the error, or RuntimeError, or tests for a lack of memory; it doesn't just catch all
    may_repeat: bool  # it is in a loop, or tells its caller how the attempt went


class _Statement(NamedTuple):
    node: ast.Try | ast.With
    is_in_loop: bool


_known: dict[tuple[CodeType, int, bool], tuple[Handler | None, bool]] = {}


def handler_on_stack(frame: FrameType | None) -> Handler | None:
    """The innermost. One that raises the error again, or another in its place, or exits, doesn't count."""
    is_replaced = False
    while frame:
        if frame.f_code.co_exceptiontable:
            if (key := (frame.f_code, frame.f_lineno, is_replaced)) not in _known:
                _known[key] = _handler_in(frame, is_replaced)
            handler, is_replaced = _known[key]
            if handler:
                return handler
        frame = frame.f_back
    return None


def _handler_in(frame: FrameType, is_replaced: bool) -> tuple[Handler | None, bool]:
    path = frame.f_code.co_filename
    if is_plumbing(path):
        return None, is_replaced
    for node, is_in_loop in reversed(_around(_tree(path), frame.f_lineno, frame.f_code)):
        if isinstance(node, ast.With):
            expects_it = next(_suppressors(node, frame.f_globals), None)
            if expects_it is not None:
                return Handler(path, node.lineno, expects_it, is_in_loop), False
        elif clause := next((x for x in node.handlers if is_replaced or _catches(x.type, frame.f_globals)), None):
            if _carries_on(clause.body):
                reports = any(isinstance(x, ast.Return) and x.value for x in ast.walk(clause))
                return Handler(path, node.lineno, _expects_it(clause), is_in_loop or reports), False
            raises = (x.exc for x in ast.walk(clause) if isinstance(x, ast.Raise))
            is_replaced = is_replaced or any(isinstance(error, ast.Call) for error in raises)
    return None, is_replaced


@cache
def _tree(path: str) -> ast.AST:
    try:
        return ast.parse("".join(linecache.getlines(path)))
    except SyntaxError:
        return ast.Module([], [])


def _around(tree: ast.AST, line: int, code: CodeType) -> list[_Statement]:
    """The statements of this code object whose bodies hold the line, from the outside in."""
    found: list[_Statement] = []
    is_in_loop = False
    while node := next((child for child in ast.iter_child_nodes(tree) if _holds([child], line)), None):
        tree = node
        if isinstance(node, _SCOPES) and (node.lineno != line or code.co_name == getattr(node, "name", "<lambda>")):
            found, is_in_loop = [], False
        elif isinstance(node, ast.For | ast.While):
            is_in_loop = True
        elif isinstance(node, ast.Try | ast.With) and _holds(node.body, line):
            found.append(_Statement(node, is_in_loop))
    return found


def _holds(nodes: Sequence[Any], line: int) -> bool:
    if isinstance(nodes[0], ast.match_case):  # it has no lines of its own
        nodes = nodes[0].body
    return bool(hasattr(nodes[0], "lineno") and nodes[0].lineno <= line <= nodes[-1].end_lineno)


def _value(node: ast.expr, names: Mapping[str, Any]) -> Any:
    """What a dotted name stands for, or None. A frame's locals are not read, since that would keep them alive."""
    if isinstance(node, ast.Name):
        return names.get(node.id, getattr(builtins, node.id, None))
    if isinstance(node, ast.Attribute) and inspect.ismodule(owner := _value(node.value, names)):
        return vars(owner).get(node.attr)
    return None


def _catches(types: ast.expr | None, names: Mapping[str, Any]) -> bool:
    """A type that can't be looked up is taken to."""
    if isinstance(types, ast.Tuple):
        return any(_catches(each, names) for each in types.elts)
    value = types and _value(types, names)
    return not isinstance(value, type | tuple) or issubclass(torch.OutOfMemoryError, value)


def _carries_on(body: Sequence[ast.stmt]) -> bool:
    if any(isinstance(node, ast.Break | ast.Continue | ast.Return) for each in body for node in ast.walk(each)):
        return True
    last = body[-1]
    if isinstance(last, ast.If) and last.orelse:
        return _carries_on(last.body) or _carries_on(last.orelse)
    if isinstance(last, ast.Expr) and isinstance(last.value, ast.Call):
        return ast.unparse(last.value.func).rpartition(".")[2] not in _EXITS
    return not isinstance(last, ast.Raise)


def _expects_it(clause: ast.ExceptHandler) -> bool:
    tests = (node.test for node in ast.walk(clause) if isinstance(node, ast.If))
    return _is_narrow(clause.type) or any(_ABOUT_MEMORY.search(ast.unparse(test)) for test in tests)


def _is_narrow(types: ast.expr | None) -> bool:
    return types is not None and ast.unparse(types) not in ("Exception", "BaseException")


def _suppressors(statement: ast.With, names: Mapping[str, Any]) -> Iterator[bool]:
    """For each of its context managers that can swallow the error, whether it expects that one."""
    for item in statement.items:
        call = item.context_expr
        manager = _value(call.func if isinstance(call, ast.Call) else call, names)
        if manager is contextlib.suppress and isinstance(call, ast.Call):
            yield from (_is_narrow(types) for types in call.args if _catches(types, names))
        elif inspect.isfunction(manager) and inspect.isgeneratorfunction(generator := inspect.unwrap(manager)):
            for node in _nodes_of(generator):
                if isinstance(node, ast.Try) and any(isinstance(x, ast.Yield) for x in ast.walk(node)):
                    clause = next((x for x in node.handlers if _catches(x.type, generator.__globals__)), None)
                    yield from [_expects_it(clause)] if clause and _carries_on(clause.body) else ()
        elif inspect.isfunction(leave := inspect.getattr_static(manager, "__exit__", None)):
            nodes = _nodes_of(leave)
            results = (ast.unparse(x.value) for x in nodes if isinstance(x, ast.Return) and x.value)
            if any(result not in ("None", "False") for result in results):
                yield bool(_ABOUT_MEMORY.search(ast.unparse(nodes[0])))


def _nodes_of(function: Any) -> list[ast.AST]:
    """The function's definition, and then all that is in it. Nothing for PyTorch's own."""
    code = function.__code__
    if is_plumbing(code.co_filename):
        return []
    for node in ast.walk(_tree(code.co_filename)):
        if isinstance(node, ast.FunctionDef) and code.co_firstlineno == _first_line(node):
            return list(ast.walk(node))
    return []


def _first_line(function: ast.FunctionDef) -> int:
    return function.decorator_list[0].lineno if function.decorator_list else function.lineno
