"""The CPU tensors that values may yet be worked out from."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from memest.from_torch.gpu.tensors import CPU
from memest.from_torch.gpu.values.values import Grade, Value, View

MAX_HELD_BYTES = 1 << 30
_COPIED_BYTES = 1 << 20  # a larger source is only referred to, since a copy for each batch would cost time
_SMALL_BYTES = 1 << 16


class Sources:
    """A running total on the GPU needs every batch that went into it, which a real run has long freed.

    So only the newest are kept alive. What follows from one that has died is treated as if it depended on the weights.
    """

    def __init__(self) -> None:
        self._held: dict[weakref.ref[Callable[[], Tensor]], tuple[torch.UntypedStorage, int]] = {}  # oldest first
        self._bytes = 0

    def keep(self, tensor: Tensor) -> Tensor | View:
        """The argument that stands for this tensor in a call that is made later."""
        source = tensor.detach().clone() if tensor.nbytes <= _COPIED_BYTES else tensor.detach()
        if source.nbytes <= _SMALL_BYTES or source.is_conj() or source.is_neg():
            return source
        storage = source.untyped_storage()
        alive = weakref.ref(storage)

        def contents() -> Tensor:
            if (found := alive()) is None:
                raise ValueError("This batch has been freed.")
            return torch.empty(0, dtype=torch.uint8, device=CPU).set_(found)

        self._held[weakref.ref(contents, self._release)] = storage, source.nbytes
        self._bytes += source.nbytes
        while self._bytes > MAX_HELD_BYTES and len(self._held) > 1:
            self._release(next(iter(self._held)))
        return View.of(source, Value(Grade.KNOWN, contents), storage.nbytes())

    def _release(self, key: weakref.ref[Callable[[], Tensor]]) -> None:
        self._bytes -= self._held.pop(key, (None, 0))[1]
