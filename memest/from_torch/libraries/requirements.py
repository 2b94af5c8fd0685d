"""Imports an optional library, or says how to install it."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from warnings import catch_warnings

from memest.notes import Label
from memest.optional_libraries import missing


def require(module: str, purpose: Label) -> Any:
    library = module.partition(".")[0]
    try:
        with quiet_libraries():
            import_module(library)
            return import_module(module)
    except ImportError as error:
        lacking = "is not installed" if error.name == library else f"can't be imported ({error})"
        raise missing(library, purpose, lacking) from error


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Their advice is about backends that memest doesn't need, or about settings that it chose."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
