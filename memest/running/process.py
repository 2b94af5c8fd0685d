"""The one way to run the user's code: a child process that is protected from its first import to its exit."""

from __future__ import annotations

import io
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from shutil import rmtree
from typing import IO, Any, Self

from memest.errors import MemestError, ModelError
from memest.notes import Note, Placeholder, Setting, Text
from memest.options import Options
from memest.progress import report_progress
from memest.running import janitor
from memest.running.attempts import Attempts, attempts_in
from memest.running.child import CAN_FORK, Call, Start
from memest.running.files.downloads import download_caches, keep_downloads
from memest.running.files.overlay import Overlay
from memest.running.guards import Guard
from memest.running.guards.supervisor import Supervisor
from memest.running.output import Output
from memest.running.protection import IMPORT_MEMEST
from memest.running.rules import Rules
from memest.running.secrets import masked, secrets_in_variables

_SERVE = f"{IMPORT_MEMEST}; from memest.running.child import serve; serve()"
_SAFE_TO_IMPORT = frozenset((*sys.stdlib_module_names, "memest", "numpy", "ml_dtypes"))
_POLL_SECONDS = 0.05


class ProtectedProcess:
    """Calls functions in the child, one at a time, until it is closed or dropped. Nothing of it outlives that."""

    def __init__(
        self,
        name: str,
        options: Options,
        environment: Mapping[str, str] = os.environ,
        search_path: Sequence[str] | None = None,
        error: type[MemestError] = ModelError,
        shows_output: bool = False,
    ) -> None:
        """`name` is the subject of messages, and `error` their type. `search_path` replaces Python's own `sys.path`."""
        self._name, self._error, self._shows_output = name, error, shows_output
        self.secrets, self.attempts = secrets_in_variables(environment), Attempts()
        self._resources = resources = ExitStack()
        self.close = weakref.finalize(self, _close, resources, os.getpid())
        try:
            self.guard = self._start(options, environment, search_path)
            if not (self.guard.name or options.allow_unguarded):
                raise error(_no_guard(name))
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def is_alive(self) -> bool:
        return self.close.alive and self._child.poll() is None

    def call(self, function: str, *arguments: object) -> Any:
        """Returns the result of "module:function", or raises its MemestError. Later calls see what it has done."""
        return self._converse(Call(function, pickle.dumps(arguments)), patience=None)

    def call_apart(self, function: str, *arguments: object, patience: float | None = None) -> Any:
        """Like `call`, but later calls don't see what it did. It fails after `patience` seconds without progress."""
        self._output.forget()
        scratch, refused_before = self._new_scratch(), len(self._refused)
        try:
            return self._converse(Call(function, pickle.dumps(arguments), scratch), patience)
        finally:
            rmtree(scratch, ignore_errors=True)
            del self._refused[refused_before:]
            if not CAN_FORK:
                self.close()

    def masked(self, text: Text) -> Text:
        return masked(text, self.secrets)

    def _start(self, options: Options, environment: Mapping[str, str], search_path: Sequence[str] | None) -> Guard:
        resources, folder = self._resources, os.path.realpath(tempfile.mkdtemp(prefix="memest-"))
        self._groups: list[int] = []
        self._janitor = resources.enter_context(
            _python("-I", "-S", janitor.__file__, folder, stdout=subprocess.DEVNULL)
        )
        resources.callback(self._janitor.kill)
        resources.callback(janitor.clean_up, (), folder)
        self._rules = rules = Rules(os.path.join(folder, "w"), download_caches(environment), options.allow_hosts)
        os.makedirs(rules.inbox)
        os.makedirs(rules.judged_threads)
        Path(probe := os.path.join(folder, "probe")).touch()
        self._numbers = count()
        self._scratch, self._output = self._new_scratch(), Output(Path(rules.writable, "output"))
        self._refused: list[str] = []
        self.last_output = ""

        ours, theirs = socket.socketpair()
        supervisor = theirs.fileno() if sys.platform == "linux" else None
        with theirs, self._output.path.open("ab") as output:
            self._child = _python(
                *("-P", "-u", "-c", _SERVE),
                stdout=subprocess.PIPE,
                stderr=output,
                # A set of strings has one order in every run, and a plot's window would wait.
                env={"PYTHONHASHSEED": "0", **environment, "MPLBACKEND": "agg"},
                pass_fds=() if supervisor is None else (supervisor,),
            )
        resources.callback(_end, self._child, self._groups)
        self._watch_groups(self._child.pid)
        if supervisor is None:
            ours.close()
        else:
            stop, stopper = os.pipe()
            resources.callback(os.close, stopper)
            serve = Supervisor(self._child.pid, rules, self._refused).serve
            threading.Thread(target=serve, args=(ours, stop), daemon=True).start()
        self._answers: queue.SimpleQueue[tuple[str, bytes]] = queue.SimpleQueue()
        threading.Thread(target=_read, args=(self._child.stdout, self._answers), daemon=True).start()
        self._write(Start(rules, self._scratch, probe, supervisor, search_path))
        kind, guard = self._next_answer(patience=None)
        if kind != "result":
            raise self._error(self._cause_of_death(self._child.wait()))
        return guard  # type: ignore[no-any-return]

    def _new_scratch(self) -> str:
        """Its name is short, because the path of a Unix socket is limited to about 100 bytes."""
        os.makedirs(Overlay(scratch := os.path.join(self._rules.writable, str(next(self._numbers)))).temporary)
        return scratch

    def _watch_groups(self, *groups: int) -> None:
        self._groups[:] = groups
        assert self._janitor.stdin
        self._janitor.stdin.write(f"{' '.join(map(str, groups))}\n".encode())
        self._janitor.stdin.flush()

    def _write(self, message: Start | Call) -> None:
        assert self._child.stdin
        with suppress(OSError):  # the answer then says how the child ended
            self._child.stdin.write(pickle.dumps(message))
            self._child.stdin.flush()

    def _converse(self, call: Call, patience: float | None) -> Any:
        try:
            self._write(call)
            kind, content = self._next_answer(patience)
            if call.scratch and kind != "ended":
                self._next_answer(patience)  # by then, all that it started has ended too
                self._watch_groups(self._child.pid)
            overlay = Overlay(call.scratch or self._scratch)
            self.attempts = attempts_in(overlay, self._rules.caches, self._refused, bool(self.guard.name))
            self.last_output = self._quoted_output()
            if kind == "ended":
                raise self._error(self._cause_of_death(self._child.wait() if content is None else content))
        except BaseException:
            self.close()
            raise
        if kind == "result":
            return content
        problem, trace = content
        error = problem if kind == "refusal" else self._error(f"{self._name} failed with {problem}")
        text = Note("{} {}", error.text, self.attempts.cure) if self.attempts.cure else error.text
        raise type(error)(self.masked(text)) from _InTheChild(self.masked(trace))

    def _next_answer(self, patience: float | None) -> tuple[str, Any]:
        heard_at = time.monotonic()
        while patience is None or time.monotonic() - heard_at < patience:
            keep_downloads(self._rules.caches, self._rules.inbox)
            try:
                kind, pickled = self._answers.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if self._child.poll() is not None:  # its workers hold the pipe open
                    _end(self._child, self._groups)
                continue
            finally:
                if self._shows_output:
                    print(self.masked(self._output.take_lines()), end="", file=sys.stderr)
            heard_at, content = time.monotonic(), _Unpickler(io.BytesIO(pickled)).load()
            if kind == "progress":
                report_progress(content)
            elif kind == "started":
                self._watch_groups(self._child.pid, content)
            elif kind == "secrets":
                self.secrets |= content
            else:
                return kind, content
        hangs = "{} seems to hang: one call into compiled code has not returned for {} s. {} waits longer.{}"
        longer = Setting("timeout", Placeholder("SECONDS"))
        raise self._error(Note(hangs, self._name, patience, longer, self._quoted_output()))

    def _cause_of_death(self, status: int) -> str:
        if status >= 0:
            return f"{self._name} ended its process abruptly, with status {status}.{self._quoted_output()}"
        hint = " The host may be out of memory." if -status == signal.SIGKILL else ""
        return f"{self._name} was ended by signal {-status} ({signal.strsignal(-status)}).{hint}{self._quoted_output()}"

    def _quoted_output(self) -> str:
        lines = str(self.masked(self._output.last_lines())).splitlines()
        return "".join(("\nIts last output was:", *(f"\n  {line[:500]}" for line in lines))) if lines else ""


