"""Opens LMDB databases through the overlay. A large one is read in place, and copied only when it is written."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any, Self

from memest.running.files.overlay import Overlay, is_large, mode_of
from memest.running.stand_ins import stand_in

_PARAMETERS = ("map_size", "subdir", "readonly", "metasync", "sync", "map_async", "mode", "create", "readahead")


def redirect_lmdb(overlay: Overlay) -> None:
    def open_environment(original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        path, kwargs = os.fsdecode(path), kwargs | dict(zip(_PARAMETERS, args))
        is_read_only = kwargs.get("readonly", False)
        if kwargs.pop("subdir", True):
            if not is_read_only and kwargs.get("create", True) and not os.path.exists(path):
                os.mkdir(path)
            path = os.path.join(path, "data.mdb")
        name, place = overlay.resolve(path, follow=True)

        def to_write() -> Any:
            return original(overlay.to_write(name, keep_content=True), subdir=False, **kwargs)

        if not is_read_only and (overlay.is_writable(place) or not is_large(place)):
            return to_write()
        # Even a reader writes to the lock file.
        has_lock = overlay.is_writable(place) and mode_of(place) and kwargs.get("lock", True)
        reader = original(place, subdir=False, **kwargs | {"readonly": True, "lock": bool(has_lock), "writemap": False})
        return reader if is_read_only else _CopyingOnWrite(reader, to_write)

    stand_in("lmdb", {"open": open_environment})  # Environment is the same class


class _CopyingOnWrite:
    """Most code that only reads a data set opens it for writing all the same."""

    def __init__(self, reader: Any, to_write: Callable[[], Any]) -> None:
        self._environment = self._reader = reader
        self._to_write = to_write
        self._named: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._writer() if name == "set_mapsize" else self._environment, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._reader.close()
        self._environment.close()

    def begin(self, db: Any = None, parent: Any = None, write: bool = False, buffers: bool = False) -> Any:
        environment = self._writer() if write else self._environment
        for handle, args, kwargs in self._named if environment is not self._reader else ():
            if db is handle:
                db = environment.open_db(*args, **kwargs)
        return environment.begin(db, parent, write, buffers)

    def open_db(self, *args: Any, **kwargs: Any) -> Any:
        lmdb = sys.modules["lmdb"]
        try:
            handle = self._environment.open_db(*args, **kwargs)
        except (lmdb.ReadonlyError, lmdb.NotFoundError):
            return self._writer().open_db(*args, **kwargs)
        self._named.append((handle, args, kwargs))
        return handle

    def _writer(self) -> Any:
        if self._environment is self._reader:
            self._environment = self._to_write()
        return self._environment
