"""Starts the child process that runs a script, and makes sure that nothing of it outlives the call."""

from __future__ import annotations

import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import memest
from memest.errors import ModelError
from memest.from_torch.command.messages import Order, Outcome
from memest.from_torch.command.server import CAN_FORK, end_process_group
from memest.progress import report_progress

_START = (
    "import sys; sys.path.insert(0, sys.argv[1]); import memest; del sys.path[0]; "
    "from memest.from_torch.command.server import Server; Server(sys.argv[2]).serve()"
)
_SILENT_SECONDS = 120  # a run reports each second, unless it is stuck in compiled code that holds the interpreter
_OUTPUT_LINES = 12


class ScriptProcess:
    """Serves orders for one GPU and one set of options, until it is closed or dropped."""

    def __init__(self, name: str, environment: Mapping[str, str]) -> None:
        self._name = name
        self._folder = Path(tempfile.mkdtemp(prefix="memest-"))
        self._log = self._folder / "log"
        with self._log.open("ab") as log:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _START, str(Path(memest.__file__).parent.parent), str(self._folder)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**environment, "TMPDIR": str(self._folder), "MPLBACKEND": "agg"},  # a plot's window would wait
                start_new_session=True,
            )
        self._runs: list[int] = []
        self._answers: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self.close = weakref.finalize(self, _end, self._child, self._runs, self._folder)
        threading.Thread(target=_read, args=(self._child.stdout, self._answers), daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self.close.alive and self._child.poll() is None

    def run(self, order: Order) -> Outcome:
        scratch = tempfile.mkdtemp(dir=self._folder)
        try:
            os.truncate(self._log, 0)
            outcome = self._converse(replace(order, scratch=scratch))
            outcome.output = self._output()
        except BaseException:
            self.close()
            raise
        shutil.rmtree(scratch, ignore_errors=True)
        if not CAN_FORK:
            self.close()
        return outcome

    def _converse(self, order: Order) -> Outcome:
        assert self._child.stdin
        with suppress(OSError):
            self._child.stdin.write(pickle.dumps(order))
            self._child.stdin.flush()
        report_progress(f"Starting {self._name}")
        outcome, patience = None, max(_SILENT_SECONDS, order.options.timeout or 0)
        while True:
            try:
                kind, content = self._answers.get(timeout=patience if self._runs else None)
            except queue.Empty:
                raise ModelError(
                    f"{self._name} seems to hang: one call into compiled code has not returned for {patience} s. "
                    f"--timeout SECONDS waits longer.{self._quoted_output()}"
                ) from None
            if kind == "started":
                self._runs.append(content)
            elif kind == "progress":
                report_progress(content)
            elif kind == "refusal":
                raise content
            elif kind == "outcome":
                outcome = content
            elif outcome is not None:
                self._runs.clear()
                return outcome  # type: ignore[no-any-return]
            else:
                raise ModelError(self._cause_of_death(self._child.wait() if content is None else content))

    def _cause_of_death(self, status: int) -> str:
        if status >= 0:
            return f"{self._name} ended its process abruptly, with status {status}.{self._quoted_output()}"
        hint = " The host may be out of memory." if -status == signal.SIGKILL else ""
        return f"{self._name} was ended by signal {-status} ({signal.strsignal(-status)}).{hint}{self._quoted_output()}"

    def _quoted_output(self) -> str:
        return quoted_output(self._output())

    def _output(self) -> str:
        with suppress(OSError), self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - 4000))
            lines = [line.rstrip().rpartition("\r")[2] for line in log.read().decode(errors="replace").split("\n")]
            return "\n".join([line for line in lines if line][-_OUTPUT_LINES:])
        return ""


def quoted_output(output: str) -> str:
    return "\nIts last output was:\n" + "\n".join(f"  {line}" for line in output.split("\n")) if output else ""


def _read(pipe: IO[bytes], answers: queue.SimpleQueue[tuple[str, Any]]) -> None:
    with pipe, suppress(EOFError, pickle.UnpicklingError, OSError):
        while True:
            answers.put(pickle.load(pipe))
    answers.put(("ended", None))


def _end(child: subprocess.Popen[bytes], runs: list[int], folder: Path) -> None:
    assert child.stdin
    for pid in runs:
        end_process_group(pid)
    with suppress(OSError):
        child.stdin.close()  # the child then ends a run that it has only just started
    with suppress(subprocess.TimeoutExpired):
        child.wait(1)
    if child.poll() is None:
        end_process_group(child.pid)
        child.wait()
    shutil.rmtree(folder, ignore_errors=True)
