"""What memest needs of a library beyond its public interface, and the error for a release that lacks it."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from importlib import import_module
from types import ModuleType
from typing import NamedTuple, NoReturn

from memest.errors import MemestError, ModelError
from memest.patching.import_hooks import Hook, when_imported
from memest.patching.patches import TracePatches


class Names(NamedTuple):
    module: str
    paths: str  # with spaces between them, as "Trainer.train _helper"
    since: tuple[int, ...] = ()  # an earlier release may lack them
    only_in: str = ""  # the builds or releases that have them; any other may lack them
    of_instances: bool = False  # no class has them, so they are looked for in the module's source


class Library:
    """Any release that has the names is accepted. `releases` are those that are known to have them."""

    def __init__(self, package: str, releases: str, *names: Names) -> None:
        self.package, self.releases, self.names = package, releases, names

    @property
    def installed(self) -> str:
        return str(getattr(sys.modules.get(self.package), "__version__", "(of an unknown release)"))

    def check(self, *modules: str) -> None:
        """Imports these modules, or all that are listed, and raises if one lacks a name that it should have."""
        release = tuple(map(int, re.findall(r"\d+", self.installed)[:3]))
        for names in self.names:
            if (not modules or names.module in modules) and not names.only_in and release >= names.since:
                with self.adapting():
                    module = sys.modules.get(names.module) or import_module(names.module)
                if missing := [path for path in names.paths.split() if not _has(module, path, names.of_instances)]:
                    raise self.lacks(f"{names.module}.{missing[0]}")

    def when_imported(self, patches: TracePatches, module: str, hook: Hook, needed_by: str = "") -> None:
        """Calls `hook` with the module, once something else has imported it.

        A name that the hook misses is an error of the import. If only some of the module's functions need the hook,
        `needed_by` gives their paths and they raise it, so a script that merely imports the library goes on.
        """

        def adapt(loaded: ModuleType) -> None:
            try:
                with self.adapting():
                    hook(loaded)
            except ModelError as error:
                if not needed_by:
                    raise
                for path in needed_by.split():
                    refuse_calls(patches, path, error, loaded)

        patches.enter_context(when_imported(module, adapt))

    @contextmanager
    def adapting(self) -> Iterator[None]:
        """For code that patches the library, which may lack a public name too."""
        try:
            yield
        except AttributeError as error:
            raise self.lacks(f"{getattr(error.obj, '__name__', self.package)}.{error.name}") from error
        except ImportError as error:
            raise self.lacks(error.name or self.package) from error

    def lacks(self, name: str) -> ModelError:
        return ModelError(
            f"memest needs {name}, which {self.package} {self.installed} doesn't have. "
            f"memest supports {self.package} {self.releases}. Install one of those releases, or upgrade memest."
        )


def refuse_calls(patches: TracePatches, path: str, error: MemestError, module: ModuleType) -> None:
    """Makes a public function or method raise. What a release or a build lacks, a script can't call."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise error

    if _has(module, path):
        *parents, name = path.split(".")
        patches.answer(reduce(getattr, parents, module), name, refuse)


def _has(module: ModuleType, path: str, is_of_instances: bool = False) -> bool:
    if is_of_instances:
        with suppress(OSError), open(module.__file__ or "", "rb") as source:
            return not source.name.endswith(".py") or re.search(rb"\b%b\b" % path.encode(), source.read()) is not None
        return True  # it was installed without its source
    try:
        reduce(getattr, path.split("."), module)
    except AttributeError:
        return False
    return True
