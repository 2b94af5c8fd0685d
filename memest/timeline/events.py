"""The allocations and frees of a job, in order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import NamedTuple


class Origin(NamedTuple):
    """What made a buffer, where the front end can tell."""

    source: str  # the user's file and line, as "train.py:42"; empty when no line of theirs is running
    operator: str = ""
    shape: tuple[int, ...] = ()
    dtype: str = ""


@dataclass(slots=True, eq=False)
class Buffer:
    size: int
    kind: str  # what the memory is for: one of result.KINDS, or any other word, which is reported as workspace
    optional: bool = False  # a workspace that the runtime does without when memory is short
    stream: int = 0  # PyTorch's allocator keeps separate pools for each CUDA stream; negative in a graph's private pool
    origin: Origin | None = None
    # What a trace learns about a tensor, so that the answer can name the cause of a peak.
    is_saved: bool = False  # autograd kept it for a backward pass
    is_used: bool = False  # an operator has used it, other than to copy it while the job is set up
    is_bounded: bool = False  # its size follows from one that was taken at its upper bound
    is_trial: bool = False  # the code has shown that it adapts when it runs out of memory here
    is_stand_in: bool = False  # for what skipped iterations of a loop would have kept
    container: int = 0  # tells apart the lists and dicts that a cut loop fills; 0 if it is in none

    def __reduce__(self) -> tuple[type[Buffer], tuple[object, ...]]:
        """A run sends a million of these, and the default way to pickle slots takes three times as long."""
        return type(self), _getter_of_fields(self.__match_args__)(self)


_getter_of_fields = cache(lambda names: attrgetter(*names))


# (True to allocate and False to free, the buffer, the index of the layer's row or -1, the phase)
Event = tuple[bool, Buffer, int, str]

# Freeing a buffer of this kind stands for torch.cuda.empty_cache().
EMPTY_CACHE = "empty cache"
# Likewise for the end of the last CUDA graph in the private pool of the buffer's stream.
END_OF_POOL = "end of pool"

FOLLOW_THE_BATCH = frozenset(("inputs", "activations"))
SAME_AT_EVERY_BATCH = frozenset(("weights", "optimizer"))


def always_empties_cache(buffer: Buffer) -> bool:
    """A search of cudnn.benchmark empties it too, but only in the first step that has its shapes."""
    return buffer.kind == EMPTY_CACHE and not buffer.optional


@dataclass(slots=True)
class Timeline:
    """The steps may differ from each other, or share one list of events.

    A replay skips allocating a live buffer and freeing a dead one. So in a shared list, what a job makes once and
    keeps, such as optimizer state, is simply never freed.
    """

    setup: list[Event]
    steps: list[list[Event]]
    kinds: Sequence[str] = ()  # one for each step, such as "first step", "training" or "validation"; may be empty

    @property
    def parts(self) -> tuple[list[Event], ...]:
        return (self.setup, *self.steps)


class Demand(NamedTuple):
    """The most bytes that are asked for at once, whatever the allocator."""

    full: int
    without_workspaces: int  # no allocator runs the job in less
    resident: int  # what is still alive at the end
    state: int  # the part of that which is weights and optimizer state, the same at every batch
    activations: int  # the most that the inputs and the activations take, which is what follows the batch


def demand(timeline: Timeline) -> Demand:
    live: set[Buffer] = set()
    needed = full = least = activations = most_activations = 0
    for events in _without_repeats(timeline.parts):
        for allocates, buffer, _, _ in events:
            if buffer.optional:
                full = max(full, needed + buffer.size) if allocates else full
            elif allocates and buffer not in live:
                live.add(buffer)
                needed += buffer.size
                if needed > least:
                    least = needed
                if buffer.kind in FOLLOW_THE_BATCH and (activations := activations + buffer.size) > most_activations:
                    most_activations = activations
            elif not allocates and buffer in live:
                live.remove(buffer)
                needed -= buffer.size
                if buffer.kind in FOLLOW_THE_BATCH:
                    activations -= buffer.size
    state = sum(buffer.size for buffer in live if buffer.kind in SAME_AT_EVERY_BATCH)
    return Demand(max(full, least), least, needed, state, most_activations)


def _without_repeats(parts: Sequence[list[Event]]) -> Iterator[list[Event]]:
    """A list that has just run twice leaves the same buffers alive each time, so a third run shows nothing new."""
    return (
        events
        for index, events in enumerate(parts)
        if index < 2 or not (events is parts[index - 1] is parts[index - 2])
    )


def alive_at(timeline: Timeline, step: int, position: int) -> list[Buffer]:
    """The buffers that are alive just after one event. Step -1 is the set-up."""
    live: dict[Buffer, None] = {}
    for events in (*timeline.parts[: step + 1], timeline.parts[step + 1][: position + 1]):
        for allocates, buffer, _, _ in events:
            if allocates:
                live[buffer] = None
            else:
                live.pop(buffer, None)
    return list(live)
