"""Attributes that are replaced for a while, and put back."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

_ABSENT = object()


class Patches(ExitStack):
    """An ExitStack that also undoes the attributes set through it, newest first."""

    def set(self, owner: object, name: str, value: object) -> None:
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if before is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, before)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Calls to the function or method go to `wrapper(original, *args, **kwargs)`.

        Code that imports the function meanwhile keeps the patched one, so that falls back to the original afterwards.
        """
        original, in_force = getattr(owner, name), [True]

        @wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if in_force else original(*args, **kwargs)

        self.set(owner, name, patched)
        self.callback(in_force.clear)

    def answer(self, owner: object, name: str, function: Callable[..., Any]) -> None:
        """Calls to the function go to `function`. A name that this release of the library lacks is skipped."""
        if hasattr(owner, name):
            self.wrap(owner, name, lambda _, *args, **kwargs: function(*args, **kwargs))
