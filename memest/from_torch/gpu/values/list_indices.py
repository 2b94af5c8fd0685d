"""Recovers the Python list in `tensor[indices]`. For a tensor without data, PyTorch's C++ code keeps only its shape."""

from __future__ import annotations

import ast
import linecache
import sys
from functools import lru_cache
from itertools import islice
from types import CodeType

import torch
from torch import Tensor

from memest.from_torch.gpu.tensors import CPU
from memest.patching.frames import variables_of

# Evaluating these a second time changes nothing and gives the same list.
_HARMLESS = (
    ast.Name, ast.Constant, ast.List, ast.Tuple, ast.Slice, ast.Subscript, ast.Attribute, ast.UnaryOp, ast.BinOp,
    ast.expr_context, ast.operator, ast.unaryop,
)  # fmt: skip


def running_list_index(like: Tensor) -> Tensor | None:
    """The values of this index of the running subscript. None unless exactly one of its lists has that shape."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("memest."):
        frame = frame.f_back
    found = []
    for part in _parts_of_the_index(frame.f_code, frame.f_lasti):
        try:
            if isinstance(items := eval(part, frame.f_globals, variables_of(frame)), list | range):
                found.append(torch.tensor(items, device=CPU))
        except (AttributeError, LookupError, NameError, RuntimeError, TypeError, ValueError):
            return None
    alike = [each for each in found if each.shape == like.shape and each.dtype == like.dtype]
    return alike[0] if len(alike) == 1 else None


@lru_cache(maxsize=256)
def _parts_of_the_index(code: CodeType, offset: int) -> tuple[CodeType, ...]:
    """One expression for each axis that isn't sliced, or none if any of them calls a function."""
    first, last, start, end = next(islice(code.co_positions(), offset // 2, None))
    lines = [line.encode() for line in linecache.getlines(code.co_filename)[(first or 1) - 1 : last or 0]]
    if not lines or start is None:
        return ()
    lines[-1] = lines[-1][:end]
    try:
        subscript = ast.parse(b"(" + b"".join(lines)[start:] + b")", mode="eval").body
    except SyntaxError:
        return ()
    if not isinstance(subscript, ast.Subscript):
        return ()
    axes = subscript.slice.elts if isinstance(subscript.slice, ast.Tuple) else [subscript.slice]
    parts = [each for each in axes if not isinstance(each, ast.Slice)]
    if not all(isinstance(node, _HARMLESS) for part in parts for node in ast.walk(part)):
        return ()
    return tuple(compile(ast.Expression(part), "<index>", "eval") for part in parts)
