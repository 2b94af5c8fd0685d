"""Answers `load_state_dict_from_url` without a download. torchvision and `torch.hub.load` get their weights through it.

The state dict is a copy of that of a model: the one that torchvision has at that address, or else the caller's.
"""

from __future__ import annotations

import inspect
import os
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping, MutableMapping
from traceback import walk_stack
from types import FrameType
from typing import Any
from urllib.parse import urlparse

import torch
from torch import Tensor, nn

from memest.from_torch.gpu.device.device import active_dispatch
from memest.from_torch.gpu.record.source_lines import innermost_line, is_plumbing, shown_line
from memest.from_torch.gpu.values.storages import Storages
from memest.from_torch.libraries.aliases import share_patch
from memest.from_torch.libraries.timm import skip_timms_downloads
from memest.from_torch.libraries.torchvision.weights import is_builder, owner_of
from memest.notes import deciding
from memest.patching.frames import variables_of
from memest.patching.patches import TracePatches

_NOT_READ = "Pretrained weights were not downloaded. The models are built as they would be with them."
_GUESSED = (
    "The checkpoint that {} loads was not downloaded, and is taken to match the model and to be on the CPU. "
    "If the script needs more from it, put it at {}."
)
_ON_THE_GPU = (
    "{} loads a checkpoint straight to the GPU, and memest can't know its size without downloading it. "
    'Put it at {}, or load it with map_location="cpu".'
)


def load_without_downloads(patches: TracePatches, assumptions: set[str], doubts: MutableMapping[Any, Any]) -> None:
    checkpoints = _Checkpoints(assumptions, doubts)
    patches.wrap(torch.hub, "load_state_dict_from_url", checkpoints.fetch)
    share_patch(patches, torch.hub, "load_state_dict_from_url", "load_url")
    patches.wrap(nn.Module, "load_state_dict", checkpoints.load)
    skip_timms_downloads(patches, assumptions)


class CheckpointNotDownloaded(OrderedDict[str, Any]):
    """The real checkpoint may keep its weights under a key such as "model", and may have some that the model lacks."""

    def __missing__(self, key: str) -> Any:
        if "." in key:
            raise KeyError(f"{key}, in a {type(self).__name__}")
        return self

    def __delitem__(self, key: str) -> None:
        if key in self:
            super().__delitem__(key)

    def pop(self, key: str, *default: Any) -> Any:
        if key in self or default:
            return super().pop(key, *default)
        return None if "." in key else self


class _Checkpoints:
    def __init__(self, assumptions: set[str], doubts: MutableMapping[Any, Any]) -> None:
        self._assumptions, self._doubts = assumptions, doubts
        self._guessed, self._has_guessed = Storages(), False

    def fetch(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        url, location = given["url"], given.get("map_location")
        folder = given.get("model_dir") or os.path.join(torch.hub.get_dir(), "checkpoints")
        cached = os.path.join(folder, given.get("file_name") or os.path.basename(urlparse(url).path))
        if os.path.exists(cached) or urlparse(url).scheme == "file":
            return original(*args, **kwargs)
        frame, model = _callers_model()
        is_exact = frame is not None and is_builder(frame.f_globals.get("__name__", ""))
        owner = None if is_exact else owner_of(url)
        if owner:
            model, is_exact = owner
        device = _device_for(location)
        weights = model.state_dict() if model is not None else {}
        state = (OrderedDict if is_exact else CheckpointNotDownloaded)(
            (key, _copy(each, device)) for key, each in weights.items()
        )
        vars(state).update(getattr(weights, "__dict__", {}))  # the versions of the modules
        if is_exact:
            self._assumptions.add(_NOT_READ)
            return state
        self._has_guessed, line = True, shown_line(innermost_line())
        if device.type == "cpu" or owner:
            self._assumptions.add(_NOT_READ if owner else deciding(_GUESSED.format(line, cached), "weights"))
        else:
            self._doubts[url] = _ON_THE_GPU.format(line, cached)
        for each in _tensors_in(state):
            self._guessed.add(each)
        return state

    def load(
        self, original: Callable[..., Any], model: nn.Module, /, state_dict: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The keys of a guessed checkpoint may be wrong, above all once the script has renamed them."""
        if not (self._has_guessed and isinstance(state_dict, Mapping) and self._is_guessed(state_dict)):
            return original(model, state_dict, *args, **kwargs)
        assigns = kwargs.get("assign") or any(args[1:2])
        own = model.state_dict()
        for key, each in own.items():
            given = state_dict.get(key)
            if isinstance(each, Tensor) and isinstance(given, Tensor) and given.shape == each.shape:
                own[key] = given
            elif assigns:
                own[key] = _copy(each, torch.device("cpu"))
        return original(model, own, *args, **kwargs)

    def _is_guessed(self, state: Mapping[str, Any]) -> bool:
        return not state or any(each in self._guessed for each in _tensors_in(state))


def _callers_model() -> tuple[FrameType | None, nn.Module | None]:
    """The largest model in the nearest function that has one."""
    for frame, _ in walk_stack(sys._getframe()):
        if not is_plumbing(frame.f_code.co_filename):
            models = [each for each in variables_of(frame).values() if issubclass(type(each), nn.Module)]
            if models := [each for each in models if hasattr(each, "training")]:  # its constructor has begun
                return frame, max(models, key=lambda model: len(model.state_dict()))
    return None, None


def _device_for(location: Any) -> torch.device:
    """Published checkpoints are saved from the CPU."""
    if isinstance(location, Mapping):
        location = location.get("cpu")
    elif callable(location):
        moved = location(torch.empty(0, device="cpu").untyped_storage(), "cpu")
        location = "cpu" if moved is None or moved.device.type == "cpu" else "cuda"
    return torch.device(location or "cpu")


def _copy(value: Any, device: torch.device) -> Any:
    """A real run gets the model's initial values, with which it trains, and its true tables of indices."""
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return value
    dispatch = active_dispatch()
    if dispatch and value.is_floating_point():
        return dispatch.host.blank_like(value).to(device)
    return torch.zeros_like(value, device=device) if value.is_meta else value.to(device, copy=True)


def _tensors_in(state: Mapping[str, Any]) -> list[Tensor]:
    return [each for each in state.values() if isinstance(each, Tensor) and not nn.parameter.is_lazy(each)]
