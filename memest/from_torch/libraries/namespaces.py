"""Undoes what a library does to modules and classes, so that one job leaves nothing behind for the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from memest.patching.import_hooks import loaded_modules


@contextmanager
def restored_namespaces(is_included: Callable[[str], bool]) -> Iterator[None]:
    """Covers the loaded modules with such a name, the classes that they define, torch.nn and its functions."""
    modules = {name: each for name, each in loaded_modules().items() if is_included(name)}
    classes = [x for name, each in modules.items() for x in each.values() if _is_class_of(x, name)]
    of_modules = [(each, dict(each)) for each in (*modules.values(), vars(torch.nn), vars(torch.nn.functional))]
    of_classes = [(each, dict(vars(each))) for each in classes]
    try:
        yield
    finally:
        for names, before in of_modules:
            names.update(before)  # a new name may be a submodule that has been imported since
        for kind, before in of_classes:
            for name in vars(kind).keys() - before.keys():
                if callable(vars(kind)[name]):  # a method that hides an inherited one
                    delattr(kind, name)
            for name, value in before.items():
                if vars(kind).get(name) is not value:
                    setattr(kind, name, value)


def _is_class_of(value: Any, module: str) -> bool:
    return issubclass(type(value), type) and value.__module__ == module
