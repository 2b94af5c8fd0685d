"""The protected process. It raises the guard before it loads any of the user's code, and then serves calls."""

from __future__ import annotations

import faulthandler
import os
import pickle
import pkgutil
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any, NamedTuple, NoReturn

from memest.errors import MemestError
from memest.progress import listening
from memest.running.files.overlay import Overlay, active_overlays
from memest.running.guards import raise_guard
from memest.running.janitor import end_process_group
from memest.running.protection import protect, use_scratch
from memest.running.rules import Rules
from memest.running.secrets import secrets_in_variables

CAN_FORK = sys.platform == "linux"  # elsewhere, the libraries that torch loads don't survive a fork


class Start(NamedTuple):
    rules: Rules
    scratch: str
    probe: str
    supervisor: int | None
    search_path: Sequence[str] | None


class Call(NamedTuple):
    function: str  # "module:function"
    arguments: bytes  # unpickling them may import the user's code
    scratch: str | None = None  # of its own, for a call that must leave nothing behind for later ones


class _Answers:
    pipe: IO[bytes]
    process: int  # the one that answers, and not a fork of the user's
    lock = threading.Lock()


def tell(line: str) -> None:
    """Sends a line of progress, from any thread."""
    _send("progress", line)


def finish(result: object) -> NoReturn:
    """Ends a call that has a scratch folder of its own, from any thread. The user's code can't catch that."""
    _answer("result", result)
    os._exit(0)


def keep_files_apart() -> None:
    """From now on, no other process sees what this fork writes or deletes."""
    for overlay in active_overlays:
        overlay.branch_inside()


def serve() -> None:
    # The pipes move aside, so that code which prints or reads can't get at them.
    calls, _Answers.pipe, _Answers.process = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"), os.getpid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    start: Start = pickle.load(calls)
    guard = raise_guard(start.rules.writable, start.probe, start.supervisor)
    overlay = protect(start.rules._replace(checks_connections=guard.checks_connections), start.scratch)
    sys.path[:] = start.search_path or sys.path
    _send("result", guard)
    with suppress(EOFError):
        while True:
            call: Call = pickle.load(calls)
            if call.scratch is None:
                _run(call)
            else:
                _run_apart(call, call.scratch, overlay)
    os._exit(0)


def _run_apart(call: Call, scratch: str, overlay: Overlay) -> None:
    """A fork keeps what has been imported, so a second run starts at once."""
    if CAN_FORK and (run := os.fork()):
        status = os.waitstatus_to_exitcode(os.waitpid(run, 0)[1])
        end_process_group(run)
        _send("ended", status)
        return
    try:
        if CAN_FORK:
            os.setpgid(0, 0)  # so that whatever it starts can be ended with it
        _Answers.process = os.getpid()
        _send("started", os.getpid())
        overlay.branch(scratch)
        use_scratch(overlay)
        _run(call)
    finally:
        os._exit(0)


def _run(call: Call) -> None:
    try:
        with listening(tell):
            _answer("result", pkgutil.resolve_name(call.function)(*pickle.loads(call.arguments)))
    except MemestError as error:
        _answer("refusal", (error, traceback.format_exc()))
    except BaseException as error:
        _answer("failure", (f"{type(error).__name__}: {error}", traceback.format_exc()))


def _answer(kind: str, content: object) -> None:
    if os.getpid() != _Answers.process:
        os._exit(0)
    _send("secrets", secrets_in_variables(os.environ))  # the code may have loaded some, as from a .env file
    _send(kind, content)


def _send(kind: str, content: Any) -> None:
    message = pickle.dumps((kind, pickle.dumps(content)))
    try:
        with _Answers.lock:
            _Answers.pipe.write(message)
            _Answers.pipe.flush()
    except OSError:  # memest is gone
        end_process_group(os.getpid())
        os._exit(1)
