"""The arena under gpu_mem_limit, for a job that must run on every start.

One replay that fits proves little. ONNX Runtime loads weights in the order of a hash map, which differs from process to
process. cuDNN may want more than predicted, and no leaner plan is tried. And where the memory pattern's block can't be
had, tensors are allocated one by one again, in an arena that the first run has cut up. So the requests of the set-up
and of two runs are logged and tried in all those ways, and the third run is refused if any of them fails.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, cycle
from random import Random
from typing import TypeVar

from memest.timeline.arena import Arena, Chunk

LOAD_ORDERS = 24

T = TypeVar("T")
Request = tuple[int, int | None, int]  # a serial number, the size or None to free it, and the stream


class PatternSize(int):
    """The size of the memory pattern's block: the one request whose refusal a run survives."""


class UncertainSize(int):
    """The likeliest size of a request, with what to allow for it. It is never 0, so that the arena gets to see it."""

    cautious: int

    @classmethod
    def of(cls, likely: int, cautious: int) -> UncertainSize:
        size = cls(max(likely, 1))
        size.cautious = max(cautious, 1)
        return size


def load_orders(weights: Sequence[T], count: int) -> Iterator[list[T]]:
    return (Random(seed).sample(weights, len(weights)) for seed in range(count))


class CappedArena(Arena):
    def __init__(self, *, doubling: bool, cap: int) -> None:
        super().__init__(doubling=doubling, cap=cap)
        self._logs: list[list[Request]] = [[]]  # the set-up, then each run
        self._serials: dict[Chunk, int] = {}
        self._may_fail = False

    def allocate(self, size: int, stream: int = 0) -> Chunk | None:
        serial = len(self._logs[-1])
        self._logs[-1].append((serial, size, stream))
        chunk = None if self._may_fail else super().allocate(size, stream)
        if chunk:
            self._serials[chunk] = serial
        return chunk

    def free(self, block: Chunk) -> None:
        self._logs[-1].append((self._serials.pop(block), None, 0))
        super().free(block)

    def end_step(self) -> None:
        super().end_step()
        if len(self._logs) == 3 and any(isinstance(size, PatternSize) for _, size, _ in self._logs[2]):
            weights, *runs = self._logs
            orders = load_orders(weights, LOAD_ORDERS if self._doubling else 1)  # with exact regions, order is nothing
            variants = cycle((runs, [_cautious(run) for run in runs]))
            trials = zip(chain([weights], orders), variants)
            self._may_fail = not all(self._keeps_running(order, *runs) for order, runs in trials)
        self._logs.append([])

    def _keeps_running(self, weights: list[Request], first: list[Request], later: list[Request]) -> bool:
        arena = Arena(doubling=self._doubling, cap=self._cap)
        for requests in (weights, first):
            if not _serve(arena, requests, {}):
                return False
            arena.end_step()
        held = None
        while held != arena.reserved:  # a run that adds no region leaves the arena as it found it
            held = arena.reserved
            if not _run_with_pattern(arena, first, later):
                return False
        return True


def _cautious(requests: list[Request]) -> list[Request]:
    return [(serial, getattr(size, "cautious", size), stream) for serial, size, stream in requests]


def _run_with_pattern(arena: Arena, first: list[Request], later: list[Request]) -> bool:
    """Both logs open with the copies of the inputs; then comes the block."""
    block = next(serial for serial, size, _ in later if isinstance(size, PatternSize))
    live: dict[int, Chunk] = {}
    if not _serve(arena, later[:block], live):
        return False
    has_block = _serve(arena, later[block : block + 1], live)
    served = _serve(arena, later[block + 1 :] if has_block else first[block:], live)
    for chunk in live.values():  # the block, if the logged run went without it
        arena.free(chunk)
    arena.end_step()
    return served


def _serve(arena: Arena, requests: list[Request], live: dict[int, Chunk]) -> bool:
    for serial, size, stream in requests:
        if size is None:
            arena.free(live.pop(serial))
        elif chunk := arena.allocate(size, stream):
            live[serial] = chunk
        else:
            return False
    return True
