"""Replaces functions for the length of a protected run, under every name that they were imported by."""

from __future__ import annotations

import os
import pkgutil
import sys
from collections.abc import Callable
from functools import update_wrapper, wraps
from inspect import getattr_static
from types import ModuleType
from typing import Any

from memest.patching.import_hooks import when_imported
from memest.patching.patches import Patches

# Called with the original function, and then with the caller's arguments.
Replacement = Callable[..., Any]

# The import system calls these directly, and must stay fast.
_LEFT_ALONE = frozenset(("posix", "nt", "_io"))


class StandIns(Patches):
    """Undoes each replacement on exit. A stand-in that some module still holds then calls the original."""

    def __init__(self) -> None:
        super().__init__()
        self.is_active = True
        self.callback(setattr, self, "is_active", False)

    def set_variable(self, name: str, value: str) -> None:
        if name in os.environ:
            self.callback(os.environ.__setitem__, name, os.environ[name])
        else:
            self.callback(os.environ.pop, name, None)
        os.environ[name] = value

    def replace(self, module: str, replacements: dict[str, Replacement]) -> None:
        """Replaces functions, or methods named "Class.method", once the module is imported."""
        self.enter_context(when_imported(module, lambda loaded: self._replace_in(loaded, replacements)))

    def _replace_in(self, module: ModuleType, replacements: dict[str, Replacement]) -> None:
        functions = {}
        for path, replacement in replacements.items():
            *owners, name = path.split(".")
            owner: Any = module
            for each in owners:
                owner = getattr(owner, each, None)
            original = getattr(owner, name, None) if owner is not None else None
            if original is None:
                continue  # not on this platform, or not in this release of the library
            if isinstance(owner, type):
                self.set(owner, name, self._method(getattr_static(owner, name), original, replacement))
            else:
                functions[id(original)] = _Function(self, f"{module.__name__}:{path}", original, replacement)
        for name, other in list(sys.modules.items()) if functions else ():
            # A lazy module would load itself on any ordinary look at it.
            names = object.__getattribute__(other, "__dict__") if issubclass(type(other), ModuleType) else {}
            if name in _LEFT_ALONE or functions.keys().isdisjoint(map(id, names.values())):
                continue
            for key, value in list(names.items()):
                if id(value) in functions:
                    self.callback(names.__setitem__, key, value)
                    names[key] = functions[id(value)]

    def _method(self, stored: Any, original: Any, replacement: Replacement) -> Any:
        @wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs) if self.is_active else original(*args, **kwargs)

        return staticmethod(method) if isinstance(stored, staticmethod | classmethod) else method


class _Function:
    """Like a built-in function, it doesn't bind to an instance. In place of a class, it still serves as a type."""

    def __init__(self, owner: StandIns, name: str, original: Any, replacement: Replacement) -> None:
        update_wrapper(self, original, updated=())
        self._owner, self._name, self._original, self._replacement = owner, name, original, replacement

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._owner.is_active:
            return self._replacement(self._original, *args, **kwargs)
        return self._original(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._original)

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[Any, ...]:
        return (self._original,)

    def __or__(self, other: Any) -> Any:
        return self._original | other

    __ror__ = __or__
