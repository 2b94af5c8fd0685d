"""Looks ahead in a source of batches for the largest ones, within a time limit."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from memest.from_torch.loops.sources import Largest, sizes_in

_SECONDS_IF_SHAPES_DIFFER = 10.0
_SECONDS_IF_SHAPES_AGREE = 1.5


@dataclass
class Survey:
    """What is known of the batches of one DataLoader or generator."""

    place: str
    length: int | None
    first_sizes: list[int] | None = None
    varies: bool = False
    is_on_gpu: bool = False  # making a batch uses the GPU, so reading ahead would change the memory
    is_done: bool = False
    batches_read: int = 0
    reached_the_end: bool = False
    largest: list[Any] = field(default_factory=list)

    def note(self, batch: Any) -> list[int]:
        sizes = sizes_in(batch)
        self.first_sizes = sizes if self.first_sizes is None else self.first_sizes
        self.varies |= sizes != self.first_sizes
        return sizes

    def read(self, fetch: Callable[[], Any], max_seconds: float) -> float:
        """Returns the seconds that it took."""
        self.is_done, start, largest = True, time.thread_time(), Largest()
        deadline = time.monotonic() + 3 * _SECONDS_IF_SHAPES_DIFFER  # for a loader that waits on a disk or a worker
        try:
            while time.monotonic() < deadline:
                limit = _SECONDS_IF_SHAPES_DIFFER if self.varies else _SECONDS_IF_SHAPES_AGREE
                if time.thread_time() - start > min(limit, max_seconds):
                    break
                batch = fetch()
                largest.note(self.note(batch), batch)
                self.batches_read += 1
        except StopIteration:
            self.reached_the_end = True
        self.largest = largest.batches() if self.varies else []
        return time.thread_time() - start
