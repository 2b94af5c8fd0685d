"""Sends the libraries that open files in C, C++ or Rust through the overlay."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from typing import Any

from memest.running.files.overlay import Overlay, mode_of, real
from memest.running.stand_ins import Replacement, stand_in

# Opening a data set with numpy.memmap's default mode must not copy it.
_LARGEST_COPY = 256 * 2**20
NATIVE_READ = "memest.read"  # an audit event, since Python raises "open" only for its own files


def redirect_native_files(overlay: Overlay) -> None:
    def place_for(path: str, mode: str) -> str:
        if mode.startswith("r") and "+" not in mode:
            sys.audit(NATIVE_READ, path)
            return overlay.to_read(path)
        return overlay.to_write(path, keep_content=not mode.startswith("w"))

    def path_at(position: int, keyword: str, mode: str | Callable[..., str]) -> Replacement:
        """Replaces one argument. `mode` is as for `open`, or a function of the call's arguments that gives it."""

        def call(original: Any, *args: Any, **kwargs: Any) -> Any:
            path = args[position] if position < len(args) else kwargs.get(keyword)
            if isinstance(path, str | bytes | os.PathLike):
                place = place_for(os.fsdecode(path), mode if isinstance(mode, str) else mode(*args, **kwargs))
                if position < len(args):
                    args = (*args[:position], place, *args[position + 1 :])
                else:
                    kwargs[keyword] = place
            return original(*args, **kwargs)

        return call

    def mode_at(position: int, default: str = "r") -> Callable[..., str]:
        return lambda *args, **kwargs: str(args[position] if position < len(args) else kwargs.get("mode", default))

    def if_shared(filename: Any = None, shared: bool = False, *args: Any, **kwargs: Any) -> str:
        return "a" if shared else "r"

    def memmap(original: Any, cls: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs |= zip(("dtype", "mode", "offset", "shape", "order"), args, strict=False)
        if kwargs.get("mode", "r+") in ("r+", "readwrite") and isinstance(filename, str | os.PathLike):
            place = overlay.resolve(os.fspath(filename), follow=True)[1]
            if mode_of(place) and not overlay.is_writable(place) and real.stat(place).st_size > _LARGEST_COPY:
                kwargs["mode"] = "c"  # changes stay in memory
        return original(cls, filename, **kwargs)

    def duckdb(original: Any, database: Any = ":memory:", read_only: bool = False, *args: Any, **kwargs: Any) -> Any:
        """DuckDB opens a file for writing by default. The user's may be too large to copy, so it is read-only."""
        if re.match(r"$|:|\w\w+:", name := os.fsdecode(database)):  # in memory, or on a server
            return original(database, read_only, *args, **kwargs)
        place = overlay.resolve(name, follow=True)[1]
        is_users = bool(mode_of(place)) and not overlay.is_writable(place)
        return original(place_for(name, "r" if is_users else "a"), read_only or is_users, *args, **kwargs)

    libraries: dict[str, dict[str, Replacement]] = {
        "torch": {
            "_C.PyTorchFileWriter.__init__": path_at(1, "", "w"),
            "_C.PyTorchFileReader.__init__": path_at(1, "", "r"),
            "_C.ScriptModule.save": path_at(1, "filename", "w"),
            "_C.ScriptFunction.save": path_at(1, "filename", "w"),
            "_C.import_ir_module": path_at(1, "", "r"),
            "_C._autograd._ProfilerResult.save": path_at(1, "", "w"),
            "from_file": path_at(0, "filename", if_shared),
            "UntypedStorage.from_file": path_at(0, "filename", if_shared),
        },
        "safetensors": {"serialize_file": path_at(1, "filename", "w"), "safe_open": path_at(0, "filename", "r")},
        "tokenizers": {"Tokenizer.save": path_at(1, "path", "w"), "Tokenizer.from_file": path_at(0, "path", "r")},
        "torchvision.io.image": {"write_file": path_at(0, "filename", "w"), "read_file": path_at(0, "path", "r")},
        "numpy": {"memmap.__new__": memmap},
        "duckdb": {"connect": duckdb},
        "h5py": {"File.__init__": path_at(1, "name", mode_at(2))},
        "soundfile": {"SoundFile.__init__": path_at(1, "file", mode_at(2))},
        "cv2": {
            "imwrite": path_at(0, "filename", "w"),
            "VideoWriter": path_at(0, "filename", "w"),
            "imread": path_at(0, "filename", "r"),
        },
        "pyarrow": {"memory_map": path_at(0, "path", mode_at(1)), "OSFile": path_at(0, "path", mode_at(1))},
        "pyarrow.parquet": {
            "ParquetWriter.__init__": path_at(1, "where", "w"),
            "read_table": path_at(0, "source", "r"),
        },
    }
    for library, replacements in libraries.items():
        stand_in(library, replacements)
