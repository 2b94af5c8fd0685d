"""Shows on a terminal what slow work is doing, in one line that goes away when the work ends."""

from __future__ import annotations

import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from memest.cli.streams import write_to_stderr
from memest.progress import listening
from memest.report.text import printable

QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.25


@contextmanager
def status_line() -> Iterator[None]:
    if sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    latest, ended = ["Reading the model"], threading.Event()
    drawer = threading.Thread(target=_draw, args=(latest, ended), daemon=True)
    drawer.start()
    try:
        with listening(latest.append):
            yield
    finally:
        ended.set()
        drawer.join()


def _draw(latest: list[str], ended: threading.Event) -> None:
    start, width = time.monotonic(), shutil.get_terminal_size().columns - 1
    if ended.wait(QUIET_SECONDS):
        return
    while True:
        line = f"memest: {time.monotonic() - start:.0f} s: {printable(latest[-1])}"
        write_to_stderr(f"\r{line:{width}.{width}}")
        if ended.wait(_REDRAW_SECONDS):
            write_to_stderr(f"\r{'':{width}}\r")
            return
