"""The allocations and frees of a job, in order, and their replay through an allocator."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Protocol

from memest.result import KINDS, LayerMemory, Moment


@dataclass(slots=True, eq=False)
class Buffer:
    size: int
    kind: str  # one of KINDS
    optional: bool = False  # a workspace that the runtime does without when memory is short


# (allocate or free, the buffer, the index of the layer's row or -1, the phase)
Event = tuple[bool, Buffer, int, str]


@dataclass(slots=True)
class Timeline:
    """Steps may share one list of events: replay skips allocating a live buffer and freeing a dead one.

    So what a job makes once and keeps, such as optimizer state, is simply never freed.
    """

    setup: list[Event]
    steps: list[list[Event]]


class Block(Protocol):
    size: int


class Allocator(Protocol):
    allocated: int
    reserved: int

    def allocate(self, size: int) -> Block | None:
        """Returns None when the request can't be met under the allocator's cap."""

    def free(self, block: Any) -> None: ...

    def end_step(self) -> None: ...


class ExactAllocator:
    """Takes from the device just what is asked for."""

    def __init__(self, cap: int | None = None) -> None:
        self.allocated = self.reserved = 0
        self._cap = cap

    def allocate(self, size: int) -> Block | None:
        if self._cap is not None and self.allocated + size > self._cap:
            return None
        self.allocated = self.reserved = self.allocated + size
        return Buffer(size, "")

    def free(self, block: Block) -> None:
        self.allocated = self.reserved = self.allocated - block.size

    def end_step(self) -> None:
        """Nothing is cached."""


@dataclass
class Simulation:
    """What a runtime makes of one model at one input size."""

    timeline: Timeline
    rows: Iterable[LayerMemory]
    context: int  # the CUDA context with the libraries that this job loads, as measured on the reference GPU
    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    incomplete: bool = False
    loss: str | None = None
    optimizer_state: int = 0
    guesses: frozenset[str] = frozenset()  # what the export hides, as in Network.guesses

    @cached_property
    def layers(self) -> tuple[LayerMemory, ...]:
        return tuple(self.rows)


@dataclass(slots=True)
class Usage:
    """The readings of one replay."""

    allocated: int = 0
    reserved: int = 0
    peak: Moment = field(default_factory=lambda: Moment(-1, "setup", (0,) * len(KINDS)))
    moments: list[Moment] = field(default_factory=list)  # the fullest moment of each layer, in the fullest step
    refused: Event | None = None  # the request that ran out of memory, which ended the replay
    wanted: int = 0  # what the allocator would have had to hold to meet it
    skipped: set[Buffer] = field(default_factory=set)  # the optional workspaces that it went without


class Demand(NamedTuple):
    """The most bytes that are asked for at once, whatever the allocator."""

    full: int
    lean: int  # without the optional workspaces: no allocator runs the job in less


def demand(timeline: Timeline) -> Demand:
    live: set[Buffer] = set()
    needed = full = lean = 0
    for allocates, buffer, _, _ in chain(timeline.setup, *timeline.steps[:2]):
        if buffer.optional:
            full = max(full, needed + buffer.size) if allocates else full
        elif allocates and buffer not in live:
            live.add(buffer)
            needed += buffer.size
            if needed > lean:
                lean = needed
        elif not allocates and buffer in live:
            live.remove(buffer)
            needed -= buffer.size
    return Demand(max(full, lean), lean)


def replay(timeline: Timeline, allocator: Allocator, watched: bool = True) -> Usage:
    """Unless `watched`, it only finds out whether the job runs, in half the time."""
    usage = Usage()
    live: dict[Buffer, Block] = {}
    by_kind = dict.fromkeys(KINDS, 0)
    for events in (timeline.setup, *timeline.steps):
        moments = _replay_step(events, allocator, live, by_kind if watched else {}, usage)
        fullest = max(moments, key=lambda moment: moment.allocated, default=None)
        if fullest and fullest.allocated >= usage.allocated:
            usage.allocated, usage.peak, usage.moments = fullest.allocated, fullest, moments
        if usage.refused:
            break
        allocator.end_step()
    return usage


def _replay_step(
    events: Sequence[Event], allocator: Allocator, live: dict[Buffer, Block], by_kind: dict[str, int], usage: Usage
) -> list[Moment]:
    fullest: list[tuple[int, str, tuple[int, ...]]] = []
    place, most = None, 0
    for event in events:
        allocates, buffer, layer, phase = event
        if not allocates:
            if block := live.pop(buffer, None):
                if by_kind:
                    by_kind[buffer.kind] -= block.size
                allocator.free(block)
            continue
        if buffer in live or not buffer.size or (buffer.optional and buffer in usage.skipped):
            continue
        if (block := allocator.allocate(buffer.size)) is None:
            if not buffer.optional:
                usage.refused, usage.wanted = event, allocator.reserved + buffer.size
                break
            usage.skipped.add(buffer)  # the leaner plan is cached, so later steps don't try again
            continue
        live[buffer] = block
        if not by_kind:
            continue
        by_kind[buffer.kind] += block.size
        if allocator.reserved > usage.reserved:
            usage.reserved = allocator.reserved
        if place != (layer, phase):
            place, most = (layer, phase), allocator.allocated
            fullest.append((layer, phase, tuple(by_kind.values())))
        elif allocator.allocated > most:
            most = allocator.allocated
            fullest[-1] = (layer, phase, tuple(by_kind.values()))
    return [Moment(*moment) for moment in fullest]
