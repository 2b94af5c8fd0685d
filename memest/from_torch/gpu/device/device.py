"""The pretend GPU. A GPU tensor is a meta tensor whose storage is in the ledger, and which answers as CUDA."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import SequentialSampler

from memest.from_torch.gpu.dispatching.dispatch import REAL_META, Dispatch, this_thread
from memest.from_torch.gpu.private import (
    CAN_SET_DATA,
    GROUP_BY_DEVICE,
    MAKE_WRAPPER_SUBCLASS,
    METHODS_OF_LAZY_TENSORS,
    TENSOR_HOOKS,
    TensorBase,
    as_leaf,
    inner_tensors,
    key_of_storage,
    make_wrapper_subclass,
    parse_to,
    storage_key,
    swap_contents,
    without_dispatch_modes,
    without_torch_function,
)
from memest.from_torch.gpu.record.recorder import Recorder
from memest.from_torch.gpu.tensors import META
from memest.from_torch.gpu.values import data_dependent
from memest.from_torch.gpu.values.values import Grade, can_carry
from memest.notes import TENSORS, deciding
from memest.patching.patches import TracePatches

CUDA = torch.device("cuda", 0)
_OTHER_GPUS = deciding("Only one GPU is modelled, so what goes to another is counted on it too, at", *TENSORS)

_active: list[Dispatch] = []


def active_recorder() -> Recorder | None:
    return _active[-1].recorder if _active else None


def own_gpu() -> torch.device:
    """The device that GPU tensors say they are on. In a run as another rank than the first, it is that rank's."""
    return _active[-1].device if _active else CUDA


def is_host_weight(tensor: Tensor) -> bool:
    """Whether a CPU tensor holds weights, whose values are never written."""
    return _active[-1].host.is_weight(tensor)


def active_dispatch() -> Dispatch | None:
    return _active[-1] if _active else None


def is_on_gpu(tensor: Tensor) -> bool:
    if not _active:
        return False
    try:
        if storage_key(tensor) in _active[-1].recorder.blocks:
            return True
    except (NotImplementedError, RuntimeError):  # a sparse tensor has no storage of its own
        return _is_meta(tensor)
    return type(tensor) is not Tensor and any(map(is_on_gpu, inner_tensors(tensor)))


def _is_meta(tensor: Tensor) -> bool:
    with without_torch_function():
        return bool(TensorBase.is_meta.__get__(tensor))


def _pretends(tensor: Tensor) -> bool:
    return not this_thread.in_kernel and is_on_gpu(tensor)


def marked(device: Any) -> Any:
    """The form in which a device that Python code names reaches the dispatch mode without starting CUDA."""
    if isinstance(device, int):
        return CUDA
    if isinstance(device, str | torch.device) and not this_thread.in_kernel:
        return {"cuda": CUDA, "meta": REAL_META}.get(torch.device(device).type, device)
    return device


@contextmanager
def activated(dispatch: Dispatch) -> Iterator[None]:
    _active.append(dispatch)
    try:
        yield
    finally:
        _active.pop()


def pretend_tensors(patches: TracePatches, dispatch: Dispatch) -> None:
    patches.hold(partial(activated, dispatch))
    for name, answer in (("is_cuda", True), ("is_meta", False)):
        patches.set(Tensor, name, _answering(getattr(TensorBase, name).__get__, answer))
    patches.set(Tensor, "device", property(_device_of))
    patches.set(Tensor, "data", property(TensorBase.data.__get__, _set_data))
    patches.wrap(Tensor, "to", move)
    patches.wrap(Tensor, "type", _type)
    patches.wrap(Tensor, "__repr__", _repr)
    patches.wrap(Tensor, "data_ptr", _data_pointer)
    patches.wrap(Tensor, "get_device", lambda original, x: own_gpu().index if _pretends(x) else original(x))
    for name in ("__float__", "__index__"):
        patches.wrap(Tensor, name, _as_number)
    patches.wrap(Tensor, "share_memory_", lambda original, tensor: tensor if _pretends(tensor) else original(tensor))
    patches.wrap(Tensor, "numpy", _numpy)
    patches.answer(Tensor, "cuda", move_to_gpu)
    patches.wrap(Tensor, "new", _new)
    patches.answer(Tensor, "new_tensor", _new_tensor)
    patches.answer(Tensor, "pin_memory", lambda tensor, *_, **__: dispatch.host.pinned_copy(tensor))
    patches.answer(Tensor, "is_pinned", lambda tensor, *_, **__: dispatch.host.is_pinned(tensor))
    patches.answer(Tensor, "record_stream", lambda tensor, stream: None)
    patches.set(*METHODS_OF_LAZY_TENSORS, _WithTheirWrappers(getattr(*METHODS_OF_LAZY_TENSORS)))
    patches.wrap(*CAN_SET_DATA, _can_set_data)
    patches.wrap(*GROUP_BY_DEVICE, _group_by_device)
    patches.set(*MAKE_WRAPPER_SUBCLASS, staticmethod(wrapper_on_meta))
    patches.wrap(torch.UntypedStorage, "resize_", _resize_storage)
    patches.wrap(torch.UntypedStorage, "clone", _clone_storage)
    patches.wrap(torch.UntypedStorage, "data_ptr", _storage_pointer)
    patches.wrap(torch.UntypedStorage, "from_buffer", _storage_from_buffer)
    patches.wrap(SequentialSampler, "__iter__", dispatch.outside_selections.sample)


