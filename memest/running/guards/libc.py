"""Linux's calls that Python doesn't offer."""

from __future__ import annotations

import ctypes
import os

# The GPU's driver and shared memory need /dev, and naming a thread needs /proc.
SYSTEM_FOLDERS = ("/dev", "/proc")
_NO_NEW_PRIVILEGES = 38


def call(function: str, *args: int | bytes | None) -> int:
    result = getattr(ctypes.CDLL(None, use_errno=True), function)(
        *(ctypes.c_long(each) if isinstance(each, int) else each for each in args)
    )
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)


def give_up_new_privileges() -> None:
    """A process without privileges must do so before it may restrict itself."""
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
