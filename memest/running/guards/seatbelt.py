"""The guard of macOS, which `sandbox-exec` uses too."""

from __future__ import annotations

import ctypes
import errno
import json

_PROFILE = '(version 1) (allow default) (deny file-write*) (allow file-write* (subpath {}) (subpath "/dev"))'


def restrict(writable: str) -> None:
    profile, message = _PROFILE.format(json.dumps(writable, ensure_ascii=False)), ctypes.c_char_p()
    if ctypes.CDLL(None).sandbox_init(profile.encode(), ctypes.c_uint64(0), ctypes.byref(message)):
        raise OSError(errno.EPERM, message.value)