class _WithTheirWrappers(list[Any]):
    """A lazy parameter allows a list of methods. A patched one counts as the method that it wraps."""

    def __contains__(self, method: Any) -> bool:
        return super().__contains__(inspect.unwrap(method))


def _answering(read: Callable[[Tensor], object], on_gpu: object) -> property:
    return property(lambda tensor: on_gpu if _pretends(tensor) else read(tensor))


def _device_of(tensor: Tensor) -> Any:
    return _active[-1].device if _pretends(tensor) else TensorBase.device.__get__(tensor)


def move(original: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if this_thread.in_kernel or (len(args) == 1 and not kwargs and isinstance(args[0], torch.dtype)):
        return original(tensor, *args, **kwargs)
    if "other" in kwargs or "tensor" in kwargs:
        args = (kwargs.pop("other" if "other" in kwargs else "tensor"),)
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    args = tuple(CUDA if at == 0 and type(each) is int else each for at, each in enumerate(args))
    if type(kwargs.get("device")) is int:
        kwargs["device"] = CUDA
    copy = kwargs.pop("copy", False)
    if len(args) > 2 and isinstance(args[-1], bool) and isinstance(args[-2], bool):
        args, copy = args[:-1], args[-1]
    with without_torch_function():
        device, dtype, non_blocking, memory_format = parse_to(*args, **kwargs)
    keywords = {"dtype": dtype, "copy": copy, **({"memory_format": memory_format} if memory_format else {})}
    if device is not None and device.type == "cuda" and device.index and device != own_gpu():
        _active[-1].recorder.guess(_OTHER_GPUS)
    if device is None or device.type == tensor.device.type:
        return original(tensor, **keywords)
    moved = original(tensor, device=marked(device), **{**keywords, "copy": copy or _is_meta(tensor)})
    if non_blocking and device.type == "cpu" and type(moved) is Tensor and moved.layout == torch.strided:
        _active[-1].host.ledger.pin(moved)  # PyTorch pins the target of a copy that doesn't wait
    return moved


def move_to_gpu(tensor: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Tensor:
    return move(TensorBase.to, tensor, CUDA, **kwargs)


def _type(original: Callable[..., Any], tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Handles the names of old, such as "torch.cuda.FloatTensor"."""
    if dtype is None:
        if not _pretends(tensor):
            return original(tensor)
        return original(torch.empty(0, dtype=tensor.dtype, device="cpu")).replace("torch.", "torch.cuda.")
    name = (
        dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}" if isinstance(dtype, type) else ""
    )
    if not name.startswith("torch.cuda."):
        return original(tensor, dtype, *args, **kwargs)
    return tensor.to(CUDA, getattr(torch, name.removeprefix("torch.cuda.")).dtype)


def _new_tensor(tensor: Tensor, data: Any, *, dtype: Any = None, device: Any = None, **kwargs: Any) -> Tensor:
    return torch.tensor(data, dtype=dtype or tensor.dtype, device=device or tensor.device, **kwargs)


def _new(original: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Given data, a meta tensor's `new` would drop it without calling an operator."""
    if tensor.is_sparse and len(args) == 3 and _pretends(tensor):  # SparseAdam makes its updates so
        return torch.sparse_coo_tensor(*args, check_invariants=False)
    has_data = len(args) == 1 and isinstance(args[0], list | tuple | np.ndarray) and not isinstance(args[0], torch.Size)
    return _new_tensor(tensor, args[0]) if has_data and _pretends(tensor) else original(tensor, *args, **kwargs)


def _as_number(original: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    """`torch.tensor(list_of_losses)` converts each element with the dispatch mode turned off."""
    is_readable = _pretends(tensor) and not inner_tensors(tensor) and tensor.numel() == 1
    return original(data_dependent.read(_active[-1], tensor) if is_readable else tensor)


def _numpy(original: Callable[..., Any], tensor: Tensor, *, force: bool = False) -> Any:
    if _pretends(tensor) and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    return original(tensor, force=force)


def _repr(original: Callable[..., str], tensor: Tensor, **kwargs: Any) -> str:
    """Shows the values if they are known, and a stand-in for a single number such as a loss."""
    dispatch = _active[-1]
    if _pretends(tensor) and tensor.layout != torch.strided:
        return f"tensor(..., device='cuda:0', size={tuple(tensor.shape)}, layout={tensor.layout})"
    if not _pretends(tensor) or not (block := dispatch.recorder.block_of(tensor)):
        return original(tensor, **kwargs)
    if tensor.numel() == 1 or (block.value and block.value.grade == Grade.KNOWN and can_carry(tensor)):
        return original(data_dependent.read(dispatch, tensor))[:-1] + ", device='cuda:0')"
    return f"tensor(..., device='cuda:0', size={tuple(tensor.shape)}, dtype={tensor.dtype})"


def _group_by_device(original: Callable[..., dict[Any, Any]], *args: Any, **kwargs: Any) -> dict[Any, Any]:
    """Optimizers and gradient clipping choose their foreach kernels by the device that C++ finds here."""
    groups = original(*args, **kwargs)
    gpu = own_gpu()
    return {(gpu if is_on_gpu(group[0][0][0]) else device, dtype): group for (device, dtype), group in groups.items()}


def _can_set_data(original: Callable[[Tensor, Tensor], bool], tensor: Tensor, other: Tensor) -> bool:
    """As with CUDA, a module keeps its parameters when it moves, so tied weights and optimizers stay valid."""
    with without_torch_function():
        return original(tensor, other) or (_moves(tensor, other) and (is_on_gpu(tensor) or is_on_gpu(other)))


def _moves(tensor: Tensor, other: Tensor) -> bool:
    return _is_meta(tensor) != _is_meta(other) and not inner_tensors(tensor) and not inner_tensors(other)


def _set_data(tensor: Tensor, data: Tensor) -> None:
    """PyTorch refuses `cpu.data = meta`, so the tensor's contents are swapped instead."""
    if not isinstance(data, Tensor) or not _moves(tensor, data):
        TensorBase.data.__set__(tensor, data)
        return
    with without_torch_function():
        gradient = tensor.grad if tensor.is_leaf else None
        hooks = {name: getattr(tensor, name) for name in TENSOR_HOOKS}
        swap_contents(tensor, as_leaf(data, tensor.requires_grad))
        for name, registered in hooks.items():
            if registered:
                setattr(tensor, name, registered)
        if gradient is not None and gradient.shape == data.shape:
            gradient.data = gradient.to(data.device, data.dtype)
            tensor.grad = gradient


def wrapper_on_meta(*args: Any, **kwargs: Any) -> Any:
    """A wrapper that really had a CUDA device would send autograd to the driver."""
    if marked(kwargs.get("device")) == CUDA:
        kwargs["device"] = "meta"
    args = tuple(META if isinstance(each, torch.device) and each.type == "cuda" else each for each in args)
    return make_wrapper_subclass(*args, **kwargs)


def _data_pointer(original: Callable[[Tensor], int], tensor: Tensor) -> int:
    """Libraries compare addresses to find tied weights, and every meta tensor's is 0."""
    recorder = _active[-1].recorder
    block = None if this_thread.in_kernel else recorder.block_of(tensor)
    if block is None or not block.buffer.size:
        return original(tensor)
    return recorder.address_of(block) + int(tensor.storage_offset()) * tensor.itemsize


def _storage_pointer(original: Callable[[Any], int], storage: torch.UntypedStorage) -> int:
    recorder = _active[-1].recorder
    block = None if this_thread.in_kernel else recorder.blocks.get(key_of_storage(storage))
    return recorder.address_of(block) if block and block.buffer.size else original(storage)


def _storage_from_buffer(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Under a mode in FakeTensorMode's slot, PyTorch would drop the bytes. Collectives of objects need them."""
    with without_dispatch_modes():
        return original(*args, **kwargs)


def _resize_storage(original: Callable[..., Any], storage: torch.UntypedStorage, size: int) -> Any:
    if not size and _active[-1].host.frees_blank(storage):
        return storage
    recorder, result = _active[-1].recorder, original(storage, size)
    if (block := recorder.blocks.get(key_of_storage(storage))) and block.buffer.size != size:
        recorder.resized(block, size)
    return result


def _clone_storage(original: Callable[..., Any], storage: torch.UntypedStorage) -> Any:
    """copy.deepcopy copies a tensor's storage whole."""
    dispatch = _active[-1]
    if block := dispatch.recorder.blocks.get(key_of_storage(storage)):
        with dispatch.recorder.labelled(kind=block.buffer.kind):
            copy = torch.empty(storage.nbytes(), dtype=torch.uint8, device=CUDA).untyped_storage()
        dispatch.recorder.blocks[key_of_storage(copy)].value = block.value
        return copy
    return dispatch.host.copy_of_blank(storage) or original(storage)
