"""Opens SQLite databases through the overlay. A large one is read in place, and copied only when it is written."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Callable
from functools import cache, partialmethod
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from memest.running.files.overlay import Overlay, is_large, mode_of, permits_writing, real
from memest.running.stand_ins import stand_in

_PARAMETERS = ("timeout", "detect_types", "isolation_level", "check_same_thread", "factory", "cached_statements", "uri")
_LEAVES_NO_STATE = re.compile(r"\s*(select|with|values|explain|begin|commit|end|rollback)\b", re.IGNORECASE)
_SETS_JOURNAL_MODE = re.compile(r"\s*pragma\s+(main\.)?journal_mode\s*[=(]\W*(\w+)\W*", re.IGNORECASE)
_WITHOUT_LOCKS = "win32-none" if sys.platform == "win32" else "unix-none"
_SET_UP = ("create_function", "create_aggregate", "create_window_function", "create_collation", "set_trace_callback")


def redirect_sqlite(overlay: Overlay) -> None:
    def connect(original: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
        path, query, kwargs = os.fsdecode(database), {}, kwargs | dict(zip(_PARAMETERS, args))
        if path.startswith("file:") and kwargs.get("uri"):
            path, query = unquote(urlsplit(path).path), dict(parse_qsl(urlsplit(path).query))
        if path in ("", ":memory:") or query.get("mode") == "memory":
            return original(database, **kwargs)
        kwargs["uri"], file = True, _Database(overlay, path, query)
        if not (in_place := file.in_place()):
            return original(file.copied(), **kwargs)
        factory = _copying_on_write(kwargs.pop("factory", sys.modules["sqlite3"].Connection))
        connection = original(in_place, factory=factory, **kwargs)
        if in_place.endswith(_WITHOUT_LOCKS):
            connection.execute("pragma locking_mode = exclusive")  # then it builds the index in memory
        connection.switch = _Switch(file, kwargs)
        return connection

    stand_in("sqlite3", {"connect": connect})


class _Database:
    def __init__(self, overlay: Overlay, path: str, query: dict[str, str]) -> None:
        self._overlay, self._name, self._query = overlay, overlay.resolve(path, follow=True)[0], query
        self.is_read_only = query.get("mode") == "ro"

    def has_copy(self) -> bool:
        return self._overlay.is_writable(self._place())

    def in_place(self) -> str | None:
        """The URI that reads the user's file and changes nothing beside it, if the file is better not copied."""
        mode = mode_of(place := self._place())
        is_kept = is_large(place) or (mode and not permits_writing(mode))
        if self.has_copy() or not is_kept or _has_content(f"{place}-journal"):
            return None
        if _has_content(f"{place}-wal"):  # the newest rows are there, and the -shm file is their index
            index = {"readonly_shm": "1"} if mode_of(f"{place}-shm") else {"vfs": _WITHOUT_LOCKS}
            return self._uri(place, mode="ro", **index)
        with real.open_file(place, "rb") as file:
            is_in_wal_mode = file.read(20)[18:19] == b"\2"
        # In WAL mode, even a reader creates the -wal and -shm files unless the database is immutable.
        return self._uri(place, mode="ro", immutable=str(int(is_in_wal_mode)))

    def copied(self) -> str:
        place = self._place()
        if not mode_of(place) and self._query.get("mode") in ("ro", "rw"):
            return self._uri(place)  # SQLite says that it is missing
        copy = self._overlay.to_write(self._name, keep_content=True)
        for suffix in ("-wal", "-journal") if copy != place else ():
            if _has_content(place + suffix):
                with real.open_file(place + suffix, "rb") as source, real.open_file(copy + suffix, "wb") as target:
                    shutil.copyfileobj(source, target)
        return self._uri(copy)

    def _place(self) -> str:
        return self._overlay.resolve(self._name, follow=True)[1]

    def _uri(self, place: str, **forced: str) -> str:
        return f"file:{quote(place)}?{urlencode(self._query | forced)}"


def _has_content(place: str) -> bool:
    return bool(mode_of(place) and real.stat(place).st_size)


class _Switch:
    """Moves an open connection from the user's file to a copy, and repeats there what was done to set it up."""

    def __init__(self, file: _Database, settings: dict[str, Any]) -> None:
        self._file, self._settings = file, settings
        self.set_up: list[Callable[[], object]] = []

    def run(self, cursor: Any, method: str, sql: str, *args: Any) -> Any:
        connection, sqlite3 = cursor.connection, sys.modules["sqlite3"]
        execute, was_in_transaction = getattr(sqlite3.Cursor, method), connection.in_transaction
        if method == "executemany":
            args = (list(args[0]),)  # a generator would not survive the first try
        if not self._file.has_copy():  # another connection may have made one
            mode = _SETS_JOURNAL_MODE.fullmatch(sql)
            try:
                execute(cursor, f"select lower('{mode[2]}') as journal_mode" if mode else sql, *args)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_READONLY or self._file.is_read_only:
                    raise
            else:
                if not _LEAVES_NO_STATE.match(sql):
                    self.set_up.append(lambda: execute(connection.cursor(), sql, *args))
                return cursor
        self._move(connection, was_in_transaction)
        return execute(cursor, sql, *args)

    def _move(self, connection: Any, was_in_transaction: bool) -> None:
        kept = {name: getattr(connection, name) for name in ("row_factory", "text_factory", "isolation_level")}
        connection.switch = None
        sys.modules["sqlite3"].Connection.__init__(connection, self._file.copied(), **self._settings)
        for name, value in kept.items():
            setattr(connection, name, value)
        for call in self.set_up:
            call()
        if was_in_transaction and not connection.in_transaction:
            connection.execute("begin")


@cache
def _copying_on_write(base: Any) -> type:
    sqlite3, executors = sys.modules["sqlite3"], ("execute", "executemany", "executescript")

    def on_cursor(self: Any, method: str, *args: Any) -> Any:
        switch = self.connection.switch
        return switch.run(self, method, *args) if switch else getattr(sqlite3.Cursor, method)(self, *args)

    def on_connection(self: Any, method: str, *args: Any) -> Any:
        return getattr(self.cursor(), method)(*args)

    def set_up(self: Any, method: str, *args: Any, **kwargs: Any) -> None:
        getattr(base, method)(self, *args, **kwargs)
        if self.switch:
            self.switch.set_up.append(lambda: getattr(base, method)(self, *args, **kwargs))

    cursor = type("Cursor", (sqlite3.Cursor,), {name: partialmethod(on_cursor, name) for name in executors})
    methods = {
        "switch": None,
        "cursor": lambda self, factory=cursor: base.cursor(self, factory),
        **{name: partialmethod(on_connection, name) for name in executors},
        **{name: partialmethod(set_up, name) for name in _SET_UP},
    }
    return type(base.__name__, (base,), methods)
