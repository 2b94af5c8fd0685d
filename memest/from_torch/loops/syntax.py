"""The syntax trees of the files whose loops are watched, and the names of places in them."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import NamedTuple

Definition = ast.FunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.GeneratorExp
_SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef

_texts: dict[str, str | bytes] = {}


class Index(NamedTuple):
    loops: dict[str, ast.For | ast.While]
    functions: dict[tuple[int, str], list[Definition]]  # by first line and name
    read_in_functions: frozenset[str]


def site_of(path: str, node: ast.stmt | ast.expr | ast.ExceptHandler) -> str:
    """Names a statement or an expression, as "/a/train.py:7:4:9:20"."""
    return f"{path}:{node.lineno}:{node.col_offset}:{node.end_lineno}:{node.end_col_offset}"


def line_of(site: str) -> str:
    return site.rsplit(":", 3)[0]


def path_of(site: str) -> str:
    return site.rsplit(":", 4)[0]


def remember(path: str, text: str | bytes) -> None:
    """Keeps the text that was compiled, which may be in no file."""
    if _texts.setdefault(path, text) != text:
        _texts[path] = text
        index_of.cache_clear()


def text_of(path: str) -> str | bytes:
    return _texts.get(path) or "".join(linecache.getlines(path))


@cache
def mentions_torch(path: str) -> bool:
    return "torch" in str(text_of(path))


@cache
def index_of(path: str) -> Index:
    try:
        tree = ast.parse(text_of(path), path)
    except SyntaxError:  # a notebook's cell may hold syntax that only the notebook understands
        return Index({}, {}, frozenset())
    loops: dict[str, ast.For | ast.While] = {}
    functions: dict[tuple[int, str], list[Definition]] = {}
    names: set[str] = set()
    pending: list[tuple[ast.AST, str, bool]] = [(tree, "", False)]
    while pending:
        node, owner, is_in_function = pending.pop()
        if isinstance(node, ast.For | ast.While):
            loops[site_of(path, node)] = node
        elif isinstance(node, Comprehension):
            loops[site_of(path, node)] = _as_loop(node)
        elif isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            functions.setdefault((first, node.name), []).append(node)
        elif isinstance(node, ast.Lambda):
            functions.setdefault((node.lineno, "<lambda>"), []).append(node)
        elif isinstance(node, ast.ClassDef):
            owner = node.name.lstrip("_")
        elif isinstance(node, ast.Name) and is_in_function:
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and owner and node.attr.startswith("__") and not node.attr.endswith("__"):
            node.attr = f"_{owner}{node.attr}"  # as Python's compiler renames it
        is_in_function |= isinstance(node, Definition)
        pending += [(child, owner, is_in_function) for child in ast.iter_child_nodes(node)]
    return Index(loops, functions, frozenset(names))


def definition_of(code: CodeType) -> Definition | None:
    found = index_of(code.co_filename).functions.get((code.co_firstlineno, code.co_name), [])
    if len(found) > 1:  # lambdas on one line
        ends = {(line, column) for _, line, _, column in code.co_positions()}
        found = [each for each in found if isinstance(each, ast.Lambda) and _ends_among(each.body, ends)]
    return min(found, key=lambda each: each.col_offset, default=None)


def in_own_scope(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes under this one, without those in the functions and classes that it defines."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _SCOPES):
            yield from in_own_scope(child)


@cache
def yields(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Yield | ast.YieldFrom) for each in in_own_scope(node))


@cache
def locals_of(node: Definition) -> frozenset[str]:
    inside = list(in_own_scope(node))
    assigned = {each.id for each in inside if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Load)}
    assigned |= {each.arg for each in inside if isinstance(each, ast.arg)}
    named = ast.FunctionDef | ast.ClassDef | ast.ExceptHandler | ast.MatchAs | ast.MatchStar
    assigned |= {each.name for each in inside if isinstance(each, named) and each.name}
    assigned |= {(each.asname or each.name).partition(".")[0] for each in inside if isinstance(each, ast.alias)}
    outer = {name for each in inside if isinstance(each, ast.Global | ast.Nonlocal) for name in each.names}
    return frozenset(assigned - outer)


def _ends_among(node: ast.expr, ends: set[tuple[int | None, int | None]]) -> bool:
    return (node.end_lineno, node.end_col_offset) in ends


def _as_loop(node: Comprehension) -> ast.For:
    """The statement that does the same work, without keeping the results."""
    body: ast.stmt = ast.copy_location(ast.Expr(node.elt), node.elt)
    for clause in reversed(node.generators):
        for test in reversed(clause.ifs):
            body = ast.copy_location(ast.If(test, [body], []), test)
        place = node if clause is node.generators[0] else clause.iter
        body = ast.copy_location(ast.For(clause.target, clause.iter, [body], []), place)
    assert isinstance(body, ast.For)
    return body
