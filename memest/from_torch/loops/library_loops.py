"""Loops that run inside a library, such as a trainer's, and that are cut through its callbacks."""

from __future__ import annotations

import math

from memest.from_torch.gpu.record.source_lines import running_line
from memest.from_torch.loops.loop import Loop
from memest.from_torch.loops.sources import Source
from memest.from_torch.loops.watcher import Watcher

MAX_MICRO_BATCHES = 3  # of gradient accumulation: the later ones find the same memory as the third


class LibraryLoops:
    """A library's loop over epochs and its loop over steps, advanced from its callbacks."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher, self._place, self._outer = watcher, running_line(), len(watcher.running)

    def enter(self, level: int, length: float | None) -> None:
        self.leave(level)
        known = int(length) if length is not None and 0 < length < math.inf else None
        self.watcher.running.append(loop := Loop(self.watcher.progress, self._place, Source(known)))
        loop.advance()

    def goes_on(self) -> bool:
        """Ends an iteration of the innermost loop."""
        loop = self.watcher.running[-1]
        if loop is None or len(self.watcher.running) == self._outer:
            return True
        return loop.advance() is not None and not (loop.skipped and loop.remaining == -1)

    def leave(self, level: int) -> None:
        while len(self.watcher.running) > self._outer + level:
            if loop := self.watcher.running.pop():
                loop.close_iteration()
