"""Forks of the script's process, in which memest tries what the script itself must not see."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import torch

from memest.running.child import keep_files_apart

Ending = Callable[[BaseException | None], NoReturn]


class Forks:
    def __init__(self) -> None:
        self.on_fork: list[Callable[[], None]] = []
        self.is_waiting = False
        self.end: Ending | None = None  # in a fork, what ends it early
        self._process = self._pipe = 0

    def is_own_fork(self) -> bool:
        """False in a fork that the script has made."""
        return self._process == os.getpid()

    def fork(self, end: Ending) -> bytes | None:
        """Returns None in the fork. The caller's own process gets its answer, which is empty if it crashed."""
        offsets, (reading, writing) = _file_offsets(), os.pipe()
        if not (child := os.fork()):
            self.end, self._process, self._pipe = end, os.getpid(), writing
            torch.set_num_threads(1)  # the threads of OpenMP don't survive a fork
            keep_files_apart()
            for listener in self.on_fork:
                listener()
            return None
        os.close(writing)
        self.is_waiting = True
        with os.fdopen(reading, "rb") as pipe:
            answer = pipe.read()
        os.waitpid(child, 0)
        for descriptor, offset in offsets.items():
            os.lseek(descriptor, offset, os.SEEK_SET)
        self.is_waiting = False
        return answer

    def leave_other_processes(self) -> None:
        """In a fork, so that it neither takes from the script's pipes and connections nor sends anything to them."""
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in _descriptors() - {self._pipe}:
            with suppress(OSError):
                if descriptor <= 2 or stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK):
                    os.dup2(nothing, descriptor)

    def answer(self, make: Callable[[], bytes]) -> NoReturn:
        """Ends the fork, even if its answer can't be made."""
        try:
            with os.fdopen(self._pipe, "wb") as pipe:
                pipe.write(make())
        finally:
            os._exit(0)


def abandon(_: BaseException | None) -> NoReturn:
    """Ends a fork with an empty answer."""
    os._exit(0)


def _descriptors() -> set[int]:
    return set(map(int, os.listdir("/proc/self/fd")))


def _file_offsets() -> dict[int, int]:
    """Of the files that are open for reading. A fork shares them, and may read on in the script's data."""
    import fcntl

    offsets = {}
    for descriptor in _descriptors():
        with suppress(OSError):
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return offsets
