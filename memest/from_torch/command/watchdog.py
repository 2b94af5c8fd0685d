"""Ends a run that waits for input, hangs or goes on for too long."""

from __future__ import annotations

import io
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from memest.from_torch.command.messages import Ending
from memest.from_torch.gpu.record.source_lines import running_line, shown_line
from memest.from_torch.loops.loop import Progress
from memest.notes import Note, Placeholder, Setting, as_string

_SECONDS_ASLEEP = 30  # with no work on the CPU either
_SECONDS_WITHOUT_GPU = 60  # of CPU time, so that a busy machine doesn't shorten it
_SECONDS_WHILE_PRINTING = 300  # a download or a progress bar shows that it is getting on
_SECONDS_IN_ALL = 300
_UNSEEN_UPDATES, _UNSEEN_CALLS = 30, 3000  # with no step of a loop that memest watches
_TIMEOUT = Setting("timeout", Placeholder("SECONDS"))

End = Callable[[Ending], NoReturn]


class Watchdog:
    def __init__(self, progress: Progress, timeout: int | None, tell: Callable[[str], None], end: End) -> None:
        self._progress, self._timeout, self._tell, self._end = progress, timeout, tell, end
        self._thread = threading.get_ident()
        self._last_seen = 0, 0, 0  # the steps, updates and calls so far, when a watched loop last ran a step
        self._is_overdue = False

    def start(self) -> None:
        sys.stdin = sys.__stdin__ = _NoInput(self._wanted_input)  # type: ignore[assignment, misc]
        self._progress.activity.on_output.append(self._stop_an_unseen_loop)
        self._progress.activity.on_output.append(self._stop_if_overdue)
        threading.Thread(target=self._watch, daemon=True).start()

    def _at(self) -> str:
        return f" at {shown_line(line)}" if (line := running_line(self._thread)) else ""

    def _wanted_input(self) -> NoReturn:
        cure = "memest can't answer it. Give the answer as an argument, or remove the question."
        self._end(Ending("stuck", f"It waits for input{self._at()}, and {cure}"))

    def _stop_an_unseen_loop(self, _: object) -> None:
        progress, activity = self._progress, self._progress.activity
        if self._last_seen[0] != progress.steps_run:
            self._last_seen = progress.steps_run, activity.updates, len(activity.actions)
        updates, calls = activity.updates - self._last_seen[1], len(activity.actions) - self._last_seen[2]
        if updates >= max(_UNSEEN_UPDATES, progress.min_steps) or calls >= max(_UNSEEN_CALLS, progress.min_steps):
            why = f"The loop{self._at()} is inside a library, where memest can't cut it, so the run was stopped there."
            self._end(Ending("stopped", f"{why} Nothing after that loop was seen."))

    def _stop_if_overdue(self, _: object) -> None:
        if self._is_overdue:
            why = f"The run was stopped{self._at()} at its time limit, before its memory had settled."
            note = Note("{} Nothing after that was seen; {} raises the limit.", why, _TIMEOUT)
            self._end(Ending("overdue", as_string(note)))

    def _watch(self) -> None:
        position, printed = -1, 0
        started = worked = time.process_time()
        worked_at = woke_at = time.monotonic()
        cpu, printed_at_cpu = started, started
        limit = max(_SECONDS_IN_ALL, self._timeout or 0)
        while True:
            time.sleep(0.5)
            now, cpu_before, cpu = time.monotonic(), cpu, time.process_time()
            position_before, position = position, self._progress.activity.meter.position()
            printed_before, printed = printed, os.fstat(2).st_size
            if position != position_before:
                worked, worked_at = cpu, now
            if printed != printed_before:
                printed_at_cpu = cpu
            if cpu - cpu_before > 0.01 or printed != printed_before or multiprocessing.active_children():
                woke_at = now
            self._is_overdue = cpu - started > limit and not self._progress.min_steps
            if self._timeout is not None:
                is_stuck = now - worked_at > self._timeout
            else:
                is_asleep = now - max(woke_at, worked_at) > _SECONDS_ASLEEP
                is_busy = cpu - max(worked, printed_at_cpu) > _SECONDS_WITHOUT_GPU
                is_stuck = is_asleep or is_busy or now - worked_at > _SECONDS_WHILE_PRINTING
            if is_stuck:
                what = f"It seems to hang{self._at()}: it has done nothing on the GPU for {now - worked_at:.0f} s."
                note = Note("{} If it is only slow there, {} waits longer.", what, _TIMEOUT)
                self._end(Ending("stuck", as_string(note)))
            if cpu - started > 2 * limit and not self._progress.min_steps:  # it calls no module
                self._stop_if_overdue(None)
            self._tell(f"{self._progress.steps_run} steps run, now{self._at()}")


class _NoInput(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, on_read: Callable[[], NoReturn]) -> None:
        self._on_read, self._process = on_read, os.getpid()
        self.buffer = self

    def fileno(self) -> int:
        return 0

    def close(self) -> None:
        """A worker process closes its input when it starts."""

    def read(self, *_: Any) -> str:
        return self._on_read() if os.getpid() == self._process else ""

    readline = read  # type: ignore[assignment]
