"""Replaces functions for the life of the protected process, under every name that they were imported by."""

from __future__ import annotations

import atexit
import pkgutil
from collections.abc import Callable
from contextlib import ExitStack
from functools import reduce, update_wrapper, wraps
from inspect import getattr_static
from types import ModuleType
from typing import Any

from memest.patching.import_hooks import Hook, loaded_modules, when_imported

# Called with the original function, and then with the caller's arguments.
Replacement = Callable[..., Any]

# The names that this system or this release of a library lacks. The guard refuses what they would have redirected.
missing: list[str] = []

_LEFT_ALONE = frozenset(("posix", "nt", "_io"))  # the import system calls these directly, and must stay fast
_import_hooks = ExitStack()
atexit.register(_import_hooks.close)  # after the user's own exit handlers, and before Python drops its modules


def stand_in(module: str, replacements: dict[str, Replacement]) -> None:
    """Replaces functions, or methods named "Class.method", once the module is imported."""
    after_import(module, lambda loaded: _replace_in(loaded, replacements))


def after_import(module: str, hook: Hook) -> None:
    _import_hooks.enter_context(when_imported(module, hook))


def _replace_in(module: ModuleType, replacements: dict[str, Replacement]) -> None:
    functions = {}
    for path, replacement in replacements.items():
        *owners, name = path.split(".")
        try:
            original = getattr(owner := reduce(getattr, owners, module), name)
        except AttributeError:
            missing.append(f"{module.__name__}.{path}")
            continue
        if isinstance(owner, type):
            setattr(owner, name, _method(getattr_static(owner, name), original, replacement))
        else:
            functions[id(original)] = _Function(f"{module.__name__}:{path}", original, replacement)
    for name, names in loaded_modules().items() if functions else ():
        if name not in _LEFT_ALONE and not functions.keys().isdisjoint(map(id, names.values())):
            names.update({key: functions[id(value)] for key, value in list(names.items()) if id(value) in functions})


def _method(stored: Any, original: Any, replacement: Replacement) -> Any:
    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    return staticmethod(method) if isinstance(stored, staticmethod | classmethod) else method


class _Function:
    """Like a built-in function, it doesn't bind to an instance. In place of a class, it still serves as a type."""

    def __init__(self, name: str, original: Any, replacement: Replacement) -> None:
        update_wrapper(self, original, updated=())
        self._name, self._original, self._replacement = name, original, replacement

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(self._original, *args, **kwargs)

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
