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

import torch
from torch import Tensor, nn

from memest.errors import MemestError, ModelError
from memest.from_torch.device import active_recorder, is_on_gpu
from memest.from_torch.module.failures import describe
from memest.from_torch.patches import Patches
from memest.from_torch.protection import files_protected
from memest.from_torch.session import tracing
from memest.from_torch.values import can_carry
from memest.hardware.gpu import Gpu
from memest.options import Options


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
        from memest.parsing import nearest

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


def without_weights(module: nn.Module) -> nn.Module:
    """A deep copy whose parameters are on the meta device. Small buffers keep their values, for masks and indices."""
    parts = list(module.modules())
    memo: dict[int, Any] = {id(part): object.__new__(type(part)) for part in parts}
    registered = {id(each) for each in (*module.parameters(), *module.buffers())}

    def copy_tensor(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
        if id(tensor) not in memo:
            memo[id(tensor)] = _stand_in(tensor, id(tensor) in registered)
        return memo[id(tensor)]  # type: ignore[no-any-return]

    with Patches() as patches:
        for kind in (Tensor, nn.Parameter):
            patches.set(kind, "__deepcopy__", copy_tensor)
        for part in parts:
            state = {name: _copied(value, memo) for name, value in vars(part).items() if name != "_compiled_call_impl"}
            vars(memo[id(part)]).update(state)
            if isinstance(part, nn.RNNBase):  # it holds weak references to its weights, which point to the originals
                memo[id(part)]._flat_weight_refs = [None] * len(part._flat_weights)
    return memo[id(module)]  # type: ignore[no-any-return]


def _copied(value: object, memo: dict[int, Any]) -> object:
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # a lock, an open file or the like is shared with the original
        memo.pop(id(value), None)
        return copy.copy(value) if isinstance(value, dict | list | set) else value


def _stand_in(tensor: Tensor, is_registered: bool) -> Tensor:
    is_parameter = isinstance(tensor, nn.Parameter)
    if tensor.is_cpu and not is_parameter and (can_carry(tensor) or not is_registered):
        return tensor.detach().clone()
    if is_on_gpu(tensor) and not is_parameter and can_carry(tensor) and is_registered:
        return tensor.detach().cpu()
    # A plain attribute doesn't move with its module, so one that is on a GPU goes straight to the pretend one.
    was_on_gpu = tensor.is_cuda or getattr(tensor, "_was_on_gpu", False)
    device = "cuda" if was_on_gpu and not is_registered and not is_on_gpu(tensor) else "meta"
    data = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    stand_in = Tensor._make_subclass(type(tensor), data, tensor.requires_grad) if is_parameter else data
    vars(stand_in).update(vars(tensor), **({"_was_on_gpu": True} if was_on_gpu and not is_registered else {}))
    return stand_in
