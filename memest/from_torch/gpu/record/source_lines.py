"""Finds the line of the user's code that is running."""

from __future__ import annotations

import linecache
import os
import sys
import sysconfig
from functools import cache
from types import FrameType

import memest

_PACKAGE = os.path.dirname(memest.__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
PLUMBING_PACKAGES = {"torch"}  # no line of these is ever shown; an adapter may add its library
NO_PLACE = "PyTorch's own code"
_PLUMBING, _LIBRARY, _USER = range(3)


@cache
def _classify(path: str) -> tuple[int, str]:
    """Whose file it is, and the name to show for it."""
    if path.startswith((_PACKAGE, "<frozen", "<string>")):
        return _PLUMBING, path
    for folder in _INSTALLED:
        if folder in path:
            inside = path.rpartition(folder)[2]
            return _PLUMBING if inside.partition(os.sep)[0] in PLUMBING_PACKAGES else _LIBRARY, inside
    return _PLUMBING if path.startswith(_STANDARD_LIBRARY) else _USER, os.path.basename(path)


def is_user_file(path: str) -> bool:
    """Whether the file is outside the standard library, the installed packages and memest."""
    return _classify(path)[0] == _USER


def running_line(thread: int | None = None) -> str:
    """The innermost line of the user's on this thread or another. It is empty if there is none."""
    frame = sys._getframe() if thread is None else sys._current_frames().get(thread)
    while frame and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


class SourceLines:
    """Looks only at the frames inside `outermost`, since those outside it merely called memest."""

    def __init__(self) -> None:
        self.outermost: FrameType | None = None
        self._paths: dict[str, str] = {}  # maps each line that has been named to the path of its file

    def code(self) -> dict[str, str]:
        """The text of each line that has been named."""
        numbered = ((line, path, line.rpartition(":")[2]) for line, path in self._paths.items())
        return {
            line: linecache.getline(path, int(number)).strip() for line, path, number in numbered if number.isdigit()
        }

    def user_line(self) -> str:
        """The innermost line of the user's. For a model that comes whole from a library, the library's line."""
        user, library = self._innermost()
        return user or library

    def place(self) -> str:
        """The user's line, with the library's line where that is the one that runs."""
        user, library = self._innermost()
        return f"{library} (from {user})" if user and library else user or library or NO_PLACE

    def is_called_by_user(self) -> bool:
        """Whether the user's code called PyTorch itself, and not through a library."""
        user, library = self._innermost()
        return bool(user) and not library

    def _innermost(self) -> tuple[str, str]:
        frame: FrameType | None = sys._getframe(2)
        library = ""
        while frame:
            owner, name = _classify(frame.f_code.co_filename)
            if owner == _USER or (owner == _LIBRARY and not library):
                line = f"{name}:{frame.f_lineno}"
                self._paths[line] = frame.f_code.co_filename
                if owner == _USER:
                    return line, library
                library = line
            frame = None if frame is self.outermost else frame.f_back
        return "", library


def shown_name(path: str) -> str:
    """The short name of a file of the user's or of a library. It is empty for PyTorch, memest and Python itself."""
    owner, name = _classify(path)
    return "" if owner == _PLUMBING else name
