"""A function that builds a model, named as "package.module:factory" or "file.py:factory". Parsing needs no torch."""

from __future__ import annotations

import os
import re
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import reduce
from importlib import import_module
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

from memest.errors import MemestError, ModelError
from memest.options.parsing import nearest
from memest.patching.patches import Patches

if TYPE_CHECKING:
    from torch import nn

_SYNTAX = re.compile(r"(?P<place>.+\.py|[\w./\\]+):(?P<name>[A-Za-z_][\w.]*)(\(\))?")


def parse_factory(model: object) -> Factory | None:
    """None for anything else, such as the path of a file that has a colon in its name. Runs none of the code."""
    if not isinstance(model, str | os.PathLike):
        return None
    text = os.fsdecode(model).strip()
    path = os.path.expanduser(text)
    found = _SYNTAX.fullmatch(path) if ":" in os.path.splitdrive(path)[1] else None
    if not found or os.path.exists(path) or path.lower().endswith(".onnx"):
        return None
    return Factory(text, found["place"], found["name"])


class Factory(NamedTuple):
    text: str  # as the user wrote it
    place: str  # a file or a module
    name: str

    @contextmanager
    def as_its_own_program(self) -> Iterator[None]:
        """The code can import its neighbours, sees none of memest's arguments, and prints apart from the report."""
        folder = os.path.dirname(os.path.abspath(self.place)) if self.place.endswith(".py") else os.getcwd()
        with Patches() as patches, redirect_stdout(sys.stderr):
            patches.set(sys, "path", [folder, *sys.path])
            patches.set(sys, "argv", [self.place])
            yield

    def build(self) -> nn.Module:
        """Runs the user's code, so it belongs in the protected process."""
        from torch import nn

        from memest.from_torch.module.failures import describe

        try:
            with self.as_its_own_program():
                found = self._find()
                module = found() if callable(found) and not isinstance(found, nn.Module) else found
        except MemestError:
            raise
        except (Exception, SystemExit) as error:
            raise ModelError(f"{self.text} failed. {describe(error)}") from error
        if not isinstance(module, nn.Module):
            raise ModelError(f"{self.text} must give an nn.Module, and it gives a {type(module).__name__}.")
        return module

    def _find(self) -> object:
        owner = _run_file(self.place) if self.place.endswith(".py") else _import(self.place)
        try:
            return reduce(getattr, self.name.split("."), owner)
        except AttributeError:
            raise ModelError(f"{self.place} has no {self.name}.{nearest(self.name, vars(owner))}") from None


def _run_file(path: str) -> object:
    if not os.path.isfile(path):
        raise ModelError(f"There is no file {path}.")
    return SimpleNamespace(**runpy.run_path(os.path.abspath(path), run_name=os.path.basename(path).removesuffix(".py")))


def _import(place: str) -> object:
    name = place.strip("./\\").replace("/", ".").replace("\\", ".")
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ModelError(
            f"There is no module {error.name}. Install it, run memest in its folder, or give path/to/file.py:factory."
        ) from None
