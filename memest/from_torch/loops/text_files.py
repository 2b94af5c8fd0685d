"""Counts the text that loading opens. Parsing a sample's file may take far longer than its few numbers suggest."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

_SUFFIXES = frozenset((".csv", ".json", ".obj", ".off", ".pts", ".tsv", ".txt", ".xml", ".xyz"))
_counts: list[list[int]] = []


@contextmanager
def counting_text() -> Iterator[Callable[[], int]]:
    """Gives a function that says how many bytes the files have that were opened so far and hold text."""
    _install()
    _counts.append(count := [0])
    try:
        yield lambda: count[0]
    finally:
        _counts.pop()


@cache
def _install() -> None:
    sys.addaudithook(_audit)  # Python can't take it out again


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _counts and event == "open" and os.path.splitext(str(arguments[0]))[1].lower() in _SUFFIXES:
        with suppress(OSError):
            _counts[-1][0] += os.path.getsize(arguments[0])
