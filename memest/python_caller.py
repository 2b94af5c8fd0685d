"""Presents a public function to a caller in Python: its keywords show in an editor, and its messages name them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from typing import ParamSpec, TypeVar

from memest.errors import MemestError
from memest.notes import worded
from memest.options import SETTINGS, Settings
from memest.result import Estimate

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result", bound=Estimate)


@contextmanager
def errors_naming_keywords() -> Iterator[None]:
    try:
        yield
    except MemestError as error:
        error.keywords = True
        raise


def public(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with errors_naming_keywords():
            result = function(*args, **kwargs)
        assumptions = tuple(worded(line, keywords=True) for line in result.assumptions)
        warnings = tuple(worded(line, keywords=True) for line in result.warnings)
        doubts = tuple(worded(line, keywords=True) for line in result.doubts)
        return replace(result, assumptions=assumptions, warnings=warnings, doubts=doubts)

    # Type checkers read Unpack[Settings], but help() and Jupyter read only the signature.
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    settings = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind.__forward_arg__)
        for name, kind in Settings.__annotations__.items()
    ]
    call.__signature__ = signature.replace(parameters=[*own, *settings])  # type: ignore[attr-defined]
    heading = 'Settings (None stands for the default; a size is bytes, or text such as "6GiB"):'
    lines = "\n".join(f"{name}: {option.explained(keywords=True)}" for name, option in SETTINGS.items())
    call.__doc__ = f"{inspect.getdoc(function)}\n\n{heading}\n\n{lines}"
    return call
