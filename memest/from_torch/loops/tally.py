"""Counts the live buffers by the line that made them, and adds those that skipped iterations would have kept."""

from __future__ import annotations

import gc
import math
import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch

from memest.from_torch.gpu.record.ledger import Block
from memest.from_torch.gpu.record.private_pools import Captures, GraphMemory
from memest.from_torch.gpu.record.recorder import Recorder
from memest.timeline.allocator_settings import SMALLEST_BLOCK
from memest.timeline.events import Buffer, Event
from memest.units import MIB, round_up

Maker = tuple[str, str]  # a line and an operator

_MAX_COPIES = 3000  # any more are joined into one buffer
_MAX_SHARERS = 256


class Levels(NamedTuple):
    buffers: dict[Maker, int]
    sizes: dict[Maker, int]

    # A job has thousands of makers, and a small loop changes a few. Comparing the items finds those in one call.
    def minus(self, other: Levels) -> Levels:
        changes = (sorted(new.items() - old.items()) for new, old in zip(self, other))
        return Levels(*(Counter({x: n - old.get(x, 0) for x, n in each}) for each, old in zip(changes, other)))

    def raised_to(self, other: Levels) -> Levels:
        return Levels(
            *(old | {x: n for x, n in new.items() - old.items() if n >= old.get(x, 0)} for old, new in zip(self, other))
        )


class Slots(NamedTuple):
    """A container holds `per_item` buffers for each of its items, beside `others` that are held elsewhere."""

    container: Hashable
    per_item: float
    others: float


def block_size(size: int) -> int:
    return round_up(size, SMALLEST_BLOCK)


