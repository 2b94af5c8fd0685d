"""The guard of a Linux without Landlock: a mount namespace in which everything is read-only."""

from __future__ import annotations

import errno
import os
import re
from pathlib import Path

from memest.running.files.overlay import is_within
from memest.running.guards.libc import SYSTEM_FOLDERS, call

_NAMESPACE = "/proc/self/ns/mnt"
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _SLAVE = 1, 32, 4096, 16384, 1 << 19
_KEPT_FLAGS = {"nosuid": 2, "nodev": 4, "noexec": 8}  # without privileges, these can't be dropped


def restrict(writable: str) -> None:
    # Some systems, such as Ubuntu 24.04, let a process enter a user namespace and then do nothing there.
    if not (trial := os.fork()):
        try:
            _restrict(writable)
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(trial, 0)[1]:
        raise OSError(errno.EPERM, "Mounts can't be made read-only")
    _restrict(writable)


def _restrict(writable: str) -> None:
    user, group, namespace = os.geteuid(), os.getegid(), os.readlink(_NAMESPACE)
    try:
        call("unshare", _NEW_MOUNTS)
    except PermissionError:
        call("unshare", _NEW_USERS | _NEW_MOUNTS)
        for name, text in {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
    if os.readlink(_NAMESPACE) == namespace:  # an emulated kernel may only pretend, and the mounts are then everyone's
        raise OSError(errno.ENOSYS, "There are no mount namespaces")
    call("mount", None, b"/", None, _RECURSIVE | _SLAVE, None)  # so that nothing below reaches other processes
    call("mount", os.fsencode(writable), os.fsencode(writable), None, _BIND, None)
    for place, flags in _mounts().items():
        is_needed = place == writable or any(is_within(place, folder) for folder in SYSTEM_FOLDERS)
        if "rw" in flags and not is_needed:
            kept = sum(_KEPT_FLAGS.get(flag, 0) for flag in flags)
            try:
                call("mount", None, os.fsencode(place), None, _REMOUNT | _BIND | _READ_ONLY | kept, None)
            except OSError:
                if os.path.exists(place) and not os.statvfs(place).f_flag & os.ST_RDONLY:
                    raise  # otherwise it is out of reach, or hidden by another mount


def _mounts() -> dict[str, list[str]]:
    def unescaped(place: bytes) -> str:
        return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), place))

    lines = [line.split(b" ") for line in Path("/proc/self/mountinfo").read_bytes().splitlines()]
    return {unescaped(fields[4]): fields[5].decode().split(",") for fields in lines}
