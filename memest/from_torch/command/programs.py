"""Starts the user's code as Python would."""

from __future__ import annotations

import builtins
import linecache
import os
import pickle
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from memest.from_torch.command.messages import File, Function
from memest.from_torch.loops.rewriting import WATCHER, compile_watched


def start(program: File | Function, watcher: object) -> None:
    setattr(builtins, WATCHER, watcher)
    main = sys.modules["__main__"] = ModuleType("__main__")
    if isinstance(program, Function):
        sys.path[:], sys.argv[:] = program.search_path, [""]
        for path, source in program.sources.items():
            linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
        pickle.loads(program.pickled)(**program.keywords)
        return
    path = os.path.abspath(program.path)
    sys.argv[:] = [program.path, *program.args]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    vars(main).update({WATCHER: watcher}, __file__=path, __cached__=None, __builtins__=builtins)
    main.__loader__ = SourceFileLoader("__main__", path)
    exec(compile_watched(Path(path).read_bytes(), path), vars(main))
