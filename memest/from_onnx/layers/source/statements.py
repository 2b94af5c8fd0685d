"""What one line of Python does with names."""

from __future__ import annotations

import ast
import re
import warnings
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache

_MAX_LENGTH = 400  # of a line; a longer one counts as unreadable
_STRINGS_AND_COMMENTS = re.compile(r""""[^"]*"|'[^']*'|#.*""")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_ADDING_METHODS = ("append", "extend", "insert")
_LIBRARIES = ("torch", "math")
_NOT_VARIABLES = {"self", "F", "nn", *_LIBRARIES}
_BUILT_INS = {"len", "int", "float", "list", "tuple", "range", "zip", "enumerate", "min", "max", "sum", "super"}
_COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp, ast.DictComp)


@dataclass(slots=True, eq=False)
class Statement:
    is_complete: bool = False  # otherwise it goes on in other lines, or can't be parsed
    binds: tuple[str, ...] = ()
    adds_to: tuple[str, ...] = ()  # lists and dictionaries
    sets_an_attribute: bool = False
    augmented: str = ""  # "Add" for +=, and so on
    mentions: Counter[str] = field(default_factory=Counter)  # of the names that it reads
    containers: frozenset[str] = frozenset()  # names that it indexes or pops from
    takes_an_item: bool = False  # as in `features[-1]`
    operators: frozenset[str] = frozenset()  # such as "Add"
    calls: Counter[str] = field(default_factory=Counter)  # by the last word of the function's name
    calls_of_variables: int = 0  # such as `block(x)` or `self.blocks[i](x)`, which may be any module
    may_call_helpers: bool = False  # the exporter records no line of a function that isn't named `forward`
    has_comprehension: bool = False
    operations: int = 0
    in_place_argument: bool | None = False  # None where it is a variable

    @property
    def reads(self) -> frozenset[str]:
        return frozenset(self.mentions)


UNREADABLE = Statement()


@lru_cache(maxsize=4096)
def parse(line: str) -> Statement:
    """A line may be the start of a longer statement, or come from the middle of one."""
    code = _STRINGS_AND_COMMENTS.sub(lambda found: "" if found[0][0] == "#" else "''", line[: _MAX_LENGTH + 1]).strip()
    is_continued = code.endswith((",", "\\"))
    closers = _missing_closers(code := code.removesuffix("\\"))
    if len(line) > _MAX_LENGTH or closers is None:
        return UNREADABLE
    operand = "0" if code.endswith(tuple("[+-*/@=")) else ""
    try:
        with warnings.catch_warnings(action="ignore"):
            (tree,) = ast.parse(code + operand + closers + " pass" * code.endswith(":")).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return UNREADABLE
    statement = Statement(is_complete=not closers and not is_continued)
    _note_operations(statement, tree)
    if closers or not code.endswith(","):  # `query=self.q(x),` is an argument, and binds nothing
        _note_targets(statement, tree)
    return statement


def _missing_closers(code: str) -> str | None:
    """None if it closes a bracket that an earlier line opened."""
    missing: list[str] = []
    for character in code:
        if character in _CLOSERS:
            missing.append(_CLOSERS[character])
        elif character in ")]}" and (not missing or missing.pop() != character):
            return None
    return "".join(reversed(missing))


def _note_targets(statement: Statement, tree: ast.stmt) -> None:
    targets: list[ast.expr] = []
    match tree:
        case ast.Assign():
            targets = list(tree.targets)
        case ast.AnnAssign():
            targets = [tree.target]
        case ast.AugAssign(target=target):
            statement.augmented = type(tree.op).__name__.replace("Mult", "Mul")
            if isinstance(target, ast.Name):
                statement.mentions[target.id] += 1
            if isinstance(target, ast.Name) and isinstance(tree.value, ast.Tuple | ast.List):
                statement.augmented, statement.adds_to = "", (target.id,)
            else:
                targets = [target]
        case ast.Expr(ast.Call(ast.Attribute(owner, method))) if method in _ADDING_METHODS:
            targets = [ast.Subscript(owner, owner)]
    while targets:
        match targets.pop():
            case ast.Name(name):
                statement.binds += (name,)
            case ast.Tuple(parts) | ast.List(parts):
                targets += parts
            case ast.Starred(part):
                targets.append(part)
            case ast.Subscript(ast.Name(name)):
                statement.adds_to += (name,)
            case ast.Subscript(ast.Subscript() as inner):
                targets.append(inner)
            case _:
                statement.sets_an_attribute = True


def _note_operations(statement: Statement, tree: ast.stmt) -> None:
    nodes = list(ast.walk(tree))
    functions = {node.func for node in nodes if isinstance(node, ast.Call)}
    for node in nodes:
        statement.operations += isinstance(node, ast.Call | ast.BinOp | ast.UnaryOp | ast.Compare | ast.AugAssign)
        statement.has_comprehension |= isinstance(node, _COMPREHENSIONS)
        match node:
            case ast.Name(name, ast.Load()) if node not in functions and name not in _NOT_VARIABLES:
                statement.mentions[name] += 1
            case ast.Subscript(owner, index):
                statement.operations += 1
                if isinstance(owner, ast.Name):
                    statement.containers |= {owner.id}
                    statement.takes_an_item |= isinstance(index, ast.Constant | ast.UnaryOp)
            case ast.BinOp():
                statement.operators |= {type(node.op).__name__}
            case ast.Call():
                _note_call(statement, node)


def _note_call(statement: Statement, call: ast.Call) -> None:
    match call.func:
        case ast.Attribute(owner, name):
            statement.calls[name] += 1
            statement.may_call_helpers |= not ast.unparse(owner).startswith(_LIBRARIES)
            if name == "pop" and isinstance(owner, ast.Name):
                statement.containers |= {owner.id}
        case ast.Name(name) if name in _BUILT_INS:
            statement.calls[name] += 1
        case function:
            statement.calls[getattr(function, "id", "")] += 1
            statement.may_call_helpers = True
            statement.calls_of_variables += all(getattr(each, "id", "") != "self" for each in call.args)
    flags = [each.value for each in call.keywords if each.arg == "inplace"]
    flags += [each for each in call.args if ast.unparse(each).endswith(("inplace", "True"))]
    for flag in flags:
        statement.in_place_argument = bool(flag.value) if isinstance(flag, ast.Constant) else None
