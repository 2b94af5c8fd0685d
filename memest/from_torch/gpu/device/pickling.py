"""Saving and loading. A tensor without data is pickled as its shape, which only a trace can load."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from memest.from_torch.gpu.device.device import CUDA, active_dispatch, is_on_gpu, marked
from memest.from_torch.gpu.dispatching.dispatch import Dispatch
from memest.from_torch.gpu.private import REDUCE_TENSOR, inner_tensors, map_location, storage_key
from memest.from_torch.gpu.values.values import Grade
from memest.patching.patches import TracePatches

_MAX_SAVED_ELEMENTS = 1 << 16  # of a tensor that is saved with its values, such as a step counter


@dataclass(eq=False)
class _SavedStorage:
    """Tensors that share a storage share one of these, which pickle saves once. So they share one when loaded."""

    dtype: torch.dtype
    elements: int
    is_on_gpu: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild_without_data, (self.dtype, (self.elements,), self.is_on_gpu, False, None)


def pretend_pickling(patches: TracePatches, dispatch: Dispatch) -> None:
    saved = WeakValueDictionary[tuple[int, torch.dtype], _SavedStorage]()  # a pickler holds them until it is done

    def reduce(original: Callable[..., Any], tensor: Tensor, protocol: int) -> Any:
        on_gpu = is_on_gpu(tensor)
        if inner_tensors(tensor) or tensor.layout != torch.strided or not (on_gpu or dispatch.host.is_blank(tensor)):
            return original(tensor, protocol)
        elements = tensor.untyped_storage().nbytes() // tensor.itemsize
        if dispatch.values.view_of(tensor).grade == Grade.KNOWN and elements <= _MAX_SAVED_ELEMENTS:
            values = tensor.detach().cpu().tolist()
            return rebuild_without_data, (tensor.dtype, tuple(tensor.shape), on_gpu, tensor.requires_grad, values)
        storage = saved.setdefault((storage_key(tensor), tensor.dtype), _SavedStorage(tensor.dtype, elements, on_gpu))
        place = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        return rebuild_view, (storage, *place, tensor.requires_grad)

    def move_storage(original: Callable[..., Any], storage: Any, *, device: Any, non_blocking: bool = False) -> Any:
        if marked(device) != CUDA:
            return original(storage, device=device, non_blocking=non_blocking)
        return _on_gpu(storage)

    patches.wrap(*REDUCE_TENSOR, reduce)
    patches.wrap(torch.UntypedStorage, "to", move_storage)
    patches.answer(torch.UntypedStorage, "cuda", _on_gpu)
    patches.enter_context(torch.serialization.safe_globals([rebuild_without_data, rebuild_view]))


def _on_gpu(storage: torch.UntypedStorage, *_: Any, **__: Any) -> torch.UntypedStorage:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).cuda().untyped_storage()


def rebuild_without_data(
    dtype: torch.dtype, shape: tuple[int, ...], was_on_gpu: bool, requires_grad: bool, values: Any
) -> Tensor:
    if not (dispatch := active_dispatch()):
        raise RuntimeError("This tensor was saved while memest was estimating, so it has no data and can't be loaded.")
    device: Any = "cuda:0" if was_on_gpu else "cpu"
    if isinstance(location := map_location(), dict):
        device = location.get(device, device)
    elif callable(location):  # it is given a storage on the CPU, and None means the device that it was saved from
        moved = location(torch.empty(0, device="cpu").untyped_storage(), device)
        device = device if moved is None else "cpu" if moved.device.type == "cpu" else CUDA
    elif location is not None:
        device = location
    if values is None:
        tensor = dispatch.host.blank_like(torch.empty(shape, dtype=dtype, device="meta"))
    else:
        tensor = torch.tensor(values, dtype=dtype, device="cpu").view(shape)
    return tensor.to(device).requires_grad_(requires_grad)


def rebuild_view(
    storage: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int, requires_grad: bool
) -> Tensor:
    return storage.as_strided(shape, strides, offset).detach().requires_grad_(requires_grad)
