"""Runs a function in a fresh interpreter, which never outlives the call.

As a script this file is the child. It imports nothing but the standard library until it has the parent's sys.path.
"""

from __future__ import annotations

import os
import pickle
import pkgutil
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any


def run_in_child(
    function: str, arguments: tuple[Any, ...], environment: Mapping[str, str], progress: Callable[[str], None]
) -> Any:
    """Calls "module:function" with the arguments and then `progress`. Raises its MemestError, or a MeasureError."""
    from memest.errors import MeasureError

    order = pickle.dumps((sys.path, function, pickle.dumps(arguments)))
    with tempfile.TemporaryDirectory(prefix="memest-") as folder, open(Path(folder, "log"), "w+b") as log:
        child = subprocess.Popen(
            [sys.executable, "-P", "-X", "faulthandler", __file__, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env={**environment, "TMPDIR": folder},
            start_new_session=True,  # so that whatever it starts can be ended with it
        )
        try:
            kind, content = _converse(child, order, progress)
        finally:
            _kill(child.pid)
            with suppress(BrokenPipeError):
                child.communicate()
        if kind == "result":
            return content
        if kind == "error":
            raise content
        log.seek(0)
        raise MeasureError(_obituary(child.returncode, log.read().decode(errors="replace")))


def _converse(child: subprocess.Popen[bytes], order: bytes, progress: Callable[[str], None]) -> tuple[str, Any]:
    assert child.stdin and child.stdout
    with suppress(BrokenPipeError):
        child.stdin.write(order)
        child.stdin.flush()
    while True:
        try:
            kind, content = pickle.load(child.stdout)
        except (EOFError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                child.wait(5)  # for its own exit status, not ours
            return "died", None
        if kind != "progress":
            return kind, content
        progress(content)


def _kill(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)


def _obituary(status: int, log: str) -> str:
    if status >= 0:
        last = log.strip().rpartition("\n")[2][:300] or "no message"
        return f"The process that measures ended with status {status}: {last}"
    cause = f"The process that measures was ended by signal {-status} ({signal.strsignal(-status)})."
    if -status == signal.SIGKILL:
        return f"{cause} The host may be out of memory: free some, or try a smaller model."
    where = next((line.strip() for line in log.partition("Current thread")[2].splitlines() if "File" in line), "")
    return f"{cause} {where and f'It was at {where}. '}Check that a small model runs on this GPU."


def _serve(folder: str) -> None:
    # The pipes move aside, so that code which prints or reads can't get at them.
    orders, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.path[:], function, arguments = pickle.load(orders)
    threading.Thread(target=_end_with_parent, args=(orders, folder), daemon=True).start()

    from memest.errors import MeasureError, MemestError

    def send(kind: str, content: object) -> None:
        answers.write(pickle.dumps((kind, content)))
        answers.flush()

    try:
        send("result", pkgutil.resolve_name(function)(*pickle.loads(arguments), lambda line: send("progress", line)))
    except Exception as error:
        known = isinstance(error, MemestError)
        raised = error if known else MeasureError(f"The real pass failed with {type(error).__name__}: {error}")
        raised.add_note(f"In the child process:\n{traceback.format_exc()}")
        send("error", raised)


def _end_with_parent(orders: IO[bytes], folder: str) -> None:
    """The pipe closes however the parent dies."""
    os.read(orders.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    _kill(os.getpid())


if __name__ == "__main__":
    _serve(sys.argv[1])
