"""The storages that are on the pretend GPU, and the events of their allocation and release."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

import torch

from memest.from_torch.gpu.private import key_of_storage
from memest.timeline.events import EMPTY_CACHE, Buffer, Event

if TYPE_CHECKING:
    from memest.from_torch.gpu.values.values import Value

_FIRST_ADDRESS, _ALIGNMENT = 0x7F00_0000_0000, 512


class Block(weakref.ref[torch.UntypedStorage]):
    """A storage on the pretend GPU. PyTorch keeps a storage's Python object for as long as any tensor uses it."""

    __slots__ = ("address", "buffer", "is_recomputed", "key", "position", "row", "value")

    key: int
    buffer: Buffer
    address: int  # what data_ptr() answers; 0 until it is asked
    position: int  # of its allocation among the events
    row: int  # the last row that wrote to it, or -1
    value: Value | None
    is_recomputed: bool  # it was made during backward


class Ledger:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.blocks: dict[int, Block] = {}
        self.row, self.phase, self.stream = -1, "setup", 0
        self.live_bytes = self.allocations = self.allocated_bytes = 0
        self._next_address = _FIRST_ADDRESS
        self._heir: tuple[Block, Block] | None = None

    def allocate(self, buffer: Buffer) -> None:
        if buffer.size:
            self.events.append((True, buffer, self.row, self.phase))
            self.live_bytes += buffer.size
            self.allocated_bytes += buffer.size
            self.allocations += 1

    def free(self, buffer: Buffer) -> None:
        if buffer.size:
            self.events.append((False, buffer, self.row, self.phase))
            self.live_bytes -= buffer.size

    def empty_cache(self) -> None:
        self.events.append((False, Buffer(0, EMPTY_CACHE), self.row, self.phase))

    def track(self, storage: torch.UntypedStorage, buffer: Buffer) -> Block:
        """Allocates the buffer, and frees it when the storage dies."""
        position = len(self.events)
        self.allocate(buffer)
        block = Block(storage, self._released)
        block.key, block.buffer, block.row, block.value = key_of_storage(storage), buffer, self.row, None
        block.address, block.position, block.is_recomputed = 0, position, self.phase == "backward"
        self.blocks[block.key] = block
        return block

    def resized(self, block: Block, size: int) -> None:
        """A storage takes its new memory before it frees the old."""
        old = block.buffer
        block.buffer, block.value = Buffer(size, old.kind, stream=self.stream, origin=old.origin), None
        self.allocate(block.buffer)
        self.free(old)

    def address_of(self, block: Block) -> int:
        if not block.address:
            block.address = self._next_address
            self._next_address += (block.buffer.size // _ALIGNMENT + 1) * _ALIGNMENT
        return block.address

    def may_inherit(self, heir: Block, donor: Block) -> None:
        """If the donor dies before anything else is allocated, the heir takes its buffer, as if written in place."""
        self._heir = heir, donor

    def settle_inheritance(self) -> None:
        self._heir = None

    def close(self) -> None:
        self.blocks.clear()
        self._heir = None

    def on_free(self, block: Block) -> None:
        """Called before a storage's buffer is freed."""

    def _released(self, block: Block) -> None:
        if self.blocks.pop(block.key, None) is None:
            return
        if self._heir and self._heir[1] is block and self._inherit(self._heir[0], block):
            return
        self.on_free(block)
        self.free(block.buffer)

    def _inherit(self, heir: Block, donor: Block) -> bool:
        self._heir, size = None, heir.buffer.size
        if heir.key not in self.blocks or not size or self.events[heir.position][1] is not heir.buffer:
            return False
        del self.events[heir.position]
        heir.buffer = donor.buffer
        self.live_bytes -= size
        self.allocated_bytes -= size
        self.allocations -= 1
        return True