class Tally:
    """A real GPU has no recorder, and its tally stays empty."""

    def __init__(self, recorder: Recorder | None) -> None:
        self.live_bytes = self.peak_bytes = 0
        self.slots: dict[Maker, Slots] = {}
        self.held_bytes = 0  # by the containers that loops fill; they are in none of the levels
        self.last_made: dict[Maker, int] = {}  # a position at or after each one's last allocation
        self._optimizer_room: dict[int, float] = {}  # by optimizer, the state of the parameters that have none yet
        self._optimizer_room_taken = 0.0
        self.first_loop_position: int | None = None
        self._recorder, self._position, self._in_pools = recorder, 0, 0
        self._held: dict[Buffer, None] = {}
        self._garbage: list[tuple[Maker, list[Buffer], int]] = []
        self._buffers, self._sizes = Counter[Maker](), Counter[Maker]()
        self._real = defaultdict[Maker, dict[Buffer, None]](dict)  # in the order of their allocation
        self._added = defaultdict[Maker, dict[Buffer, int]](dict)  # with the number that each stands for

    @property
    def events(self) -> list[Event] | None:
        return self._recorder.events if self._recorder else None

    @property
    def captures(self) -> Captures | None:
        return self._recorder.captures if self._recorder else None

    def advance(self) -> int:
        """Reads the new events. Returns the most bytes that were alive among them."""
        events, peak = self.events or [], self.live_bytes
        self.peak_bytes = max(self.peak_bytes, peak - self._in_pools)
        of_graphs = self._recorder.captures.take_changes() if self._recorder else []
        for allocates, buffer, _, _ in events[self._position :] + of_graphs:
            if buffer.optional or buffer.origin is None:
                continue
            maker, sign = buffer.origin[:2], 1 if allocates else -1
            added = self._added[maker].get(buffer) if maker in self._added else None
            self.live_bytes += sign * buffer.size
            if buffer.stream < 0 and type(buffer) is not GraphMemory:  # the run's peak has its whole pool instead
                self._in_pools += sign * buffer.size
            elif self.live_bytes - self._in_pools > self.peak_bytes:
                self.peak_bytes = self.live_bytes - self._in_pools
            if buffer in self._held:
                self.held_bytes += sign * block_size(buffer.size)
                peak = max(peak, self.live_bytes)
                continue
            self._sizes[maker] += sign * buffer.size
            self._buffers[maker] += sign * (added or 1)
            if not allocates:
                (self._added if added else self._real)[maker].pop(buffer, None)
            elif not added:
                self._real[maker][buffer], self.last_made[maker] = None, len(events)
            if self.live_bytes > peak:
                peak = self.live_bytes
        self._position = len(events)
        return peak

    def note_update(self, optimizer: torch.optim.Optimizer) -> None:
        """A parameter gets its state when it is first trained, so that growth ends once all have theirs."""
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        waiting = sum(each.numel() for each in parameters if not optimizer.state.get(each))
        states = [each for state in optimizer.state.values() for each in state.values()] if waiting else []
        state_bytes = sum(each.numel() * each.itemsize for each in states if isinstance(each, torch.Tensor))
        trained = sum(each.numel() for each in parameters) - waiting
        self._optimizer_room[id(optimizer)] = waiting * state_bytes / max(1, trained)

    def take_optimizer_room(self, size: float) -> float:
        """As much of this as the optimizers may still add. With none waiting, it is some other growth, as a history."""
        if not any(self._optimizer_room.values()):
            return size
        size = max(0, min(size, sum(self._optimizer_room.values()) - self._optimizer_room_taken))
        self._optimizer_room_taken += size
        return size

    def levels(self) -> Levels:
        return Levels(dict(self._buffers), dict(self._sizes))

    @contextmanager
    def without_refusals(self) -> Iterator[None]:
        """A script that catches OutOfMemoryError gets it in its own next allocation."""
        if not self._recorder:
            yield
            return
        check, self._recorder.before_allocation = self._recorder.before_allocation, None
        try:
            yield
        finally:
            self._recorder.before_allocation = check

    def hold(self, tensors: Iterable[torch.Tensor], container: int) -> None:
        self.advance()
        for block in filter(None, map(self._block_of, tensors)):
            if (buffer := block.buffer).origin and self._real[maker := buffer.origin[:2]].pop(buffer, False) is None:
                self._held[buffer], buffer.container = None, container
                self._buffers[maker] -= 1
                self._sizes[maker] -= buffer.size
                self.held_bytes += block_size(buffer.size)

    def largest_held(self) -> Buffer | None:
        real = (each for each in reversed(self._held) if not each.is_stand_in)
        return max(islice(real, _MAX_COPIES), key=lambda each: each.size, default=None)

    def note_copy(self, tensor: torch.Tensor, original: torch.Tensor) -> None:
        """The report charges it to the line that made the original."""
        if (block := self._block_of(tensor)) and (source := self._block_of(original)):
            for name in {each.name for each in fields(Buffer)} - {"size"}:
                setattr(block.buffer, name, getattr(source.buffer, name))
            block.value, block.buffer.is_stand_in, self._held[block.buffer] = None, True, None

    def is_copy(self, tensor: torch.Tensor) -> bool:
        block = self._block_of(tensor)
        return block is not None and block.buffer.is_stand_in

    def is_from_a_loop(self, tensor: torch.Tensor) -> bool:
        """On a real GPU that isn't known, and only a view of something much larger is taken to be older."""
        if block := self._block_of(tensor):
            return block.position >= (self.first_loop_position or 0) and block.buffer.kind != "weights"
        return tensor.untyped_storage().nbytes() <= _MAX_SHARERS * tensor.nbytes

    def was_made_before(self, position: int, tensor: torch.Tensor) -> bool:
        block = self._block_of(tensor)
        return block is not None and block.position < position

    def _block_of(self, tensor: torch.Tensor) -> Block | None:
        return self._recorder.block_of(tensor) if self._recorder else None

    def newest(self, maker: Maker, count: int) -> list[Buffer]:
        """The newest comes first."""
        return list(islice(reversed(self._real[maker]), count))

    def keep(self, maker: Maker, count: int, size: int, age: int, garbage: Buffer | None = None) -> None:
        """Adds buffers that live as long as the real one that is `age` buffers old. A negative count frees some.

        If no real one is left, they are like `garbage`, and live until that is freed.
        """
        recorder, real = self._recorder, self.newest(maker, age + 1) or [*filter(None, [garbage])]
        if recorder is None or not real or not count:
            return
        if count < 0:
            self._release(maker, [*reversed(self._added[maker])], -count)
            return
        block = next((each for each in list(recorder.blocks.values()) if each.buffer is real[-1]), None)
        separate = min(count, _MAX_COPIES) if size >= MIB else 0  # large ones waste a part of their segments
        added = {replace(real[-1], size=size, is_stand_in=True): 1 for _ in range(separate)}
        if rest := count - separate:
            added[replace(real[-1], size=rest * block_size(size), is_stand_in=True)] = rest
        self._added[maker] |= added
        for buffer in added:
            recorder.allocate(buffer)
        if block and (storage := block()) is not None:
            weakref.finalize(storage, partial(self._release, maker, [*added], count)).atexit = False
        elif garbage:
            self._garbage.append((maker, [*added], count))

    def free_garbage(self) -> None:
        while self._garbage:
            self._release(*self._garbage.pop())

    def lengthen(self, buffers: dict[Buffer, tuple[int, ...]]) -> bool:
        """Gives these buffers larger shapes. Returns whether each has a tensor of its own shape, which took it too."""
        assert self._recorder
        holders = defaultdict[Buffer, list[torch.Tensor]](list)
        gc.unfreeze()  # or the collector would list none of the script's objects
        for tensor in [each for each in gc.get_objects() if type(each) is torch.Tensor]:
            if (block := self._recorder.block_of(tensor)) and block.buffer in buffers:
                holders[block.buffer].append(tensor)
        return sum(self._lengthen(each, tensors, buffers[each]) for each, tensors in holders.items()) == len(buffers)

    def _lengthen(self, buffer: Buffer, tensors: list[torch.Tensor], shape: tuple[int, ...]) -> bool:
        """Other views, such as `logits[:, -1]`, keep their shapes. If it has only those, its storage alone grows."""
        assert self._recorder and buffer.origin
        whole = [each for each in tensors if each.shape == buffer.origin.shape]
        longer = padded(whole[0].detach(), shape) if whole else tensors[0]
        for tensor in (each for each in tensors if whole and each.dtype == longer.dtype):
            is_whole = tensor.shape == buffer.origin.shape
            tensor.data = (
                longer if is_whole else longer.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            )
        if not whole:
            longer.untyped_storage().resize_(max(buffer.size, math.prod(shape) * longer.element_size()))
        if block := self._recorder.block_of(longer):
            block.buffer.origin = buffer.origin._replace(shape=shape if whole else buffer.origin.shape)
        return bool(whole)

    def _release(self, maker: Maker, buffers: list[Buffer], count: int) -> None:
        assert self._recorder
        self.advance()
        for buffer in buffers:
            if count > 0 and (stands_for := self._added[maker].get(buffer)):
                self._recorder.free(buffer)
                if (count := count - stands_for) < 0:
                    self._added[maker][rest := replace(buffer, size=buffer.size // stands_for * -count)] = -count
                    self._recorder.allocate(rest)


def padded(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """The last slice is repeated, so that a mask or a text stays a valid one."""
    for axis, (length, wanted) in enumerate(zip(tensor.shape, shape)):
        if wanted > length:
            more = tensor.narrow(axis, length - 1, 1).expand(
                *tensor.shape[:axis], wanted - length, *tensor.shape[axis + 1 :]
            )
            tensor = torch.cat([tensor, more], axis)
    return tensor


def largest_by_maker(events: Iterable[Event]) -> dict[Maker, int]:
    largest: dict[Maker, int] = {}
    for allocates, buffer, _, _ in events:
        if allocates and buffer.origin and buffer.size > largest.get(buffer.origin[:2], 0):
            largest[buffer.origin[:2]] = buffer.size
    return largest
