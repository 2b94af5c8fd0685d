"""Saving and loading. A tensor without data is pickled as its shape, which only a trace can load."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.device.device import CUDA, active_dispatch, is_on_gpu, marked
from memest.from_torch.gpu.dispatching.dispatch import Dispatch
from memest.from_torch.gpu.private import REDUCE_TENSOR, inner_tensors, map_location
from memest.from_torch.gpu.values.values import Grade
from memest.patching.patches import TracePatches

_MAX_SAVED_ELEMENTS = 1 << 16  # of a tensor that is saved with its values, such as a step counter


def pretend_pickling(patches: TracePatches, dispatch: Dispatch) -> None:
    def reduce(original: Callable[..., Any], tensor: Tensor, protocol: int) -> Any:
        on_gpu = is_on_gpu(tensor)
        if inner_tensors(tensor) or tensor.layout != torch.strided or not (on_gpu or dispatch.host.is_blank(tensor)):
            return original(tensor, protocol)
        view = dispatch.values.view_of(tensor)
        is_known = view.grade == Grade.KNOWN and tensor.numel() <= _MAX_SAVED_ELEMENTS
        values = tensor.detach().cpu().tolist() if is_known else None
        return rebuild_without_data, (tensor.dtype, tuple(tensor.shape), on_gpu, tensor.requires_grad, values)

    def move_storage(original: Callable[..., Any], storage: Any, *, device: Any, non_blocking: bool = False) -> Any:
        if marked(device) != CUDA:
            return original(storage, device=device, non_blocking=non_blocking)
        return _on_gpu(storage)

    patches.wrap(*REDUCE_TENSOR, reduce)
    patches.wrap(torch.UntypedStorage, "to", move_storage)
    patches.answer(torch.UntypedStorage, "cuda", _on_gpu)
    patches.enter_context(torch.serialization.safe_globals([rebuild_without_data]))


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
    elif location is not None:
        device = "cpu" if callable(location) else location
    if values is None:
        tensor = dispatch.host.blank_like(torch.empty(shape, dtype=dtype, device="meta"))
    else:
        tensor = torch.tensor(values, dtype=dtype, device="cpu").view(shape)
    return tensor.to(device).requires_grad_(requires_grad)
