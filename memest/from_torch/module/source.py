"""Where a model comes from: a module that must stay as it is, or a function that builds one."""

from __future__ import annotations

import copy
import os
import runpy
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from importlib import import_module
from typing import Any

from torch import nn

from memest.errors import MemestError, ModelError
from memest.from_torch.device import active_recorder
from memest.from_torch.module.copying import without_weights
from memest.from_torch.module.failures import describe
from memest.from_torch.protection import files_protected
from memest.from_torch.session import tracing
from memest.hardware.gpu import Gpu
from memest.options import Options
from memest.parsing import nearest


class ModelSource:
    def __init__(self, module: nn.Module, factory: Callable[[], nn.Module] | None = None) -> None:
        self.module, self._factory = module, factory

    @classmethod
    def from_factory(cls, reference: str, gpu: Gpu, options: Options) -> ModelSource:
        """Builds the model once, on the pretend device, where large weights are never written and take no memory."""
        try:
            with files_protected(), tracing(gpu, options):
                factory = _find(reference)
                module = _build(factory, reference)
                return cls(without_weights(module), lambda: _build(_find(reference), reference))
        except MemestError:
            raise
        except (Exception, SystemExit) as error:
            raise ModelError(f"{reference} failed. {describe(error)}") from error

    def guarded(self) -> AbstractContextManager[None]:
        """Protects files from a factory's model. A caller who gives a module may have other threads that write."""
        return files_protected() if self._factory else nullcontext()

    def build(self) -> nn.Module:
        """A model of one's own to change. In a trace its weights are on the meta device; otherwise they are real."""
        if active_recorder():
            return without_weights(self.module)
        return self._factory() if self._factory else copy.deepcopy(self.module)


def _find(reference: str) -> Any:
    place, _, name = reference.strip().removesuffix("()").rpartition(":")
    path = os.path.abspath(os.path.expanduser(place))
    folder = os.path.dirname(path) if place.endswith(".py") else os.getcwd()
    sys.path.insert(0, folder)
    try:
        if not place.endswith(".py"):
            names = vars(_import(place))
        elif os.path.isfile(path):
            names = runpy.run_path(path, run_name=os.path.basename(path).removesuffix(".py"))
        else:
            raise ModelError(f"There is no file {place}.")
    finally:
        sys.path.remove(folder)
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


def _build(factory: Any, reference: str) -> nn.Module:
    module = factory() if callable(factory) and not isinstance(factory, nn.Module) else factory
    if not isinstance(module, nn.Module):
        raise ModelError(f"{reference} must give an nn.Module, and it gives a {type(module).__name__}.")
    return module
