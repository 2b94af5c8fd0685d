"""The guard of Windows. A process of low integrity can write only to folders that are labelled as low too."""

from __future__ import annotations

import ctypes
import errno
import subprocess
from typing import Any

_THIS_PROCESS = -1
_QUERY_AND_ADJUST = 0x8 | 0x80
_TOKEN_INTEGRITY_LEVEL = 25
_GROUP_INTEGRITY = 0x20
_LOW = "S-1-16-4096"


class _Label(ctypes.Structure):
    _fields_ = (("sid", ctypes.c_void_p), ("attributes", ctypes.c_uint32))


def restrict(writable: str) -> None:
    subprocess.run(["icacls", writable, "/setintegritylevel", "(OI)(CI)low", "/t"], capture_output=True)
    api: Any = ctypes.WinDLL("advapi32")  # type: ignore[attr-defined]
    token, sid = ctypes.c_void_p(), ctypes.c_void_p()
    is_done = (
        api.OpenProcessToken(ctypes.c_void_p(_THIS_PROCESS), _QUERY_AND_ADJUST, ctypes.byref(token))
        and api.ConvertStringSidToSidW(_LOW, ctypes.byref(sid))
        and api.SetTokenInformation(
            token,
            _TOKEN_INTEGRITY_LEVEL,
            ctypes.byref(_Label(sid, _GROUP_INTEGRITY)),
            ctypes.sizeof(_Label) + api.GetLengthSid(sid),
        )
    )
    if not is_done:
        raise OSError(errno.EPERM, "The integrity of the process can't be lowered")
