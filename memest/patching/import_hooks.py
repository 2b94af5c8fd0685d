"""Changes a library as soon as the user's code imports it, so that memest never imports it for nothing."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], object]


def loaded_modules() -> dict[str, dict[str, Any]]:
    """The globals of each. Reading them in any ordinary way would make a lazy module load itself."""
    modules = [(name, module) for name, module in list(sys.modules.items()) if issubclass(type(module), ModuleType)]
    return {name: object.__getattribute__(module, "__dict__") for name, module in modules}


@contextmanager
def when_imported(name: str, hook: Hook) -> Iterator[None]:
    """Calls `hook` with the module: now if it is loaded, or else right after an import of it inside this block."""
    if sys.modules.get(name) is not None:
        hook(sys.modules[name])
        yield
        return
    finder = _Finder(name, hook)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)


class _Finder:
    def __init__(self, name: str, hook: Hook) -> None:
        self.name = name
        self.hook = hook
        self.is_asking_others = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name or self.is_asking_others:
            return None
        self.is_asking_others = True
        try:
            spec = find_spec(name)
        finally:
            self.is_asking_others = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self.hook)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, hook: Hook) -> None:
        self._loader = loader
        self._hook = hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._hook(sys.modules.get(name, module))  # a lazy package replaces itself while it loads
