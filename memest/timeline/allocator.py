"""What a replay needs from an allocator, and the simplest one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

# Is told when memory is taken from the driver or given back: the action, the pool, the address and the size.
OnSegment = Callable[[str, int, int, int], object]


class Allocation(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def address(self) -> int: ...

    @property
    def pool(self) -> int: ...


class Allocator(Protocol):
    allocated: int
    reserved: int
    on_segment: OnSegment | None

    def allocate(self, size: int, stream: int = 0) -> Allocation | None:
        """Returns None when the request can't be met under the allocator's cap."""

    def free(self, block: Any) -> None: ...

    def empty_cache(self) -> None: ...

    def end_private_pool(self, stream: int) -> None:
        """The last CUDA graph that used this stream's pool is gone."""

    def end_step(self) -> None: ...


class _Bytes(NamedTuple):
    size: int
    address: int
    pool: int = 0


class ExactAllocator:
    """Takes from the device just what is asked for, and caches nothing."""

    def __init__(self, cap: int | None = None) -> None:
        self.allocated = self.reserved = self._next_address = 0
        self.on_segment: OnSegment | None = None
        self._cap = cap

    def allocate(self, size: int, stream: int = 0) -> Allocation | None:
        if self._cap is not None and self.allocated + size > self._cap:
            return None
        self.allocated = self.reserved = self.allocated + size
        address, self._next_address = self._next_address, self._next_address + size
        if self.on_segment:
            self.on_segment("segment_alloc", 0, address, size)
        return _Bytes(size, address)

    def free(self, block: Allocation) -> None:
        self.allocated = self.reserved = self.allocated - block.size
        if self.on_segment:
            self.on_segment("segment_free", 0, block.address, block.size)

    def empty_cache(self) -> None:
        """Nothing is cached."""

    def end_private_pool(self, stream: int) -> None:
        """Nothing is cached."""

    def end_step(self) -> None:
        """Nothing is cached."""
