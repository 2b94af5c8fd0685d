"""CPU storages that hold no true values."""

from __future__ import annotations

import mmap
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memest.from_torch.gpu.private import key_of_storage, storage_key
from memest.from_torch.gpu.tensors import extent, tensors_in

_MIN_BYTES, _MAPPED_BYTES = 1 << 16, 1 << 19
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13 on


def untouched_zeros(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """The operating system gives these pages memory only when they are written."""
    size = extent(shape, strides) * dtype.itemsize
    if size < _MIN_BYTES:  # code may resize it, which only PyTorch's own storages allow
        return torch.zeros(size // dtype.itemsize, dtype=dtype, device="cpu").as_strided(shape, strides).detach()
    if sys.platform == "linux" and size >= _MAPPED_BYTES:  # malloc refuses more than the machine's memory and swap
        zeros = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE), np.uint8)
    else:
        zeros = np.zeros(size, np.uint8)
    storage = torch.from_numpy(zeros).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)


class Storages:
    """A set of the storages of tensors, which keeps none alive."""

    def __init__(self) -> None:
        self._alive: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def __bool__(self) -> bool:
        return bool(self._alive)

    def __contains__(self, tensor: Tensor) -> bool:
        return bool(self._alive) and tensor.layout == torch.strided and storage_key(tensor) in self._alive

    def holds(self, storage: torch.UntypedStorage) -> bool:
        return key_of_storage(storage) in self._alive

    def add(self, tensor: Tensor) -> Tensor:
        key = storage_key(tensor)
        self._alive[key] = weakref.ref(tensor.untyped_storage(), lambda _: self._alive.pop(key, None))
        return tensor


class Unfilled:
    """Large batches whose values are written only once something reads them."""

    def __init__(self) -> None:
        self._waiting: dict[int, tuple[Callable[..., object], torch.dtype, torch.Size, object]] = {}

    def add(self, tensor: Tensor, fill: Callable[..., object]) -> None:
        """`fill` will be given the tensor as `out`."""
        key = storage_key(tensor)
        forget = weakref.ref(tensor.untyped_storage(), lambda _: self._waiting.pop(key, None))
        self._waiting[key] = fill, tensor.dtype, tensor.shape, forget

    def fill(self, arguments: Sequence[Any]) -> None:
        for tensor in tensors_in(arguments) if self._waiting else ():
            if tensor.layout == torch.strided and (found := self._waiting.pop(storage_key(tensor), None)):
                fill, dtype, shape, _ = found
                fill(out=torch.empty(0, dtype=dtype, device="cpu").set_(tensor.untyped_storage()).view(shape))
