"""Lines of progress from slow work, for whoever is listening."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Progress = Callable[[str], None]

_LISTENER: ContextVar[Progress | None] = ContextVar("listener", default=None)


def report_progress(line: str) -> None:
    if listener := _LISTENER.get():
        listener(line)


@contextmanager
def listening(listener: Progress | None) -> Iterator[None]:
    token = _LISTENER.set(listener or _LISTENER.get())
    try:
        yield
    finally:
        _LISTENER.reset(token)