class _InTheChild(Exception):
    """The traceback of an error, as its cause."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] not in _SAFE_TO_IMPORT:  # importing it here would run the user's code unprotected
            raise pickle.UnpicklingError(f"The protected process answered with a {module}.{name}.")
        return super().find_class(module, name)


def _no_guard(name: str) -> Note:
    return Note(
        "{} was not run, because this system gives memest no way to keep native libraries from changing your files. "
        "{} runs it all the same: writes from Python and from the common libraries still go to a temporary folder.",
        name,
        Setting("allow_unguarded", True),
    )


def _python(*arguments: str, **settings: Any) -> subprocess.Popen[bytes]:
    """In a session of its own, Ctrl-C doesn't reach it, and whatever it starts can be ended with it."""
    return subprocess.Popen([sys.executable, *arguments], stdin=subprocess.PIPE, start_new_session=True, **settings)


def _read(pipe: IO[bytes], answers: queue.SimpleQueue[tuple[str, bytes]]) -> None:
    with pipe, suppress(EOFError, pickle.UnpicklingError, OSError):
        while True:
            answers.put(pickle.load(pipe))
    answers.put(("ended", pickle.dumps(None)))


def _end(child: subprocess.Popen[bytes], groups: list[int]) -> None:
    for pid in groups:
        janitor.end_process_group(pid)
    child.kill()  # in case Windows has no taskkill
    child.wait()
    with suppress(OSError):
        assert child.stdin
        child.stdin.close()


def _close(resources: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # a fork of the caller's has the same objects
        resources.close()
