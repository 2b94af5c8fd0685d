"""Has the operating system refuse every write outside one folder, for native code that no stand-in covers."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import NamedTuple

from memest.running.guards import landlock, low_integrity, mounts, seatbelt, seccomp


class Guard(NamedTuple):
    name: str | None  # None if no guard holds
    checks_connections: bool = False  # the supervisor sees those that native code makes


def raise_guard(writable: str, probe: str, supervisor: int | None) -> Guard:
    """Binds this process and all that it starts, and can't be undone. It must come before any thread starts.

    `probe` is a file of memest's own outside the folder. `supervisor` is a socket to the process that answers seccomp.
    """
    candidates = {
        "linux": {"Landlock": landlock.restrict, "read-only mounts": mounts.restrict},
        "darwin": {"Seatbelt": seatbelt.restrict},
        "win32": {"low integrity": low_integrity.restrict},
    }
    name = None
    for each, restrict in candidates.get(sys.platform, {}).items():
        with suppress(OSError):
            restrict(writable)
            if _holds(writable, probe):
                name = each
                break
    if supervisor is None or not seccomp.hand_over_calls(supervisor, with_files=name is None):
        return Guard(name)
    return Guard(name or ("seccomp" if _holds(writable, probe) else None), checks_connections=True)


def _holds(writable: str, probe: str) -> bool:
    def can_write(path: str) -> bool:
        try:
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC))
        except OSError:
            return False
        return True

    return can_write(os.path.join(writable, "probe")) and not can_write(probe) and not can_write(f"{probe}.new")
