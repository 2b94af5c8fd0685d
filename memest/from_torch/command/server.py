"""The child process. It sets up the pretend device once, and forks for each run, so that a rerun skips the imports."""

from __future__ import annotations

import os
import pickle
import queue
import shutil
import signal
import sys
import threading
import traceback
from contextlib import suppress
from importlib import import_module
from typing import IO, Any, NoReturn

from memest.errors import MemestError
from memest.from_torch.command.messages import Imports, Order
from memest.running.protection import protect_files

CAN_FORK = sys.platform == "linux"  # elsewhere, the libraries that torch loads don't survive a fork
_IDLE_SECONDS = 120


def end_process_group(pid: int) -> None:
    with suppress(OSError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)


class Server:
    def __init__(self, folder: str) -> None:
        # The pipes move aside, so that code which prints or reads can't get at them.
        orders, self._answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._folder = folder
        self._orders: queue.SimpleQueue[Order] = queue.SimpleQueue()
        self._run: int | None = None
        self._sending = threading.Lock()
        threading.Thread(target=self._read_orders, args=(orders,), daemon=True).start()

    def serve(self) -> None:
        order = self._orders.get()
        from memest.from_torch.command.run import Run, set_up_device

        device = set_up_device(order)
        while True:
            _load(order.imports)
            self._run = os.fork() if CAN_FORK else None
            if not self._run:
                try:
                    if CAN_FORK:
                        os.setpgid(0, 0)  # so that whatever the script starts can be ended with it
                    self.send("started", os.getpid())
                    os.chdir(order.folder)
                    with protect_files(order.scratch, for_good=True):
                        Run(order, device, lambda line: self.send("progress", line), self._finish).to_the_end()
                except MemestError as error:
                    self.send("refusal", error)
                except BaseException:  # a fault of memest's own, which the parent reports from the log
                    traceback.print_exc()
                    sys.stderr.flush()
                os._exit(1)
            status = os.waitstatus_to_exitcode(os.waitpid(self._run, 0)[1])
            end_process_group(self._run)
            self._run = None
            self.send("ended", status)
            try:
                order = self._orders.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                self._end()

    def _finish(self, outcome: Any) -> NoReturn:
        self.send("outcome", outcome)
        os._exit(0)

    def send(self, kind: str, content: Any) -> None:
        message = pickle.dumps((kind, content))
        with self._sending:
            self._answers.write(message)
            self._answers.flush()

    def _read_orders(self, orders: IO[bytes]) -> None:
        """The pipe closes however the parent dies."""
        try:
            while True:
                self._orders.put(pickle.load(orders))
        finally:
            self._end()

    def _end(self) -> NoReturn:
        if self._run:
            end_process_group(self._run)
        shutil.rmtree(self._folder, ignore_errors=True)
        end_process_group(os.getpid())
        os._exit(1)


def _load(imports: Imports) -> None:
    """Libraries read some variables as they load. The script sets them again when it runs."""
    before = dict(os.environ)
    os.environ.update(imports.variables)
    for name in imports.modules:
        if name not in sys.modules:
            with suppress(Exception):  # the script's own import will meet the same fault, and report it
                import_module(name)
    for name in imports.variables:
        os.environ.pop(name, None)
    os.environ.update(before)
