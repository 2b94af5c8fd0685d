"""What os.scandir returns for a folder that the script has changed."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from memest.running.files.overlay import Overlay, mode_of, real


class Listing:
    def __init__(self, as_given: Any, name: str, place: str, changes: dict[str, str], overlay: Overlay) -> None:
        names = [each for each in real.listdir(place) if each not in changes]
        names += [each for each, changed in changes.items() if mode_of(changed)]
        spell: Callable[[str], Any] = os.fsencode if isinstance(as_given, bytes) else str
        self._entries = (
            _Entry(spell(each), os.path.join(as_given, spell(each)), os.path.join(name, each), overlay)
            for each in names
        )

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries.close()


@dataclass(frozen=True)
class _Entry:
    name: Any
    path: Any
    _name_in_view: str
    _overlay: Overlay

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> Any:
        return real.lstat(self._place(follow_symlinks))

    def inode(self) -> int:
        return int(self.stat(follow_symlinks=False).st_ino)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISDIR(mode_of(self._place(follow_symlinks)))

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISREG(mode_of(self._place(follow_symlinks)))

    def is_symlink(self) -> bool:
        return stat.S_ISLNK(mode_of(self._place(follow=False)))

    def is_junction(self) -> bool:
        return False

    def _place(self, follow: bool) -> str:
        return self._overlay.resolve(self._name_in_view, follow)[1]
