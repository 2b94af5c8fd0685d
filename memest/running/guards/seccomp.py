"""Has Linux ask the supervisor before each connection, and, where no other guard holds, before each change to a file.

See https://man7.org/linux/man-pages/man2/seccomp_unotify.2.html.
"""

from __future__ import annotations

import ctypes
import errno
import os
import re
import socket
import struct
from typing import NamedTuple

from memest.running.guards.libc import call, give_up_new_privileges


class SystemCall(NamedTuple):
    x86_64: int
    aarch64: int | None
    paths: tuple[tuple[int | None, int], ...] = ()  # the arguments of each changed path: its folder's, and its own
    only_if: tuple[int, int] | None = None  # an argument, and the bits of which it must have one


_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_PLAIN, _IN_FOLDER = ((None, 0),), ((0, 1),)
CALLS = {
    "connect": SystemCall(42, 203),
    "listen": SystemCall(50, 201),
    "sendto": SystemCall(44, 206, only_if=(5, 0xFFFFFFFF)),  # with an address
    "open": SystemCall(2, None, _PLAIN, (1, _WRITING)),
    "openat": SystemCall(257, 56, _IN_FOLDER, (2, _WRITING)),
    "creat": SystemCall(85, None, _PLAIN),
    "truncate": SystemCall(76, 45, _PLAIN),
    "unlink": SystemCall(87, None, _PLAIN),
    "unlinkat": SystemCall(263, 35, _IN_FOLDER),
    "rmdir": SystemCall(84, None, _PLAIN),
    "mkdir": SystemCall(83, None, _PLAIN),
    "mkdirat": SystemCall(258, 34, _IN_FOLDER),
    "mknod": SystemCall(133, None, _PLAIN),
    "mknodat": SystemCall(259, 33, _IN_FOLDER),
    "rename": SystemCall(82, None, ((None, 0), (None, 1))),
    "renameat": SystemCall(264, 38, ((0, 1), (2, 3))),
    "renameat2": SystemCall(316, 276, ((0, 1), (2, 3))),
    "link": SystemCall(86, None, ((None, 0), (None, 1))),
    "linkat": SystemCall(265, 37, ((0, 1), (2, 3))),
    "symlink": SystemCall(88, None, ((None, 1),)),
    "symlinkat": SystemCall(266, 36, ((1, 2),)),
    "chmod": SystemCall(90, None, _PLAIN),
    "fchmodat": SystemCall(268, 53, _IN_FOLDER),
}
SECCOMP = SystemCall(317, 277)
# A filter can't see what these two do. Libraries fall back to older calls where the kernel lacks them.
IO_URING_SETUP, OPENAT2 = SystemCall(425, 425), SystemCall(437, 437)

_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _ASK, _FAIL = 0x7FFF0000, 0x7FC00000, 0x50000
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in seccomp_data
_SET_FILTER, _KEEP_SPECULATION, _NEW_LISTENER = 1, 4, 8
_FIRST_RELEASE = (5, 5)  # from which the supervisor can let a call go on


def number_of(system_call: SystemCall) -> int | None:
    return getattr(system_call, os.uname().machine, None)


def hand_over_calls(supervisor: int, with_files: bool) -> bool:
    """Returns whether the kernel supports it."""
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    with socket.socket(fileno=supervisor) as channel:
        if not number_of(SECCOMP) or release < _FIRST_RELEASE or not channel.recv(1):
            return False
        program = ctypes.create_string_buffer(instructions := _program(with_files))
        try:
            give_up_new_privileges()
            described = struct.pack("HP", len(instructions) // 8, ctypes.addressof(program))
            listener = call("syscall", number_of(SECCOMP), _SET_FILTER, _KEEP_SPECULATION | _NEW_LISTENER, described)
        except OSError:
            return False
        socket.send_fds(channel, [b"\0"], [listener])
    os.close(listener)
    return True


def _program(with_files: bool) -> bytes:
    """An instruction is its operation, how many to skip if true and if false, and its operand."""
    allow, ask = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _ASK)
    absent = [(_RETURN, 0, 0, _FAIL | errno.ENOSYS)]
    actions = {IO_URING_SETUP: absent, OPENAT2: absent if with_files else [allow]}
    for each in CALLS.values():
        if each.paths and not with_files:
            continue
        actions[each] = [ask]
        if each.only_if:
            argument, bits = each.only_if
            actions[each] = [(_LOAD, 0, 0, _ARGUMENTS + 8 * argument), (_IF_ANY_BIT, 0, 1, bits), ask, allow]
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, _ARCHITECTURES[os.uname().machine]), *absent]
    program.append((_LOAD, 0, 0, _NUMBER))
    for each, action in actions.items():
        if (number := number_of(each)) is not None:
            program += [(_IF_EQUAL, 0, len(action), number), *action]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in (*program, allow))
