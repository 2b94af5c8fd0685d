"""Compiles the rest of a running loop as a function of its own, in which a statement that fails is passed over."""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from memest.from_torch.loops.dry.variables import Scope
from memest.from_torch.loops.preview.placeholder import PLACEHOLDER
from memest.from_torch.loops.rewriting import watched_test

_ITEMS, _TURN, _PLACEHOLDER, _FAILED = "__items__", "__turn__", "__placeholder__", "__failed__"


def rest_of(loop: ast.For | ast.While, scope: Scope, items: Iterator[Any], failed: Callable[[], None]) -> FunctionType:
    """It works on the script's own variables. A `while` loop takes one of `items` for each iteration.

    `failed` is called while the error of a statement is being handled.
    """
    cells = {**scope.cells, _ITEMS: CellType(items), _PLACEHOLDER: CellType(PLACEHOLDER), _FAILED: CellType(failed)}
    loop = _WithoutDeclarations().visit(copy.deepcopy(loop))
    names = {each.id for each in ast.walk(loop) if isinstance(each, ast.Name)} - cells.keys()
    target, body = ast.Name(_TURN, ast.Store()) if isinstance(loop, ast.While) else loop.target, loop.body
    if isinstance(loop, ast.While):
        body = [ast.copy_location(ast.If(loop.test, [ast.Pass()], [ast.Break()]), loop), *body]
    tree: Any = ast.parse(f"def outer({', '.join(cells)}):\n def rest():\n  nonlocal {', '.join(cells)}")
    tree.body[0].body[0].body += [ast.Global(sorted(names))] * bool(names)
    tree.body[0].body[0].body += [
        ast.copy_location(ast.For(target, _name(_ITEMS), _guarded(body, scope.path), []), loop)
    ]
    code = _function_in(_function_in(compile(ast.fix_missing_locations(tree), scope.path, "exec", dont_inherit=True)))
    return FunctionType(code, scope.names, closure=tuple(cells[name] for name in code.co_freevars))


def _guarded(statements: list[ast.stmt], path: str) -> list[ast.stmt]:
    """What a failed assignment would have set becomes a placeholder, so no work is done on its older value.

    The body of the script's own `try` is left as it is, since its handlers may expect an error.
    """
    guarded: list[ast.stmt] = []
    for statement in statements:
        if isinstance(statement, ast.If | ast.For | ast.While | ast.With):
            statement.body = _guarded(statement.body, path)
        if isinstance(statement, ast.If):
            statement.test, statement.orelse = watched_test(statement.test, path), _guarded(statement.orelse, path)
        parts = [part for each in getattr(statement, "targets", ()) for part in ast.walk(each)]
        names: list[ast.expr] = [x for x in parts if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
        instead = ast.Assign(names, _name(_PLACEHOLDER)) if names else ast.Pass()
        handler = ast.ExceptHandler(_name("Exception"), None, [ast.Expr(ast.Call(_name(_FAILED), [], [])), instead])
        guarded.append(ast.copy_location(ast.Try([statement], [handler], [], []), statement))
    return guarded


class _WithoutDeclarations(ast.NodeTransformer):
    """The function declares each name as global or nonlocal, and Python allows no annotation on those."""

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        return ast.copy_location(ast.Assign([node.target], node.value) if node.value else ast.Pass(), node)

    def visit_Global(self, node: ast.stmt) -> ast.stmt:
        return ast.copy_location(ast.Pass(), node)

    def visit_FunctionDef(self, node: ast.stmt) -> ast.stmt:
        return node

    visit_Nonlocal, visit_ClassDef = visit_Global, visit_FunctionDef


def _name(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _function_in(code: CodeType) -> CodeType:
    return next(each for each in code.co_consts if isinstance(each, CodeType))
