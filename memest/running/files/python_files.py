"""Sends Python's own file functions through the overlay. pathlib, shutil, numpy and logging are built on them."""

from __future__ import annotations

import errno
import glob
import os
import stat
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import BuiltinFunctionType
from typing import Any

from memest.running.files.listing import Listing
from memest.running.files.overlay import Overlay, failure, mode_of, permits_writing, real
from memest.running.stand_ins import Replacement, stand_in

_CHANGING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_READERS = ("stat", "statvfs", "getxattr", "listxattr")
_ATTRIBUTE_SETTERS = ("chmod", "chown", "utime", "chflags", "setxattr", "removexattr")
# Python's audit events for a change, each with the positions of the paths that it changes.
_AUDITED = {"open": (0,), "os.rename": (0, 1), "os.link": (1,), "os.symlink": (1,)} | {
    f"os.{name}": (0,) for name in ("remove", "rmdir", "mkdir", "truncate", *_ATTRIBUTE_SETTERS)
}


def redirect_python_files(overlay: Overlay) -> None:
    files = _Files(overlay)
    stand_in(
        "os",
        {
            **dict.fromkeys(_READERS, files.reading(follow=True)),
            **dict.fromkeys(("lstat", "readlink"), files.reading(follow=False)),
            **dict.fromkeys((*_ATTRIBUTE_SETTERS, "lchmod", "lchown", "lchflags"), files.set_attribute),
            **dict.fromkeys(("mkdir", "mkfifo", "mknod"), files.create),
            **dict.fromkeys(("remove", "unlink"), files.remove),
            **dict.fromkeys(("rename", "replace"), files.rename),
            **{name: getattr(files, name) for name in ("rmdir", "link", "symlink", "truncate", "chdir", "getcwd")},
            "access": files.access,
            "open": files.open_descriptor,
            "listdir": files.listdir,
            "scandir": files.scandir,
        },
    )
    stand_in("io", {"open": files.open})
    # On Windows these are built in, and don't call os.stat.
    tests = [name for name in ("exists", "isfile", "isdir") if isinstance(getattr(os.path, name), BuiltinFunctionType)]
    stand_in(os.path.__name__, dict.fromkeys(tests, files.reading(follow=True)))
    # From Python 3.13, Path.glob goes through a class that holds the original functions.
    globber = vars(glob).get("_StringGlobber", object)
    for name in ("scandir", "lstat"):
        if getattr(globber, name, None) is getattr(real, name):
            setattr(globber, name, getattr(os, name))
    # NamedTemporaryFile holds the original os.unlink as a default argument.
    for method in vars(tempfile._TemporaryFileCloser).values():  # type: ignore[attr-defined]
        if defaults := getattr(method, "__defaults__", None):
            method.__defaults__ = tuple(os.unlink if each is real.unlink else each for each in defaults)
    # Even `id` calls the hook, so it must be quick. It outlives this module's globals as Python exits.
    audited = frozenset(_AUDITED)
    sys.addaudithook(lambda event, args: files.audit(event, args) if event in audited else None)


@contextmanager
def _errors_name(path: Any) -> Iterator[None]:
    """The script's error must show its own path, not the scratch folder's."""
    try:
        yield
    except OSError as error:
        error.filename = path if isinstance(path, int) else os.fspath(path)
        raise


