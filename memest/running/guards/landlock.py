"""Has Linux refuse every write outside a few folders, for native code that no stand-in covers.

See https://docs.kernel.org/userspace-api/landlock.html. It needs no privileges, and it can't be undone.
"""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture that torch supports
_ASK_VERSION = 1
_PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38

_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_MOVE_BETWEEN_FOLDERS = 1 << 13  # from version 2; version 1 refuses every such move
_TRUNCATE = 1 << 14  # from version 3


def allow_writes_only_in(folders: Iterable[str]) -> bool:
    """Binds this thread, and the threads and processes that it starts. Returns whether the kernel supports it."""
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None)
    version = libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_VERSION)
    if version < 2:
        return False
    rights = _WRITE_FILE | _REMOVE_AND_MAKE | _MOVE_BETWEEN_FOLDERS | (_TRUNCATE if version >= 3 else 0)
    ruleset = libc.syscall(_CREATE_RULESET, struct.pack("=Q", rights), ctypes.c_size_t(8), 0)
    # The GPU driver and shared memory need /dev, and naming a thread needs /proc.
    for folder in (*folders, "/dev", "/proc"):
        with suppress(OSError):  # a cache that can't be made can't be written either
            os.makedirs(folder, exist_ok=True)
            descriptor = os.open(folder, os.O_PATH)
            libc.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
            os.close(descriptor)
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    is_bound = bool(libc.syscall(_RESTRICT_SELF, ruleset, 0) == 0)
    os.close(ruleset)
    return is_bound
