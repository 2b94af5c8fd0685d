"""The arena under gpu_mem_limit, for a job that must run on every start.

ONNX Runtime loads weights in the order of a hash map, which differs from process to process, so one replay that fits
proves little. And where the memory pattern's block can't be had, it allocates tensor by tensor again, in an arena
that the first run has already cut up. So the requests are logged, and tried again both ways.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from random import Random
from typing import TypeVar

from memest.runtimes.onnxruntime.arena import Arena, Chunk

LOAD_ORDERS = 24

T = TypeVar("T")
Request = tuple[int, int | None]  # a serial number, and the size; None frees it


class PatternSize(int):
    """The size of the memory pattern's block: the one request whose refusal a run survives."""


def load_orders(weights: Sequence[T], count: int) -> Iterator[list[T]]:
    return (Random(seed).sample(weights, len(weights)) for seed in range(count))


class CappedArena(Arena):
    def __init__(self, *, doubling: bool, cap: int) -> None:
        super().__init__(doubling=doubling, cap=cap)
        self._logs: list[list[Request]] = [[]]  # the set-up, then each run
        self._serials: dict[Chunk, int] = {}
        self._may_fail = False

    def allocate(self, size: int) -> Chunk | None:
        serial = len(self._logs[-1])
        self._logs[-1].append((serial, size))
        chunk = None if self._may_fail else super().allocate(size)
        if chunk:
            self._serials[chunk] = serial
        return chunk

    def free(self, block: Chunk) -> None:
        self._logs[-1].append((self._serials.pop(block), None))
        super().free(block)

    def end_step(self) -> None:
        super().end_step()
        if len(self._logs) == 3:
            weights, first, later = self._logs
            orders = load_orders(weights, LOAD_ORDERS if self._doubling else 1)  # exact regions have no order
            self._may_fail = not all(self._keeps_running(order, first, later) for order in orders)
        self._logs.append([])

    def _keeps_running(self, weights: list[Request], first: list[Request], later: list[Request]) -> bool:
        arena = Arena(doubling=self._doubling, cap=self._cap)
        if not _serve(arena, weights, {}) or not _serve(arena, first, {}):
            return False
        held = None
        while held != arena.reserved:  # a run that adds no region leaves the arena as it found it
            held = arena.reserved
            if not _run_with_pattern(arena, first, later):
                return False
        return True


def _run_with_pattern(arena: Arena, first: list[Request], later: list[Request]) -> bool:
    """Both logs open with the copies of the inputs; then comes the block."""
    start = next((serial for serial, size in later if isinstance(size, PatternSize)), 0)
    live: dict[int, Chunk] = {}
    if not _serve(arena, later[:start], live, ends=False):
        return False
    has_block = _serve(arena, later[start : start + 1], live, ends=False)
    served = _serve(arena, later[start + 1 :] if has_block else first[start:], live, ends=False)
    for chunk in live.values():
        arena.free(chunk)
    arena.end_step()
    return served


def _serve(arena: Arena, requests: list[Request], live: dict[int, Chunk], ends: bool = True) -> bool:
    for serial, size in requests:
        if size is None:
            arena.free(live.pop(serial))
        elif chunk := arena.allocate(size):
            live[serial] = chunk
        else:
            return False
    if ends:
        arena.end_step()
    return True