class _Files:
    """Each public method replaces the function of `os` or `io` that it receives as `original`."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._open_folders: dict[int, tuple[os.stat_result, str]] = {}
        self._opening = threading.local()

    def audit(self, event: str, args: tuple[Any, ...]) -> None:
        """Stops a change that no stand-in saw, such as one through io.FileIO."""
        if event == "open" and (not args[2] & _CHANGING or getattr(self._opening, "through_stand_in", False)):
            return
        for path in (args[position] for position in _AUDITED[event] if not isinstance(args[position], int)):
            place = os.path.abspath(os.fsdecode(path))
            if not self._overlay.may_be_changed(place):
                raise PermissionError(
                    errno.EACCES, "memest keeps this file as it is, and can't redirect the call", path
                )

    def open(self, original: Any, file: Any, *args: Any, opener: Any = None, **kwargs: Any) -> Any:
        if isinstance(file, int):
            return original(file, *args, opener=opener, **kwargs)
        if args[6:]:  # the opener, given by position
            args, opener = args[:6], args[-1]

        def open_descriptor(path: Any, flags: int) -> int:
            self._opening.through_stand_in = False
            return int(opener(path, flags) if opener else self.open_descriptor(real.open, path, flags, 0o666))

        self._opening.through_stand_in = True
        try:
            return original(file, *args, opener=open_descriptor, **kwargs)
        finally:
            self._opening.through_stand_in = False

    def open_descriptor(self, original: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None) -> int:
        name = self._name(path, dir_fd)
        follow = not flags & getattr(os, "O_NOFOLLOW", 0)
        with _errors_name(path):
            place = self._overlay.to_read(name, follow)
            if flags & _CHANGING:
                exists = bool(mode_of(self._overlay.resolve(name, follow)[1]))
                if stat.S_ISDIR(mode_of(place)):
                    if not self._overlay.may_be_changed(os.path.abspath(place)):
                        raise failure(errno.EEXIST if flags & os.O_EXCL and flags & os.O_CREAT else errno.EISDIR, path)
                elif exists and flags & os.O_CREAT and flags & os.O_EXCL:
                    raise failure(errno.EEXIST, path)
                elif not exists and not flags & os.O_CREAT:
                    raise failure(errno.ENOENT, path)
                else:
                    place = self._overlay.to_write(name, keep_content=not flags & os.O_TRUNC, follow=follow)
            descriptor: int = original(place, flags, mode)
        if stat.S_ISDIR((status := real.fstat(descriptor)).st_mode):
            self._open_folders[descriptor] = status, self._overlay.resolve(name, follow)[0]
        return descriptor

    def reading(self, follow: bool) -> Replacement:
        def read(original: Any, path: Any, *args: Any, dir_fd: Any = None, **kwargs: Any) -> Any:
            if isinstance(path, int):
                return original(path, *args, **kwargs)
            name = self._name(path, dir_fd)
            try:
                place = self._overlay.to_read(name, follow and kwargs.get("follow_symlinks", True))
                return original(path if place == name and dir_fd is None else place, *args, **kwargs)
            except OSError as error:
                error.filename = os.fspath(path)
                raise

        return read

    def access(self, original: Any, path: Any, mode: int, **kwargs: Any) -> bool:
        if not self.reading(follow=True)(original, path, mode & ~os.W_OK, **kwargs):
            return False
        return not mode & os.W_OK or permits_writing(os.stat(path, dir_fd=kwargs.get("dir_fd")).st_mode)

    def set_attribute(self, original: Any, path: Any, *args: Any, dir_fd: Any = None, **kwargs: Any) -> None:
        """The times, owner and permissions of the user's own files stay as they are, in the view too."""
        if isinstance(path, int):
            original(path, *args, **kwargs)
            return
        follow = kwargs.get("follow_symlinks", not original.__name__.startswith("l"))
        if self._overlay.is_writable(place := self._existing(self._name(path, dir_fd), follow)):
            original(place, *args, **kwargs)

    def create(self, original: Any, path: Any, *args: Any, dir_fd: Any = None, **kwargs: Any) -> None:
        with _errors_name(path):
            original(self._overlay.to_create(self._name(path, dir_fd)), *args, **kwargs)

    def symlink(self, original: Any, src: Any, dst: Any, *args: Any, dir_fd: Any = None, **kwargs: Any) -> None:
        original(src, self._overlay.to_create(self._name(dst, dir_fd), is_link=True), *args, **kwargs)

    def truncate(self, original: Any, path: Any, length: int) -> None:
        if not isinstance(path, int):
            self._existing(self._name(path), follow=True)
            path = self._overlay.to_write(self._name(path), keep_content=length > 0)
        original(path, length)

    def remove(self, original: Any, path: Any, *, dir_fd: Any = None) -> None:
        name = self._name(path, dir_fd)
        if stat.S_ISDIR(mode_of(self._existing(name))):
            raise failure(errno.EISDIR, path)
        self._overlay.delete(name)

    def rmdir(self, original: Any, path: Any, *, dir_fd: Any = None) -> None:
        name = self._name(path, dir_fd)
        self._require_empty_folder(name)
        self._overlay.delete(name)

    def rename(self, original: Any, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
        source, target = self._name(src, src_dir_fd), self._name(dst, dst_dir_fd)
        old, new = self._existing(source), self._overlay.resolve(target, follow=False)[1]
        if old != new and mode_of(new):
            if stat.S_ISDIR(mode_of(old)):
                self._require_empty_folder(target)
            elif stat.S_ISDIR(mode_of(new)):
                raise failure(errno.EISDIR, dst)
        self._overlay.move(source, target)

    def link(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        source, target = self._name(src, kwargs.get("src_dir_fd")), self._name(dst, kwargs.get("dst_dir_fd"))
        self._existing(source)
        if mode_of(self._overlay.resolve(target, follow=False)[1]):
            raise failure(errno.EEXIST, dst)
        self._overlay.move(source, target, keep_source=True)

    def listdir(self, original: Any, path: Any = None) -> Any:
        with self.scandir(real.scandir, path) as entries:
            return [entry.name for entry in entries]

    def scandir(self, original: Any, path: Any = None) -> Any:
        path = os.curdir if path is None else path
        name = self._name(os.curdir, path) if isinstance(path, int) else self._name(path)
        with _errors_name(path):
            place, changes = self._overlay.to_read(name), self._overlay.changes_in(name)
            if place == name and not changes:
                return original(path)
            return Listing("" if isinstance(path, int) else os.fspath(path), name, place, changes, self._overlay)

    def chdir(self, original: Callable[[str], None], path: Any) -> None:
        given = self._name(os.curdir, path) if isinstance(path, int) else self._name(path)
        name, place = self._overlay.resolve(given, follow=True)
        with _errors_name(path):
            original(place)
        self._overlay.working_folder = None if name == place else name

    def getcwd(self, original: Callable[[], str]) -> str:
        return self._overlay.working_folder or original()

    def _name(self, path: Any, dir_fd: int | None = None) -> str:
        name = os.fsdecode(path)
        if dir_fd is None or os.path.isabs(name):
            return name
        with suppress(KeyError):
            status, folder = self._open_folders[dir_fd]
            if os.path.samestat(status, real.fstat(dir_fd)):  # the number may have been closed and used again
                return os.path.join(folder, name)
        return os.path.join(real.readlink(f"/proc/self/fd/{dir_fd}"), name)

    def _existing(self, name: str, follow: bool = False) -> str:
        place = self._overlay.resolve(name, follow)[1]
        if not mode_of(place):
            raise failure(errno.ENOENT, name)
        return place

    def _require_empty_folder(self, name: str) -> None:
        if not stat.S_ISDIR(mode_of(self._existing(name))):
            raise failure(errno.ENOTDIR, name)
        if self.listdir(real.listdir, name):
            raise failure(errno.ENOTEMPTY, name)
