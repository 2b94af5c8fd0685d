"""Imports an optional library, or says how to install it."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from memest.notes import Label
from memest.optional_libraries import missing


def require(module: str, purpose: Label) -> Any:
    library = module.partition(".")[0]
    try:
        import_module(library)
        return import_module(module)
    except ImportError as error:
        lacking = "is not installed" if error.name == library else f"can't be imported ({error})"
        raise missing(library, purpose, lacking) from error
