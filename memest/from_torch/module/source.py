"""Where a model comes from: a module that must stay as it is, or a function that builds one."""

from __future__ import annotations

import copy
import os
import runpy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import reduce
from importlib import import_module
from typing import Any

from torch import nn

from memest.errors import MemestError, ModelError
from memest.from_torch.gpu.device.device import active_recorder
from memest.from_torch.module.copying import without_weights
from memest.from_torch.module.failures import describe
from memest.from_torch.session import tracing
from memest.hardware.gpu import Gpu
from memest.options import Options
from memest.parsing import nearest
from memest.patching.patches import Patches
from memest.running.protection import files_protected


class ModelSource:
    def __init__(self, module: nn.Module, reference: str | None = None) -> None:
        self.module, self._reference = module, reference

    @classmethod
    def from_factory(cls, reference: str, gpu: Gpu, options: Options) -> ModelSource:
        """Builds the model once, on the pretend device, where large weights are never written and take no memory."""
        try:
            with files_protected(), _as_its_own_program(reference), tracing(gpu, options):
                return cls(without_weights(_build(reference)), reference)
        except MemestError:
            raise
        except (Exception, SystemExit) as error:
            raise ModelError(f"{reference} failed. {describe(error)}") from error

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Protects files from a factory's model. A caller who gives a module may have other threads that write."""
        with ExitStack() as guards:
            if self._reference:
                guards.enter_context(files_protected())
                guards.enter_context(_as_its_own_program(self._reference))
            yield

    def build(self) -> nn.Module:
        """A model of one's own to change. In a trace its weights are on the meta device; otherwise they are real."""
        if active_recorder():
            return without_weights(self.module)
        if not self._reference:
            return copy.deepcopy(self.module)
        with _as_its_own_program(self._reference):
            return _build(self._reference)


def _split(reference: str) -> tuple[str, str]:
    place, _, name = reference.strip().removesuffix("()").rpartition(":")
    return os.path.expanduser(place), name


@contextmanager
def _as_its_own_program(reference: str) -> Iterator[None]:
    """The code can import its neighbours, sees none of memest's arguments, and prints apart from the report."""
    place, _ = _split(reference)
    folder = os.path.dirname(os.path.abspath(place)) if place.endswith(".py") else os.getcwd()
    with Patches() as patches, redirect_stdout(sys.stderr):
        patches.set(sys, "path", [folder, *sys.path])
        patches.set(sys, "argv", [place])
        yield


def _find(reference: str) -> Any:
    place, name = _split(reference)
    if not place.endswith(".py"):
        names = vars(_import(place))
    elif os.path.isfile(place):
        names = runpy.run_path(os.path.abspath(place), run_name=os.path.basename(place).removesuffix(".py"))
    else:
        raise ModelError(f"There is no file {place}.")
    first, *rest = name.split(".")
    try:
        found = names[first] if place.endswith(".py") else getattr(sys.modules[names["__name__"]], first)
        return reduce(getattr, rest, found)
    except (KeyError, AttributeError):
        raise ModelError(f"{place} has no {name}.{nearest(name, names)}") from None


def _import(place: str) -> Any:
    name = place.strip("./\\").replace("/", ".").replace("\\", ".")
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ModelError(
            f"There is no module {error.name}. Install it, run memest in its folder, or give path/to/file.py:factory."
        ) from None


def _build(reference: str) -> nn.Module:
    factory = _find(reference)
    module = factory() if callable(factory) and not isinstance(factory, nn.Module) else factory
    if not isinstance(module, nn.Module):
        raise ModelError(f"{reference} must give an nn.Module, and it gives a {type(module).__name__}.")
    return module
