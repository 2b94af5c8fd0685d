"""The guard of Linux 6.2 and later. See https://docs.kernel.org/userspace-api/landlock.html."""

from __future__ import annotations

import errno
import os
import struct

from memest.running.guards.libc import SYSTEM_FOLDERS, call, give_up_new_privileges

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture that torch supports
_ASK_VERSION = 1
_PATH_BENEATH = 1

_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_MOVE_BETWEEN_FOLDERS = 1 << 13
_TRUNCATE = 1 << 14


def restrict(writable: str) -> None:
    # Version 1 refuses every move between folders, and version 2 lets any file be truncated.
    if call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION) < 3:
        raise OSError(errno.ENOSYS, "Landlock is too old")
    rights = _WRITE_FILE | _REMOVE_AND_MAKE | _MOVE_BETWEEN_FOLDERS | _TRUNCATE
    ruleset = call("syscall", _CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    for folder in (writable, *SYSTEM_FOLDERS):
        descriptor = os.open(folder, os.O_PATH)
        call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    give_up_new_privileges()
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
